"""What a protocol sees, and what it may say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from teamtape.schema.base import Json
from teamtape.schema.chat import ToolSpec
from teamtape.schema.events import RunKind
from teamtape.schema.steps import SUPERVISOR, Step, StopReason, Verdict


@dataclass(frozen=True, kw_only=True)
class Roster:
    """What a protocol knows about its team: the members, their roles and the reviewer."""

    members: tuple[str, ...]
    """In the order given, with the reviewer."""
    reviewer: str | None = None
    require_approval: bool = False
    has_model: bool = True
    roles: Mapping[str, str] = field(default_factory=dict)
    kinds: Mapping[str, RunKind] = field(default_factory=dict)

    @property
    def workers(self) -> tuple[str, ...]:
        """The members other than the reviewer."""
        return tuple(name for name in self.members if name != self.reviewer)


@dataclass(frozen=True, kw_only=True)
class View(Roster):
    """The run so far, as given to `decide`. No step is in progress, so each has its output or its error."""

    input: Json = ""
    steps: tuple[Step, ...] = ()
    round: int = 1
    session_state: Mapping[str, Json] = field(default_factory=dict)
    previous: str | None = None
    """The member who answered the turn before."""

    @property
    def work(self) -> Step | None:
        """The latest output of anyone but the reviewer."""
        return next((step for step in reversed(self.steps) if is_work(step, self.reviewer)), None)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on `work`. Later work voids it."""
        work = self.work
        return verdict_on(self.steps, work.id) if work else None

    def latest(self, *members: str) -> tuple[int, ...]:
        """For `Ask.sees`: the last answered step of each of these members, or of every member."""
        last = {step.member: step.id for step in self.steps if step.ok and step.member in (members or self.members)}
        return tuple(sorted(last.values()))


def is_work(step: Step, reviewer: str | None) -> bool:
    return step.ok and not step.moves and step.member not in (reviewer, SUPERVISOR)


def verdict_on(steps: Sequence[Step], work: int) -> Verdict | None:
    return next((step.verdict for step in reversed(steps) if step.reviews == work and step.verdict), None)


@dataclass(frozen=True)
class Ask:
    """Give a task to a member, the `SUPERVISOR`, or `SELF` (the team's own model)."""

    who: str
    task: str = ""
    sees: Sequence[int] = ()
    """The ids of the steps that it is shown. `SELF` sees its whole transcript instead."""
    feedback: str | None = None
    schema: type[BaseModel] | Mapping[str, Json] | None = None
    """The form of the answer, as a pydantic model or a JSON Schema."""
    model: Any = None
    """A model to use in place of the member's own."""
    offers: Sequence[ToolSpec] = ()
    """Extra tools, whose calls come back unexecuted as the step's `moves`."""
    answers: str | None = None
    """The id of the move that this ask settles."""
    new_round: bool = False
    reason: str = ""
    decided_by: str = "protocol"
    enforce: bool = True
    """If false, an answer that misses `schema` comes back as it is, for the protocol to judge."""
    max_chars: int | None = None
    """A cap on the total size of the outputs shown."""
    resumes: int | None = None
    """A failed step of the same member. This ask takes up its work, and does not call its tools again."""


@dataclass(frozen=True)
class Refuse:
    """Refuse a model's or member's decision. This is recorded, and counts as a step."""

    reason: str
    answers: str | None = None


@dataclass(frozen=True)
class Finish:
    """End with this step's output, word for word."""

    step: int | Step
    reason: str = ""


@dataclass(frozen=True)
class Abort:
    """Stop the run without an answer."""

    reason: str
    stop_reason: StopReason = "aborted"


Moves = Sequence[Ask | Refuse] | Finish | Abort
"""What `decide` returns."""


class Route(NamedTuple):
    """One line of `team.check()`: in this state, this happens next."""

    when: str
    then: str


class Rejection(Route):
    """The route that rejected work takes."""


class Protocol:
    """Decides who acts next, as a pure function of the run so far.

    Only `decide` is required, and a protocol need not inherit from this class.
    """

    name = ""
    """Stored with each run. It defaults to the name of the class."""
    supervised = False
    """Whether it asks the `SUPERVISOR`: its attribute `supervisor`, or if that is None, the team's model."""

    def decide(self, view: View) -> Moves:
        """Return what happens next: `Finish`, `Abort`, or a list of `Ask` and `Refuse` to run in parallel."""
        raise NotImplementedError

    def check(self, roster: Roster) -> Sequence[Route]:
        """Raise `ConfigurationError` if this team cannot work. Otherwise return the routes for `team.check()`."""
        return ()

    def instructions(self, roster: Roster) -> str:
        """Text to add to the leader's system prompt."""
        return ""
