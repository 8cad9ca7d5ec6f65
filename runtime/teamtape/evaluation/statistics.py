"""Means, and paired differences, with their uncertainty.

Repeats of one item are not independent evidence about other items, so each item counts once, by its mean.
The distributions are computed here, since importing SciPy would take longer than all the rest of `teamtape compare`.
The tests check them against it.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Scores = Iterable[tuple[Hashable, float]]
"""Pairs of an item's id and a score. An item's repeats share its id, in any order."""

_ALPHA = 0.05
_Z = 1.959964
_COUNTED_TOSSES = 200  # Up to here the ways are counted, so that a half is exactly 0.5.
_PRECISION = 1e-14
_NEARLY_ZERO = 1e-300

Method = Literal["exact McNemar", "paired t", "sign"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    stderr: float
    """NaN for fewer than two items."""
    items: int


@dataclass(frozen=True)
class Difference:
    """The second's scores minus the first's, over the items that both have. `low` to `high` is the 95% interval."""

    difference: float
    stderr: float
    low: float
    high: float
    p_value: float
    method: Method
    wins: int
    """The items on which the second scored higher."""
    losses: int
    items: int
    unpaired: int
    """The items left out, because only one side has them."""

    @property
    def significant(self) -> bool:
        return self.p_value < _ALPHA

    def sentence(self, first: str = "the first", second: str = "the second") -> str:
        interval = f"95% interval {self.low:+.3g} to {self.high:+.3g}, " if self.items > 1 else ""
        evidence = f"{interval}{self._p_text()}; wins {self.wins}, losses {self.losses}, items {self.items}"
        if self.unpaired:
            evidence += f"; {self.unpaired} more left out, which only one side has"
        if not self.significant:
            return f"The data cannot tell {second} from {first}: the difference is {self.difference:+.3g} ({evidence})."
        direction = "higher" if self.difference > 0 else "lower"
        return f"Scores are {direction} for {second} than for {first}, by {abs(self.difference):.3g} ({evidence})."

    def _p_text(self) -> str:
        return f"p = {self.p_value:.2g}"

    def __str__(self) -> str:
        return self.sentence()


@dataclass(frozen=True)
class AdjustedDifference(Difference):
    """One of several that were tested together. `p_value` and the interval are still those of this one alone."""

    adjusted_p_value: float

    @property
    def significant(self) -> bool:
        return self.adjusted_p_value < _ALPHA

    def _p_text(self) -> str:
        adjusted = f", adjusted {self.adjusted_p_value:.2g}" if self.adjusted_p_value != self.p_value else ""
        return super()._p_text() + adjusted


def estimate(scores: Scores) -> Estimate:
    """The mean over items. Of no scores at all, it is NaN."""
    return _estimate(list(_item_means(scores).values()))


def paired_difference(first: Scores, second: Scores) -> Difference:
    """Compare two sets of scores item by item.

    The p-value is McNemar's exact one where every item's mean is 0 or 1, and otherwise the paired t-test's. The
    interval is Student's, which is too narrow when only a handful of items differ: trust the p-value there.
    """
    before, after = _item_means(first), _item_means(second)
    pairs = [(before[item], after[item]) for item in before if item in after]
    if not pairs:
        raise ValueError("The two evaluations have no scored item in common, so they cannot be compared.")
    # The same repeats, summed in another order, can differ in the last digit.
    changes = [0.0 if math.isclose(old, new, rel_tol=1e-12) else new - old for old, new in pairs]
    change = _estimate(changes)
    wins, losses = sum(each > 0 for each in changes), sum(each < 0 for each in changes)
    is_binary = all(value in (0, 1) for pair in pairs for value in pair)
    varies = not math.isclose(min(changes), max(changes), rel_tol=1e-9)

    method: Method = "exact McNemar" if is_binary else "paired t" if varies else "sign"
    if method == "paired t":
        p_value = t_tails(change.mean / change.stderr, change.items - 1)
    else:
        p_value = coin_tails(wins, losses)
    if is_binary and not varies:
        low, high = _interval_if_all_alike(change)
    else:
        margin = t_critical(_ALPHA, change.items - 1) * change.stderr
        low, high = change.mean - margin, change.mean + margin
    unpaired = len(before) + len(after) - 2 * len(pairs)
    return Difference(change.mean, change.stderr, low, high, p_value, method, wins, losses, len(pairs), unpaired)


def holm(differences: Sequence[Difference]) -> list[AdjustedDifference]:
    """Holm's correction: where nothing differs, the chance that any of these is significant is at most 5%."""
    adjusted, highest = {}, 0.0
    for rank, (place, each) in enumerate(sorted(enumerate(differences), key=lambda pair: pair[1].p_value)):
        adjusted[place] = highest = min(1.0, max(highest, (len(differences) - rank) * each.p_value))
    return [AdjustedDifference(**vars(each), adjusted_p_value=adjusted[at]) for at, each in enumerate(differences)]


