// The pieces that the pages of evaluations, blame and searches share.

import { h } from "./dom.js";
import { brief, cost, counted, duration, number, shortId } from "./format.js";
import { line } from "./parts.js";
import { href } from "./route.js";

export const PRICES = new Map([
  ["cost", ["Cost", cost]],
  ["total_tokens", ["Tokens", number]],
  ["model_calls", ["Model calls", brief]],
  ["duration", ["Time", duration]],
]);

export const TOP = ["Evaluations", href("evaluations")];

export const evaluationHref = (name, scorer) => href("evaluation", { name, scorer });

export const itemHref = (name, { id, repeat }) => href("item", { name, id, repeat });

export const itemLabel = (item, repeats) => `${shortId(item.id)}${repeats > 1 ? ` · ${item.repeat}` : ""}`;

export const notes = (texts) => texts.filter(Boolean).map((note) => h("p.note", note));

/** A name in a table. It wraps, so that a long one leaves room for the other columns. */
export const named = (...children) => h("div.naming", children);

export const pairs = (names) => names.map((name) => [name, name]);

/** How far an evaluation or a search is, unless it is complete. */
export function progress({ state, total, unfinished }) {
  const done = total !== undefined && `, ${number(total - unfinished)} of ${number(total)}`;
  return state !== "complete" && h("span.status", { class: state === "running" ? state : "stopped" }, state, done);
}

/** One line, which opens to the whole text. */
export function expandable(text, tone) {
  return h("details.expandable", { class: tone }, h("summary", line(text)), h("div.text", { dir: "auto" }, text));
}

/** Why an item has no answer. One that has not finished is no failure. */
export function absence({ finished, cause, error }) {
  if (finished) return [cause, error].filter(Boolean).join(": ");
  return cause === "unfinished" ? "not finished" : [`not finished (${cause})`, error].filter(Boolean).join(": ");
}

/** A figure for what those who are not the team spent, if they did. */
export function spendApart(label, { model_calls: calls, total_tokens: tokens, cost: paid, reused }) {
  const more = [paid === null ? counted(tokens, "token") : `cost ${cost(paid)}`];
  if (reused.model_calls) more.push(`+ ${number(reused.model_calls)} reused`);
  return calls + reused.model_calls > 0 && [label, counted(calls, "call"), more.join(" ")];
}

// By form, the pair that it was first shown with or was last set to. A new evaluation must not change that.
const chosenPairs = new Map();

export function compareForm(key, names, suggested, scorer) {
  const all = [...new Set([...names, ...suggested])];
  if (!chosenPairs.get(key)?.every((name) => all.includes(name))) chosenPairs.set(key, [...suggested]);
  const select = (name, label, side) => {
    const chosen = chosenPairs.get(key)[side];
    const options = all.map((each) =>
      h("option", { value: each, "data-key": each, selected: each === chosen && "" }, each),
    );
    const element = h("select", { name, "aria-label": label }, options);
    element.addEventListener("change", () => (chosenPairs.get(key)[side] = element.value));
    return element;
  };
  return h(
    "form.compare",
    { "data-route": "comparison", "data-key": key },
    select("first", "First evaluation", 0),
    h("span.muted", "and"),
    select("second", "Second evaluation", 1),
    scorer && h("input", { type: "hidden", name: "scorer", value: scorer }),
    h("button", "Compare"),
  );
}
