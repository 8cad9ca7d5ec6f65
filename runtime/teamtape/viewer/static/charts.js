// Scores with their intervals, as a strip and as a chart against price.

import { h, svg } from "./dom.js";
import { ticks } from "./format.js";

const CHART = { widest: 1000, margins: 78, height: 300, left: 52, right: 16, top: 14, bottom: 40 };
const LABEL = { height: 15, characterWidth: 7, longest: 28 };

export const score = (value) => (value === null ? "–" : value.toFixed(3));

/** A range that holds all of these scores and their intervals, and at least 0 to 1. */
export function rangeOf(scores) {
  const values = scores.flatMap((each) => each.interval ?? [each.mean ?? 0]);
  return [Math.min(0, ...values), Math.max(1, ...values)];
}

export function strip({ mean, interval }, [low, high], zero = false) {
  const at = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const [from, to] = interval ?? [mean, mean];
  return h(
    "span.strip",
    { "aria-hidden": "true" },
    zero && h("i.zero", { style: { left: at(0) } }),
    mean !== null && [
      h("i.whisker", { style: { left: at(from), right: `calc(100% - ${at(to)})` } }),
      h("i.dot", { style: { left: at(mean) } }),
    ],
  );
}

export function estimate({ mean, interval }) {
  return h(
    "span.estimate",
    h("b", score(mean)),
    interval && h("small", ` ${score(interval[0])} to ${score(interval[1])}`),
  );
}

/** `points` have a name, href, price, mean and interval. */
export function scatter(points, { across, up, format }) {
  const { widest, margins, height, left, right, top, bottom } = CHART;
  // Drawn for the window, since scaling it down would shrink its text too.
  const width = Math.min(widest, document.documentElement.clientWidth - margins);
  const dearest = 1.2 * Math.max(...points.map((point) => point.price)) || 1;
  const values = points.flatMap((point) => point.interval ?? [point.mean]);
  const margin = 0.08 * (Math.max(...values) - Math.min(...values)) || 0.1;
  const [low, high] = [Math.min(...values) - margin, Math.max(...values) + margin];
  const x = (price) => left + (price / dearest) * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low)) * (height - top - bottom);
  const placed = withLabels(
    points.map((point) => ({ ...point, x: x(point.price), y: y(point.mean) })),
    width,
  );
  const mark = (point) =>
    svg(
      "a.point",
      { href: point.href, "aria-label": `${point.name}: ${score(point.mean)} for ${format(point.price)}` },
      point.interval && svg("line", { x1: point.x, x2: point.x, y1: y(point.interval[0]), y2: y(point.interval[1]) }),
      svg("circle", { cx: point.x, cy: point.y, r: 4.5 }),
      svg(
        "text",
        { x: point.x + (point.before ? -9 : 9), y: point.labelY + 4, "text-anchor": point.before && "end" },
        point.label,
      ),
    );
  return svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `${up} against ${across}` },
    ticks(low, high, 6).map((value) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text.scale", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, value),
    ]),
    ticks(0, dearest, Math.min(7, width / 90)).map((price) =>
      svg("text.scale", { x: x(price), y: height - 22, "text-anchor": "middle" }, format(price)),
    ),
    svg("text.scale", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, across),
    svg(
      "text.scale",
      { transform: `translate(10 ${(top + height - bottom) / 2}) rotate(-90)`, "text-anchor": "middle" },
      up,
    ),
    placed.map(mark),
  );
}

/** From the top down, a label moves below any that it would cover. One with no room after its point goes before. */
function withLabels(points, width) {
  const placed = [];
  for (const point of points.toSorted((a, b) => a.y - b.y)) {
    const label = point.name.length > LABEL.longest ? `${point.name.slice(0, LABEL.longest)}…` : point.name;
    const room = 12 + label.length * LABEL.characterWidth;
    const before = point.x + room > width && point.x > width / 2;
    const [start, end] = before ? [point.x - room, point.x] : [point.x, point.x + room];
    const beside = placed.filter((other) => other.start < end && start < other.end);
    placed.push({
      ...point,
      label,
      before,
      start,
      end,
      labelY: Math.max(point.y, ...beside.map((other) => other.labelY + LABEL.height)),
    });
  }
  return placed;
}
