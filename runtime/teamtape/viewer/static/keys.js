// Shortcuts. Everything is also a plain link, reached with Tab.

const one = (selector) => document.querySelector(selector);

const ANYWHERE = new Map([
  ["j", () => moveAmongRows(1)],
  ["k", () => moveAmongRows(-1)],
  ["t", () => one(".bar[tabindex='0']")?.focus()],
  ["i", () => one(".inspector")?.focus()],
  ["d", () => one("[data-diff]")?.click()],
  ["u", () => one("[rel=up]")?.click()],
  ["[", () => one("[rel=prev]")?.click()],
  ["]", () => one("[rel=next]")?.click()],
  ["/", () => one("#find").select()],
]);

const ON_A_BAR = new Map([
  ["ArrowLeft", (bars, bar) => bars[bars.indexOf(bar) - 1]],
  ["ArrowRight", (bars, bar) => bars[bars.indexOf(bar) + 1]],
  ["ArrowUp", (bars, bar) => nearestInLane(bars, bar, -1)],
  ["ArrowDown", (bars, bar) => nearestInLane(bars, bar, 1)],
  ["Home", (bars) => bars[0]],
  ["End", (bars) => bars.at(-1)],
]);

export function listenToKeys() {
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("input, select, textarea")) {
      if (key === "Escape") one("main").focus({ preventScroll: true });
    } else if (target.matches(".bar") && ON_A_BAR.has(key)) {
      event.preventDefault();
      moveAmongBars(target, ON_A_BAR.get(key));
    } else if (ANYWHERE.has(key)) {
      event.preventDefault();
      ANYWHERE.get(key)();
    }
  });
}

function moveAmongRows(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const index = rows.indexOf(document.activeElement);
  rows[index < 0 ? 0 : index + step]?.focus();
}

function moveAmongBars(bar, choose) {
  const bars = [...bar.closest(".timeline").querySelectorAll(".bar")];
  const next = choose(
    bars.sort((a, b) => a.dataset.order - b.dataset.order),
    bar,
  );
  next?.focus();
  if (next?.matches("[data-pick]")) next.click();
}

function nearestInLane(bars, bar, step) {
  const distance = (other) => Math.abs(other.offsetLeft - bar.offsetLeft);
  const inLane = bars.filter((other) => Number(other.dataset.lane) === Number(bar.dataset.lane) + step);
  const calls = inLane.filter((other) => !other.matches(".run"));
  return (calls.length ? calls : inLane).sort((a, b) => distance(a) - distance(b))[0];
}
