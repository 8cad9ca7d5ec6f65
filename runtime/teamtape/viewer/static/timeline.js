// A run as bars in time, with a lane for each member.

import { h } from "./dom.js";
import { duration, ticks } from "./format.js";
import { scaleOf } from "./scale.js";

const INSTANT = 1e-5;
const PIXELS_A_STEP = 5;
const TICKS = 7;
const ROOM_FOR_A_TICK = 0.06;

const KINDS = {
  run: "run",
  function: "function",
  model: "model call",
  tool: "tool call",
  wait: "wait for a person",
};

export const kindOf = (bar) => (bar.compacts ? "compaction" : KINDS[bar.kind]);

/** What has no end yet may still get one, if its process is only blocked. */
export const outcomeOf = (bar) => (bar.outcome === "cut off" && bar.end === null ? "not heard from" : bar.outcome);

const percent = (fraction) => `${(100 * fraction).toFixed(3)}%`;

/** `link` gives a bar's attributes as a link. Tab stops at the `picked` bar, and the arrow keys go on from there. */
export function timeline({ lanes, bars }, { link, picked, live }) {
  const last = Math.max(...bars.map((bar) => bar.end ?? bar.start));
  const now = live ? Math.max(last, Date.now() / 1000) : last;
  const timed = bars.map((bar, order) => ({
    ...bar,
    order,
    outcome: outcomeOf(bar),
    end: Math.max(bar.end ?? now, bar.start + INSTANT),
  }));
  const scale = scaleOf(timed);
  const draw = (bar, row) => barLink(bar, { ...link(bar), style: { ...span(bar, scale), "--row": row } }, picked);
  const axis = scale.stretches.map((stretch, index) => axisOf(stretch, index, scale));
  const barsIn = Map.groupBy(timed, (bar) => bar.lane);
  const rows = lanes.map((lane, number) => laneOf(lane, barsIn.get(number) ?? [], draw));
  const style = { "--least": `${scale.steps * PIXELS_A_STEP}px` };
  return h("div.card.scrolls", h("div.timeline", { style }, h("div.axis", { "aria-hidden": "true" }, axis), rows));
}

function span({ start, end }, scale) {
  return { left: percent(scale.place(start)), width: percent(scale.place(end) - scale.place(start)) };
}

function barLink(bar, attributes, picked) {
  const description = describe(bar);
  const own = {
    class: [bar.kind, bar.reused && "reused", bar.outcome.replaceAll(" ", "-")],
    title: description,
    tabindex: (picked ? bar.id === picked : bar.order === 0) ? 0 : -1,
    "aria-label": description,
    "aria-current": bar.id === picked && "true",
    "data-order": bar.order,
    "data-lane": bar.lane,
    "data-key": bar.id,
  };
  return h("a.bar", { ...attributes, ...own }, bar.kind !== "run" && h("span", bar.compacts ? "compaction" : bar.label));
}

function laneOf(lane, bars, draw) {
  const [runs, calls] = [true, false].map((isRun) => stacked(bars.filter((bar) => (bar.kind === "run") === isRun)));
  const height = (rows) => Math.max(-1, ...rows.values()) + 1;
  const links = bars.map((bar) => draw(bar, runs.get(bar) ?? calls.get(bar)));
  return h(
    "div.lane",
    { role: "group", "aria-label": lane.name, "data-key": JSON.stringify(lane.path) },
    h("div.name", { title: lane.name, style: { "--depth": lane.depth } }, lane.name),
    h("div.track", { style: { "--runs": height(runs), "--calls": height(calls) } }, links),
  );
}

function axisOf(stretch, index, scale) {
  const [from, to] = [scale.place(stretch.start), scale.place(stretch.end)];
  const seconds = stretch.end - stretch.start;
  const opening = openingOf(stretch, scale.stretches[index - 1]);
  const marks = [{ place: from, label: opening }];
  let free = from + ROOM_FOR_A_TICK * (opening === "0" ? 1 : 2);
  for (const value of ticks(0, seconds, Math.max(1, TICKS * (to - from)))) {
    const place = scale.place(stretch.start + value);
    if (place < free || place > to - ROOM_FOR_A_TICK) continue;
    marks.push({ place, label: duration(value) });
    free = place + ROOM_FOR_A_TICK;
  }
  const tick = ({ place, label }, number) => {
    const room = (marks[number + 1]?.place ?? to) - place;
    const style = { left: percent((place - from) / (to - from)), width: percent(room / (to - from)) };
    return h("span.tick", { style }, h("span", label));
  };
  return h("div.stretch", { class: stretch.earlier && "earlier", style: span(stretch, scale) }, marks.map(tick));
}

function openingOf(stretch, previous) {
  if (stretch.earlier) return "reused";
  if (!previous) return "0";
  return previous.earlier ? "this run" : `${duration(stretch.skipped)} later`;
}

/** A row for each bar, the first in which it overlaps no other. */
function stacked(bars) {
  const ends = [];
  return new Map(
    bars.map((bar) => {
      const free = ends.findIndex((end) => end <= bar.start);
      const row = free < 0 ? ends.length : free;
      ends[row] = bar.end;
      return [bar, row];
    }),
  );
}

function describe(bar) {
  const what = bar.label === bar.member ? kindOf(bar) : `${kindOf(bar)} ${bar.label}`;
  const how = [duration(bar.end - bar.start), bar.reused && "reused", bar.outcome !== "done" && bar.outcome];
  return `${bar.member}: ${what}, ${how.filter(Boolean).join(", ")}`;
}

export function legend(bars) {
  const entries = [
    ...["model", "tool", "function"].map((kind) => [kind, kind, (bar) => bar.kind === kind]),
    ["waiting", "wait", (bar) => bar.kind === "wait"],
    ["failed", "failed", (bar) => bar.outcome === "failed"],
    ["cut off", "cut-off", (bar) => outcomeOf(bar) === "cut off" && bar.kind !== "run"],
    ["not heard from", "cut-off", (bar) => outcomeOf(bar) === "not heard from" && bar.kind !== "run"],
    ["stopped", "stopped", (bar) => bar.outcome === "stopped"],
    ["reused, not paid again", "reused", (bar) => bar.reused],
  ];
  const used = entries.filter(([, , test]) => bars.some(test));
  return h(
    "span.legend",
    used.map(([label, look]) => h("span", h("i.swatch", { class: look }), label)),
  );
}
