// Each action's form: its fields, what it says it will reuse, and its request.

import { post, runUrl, runsUrl, typedJson } from "./action-requests.js";
import { Refusal, read } from "./api.js";
import { h } from "./dom.js";
import { counted, shortId } from "./format.js";
import { currentRoute, runHref } from "./route.js";

const FATES = [
  ["reused", "Reuses"],
  ["corrected", "Takes your text for"],
  ["again", "Pays again for"],
  ["depends", "Reuses if asked the same"],
];
const LISTED = 12;

const preview = (run, action, more) => read("preview", { id: run.id, session: run.session, action, ...more });

function field(label, name, { value = "", code = false, ...attributes } = {}) {
  const rows = Math.min(12, Math.max(2, value.split("\n").length + Math.floor(value.length / 80)));
  const area = h("textarea", { name, rows, dir: "auto", class: code && "code", ...attributes });
  area.value = value;
  return h("label", h("span", label), area);
}

function choice(label, name, options) {
  const listed = options.map(([value, text]) => h("option", { value }, text));
  return h("label", h("span", label), h("select", { name }, listed));
}

/** Pairs of a heading and what falls under it. */
function forecast(...entries) {
  const told = entries.filter((entry) => entry?.[1]).map(([label, what]) => [h("dt", label), h("dd", what)]);
  return h("dl.forecast", told);
}

const calls = (spend) => `${counted(spend.model_calls, "model call")} and ${counted(spend.tool_calls, "tool call")}`;

const show = (output) => void (location.hash = runHref({ id: output.run_id, session: output.session_id }));

export async function ask(team) {
  const session = await currentSession();
  // Chosen once for the form, so that a request that comes twice joins the first.
  const [runId, newSession] = [crypto.randomUUID(), crypto.randomUUID()];
  const whose = session?.user ? `, as ${session.user}` : "";
  const sessions = session && [
    [session.id, `This one (${shortId(session.id)}${whose})`],
    [newSession, "A new one"],
  ];
  return {
    title: `Ask ${team.name}`,
    body: [
      field("Question", "question", { required: "", rows: 4 }),
      sessions && choice("Session", "session", sessions),
      forecast(["Reuses", "Nothing. This is a new run."]),
    ],
    button: "Ask",
    async send({ question, session: chosen }) {
      const ids = { run_id: runId, session_id: chosen?.value ?? newSession };
      show(await post(runsUrl(team.name), { input: question.value, ...ids, background: true }));
    },
  };
}

/** The session that the page is about, if a question may be added to it. */
async function currentSession() {
  const { name, parameters } = currentRoute();
  let id = name === "session" ? parameters.id : parameters.session;
  try {
    if (name === "run") id ??= (await read("run", { id: parameters.id })).session;
    const session = id && (await read("asking", { id }));
    return session?.is_open ? { ...session, id } : null;
  } catch (error) {
    if (error instanceof Refusal) return null;
    throw error;
  }
}

/** A form that makes a new run from this one. `keywords` gives those of `continue_run`. */
function fork(run, about, { fields, told, keywords, ...plan }) {
  const ids = { new_run_id: crypto.randomUUID(), session_id: run.session };
  const history = [
    ["replace", "Keeps the new answer in place of the old"],
    ["both", "Keeps both answers"],
  ];
  return {
    ...plan,
    body: [
      fields,
      choice("History", "history", history),
      forecast(...told, about.is_under_way && ["Cancels", "This run, which has not ended."]),
    ],
    async send(given) {
      const body = { ...keywords(given), ...ids, replace_original: given.history.value === "replace" };
      show(await post(runUrl(run, "continue"), { ...body, background: true }));
    },
  };
}

const steeringField = () => field("Steering (optional)", "steering", { placeholder: "What to do differently" });

const steeringOf = ({ steering }) => ({ additional_instructions: steering.value.trim() || undefined });

export async function regenerate(run) {
  const about = await preview(run, "regenerate");
  const own = about.own_model ? [["", `The team's own (${about.own_model})`]] : [];
  const models = [...own, ...about.models.map((name) => [name, name])];
  const pays = about.reviewer
    ? `Writing the answer, and its review by ${about.reviewer}. No other member runs.`
    : "Writing the answer. No member or tool runs.";
  return fork(run, about, {
    title: "Regenerate the answer",
    fields: [steeringField(), about.models.length > 0 && choice("Model", "model", models)],
    told: [
      ["Reuses", `${calls(about.reused)}.`],
      ["Pays for", pays],
    ],
    button: "Regenerate",
    keywords: (given) => ({ regenerate: true, ...steeringOf(given), model_name: given.model?.value || undefined }),
  });
}

const textField = (label, { text, is_json }) =>
  field(is_json ? `${label} (JSON)` : label, "text", { value: text, code: is_json, required: "" });

const textOf = ({ text }, about) => (about.is_json ? typedJson(text.value, "The text") : text.value);

export async function edit(run) {
  const about = await preview(run, "edit");
  return fork(run, about, {
    title: "Edit the question",
    fields: textField("Question", about),
    told: [["Reuses", "Nothing. The turn starts again, with the history that it had, and tools run again."]],
    button: "Ask again",
    keywords: (given) => ({ edit: textOf(given, about) }),
  });
}

