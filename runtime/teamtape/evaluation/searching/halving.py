"""Successive halving: who goes on, and on how many rows. It is pure, so a search that resumes decides the same."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_FEWEST_ROWS = 10
"""No candidate is dropped on fewer."""


class Round(NamedTuple):
    rows: int
    candidates: int


class Mark(NamedTuple):
    """A candidate's means on one row."""

    score: float
    cost: float


Marks = Mapping[str, Mark]
"""By row id."""


def rounds(candidates: int, rows: int) -> list[Round]:
    """The rows double up to all of them, while the candidates fall evenly to two."""
    count = max(1, min(math.ceil(math.log2(candidates)), 1 + math.floor(math.log2(max(1, rows / _FEWEST_ROWS)))))
    return [
        Round(
            math.ceil(rows / 2 ** (count - 1 - number)),
            math.ceil(candidates * (2 / candidates) ** (number / (count - 1)) - 1e-9) if number else candidates,
        )
        for number in range(count)
    ]


def mean_of(marks: Marks, ids: Sequence[str]) -> Mark | None:
    if not (found := [marks[id] for id in ids if id in marks]):
        return None
    # A cost's last digits depend on which of its calls were reused, and must not tell equal candidates apart.
    return Mark(*(float(f"{math.fsum(values) / len(found):.12g}") for values in zip(*found, strict=True)))


def ranked(marks: Mapping[int, Marks], ids: Sequence[str], cost_weight: float) -> list[int]:
    """The best first. Of equals, the cheaper, and then the earlier."""

    def place(number: int) -> tuple[float, float, int]:
        mean = mean_of(marks[number], ids)
        return (
            (math.inf, 0, number)
            if mean is None
            else (round(cost_weight * mean.cost - mean.score, 12), mean.cost, number)
        )

    return sorted(marks, key=place)


def frontier(marks: Mapping[int, Marks]) -> list[int]:
    """Those that no other beats in both score and cost, on the rows that the two share."""

    def beats(other: Marks, own: Marks) -> bool:
        shared = [id for id in own if id in other]
        theirs, ours = mean_of(other, shared), mean_of(own, shared)
        return (
            theirs is not None
            and ours is not None
            and theirs != ours
            and theirs.score >= ours.score
            and theirs.cost <= ours.cost
        )

    # One that saw fewer rows may have been lucky on them, so it beats nobody who went further.
    return [
        number
        for number, own in marks.items()
        if own and not any(len(other) >= len(own) and beats(other, own) for other in marks.values())
    ]
