// Scores against price.

import { h, svg } from "./dom.js";
import { ticks } from "./format.js";
import { score } from "./scores.js";

const CHART = { widest: 1000, margins: 78, height: 320, right: 16, top: 14, bottom: 40 };
const LABEL = { height: 17, gap: 10, widest: 280, size: 11.5 };
const pen = new OffscreenCanvas(1, 1).getContext("2d");

/** Measured, since a Chinese character is twice as wide as a Latin one. */
function widthOf(text) {
  pen.font = `${LABEL.size}px ${getComputedStyle(document.body).fontFamily}`;
  return pen.measureText(text).width;
}

/**
 * `points` have a name, href, price, mean and interval, and may have `marks`, which are their classes. One that is
 * `quiet` shows its name only when pointed at. A line joins those marked "frontier".
 */
export function scatter(points, { across, up, format }) {
  const { widest, margins, height, right, top, bottom } = CHART;
  // Drawn for the window, since scaling it down would shrink its text too.
  const width = Math.min(widest, document.documentElement.clientWidth - margins);
  const dearest = 1.2 * Math.max(...points.map((point) => point.price)) || 1;
  const values = points.flatMap((point) => point.interval ?? [point.mean]);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = 0.08 * (most - least) || 0.1 * Math.abs(most) || 0.1;
  const [low, high] = [least - margin, most + margin];
  const levels = ticks(low, high, 6).map((value) => [
    value,
    value.toLocaleString("en", { maximumSignificantDigits: 12 }),
  ]);
  const left = 28 + Math.max(...levels.map(([, label]) => widthOf(label)));
  const x = (price) => left + (price / dearest) * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low)) * (height - top - bottom);
  const placed = withLabels(
    points.map((point) => ({ ...point, x: x(point.price), y: y(point.mean) })),
    { left, right: width, top: 0, bottom: height - bottom },
  );
  const frontier = placed.filter((point) => point.marks?.includes("frontier")).sort((a, b) => a.x - b.x);
  const chart = svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `${up} against ${across}` },
    levels.map(([value, label]) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text.scale", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, label),
    ]),
    ticks(0, dearest, Math.min(7, width / 100)).map((price) =>
      svg("text.scale", { x: x(price), y: height - 22, "text-anchor": "middle" }, format(price)),
    ),
    svg("text.scale", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, across),
    svg(
      "text.scale",
      { transform: `translate(10 ${(top + height - bottom) / 2}) rotate(-90)`, "text-anchor": "middle" },
      up,
    ),
    frontier.length > 1 &&
      svg("polyline.frontier", { points: frontier.map((point) => `${point.x},${point.y}`).join(" ") }),
    // The first matter most, so they are drawn on top.
    placed.toReversed().map((point) => mark(point, y, format)),
  );
  const keyed = placed.filter((point) => point.number);
  const entry = (point) => h("li", h("b", point.number), " ", h("a", { href: point.href }, point.name));
  return [chart, keyed.length > 0 && h("ul.chart-key", keyed.map(entry))];
}

function mark({ name, href, marks, price, mean, interval, label, ...at }, y, format) {
  const reading = `${name}: ${score(mean)} for ${format(price)}`;
  return svg(
    "a.point",
    { href, class: marks, "aria-label": reading, "data-key": href },
    svg("title", reading),
    interval && svg("line.spread", { x1: at.x, x2: at.x, y1: y(interval[0]), y2: y(interval[1]) }),
    label && label.y !== at.y && svg("line.leader", { x1: at.x, y1: at.y, x2: label.x, y2: label.y }),
    svg("circle", { cx: at.x, cy: at.y, r: marks?.includes("best") ? 6.5 : 4.5 }),
    label && svg("text", { x: label.x, y: label.y + 4, "text-anchor": label.before && "end" }, label.text),
  );
}

/** No name is cut, since two might then read alike. One that finds no room gets a number, for the key. */
function withLabels(points, area) {
  const taken = points.map(({ x, y }) => ({ left: x - 5, right: x + 5, top: y - 5, bottom: y + 5 }));
  let count = 0;
  return points.map((point) => {
    if (point.quiet) return point;
    const whole = widthOf(point.name) <= LABEL.widest && freePlace(point.name, point, 3, area, taken);
    const number = whole ? null : String(++count);
    const label = whole || freePlace(number, point, 20, area, taken);
    if (label) taken.push(label);
    return { ...point, label, number };
  });
}

/** The nearest place beside the point, within so many `lines` above or below it, that covers nothing. */
function freePlace(text, point, lines, area, taken) {
  const room = widthOf(text);
  const steps = Array.from({ length: 2 * lines + 1 }, (_, index) => Math.ceil(index / 2) * (index % 2 ? 1 : -1));
  const places = steps.flatMap((step) =>
    [false, true].map((before) => {
      const [x, y] = [point.x + (before ? -LABEL.gap : LABEL.gap), point.y + step * (LABEL.height + 1)];
      const left = before ? x - room : x;
      return { text, x, y, before, left, right: left + room, top: y - LABEL.height / 2, bottom: y + LABEL.height / 2 };
    }),
  );
  const inside = (box) =>
    box.left >= area.left && box.right <= area.right && box.top >= area.top && box.bottom <= area.bottom;
  const meet = (a, b) => a.left < b.right + 3 && b.left < a.right + 3 && a.top < b.bottom && b.top < a.bottom;
  return places.find((box) => inside(box) && !taken.some((other) => meet(box, other)));
}
