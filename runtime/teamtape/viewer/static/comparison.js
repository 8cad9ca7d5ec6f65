// Two evaluations, paired by item.

import { read } from "./api.js";
import { h } from "./dom.js";
import { number, shortId } from "./format.js";
import { choices, crumbs, empty, line, pager, section, table, tag } from "./parts.js";
import { PRICES, TOP, absence, evaluationHref, itemHref, named, notes, pairs, progress } from "./results.js";
import { href, runHref } from "./route.js";
import { estimate, plainScore, scored } from "./scores.js";

export async function comparisonPage(parameters) {
  const view = await read("comparison", parameters);
  const names = view.sides.map((side) => side.name);
  const [first, second] = names.map((name) => h("a", { href: evaluationHref(name, parameters.scorer) }, name));
  const rows = view.rows.map((row) => disagreement(row, names[1]));
  const body = [
    crumbs([TOP], "comparison"),
    h("header.title", h("h1", second, " against ", first)),
    h("div", notes(view.notes)),
    view.differences.length > 0 && scores(view, names),
    section("Price of one item", h("small", "spent and reused together"), prices(view.spend, view.sides)),
    section(
      "Items on which they disagree",
      [choices("scorer", pairs(view.scorers), view.scorer), pager(view.page, "item", ["Previous", "Next"])],
      rows.length ? sidesTable(["Item", "Input", "Target"], names, ["", ""], rows) : empty("None."),
    ),
  ];
  return { title: `${names[1]} against ${names[0]}`, section: "evaluations", body };
}

/** A table with a column for each side. Their names are set afterwards, since `table` reads a leading "#". */
function sidesTable(before, names, after, rows) {
  const made = table([...before, "", "", ...after], rows);
  names.forEach((name, side) => made.querySelectorAll("th")[before.length + side].append(named(name)));
  return made;
}

function scores({ differences, sides }, names) {
  const partial = sides.some((side) => side.state !== "complete");
  const rows = differences.map(({ scorer, means, difference, low, high, items }) => {
    const shift = { mean: difference, interval: low === null ? null : [low, high], partial };
    const reach = 1.1 * Math.max(...[difference, low, high].map(Math.abs)) || 1;
    return [named(scorer), ...means.map(estimate), scored(shift, [-reach, reach], true), number(items)];
  });
  return section(
    "Scores",
    h("small", "on the rows that both have finished"),
    sidesTable(["Scorer"], names, ["Difference, with its 95% interval", "#Rows"], rows),
    partial
      ? h("p.verdict", "There is no verdict until both are complete.")
      : differences.map((each) => h("p.verdict", h("b", `${each.scorer}: `), each.sentence)),
  );
}

function prices(spend, sides) {
  const shared = [...PRICES].filter(([name]) => name in spend);
  const change = ([before, after]) =>
    before ? (after / before - 1).toLocaleString("en", { style: "percent", signDisplay: "exceptZero" }) : "–";
  const rows = sides.map((side, index) => [
    named(side.name, progress(side)),
    ...shared.map(([measure, [, format]]) => format(spend[measure][index])),
  ]);
  rows.push([h("span.muted", "change"), ...shared.map(([measure]) => change(spend[measure]))]);
  return shared.length ? table(["", ...shared.map(([, [label]]) => `#${label}`)], rows) : empty("Not known.");
}

function disagreement({ id, scores: means, answers, pair }, second) {
  const [{ input, target }] = answers[1];
  const both = pair.every(Boolean) && href("diff", { id: pair[1], against: pair[0] });
  return [
    named(h("a", { href: itemHref(second, answers[1][0]), title: id }, shortId(id))),
    h("div.wide", line(input)),
    h("div.narrow", line(target, "muted")),
    ...answers.map((repeats) => h("div.wide.answers", repeats.map(answer))),
    tag(`${plainScore(means[0])} → ${plainScore(means[1])}`, means[1] > means[0] ? "good" : "bad"),
    both && h("a", { href: both, "data-row": "" }, "Side by side"),
  ];
}

function answer(item) {
  const label = item.cause ? line(absence(item), item.finished ? "bad" : "muted") : line(item.answer || "(empty)");
  return [h("span", tag(plainScore(item.score))), item.run ? h("a", { href: runHref(item.run) }, label) : label];
}
