"""The messages that actors exchange.

    driver ── Start, Resume, Regenerate, Branch ──▶ TeamActor ── AskMember ──▶ MemberActor
                                                        │     └─ Supervise ──▶ SupervisorActor
                                                        └── StartRun, ResumeRun, ForkRun, Append ──▶ SessionActor

A request gets any number of notifications and then one reply, whose type is its parameter: `Request[Done]`.
"""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import Field, GetPydanticSchema, TypeAdapter, field_serializer
from pydantic_core.core_schema import tagged_union_schema

from teamtape.schema import errors
from teamtape.schema.base import Json, Record
from teamtape.schema.chat import Image, Window
from teamtape.schema.codec import Location, Snapshot
from teamtape.schema.events import AttemptFailed, Change, Ended, Fork, Replied, Resolution, Sent
from teamtape.schema.files import File
from teamtape.schema.history import History, no_history
from teamtape.schema.limits import Caps, Denial
from teamtape.schema.live import EventPlace, LiveEvent, Piece
from teamtape.schema.steps import Brief

A = TypeVar("A")
R = TypeVar("R", bound=Record)
IfBusy = Literal["parallel", "queue", "interrupt", "reject"]
Role = Literal["session", "team", "member", "supervisor", "agent"]

# Notifications.


class Streamed(Record):
    event: LiveEvent
    place: EventPlace

    @field_serializer("event")
    def _with_tag(self, event: LiveEvent) -> dict[str, Json]:
        return event.model_dump()  # Mail leaves defaults out, and the tag is one.


class Missed(Record):
    """The tape may hold events that the stream has not had."""

    elsewhere: bool = False
    """Another call drives the run, so none will come by mail."""


class Stalled(Record):
    """The work waits for a queue or an actor, or no longer does. That time is not the run's."""

    waiting: bool
    loading: bool = False
    """It waits for its actor to load the user's code, whose imports may hold the GIL for long."""


class Deadline(Record):
    """A timeout that the receiver enforces, unless it stops answering. Then the sender does."""

    key: str
    seconds: float | None = None
    """None lifts it."""


class Accepted(Record):
    """The run is on the tape, or the place at an endpoint is held."""


Notification = Streamed | Missed | Stalled | Deadline | Accepted
Notify = Callable[[Notification], None]

# Replies.


class Done(Record):
    changed: bool = True
    warnings: tuple[str, ...] = ()
    snapshot: Snapshot | None = None


class Outcome(Record):
    """How a member's run ended, or with no `ended`, that it lost its right to go on."""

    ended: Ended | None = None


class Opened(Record):
    session_key: int = 0
    snapshot: Snapshot | None = None
    epoch: int | None = None
    """Set if the sender is to drive the run."""
    lease: float | None = None
    """Set if someone else drives it: when they last renewed their lease."""
    behind: str | None = None
    """Set if the run is the sender's, and waits in the queue: the run just ahead of it."""
    stuck: bool = False
    """No run ahead of it has a living owner."""
    history: History = Field(default_factory=no_history)


class Appended(Record):
    denials: dict[int, Denial] = Field(default_factory=dict)
    fenced: bool = False
    """The writer may start nothing more."""
    superseded: bool = False
    """The run has another writer, and only tools' outcomes were stored."""
    finished: bool = False
    """This append ended a top run, whose tape is in `snapshot`."""
    snapshot: Snapshot | None = None
    messages: tuple[Sent, ...] = ()
    """From the user. The run starts no step and does not complete until it has heard them."""
    position: int = 0
    """Of the row that was stored, if the run is streamed or watched."""
    replies: dict[str, Replied | AttemptFailed] = Field(default_factory=dict)
    """The recorded ones that were asked for, by key. An offline run gets a failure too."""


class EnvironmentClosed(Record):
    outcome: Json = None


class HistoryRead(Record):
    history: History = Field(default_factory=no_history)


class ResultRead(Record):
    text: str | None = None


class Renewed(Record):
    cancelled: tuple[tuple[str, int], ...] = ()
    watched: tuple[str, ...] = ()


class Drained(Record):
    waiting: tuple[str, ...] = ()
    """The calls that do not own their run, and so have nothing to finish."""


