"""The rows of the indexes, and how events change them."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from teamtape.core.budget import Account
from teamtape.core.forks import source_of
from teamtape.schema import events as ev
from teamtape.schema.base import Json, json_bytes, read_json
from teamtape.schema.codec import json_text
from teamtape.schema.events import Ancestor, Delta, RunStatus, read_definition
from teamtape.schema.limits import Caps

LEASE_SECONDS = 10
SESSION_COLUMNS = "key, session_id, user_id, parent, created_at, updated_at, position, turns, state, lineage"
RUN_COLUMNS = "run_id, session, top, name, user_id, turn, slot, needs, batch, created_at, status, epoch, owner, control"
# A run's row shrinks when it completes, and the room that it took stays empty. So budgets are kept short.
_SHORT = {
    "max_rounds": "r",
    "max_steps": "s",
    "timeout_seconds": "t",
    "max_model_calls": "m",
    "max_tool_calls": "c",
    "max_tokens": "k",
    "max_cost": "$",
}
_LONG = {short: name for name, short in _SHORT.items()}


def _renamed(amounts: Caps, names: dict[str, str]) -> Caps:
    return {names.get(name, name): amount for name, amount in amounts.items()} if amounts else {}


@dataclass(slots=True, eq=False)
class SessionRow:
    key: int
    session_id: str | None
    """None once it is deleted."""
    user_id: str | None
    parent: int | None
    created_at: float
    updated_at: float
    position: int
    turns: int
    state: str
    """JSON: each key has the turn that last wrote it and, unless that dropped it, its value."""
    lineage: str

    @classmethod
    def opened(cls, key: int, event: ev.SessionOpened, at: float) -> Self:
        parent = event.lineage[0] if event.lineage else None
        turn = parent.turn if parent else 0
        return cls(
            key=key,
            session_id=event.session_id,
            user_id=event.user_id,
            parent=parent.key if parent else None,
            created_at=at,
            updated_at=at,
            position=parent.position if parent else 0,
            turns=turn,
            state=json_text({name: [turn, value] for name, value in json.loads(event.state).items()}),
            lineage=json_text([ancestor.model_dump() for ancestor in event.lineage]),
        )

    def values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__slots__)

    def ancestors(self) -> list[Ancestor]:
        return [Ancestor(**fields) for fields in json.loads(self.lineage)] if self.parent else []

    def reach(self) -> list[Ancestor]:
        """Every part of the tape that this session shows: its own, and then its ancestors'."""
        own = Ancestor(key=self.key, session_id=self.session_id or "", position=self.position, turn=self.turns)
        return [own, *self.ancestors()]

    def current_state(self) -> dict[str, Json]:
        return {name: entry[1] for name, entry in json.loads(self.state).items() if len(entry) > 1}

    def writers(self) -> dict[str, int]:
        """The latest turn that set or dropped each key."""
        return {name: entry[0] for name, entry in json.loads(self.state).items()}

    def change_state(self, delta: Delta, turn: int) -> None:
        """A turn never overwrites what a later one wrote, so going back does not rewind the session."""
        if delta.put or delta.drop:
            state = json.loads(self.state)
            entries = {name: [turn] for name in delta.drop} | {name: [turn, value] for name, value in delta.put.items()}
            state |= {name: entry for name, entry in entries.items() if name not in state or state[name][0] <= turn}
            self.state = json_text(state)

    def start_turn(self, started: ev.Started, turn: ev.Turn) -> None:
        self.turns = max(self.turns, turn.number)
        if source_of(started.fork) is None and not turn.queued:
            self.take_state(started.state, turn.given, turn.number)

    def take_state(self, starting: str, given: tuple[str, ...], turn: int) -> None:
        """The defaults that are new to the session, and what the caller set."""
        if starting != "{}":
            state, known = json.loads(starting), json.loads(self.state)
            self.change_state(Delta(put={name: state[name] for name in state if name not in known}), turn=0)
            self.change_state(Delta(put={name: state[name] for name in given}), turn)


@dataclass(slots=True)
class WriterRecord:
    """What the write transaction checks for one run of a tape."""

    account: Account
    writer: str = ""
    rank: tuple[int, int] = (0, 0)
    """The writer's epoch, and how many writers died before it. A claim from a lower rank is late mail."""
    appends: int = 0
    denials: dict[str, Json] = field(default_factory=dict)
    """The answer to the last append, in case that comes again."""
    position: int = 0
    """Also for that answer, if the run is streamed."""

    def values(self) -> tuple[Any, ...]:
        limits, spent = _renamed(self.account.limits, _SHORT), _renamed(self.account.spent, _SHORT)
        values = self.writer, self.rank, self.appends, self.denials, limits, spent, self.account.reserved
        return (*values, self.position) if self.position else values

    def take(self, writer: str, rank: tuple[int, int]) -> None:
        self.writer, self.rank, self.appends, self.denials = writer, rank, 0, {}


