// Two evaluations, paired by item.

import { read } from "./api.js";
import { estimate, strip } from "./charts.js";
import { h } from "./dom.js";
import { PRICES, evaluationHref, notes } from "./evaluations.js";
import { brief, shortId } from "./format.js";
import { choices, crumbs, empty, line, pager, section, table, tag } from "./parts.js";
import { href, runHref } from "./route.js";

export async function comparisonPage(parameters) {
  const view = await read("comparison", parameters);
  const names = view.sides.map((side) => side.name);
  const [first, second] = names.map((name) => h("a", { href: evaluationHref(name) }, name));
  const scorers = choices(
    "scorer",
    view.scorers.map((name) => [name, name]),
    view.scorer,
  );
  const body = [
    crumbs([["Evaluations", href("evaluations")]], "comparison"),
    h("header.title", h("h1", second, " against ", first)),
    notes(view.notes),
    view.differences.length > 0 &&
      section(
        "Scores",
        null,
        table(
          ["Scorer", ...names, "Difference on the rows that both have, with its 95% interval"],
          view.differences.map((each) => difference(each, view.sides)),
        ),
        view.differences.map((each) => h("p.verdict", h("b", `${each.scorer}: `), each.sentence)),
      ),
    section("Price of one item", h("small", "spent and reused together"), prices(view.spend, names)),
    section(
      "Items on which they disagree",
      [scorers, pager(view.page, "item", ["Previous", "Next"])],
      view.rows.length
        ? table(["Item", "Input", "Target", ...names, "", ""], view.rows.map(disagreement))
        : empty("None."),
    ),
  ];
  return { title: `${names[1]} against ${names[0]}`, section: "evaluations", body };
}

function difference(change, sides) {
  const shift = { mean: change.difference, interval: change.low === null ? null : [change.low, change.high] };
  const reach = 1.1 * Math.max(...[change.difference, change.low, change.high].map(Math.abs)) || 1;
  return [
    change.scorer,
    ...sides.map((side) => estimate(side.scores.find((each) => each.scorer === change.scorer))),
    h("span.scored", strip(shift, [-reach, reach], true), estimate(shift)),
  ];
}

function prices(spend, names) {
  const shared = [...PRICES].filter(([name]) => name in spend);
  const change = ([before, after]) =>
    before ? (after / before - 1).toLocaleString("en", { style: "percent", signDisplay: "exceptZero" }) : "–";
  const rows = names.map((name, side) => [
    name,
    ...shared.map(([measure, [, format]]) => format(spend[measure][side])),
  ]);
  rows.push([h("span.muted", "change"), ...shared.map(([measure]) => change(spend[measure]))]);
  return shared.length ? table(["", ...shared.map(([, [label]]) => `#${label}`)], rows) : empty("Not known.");
}

function disagreement({ id, scores, answers }) {
  const [before, after] = answers.map((repeats) => repeats[0]);
  const both = before.run && after.run && href("diff", { id: after.run.id, against: before.run.id });
  return [
    h("code.id", { title: id }, shortId(id)),
    h("div.wide", line(after.input)),
    h("div.narrow", line(after.target, "muted")),
    ...answers.map((repeats, side) =>
      h("div.wide.answers", h("span", tag(`score ${brief(scores[side])}`)), h("div", repeats.map(answer))),
    ),
    scores[1] > scores[0] ? tag("better", "good") : tag("worse", "bad"),
    both && h("a", { href: both, "data-row": "" }, "Side by side"),
  ];
}

function answer({ run, answer: said, cause }) {
  const label = cause ? line(`no answer: ${cause}`, "bad") : line(said || "(empty)");
  return run ? h("a", { href: runHref(run) }, label) : label;
}