function fates({ steps, goes_further: goesFurther }) {
  const told = FATES.map(([fate, label]) => {
    const names = steps
      .filter((step) => step.fate === fate)
      .map((step) => `${step.member} (${step.path.join("/")})`);
    const more = names.length > LISTED ? `, and ${names.length - LISTED} more` : "";
    return [label, names.slice(0, LISTED).join(", ") + more || (fate === "reused" && "Nothing")];
  });
  const note = "The team decides again, so later steps may differ. A step that is paid for calls its tools again.";
  const rest = "The steps that follow these, up to the answer. Members that have not worked yet may call their tools.";
  return [...told, goesFurther && ["Then pays for", rest], ["Note", note]];
}

export async function rerun(run, path, label) {
  const about = await preview(run, "rerun", { step: path.join("/") });
  return fork(run, about, {
    title: `Rerun ${label}`,
    fields: steeringField(),
    told: fates(about),
    button: "Rerun",
    keywords: (given) => ({ rerun: about.name, ...steeringOf(given) }),
  });
}

export async function correct(run, path, label) {
  const about = await preview(run, "correct", { step: path.join("/") });
  return fork(run, about, {
    title: `Correct ${label}`,
    fields: textField("Output", about),
    told: fates(about),
    button: "Correct",
    keywords: (given) => ({ outputs: { [about.name]: textOf(given, about) } }),
  });
}

/** A form that goes on with the run itself. A ruling that comes twice counts once. */
function goOn(run, about, { fields, pays, warning, keywords, ...plan }) {
  const always = { session_id: run.session, model_name: about.model_name ?? undefined, background: true };
  return {
    ...plan,
    body: [
      fields,
      forecast(["Reuses", `All that is done: ${calls(about.spent)}.`], ["Pays for", pays], ["Beware", warning]),
    ],
    send: async (given) => void (await post(runUrl(run, "continue"), { ...keywords(given), ...always })),
  };
}

const ruling = ({ id }, decision, more) => ({ requirements: [{ id, decision, ...more }] });

const noteOf = ({ note }) => ({ note: note.value.trim() || undefined });

export async function approve(run, requirement) {
  const about = await preview(run, "settle", { requirement: requirement.id });
  const isRepeat = about.kind === "unknown_outcome";
  const [value, readonly] = [spelt(about.arguments), isRepeat && ""];
  const earlier = about.earlier > 0 && `Earlier runs of this turn made ${counted(about.earlier, "call")} to this tool.`;
  return goOn(run, about, {
    title: `Approve the call to ${about.tool_name}`,
    fields: [
      field("Arguments (JSON)", "text", { value, code: true, required: "", readonly }),
      field("Note (optional)", "note"),
    ],
    pays: "This call, and the rest of the run.",
    warning: isRepeat ? "The call was cut off, and may have taken effect already." : earlier,
    button: "Approve",
    keywords(given) {
      const edited = given.text.value === value ? undefined : typedJson(given.text.value, "The arguments");
      if (edited === null) throw new Refusal("The arguments must be a JSON object.");
      return ruling(requirement, "confirmed", { tool_args: edited, ...noteOf(given) });
    },
  });
}

/** Marks that reorder or hide text become JSON's escapes, so that no argument can pass for another. */
function spelt(json) {
  const escaped = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return json.replace(/[\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, escaped);
}

export async function reject(run, requirement) {
  const about = await preview(run, "settle", { requirement: requirement.id });
  return goOn(run, about, {
    title: `Reject the call to ${about.tool_name}`,
    fields: field("Why, for the model (optional)", "note"),
    pays: "The rest of the run. The tool does not run.",
    button: "Reject",
    keywords: (given) => ruling(requirement, "rejected", noteOf(given)),
  });
}

export async function provide(run, requirement) {
  const about = await preview(run, "settle", { requirement: requirement.id });
  const formats = [
    ["text", "Text"],
    ["json", "JSON"],
  ];
  return goOn(run, about, {
    title: `Give the result of ${about.tool_name}`,
    fields: [field("Result", "text", { required: "" }), choice("Read it as", "format", formats)],
    pays: "The rest of the run. The tool does not run.",
    button: "Give the result",
    keywords: (given) =>
      ruling(requirement, "provided", { result: textOf(given, { is_json: given.format.value === "json" }) }),
  });
}

export async function resume(run) {
  return goOn(run, await preview(run, "resume"), {
    title: "Resume the run",
    pays: "What failed or was cut off, and the rest of the run.",
    button: "Resume",
    keywords: () => ({}),
  });
}

export async function keep(run) {
  return {
    title: "Keep this answer",
    body: forecast(
      ["Changes", "From now on, history shows only this answer for the turn. The others stay on the tape."],
      ["Pays for", "Nothing."],
    ),
    button: "Keep",
    send: async () => (await post(runUrl(run, "select"))).warnings,
  };
}

export async function cancel(run) {
  return {
    title: "Cancel the run",
    body: forecast(
      ["Changes", "The run ends, whichever process has it. What it has finished stays on the tape."],
      ["Pays for", "Nothing more."],
    ),
    button: "Cancel the run",
    async send() {
      if (!(await post(runUrl(run, "cancel"))).cancelled) throw new Refusal("The run had already ended.");
    },
  };
}
