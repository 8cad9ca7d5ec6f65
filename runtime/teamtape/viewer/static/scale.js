// Where a moment lies along a timeline. Time runs evenly, with three exceptions: a long stretch in which nothing
// worked is cut out, the shortest steps are widened until they can be clicked, and so is a fork's own short part.

const CUT_SHARE = 0.025;
const LEAST_SHARE = 0.008;
const LEAST_OWN_SHARE = 0.25;
const LONG_IDLE_SECONDS = 2;

/** `bars` have a start before their end. Places are fractions of the width. */
export function scaleOf(bars) {
  const moments = [...new Set(bars.flatMap((bar) => [bar.start, bar.end]))].sort((a, b) => a - b);
  const gaps = gapsBetween(moments, bars);
  const kept = gaps.reduce((sum, gap) => sum + (gap.cut ? 0 : gap.seconds), 0);
  const least = Math.min(LEAST_SHARE, 1 / gaps.length);
  const own = gaps.reduce((sum, gap) => sum + (gap.cut || gap.earlier ? 0 : gap.seconds), 0);
  const whole = (gap) => (gap.earlier ? kept : Math.min(kept, own / LEAST_OWN_SHARE));
  const shares = gaps.map((gap) => (gap.cut ? CUT_SHARE : Math.max(gap.seconds / whole(gap), least)));
  const total = shares.reduce((sum, share) => sum + share, 0);
  const places = [0];
  for (const share of shares) places.push(places.at(-1) + share / total);

  function place(moment) {
    const index = Math.max(
      0,
      gaps.findLastIndex((gap) => gap.start <= moment),
    );
    return places[index] + ((moment - gaps[index].start) / gaps[index].seconds) * (places[index + 1] - places[index]);
  }
  return { place, stretches: stretchesOf(gaps), steps: gaps.length };
}

function gapsBetween(moments, bars) {
  const work = bars.filter((bar) => bar.kind !== "run" && bar.kind !== "wait");
  const ownStart = Math.min(...bars.filter((bar) => bar.kind === "run" && !bar.reused).map((bar) => bar.start));
  const gaps = moments.slice(1).map((end, index) => {
    const start = moments[index];
    const idle = !work.some((bar) => bar.start <= start && bar.end >= end);
    return { start, end, seconds: end - start, idle, earlier: end <= ownStart };
  });
  const worked = gaps.reduce((sum, gap) => sum + (gap.idle ? 0 : gap.seconds), 0);
  const isLong = (gap) => gap.seconds > Math.max(LONG_IDLE_SECONDS, worked / 2);
  const cut = gaps.map((gap) => ({ ...gap, cut: gap.idle && (gap.end === ownStart || isLong(gap)) }));
  return cut.every((gap) => gap.cut) ? gaps : cut;
}

/** The unbroken stretches, each with the seconds that were cut out before it. */
function stretchesOf(gaps) {
  const stretches = [];
  let skipped = 0;
  for (const gap of gaps) {
    if (gap.cut) {
      skipped += gap.seconds;
    } else if (skipped || !stretches.length) {
      stretches.push({ start: gap.start, end: gap.end, earlier: gap.earlier, skipped });
      skipped = 0;
    } else {
      stretches.at(-1).end = gap.end;
    }
  }
  return stretches;
}
