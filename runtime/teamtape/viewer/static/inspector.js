// The details of the picked bar.

import { h } from "./dom.js";
import { cost, counted, duration, number } from "./format.js";
import { attachments, facts, id, tag, text } from "./parts.js";
import { runHref } from "./route.js";
import { kindOf, outcomeOf } from "./timeline.js";

const OPEN_MESSAGES = 10;

export function inspector(step) {
  return h(
    "aside.card.inspector",
    { tabindex: 0, "aria-label": "Details" },
    h(
      "div",
      { "data-key": step.id },
      h(
        "header",
        h("h2", step.member, h("span.muted", ` · ${kindOf(step)}`)),
        step.reused && tag("reused"),
        step.outcome !== "done" && tag(outcomeOf(step), step.error ? "bad" : "warn"),
        facts(factsOf(step)),
      ),
      part("Error", step.error, "bad"),
      step.kind === "model" ? modelCall(step) : otherStep(step),
    ),
  );
}

function factsOf({ usage, ...step }) {
  return [
    step.label !== step.member && h("code", step.label),
    step.end > step.start && duration(step.end - step.start),
    usage &&
      `${usage.estimated ? "≈ " : ""}${number(usage.input_tokens)} tokens in, ${number(usage.output_tokens)} out`,
    usage?.cached_tokens && `${number(usage.cached_tokens)} cached`,
    usage?.reasoning_tokens && `${number(usage.reasoning_tokens)} of reasoning`,
    step.cost && `cost ${cost(step.cost)}`,
    step.kind === "tool" && !step.ran && "the tool did not run",
    step.source && ["from ", h("a", { href: runHref({ id: step.source, session: step.source_session }) }, id(step.source))],
  ];
}

function part(title, value, tone) {
  return typeof value === "string" && h("div.part", { "data-key": title }, h("h3", title), text(value, tone));
}

function modelCall({ request, reply, ...step }) {
  const names = new Map(request.messages.flatMap((each) => each.calls).map((call) => [call.id, call.name]));
  const messages = request.messages.map((each) => message(each, names));
  const hidden = messages.length > OPEN_MESSAGES + 2 ? messages.splice(1, messages.length - OPEN_MESSAGES - 1) : [];
  const notes = [
    counted(request.messages.length, "message"),
    step.history_turns && `with ${counted(step.history_turns, "earlier turn")}`,
    step.dropped_turns && `${number(step.dropped_turns)} more left out as too long`,
    step.cut_chars && `${number(step.cut_chars)} characters cut to fit`,
    step.verified ? "matches the recorded digest" : "rebuilt from the tape",
  ];
  return [
    reply && h("div.part.answered", h("h3", "Answered"), message(reply, names)),
    h(
      "div.part.sent",
      h("h3", "Sent ", h("small", notes.filter(Boolean).join(" · "))),
      messages[0],
      hidden.length > 0 && h("details", h("summary", counted(hidden.length, "earlier message")), hidden),
      messages.slice(1),
    ),
    request.tools.length > 0 &&
      h(
        "div.part",
        h("h3", "Tools offered ", request.tool_choice === "none" && h("small", "none may be called")),
        request.tools.map((tool) =>
          h(
            "details",
            h("summary", h("code", tool.name)),
            tool.description && text(tool.description),
            text(tool.parameters, "code"),
          ),
        ),
      ),
    request.output_schema &&
      h(
        "div.part",
        h(
          "details",
          h("summary", "Output schema ", h("small", "put into the system message if the server takes none")),
          text(request.output_schema, "code"),
        ),
      ),
  ];
}

function message({ role, answers, images, files, reasoning, calls, text: said }, names) {
  return h(
    "div.message",
    { class: role },
    h("div.role", role, answers && h("code", names.get(answers) ?? answers)),
    reasoning && h("details", h("summary", "Reasoning"), text(reasoning)),
    said !== null && text(said),
    attachments({ images, files }),
    calls.map(call),
  );
}

function call({ name, arguments: given }) {
  return h("div.call", h("code", name), text(given, "code"));
}

function otherStep({ resolution, ...step }) {
  const isCall = step.kind === "tool" || step.kind === "wait";
  const decided = resolution && [resolution.decision, resolution.by && `by ${resolution.by}`].filter(Boolean).join(" ");
  const awaited = step.waits_for && [step.waits_for.replace("_", " "), step.reason].filter(Boolean).join(". ");
  return [
    part("Waits for", awaited),
    part("Settled", decided && [decided, resolution.note].filter(Boolean).join(": ")),
    part(isCall ? "Result" : "Answered", step.output),
    attachments(step).flat().length > 0 && h("div.part", h("h3", "Attached"), attachments(step)),
    step.moves?.length > 0 && h("div.part", h("h3", "Moves"), step.moves.map(call)),
    part(step.proposed ? "Arguments as edited" : isCall ? "Arguments" : "Asked", step.input, isCall && "code"),
    part("Arguments that the model proposed", step.proposed, "code"),
    part("Feedback to address", step.feedback),
    step.seen?.map(([member, output]) => part(`Shown from ${member}`, output)),
    part("State at its start", step.state_before, "code"),
    part("Changes to the state", step.state, "code"),
  ];
}
