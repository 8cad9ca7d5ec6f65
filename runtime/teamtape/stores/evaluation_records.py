"""What is stored about an evaluation, as readers get it."""

from typing import NamedTuple

from pydantic import Field

from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, Output
from teamtape.terminal import mean_text

# The causes of failure that are no run's `stop_reason`.
UNFINISHED, BUDGET, FATAL, PAUSED, NO_SOURCE = "unfinished", "budget", "fatal", "paused", "no_source"
HELD_UP = (UNFINISHED, BUDGET, FATAL)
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
    halted: str | None = None
    """Why its latest pass gave up: the budget, or a model that needs a person."""
    setup: dict[str, Json]
    """What must stay the same for it to go on: digests of each part of the team, and the terms of its runs."""
    scorers: dict[str, str]
    """Each scorer's fingerprint."""


class Score(Output):
    """The mean over rows, each of which counts once, by the mean of its repeats. Failed items count as 0."""

    mean: float
    stderr: float
    """NaN for fewer than two rows."""
    rows: int
    errors: int = 0
    """Items on which the scorer raised. They are left out of the mean, as are the `unscored`."""
    unscored: int = 0
    error: str | None = None
    """One of those errors."""

    def __str__(self) -> str:
        return mean_text(self.mean, self.stderr)


class EvaluationInfo(Heading):
    total: int
    """The number of items: rows times repeats."""
    failures: dict[str, int]
    """The items without an answer, by cause."""
    scores: dict[str, Score]
    metrics: Metrics
    """The sum over its items."""
    reused_members: dict[str, int]
    """For each member, the number of items that took its result from another run."""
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
