// A run as bars in time, with a lane for each member.

import { h } from "./dom.js";
import { duration, ticks } from "./format.js";
import { scaleOf } from "./scale.js";

const INSTANT = 1e-5;
const PIXELS_A_STEP = 5;
const TICKS = 7;
const ROOM_FOR_A_TICK = 0.06;

export const KINDS = { run: "run", function: "function", model: "model call", tool: "tool call", wait: "wait for a person" };

const percent = (fraction) => `${(100 * fraction).toFixed(3)}%`;

/** `link` gives a bar's attributes as a link. `picked` is the id of the bar that Tab stops at. */
export function timeline({ lanes, bars }, { link, picked, live }) {
  const last = Math.max(...bars.map((bar) => bar.end ?? bar.start));
  const now = live ? Math.max(last, Date.now() / 1000) : last;
  const timed = bars.map((bar, order) => ({ ...bar, order, end: Math.max(bar.end ?? now, bar.start + INSTANT) }));
  const scale = scaleOf(timed);
  const span = ({ start, end }) => ({ left: percent(scale.place(start)), width: percent(scale.place(end) - scale.place(start)) });
  const stop = bars.some((bar) => bar.id === picked) ? picked : bars[0].id;

  function barLink(bar, row) {
    const description = describe(bar);
    return h("a.bar", {
      ...link(bar),
      class: [bar.kind, bar.reused && "reused", bar.outcome.replace(" ", "-")],
      style: { ...span(bar), "--row": row },
      title: description, "aria-label": description, "aria-current": bar.id === picked && "true",
      tabindex: bar.id === stop ? 0 : -1, "data-order": bar.order, "data-lane": bar.lane, "data-key": bar.id,
    }, bar.kind !== "run" && h("span", bar.label));
  }

  function laneOf(lane, number) {
    const own = timed.filter((bar) => bar.lane === number);
    const [runRows, callRows] = [true, false].map((isRun) => stacked(own.filter((bar) => (bar.kind === "run") === isRun)));
    const depthOf = (rows) => Math.max(-1, ...rows.values()) + 1;
    return h("div.lane", { role: "group", "aria-label": lane.name },
      h("div.name", { title: lane.name, style: { "--depth": lane.depth } }, lane.name),
      h("div.track", { style: { "--runs": depthOf(runRows), "--calls": depthOf(callRows) } },
        own.map((bar) => barLink(bar, runRows.get(bar) ?? callRows.get(bar)))));
  }

  return h("div.card.scrolls",
    h("div.timeline", { style: { "--least": `${scale.steps * PIXELS_A_STEP}px` } },
      h("div.axis", { "aria-hidden": "true" }, scale.stretches.map((stretch, index) => axisOf(stretch, index, scale, span))),
      lanes.map(laneOf)));
}

function axisOf(stretch, index, scale, span) {
  const [from, to] = [scale.place(stretch.start), scale.place(stretch.end)];
  const seconds = stretch.end - stretch.start;
  const opening = openingOf(stretch, scale.stretches[index - 1]);
  const marks = [];
  let free = from + ROOM_FOR_A_TICK * (opening === "0" ? 1 : 2);
  for (const value of ticks(0, seconds, Math.max(1, TICKS * (to - from)))) {
    const place = scale.place(stretch.start + value);
    if (place < free || place > to - ROOM_FOR_A_TICK) continue;
    marks.push(h("span.tick", { style: { left: percent((place - from) / (to - from)) } }, duration(value)));
    free = place + ROOM_FOR_A_TICK;
  }
  return h("div.stretch", { class: stretch.earlier && "earlier", style: span(stretch) }, h("span.tick", opening), marks);
}

function openingOf(stretch, previous) {
  if (stretch.earlier) return "reused";
  if (!previous) return "0";
  return previous.earlier ? "this run" : `${duration(stretch.skipped)} later`;
}

/** A row for each bar, the first in which it overlaps no other. */
function stacked(bars) {
  const ends = [];
  return new Map(bars.map((bar) => {
    const free = ends.findIndex((end) => end <= bar.start);
    const row = free < 0 ? ends.length : free;
    ends[row] = bar.end;
    return [bar, row];
  }));
}

function describe(bar) {
  const what = bar.label === bar.member ? KINDS[bar.kind] : `${KINDS[bar.kind]} ${bar.label}`;
  const how = [duration(bar.end - bar.start), bar.reused && "reused", bar.outcome !== "done" && bar.outcome];
  return `${bar.member}: ${what}, ${how.filter(Boolean).join(", ")}`;
}

export function legend(bars) {
  const entries = [
    ...["model", "tool", "function"].map((kind) => [kind, kind, (bar) => bar.kind === kind]),
    ["waiting", "wait", (bar) => bar.kind === "wait"],
    ["failed", "failed", (bar) => bar.outcome === "failed" || bar.outcome === "cut off"],
    ["reused, not paid again", "reused", (bar) => bar.reused],
  ];
  const used = entries.filter(([, , test]) => bars.some(test));
  return h("span.legend", used.map(([label, look]) => h("span", h("i.swatch", { class: look }), label)));
}
