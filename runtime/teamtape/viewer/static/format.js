// Numbers, times and ids as people read them.

export const number = (value) => Math.round(value).toLocaleString("en");

export const brief = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Prices name no currency, so neither does a cost. */
export function cost(value) {
  if (value === null) return "–";
  return value.toLocaleString("en", value >= 1 ? { maximumFractionDigits: 2 } : { maximumSignificantDigits: 3 });
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  if (seconds < 7200) return `${Number((seconds / 60).toFixed(1))} min`;
  if (seconds < 172800) return `${Number((seconds / 3600).toFixed(1))} h`;
  return `${Math.round(seconds / 86400)} days`;
}

export function moment(epochSeconds) {
  const date = new Date(epochSeconds * 1000);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return date.toLocaleString("en", { year, month: "short", day: "numeric", ...clock });
}

/** Generated ids are cut short. One that somebody chose is left whole. */
export function shortId(id) {
  if (/^[0-9a-f]{8}[0-9a-f-]{12,}$/.test(id)) return id.slice(0, 8);
  return id.replace(/^(eval-[0-9a-f]{4})[0-9a-f]+-0*(\d+-\d+)$/, "$1…$2");
}

/** Round values for an axis, about `count` of them. */
export function ticks(low, high, count) {
  const rough = (high - low) / count;
  if (!(rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}
