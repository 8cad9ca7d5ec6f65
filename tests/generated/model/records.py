"""What the model keeps of a run."""

from collections import Counter
from collections.abc import Callable, Container, Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from generated.behaviour import despite_compaction, marks
from generated.model.state import Warnings, Writes
from generated.program import Call, Outcome, Program, Reply, Shown, views

if TYPE_CHECKING:
    from generated.model.runs import Run

T = TypeVar("T")
Work = Generator[str, None, T]
"""Yields a status whenever it must wait for the user, and goes on from there when it is resumed."""

SELF = "self"
GIVEN, MEMBER, TOP = range(3)
"""The order within a turn: a conversation that came with the question, members' runs, and the answers."""


class Place(NamedTuple):
    """Of a run in history."""

    turn: float
    rank: int
    order: int


class Failure(Exception):
    def __init__(self, stop_reason: str, *causes: Any) -> None:
        self.stop_reason, self.marks = stop_reason, marks(*causes)


class Interrupted(Exception):
    pass


@dataclass
class Brief:
    question: str
    task: str = ""
    outputs: dict[str, Any] = field(default_factory=dict)
    feedback: str = ""
    instructions: str = ""
    history: dict[Place, Shown] = field(default_factory=dict)
    """The conversation's turns."""
    messages: Sequence[str] = ()
    """What the user has sent into the run."""
    authors: dict[Place, str | None] = field(default_factory=dict)
    """Of the conversation's answers."""

    @property
    def conversation(self) -> Shown:
        return in_order(self.history)


def in_order(turns: dict[Place, Shown]) -> Shown:
    return tuple(each for place in sorted(turns) for each in turns[place])


@dataclass(frozen=True)
class Turn:
    """A run, as later runs are told of it."""

    transcript: Shown
    conversation: Shown
    """Only the user's words and the answer."""
    members: list[tuple[str, "Turn"]]
    """The runs below it, in the order of their ends."""
    given: Shown = ()
    author: str | None = None
    """The member whose output became the answer."""
    number: int = 0
    """Of a top run's turn in the session."""
    is_unchecked: bool = False
    """It has words of the user's that the reader's pre-hook has yet to see."""


@dataclass(frozen=True)
class Request:
    """What a protocol wants of a member."""

    member: str
    task: str = ""
    sees: Sequence["Step"] = ()
    feedback: str = ""
    by_leader: bool = False
    again: "Step | None" = None
    """Its answer that missed a message."""
    in_place: bool = False
    """That answer is withdrawn, with all the writes that led to it."""


@dataclass(eq=False)
class Step:
    """A member's answer, or one reply of the run's own model with the results of its calls."""

    member: str
    key: object = None
    """All that it depends on. A rerun takes a step of its source that has the same."""
    output: Any = None
    error: list[str] | None = None
    transfer: tuple[str, str] | None = None
    reply: Reply | None = None
    results: list[str] = field(default_factory=list)
    finished: dict[int, str] = field(default_factory=dict)
    """The results so far, by the call's place in the reply."""
    amounts: list[int] = field(default_factory=list)
    writes: Writes = field(default_factory=dict)
    lost_writes: bool = False
    warnings: Warnings = field(default_factory=list)
    turns: list[tuple[str, Turn]] = field(default_factory=list)
    """Of the member's run and those below it, for their history."""
    heard: int = 0
    """How many of the user's messages it has seen."""
    request: Request | None = None
    run: "Run | None" = None
    """The member's run, which goes on if its answer is withdrawn."""
    tool_results: list[str] = field(default_factory=list)
    """Of the member's run and those below it."""

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def said(self) -> list[str]:
        return marks(self.output, self.error, self.transfer)


@dataclass
class Held:
    member: str
    call: Call
    decision: str | None = None


@dataclass
class Shared:
    """What a top run shares with all the runs below it."""

    permitted: bool
    tenant: str
    """The call's dependency."""
    past: list[Turn]
    """The session's earlier turns, oldest first."""
    program: Program
    held: list[Held] = field(default_factory=list)
    spent: Counter[str] = field(default_factory=Counter)
    # These are set anew by each action.
    has_dependency: bool = True
    notes: dict[str, list[int]] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)
    at_call: Callable[["Run"], None] = lambda run: None
    """Called while a model works."""

    def request(self, name: str, shown: Shown) -> Shown:
        if self.program.compacts:
            shown = despite_compaction(shown, views(self.program.top)[name])
        self.outcome.requests.append((name, shown))
        return shown


def together(jobs: Sequence[Work[T]], queued: Container[int] = ()) -> Work[list[T]]:
    """Each goes as far as it can, in order, before they wait for the user. An error holds up those that are queued."""
    results: dict[int, T] = {}
    while True:
        statuses = []
        for number, job in enumerate(jobs):
            if number not in results and not (number in queued and "ERROR" in statuses):
                try:
                    statuses.append(next(job))
                except StopIteration as done:
                    results[number] = done.value
        if not statuses:
            return [results[number] for number in range(len(jobs))]
        yield "ERROR" if "ERROR" in statuses else "PAUSED"
