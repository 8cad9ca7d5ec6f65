"""The events on the tape.

This is the stored format. A field at its default is left out when stored, so a default never changes.
Fields documented as "JSON text" are nested as strings so that the store keeps one copy of each.
"""

from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from teamtape.schema.base import Json, Record
from teamtape.schema.chat import Image, Message, ToolSpec, Usage, Window
from teamtape.schema.files import File
from teamtape.schema.history import ContextLimit, Shortening, TurnKey
from teamtape.schema.limits import Caps
from teamtape.schema.steps import Move, StopReason

FORMAT_VERSION = 2
"""`stores/formats.py` has the path to it from each earlier one."""

RunKind = Literal["team", "agent", "function"]
RequirementKind = Literal["confirmation", "unknown_outcome", "external_execution"]


class RunStatus(StrEnum):
    """The state of a run. Only `completed` and `regenerated` runs have an answer."""

    pending = "PENDING"
    running = "RUNNING"
    paused = "PAUSED"
    completed = "COMPLETED"
    stopped = "STOPPED"
    cancelled = "CANCELLED"
    error = "ERROR"
    regenerated = "REGENERATED"


ANSWERED = (RunStatus.completed, RunStatus.regenerated)


class Delta(Record):
    """A change to the session's state, key by key."""

    put: dict[str, Json] = Field(default_factory=dict)
    drop: tuple[str, ...] = ()
    merge: bool = False
    """Whether it is merged with parallel changes. On tapes without this, the member asked last won in silence."""
    defaults: dict[str, Json] = Field(default_factory=dict)
    """What a member started from, for the keys that came from its own defaults."""


NO_CHANGE = Delta()


def _no_change() -> Delta:
    return NO_CHANGE  # As a plain default, pydantic would deep-copy it for every event.


class Outline(Record):
    """The shape of a team: enough to tell whether a run can go on, and whether a member has changed."""

    name: str
    kind: RunKind
    fingerprint: str
    protocol: str = ""
    tools: tuple[str, ...] = ()
    output_schema: str | None = None
    """JSON text."""
    members: dict[str, "Outline"] = Field(default_factory=dict)
    remembers: bool = False
    """It is shown history, or one of its members is."""
    checks_input: bool = False
    """It has pre-hooks, so its models may be shown no words of the user's that have not passed them."""


class Definition(Record):
    outline: Outline
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    model: dict[str, Json] | None = None
    reviewer: str | None = None
    window: Window | None = None
    max_tool_result_chars: int | None = None


@lru_cache(maxsize=256)
def read_definition(text: str) -> Definition:
    return Definition.model_validate_json(text)


class Cut(Record):
    """A checkpoint: so many steps, the last of them perhaps only up to its `exchanges`-th reply."""

    steps: int = 0
    exchanges: int | None = None


class Change(Record):
    """What a fork does differently at one step of its base. `core/targets.py` explains the kinds."""

    steps: tuple[int, ...]
    """The step's id, after those of the nested teams' steps that lead to it."""
    kind: Literal["rerun", "correct", "keep"] = "rerun"
    output: Json = None
    other_model: bool = False
    """The step is rerun with the model that the command brings."""
    name: str = ""
    """As the user gave it."""


class Fork(Record):
    """Where a run comes from: `base`, folded up to `position`. `core/forks.py` explains each mode."""

    mode: Literal["regenerate", "branch", "follow_up", "edit", "rerun", "reuse"]
    base: str
    position: int
    source: str | None = None
    """The run that the user forked, if that is not `base`."""
    cut: Cut = Cut()
    message_index: int | None = None
    steering: str | None = None
    model: str | None = None
    rerun: tuple[str, ...] = ()
    trust: tuple[str, ...] = ()
    """The members whose results a run that reuses another takes whole."""
    outputs: dict[str, Json] = Field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    keeps_failures: bool = False
    """A step that failed is not asked again, so that the changes are all that differs."""
    heard: int | None = None
    """How many of the user's later messages it keeps, if not all."""
    redoes: tuple[int, ...] = ()
    """The members' steps that went on with the last of those. Each keeps only what it had done before it."""
    windowed: bool = False
    """A follow-up that keeps only its source's turn. It reads the turns before that as history."""
    amends: bool = False
    """A member's run goes on from one whose changes to the state its team already has."""