class Failure(Record):
    """An exception, as data: the originals do not all survive pickling. The sender raises it again."""

    kind: str
    message: str
    advice: errors.Advice | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if type(error) is ValueError:
            return cls(kind="ValueError", message=str(error))
        if isinstance(error, errors.TeamtapeError):
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return cls(kind=public.__name__, message=error.problem if error.advice else str(error), advice=error.advice)
        return cls(kind="", message=f"Internal error: {type(error).__name__}: {error}")

    def exception(self) -> Exception:
        kind: Any = ValueError if self.kind == "ValueError" else getattr(errors, self.kind, errors.TeamtapeError)
        error: Exception = kind(self.message, advice=self.advice) if self.advice else kind(self.message)
        return error


class Request(Record, Generic[R]):
    @classmethod
    def handler(cls, method: Callable[[A, Self, Notify], Awaitable[R]]) -> Callable[[A, Self, Notify], Awaitable[R]]:
        """Marks an actor's method as the one that takes this message. mypy checks its reply."""
        vars(method)["takes"] = cls
        return method


class Close(Request[Done]):
    """To any actor that is about to end: close resources and connections."""


# What travels with the messages that start or take up a run. None of it is stored.


class Placement(Record):
    """Which payload holds the spec of a team, agent or function, and which actors drive its runs."""

    key: str
    addresses: tuple[str, ...]
    members: dict[str, "Placement"] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)
    """The payloads of the models that the protocol may name in an ask, by label."""
    options: str | None = None
    """The payload of its Ray options, for an actor of its own if it needs one."""

    def all_keys(self) -> set[str]:
        own = {self.key, *self.models.values(), self.options or self.key}
        return own.union(*(member.all_keys() for member in self.members.values()))


class Reuse(Record):
    """Where a run may find its models' replies. It always may in its own evaluation."""

    evaluations: tuple[str, ...] = ()
    """In the order of preference."""
    anywhere: bool = False
    """In any evaluation that asked the same endpoint."""
    force: tuple[str, ...] = ()
    """The members that ask their models all the same."""
    offline: bool = False
    """A request without a recorded reply stops the run."""

    def of_member(self, name: str | None) -> "Reuse":
        return Reuse() if name in self.force else self


class Scope(Record):
    """What a top run shares with its descendants."""

    session_actor: str
    limiter: str
    """The session actor that counts the requests open at model endpoints."""
    db: Location
    session_id: str
    session_key: int = 0
    """It tells the session from a later one that has the same id, once this one is deleted."""
    dependencies: str | None = Field(default=None, repr=False)
    stream: bool = False
    epoch: int = 0
    user_id: str | None = None
    metadata: dict[str, Json] = Field(default_factory=dict)
    permissions: tuple[str, ...] = ()
    forgotten: tuple[str, ...] = ()
    """The dependencies that an earlier call of this run gave, and this one did not."""
    batch: str | None = None
    sample: str = ""
    """`Turn.sample`, and for a member's run, which ask of that sample it is."""
    reuse: Reuse | None = None
    environment: str | None = None
    """The key of the item's environment, which is in the actor that gets this."""
    read_only: bool = False
    """A tool that may write outside the environment stops the run."""
    step_model: str | None = Field(default=None, repr=False)
    """Packed, for a `Change` that asks for another model."""


class Task(Record):
    scope: Scope
    placement: Placement
    payloads: dict[str, str] = Field(default_factory=dict, repr=False)
    """Sent only once the actor has said that it lacks one."""
    model: str | None = Field(default=None, repr=False)
    """A packed model to use in place of the run's own."""
    deaths: int = 0
    """How many actors died with this task."""
    suspected: bool = False
    """The actor is shared, and has died with it. So it is not to run the user's code again that was running then."""
    stalled: float = 0
    """For how many seconds its actors had stopped answering when they were restarted."""
    hung: bool = False
    """It was alone in the last of those, and so the cause."""


class RunRequest(Request[R], Generic[R]):
    role: ClassVar[Role]
    """The kind of actor that takes it."""
    run_id: str
    task: Task | None = None
    """Added when it is sent."""


