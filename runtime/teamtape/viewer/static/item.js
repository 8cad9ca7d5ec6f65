// One item of an evaluation: its scores with their reasons, and its conversation.

import { read } from "./api.js";
import { h } from "./dom.js";
import { crumbs, facts, runFigures, section, text } from "./parts.js";
import { TOP, absence, evaluationHref, expandable, itemHref, itemLabel, notes } from "./results.js";
import { runHref } from "./route.js";
import { plainScore } from "./scores.js";

export async function itemPage({ name, id, repeat }) {
  const item = await read("item", { name, id, repeat });
  const label = itemLabel(item, item.repeats);
  const talked = item.turns.length > 0;
  const body = [
    crumbs([TOP, [name, evaluationHref(name)]], label),
    h(
      "header.title.roomy",
      h(
        "div",
        h("h1", `Item ${id}`),
        facts([item.run && runLink(item.run, talked ? "Its last run" : "Its run"), repeats(item)]),
      ),
      item.run && runFigures(item.metrics),
    ),
    item.cause && card("No answer", text(absence(item), item.finished ? "bad" : "muted")),
    talked
      ? conversation(item)
      : [card("Input", text(item.input ?? "")), !item.cause && card("Answer", text(item.answer ?? ""))],
    item.outcome !== null && card("Outcome", text(item.outcome, "code")),
    item.target !== null && card("Target", text(item.target)),
    !item.cause && item.scores.length > 0 && section("Scores", null, h("div.card", item.scores.map(verdict))),
  ];
  return { title: `${name} ${label}`, section: "evaluations", body };
}

const card = (title, content) => section(title, null, h("div.card.padded", content));

const runLink = (run, label) => h("a", { href: runHref(run), "data-row": "" }, label);

function repeats({ evaluation, id, repeat, repeats: count }) {
  const link = (_, index) =>
    index + 1 === repeat
      ? h("b", repeat)
      : h("a", { href: itemHref(evaluation, { id, repeat: index + 1 }) }, index + 1);
  return count > 1 && ["repeat", Array.from({ length: count }, link).map((each) => [" ", each])];
}

function verdict({ scorer, value, error, explanation, judges }) {
  const links = judges.map((run, index) => runLink(run, `The judge's run${judges.length > 1 ? ` ${index + 1}` : ""}`));
  return h(
    "div.entry",
    h("div.named", h("h3", scorer), !error && h("span", value === null ? "no score" : plainScore(value)), links),
    error && text(error, "bad"),
    explanation && text(explanation),
  );
}

function conversation({ turns, closing, cut_off: cutOff }) {
  const entries = turns.flatMap(({ number, user, calls, team }) => [
    said("User", user, `turn ${number}`),
    said(team.name, team, null, calls),
  ]);
  return section(
    "Conversation",
    null,
    h("div.card", entries, closing && said("User", closing, "not sent to the team")),
    notes([cutOff && "max_turns ended this conversation, and not the user."]),
  );
}

function said(speaker, { run, text: words, error }, remark, calls) {
  const called = ({ name, arguments: given, result }) =>
    expandable(`${name}(${given})\n→ ${result ?? "(no result)"}`, "code");
  return h(
    "div.entry",
    { class: !calls && "by-user" },
    h("div.named", h("h3", speaker), remark && h("small", remark), run && runLink(run, "Run")),
    calls?.map(called),
    words !== null && text(words),
    error && text(error, "bad"),
  );
}