class Turn(Record):
    """A top run's place in its session."""

    run_id: str
    number: int
    slot: int = 0
    """Runs with one slot replace each other as the turn's answer."""
    history: tuple[int, int] = (0, 0)
    """It sees the turns before this number, as they stood at this position."""
    previous: str | None = None
    user_id: str | None = None
    metadata: dict[str, Json] = Field(default_factory=dict)
    given: tuple[str, ...] = ()
    """The keys of the state that the caller set."""
    request: str = ""
    """A digest of the call, to tell a repeated run id from a clash."""
    protocol: str | None = None
    """Which of the team's allowed protocols the caller chose."""
    batch: str | None = None
    queued: bool = False
    """It waits for the runs that began before it. `Admitted` ends that."""
    sample: str = ""
    """Which of its evaluation's independent samples it is. Only the same sample shares replies with it."""
    has_environment: bool = False

    @property
    def follows_up(self) -> bool:
        """A follow-up takes its `history` from the run that began the chain."""
        return self.history[0] < self.number


def _usual_limits() -> Caps:
    """Most top runs have these, and need not store them. They stay so even if the defaults of `Limits` move."""
    return {"max_rounds": 10, "max_steps": 100, "timeout_seconds": 600, "max_model_calls": 100, "max_tool_calls": 200}


class Terms(Record):
    """What a run may do, from its start or from one resumption."""

    limits: Caps = Field(default_factory=_usual_limits)
    permissions: tuple[str, ...] = ()
    batch_limits: Caps = Field(default_factory=dict)
    command: str = ""
    attempt: int = 0
    dependencies: tuple[str, ...] = ()
    """The names, and never the values, of all that its calls were given. It tells a forgotten one from a typo."""


class Started(Record):
    t: Literal["started"] = "started"
    definition: str
    """JSON text of a `Definition`."""
    input: Json = ""
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    state: str = "{}"
    """JSON text."""
    terms: Terms = Field(default_factory=Terms)
    turn: Turn | None = None
    fork: Fork | None = None
    messages: tuple[Message, ...] = ()
    """The conversation that the caller gave before the question."""
    unsteered: Json = None
    """A member's input without this run's further instructions, for its history."""
    in_conversation: bool = False
    """A member's run that is shown its team's conversation with the user."""


class Admitted(Record):
    """A queued run's turn has come. It starts from the session as that is now."""

    t: Literal["admitted"] = "admitted"
    history: tuple[int, int]
    previous: str | None = None
    state: str = "{}"
    """JSON text."""
    given: tuple[str, ...] = ()


class Resumed(Record):
    t: Literal["resumed"] = "resumed"
    definition: str
    terms: Terms = Field(default_factory=Terms)


class Plan(Record):
    """A move as the engine accepted it. Without a `member` it is a refusal."""

    member: str | None = None
    task: str = ""
    sees: tuple[int, ...] = ()
    feedback: str | None = None
    output_schema: str | None = None
    """JSON text."""
    enforce: bool = True
    model: str | None = None
    offers: str | None = None
    """JSON text of a list of `ToolSpec`."""
    answers: str | None = None
    round: int = 1
    reason: str = ""
    decided_by: str = "protocol"
    max_chars: int | None = None
    reviews: int | None = None
    resumes: int | None = None
    summary: bool = False
    amends: bool = False
    """It answers in place of the step that it resumes, which had not seen all the user's messages."""
    steering: str | None = None
    """The end of `feedback`, if that is a rerun's steering for a leader's step."""


class Decided(Record):
    t: Literal["decided"] = "decided"
    plans: tuple[Plan, ...]


class Finishing(Record):
    """The protocol is done. What remains, such as a review or a summary, is the engine's."""

    t: Literal["finishing"] = "finishing"
    step: int
    reason: str = ""


class Sent(Record):
    """The user added a message. The session actor writes this, whoever owns the run."""

    t: Literal["sent"] = "sent"
    id: str
    text: str
    answer: str | None = None
    """The answer that it replies to, in a fork from the end of a completed run."""


class Heard(Record):
    """The run takes a message into its transcript, as the pre-hooks left it. Without `text` they refused it."""

    t: Literal["heard"] = "heard"
    id: str
    text: str | None = None
    answer: str | None = None
    step: int | None = None
    """The model step that took it between two calls. Otherwise it goes to every outstanding step."""
    warnings: tuple[str, ...] = ()


