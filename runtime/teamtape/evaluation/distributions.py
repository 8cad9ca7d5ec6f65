"""Student's t and the fair coin, both by way of the incomplete beta function.

Importing SciPy for these would take longer than all the rest of `teamtape compare`. The tests check them against it.
"""

import itertools
import math
from functools import lru_cache

_COUNTED_TOSSES = 200  # Up to here the ways are counted, so that a half is exactly 0.5.
_PRECISION = 1e-14
_NEARLY_ZERO = 1e-300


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
