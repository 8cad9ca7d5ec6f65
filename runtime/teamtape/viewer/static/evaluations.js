// The list of evaluations, and one evaluation's items.

import { read } from "./api.js";
import { estimate, rangeOf, scatter, strip } from "./charts.js";
import { h } from "./dom.js";
import { brief, cost, counted, duration, moment, number, shortId } from "./format.js";
import { choices, crumbs, empty, figures, line, pager, section, spendFigures, table, tag } from "./parts.js";
import { href, runHref } from "./route.js";

export const PRICES = new Map([
  ["cost", ["Cost", cost]],
  ["total_tokens", ["Tokens", number]],
  ["model_calls", ["Model calls", brief]],
  ["duration", ["Time", duration]],
]);
const FILTERS = [
  ["all", "All"],
  ["wrong", "Wrong"],
  ["failed", "No answer"],
];

export const evaluationHref = (name) => href("evaluation", { name });

export const notes = (texts) => texts.map((note) => h("p.note", note));

export async function evaluationsPage(parameters) {
  const view = await read("evaluations", { page: parameters.page });
  const title = h(
    "header.title",
    h("h1", "Evaluations"),
    view.names.length > 1 && compareForm(view.names),
    pager(view.page, "evaluation"),
  );
  const content = view.evaluations.length
    ? overview(view.evaluations, parameters)
    : empty("No evaluations here. teamtape eval makes one.");
  return { title: "Evaluations", section: "evaluations", body: [title, content] };
}

function overview(evaluations, parameters) {
  const scorers = [...new Set(evaluations.flatMap((each) => each.scores.map((score) => score.scorer)))];
  const scorer = scorers.includes(parameters.scorer) ? parameters.scorer : scorers[0];
  const prices = [...PRICES.keys()].filter((name) => evaluations.some((each) => each.price[name] !== null));
  const price = prices.includes(parameters.price) ? parameters.price : prices[0];
  const scoreOf = (each) => each.scores.find((score) => score.scorer === scorer) ?? { mean: null };
  const scored = evaluations.map((each) => ({ ...each, score: scoreOf(each) }));
  const scorerChoice = choices(
    "scorer",
    scorers.map((name) => [name, name]),
    scorer,
  );
  const priceChoice = choices(
    "price",
    prices.map((name) => [name, PRICES.get(name)[0]]),
    price,
  );
  const note = h("small.aside", "Prices are for one item, spent and reused together");
  const chart = price && qualityAgainstCost(scored, scorer, price);
  return [
    section("Scores", [scorerChoice, note], scoreTable(scored, scorer, prices)),
    chart && section("Quality against cost", priceChoice, chart),
  ];
}

function scoreTable(evaluations, scorer, prices) {
  const range = rangeOf(evaluations.map((each) => each.score));
  const rows = evaluations.map((each) => [
    [
      h("a", { href: evaluationHref(each.name), "data-row": "" }, each.name),
      each.unfinished > 0 && tag("incomplete", "warn"),
    ],
    each.team,
    h("span.scored", strip(each.score, range), estimate(each.score)),
    number(each.total),
    number(each.failed),
    ...prices.map((name) => (each.price[name] === null ? "–" : PRICES.get(name)[1](each.price[name]))),
    moment(each.created_at),
  ]);
  const titles = ["Name", "Team", `${scorer ?? "Score"}, with its 95% interval`, "#Items", "#Failed"];
  return table([...titles, ...prices.map((name) => `#${PRICES.get(name)[0]}`), "#Started"], rows);
}

function qualityAgainstCost(evaluations, scorer, measure) {
  const [label, format] = PRICES.get(measure);
  const points = evaluations
    .map(({ name, score, price }) => ({ ...score, name, href: evaluationHref(name), price: price[measure] }))
    .filter((point) => point.mean !== null && point.price !== null);
  const axes = { up: scorer, across: `${label} for one item`, format };
  return points.length > 0 && h("div.card.padded", scatter(points, axes));
}

/** `names` are newest first, and the newer of two is the second. */
function compareForm(names, first = names[1], second = names[0]) {
  const select = (name, label, chosen) =>
    h(
      "select",
      { name, "aria-label": label },
      names.map((each) => h("option", { value: each, selected: each === chosen && "" }, each)),
    );
  return h(
    "form.compare",
    { "data-route": "comparison" },
    select("first", "First evaluation", first),
    h("span.muted", "and"),
    select("second", "Second evaluation", second),
    h("button", "Compare"),
  );
}

export async function evaluationPage({ name, which, page }) {
  const view = await read("evaluation", { name, which, page });
  const source = view.regenerated_from ?? view.reused_from;
  const other = source ?? view.names.find((each) => each !== name);
  const scores = view.scores.map((each) => [
    each.scorer,
    h("span.scored", strip(each, rangeOf([each])), estimate(each)),
    number(each.rows),
  ]);
  const body = [
    crumbs([["Evaluations", href("evaluations")]], name),
    h(
      "header.title.roomy",
      h(
        "div",
        h("h1", name),
        h(
          "p.facts",
          facts(view, source)
            .filter(Boolean)
            .map((fact) => h("span", fact)),
        ),
      ),
      figures(spendFigures(view.metrics)),
    ),
    notes(view.notes),
    section(
      "Scores",
      other && compareForm(view.names, other, name),
      table(["Scorer", "Mean, with its 95% interval", "#Rows"], scores),
    ),
    section(
      "Items",
      [choices("which", FILTERS, which ?? "all"), pager(view.page, "item", ["Previous", "Next"])],
      view.items.length ? items(view) : empty("No such items."),
    ),
  ];
  return { title: name, section: "evaluations", body };
}

function facts(view, source) {
  return [
    view.team,
    counted(view.total, "item"),
    view.repeats > 1 && counted(view.repeats, "repeat"),
    moment(view.created_at),
    ...Object.entries(view.failures).map(([cause, count]) => h("span.bad", `${number(count)} ${cause}`)),
    source && [
      view.regenerated_from ? "regenerated from " : "reuses ",
      h("a", { href: evaluationHref(source) }, source),
    ],
  ];
}

function items(view) {
  const rows = view.items.map((item) => {
    const label = [shortId(item.id), view.repeats > 1 && ` · ${item.repeat}`];
    return [
      item.run ? h("a.id", { href: runHref(item.run), "data-row": "" }, label) : label,
      h("div.wide", line(item.input)),
      h("div.wide", item.cause ? line([item.cause, item.error].filter(Boolean).join(": "), "bad") : line(item.answer)),
      h("div.narrow", line(item.target, "muted")),
      ...item.scores.map(itemScore),
      number(item.metrics.model_calls),
      number(item.metrics.total_tokens),
    ];
  });
  return table(
    ["Item", "Input", "Answer", "Target", ...view.scores.map((each) => `#${each.scorer}`), "#Calls", "#Tokens"],
    rows,
  );
}

function itemScore({ value, error }) {
  if (error) return h("span.bad", { title: error }, "error");
  return value === null ? "–" : h("span", { class: value <= 0 && "bad" }, brief(value));
}
