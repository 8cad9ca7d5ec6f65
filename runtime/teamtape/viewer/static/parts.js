// The pieces that several pages share.

import { h } from "./dom.js";
import { cost, counted, duration, number, shortId } from "./format.js";
import { changed } from "./route.js";

const FOLDED_FROM = 1400;
const FOLDED_TO = 900;
const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;
// A fence of code, a row of a table, or a line of indented JSON.
const ALIGNED = /^ *(```|~~~|\|.*\| *$)|^[[{]\n {2}/m;

export function crumbs(links, here) {
  const linked = links.map(([label, href], index) => h("a", { href, rel: index === links.length - 1 && "up" }, label));
  return h("nav.crumbs", { "aria-label": "Path" }, linked, h("span", here));
}

export function section(title, aside, ...body) {
  return h("section", { "aria-label": title, "data-key": title }, h("header", h("h2", title), aside), body);
}

/** A column whose title starts with "#" holds numbers. */
export function table(titles, rows) {
  const numeric = titles.map((title) => title.startsWith("#") && "num");
  const head = titles.map((title, index) => h("th", { scope: "col", class: numeric[index] }, title.replace(/^#/, "")));
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, index) => h("td", { class: numeric[index] }, cell)),
    ),
  );
  for (const row of body) row.dataset.key = row.cells[0].textContent;
  return h("div.card.scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function pager(page, noun, [before, after] = ["Newer", "Older"]) {
  const to = (label, target, rel) =>
    target >= 1 && target <= page.count && target !== page.number
      ? h("a", { href: changed({ page: target }), rel }, label)
      : h("span.muted", label);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    page.total !== null && h("span.muted", counted(page.total, noun)),
    (page.count > 1 || page.number > 1) && [
      to("First", 1),
      to(before, page.number - 1, "prev"),
      h("span", number(page.number), page.total !== null && ` / ${number(page.count)}`),
      to(after, page.number + 1, "next"),
      page.total !== null && to("Last", page.count),
    ],
  );
}

/** Links that set one parameter of the address. `options` are pairs of a value and its label. */
export function choices(parameter, options, chosen) {
  const link = ([value, label]) =>
    h("a", { href: changed({ [parameter]: value, page: null }), "aria-current": value === chosen && "true" }, label);
  return options.length > 1 && h("nav.choices", { "aria-label": parameter }, options.map(link));
}

export function status(run) {
  const why = run.stop_reason && !["finished", "error", "cancelled"].includes(run.stop_reason) && run.stop_reason;
  const failed = run.failed_members ?? [];
  const flaws = [
    run.approved === false && "rejected",
    failed.length > 0 && run.status !== "error" && `${counted(failed.length, "member")} failed`,
  ].filter(Boolean);
  // A silent run may only be blocked, so the page does not say that it was interrupted.
  const words = new Set([run.status === "interrupted" ? "not heard from" : run.status, why, ...flaws].filter(Boolean));
  const title = failed.length > 0 && `Failed: ${failed.join(", ")}`;
  return h("span.status", { class: [run.status, flaws.length > 0 && "flawed"], title }, [...words].join(" · "));
}

/** A name in a table. A long one wraps, since names often differ only at their ends. */
export const label = (name) => h("span.label", { dir: "auto" }, name);

export const tag = (label, tone) => h("span.tag", { class: tone }, label);

export const id = (value) => h("code.id", { title: value }, shortId(value));

export const line = (text, tone) => h("span.line", { class: tone, dir: "auto" }, text);

export const empty = (message) => h("p.card.empty", message);

/** Whether a text has parts that line up only in a fixed-width font. */
export const isAligned = (value) => ALIGNED.test(value);

/** One side of a difference, with its changes marked. */
export function marked(pieces, side) {
  const mark = side ? "ins" : "del";
  return pieces.map((piece) => (piece[0] === piece[1] || !piece[side] ? piece[side] : h(mark, piece[side])));
}

/** A picture that is not on the tape itself is never fetched. */
export function attachments({ images = [], files = [] }) {
  return [
    images.map((url) =>
      INLINE_IMAGE.test(url) ? h("img", { src: url, alt: "An attached image" }) : text(`Image: ${url}`, "code"),
    ),
    files.map(({ name, size }) => text(`File: ${name}, ${counted(size, "byte")}`, "code")),
  ];
}

/** Somebody's text, as it was written. A long one is folded. */
export function text(value, tone) {
  const look = { class: [tone, isAligned(value) && "code"], dir: "auto" };
  const whole = h("div.text", look, value === "" ? h("span.muted", "(empty)") : value);
  if (value.length < FOLDED_FROM) return whole;
  const start = h("div.text", look, `${[...value.slice(0, FOLDED_TO)].slice(0, -1).join("")}…`);
  return h("div.folded", start, h("details", h("summary", `All ${counted(value.length, "character")}`), whole));
}

export const facts = (all) =>
  h(
    "p.facts",
    all.filter(Boolean).map((fact) => h("span", fact)),
  );

export function figures(entries) {
  const shown = entries.filter(Boolean);
  return h(
    "dl.figures",
    shown.map(([label, value, note]) => h("div", h("dt", label), h("dd", value, note && h("small", note)))),
  );
}

export const runFigures = (metrics) => figures([...spendFigures(metrics), ["Time", duration(metrics.duration)]]);

/** Without the time, since that of runs which work side by side does not add up. */
export function spendFigures({ reused, ...paid }) {
  const more = (value, format = number) => value > 0 && `+ ${format(value)} reused`;
  return [
    ["Model calls", number(paid.model_calls), more(reused.model_calls)],
    ["Tool calls", number(paid.tool_calls), more(reused.tool_calls)],
    ["Tokens", `${paid.estimated ? "≈ " : ""}${number(paid.total_tokens)}`, more(reused.total_tokens)],
    (paid.cost !== null || reused.cost !== null) && ["Cost", cost(paid.cost ?? 0), more(reused.cost, cost)],
  ];
}

/** How a run came from its source, in a few words. */
export function forkLabel(fork) {
  if (!fork) return "first attempt";
  const names = [fork.rerun.length && `rerun of ${fork.rerun.join(", ")}`];
  names.push(fork.corrected.length && `correction of ${fork.corrected.join(", ")}`);
  const how = {
    regenerate: "regeneration",
    follow_up: "follow-up",
    edit: "edited question",
    reuse: "run with reuse",
    rerun: names.filter(Boolean).join(", ") || "rerun",
    branch: fork.message_index === null ? "fork at the end" : `fork at message ${fork.message_index}`,
  }[fork.mode];
  return fork.model ? `${how} by ${fork.model}` : how;
}
