// Scores with their intervals, as figures and as a strip.

import { h } from "./dom.js";

/** With three or four digits that matter. Figures that are read together share a `size`, and so their decimals. */
export function score(value, size = Math.abs(value)) {
  if (value === null) return "–";
  if (size >= 1e12 || (size > 0 && size < 1e-6)) return value.toExponential(2);
  const power = Math.floor(Math.log10(size || 1));
  const digits = Math.max(0, (power < 0 ? 2 : 3) - power);
  return value.toLocaleString("en", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    signDisplay: "negative",
  });
}

/** One item's score, without zeros at its end. */
export const plainScore = (value) => (value === null ? "–" : score(value).replace(/\.0+$|(\.\d*[1-9])0+$/, "$1"));

/** A range that holds all of these scores and their intervals. Shares are shown from 0 to 1, unless all are tiny. */
export function rangeOf(scores) {
  const values = scores.flatMap((each) => each.interval ?? [each.mean ?? 0]);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  return [low, high > low && high - low < 0.05 ? high : Math.max(1, high)];
}

export function scored(value, range, zero = false) {
  return h("span.scored", strip(value, range, zero), estimate(value));
}

function strip({ mean, interval, partial }, [low, high], zero) {
  const at = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const [from, to] = interval ?? [mean, mean];
  return h(
    "span.strip",
    { "aria-hidden": "true", class: partial && "partial" },
    zero && h("i.zero", { style: { left: at(0) } }),
    mean !== null && [
      h("i.whisker", { style: { left: at(from), right: `calc(100% - ${at(to)})` } }),
      h("i.dot", { style: { left: at(mean) } }),
    ],
  );
}

/** A `partial` one is of an evaluation that has not finished. */
export function estimate({ mean, interval, partial }) {
  const size = Math.max(...[mean, ...(interval ?? [])].map(Math.abs));
  return h(
    "span.estimate",
    h("b", score(mean, size)),
    interval && h("small", ` ${score(interval[0], size)} to ${score(interval[1], size)}`),
    partial && mean !== null && h("small", " so far"),
  );
}
