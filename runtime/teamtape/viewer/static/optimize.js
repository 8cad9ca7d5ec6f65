// What optimize found: its candidates as quality against cost, and whether the winner is better than the baseline.

import { read } from "./api.js";
import { scatter } from "./charts.js";
import { h } from "./dom.js";
import { brief, cost, counted, moment, number } from "./format.js";
import { choices, crumbs, facts, figures, section, spendFigures, table, tag } from "./parts.js";
import { PRICES, TOP, evaluationHref, named, notes, progress } from "./results.js";
import { href } from "./route.js";
import { score } from "./scores.js";

const TONES = { best: "good", baseline: "warn" };

export const searchHref = (name) => href("optimize", { name });

export function searchTable(searches) {
  const rows = searches.map((each) => [
    named(h("a", { href: searchHref(each.name), "data-row": "" }, each.name), progress(each)),
    each.best &&
      named(each.best, each.confirmed ? tag("beats the baseline", "good") : tag("not shown to beat the baseline")),
    number(each.candidates),
    moment(each.created_at),
  ]);
  return table(["Name", "Best", "#Candidates", "#Started"], rows);
}

export async function searchPage({ name, price }) {
  const view = await read("optimize", { name });
  const goal = view.scorer && `by ${view.scorer}${view.cost_weight ? `, less ${view.cost_weight} × cost` : ""}`;
  const body = [
    crumbs([TOP], name),
    h(
      "header.title.roomy",
      h(
        "div",
        h("div.named", h("h1", name), progress(view)),
        facts([counted(view.candidates, "candidate"), goal, moment(view.created_at)]),
      ),
      view.trials && spend(view),
    ),
    view.trials ? findings(view, price) : started(view),
  ];
  return { title: name, section: "evaluations", body };
}

function spend({ metrics, grid }) {
  return figures([
    ...spendFigures(metrics),
    ["The full grid", `≈ ${counted(grid.model_calls, "call")}`, grid.cost !== null && `cost ${cost(grid.cost)}`],
  ]);
}

function started(view) {
  const advice = view.state === "running" ? "" : " The same call again goes on with it.";
  const rows = view.started.map((name) => [named(h("a", { href: evaluationHref(name), "data-row": "" }, name))]);
  return [notes([`A search has no findings until it ends.${advice}`]), section("Trials", null, table(["Name"], rows))];
}

function findings(view, chosen) {
  const prices = ["cost", "model_calls"].filter((name) => view.trials.some((trial) => trial[name] !== null));
  const price = prices.includes(chosen) ? chosen : prices[0];
  const [first, second] = view.held_out ?? [];
  const heldOut =
    first && h("a", { href: href("comparison", { first, second, scorer: view.scorer }) }, "See the held-out rows");
  return [
    view.verdict && section("Verdict", heldOut, h("p.card.padded.text", view.verdict)),
    notes([view.state === "running" && "These figures are from when it last halted.", ...view.notes]),
    price &&
      section(
        "Quality against cost",
        choices(
          "price",
          prices.map((name) => [name, PRICES.get(name)[0]]),
          price,
        ),
        chart(view, price),
      ),
    section("Trials", h("small", "The best first. A mean of few rows is rough"), trialTable(view)),
  ];
}

/** A search that has not ended has no frontier to rely on. */
function marksOf(trial, { state }) {
  return [
    trial.best && "best",
    trial.baseline && "baseline",
    state === "complete" && trial.on_frontier && "frontier",
  ].filter(Boolean);
}

function chart(view, measure) {
  const [label, format] = PRICES.get(measure);
  const drawn = view.trials.filter((trial) => trial.score !== null && trial[measure] !== null);
  const points = drawn.map((trial) => {
    const marks = marksOf(trial, view);
    const roles = marks.filter((mark) => mark !== "frontier");
    return {
      name: roles.length ? `${trial.label} (${roles.join(", ")})` : trial.label,
      href: evaluationHref(trial.name, view.scorer),
      price: trial[measure],
      mean: trial.score,
      marks: marks.length ? marks : ["other"],
      quiet: !marks.length && drawn.length > 8,
    };
  });
  const missing = view.trials.length - drawn.length;
  const legend =
    "The dashed line is the frontier: the trials that no other beats in both score and cost, " +
    "on the rows that the two share.";
  return [
    points.length > 0 &&
      h("div.card.padded", scatter(points, { up: view.scorer, across: `${label} for one item`, format })),
    points.filter((point) => point.marks.includes("frontier")).length > 1 && h("p.verdict", legend),
    notes([
      missing > 0 && `The chart leaves out ${counted(missing, "trial")} with no score or no ${label.toLowerCase()}.`,
    ]),
  ];
}

function trialTable(view) {
  const column = (name) => {
    const size = Math.max(...view.trials.map((trial) => Math.abs(trial[name])));
    return (trial) => score(trial[name], size);
  };
  const [mean, objective] = [column("score"), column("objective")];
  const rows = view.trials.map((trial) => [
    named(
      trial.started
        ? h("a", { href: evaluationHref(trial.name, view.scorer), "data-row": "" }, trial.label)
        : trial.label,
      marksOf(trial, view).map((mark) => tag(mark, TONES[mark])),
    ),
    mean(trial),
    cost(trial.cost),
    trial.model_calls === null ? "–" : brief(trial.model_calls),
    ...(view.cost_weight ? [objective(trial)] : []),
    number(trial.rows),
  ]);
  const weighed = view.cost_weight ? ["#Less its cost"] : [];
  return table(["Settings", `#${view.scorer}`, "#Cost", "#Model calls", ...weighed, "#Rows"], rows);
}