# From the driver to the team actor.


class Command(RunRequest[Done]):
    role = "team"
    session_id: str
    call_id: str = ""
    """Tells a message that has come twice from a second call."""
    acknowledge: bool = False
    """Send `Accepted` once the run is on the tape."""
    user_id: str | None = None
    limits: dict[str, float | None] = Field(default_factory=dict)
    """These only tighten."""
    permissions: tuple[str, ...] | None = None
    dependencies: tuple[str, ...] = ()
    """The names of those that the call gives."""
    model: str | None = None
    """The id of a model that stands in for the team's own."""
    batch: str | None = None
    batch_limits: Caps = Field(default_factory=dict)
    reuse: Reuse | None = None
    environment: str | None = None
    read_only: bool = False


class Start(Command):
    input: Json
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
    state: dict[str, Json] = Field(default_factory=dict)
    metadata: dict[str, Json] = Field(default_factory=dict)
    protocol: str | None = None
    sample: str = ""
    base: str | None = None
    """A run whose replies this one may take, with no need of an index."""
    trust: tuple[str, ...] = ()
    """Members whose results it takes whole from `base`, where definition and brief are the same."""
    probe: Change | None = None
    """The one thing to do differently from `base`."""
    keeps_failures: bool = False
    keeps_results: bool = False
    """A probe keeps the results of the steps that its change does not reach, and not only their replies."""
    if_busy: IfBusy = "parallel"


class Resume(Command):
    resolutions: dict[str, Resolution] = Field(default_factory=dict)
    extend_limits: dict[str, float | None] = Field(default_factory=dict)
    join: bool = False
    """Wait for the run, and take it over if its owner is gone, but do not restart one that has ended."""
    unless_alive: bool = False
    """Leave the run alone once its owner is seen to renew its lease."""


class ForkCommand(Command):
    source: str
    """The run to fork. The fork is `run_id`."""
    steering: str | None = None
    replace: bool = True


class Regenerate(ForkCommand):
    """Write the answer of `source` again, from the members' results that it holds."""

    at: ClassVar[Literal["regenerate"]] = "regenerate"


class Branch(ForkCommand):
    """Any other way of going back: to a checkpoint, to a member, to another question, or to a follow-up."""

    at: Literal["rerun", "edit", "last_user", "end"] | int
    follow_up: tuple[Json] | None = None
    """The question of a follow-up or an edit."""
    message: str | None = None
    """The user's words at the checkpoint."""
    rerun: tuple[str, ...] = ()
    outputs: dict[str, Json] = Field(default_factory=dict)


class Stop(Request[Done]):
    """The caller no longer waits for a command. Its run is cancelled, or only let go of."""

    scope: Scope
    call_id: str
    run_id: str
    user_id: str | None = None
    cancel: bool


class OpenEnvironment(Request[Done]):
    """Make an item's environment, and keep it for the runs that name its key."""

    key: str
    factory: str = Field(repr=False)
    """Packed."""


class CloseEnvironment(Request[EnvironmentClosed]):
    key: str
    with_outcome: bool = False


# From the team actor to a member or the supervisor.


class StepRequest(RunRequest[Outcome]):
    """Do one step of the team's run, as a run of your own."""

    brief: Brief
    reviewing: bool = False
    output_schema: str | None = None
    enforce: bool = True
    offers: str | None = None
    attempt: int = 0
    """How many times the step was reopened after failing."""
    resumes: tuple[tuple[str, int | None], ...] = ()
    """Runs, each with a position on its tape. This one takes up the work of the first that exists."""
    amends: bool = False
    """That run had completed, and the team has its changes to the state."""
    redoes: bool = False
    """It keeps only what that run had done before the user's last message."""
    fork: Fork | None = None
    """Of the run that it draws on, unless it takes one up."""
    conversation: History = Field(default_factory=no_history)
    """What the user and the team said before the question."""
    messages: tuple[Sent, ...] = ()
    """What the user has added since."""


class AskMember(StepRequest):
    role = "member"


class Supervise(StepRequest):
    """Decide what the team does next."""

    role = "supervisor"


# To the session actor.


