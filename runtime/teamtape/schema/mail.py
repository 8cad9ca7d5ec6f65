"""The messages that actors exchange. Each request gets any number of notes and then one reply."""

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, field_serializer

from teamtape.schema import errors
from teamtape.schema.base import Json, Record
from teamtape.schema.chat import History, Window
from teamtape.schema.codec import Bundle
from teamtape.schema.events import Ended
from teamtape.schema.limits import Caps, Denial
from teamtape.schema.live import LiveEvent
from teamtape.schema.location import Location
from teamtape.schema.orders import Order
from teamtape.schema.steps import Brief


class Seat(Record):
    """Which parcel holds a team, agent or function, and which actors host its runs."""

    key: str
    hosts: tuple[str, ...]
    members: dict[str, "Seat"] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)
    """The parcels of the models that the protocol may name in an ask, by label."""
    options: str | None = None
    """The parcel of its Ray options, for an actor of its own if it needs one."""

    def all_keys(self) -> set[str]:
        own = {self.key, *self.models.values(), self.options or self.key}
        return own.union(*(seat.all_keys() for seat in self.members.values()))


class Scope(Record):
    """What a top run shares with its descendants."""

    keeper: str
    gate: str
    db: Location
    session_id: str
    dependencies: str | None = Field(default=None, repr=False)
    stream: bool = False
    epoch: int = 0
    user_id: str | None = None
    metadata: dict[str, Json] = Field(default_factory=dict)
    permissions: tuple[str, ...] = ()
    forgotten: tuple[str, ...] = ()
    """The dependencies that an earlier call of this run gave, and this one did not."""
    batch: str | None = None


# To the actors that host runs.


class Work(Record):
    scope: Scope
    seat: Seat
    parcels: dict[str, str] = Field(default_factory=dict, repr=False)
    """Sent only after the host has answered `Undefined`."""
    model: str | None = Field(default=None, repr=False)
    """A packed model to use in place of the run's own."""
    deaths: int = 0
    """How many hosts died with this work."""


class Drive(Work):
    t: Literal["drive"] = "drive"
    command: str
    order: Order
    acknowledge: bool = False
    """Send `Accepted` once the run is on the tape."""


class Assign(Work):
    """Run a member for one step."""

    t: Literal["assign"] = "assign"
    run_id: str
    brief: Brief
    reviewing: bool = False
    output_schema: str | None = None
    enforce: bool = True
    offers: str | None = None
    attempt: int = 0
    """How many times the step was reopened after failing."""
    resumes: tuple[tuple[str, int | None], ...] = ()
    """Runs, each with a position on its tape. This one takes up the work of the first that exists."""
    reuse: tuple[str, int | None] | None = None
    force: tuple[str, ...] = ()


class Stop(Record):
    """The caller no longer waits for a command. Its run is cancelled, or only let go of."""

    t: Literal["stop"] = "stop"
    scope: Scope
    command: str
    order: Order
    cancel: bool


class Close(Record):
    """Close resources and connections: the actor is about to end."""

    t: Literal["close"] = "close"


# To the session actor.


class KeeperRequest(Record):
    db: Location
    session_id: str


class Open(KeeperRequest):
    """Carry out an order, and make the sender the run's owner if there is work to do."""

    t: Literal["open"] = "open"
    order: Order
    command: str
    deaths: int = 0
    owner: str
    writer: str
    definition: str
    limits: Caps
    defaults: dict[str, Json] = Field(default_factory=dict)
    window: Window | None = None
    joined: bool = False
    """This command has already found the run in other hands."""


class Claim(KeeperRequest):
    """Become the writer of a member's run."""

    t: Literal["claim"] = "claim"
    run_id: str
    epoch: int
    writer: str
    deaths: int = 0


class Append(KeeperRequest):
    t: Literal["append"] = "append"
    run_id: str
    epoch: int
    writer: str
    number: int
    """Counts this writer's appends from 0, so that a repeated one is stored once."""
    events: str
    batch: str | None = None


class Read(KeeperRequest):
    t: Literal["read"] = "read"
    run_id: str


class Recall(KeeperRequest):
    """A member's own history."""

    t: Literal["recall"] = "recall"
    run_id: str
    name: str
    window: Window


