// The list of evaluations and searches.

import { read } from "./api.js";
import { scatter } from "./charts.js";
import { h } from "./dom.js";
import { counted, moment, number } from "./format.js";
import { choices, empty, pager, section, table, tag } from "./parts.js";
import { PRICES, compareForm, evaluationHref, named, notes, pairs, progress } from "./results.js";
import { rangeOf, scored } from "./scores.js";
import { searchTable } from "./optimize.js";

export async function evaluationsPage(parameters) {
  const view = await read("evaluations", { page: parameters.page });
  const { names, evaluations, searches } = view;
  const title = h(
    "header.title",
    h("h1", "Evaluations"),
    // Names are newest first, and the newer of two is the second.
    names.length > 1 && compareForm("list", names, [names[1], names[0]], parameters.scorer),
    pager(view.page, "evaluation"),
  );
  const body = [
    title,
    evaluations.length > 0 && overview(view, parameters),
    searches.length > 0 && section("Searches", null, searchTable(searches)),
    evaluations.length + searches.length === 0 && empty("No evaluations here. teamtape eval makes one."),
  ];
  return { title: "Evaluations", section: "evaluations", body };
}

function overview({ evaluations, page }, parameters) {
  const scorers = [...new Set(evaluations.flatMap((each) => each.scores.map((score) => score.scorer)))];
  const scorer = scorers.includes(parameters.scorer) ? parameters.scorer : scorers[0];
  const prices = [...PRICES.keys()].filter((name) => evaluations.some((each) => each.price[name] !== null));
  const price = prices.includes(parameters.price) ? parameters.price : prices[0];
  const listed = evaluations.map((each) => ({
    ...each,
    href: evaluationHref(each.name, parameters.scorer),
    score: { mean: null, ...each.scores.find((score) => score.scorer === scorer), partial: each.state !== "complete" },
  }));
  const priceChoice = choices(
    "price",
    prices.map((name) => [name, PRICES.get(name)[0]]),
    price,
  );
  const aside = h("small.aside", "Prices are for one item, spent and reused together");
  const zeros = listed.some((each) => each.failed > 0 && each.score.mean !== null);
  return [
    section(
      "Scores",
      [choices("scorer", pairs(scorers), scorer), aside],
      scoreTable(listed, scorer, prices),
      notes([zeros && "An item without an answer counts as 0. Where lower is better, that flatters its team."]),
    ),
    price && scorer && section("Quality against cost", priceChoice, qualityAgainstCost(listed, scorer, price, page)),
  ];
}

function scoreTable(evaluations, scorer, prices) {
  const range = rangeOf(evaluations.map((each) => each.score));
  const rows = evaluations.map((each) => [
    named(h("a", { href: each.href, "data-row": "" }, each.name), progress(each)),
    scored(each.score, range),
    number(each.total),
    each.failed ? tag(number(each.failed), "bad") : "0",
    ...prices.map((name) => (each.price[name] === null ? "–" : PRICES.get(name)[1](each.price[name]))),
    named(each.team),
    moment(each.created_at),
  ]);
  const titles = ["Name", `Mean ${scorer ?? "score"}, with its 95% interval`, "#Items", "#No answer"];
  return table([...titles, ...prices.map((name) => `#${PRICES.get(name)[0]}`), "Team", "#Started"], rows);
}

function qualityAgainstCost(evaluations, scorer, measure, page) {
  const [label, format] = PRICES.get(measure);
  const all = evaluations.map(({ name, href, score, price }) => ({
    ...score,
    name: score.partial ? `${name} (so far)` : name,
    href,
    price: price[measure],
    marks: score.partial ? ["partial"] : [],
  }));
  const points = all.filter((point) => point.mean !== null && point.price !== null);
  const leftOut = (test, what) => {
    const names = evaluations.filter(test).map((each) => each.name);
    return names.length > 0 && `Not on the chart, having no ${what}: ${names.join(", ")}.`;
  };
  return [
    points.length > 0 && h("div.card.padded", scatter(points, { up: scorer, across: `${label} for one item`, format })),
    notes([
      leftOut((each) => each.score.mean === null, `score of ${scorer}`),
      leftOut((each) => each.score.mean !== null && each.price[measure] === null, label.toLowerCase()),
      page.count > 1 && `The chart leaves out the ${counted(page.total - all.length, "evaluation")} on other pages.`,
    ]),
  ];
}
