"""What a listener hears while a run goes on."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from teamtape.schema.base import Json, Record, as_released
from teamtape.schema.events import RequirementKind, RunStatus
from teamtape.schema.steps import Verdict


class EventPlace(NamedTuple):
    """Where on the tape a stream event comes from. For a model's text, that is the grant of its call."""

    position: int
    event: int
    """Its index in that row."""
    part: int = 0
    """One event on the tape may be told as several."""
    step: int | None = None
    """Set for the text of a call that is open."""
    summary: bool = False


class Piece(NamedTuple):
    """A part of an open call's text or reasoning. It replaces all from `offset` on."""

    path: str
    step: int
    position: int
    reasoning: bool
    offset: int
    content: str


class RunEvent(Record):
    """The base class of stream events."""

    run_id: str
    member: str
    """The name of the team, agent or function whose run this is."""
    cursor: str | None = None
    """Pass it to `watch(after=)`, in any process, for the events that follow this one."""

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "cursor")


class RunStarted(RunEvent):
    """A run has started: the top-level one or a member's."""

    event: Literal["run_started"] = "run_started"


class TextDelta(RunEvent):
    """The next piece of a reply's text."""

    event: Literal["text_delta"] = "text_delta"
    content: str


class ReasoningDelta(RunEvent):
    """A piece of what the model shows of its thinking. It is no part of the answer."""

    event: Literal["reasoning_delta"] = "reasoning_delta"
    content: str


class TextDiscarded(RunEvent):
    """Forget the text and the reasoning of this run's latest model call."""

    event: Literal["text_discarded"] = "text_discarded"
    reason: str


class ToolCallStarted(RunEvent):
    """A tool call has started."""

    event: Literal["tool_call_started"] = "tool_call_started"
    tool_name: str
    tool_args: dict[str, Json]


class ToolCallCompleted(RunEvent):
    """A tool call has ended, with a `result` or an `error`."""

    event: Literal["tool_call_completed"] = "tool_call_completed"
    tool_name: str
    result: Json = None
    error: str | None = None


class Routed(RunEvent):
    """A member is asked, or with `to=None`, a move is refused."""

    event: Literal["routed"] = "routed"
    to: str | None
    task: str = ""
    reason: str = ""
    round: int = 1


class StepReused(RunEvent):
    """A member that was just routed to is not asked after all, since another run's result answers it."""

    event: Literal["step_reused"] = "step_reused"
    of: str
    content: Json = None


class Reviewed(RunEvent):
    """The reviewer has given a verdict."""

    event: Literal["reviewed"] = "reviewed"
    reviewer: str
    verdict: Verdict


class Paused(RunEvent):
    """A tool call is waiting for a person."""

    event: Literal["paused"] = "paused"
    kind: RequirementKind
    tool_name: str
    tool_args: dict[str, Json]


class RunEnded(RunEvent):
    """A run has ended: the top-level one or a member's."""

    event: Literal["run_ended"] = "run_ended"
    status: RunStatus
    content: Json = None
    error: str | None = None


LiveEvent = Annotated[
    RunStarted
    | TextDelta
    | ReasoningDelta
    | TextDiscarded
    | ToolCallStarted
    | ToolCallCompleted
    | Routed
    | StepReused
    | Reviewed
    | Paused
    | RunEnded,
    Field(discriminator="event"),
]