class Cancel(KeeperRequest):
    t: Literal["cancel"] = "cancel"
    run_id: str
    user_id: str | None = None
    error: str | None = None
    """If given, the run fails with it, and can go on later."""


class Select(KeeperRequest):
    t: Literal["select"] = "select"
    run_id: str
    user_id: str | None = None


class ForkSession(KeeperRequest):
    t: Literal["fork_session"] = "fork_session"
    new_session_id: str
    named: bool = False
    """The caller chose the new id, so finding it taken is a clash."""
    up_to_run_id: str | None = None
    user_id: str | None = None


class Renew(KeeperRequest):
    t: Literal["renew"] = "renew"
    owner: str
    released: tuple[tuple[str, int], ...] = ()
    """Runs that the owner no longer drives, each with its epoch, or 0 for any."""
    first: bool = False


class Acquire(Record):
    """Wait for one of an endpoint's places, and hold it until this request is withdrawn."""

    t: Literal["acquire"] = "acquire"
    endpoint: str
    limit: int


class Report(Record):
    """The endpoint answered 429."""

    t: Literal["report"] = "report"
    endpoint: str


# Notes.


class Heard(Record):
    t: Literal["heard"] = "heard"
    event: LiveEvent

    @field_serializer("event")
    def _with_tag(self, event: LiveEvent) -> dict[str, Json]:
        return event.model_dump()  # Mail leaves defaults out, and the tag is one.


class Stalled(Record):
    """The work waits for a queue or an actor, or no longer does. That time is not the run's."""

    t: Literal["stalled"] = "stalled"
    waiting: bool


class Accepted(Record):
    """The run is on the tape, or the place is held."""

    t: Literal["accepted"] = "accepted"


# Replies.


class Appended(Record):
    t: Literal["appended"] = "appended"
    denials: dict[int, Denial] = Field(default_factory=dict)
    fenced: bool = False
    """The writer may start nothing more."""
    superseded: bool = False
    """The run has another writer, and only tools' outcomes were stored."""
    bundle: Bundle | None = None
    """Comes with a top run's end."""


class Opened(Record):
    t: Literal["opened"] = "opened"
    bundle: Bundle | None = None
    epoch: int | None = None
    """Set if the sender is to drive the run."""
    lease: float | None = None
    """Set if someone else drives it: when they last renewed their lease."""
    history: History = ()


class Recalled(Record):
    t: Literal["recalled"] = "recalled"
    history: History = ()


class Renewed(Record):
    t: Literal["renewed"] = "renewed"
    cancelled: tuple[tuple[str, int], ...] = ()


class Outcome(Record):
    """How a member's run ended, or with no `ended`, that it lost its right to go on."""

    t: Literal["outcome"] = "outcome"
    ended: Ended | None = None


class Done(Record):
    t: Literal["done"] = "done"
    changed: bool = True
    warnings: tuple[str, ...] = ()
    bundle: Bundle | None = None


class Undefined(Record):
    t: Literal["undefined"] = "undefined"


class Failure(Record):
    """An exception, as data: the originals do not all survive pickling."""

    t: Literal["failure"] = "failure"
    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if type(error) is ValueError:
            return cls(kind="ValueError", message=str(error))
        if isinstance(error, errors.TeamtapeError):
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return cls(kind=public.__name__, message=str(error))
        return cls(kind="", message=f"Internal error: {type(error).__name__}: {error}")

    def exception(self) -> Exception:
        kind = ValueError if self.kind == "ValueError" else getattr(errors, self.kind, errors.TeamtapeError)
        return kind(self.message)


Note = Heard | Stalled | Accepted
Mail = Annotated[
    Drive
    | Assign
    | Stop
    | Close
    | Open
    | Claim
    | Append
    | Read
    | Recall
    | Cancel
    | Select
    | ForkSession
    | Renew
    | Acquire
    | Report
    | Note
    | Appended
    | Opened
    | Recalled
    | Renewed
    | Outcome
    | Done
    | Undefined
    | Failure,
    Field(discriminator="t"),
]


@cache
def letters() -> TypeAdapter[list[tuple[int, Mail | None]]]:
    """Reads a batch: each request's number with a message about it, or with None if it is withdrawn."""
    return TypeAdapter(list[tuple[int, Mail | None]])
