"""What `blame` found."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from teamtape.evaluation.blaming.evidence import Evidence
from teamtape.evaluation.report import spend_text
from teamtape.evaluation.statistics import wilson_interval
from teamtape.schema.base import Json
from teamtape.schema.outputs import Metrics
from teamtape.terminal import columns, counted, one_line, safe

_SHOWN_ITEMS = 10


@dataclass
class BlamedItem:
    """A wrong item. `member`, `step` and `run_id` are None where no single step is shown to be at fault."""

    id: str
    repeat: int
    source_run_id: str | None
    evidence: list[Evidence] = field(default_factory=list)
    """For each step that was tried, in order."""
    finished: bool = False
    member: str | None = None
    step: int | str | None = None
    turn: int | None = None
    run_id: str | None = None
    """The fork in which changing that step cured it."""

    @property
    def reason(self) -> str:
        if self.member is not None:
            turn = f" of turn {self.turn}" if self.turn != 1 else ""
            return f"{self.member}, at step {self.step}{turn}: {self.evidence[-1]}."
        if not self.finished:
            return "It has not been examined to the end."
        findings = Counter(each.finding for each in self.evidence)
        if skipped := findings["skipped"]:
            return f"No step that was tried is shown to be at fault, and {skipped} could not be tried."
        if findings["luck"] or findings["unclear"]:
            return "It can be cured, but no single step does that more often than luck."
        return "No single step cures it."


@dataclass(frozen=True)
class Share:
    """Of the wrong items that were examined, with Wilson's 95% interval."""

    items: int
    share: float
    low: float
    high: float


@dataclass(frozen=True)
class Blame:
    """Print it for a report."""

    evaluation: str
    scorer: str
    items: list[BlamedItem]
    members: dict[str, Share]
    """The most often at fault first. A leader goes by its team's name, and a nested member by its path."""
    metrics: Metrics
    """Of the probes. `metrics.reused` is what running each from scratch would have cost on top."""
    other_metrics: Metrics
    """Of judges and simulated users."""
    halted: str | None
    left_out: int
    """Items that are paused or have not run, and so are neither right nor wrong."""

    @property
    def complete(self) -> bool:
        return all(item.finished for item in self.items)

    @property
    def notes(self) -> list[str]:
        skips = Counter(each.note for item in self.items for each in item.evidence if each.finding == "skipped")
        notes = [f"{counted(count, 'step')} could not be tried: {note}" for note, count in skips.most_common(3)]
        if left := sum(not item.finished for item in self.items):
            why = f" It halted: {self.halted}" if self.halted else ""
            notes.append(f"The shares leave out {counted(left, 'item')}, until the same call is made again.{why}")
        if self.left_out:
            notes.append(f"It leaves out {counted(self.left_out, 'item')} that the evaluation has not finished.")
        return notes

    def to_dict(self) -> dict[str, Json]:
        return {
            "evaluation": self.evaluation,
            "scorer": self.scorer,
            "members": {name: asdict(share) for name, share in self.members.items()},
            "items": [asdict(item) | {"reason": item.reason} for item in self.items],
            "metrics": self.metrics.model_dump(),
            "other_metrics": self.other_metrics.model_dump(),
            "complete": self.complete,
            "halted": self.halted,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        examined = [item for item in self.items if item.finished]
        lines = [f"{self.evaluation}: {counted(len(self.items), 'wrong item')} by {self.scorer}"]
        rows = [
            [one_line(name), f"{each.items:,}", f"{each.share:.0%}", f"{each.low:.0%} to {each.high:.0%}"]
            for name, each in self.members.items()
        ]
        if nobody := sum(item.member is None for item in examined):
            rows.append(["(nobody)", f"{nobody:,}", f"{nobody / len(examined):.0%}", ""])
        lines += columns([["at fault", "items", "share", "95% interval"], *rows]) if rows else []
        for item in examined[:_SHOWN_ITEMS]:
            fork = f" See run {item.run_id}." if item.run_id else ""
            lines.append(one_line(f"{item.id}: {item.reason}{fork}"))
        if more := len(examined[_SHOWN_ITEMS:]):
            lines.append(f"And {more:,} more.")
        whole = self.metrics.model_calls + self.metrics.reused.model_calls
        lines.append(f"Spent {spend_text(self.metrics)}. From scratch, the probes would take {counted(whole, 'call')}.")
        if self.other_metrics.model_calls:
            lines.append(f"Judges and users spent {spend_text(self.other_metrics)}.")
        return safe("\n".join([*lines, *self.notes]))


def shares(items: list[BlamedItem], members: Iterable[str]) -> dict[str, Share]:
    if not (examined := [item for item in items if item.finished]):
        return {}
    counts = Counter(dict.fromkeys(members, 0))
    counts.update(item.member for item in examined if item.member is not None)
    return {
        name: Share(count, count / len(examined), *wilson_interval(count / len(examined), len(examined)))
        for name, count in counts.most_common()
    }