class SessionRequest(Request[R], Generic[R]):
    db: Location
    session_key: int = 0
    """Set by a run that is under way."""
    session_id: str


class Open(SessionRequest[Opened]):
    """Put a command on the tape, and make the sender the run's owner if there is work to do."""

    command: Command
    deaths: int = 0
    owner: str
    writer: str
    definition: str
    limits: Caps
    defaults: dict[str, Json] = Field(default_factory=dict)
    overtake: bool = False
    """Wait no longer for queued or running runs that have no living owner."""
    joined: bool = False
    """This command has already found the run in other hands."""


class StartRun(Open):
    command: Start


class ResumeRun(Open):
    command: Resume


class ForkRun(Open):
    command: Branch | Regenerate = Field(union_mode="left_to_right")


class Claim(SessionRequest[Opened]):
    """Become the writer of a member's run."""

    run_id: str
    epoch: int
    writer: str
    deaths: int = 0


class Append(SessionRequest[Appended]):
    run_id: str
    epoch: int
    writer: str
    number: int
    """Counts this writer's appends from 0, so that a repeated one is stored once."""
    events: str
    batch: str | None = None
    stream: bool = False
    wanted: tuple[str, ...] = ()
    """The keys of the replies that its events ask for, so that a whole group's can be found at once."""
    reuse: Reuse | None = None


class ReadRun(SessionRequest[Done]):
    run_id: str


class ReadHistory(SessionRequest[HistoryRead]):
    """A member's own history."""

    run_id: str
    name: str
    window: Window


class ReadResult(SessionRequest[ResultRead]):
    """A long tool result of an earlier run, whole."""

    run_id: str
    id: str


class Send(SessionRequest[Done]):
    """Put the user's message on the tape. The run's team actor gets it in the reply to its next append."""

    run_id: str
    message: Sent
    user_id: str | None = None


class Cancel(SessionRequest[Done]):
    run_id: str
    user_id: str | None = None
    error: str | None = None
    """If given, the run fails with it, and can go on later."""


class Select(SessionRequest[Done]):
    run_id: str
    user_id: str | None = None


class ForkSession(SessionRequest[Done]):
    new_session_id: str
    named: bool = False
    """The caller chose the new id, so finding it taken is a clash."""
    up_to_run_id: str | None = None
    before_run_id: str | None = None
    user_id: str | None = None


class Renew(SessionRequest[Renewed]):
    owner: str
    released: tuple[tuple[str, int], ...] = ()
    """Runs that the owner no longer drives, each with its epoch, or 0 for any."""
    first: bool = False


class AboutRuns(SessionRequest[R], Generic[R]):
    """One request for the runs of many sessions."""

    session_id: str = ""
    runs: tuple[tuple[str, str], ...]
    """Each a session's id and a run's."""


class Watch(AboutRuns[Done]):
    """Ask the owners of these runs for drafts of their open model calls."""

    seconds: float


class Publish(AboutRuns[Done]):
    """An owner's new pieces of drafts."""

    drafts: tuple[tuple[int, int, tuple[Piece, ...]], ...]
    """For each run: its epoch, a number that rises, and the pieces."""


class Drain(AboutRuns[Drained]):
    """Grant these runs nothing more, so that each is suspended once its calls in flight are recorded."""

    call_ids: tuple[str, ...]
    """For each run, the call that is to let go of it."""


class Acquire(Request[Done]):
    """Wait for one of an endpoint's places, and hold it until this request is withdrawn."""

    endpoint: str
    limit: int


class RateLimited(Request[Done]):
    """The endpoint answered 429."""

    endpoint: str


@cache
def envelopes() -> TypeAdapter[list[tuple[int, Any]]]:
    """Reads mail: each request's number with a message about it, or with None if it is withdrawn."""
    here = [each for each in globals().values() if isinstance(each, type) and each.__module__ == __name__]
    kinds = [each for each in here if issubclass(each, Record) and not each.__subclasses__()]
    by_tag = GetPydanticSchema(lambda _, of: tagged_union_schema({each.__name__: of(each) for each in kinds}, "t"))
    return TypeAdapter(list[tuple[int, Annotated[Record, by_tag] | None]])
