// Shows the page that the address names, and keeps it up to date.

import { offerAsking } from "./actions.js";
import { Refusal, Unreachable } from "./api.js";
import { blamePage } from "./blame.js";
import { comparisonPage } from "./comparison.js";
import { diffPage } from "./diff.js";
import { fillSlots, h, patchChildren } from "./dom.js";
import { evaluationPage } from "./evaluation.js";
import { evaluationsPage } from "./evaluations.js";
import { itemPage } from "./item.js";
import { listenToKeys } from "./keys.js";
import { searchPage } from "./optimize.js";
import { empty } from "./parts.js";
import { keepingPlace, restorePlace, savePlace } from "./place.js";
import { currentRoute, href } from "./route.js";
import { runPage } from "./run.js";
import { inboxPage, runsPage } from "./search.js";
import { findPage, sessionPage, sessionsPage } from "./sessions.js";

const PAGES = new Map([
  ["", sessionsPage],
  ["session", sessionPage],
  ["find", findPage],
  ["runs", runsPage],
  ["inbox", inboxPage],
  ["run", runPage],
  ["diff", diffPage],
  ["evaluations", evaluationsPage],
  ["evaluation", evaluationPage],
  ["item", itemPage],
  ["comparison", comparisonPage],
  ["blame", blamePage],
  ["optimize", searchPage],
]);
const POLL_MS = { least: 700, most: 10_000 };
// A page that is slow to read is read less often, so that watching never takes much from the runs themselves.
const REST_PER_READ = 8;

const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
let shown = null;
let shownHash = null;
let latest = 0;
let timer;

async function refresh() {
  clearTimeout(timer);
  const [ticket, began, route] = [++latest, performance.now(), currentRoute()];
  const page = await load(route);
  if (ticket !== latest) return;
  trouble.textContent = page ? "" : "The viewer has stopped, so this page no longer updates.";
  if (page) show(page, route);
  const rest = Math.max(POLL_MS.least, REST_PER_READ * (performance.now() - began));
  if (!document.hidden) timer = setTimeout(refresh, Math.min(rest, POLL_MS.most));
}

async function load({ name, parameters }) {
  try {
    if (!PAGES.has(name)) throw new Refusal("There is no such page.");
    return await PAGES.get(name)(parameters);
  } catch (error) {
    if (error instanceof Unreachable) return null;
    if (error instanceof Refusal) return { title: "Nothing here", body: empty(error.message) };
    reportError(error);
    return { title: "Error", body: empty(`This page cannot be drawn: ${error.message}`) };
  }
}

function show(page, { name, parameters }) {
  document.title = `${page.title} · teamtape`;
  for (const link of document.querySelectorAll("[data-section]")) {
    link.ariaCurrent = link.dataset.section === (page.section ?? "sessions") ? "true" : null;
  }
  // These change a part of the page, so focus and scroll stay where they are.
  const address = href(name, { ...parameters, pick: null, form: null, scorer: null, price: null, which: null });
  const [isSamePage, isPoll, place] = [address === shown, location.hash === shownHash, history.state];
  [shown, shownHash] = [address, location.hash];
  if (isPoll && isSamePage) return keepingPlace(main, () => update(page));
  if (isSamePage) {
    update(page);
    return remember();
  }
  main.replaceChildren(...h("main", page.body).childNodes);
  fillSlots(main);
  main.querySelector(".bar[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  restorePlace(main, place);
  remember();
}

function remember() {
  // While the next page loads, the place on this one must not be saved as that page's.
  if (location.hash === shownHash) savePlace(main);
}

function update(page) {
  const step = main.querySelector(".inspector > div");
  patchChildren(main, h("main", page.body));
  fillSlots(main);
  // Another step is read from its start.
  if (step && !step.isConnected) main.querySelector(".inspector")?.scrollTo(0, 0);
}

function submit(event) {
  event.preventDefault();
  const filled = [...new FormData(event.target)].filter(([, value]) => value !== "");
  location.hash = href(event.target.dataset.route, Object.fromEntries(filled));
}

function pickInPlace(event) {
  const link = event.target.closest("a[data-pick]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // Looking at one step after another should not fill the history.
  event.preventDefault();
  location.replace(link.getAttribute("href"));
  // In one column, the details would change out of sight. The arrow keys, though, must keep the timeline in sight.
  const details = main.querySelector(".inspector");
  const byArrow = link.matches(".bar") && !event.isTrusted;
  if (!byArrow && getComputedStyle(details).position === "static") details.scrollIntoView();
}

addEventListener("hashchange", refresh);
addEventListener("visibilitychange", refresh);
addEventListener("tapechange", refresh);
addEventListener("submit", submit);
addEventListener("click", pickInPlace);
for (const event of ["scrollend", "focusin", "click"]) addEventListener(event, remember, { capture: true });
// The browser would scroll before the page is drawn, and so stop at the end of the one before.
history.scrollRestoration = "manual";
listenToKeys();
offerAsking();
refresh();
