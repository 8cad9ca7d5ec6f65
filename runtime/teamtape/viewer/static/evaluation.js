// One evaluation, and its items.

import { read } from "./api.js";
import { blamePage, blameSection } from "./blame.js";
import { h } from "./dom.js";
import { counted, duration, moment, number } from "./format.js";
import { choices, crumbs, empty, facts, figures, line, pager, section, spendFigures, table } from "./parts.js";
import {
  TOP,
  absence,
  compareForm,
  evaluationHref,
  expandable,
  itemHref,
  itemLabel,
  named,
  notes,
  pairs,
  progress,
  spendApart,
} from "./results.js";
import { runHref } from "./route.js";
import { plainScore, rangeOf, scored } from "./scores.js";
import { searchHref, searchPage } from "./optimize.js";

const INSTEAD = { search: searchPage, blame: blamePage, evaluation: evaluationPage };

export async function evaluationPage(parameters) {
  const { name, which, scorer, item, page } = parameters;
  const view = await read("evaluation", { name, which, scorer, item, page });
  if (view.instead) {
    const { page: kind, ...subject } = view.instead;
    return INSTEAD[kind]({ ...parameters, ...subject });
  }
  const other = view.regenerated_from ?? view.reused_from ?? view.names.find((each) => each !== name);
  const scores = view.scores.map((each) => [
    named(each.scorer),
    scored({ ...each, partial: view.state !== "complete" }, rangeOf([each])),
    number(each.rows),
  ]);
  const body = [
    crumbs([TOP, ...(view.part_of ? [[view.part_of, searchHref(view.part_of)]] : [])], name),
    h("header.title.roomy", h("div", h("div.named", h("h1", name), progress(view)), about(view)), spend(view)),
    h("div", notes(view.notes)),
    section(
      "Scores",
      other && compareForm(`of ${name}`, view.names, [other, name], scorer),
      table(["Scorer", "Mean, with its 95% interval", "#Rows"], scores),
    ),
    view.blames.map(blameSection),
    section(
      "Items",
      [filters(view, which), findForm(parameters), pager(view.page, "item", ["Previous", "Next"])],
      view.items.length ? items(view) : empty("No such items."),
    ),
  ];
  return { title: name, section: "evaluations", body };
}

function about(view) {
  const source = view.regenerated_from ?? view.reused_from;
  return facts([
    view.team,
    view.settings,
    counted(view.total, "item"),
    view.repeats > 1 && counted(view.repeats, "repeat"),
    moment(view.created_at),
    ...Object.entries(view.failures).map(([cause, count]) => h("span.bad", `${number(count)} ${cause}`)),
    source && [
      view.regenerated_from ? "regenerated from " : "reuses ",
      h("a", { href: evaluationHref(source) }, source),
    ],
  ]);
}

function spend(view) {
  return figures([
    ...spendFigures(view.metrics),
    view.seconds !== null && ["Time", duration(view.seconds), view.state !== "complete" && "so far"],
    spendApart("Judges", view.judge_metrics),
    spendApart("Simulated users", view.user_metrics),
  ]);
}

function filters({ scores, scorer, unfinished }, which = "all") {
  // Only a score of 0 or 1 says right or wrong.
  const binary = scores.find((each) => each.scorer === scorer)?.binary;
  const offered = [
    ["all", "All"],
    scorer && ["wrong", binary ? "Wrong" : "0 or less"],
    scorer && ["right", binary ? "Right" : "Above 0"],
    ["failed", "No answer"],
    (which === "errors" || scores.some((each) => each.errors)) && ["errors", "Scorer errors"],
    (which === "unfinished" || unfinished > 0) && ["unfinished", "Not finished"],
  ];
  return [
    choices("which", offered.filter(Boolean), which),
    scores.length > 1 &&
      h("div.by", h("small", "by"), choices("scorer", pairs(scores.map((each) => each.scorer)), scorer)),
  ];
}

function findForm({ name, scorer, item }) {
  const kept = Object.entries({ name, scorer }).filter(([, value]) => value);
  return h(
    "form.aside",
    { "data-route": "evaluation", "data-key": "find" },
    kept.map(([field, value]) => h("input", { type: "hidden", name: field, value, "data-key": field })),
    h("input.short", {
      name: "item",
      type: "search",
      value: item,
      placeholder: "Item id",
      "aria-label": "Find an item by its id",
    }),
  );
}

function items({ name, repeats, scores, items: listed }) {
  const rows = listed.map((item) => {
    const link = itemHref(name, item);
    return [
      named(h("a", { href: link, title: item.id, "data-row": "" }, itemLabel(item, repeats))),
      h("div.wide", line(item.input)),
      h("div.wide", answer(item), scorerErrors(item)),
      h("div.narrow", line(item.target, "muted")),
      ...item.scores.map((each, index) => itemScore(each, scores[index].binary, link)),
      item.run ? number(item.metrics.model_calls) : "–",
      item.run ? number(item.metrics.total_tokens) : "–",
      item.run && h("a", { href: runHref(item.run) }, "Run"),
    ];
  });
  const titles = ["Item", "Input", "Answer", "Target", ...scores.map((each) => `#${each.scorer}`)];
  return table([...titles, "#Calls", "#Tokens", ""], rows);
}

function answer(item) {
  if (!item.cause) return line(item.answer);
  return (item.error ? expandable : line)(absence(item), item.finished ? "bad" : "muted");
}

function scorerErrors({ scores }) {
  return scores.map(({ scorer, error }) => error && expandable(`${scorer} raised ${error}`, "bad"));
}

function itemScore({ value, error, explained }, binary, link) {
  const tone = (error || (binary && value === 0)) && "bad";
  const figure = error ? "error" : plainScore(value);
  return explained
    ? h("a.explained", { href: link, class: tone, title: "See why" }, figure)
    : h("span", { class: tone }, figure);
}
