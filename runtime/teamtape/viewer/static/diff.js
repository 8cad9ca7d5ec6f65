// Two runs side by side.

import { read } from "./api.js";
import { h } from "./dom.js";
import { cost, counted, number, shortId } from "./format.js";
import { crumbs, facts, forkLabel, id, isAligned, line, marked, runFigures, section, status, tag, text } from "./parts.js";
import { href, runHref } from "./route.js";
import { pathTo } from "./run.js";
import { legend, timeline } from "./timeline.js";

const SCORE_DIGITS = { maximumSignificantDigits: 6 };

export async function diffPage(parameters) {
  const { sides, answer, members } = await read("diff", parameters);
  const [first, second] = sides;
  const labels = parameters.against ? ["First", "Second"] : ["Source", "Fork"];
  const body = [
    crumbs([...pathTo(second), [shortId(second.id), runHref(second)]], "comparison"),
    h(
      "header.title",
      h("h1", parameters.against ? "Two runs" : "A fork beside its source"),
      line(second.input, "muted"),
    ),
    second.fork?.source === first.id && savings(second.metrics, isUnfinished(second.status)),
    h(
      "div.pair",
      sides.map((run, index) => sideHeading(labels[index], run)),
    ),
    section(
      "Answer",
      sides.every((run) => run.answer !== null) && isSame(answer) && tag("same text"),
      pair(
        answer,
        sides.map((run) => run.answer === null && whyNoAnswer(run)),
      ),
    ),
    section(
      "Timeline",
      legend(sides.flatMap((run) => run.timeline.bars)),
      h(
        "div.pair",
        sides.map((run, index) => sideTimeline(labels[index], run)),
      ),
    ),
    members.map((each) => member(each, sides)),
  ];
  return { title: `${shortId(second.id)} compared`, section: second.evaluation && "evaluations", body };
}

function savings({ reused, model_calls: paid }, unfinished) {
  const saved = [
    reused.model_calls && `${number(reused.model_calls)} of ${counted(reused.model_calls + paid, "model call")}`,
    reused.tool_calls && counted(reused.tool_calls, "tool call"),
    reused.total_tokens && counted(reused.total_tokens, "token"),
    reused.cost && `a cost of ${cost(reused.cost)}`,
  ].filter(Boolean);
  const list = new Intl.ListFormat("en-GB").format(saved);
  return saved.length > 0 && h("p.saving", unfinished ? `Unfinished. So far it saved ${list}.` : `Saved ${list}.`);
}

function sideHeading(label, run) {
  return h(
    "div.card.padded.side",
    h(
      "div.named",
      h("h2", label),
      h("a", { href: runHref(run), "data-row": "" }, id(run.id)),
      status(run),
      h("span.muted", forkLabel(run.fork)),
    ),
    run.evaluation && scoring(run),
    runFigures(run.metrics),
    run.fork?.steering && h("div.text.steering", `“${run.fork.steering}”`),
  );
}

/** The evaluation that it is an item of, and what that made of it. */
function scoring({ evaluation, item }) {
  const score = ([name, value]) => `${name} ${value?.toLocaleString("en", SCORE_DIGITS) ?? "–"}`;
  return [
    facts([
      h("a", { href: href("evaluation", { name: evaluation }) }, evaluation),
      ...(item ? [`item ${item.id}`, ...item.scores.map(score)] : []),
    ]),
    typeof item?.target === "string" && h("div.detail", h("span.muted", "target"), text(item.target)),
  ];
}

function sideTimeline(label, run) {
  const link = (bar) => ({ href: runHref(run, { pick: bar.id }) });
  return h("div", h("h3.muted", label), timeline(run.timeline, { link, live: run.status === "running" }));
}

const isSame = (pieces) => pieces.every(([before, after]) => before === after);

const isUnfinished = (state) => ["running", "paused", "interrupted"].includes(state);

const whyNoAnswer = (run) => run.error ?? (isUnfinished(run.status) ? "No answer yet." : "No answer.");

/** `absent` says, for each side that has no text, why not. */
function pair(pieces, absent) {
  const aligned = [0, 1].some((side) => isAligned(pieces.map((piece) => piece[side]).join("")));
  // Against nothing, every word would be marked as a change.
  const said = (side) => (absent.some(Boolean) ? pieces.map((piece) => piece[side]) : marked(pieces, side));
  return h(
    "div.pair",
    absent.map((why, side) =>
      h("div.card.padded.text", { class: aligned && "code", dir: "auto" }, why ? h("span.muted", why) : said(side)),
    ),
  );
}

function member({ name, number: time, of, statuses, reused, corrected, pieces }, sides) {
  const absent = statuses.map((state, side) => {
    if (state === null) return isUnfinished(sides[side].status) ? "Not asked yet." : "Not asked.";
    return isUnfinished(state) && "No answer yet.";
  });
  const same = isSame(pieces) && !absent.some(Boolean);
  return h(
    "details.member",
    { open: !same && "", "data-key": `${name} ${time}` },
    h(
      "summary",
      h("b", name),
      of > 1 && h("span.muted", ` ${time} of ${of}`),
      originTag(statuses[1], reused, corrected),
      same && !reused && tag("same text"),
    ),
    pair(pieces, absent),
  );
}

function originTag(state, reused, corrected) {
  if (state === null) return null;
  if (isUnfinished(state)) return tag("unfinished", "warn");
  if (reused) return tag("reused");
  if (corrected) return tag("corrected", "warn");
  return state === "completed" ? tag("new", "warn") : tag(state === "error" ? "failed" : state, "bad");
}
