// One run.

import { actionsFor, stepActions } from "./actions.js";
import { read } from "./api.js";
import { h, slot } from "./dom.js";
import { exchange } from "./exchange.js";
import { cost, duration, moment, number, shortId } from "./format.js";
import { inspector } from "./inspector.js";
import { crumbs, facts, forkLabel, id, line, pager, runFigures, section, status, tag, text } from "./parts.js";
import { changed, href, runHref } from "./route.js";
import { allRunsLink, forkTree } from "./sessions.js";
import { legend, timeline } from "./timeline.js";

const DECISIONS_A_PAGE = 100;
const BUDGETS = {
  max_rounds: ["Rounds", number],
  max_steps: ["Steps", number],
  timeout_seconds: ["Time", duration],
  max_model_calls: ["Model calls", number],
  max_tool_calls: ["Tool calls", number],
  max_tokens: ["Tokens", number],
  max_cost: ["Cost", cost],
};

const pickLink = (pick) => ({ href: changed({ pick }), "data-pick": "" });

// With nothing picked, the details stay on the step that was the latest when the page was opened.
let opening = null;
addEventListener("hashchange", () => (opening = null));

export async function runPage({ id: runId, session, pick, page, form }) {
  const run = await read("run", { id: runId, session });
  const { bars } = run.timeline;
  const known = (wanted) => bars.find((bar) => bar.id === wanted);
  opening = (known(opening) ?? bars.findLast((bar) => bar.kind !== "run"))?.id;
  const picked = (known(pick) ?? known(opening) ?? bars[0]).id;
  const step = await read("activity", { id: runId, session, pick: picked });
  const options = { link: (bar) => pickLink(bar.id), picked, live: run.status === "running" };
  const body = [
    crumbs(pathTo(run), `turn ${number(run.turn)}`),
    heading(run),
    h(
      "div.workspace",
      h(
        "div.overview",
        exchange(run, form),
        slot(actionsFor(run)),
        section("Timeline", legend(bars), timeline(run.timeline, options)),
      ),
      inspector(step),
      h(
        "div.rest",
        decisions(run, picked, Number(page) || 1),
        section("Budgets", null, h("div.card", run.budgets.map(budgets))),
        run.attempts.total > 1 &&
          section(
            "Runs of this turn",
            null,
            h("div.card.turn", forkTree(run.attempts.runs, run.id), allRunsLink(run.session, run.attempts)),
          ),
        run.state && section("Session state at its end", null, h("div.card.padded", text(run.state, "code"))),
      ),
    ),
  ];
  return { title: `${run.name} ${shortId(run.id)}`, section: run.evaluation && "evaluations", body };
}

export function pathTo(run) {
  return run.evaluation
    ? [
        ["Evaluations", href("evaluations")],
        [run.evaluation, href("evaluation", { name: run.evaluation })],
      ]
    : [
        ["Sessions", href("")],
        [shortId(run.session), href("session", { id: run.session })],
      ];
}

function heading(run) {
  const source = run.fork && { id: run.fork.source, session: run.fork.session };
  const beside = href("diff", { id: run.id, session: run.session });
  return h(
    "header.title.roomy",
    h(
      "div",
      h("div.named", h("h1", run.name), status(run), run.approved && verdictTag(true)),
      facts([
        id(run.id),
        run.protocol,
        run.user && ["user ", h("a", { href: href("runs", { user: run.user }) }, run.user)],
        moment(run.created_at),
        source && [`${forkLabel(run.fork)}, from `, h("a", { href: runHref(source) }, id(source.id))],
        source && h("a", { href: beside, "data-diff": "" }, "Compare with source"),
      ]),
    ),
    runFigures(run.metrics),
  );
}

const verdictTag = (approved) => (approved ? tag("approved", "good") : tag("rejected", "bad"));

function decisions(run, picked, pageNumber) {
  const total = run.decisions.length;
  const page = { number: pageNumber, count: Math.ceil(total / DECISIONS_A_PAGE), total };
  const some = run.decisions.slice((pageNumber - 1) * DECISIONS_A_PAGE, pageNumber * DECISIONS_A_PAGE);
  const hasRounds = run.decisions.some((step) => step.round > 1);
  return section(
    "Decisions",
    page.count > 1 && pager(page, "decision", ["Earlier", "Later"]),
    h(
      "ol.card.decisions",
      some.map((step) => decision(run, step, step.bar === picked, hasRounds)),
    ),
  );
}

function decision(run, step, current, hasRounds) {
  const linked = (label) => (step.bar ? h("a", { ...pickLink(step.bar), "data-row": "" }, label) : h("b", label));
  const moves = {
    ask: [step.verdict ? "review by " : "ask ", linked(step.member)],
    refuse: "refuse",
    compact: linked(step.error ? "summarising failed" : "summarise the older part"),
    stop: `stop: ${step.output ?? "paused"}`,
  };
  const notes = [
    (step.round > 1 || (hasRounds && !step.depth)) && `round ${step.round}`,
    step.decided_by !== "protocol" && `decided by ${step.decided_by}`,
  ];
  // What a supervisor decided is the next line, so asking it takes only one.
  const routine = step.supervises && !step.error;
  return h(
    "li",
    {
      class: [current && "current", routine && "routine"],
      style: { "--depth": step.depth },
      "data-key": step.key,
    },
    h("span.count", step.id >= 0 && step.id),
    h("div.move", h("div", moves[step.kind]), !routine && h("small", notes.filter(Boolean).join(" · "))),
    h(
      "div.why",
      step.reason && step.reason !== step.output && h("div.text", { dir: "auto" }, step.reason),
      ["ask", "compact"].includes(step.kind) && !routine && askDetails(step),
    ),
    h(
      "div.marks",
      step.verdict && verdictTag(step.verdict.approved),
      step.kind === "refuse" && tag("refused", "bad"),
      step.corrected && tag("corrected", "warn"),
      step.reused && tag("reused"),
      !step.done && tag("unfinished", "warn"),
    ),
    slot(stepActions(run, step)),
  );
}

function askDetails(step) {
  // What is cut to a line here is whole in the step's details.
  const detail = (label, value, show = line) =>
    value && h("div.detail", { "data-key": label }, h("span.muted", label), show(value));
  return [
    detail("task", step.task),
    detail("feedback", step.feedback, text),
    step.verdict ? detail("said", step.verdict.feedback, text) : detail("said", step.output),
    detail("called", [...new Set(step.moves)].join(", ")),
    detail("error", step.error, (error) => text(error, "bad")),
  ];
}

function budgets({ member, limits }) {
  return h("div.budgets", member && h("h3", member), limits.map(budget));
}

function budget({ name, limit, used }) {
  const [label, format] = BUDGETS[name];
  const share = limit === null ? 0 : Math.min(1, used / limit || 0);
  const meter = {
    role: "meter",
    "aria-label": label,
    "aria-valuenow": used,
    "aria-valuemax": limit,
    style: { "--share": share },
  };
  return h(
    "div.budget",
    { class: share >= 1 && "spent" },
    h("small", { title: name }, label),
    h("div", format(used), limit !== null && h("span.muted", ` of ${format(limit)}`)),
    limit === null ? h("small", "no limit") : h("div.meter", meter),
  );
}