@dataclass(slots=True, eq=False)
class RunRow:
    """A top run."""

    run_id: str
    session: int
    top: int
    name: str
    user_id: str | None
    turn: int
    slot: int
    needs: str | None
    """The top run whose tape must be read to fold this one."""
    batch: str | None
    created_at: float
    status: str = RunStatus.running.value
    epoch: int = 1
    owner: str | None = None
    command: str = ""
    batch_limits: Caps = field(default_factory=dict)
    writer_records: dict[str, WriterRecord] = field(default_factory=dict)
    windowed: bool = False
    """It is a follow-up that can be folded without the turns before its source."""
    unheard: int = 0
    """How many of the user's messages wait for it."""
    watched: bool = False
    """Somebody has asked for drafts, so its model calls are streamed."""
    draining: bool = False
    """It is granted nothing more until it has another owner."""

    @classmethod
    def started(cls, session: SessionRow, event: ev.Started, position: int, at: float) -> Self:
        assert event.turn is not None
        return cls(
            run_id=event.turn.run_id,
            session=session.key,
            top=position,
            name=read_definition(event.definition).outline.name,
            user_id=session.user_id,
            turn=event.turn.number,
            slot=event.turn.slot,
            needs=event.fork.base if event.fork else None,
            batch=event.turn.batch,
            created_at=at,
            windowed=bool(event.fork and event.fork.windowed),
        )

    @classmethod
    def read(cls, values: tuple[Any, ...]) -> Self:
        row = cls(*values[:-1])
        row.command, row.batch_limits, writer_records, *more = read_json(values[-1])
        row.windowed, row.unheard, row.watched, row.draining = more or (False, 0, False, False)
        for path, (writer, rank, appends, denials, limits, spent, reserved, *position) in writer_records.items():
            account = Account(_renamed(limits, _LONG), _renamed(spent, _LONG), reserved)
            row.writer_records[path] = WriterRecord(account, writer, tuple(rank), appends, denials, *position)
        return row

    def values(self) -> tuple[Any, ...]:
        writer_records = {path: writer_record.values() for path, writer_record in self.writer_records.items()}
        more = self.windowed, self.unheard, self.watched, self.draining
        control = json_bytes((self.command, self.batch_limits, writer_records, *(more if any(more) else ()))).decode()
        return (
            *(self.run_id, self.session, self.top, self.name, self.user_id, self.turn, self.slot, self.needs),
            *(self.batch, self.created_at, self.status, self.epoch, self.owner, control),
        )

    def writer_record(self, path: str) -> WriterRecord:
        if path not in self.writer_records:
            self.writer_records[path] = WriterRecord(Account())
        return self.writer_records[path]

    def note(self, path: str, event: ev.Started | ev.Resumed | ev.Ended) -> None:
        if isinstance(event, ev.Ended):
            for below, record in self.writer_records.items():
                if f"{below}~".startswith(f"{path}~"):
                    record.account.reserved.clear()  # No reply will settle them, so they stay spent.
            if not path:
                self._end(event)
            return
        self.writer_record(path).account.limits = event.terms.limits
        if not path:
            self.status, self.command = RunStatus.running.value, event.terms.command
            self.batch_limits, self.draining = event.terms.batch_limits, False
            self.epoch += isinstance(event, ev.Resumed)

    def _end(self, event: ev.Ended) -> None:
        self.status, self.watched, self.draining = event.status.value, False, False
        # A cancelled run keeps its owner until that has heard of it.
        if event.status is not RunStatus.cancelled:
            self.owner = None
        if event.status is RunStatus.completed:
            self.writer_records, self.batch_limits = {"": self.writer_record("")}, {}
            self.writer_records[""].account = Account()


class TurnRow(NamedTuple):
    """A turn's answers as of one position."""

    session: int
    turn: int
    position: int
    answers: str
    """JSON: pairs of a slot and the run that fills it, in order."""
    member: str | None

    def slots(self) -> dict[int, str]:
        return dict(json.loads(self.answers))

    def run_ids(self) -> list[str]:
        return list(self.slots().values())