def fewest_items(tests: int) -> int:
    """How many items must all go from right to wrong for that to be significant, among this many tests."""
    return next(items for items in itertools.count(1) if tests * coin_tails(0, items) < _ALPHA)


def _interval_if_all_alike(change: Estimate) -> tuple[float, float]:
    """A standard error of zero is no certainty: a share of other items may still differ, in either direction."""
    unseen = 1 - (_ALPHA / 2) ** (1 / change.items)
    return change.mean - unseen * (change.mean + 1), change.mean + unseen * (1 - change.mean)


def _item_means(scores: Scores) -> dict[Hashable, float]:
    totals: dict[Hashable, tuple[float, int]] = {}
    for item, score in scores:
        if not math.isfinite(score):
            raise ValueError(f"The score of item {item!r} is {score}.")
        total, count = totals.get(item, (0.0, 0))
        totals[item] = (total + score, count + 1)
    return {item: total / count for item, (total, count) in totals.items()}


def _estimate(values: Sequence[float]) -> Estimate:
    count = len(values)
    mean = math.fsum(values) / count if count else math.nan
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1) if count > 1 else math.nan
    return Estimate(mean, math.sqrt(variance / max(count, 1)), count)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """At 95%, for a share of `count` cases. Ten of ten is no certainty."""
    shrink = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrink
    margin = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / shrink
    return max(0, centre - margin), min(1, centre + margin)


def fisher_tail(hits: int, tries: int, other_hits: int, other_tries: int) -> float:
    """Fisher's exact test, one-sided: the chance that the first gets this many of the hits, if the two are alike."""
    all_hits = hits + other_hits
    ways = sum(math.comb(tries, own) * math.comb(other_tries, all_hits - own) for own in range(hits, all_hits + 1))
    return ways / math.comb(tries + other_tries, all_hits)


def t_tails(t: float, freedom: int) -> float:
    """The chance that Student's t lies further from zero than `t`, on either side."""
    square = t * t
    if math.isinf(square):
        return 0.0
    return _incomplete_beta(freedom / 2, 0.5, freedom / (freedom + square), square / (freedom + square))


@lru_cache(maxsize=256)
def t_critical(tails: float, freedom: int) -> float:
    """The inverse of `t_tails`. NaN without a degree of freedom."""
    if freedom < 1:
        return math.nan
    low, high = 0.0, 1 / tails  # Even at one degree of freedom, less than that much lies beyond.
    while high - low > _PRECISION * high:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > tails else (low, middle)
    return high


def coin_tails(heads: int, tails: int) -> float:
    """The chance that a fair coin's tosses split at least this unevenly."""
    fewer, more = sorted((heads, tails))
    if more - fewer < 2:
        return 1.0
    if (tosses := heads + tails) <= _COUNTED_TOSSES:
        return 2 * sum(math.comb(tosses, count) for count in range(fewer + 1)) / (1 << tosses)
    return 2 * _incomplete_beta(more, fewer + 1, 0.5, 0.5)


def _incomplete_beta(a: float, b: float, x: float, rest: float) -> float:
    """The regularised one. `rest` is 1 - x, given apart so that neither loses digits near zero."""
    if x == 0 or rest == 0:
        return x
    power = math.exp(math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log(rest))
    # The fraction converges quickly on the near side of the mean, and the function is symmetric.
    if x < (a + 1) / (a + b + 2):
        return power / (a * _fraction(a, b, x))
    return 1 - power / (b * _fraction(b, a, rest))


def _fraction(a: float, b: float, x: float) -> float:
    """1 + d1 / (1 + d2 / (1 + ...)), by Lentz's method."""
    value, above, below = 1.0, 1.0, 0.0
    for number in itertools.count(1):
        half = number // 2
        top = -(a + half) * (a + b + half) if number % 2 else half * (b - half)
        term = top * x / ((a + number - 1) * (a + number))
        above = 1 + term / above or _NEARLY_ZERO
        below = 1 / (1 + term * below or _NEARLY_ZERO)
        value *= above * below
        if abs(above * below - 1) < _PRECISION:
            break
    return value
