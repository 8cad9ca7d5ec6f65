// What a person can do to a run. The server says what it offers, and without --allow-actions that is nothing.

import { openDialog } from "./action-dialog.js";
import * as forms from "./action-forms.js";
import { liveText } from "./action-stream.js";
import { read } from "./api.js";
import { h } from "./dom.js";

const offers = (run, action) => run.actions?.offered.includes(action) ?? false;

/** A button only opens a form, so no stray click can pay for anything. */
function opener(label, form, more = {}) {
  const button = h("button", { type: "button", "aria-haspopup": "dialog", ...more }, label);
  button.addEventListener("click", () => openDialog(form));
  return button;
}

export function actionsFor(run) {
  if (!run.actions) return null;
  const { offered, note } = run.actions;
  const buttons = [
    ["regenerate", "Regenerate"],
    ["edit", "Edit the question"],
    ["keep", "Keep this answer"],
    ["resume", "Resume"],
    ["cancel", "Cancel the run"],
  ]
    .filter(([action]) => offers(run, action))
    .map(([action, label]) => opener(label, () => forms[action](run)));
  return h(
    "div.run-actions",
    { role: "group", "aria-label": "Actions", "data-key": JSON.stringify([run.id, offered, note]) },
    h("div.actions", buttons, note && h("small", note)),
    offers(run, "watch") && liveText(run),
  );
}

export function stepActions(run, step) {
  if (!offers(run, "steps") || step.kind !== "ask") return null;
  const path = pathOf(run, step);
  if (run.actions.fixed_steps.includes(path[0])) return null;
  const about = `step ${path.join("/")}, ${step.member}`;
  return h(
    "div.actions.quiet",
    opener("Rerun", () => forms.rerun(run, path, about), { "aria-label": `Rerun ${about}` }),
    opener("Correct", () => forms.correct(run, path, about), { "aria-label": `Correct ${about}` }),
  );
}

/** The ids that lead to a step. A nested team's decisions follow the ask that started it. */
function pathOf(run, step) {
  const path = [step.id];
  for (let index = run.decisions.indexOf(step), depth = step.depth; depth > 0; index--) {
    const above = run.decisions[index];
    if (above.depth < depth) {
      path.unshift(above.id);
      depth = above.depth;
    }
  }
  return path;
}

export function requirementActions(run, requirement) {
  if (!offers(run, "settle")) return null;
  const button = (label, form) => opener(label, () => form(run, requirement));
  return h(
    "div.actions",
    { "data-key": requirement.id },
    requirement.kind === "confirmation" && button("Approve or edit", forms.approve),
    requirement.kind === "unknown_outcome" && button("Run it again", forms.approve),
    requirement.kind !== "confirmation" && button("Give its result", forms.provide),
    button("Reject", forms.reject),
  );
}

/** In the page's header, since an empty tape has no run to start from. */
export async function offerAsking() {
  const team = await read("team").catch(() => null);
  if (team) document.querySelector(".top form").before(opener("Ask", () => forms.ask(team), { class: "primary" }));
}
