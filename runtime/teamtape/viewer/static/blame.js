// What blame found: who is at fault how often, and the fork that shows it for each item.

import { read } from "./api.js";
import { h } from "./dom.js";
import { counted, moment, number } from "./format.js";
import { choices, crumbs, empty, facts, figures, line, pager, section, spendFigures, table } from "./parts.js";
import { TOP, evaluationHref, itemHref, itemLabel, named, notes, pairs, spendApart } from "./results.js";
import { href, runHref } from "./route.js";
import { scored } from "./scores.js";

const blameHref = (blame, member) => href("blame", { name: blame.evaluation, report: blame.report, member });

export async function blamePage({ name, report, member, page }) {
  const view = await read("blame", { name, report, member, page });
  const blamed = view.members.filter((each) => each.items).map((each) => each.name);
  const body = [
    crumbs([TOP, [name, evaluationHref(name)]], "blame"),
    h(
      "header.title.roomy",
      h("div", h("h1", `Who is at fault in ${name}`), facts([extent(view), moment(view.updated_at)])),
      figures([...spendFigures(view.metrics), spendApart("Judges and users", view.other_metrics)]),
    ),
    notes(view.notes),
    section("Members", null, shares(view)),
    section(
      "Wrong items",
      [
        choices("member", [["", "All"], ...pairs(blamed)], member ?? ""),
        pager(view.page, "item", ["Previous", "Next"]),
      ],
      view.items.length
        ? table(
            ["Item", "Input", "Finding", "Proof"],
            view.items.map((item) => finding(item, view)),
          )
        : empty("None."),
    ),
  ];
  return { title: `Blame of ${name}`, section: "evaluations", body };
}

/** For the page of the evaluation that was blamed. */
export function blameSection(blame) {
  const aside = [
    h("small", `${extent(blame)}, ${moment(blame.updated_at)}`),
    h("a", { href: blameHref(blame) }, "See the evidence"),
  ];
  return section("Who is at fault", aside, shares(blame));
}

function extent({ wrong, examined, scorer }) {
  return `${examined < wrong ? `${number(examined)} examined of ` : ""}${counted(wrong, "wrong item")} by ${scorer}`;
}

function shares(blame) {
  if (!blame.examined) return empty(blame.wrong ? "No item has been examined to the end." : "No item is wrong.");
  const rows = blame.members.map(({ name, items, share, low, high }) => [
    named(items ? h("a", { href: blameHref(blame, name) }, name) : name),
    scored({ mean: share, interval: [low, high] }, [0, 1]),
    number(items),
  ]);
  if (blame.nobody) {
    const share = scored({ mean: blame.nobody / blame.examined }, [0, 1]);
    rows.push([h("span.muted", "no single step"), share, number(blame.nobody)]);
  }
  return table(["Member", "Share of the wrong items, with its 95% interval", "#Items"], rows);
}

function finding(item, { evaluation, repeats }) {
  const { run_id: fork, source_run_id: source } = item;
  return [
    named(h("a", { href: itemHref(evaluation, item), title: item.id }, itemLabel(item, repeats))),
    h("div.narrow", line(item.input)),
    h("details.finding", h("summary", item.reason), h("ul", item.evidence.map(tried))),
    fork && [
      h("a", { href: runHref({ id: fork }), "data-row": "" }, "The fork"),
      " · ",
      h("a", { href: href("diff", { id: fork, against: source }) }, "Side by side"),
    ],
  ];
}

function tried({ member, step, turn, probes, cures, controls, control_cures: lucky, finding: found, note }) {
  const counts = `changing it cured ${cures} of ${probes}${controls ? `, keeping it ${lucky} of ${controls}` : ""}`;
  const where = member && `${member}, step ${step}${turn > 1 ? ` of turn ${turn}` : ""}: `;
  return h("li", where, h("b", found ?? "not finished"), ` (${note ?? counts})`);
}
