// The list of runs with its filters, and the inbox of those that wait for a person.

import { read } from "./api.js";
import { h } from "./dom.js";
import { waitingCall } from "./exchange.js";
import { moment } from "./format.js";
import { empty, facts, id, label, line, pager, status, table } from "./parts.js";
import { changed, href, runHref } from "./route.js";

const STATUSES = ["running", "paused", "completed", "regenerated", "stopped", "cancelled", "error"];
const FILTERS = ["q", "status", "user", "team", "session", "since", "before"];

const runLink = (run) => h("a", { href: runHref(run), "data-row": "" }, id(run.id));

/** The form gives the reader's local time. One that is no time is left for the server to refuse. */
const seconds = (local) => (local ? Math.max(1, Math.floor(new Date(local) / 1000)) : undefined);

export async function runsPage(given) {
  const view = await read("runs", { ...given, since: seconds(given.since), before: seconds(given.before) });
  const narrowTo = (name, value) =>
    value && h("a.plain", { href: changed({ [name]: value, page: null }) }, label(value));
  const rows = view.runs.map((run) => [
    runLink(run),
    h("a.plain.wide", { href: runHref(run) }, line(run.input), line(run.answer ?? run.error, "muted")),
    narrowTo("team", run.name),
    narrowTo("user", run.user),
    status(run),
    moment(run.created_at),
  ]);
  const filtered = FILTERS.some((name) => given[name]);
  const replaced = h("a", { href: changed({ status: "regenerated", page: null }) }, "Search the replaced answers");
  const body = [
    h("header.title", h("h1", "Runs"), given.q && !given.status && replaced, pager(view.page, "run")),
    filters(given, filtered),
    rows.length
      ? h("div.listing", table(["Run", "Question and answer", "Team", "User", "Status", "#Started"], rows))
      : empty(`${filtered ? "No run matches" : "No runs here"}. The runs of an evaluation are on its own page.`),
  ];
  return { title: "Runs", section: "runs", body };
}

function filters(given, filtered) {
  const field = (title, name, type = "text") =>
    h("label", { class: name }, h("small", title), h("input", { name, type, value: given[name] }));
  const option = (value) => h("option", { value, selected: value === given.status && "" }, value || "any");
  return h(
    "form.filters",
    { "data-route": "runs", "aria-label": "Filters" },
    field("Words in the question or answer", "q", "search"),
    h("label", h("small", "Status"), h("select", { name: "status" }, ["", ...STATUSES].map(option))),
    field("User", "user"),
    field("Team", "team"),
    given.session && field("Session", "session"),
    field("Since", "since", "datetime-local"),
    field("Before", "before", "datetime-local"),
    h("button", "Search"),
    filtered && h("a", { href: href("runs") }, "Clear"),
  );
}

export async function inboxPage({ page }) {
  const view = await read("inbox", { page });
  const body = [
    h("header.title", h("h1", "Waiting for a person"), pager(view.page, "run")),
    view.runs.length ? view.runs.map(waitingRun) : empty("Nothing waits for a person."),
  ];
  return { title: "Inbox", section: "inbox", body };
}

function waitingRun(run) {
  const whose = [run.name, run.user && `user ${run.user}`, run.evaluation && `evaluation ${run.evaluation}`];
  return h(
    "article.card.waiting",
    { "data-key": run.id },
    h("header", runLink(run), h("h2", line(run.input))),
    facts([...whose, `asked ${moment(run.created_at)}`]),
    run.requirements.map((each) => h("div", { "data-key": each.id }, waitingCall(run, each))),
  );
}
