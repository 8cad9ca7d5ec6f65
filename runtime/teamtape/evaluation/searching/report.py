"""What `optimize` found."""

from dataclasses import asdict, dataclass
from typing import Any

from teamtape.evaluation.comparison import Comparison
from teamtape.evaluation.report import spend_text
from teamtape.evaluation.statistics import Difference
from teamtape.schema.base import Json, as_text
from teamtape.schema.outputs import Metrics, Spend
from teamtape.terminal import columns, counted, one_line, safe


@dataclass(frozen=True)
class Trial:
    """One candidate, by its means on the rows that it saw. A mean of few rows is rough."""

    settings: dict[str, Any]
    name: str
    """For `load_evaluation`."""
    rows: int
    score: float | None
    cost: float | None
    """Of one item from scratch. None without prices."""
    model_calls: float | None
    objective: float | None
    on_frontier: bool

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={shown(value)}" for name, value in self.settings.items()) or "(unchanged)"


def shown(value: Any) -> str:
    """Short, and without the insides of a model or a function."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {shown(each)}' for name, each in value.items())}}}"
    if isinstance(value, str | int | float | None):
        return as_text(value)
    names = (getattr(value, attribute, None) for attribute in ("id", "name", "__name__"))
    return next((name for name in names if isinstance(name, str) and name), type(value).__name__)


@dataclass(frozen=True)
class Search:
    """Print it for a report."""

    name: str
    scorer: str
    cost_weight: float
    best: dict[str, Any] | None
    """The winner's settings. If the search halted, the leader's so far, or None."""
    baseline: dict[str, Any]
    trials: list[Trial]
    """The best first."""
    confirmation: Comparison | None
    """The winner minus the baseline, on rows that took no part in choosing."""
    gain: Difference | None
    """The same for what is maximised: the score less `cost_weight` times the cost."""
    metrics: Metrics
    """All that it spent, on judges and simulated users too."""
    grid: Spend
    """An estimate for every candidate on every row, with nothing shared."""
    halted: str | None
    notes: list[str]

    @property
    def complete(self) -> bool:
        return self.halted is None

    @property
    def confirmed(self) -> bool:
        """Whether the winner is shown to be better than the baseline."""
        return self.gain is not None and self.gain.significant and self.gain.difference > 0

    @property
    def frontier(self) -> list[Trial]:
        """The trials that no other beats in both score and cost, the cheapest first."""
        return sorted(
            (each for each in self.trials if each.on_frontier), key=lambda each: (each.cost or 0, each.model_calls or 0)
        )

    @property
    def verdict(self) -> str:
        if self.halted:
            return f"The search halted, so nothing is confirmed. The same call goes on with it. {self.halted}"
        if self.trials[0].settings is self.baseline:
            return "The baseline won, so nothing better was found."
        if self.gain is None:
            return "No held-out row has a score, so the winner is not confirmed, and its score is likely too high."
        evidence = self.gain.sentence("the baseline", "the winner")
        if self.confirmed:
            return f"The winner is better than the baseline, on rows that did not choose it. {evidence}"
        how = "worse than" if self.gain.significant else "not shown to be better than"
        return f"The winner is {how} the baseline, on rows that did not choose it. {evidence}"

    def to_dict(self) -> dict[str, Json]:
        def plain(settings: dict[str, Any] | None) -> Json:
            return settings and {name: _as_json(value) for name, value in settings.items()}

        return {
            "name": self.name,
            "scorer": self.scorer,
            "cost_weight": self.cost_weight,
            "best": plain(self.best),
            "baseline": plain(self.baseline),
            "trials": [vars(each) | {"settings": plain(each.settings), "label": each.label} for each in self.trials],
            "confirmation": None
            if self.confirmation is None
            else {name: _finite(each) for name, each in self.confirmation.items()},
            "gain": self.gain and _finite(self.gain),
            "confirmed": self.confirmed,
            "verdict": self.verdict,
            "metrics": self.metrics.model_dump(),
            "grid": self.grid.model_dump(),
            "complete": self.complete,
            "halted": self.halted,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        less = f" less {self.cost_weight:g} times the cost" if self.cost_weight else ""
        lines = [f"{self.name}: {counted(len(self.trials), 'candidate')}, by {self.scorer}{less}"]
        lines += [f"best: {one_line(self.trials[0].label)}"] if self.best is not None else []
        rows = [["", "settings", "rows", self.scorer, "cost", "model calls"]]
        listed = [
            each for each in self.trials if each.on_frontier or each is self.trials[0] or each.settings is self.baseline
        ]
        for each in sorted(listed, key=lambda each: (each.cost or 0, each.model_calls or 0)):
            marks = (
                ["best"] * (each.settings is self.best)
                + ["baseline"] * (each.settings is self.baseline)
                + ["frontier"] * each.on_frontier
            )
            figures = ["-" if value is None else f"{value:.3g}" for value in (each.score, each.cost, each.model_calls)]
            rows.append([", ".join(marks), one_line(each.label)[:100], f"{each.rows:,}", *figures])
        lines += columns(rows)
        if others := len(self.trials) - len(listed):
            lines.append(f"Not listed: {counted(others, 'candidate')} off the frontier.")
        lines.append(self.verdict)
        if self.confirmation and self.cost_weight and (quality := self.confirmation.get(self.scorer)):
            lines.append(f"By {self.scorer} alone: {quality.sentence('the baseline', 'the winner')}")
        lines.append(f"Spent {spend_text(self.metrics)}. The full grid would take about {spend_text(self.grid)}.")
        return safe("\n".join([*lines, *self.notes]))


def _as_json(value: Any) -> Json:
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if isinstance(value, dict):
        return {str(name): _as_json(each) for name, each in value.items()}
    return value if isinstance(value, str | int | float | None) else shown(value)


def _finite(difference: Difference) -> dict[str, Json]:
    """JSON has no NaN."""
    return {name: None if value != value else value for name, value in asdict(difference).items()}
