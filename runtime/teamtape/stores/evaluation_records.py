"""What is stored about an evaluation, as readers get it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from pydantic import Field

from teamtape.schema.base import Json
from teamtape.schema.errors import check_count
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, Output
from teamtape.terminal import mean_text

# The causes of failure that are no run's `stop_reason`.
UNFINISHED, BUDGET, FATAL, PAUSED, NO_SOURCE = "unfinished", "budget", "fatal", "paused", "no_source"
OFFLINE, USER, ENVIRONMENT = "offline", "user", "environment"
HELD_UP = (UNFINISHED, BUDGET, FATAL, OFFLINE, USER, ENVIRONMENT)
"""These say nothing about the team, and evaluating again goes on with them."""


class Case(NamedTuple):
    """A row as it is stored. All but the id are JSON texts."""

    id: str
    input: str
    target: str
    state: str
    data: str


class Heading(Output):
    name: str
    key: str
    """Random, so that its runs' ids are its own."""
    team: str
    created_at: float
    updated_at: float
    repeats: int
    regenerated_from: str | None = None
    reused_from: str | None = None
    part_of: str | None = None
    """The search that it is a trial of, or the evaluation that it probes."""
    halted: str | None = None
    """Why its latest pass gave up: the budget, or a model that needs a person."""
    setup: dict[str, Json]
    """What must stay the same for it to go on: digests of each part of the team, and the terms of its runs."""
    scorers: dict[str, str]
    """Each scorer's fingerprint."""

    @property
    def batch(self) -> str:
        """Whose budget and replies its runs share. All the trials of a search have one."""
        return str(self.setup.get("batch") or self.name)


class RowScore(NamedTuple):
    """One scorer on the repeats of one row."""

    mean: float | None
    counted: int
    """The repeats in that mean: those with a score, and those without an answer."""
    right: int
    wrong: int
    errors: int
    unscored: int
    not_applicable: int
    error: str | None


class ScoreSummary(Output):
    """The mean over rows, each of which counts once, by the mean of its repeats. Failed items count as 0."""

    mean: float
    stderr: float
    """NaN for fewer than two rows."""
    rows: int
    errors: int = 0
    """Items on which the scorer raised. They are left out of the mean, as are the next two."""
    unscored: int = 0
    not_applicable: int = 0
    error: str | None = None
    """One of those errors."""
    scorer: str = Field(default="", exclude=True, repr=False)
    """Its own name, unless it came in a dict."""
    tallies: tuple[tuple[int, int, int], ...] | None = Field(default=None, exclude=True, repr=False)
    """So many repeats, so many of them right, and the number of such rows. None unless all scores are 0 or 1."""

    @classmethod
    def of(cls, scorer: str, found: Sequence[tuple[RowScore, int]]) -> Self:
        """From each kind of row, with how many there are."""
        means = [(row.mean, count) for row, count in found if row.mean is not None]
        rows = sum(count for _, count in means)
        mean = math.fsum(value * count for value, count in means) / rows if rows else math.nan
        squares = math.fsum((value - mean) ** 2 * count for value, count in means)
        tallies: Counter[tuple[int, int]] = Counter()
        for row, count in found:
            tallies[row.counted, row.right] += count
        is_binary = all(row.right + row.wrong == row.counted for row, _ in found)
        return cls(
            scorer=scorer,
            mean=mean,
            stderr=math.sqrt(squares / (rows - 1) / rows) if rows > 1 else math.nan,
            rows=rows,
            errors=sum(row.errors * count for row, count in found),
            unscored=sum(row.unscored * count for row, count in found),
            not_applicable=sum(row.not_applicable * count for row, count in found),
            error=min((row.error for row, _ in found if row.error), default=None),
            tallies=tuple((*tally, count) for tally, count in sorted(tallies.items())) if is_binary else None,
        )

    def pass_at(self, k: int) -> float:
        """pass@k: the unbiased estimate of the chance that any of `k` repeats of a row is right."""
        return 1 - self._chance_of_all(k, right=False)

    def pass_all(self, k: int) -> float:
        """pass^k: the same for all `k` being right."""
        return self._chance_of_all(k, right=True)

    def _chance_of_all(self, k: int, right: bool) -> float:
        check_count("k", k)
        if self.tallies is None:
            raise ValueError("pass@k and pass^k need scores that are all 0 or 1, and this scorer gave others.")
        scored = [tally for tally in self.tallies if tally[0]]
        # Leaving out the rows with too few would favour some rows over others.
        if (fewest := min((repeats for repeats, _, _ in scored), default=0)) < k:
            raise ValueError(f"k={k} needs {k} scored repeats of every row, and a row has {fewest}. See repeats=.")
        chances = (
            math.comb(passed if right else repeats - passed, k) / math.comb(repeats, k) * count
            for repeats, passed, count in scored
        )
        return math.fsum(chances) / self.rows

    def __str__(self) -> str:
        return mean_text(self.mean, self.stderr)


class EvaluationInfo(Heading):
    total: int
    """The number of items: rows times repeats."""
    failures: dict[str, int]
    """The items without an answer, by cause."""
    scores: dict[str, ScoreSummary]
    metrics: Metrics
    """The sum over the team's runs."""
    judge_metrics: Metrics = Field(default_factory=Metrics)
    user_metrics: Metrics = Field(default_factory=Metrics)
    cut_off: int = 0
    """The answered conversations that reached `max_turns`."""
    item_price: dict[str, float | None] = Field(default_factory=dict)
    """The team's mean model calls, tokens, cost and seconds for one item that has run, spent and reused together."""
    reused_members: dict[str, int]
    """For each member, the number of items that took its work from the tape, and paid for no model call."""
    failed_members: dict[str, int]
    """For each member, the number of items that have an answer although it failed."""

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def unfinished(self) -> int:
        """Those of the failed items that evaluating again goes on with."""
        return sum(self.failures.get(cause, 0) for cause in HELD_UP)


class Item(Output):
    """One repeat of one row. `position` and `repeat` count from 1."""

    id: str
    position: int
    repeat: int
    input: Json
    target: Json
    session_state: dict[str, Json]
    row: dict[str, Json]
    run_id: str | None
    session_id: str | None
    status: RunStatus
    cause: str | None
    """None if it has an answer."""
    error: str | None
    content: Json
    reused_members: list[str]
    failed_members: list[str]
    metrics: Metrics
    scores: dict[str, float] = Field(default_factory=dict)
    """Only an item with an answer is scored."""
    scorer_errors: dict[str, str] = Field(default_factory=dict)
    explanations: dict[str, str] = Field(default_factory=dict)
    """What a scorer or a judge said of its score."""
    outcome: Json = None
    """What its environment's `outcome()` returned."""
    earlier_run_ids: list[str] = Field(default_factory=list)
    """The turns of its conversation before `run_id`."""
    judge_run_ids: list[str] = Field(default_factory=list)
    user_run_ids: list[str] = Field(default_factory=list)


class StoredScore(NamedTuple):
    """With neither a value nor an error, the scorer does not apply to the item, or returned a dict."""

    scorer: str
    value: float | None = None
    error: str | None = None
    explanation: str | None = None
    parent: str | None = None
    """The scorer that returned this one in a dict."""


class OtherRun(NamedTuple):
    """A run that an item needed, and that is not the team's."""

    run_id: str
    role: Literal["judge", "user"]
    metrics: Metrics


class Result(NamedTuple):
    """What one pass made of an item."""

    item: Item
    scores: dict[str, list[StoredScore]]
    """By scorer, in place of all that it gave before."""
    others: list[OtherRun]
