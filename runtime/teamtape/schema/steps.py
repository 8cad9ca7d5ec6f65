"""What protocols and members exchange."""

from typing import Literal

from pydantic import ConfigDict, Field, model_validator

from teamtape.schema.base import Json, Record, as_released
from teamtape.schema.chat import Image, Message
from teamtape.schema.files import File

SELF = "self"
"""Whom to ask for the run's own model, on the run's own transcript."""
SUPERVISOR = "supervisor"
"""Whom to ask for the protocol's supervisor."""

StopReason = Literal[
    "finished",
    "rejected",
    "aborted",
    "timeout",
    "max_rounds",
    "max_steps",
    "max_model_calls",
    "max_tool_calls",
    "max_tokens",
    "max_cost",
    "cancelled",
    "error",
    "offline",
    "blocked",
]


class Verdict(Record):
    """A reviewer's judgement of one version of the work."""

    approved: bool
    feedback: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_bool(cls, value: object) -> object:
        return {"approved": value} if isinstance(value, bool) else value


class Decision(Record):
    """One move by a supervisor."""

    action: Literal["delegate", "revise", "finish", "abort"]
    reason: str = ""
    assignee: str | None = None
    task: str | None = None


class Move(Record):
    """A call to a tool that the protocol offered. A function member makes one by returning it."""

    name: str
    arguments: dict[str, Json] = Field(default_factory=dict)
    id: str = ""


class Step(Record):
    """One ask, refusal, compaction or stop, and what came of it."""

    id: int
    """Its place among the run's asks and refusals, from 0. A compaction or a stop has -1."""
    kind: Literal["ask", "refuse", "compact", "stop"] = "ask"
    member: str | None = None
    decided_by: str = "protocol"
    reason: str = ""
    round: int = 1
    task: str = ""
    feedback: str | None = None
    sees: tuple[int, ...] = ()
    answers: str | None = None
    output: Json = None
    error: str | None = None
    moves: tuple[Move, ...] = ()
    verdict: Verdict | None = None
    reviews: int | None = None
    """For a review, the step whose output it judges."""
    done: bool = True
    reused: bool = False
    dropped_turns: int = 0
    """How many turns of history were left out, because the model found the request too long."""
    cut_chars: int = 0
    """How many characters of tool results and earlier turns were left out, to make a request fit."""

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "cut_chars")

    @property
    def ok(self) -> bool:
        """Whether this step is a request that finished without an error."""
        return self.kind == "ask" and self.done and self.error is None


class Brief(Record):
    """All that a member is told."""

    model_config = ConfigDict(extra="forbid")

    input: Json = ""
    """The user's question."""
    task: str = ""
    outputs: dict[str, Json] = Field(default_factory=dict)
    """Each member's latest output, among the steps that the protocol shows."""
    feedback: str | None = None
    """The rejection or error to address."""
    work: Json = None
    """The latest output shown of anyone but the reviewer. This is what a reviewer judges."""
    steps: tuple[Step, ...] = ()
    round: int = 1
    instructions: str | None = None
    """What the user added when going back. A function also finds here the messages sent into the run."""
    offers: tuple[str, ...] = ()
    """The names of the moves that the member may make."""
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    session_state: dict[str, Json] = Field(default_factory=dict)
    """A function member may change it. The changes are kept if it returns."""
    history: tuple[Message, ...] = ()
    """For a function: the team's conversation with the user before this question."""

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "files", "history")