class Reopened(Record):
    """The step that gave the answer goes on, with any asked beside it, since a message came that it has not seen."""

    t: Literal["reopened"] = "reopened"
    step: int


class Instructed(Record):
    """What the functions that give instructions returned. `source` is their fingerprint."""

    t: Literal["instructed"] = "instructed"
    text: str
    source: str


Place = tuple[int, int]
"""In a run's transcript: before this reply of this step."""


class Compacting(Record):
    """A step that summarises the earlier turns up to `through`, and the run's own transcript before `place`.

    Such steps are numbered -1, -2 and so on. Their calls and results are recorded like any step's.
    """

    t: Literal["compacting"] = "compacting"
    through: TurnKey = (0, 0)
    place: Place | None = None
    instructions: str
    max_chars: int
    """Of what the summariser is shown."""
    dialogue_only: bool = False
    """It is for a team's members, who are not shown the calls of earlier turns."""


class Granted(Record):
    """One attempt at a model call may be made, and this much is reserved for it."""

    t: Literal["granted"] = "granted"
    step: int
    tokens: int = 0
    cost: float = 0
    model: str | None = None
    """Left out if it is the definition's."""
    history_turns: int = 0
    streamed: bool = False
    shortening: Shortening | None = None
    reused: bool = False
    """A recorded reply stands in for the call. It counts against the run's limits, and not its batch's budget."""
    key: str | None = None
    """Of a reply for the session actor to find. See `stores/replies.py`."""
    endpoint: str = ""


class GaveUp(Record):
    """A request failed for good. A run that may call no model fails in the same way."""

    request: str
    error: str
    fault: Literal["transient", "rate_limit", "context", "invalid"]


class AttemptFailed(Record):
    t: Literal["attempt_failed"] = "attempt_failed"
    step: int
    error: str
    key: str | None = None
    """Of the reply that other evaluations need wait for no longer."""
    endpoint: str = ""
    gave_up: GaveUp | None = None


class Replied(Record):
    t: Literal["replied"] = "replied"
    step: int
    message: Message
    usage: Usage
    model: str
    request: str
    """A digest of the model and the request, without call ids."""
    cost: float | None = None
    history_turns: int = 0
    """How many earlier turns the request held."""
    dropped_turns: int = 0
    """How many more were left out because the model found the request too long."""
    reused: bool = False
    shortening: Shortening | None = None
    cut_chars: int = 0
    limit: ContextLimit | None = None
    """Carried from reply to reply, so that the session's next turn need not find it again."""
    finish: Literal["stop", "length", "content_filter", "refusal"] = "stop"
    key: str | None = None
    """By which later evaluations find it."""
    endpoint: str = ""
    """A digest of the server's address, if it has a `key`."""
    seconds: float = 0
    """How long the model took, if it has a `key`."""


class UsageReported(Record):
    """The user's code called a model itself, and says what that spent."""

    t: Literal["usage_reported"] = "usage_reported"
    usage: Usage
    calls: int = 1
    model: str | None = None
    cost: float | None = None
    by: tuple[int, int] | None = None
    """The step and the call, if it was a tool."""


class Discarded(Record):
    """The step's latest reply is not used. `retort` is what the model is told when it is asked again."""

    t: Literal["discarded"] = "discarded"
    step: int
    reason: str
    retort: str | None = None


class ToolStarted(Record):
    """The intent to call a tool. `call` counts the step's tool calls from 0."""

    t: Literal["tool_started"] = "tool_started"
    step: int
    call: int
    executor: str


class ToolEnded(Record):
    t: Literal["tool_ended"] = "tool_ended"
    step: int
    call: int
    attempt: int = 1
    """Which intent this settles; 0 if the tool did not run."""
    output: Json = None
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    error: str | None = None
    state: Delta = Field(default_factory=_no_change)
    order: int = 0
    """Its place among the step's changes to the state. Calls without one count first, in the order asked."""
    warnings: tuple[str, ...] = ()


class ToolHeld(Record):
    t: Literal["tool_held"] = "tool_held"
    step: int
    call: int
    kind: RequirementKind
    arguments: dict[str, Json]
    reason: str = ""


class Resolution(Record):
    decision: Literal["confirmed", "rejected", "provided"]
    by: str | None = None
    note: str | None = None
    result: Json = None
    tool_args: dict[str, Json] | None = None
    """The arguments that a person confirmed in place of the model's."""


