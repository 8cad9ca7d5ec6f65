"""What the probes of one step show, and when they have shown enough.

A probe changes the step, and whatever depends on it is done again. If that cures the item, the step may be at fault, or
a later one that only got another chance. So a control keeps the step's output and does all the later steps again. The
step is at fault if its probes cure the item significantly more often than its controls.
"""

from dataclasses import dataclass
from typing import Literal

from teamtape.evaluation.statistics import fisher_tail

_ALPHA = 0.02
"""Below the usual 0.05, since the test is made again after each pair."""
_MOST_PROBES = 4
"""Times `samples`, and at least `_ENOUGH_PROBES`."""
_ENOUGH_PROBES = 8

Finding = Literal["at fault", "no cure", "luck", "unclear", "skipped", "not tried"]


@dataclass
class Evidence:
    member: str
    step: int | str
    """As `rerun=` takes it."""
    turn: int
    probes: int = 0
    cures: int = 0
    controls: int = 0
    control_cures: int = 0
    finding: Finding | None = None
    """None until it is known, as when the budget ran out."""
    note: str | None = None
    """Why it was skipped."""
    run_id: str | None = None
    """The first probe that cured the item."""

    @property
    def p_value(self) -> float:
        return fisher_tail(self.cures, self.probes, self.control_cures, self.controls)

    def next_move(self, samples: int) -> Finding | Literal["probe", "control"]:
        if not self.cures:
            return "probe" if self.probes < samples else "no cure"
        if self.controls < self.probes:
            return "control"
        if self.p_value < _ALPHA:
            return "at fault"
        if self.control_cures >= 2 and self.cures - self.control_cures <= 1:
            return "luck"
        return "probe" if self.probes < max(_ENOUGH_PROBES, _MOST_PROBES * samples) else "unclear"

    def __str__(self) -> str:
        if self.note:
            return self.note
        controls = f", and keeping it {self.control_cures} of {self.controls}" if self.controls else ""
        return f"changing it cured {self.cures} of {self.probes} tries{controls}"
