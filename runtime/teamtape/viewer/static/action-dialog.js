// The dialog in which an action is explained, filled in and sent. It is outside <main>, so updates leave it alone.

import { announceChange } from "./action-requests.js";
import { Refusal, Unreachable } from "./api.js";
import { h } from "./dom.js";

const UNREACHABLE = "The viewer does not answer. Sending this again pays nothing twice.";
let isOpen = false;

/** `build` gives a form's `title`, `body`, the label of its `button`, and `send`, which is given the form's fields. */
export async function openDialog(build) {
  if (isOpen) return;
  isOpen = true;
  const dialog = h("dialog.action", { "aria-labelledby": "action-title" });
  const plan = await build().catch((error) => ({ title: "Not possible now", problem: explained(error) }));
  dialog.append(formOf(plan, dialog));
  dialog.addEventListener("close", () => dialog.remove());
  // The page's shortcuts are not for here.
  dialog.addEventListener("keydown", (event) => event.stopPropagation());
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.append(dialog);
  dialog.showModal();
  isOpen = false; // From here on, the dialog itself keeps clicks from the page.
}

function formOf({ title, body, button, send, problem }, dialog) {
  const submit = send && h("button.primary", button);
  const close = h("button", { type: "button" }, "Close");
  const alert = h("p.text.bad", { role: "alert" }, problem);
  const form = h("form", h("h2", { id: "action-title" }, title), body, alert, h("footer", close, submit));
  close.addEventListener("click", () => dialog.close());
  // The second click of a double click on the opener may land here, before anybody has read the form.
  submit?.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  form.addEventListener("keydown", (event) => {
    if (send && event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    event.stopPropagation();
    if (submit.disabled) return;
    submit.disabled = true;
    alert.replaceChildren();
    try {
      const warnings = await send(form.elements);
      announceChange();
      if (!warnings?.length) return dialog.close();
      alert.append(h("span", "It is done. ", warnings.join(" ")));
    } catch (error) {
      alert.append(h("span", explained(error)));
      submit.disabled = false;
    }
  });
  return form;
}

function explained(error) {
  if (error instanceof Unreachable) return UNREACHABLE;
  if (!(error instanceof Refusal)) reportError(error);
  return error.message;
}