class Settled(Record):
    t: Literal["settled"] = "settled"
    step: int
    call: int
    resolution: Resolution


class Answered(Record):
    t: Literal["answered"] = "answered"
    step: int
    output: Json = None
    error: str | None = None
    moves: tuple[Move, ...] = ()
    state: Delta = Field(default_factory=_no_change)
    corrected: bool = False
    """A person gave this output in the member's place."""


class Reused(Record):
    """The step takes the result of step `source` of the fork's base, and with it that result's origin."""

    t: Literal["reused"] = "reused"
    step: int
    source: int


Edit = tuple[tuple[str | int, ...], Json]
"""A path of attributes and items, and the value at its end."""


class Checked(Record):
    """The hooks of one stage let the run go on. `replacement` holds the input or answer if they changed it."""

    t: Literal["checked"] = "checked"
    stage: Literal["pre", "post"]
    replacement: tuple[Json] | None = None
    state: Delta = Field(default_factory=_no_change)
    instructions: str | None = None
    """What the pre-hooks added for the run's model and its members."""
    messages: tuple[Message, ...] | None = None
    """The conversation that the caller gave, if the pre-hooks changed it."""
    earlier: dict[str, str] = Field(default_factory=dict)
    """By digest, the text of each unchecked message of its history that the pre-hooks let through."""
    edits: tuple[Edit, ...] = ()
    """What the post-hooks set in a structured answer that its validators would change again."""
    warnings: tuple[str, ...] = ()


class Ended(Record):
    t: Literal["ended"] = "ended"
    status: RunStatus = RunStatus.completed
    stop_reason: StopReason | None = "finished"
    output: Json = None
    error: str | None = None
    moves: tuple[Move, ...] = ()
    state: Delta = Field(default_factory=_no_change)
    """All that the run changed."""
    by: str | None = None
    """The member whose output is the answer."""
    holder: str | None = None
    """The path of the run whose budget ran out. If that is above this run, this one is only held up."""
    fatal: bool = False
    """A model failed in a way that no other run will escape."""
    withheld: bool = False
    """The answer did not pass the post-hooks, so it is not offered as partial work either."""
    yielded: bool = False
    """The output is the text that a generator yielded, and so what its stream holds."""
    duration: float | None = None
    reused_seconds: float = 0
    """The part of `duration`, since its last end, that reused replies had once taken."""
    interrupted: bool = False
    """A new question cancelled it. Its finished work stays in the session."""
    warnings: tuple[str, ...] = ()


class Suspended(Record):
    """Its writer has let go between calls, with its resources closed, for another to go on."""

    t: Literal["suspended"] = "suspended"
    warnings: tuple[str, ...] = ()


class Selected(Record):
    """History shows a run for its turn: in its slot, or with `only`, in place of all others.

    That is the turn's answer, or until there is one, a run that was paused or interrupted.
    """

    t: Literal["selected"] = "selected"
    turn: int
    run_id: str
    slot: int = 0
    only: bool = False
    by: str | None = None
    state: Delta = Field(default_factory=_no_change)
    merged: dict[str, Json] = Field(default_factory=dict)
    """The keys to which another turn added meanwhile, each with the additions of both."""
    warnings: tuple[str, ...] = ()


class Ancestor(Record):
    """The part of another session that a forked session shows as its own."""

    key: int
    session_id: str
    position: int
    turn: int


class SessionOpened(Record):
    t: Literal["session_opened"] = "session_opened"
    session_id: str
    user_id: str | None = None
    lineage: tuple[Ancestor, ...] = ()
    """Nearest first."""
    state: str = "{}"
    """JSON text."""


class SessionDeleted(Record):
    t: Literal["session_deleted"] = "session_deleted"


Event = Annotated[
    Started
    | Admitted
    | Resumed
    | Sent
    | Heard
    | Reopened
    | Instructed
    | Compacting
    | Decided
    | Finishing
    | Granted
    | AttemptFailed
    | Replied
    | UsageReported
    | Discarded
    | ToolStarted
    | ToolEnded
    | ToolHeld
    | Settled
    | Answered
    | Reused
    | Checked
    | Ended
    | Suspended
    | Selected
    | SessionOpened
    | SessionDeleted,
    Field(discriminator="t"),
]
