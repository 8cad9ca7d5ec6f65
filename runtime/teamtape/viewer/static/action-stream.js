// What the members of a running run are writing, word by word. The rest of the page shows replies once they are whole.

import { announceChange, runUrl } from "./action-requests.js";
import { h } from "./dom.js";

export function liveText(run) {
  const url = runUrl(run, "events");
  return h("live-text.card", { role: "log", "aria-label": "Being written", "data-url": url, "data-run": run.id });
}

/** An element of its own, so that the stream is open exactly while it is on the page. */
class LiveText extends HTMLElement {
  #source;
  #writers = new Map();

  connectedCallback() {
    this.#source = new EventSource(this.dataset.url);
    const on = (name, hear) => this.#source.addEventListener(name, (event) => hear(JSON.parse(event.data)));
    on("text_delta", (event) => this.#write(event));
    for (const name of ["text_discarded", "tool_call_started", "routed"]) on(name, (event) => this.#forget(event));
    // The team's own answer stays until the page has it.
    on("run_ended", (event) => event.run_id === this.dataset.run || this.#forget(event));
    on("run_output", () => {
      this.#source.close();
      announceChange();
    });
  }

  disconnectedCallback() {
    this.#source.close();
  }

  #write({ run_id: id, member, content }) {
    if (!this.#writers.has(id)) {
      this.#writers.set(id, this.appendChild(h("div", h("small", member), h("div.text", { dir: "auto" }))));
    }
    const isAtEnd = this.scrollHeight - this.scrollTop - this.clientHeight < 4;
    this.#writers.get(id).lastChild.append(...h("span", content).childNodes);
    if (isAtEnd) this.scrollTop = this.scrollHeight;
  }

  #forget({ run_id: id }) {
    this.#writers.get(id)?.remove();
    this.#writers.delete(id);
  }
}

customElements.define("live-text", LiveText);
