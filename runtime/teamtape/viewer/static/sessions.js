// The list of sessions, one session's turns, and what a search finds.

import { read } from "./api.js";
import { h } from "./dom.js";
import { counted, duration, moment, number, shortId } from "./format.js";
import { crumbs, empty, forkLabel, id, label, line, pager, section, status, table, tag } from "./parts.js";
import { href, runHref } from "./route.js";

const DEEPEST_INDENT = 6;

const sessionLink = (session) => h("a", { href: href("session", { id: session }), "data-row": "" }, id(session));

export async function sessionsPage({ page }) {
  const view = await read("sessions", { page });
  const rows = view.sessions.map(({ latest, ...session }) => [
    [sessionLink(session.id), session.forked_from && tag("fork")],
    latest && h("a.plain.wide", { href: runHref({ id: latest.id, session: session.id }) }, line(latest.input)),
    latest && label(latest.name),
    session.user && label(session.user),
    [latest && status(latest), otherRuns(session)],
    number(session.turns),
    moment(session.updated_at),
  ]);
  const titles = ["Session", "Latest question", "Team", "User", "Status", "#Turns", "#Updated"];
  const body = [
    h("header.title", h("h1", "Sessions"), pager(view.page, "session")),
    rows.length
      ? h("div.listing", table(titles, rows))
      : empty("No sessions here. The runs of an evaluation are on its own page."),
  ];
  return { title: "Sessions", body };
}

/** The latest answer must not hide a run that failed, or that still waits. */
function otherRuns(session) {
  return Object.entries(session.others).map(([state, count]) =>
    h(
      "a.tag",
      { class: state === "error" ? "bad" : "warn", href: href("runs", { session: session.id, status: state }) },
      `${number(count)} ${state === "error" ? "failed" : state}`,
    ),
  );
}

export async function sessionPage(parameters) {
  const view = await read("session", parameters);
  const [name, only] = [shortId(view.id), parameters.turn];
  const path = [["Sessions", href("")], ...(only ? [[name, href("session", { id: view.id })]] : [])];
  const body = [
    crumbs(path, only ? `turn ${only}` : name),
    h(
      "header.title",
      h("h1", "Session ", id(view.id)),
      view.user && h("span.muted", `user ${view.user}`),
      view.forked_from && h("span.muted", "forked from ", sessionLink(view.forked_from)),
      view.page.count > 1 && turnForm(view),
      pager(view.page, only ? "run" : "turn"),
    ),
    view.listed.length ? view.listed.map((turn) => turnCard(view.id, turn, only)) : empty("No turns here."),
  ];
  return { title: `Session ${name}`, body };
}

function turnForm(session) {
  return h(
    "form",
    { "data-route": "session" },
    h("input", { type: "hidden", name: "id", value: session.id }),
    h("input.short", {
      type: "number",
      name: "turn",
      min: 1,
      max: session.turns,
      required: "",
      placeholder: "Go to turn",
      "aria-label": "Go to turn",
    }),
  );
}

function turnCard(session, turn, alone) {
  const [first] = turn.runs;
  const kept = turn.runs.findLast((run) => run.kept) ?? first;
  return h(
    "article.card.turn",
    { "aria-label": `Turn ${turn.number}`, "data-key": turn.number },
    h(
      "header",
      h("span.count", number(turn.number)),
      h("h2", line(kept?.input)),
      first && h("span.muted", moment(first.created_at)),
    ),
    forkTree(turn.runs),
    !alone && allRunsLink(session, turn),
  );
}

export function allRunsLink(session, turn) {
  const link = h(
    "a.more",
    { href: href("session", { id: session, turn: turn.number }) },
    `All ${counted(turn.total, "run")}`,
  );
  return turn.total > turn.runs.length && link;
}

/** Each run under the one that it was forked from. */
export function forkTree(runs, currentId) {
  const ids = new Set(runs.map((run) => run.id));
  const isEdited = new Set(runs.map((run) => run.input)).size > 1;
  const branch = (run, depth) => {
    const forks = runs.filter((other) => other.fork?.source === run.id).map((fork) => branch(fork, depth + 1));
    const row = runRow(run, depth, { current: run.id === currentId, hasRivals: runs.length > 1, isEdited });
    return h("li", row, forks.length > 0 && h("ul", forks));
  };
  return h(
    "ul.tree",
    runs.filter((run) => !ids.has(run.fork?.source)).map((run) => branch(run, 0)),
  );
}

function runRow(run, depth, { current, hasRivals, isEdited }) {
  const { model_calls: paid, reused, duration: seconds } = run.metrics;
  return h(
    "a.attempt",
    { href: runHref(run), "data-row": "", "aria-current": current && "true" },
    h(
      "span.origin",
      { class: depth > 0 && "forked", style: { "--depth": Math.min(depth, DEEPEST_INDENT) } },
      id(run.id),
      h("span.how", forkLabel(run.fork)),
      hasRivals && run.kept && tag("kept", "good"),
    ),
    h(
      "span.said",
      isEdited && line(run.input, "muted"),
      run.fork?.steering && line(`“${run.fork.steering}”`, "steering"),
      run.answer === null ? line(run.error, "bad") : line(run.answer),
    ),
    status(run),
    h(
      "span.num",
      counted(paid, "call"),
      reused.model_calls > 0 && h("span.muted", ` + ${number(reused.model_calls)} reused`),
    ),
    h("span.num.muted", duration(seconds)),
  );
}

export async function findPage({ q }) {
  const found = await read("find", { q });
  const more = (list) => list.length === found.limit && h("span.muted", `the first ${found.limit}`);
  const runs = found.runs.map((run) => [
    h("a", { href: runHref(run), "data-row": "" }, h("code.id", run.id)),
    label(run.name),
    id(run.session),
    number(run.turn),
  ]);
  const sessions = found.sessions.map((session) => [sessionLink(session)]);
  const body = [
    h("header.title", h("h1", `Ids that start with “${q}”`)),
    sessions.length > 0 && section("Sessions", more(sessions), table(["Session"], sessions)),
    runs.length > 0 && section("Runs", more(runs), table(["Run", "Team", "Session", "#Turn"], runs)),
    sessions.length + runs.length === 0 && empty("No session or run has such an id."),
  ];
  return { title: "Find", body };
}
