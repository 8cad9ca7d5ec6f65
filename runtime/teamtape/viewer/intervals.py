"""The 95% interval of one score. It is worked out here so that looking at scores needs no SciPy."""

import math

from teamtape.stores.evaluation_records import Score

_Z = 1.959964
_STUDENT = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}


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
    margin = _student(rows - 1) * score.stderr
    return mean - margin, mean + margin


def _student(freedom: int) -> float:
    """Past the table, the Cornish-Fisher expansion is right to three digits."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _STUDENT.get(freedom) or math.fsum(term / freedom**power for power, term in enumerate(terms))
