"""The 95% interval of one score."""

import math

from teamtape.evaluation.statistics import t_critical
from teamtape.stores.evaluation_records import Score

_Z = 1.959964


def interval(score: Score) -> tuple[float, float] | None:
    """Wilson's for right-or-wrong scores, where ten of ten is no certainty, and otherwise Student's."""
    mean, rows = score.mean, score.rows
    if rows < 2:
        return None
    # Among scores from 0 to 1, only those that are all 0 or 1 spread this widely.
    if math.isclose(score.stderr**2 * (rows - 1), mean * (1 - mean), abs_tol=1e-12):
        shrink = 1 + _Z**2 / rows
        centre = (mean + _Z**2 / (2 * rows)) / shrink
        margin = _Z * math.sqrt(mean * (1 - mean) / rows + (_Z / (2 * rows)) ** 2) / shrink
        return max(0, centre - margin), min(1, centre + margin)
    margin = t_critical(0.05, rows - 1) * score.stderr
    return mean - margin, mean + margin
