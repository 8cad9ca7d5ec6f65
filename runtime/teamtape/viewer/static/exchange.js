// What passed between a run and its user: the question, later messages, approvals and the answer.

import { requirementActions } from "./actions.js";
import { h, slot } from "./dom.js";
import { shortId } from "./format.js";
import { markdown } from "./markdown.js";
import { attachments, choices, marked, tag, text } from "./parts.js";

const SILENT =
  "Not heard from for 10 s or more. A tool may be blocking its process. " +
  "If that has stopped, teamtape resume goes on with the run.";
const FORMS = [
  ["markdown", "Markdown"],
  ["raw", "Raw text"],
];

// Keyed, so that an entry that arrives does not take the place, and the selection, of a later one.
const entry = (label, body, key = label) => [h("dt", { "data-key": key }, label), h("dd", { "data-key": key }, body)];

const words = (label, value, tone) => typeof value === "string" && entry(label, text(value, tone));

export function exchange(run, form) {
  return h(
    "dl.card.exchange",
    entry("Question", [text(run.input ?? ""), attachments(run)]),
    words("Steering", run.fork?.steering, "steering"),
    run.sent.map((each) => entry("Sent later", [text(each.text), each.fate !== "heard" && tag(each.fate, "warn")])),
    run.edited.map((each) => entry("Edited", editedCall(each))),
    run.answer !== null && entry("Answer", answer(run, form === "raw" ? "raw" : "markdown")),
    words("No answer", run.status === "interrupted" ? SILENT : run.error, "bad"),
    words("So far", run.partial),
    run.warnings.map((warning) => words("Warning", warning, "warn")),
    run.requirements.map((each) => entry("Waits for", waitingCall(run, each), each.id)),
  );
}

function answer(run, form) {
  if (!run.markdown) return text(run.answer, "answer");
  return [choices("form", FORMS, form), form === "raw" ? text(run.answer, "answer") : markdown(run.markdown, "answer")];
}

function editedCall({ member, tool_name: tool, by, pieces }) {
  const version = (title, side) => h("div", h("small", title), h("div.text.code", marked(pieces, side)));
  return [
    h("div", `${member} calls `, h("code", tool)),
    h("div.pair", version("The model proposed", 0), version(by ? `Approved by ${by}` : "Approved", 1)),
  ];
}

export function waitingCall(run, call) {
  const only = run.requirements.length > 1 ? ` --only ${call.id.slice(0, 8)}` : "";
  const command = (name, more = "") => h("code", `teamtape ${name} ${shortId(run.id)}${only}${more}`);
  return [
    tag(call.kind.replace("_", " "), "warn"),
    ` ${call.member} calls `,
    h("code", call.tool_name),
    ` ${call.reason}`,
    text(call.arguments, "code"),
    call.earlier.map(({ name, arguments: given }) => text(`Already done in this turn: ${name}(${given})`, "warn")),
    h(
      "p.muted",
      "Next: ",
      command("approve", call.kind === "external_execution" ? " --result TEXT" : ""),
      " or ",
      command("reject"),
    ),
    slot(requirementActions(run, call)),
  ];
}
