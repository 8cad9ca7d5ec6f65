"""One transaction's view of the tape. Writes are gathered, so a group of appends costs a few statements."""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from teamtape.core.budget import Amounts, is_paid
from teamtape.core.ids import path_and_ancestors
from teamtape.schema import events as ev
from teamtape.schema.codec import Snapshot, Tape, decode_stored, encode, json_list, json_text
from teamtape.schema.errors import StorageError
from teamtape.schema.events import ANSWERED, Event, RunStatus
from teamtape.stores import drafts, texts
from teamtape.stores.replies import ReplyIndex
from teamtape.stores.rows import LEASE_SECONDS, RUN_COLUMNS, SESSION_COLUMNS, RunRow, SessionRow, TurnRow
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.words import FORGET_WORDS, SAVE_WORDS, words_of

_SAVE_EVENTS = f"""INSERT INTO {{t}}_events (session, top, position, at, path, data, format)
    VALUES (?,?,?,?,?,?,{ev.FORMAT_VERSION})"""
_SAVE_SESSION = f"""INSERT INTO {{t}}_sessions ({SESSION_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?,?)"""
_UPDATE_SESSION = "UPDATE {t}_sessions SET updated_at=?, position=?, turns=?, state=? WHERE key=?"
_SAVE_RUN = f"INSERT INTO {{t}}_runs ({RUN_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?)"
_UPDATE_RUN = "UPDATE {t}_runs SET status=?, epoch=?, owner=?, control=? WHERE run_id=?"
_SAVE_TEXT = """INSERT INTO {t}_texts (digest, uses, body) VALUES (?,?,?)
    ON CONFLICT (digest) DO UPDATE SET uses = {t}_texts.uses + excluded.uses"""
_SAVE_BATCH = "INSERT INTO {t}_batches (name, spent) VALUES (?,?) ON CONFLICT (name) DO UPDATE SET spent=excluded.spent"
_SAVE_LEASE = """INSERT INTO {t}_leases (owner, renewed_at) VALUES (?,?)
    ON CONFLICT (owner) DO UPDATE SET renewed_at=excluded.renewed_at"""
_RUN_WIDTH = len(RUN_COLUMNS.split(","))
_READ_RUNS = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE run_id IN (...)"
_READ_RUNS_AND_SESSIONS = f"""SELECT r.{RUN_COLUMNS.replace(", ", ", r.")}, s.{SESSION_COLUMNS.replace(", ", ", s.")}
    FROM {{t}}_runs r LEFT JOIN {{t}}_sessions s ON s.key = r.session WHERE r.run_id IN (...)"""
_READ_TAPES = """SELECT r.run_id, e.position, e.at, e.path, e.data FROM {t}_runs r
    JOIN {t}_events e ON e.session = r.session AND e.top = r.top WHERE r.run_id IN (...)"""
_READ_TURNS = """SELECT session, turn, position, answers, member FROM {t}_turns t
    WHERE session = ? AND turn < ? AND turn >= ? AND position <= ? AND NOT EXISTS (SELECT 1 FROM {t}_turns later
        WHERE later.session = t.session AND later.turn = t.turn AND later.position > t.position AND later.position <= ?)
    ORDER BY turn DESC LIMIT ?"""


class Tapes:
    def __init__(self, connection: Connection, cache: texts.TextCache | None = None) -> None:
        self.connection = connection
        self._cache = cache or texts.TextCache()
        self._sessions: dict[str, SessionRow | None] = {}
        self._runs: dict[str, RunRow | None] = {}
        self._batches: dict[str, Amounts] = {}
        self._running: dict[str, set[str]] = {}
        self.replies = ReplyIndex(connection)
        self._latest = ""
        self._texts: dict[str, tuple[int, bytes]] = {}
        self._leases: dict[str, float] = {}
        self.writes = 0
        self._clear()

    def _clear(self) -> None:
        self._new: dict[SessionRow | RunRow, None] = {}
        self._changed: dict[SessionRow | RunRow, None] = {}
        self._events: list[tuple[int, int, int, float, str, bytes]] = []
        self._turns: list[TurnRow] = []
        self._charged: set[str] = set()
        self._words: list[tuple[int, int, str | None, str | None]] = []
        self._replaced: list[tuple[int, int]] = []

    # Reading.

    async def prefetch(self, session_ids: Iterable[str] = (), run_ids: Iterable[str] = ()) -> None:
        sessions = {name for name in session_ids if name not in self._sessions}
        if runs := {name for name in run_ids if name not in self._runs}:
            # A run's session comes along, which saves most of the session actor's transactions a query.
            rows = await fetch_in(self.connection, _READ_RUNS_AND_SESSIONS if sessions else _READ_RUNS, runs)
            self._runs |= dict.fromkeys(runs) | {row[0]: RunRow.read(row[:_RUN_WIDTH]) for row in rows}
            found = [SessionRow(*row[_RUN_WIDTH:]) for row in rows if sessions]
            self._sessions |= {row.session_id: row for row in found if row.session_id in sessions}
        if sessions := {name for name in sessions if name not in self._sessions}:
            found = await sessions_where(self.connection, "session_id", sessions)
            self._sessions |= dict.fromkeys(sessions) | {row.session_id or "": row for row in found}

    async def session(self, session_id: str, user_id: str | None = None) -> SessionRow | None:
        """With `user_id`, only that user's."""
        if session_id not in self._sessions:
            await self.prefetch(session_ids=[session_id])
        found = self._sessions[session_id]
        return found if found and user_id in (None, found.user_id) else None

    async def run(self, run_id: str) -> RunRow | None:
        if run_id not in self._runs:
            await self.prefetch(run_ids=[run_id])
        return self._runs[run_id]

    async def batch_spent(self, name: str) -> Amounts:
        if name not in self._batches:
            rows = await self.connection.fetch("SELECT spent FROM {t}_batches WHERE name = ?", [name])
            self._batches[name] = json.loads(rows[0][0]) if rows else {}
        return self._batches[name]

    async def batch_reserved(self, name: str, now: float) -> Amounts:
        """The part of `batch_spent` that is only held for calls in flight. What a dead owner held stays spent."""
        if name not in self._running:
            statement = """SELECT r.run_id FROM {t}_runs r JOIN {t}_leases l ON l.owner = r.owner
                WHERE r.status = 'RUNNING' AND r.status <> 'COMPLETED' AND r.batch = ? AND l.renewed_at > ?"""
            self._running[name] = {
                row[0] for row in await self.connection.fetch(statement, [name, now - LEASE_SECONDS])
            }
            await self.prefetch(run_ids=self._running[name])
        runs = {*(self._runs[run_id] for run_id in self._running[name]), *self._changed}
        held = [
            amounts
            for run in runs
            if isinstance(run, RunRow) and run.batch == name and run.status == RunStatus.running
            for record in run.writer_records.values()
            for amounts in record.account.reserved.values()
        ]
        return {"max_tokens": sum(tokens for tokens, _ in held), "max_cost": sum(cost for _, cost in held)}

    async def lease(self, owner: str) -> float | None:
        if owner in self._leases:
            return self._leases[owner]
        rows = await self.connection.fetch("SELECT renewed_at FROM {t}_leases WHERE owner = ?", [owner])
        return rows[0][0] if rows else None

    async def turns(
        self, session: SessionRow, before: int, limit: int, position: int | None = None, first: int = 1
    ) -> list[TurnRow]:
        """The answered turns from `first` to just before `before`, latest first, as they stood at a position."""
        if before <= first:
            return []
        if self._turns:
            await self.flush(last=False)
        latest: dict[int, TurnRow] = {}
        for part in reversed(session.reach()):
            end = part.position if position is None else min(position, part.position)
            values = [part.key, min(before, part.turn + 1), first, end, end, limit]
            latest |= {row[1]: TurnRow(*row) for row in await self.connection.fetch(_READ_TURNS, values)}
        return sorted(latest.values(), key=lambda row: -row.turn)[:limit]

    async def answers(self, session: SessionRow, turn: int) -> dict[int, str]:
        rows = await self.turns(session, before=turn + 1, limit=1, first=turn)
        return rows[0].slots() if rows else {}

    async def has_changed(self, session: SessionRow, turn: int, after: int, until: int) -> bool:
        """Whether history has shown another run for any turn up to this one, between two positions."""
        statement = "SELECT 1 FROM {t}_turns WHERE session = ? AND turn <= ? AND position > ? AND position <= ? LIMIT 1"
        for part in session.reach():
            values = [part.key, min(turn, part.turn), after, min(until, part.position)]
            if await self.connection.fetch(statement, values):
                return True
        return False

    async def under_way(self, session: SessionRow) -> list[RunRow]:
        """The session's own running and paused runs, oldest first."""
        await self.flush(last=False)
        statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE session = ? AND status IN ('RUNNING', 'PAUSED')"
        rows = [RunRow.read(values) for values in await self.connection.fetch(statement, [session.key])]
        self._runs |= {row.run_id: self._runs.get(row.run_id) or row for row in rows}
        return sorted((self._runs[row.run_id] or row for row in rows), key=lambda row: row.top)

    async def snapshots(self, wanted: Sequence[tuple[SessionRow, RunRow]]) -> list[Snapshot]:
        """Each run as its session shows it, with the tapes that it needs."""
        await self.flush(last=False)
        chains = [[run] for _, run in wanted]
        while open_ended := [chain for chain in chains if _needs_more(chain)]:
            await self.prefetch(run_ids=[chain[0].needs or "" for chain in open_ended])
            for chain in open_ended:
                if (needed := self._runs[chain[0].needs or ""]) is None:
                    raise StorageError(f"Run {chain[0].needs} is missing, though run {chain[0].run_id} needs it.")
                chain.insert(0, needed)
        stored = await self._read_rows({run.run_id for chain in chains for run in chain})
        snapshots = []
        for (session, run), chain in zip(wanted, chains, strict=True):
            replaced, end = run.status == RunStatus.regenerated, None
            if run.session != session.key:
                end = next(part.position for part in session.ancestors() if part.key == run.session)
                replaced = run.run_id not in (await self.answers(session, run.turn)).values()
            tapes = [
                Tape(run_id=link.run_id, rows=_as_json(stored[link.run_id], end if link is run else None))
                for link in chain
            ]
            snapshots.append(Snapshot(session_id=session.session_id or "", tapes=tuple(tapes), replaced=replaced))
        return snapshots

    async def snapshot(self, session: SessionRow, run: RunRow) -> Snapshot:
        return (await self.snapshots([(session, run)]))[0]

    def unflushed_snapshot(self, session: SessionRow, run: RunRow) -> Snapshot | None:
        """A run that the latest append began, and that needs no other tape, takes no reading."""
        if run.needs or run not in self._new or session.position != run.top:
            return None
        rows = f'[[{run.top},{run.created_at!r},"",{self._latest}]]'
        return Snapshot(session_id=session.session_id or "", tapes=(Tape(run_id=run.run_id, rows=rows),))

    async def end_of(self, run: RunRow) -> int:
        await self.flush(last=False)
        statement = "SELECT max(position) FROM {t}_events WHERE session = ? AND top = ?"
        return int((await self.connection.fetch(statement, [run.session, run.top]))[0][0])

    async def first_event(self, session: int, top: int, position: int) -> Event:
        statement = "SELECT data FROM {t}_events WHERE session = ? AND top = ? AND position = ?"
        [(data,)] = await self.connection.fetch(statement, [session, top, position])
        return decode_stored((await self.whole([data]))[0], position, session)[0]

    async def _read_rows(self, run_ids: set[str]) -> dict[str, list[tuple[int, bytes]]]:
        rows = await fetch_in(self.connection, _READ_TAPES, run_ids)
        rows.sort(key=lambda row: row[1])
        stored: dict[str, list[tuple[int, bytes]]] = {run_id: [] for run_id in run_ids}
        for (run_id, position, at, path, _), data in zip(rows, await self.whole([row[4] for row in rows]), strict=True):
            stored[run_id].append((position, b'[%d,%r,"%s",%s]' % (position, at, path.encode(), data)))
        return stored

    async def whole(self, stored: Sequence[bytes]) -> list[bytes]:
        """Stored events with their long strings put back."""
        names = set(texts.references(b"".join(stored)))
        bodies = self._cache.known(names) | {name: self._texts[name][1] for name in names & self._texts.keys()}
        statement = "SELECT digest, body FROM {t}_texts WHERE digest IN (...)"
        for name, body in await fetch_in(self.connection, statement, names - bodies.keys()):
            bodies[name] = body
            self._cache.remember(name, body)
        if len(bodies) < len(names):
            raise StorageError("The tape is damaged: it refers to a text that is missing. Restore a backup.")
        return [texts.joined(data, bodies) if b"\\u0000" in data else data for data in stored]

    # Writing.

    def changed(self, row: SessionRow | RunRow) -> None:
        self._changed[row] = None

    def renew(self, owner: str, at: float) -> None:
        self._leases[owner] = at

    async def forget_leases(self, before: float) -> None:
        await self.connection.fetch("DELETE FROM {t}_leases WHERE renewed_at < ?", [before])

    async def cancelled_runs(self, owner: str) -> tuple[tuple[str, int], ...]:
        """Each with its epoch."""
        statement = "SELECT run_id, epoch FROM {t}_runs WHERE owner = ? AND status = 'CANCELLED'"
        return tuple(map(tuple, await self.connection.fetch(statement, [owner])))

    async def release(self, run: RunRow) -> None:
        """Only the owner's column is written, since the caller does not hold this session's lock."""
        statement = "UPDATE {t}_runs SET owner = NULL WHERE run_id = ? AND owner = ? AND epoch = ?"
        await self.connection.fetch(statement, [run.run_id, run.owner, run.epoch])
        run.owner = None

    def open_session(self, key: int, event: ev.SessionOpened, at: float) -> SessionRow:
        session = self.index_session(key, event, at)
        self.store(session, None, "", json_list([encode(event)[1]]), at)
        return session

    async def append(
        self, session: SessionRow, run: RunRow | None, path: str, events: Sequence[Event], at: float
    ) -> RunRow | None:
        """Store events and index them. A top run's `Started` makes its row, which is returned."""
        encoded = [encode(event) for event in events]
        for event, _ in encoded:
            run = await self.index(session, run, path, event, session.position + 1, at)
        self.store(session, run, path, json_list(text for _, text in encoded), at)
        return run

    def store(self, session: SessionRow, run: RunRow | None, path: str, events: str, at: float) -> None:
        """Put one row at the session's next position. Its events must have been indexed."""
        session.position += 1
        session.updated_at = at
        self._changed[session] = None
        self._latest, self.writes = events, self.writes + 1
        data, long_texts = texts.split(events.encode())
        for name, body in long_texts:
            self._texts[name] = (self._texts.get(name, (0,))[0] + 1, body)
        self._events.append((session.key, run.top if run else 0, session.position, at, path, data))

    def index_session(self, key: int, event: ev.SessionOpened, at: float) -> SessionRow:
        session = self._sessions[event.session_id] = SessionRow.opened(key, event, at)
        self._new[session] = None
        return session

    async def index(
        self, session: SessionRow, run: RunRow | None, path: str, event: Event, position: int, at: float
    ) -> RunRow | None:
        """All that the indexes know comes through here, which is why they can be rebuilt."""
        if isinstance(event, ev.Selected):
            # A first attempt that was never resumed cannot have been forked, so its turn has no answer yet.
            await self._select(session, event, position, first=bool(run and not run.needs and run.epoch == 1))
            return run
        if isinstance(event, ev.Started) and event.turn:
            run = self._runs[event.turn.run_id] = RunRow.started(session, event, position, at)
            self._new[run] = None
            session.start_turn(event, event.turn)
        if run is None:
            return None
        self._changed[run] = None
        if not path and run.batch is None and (said := words_of(event)):
            self._words.append((run.session, run.top, said.get("question"), said.get("answer")))
        if run.watched and not path and isinstance(event, ev.Ended):
            await drafts.remove(self.connection, run.run_id)
        if run.batch and isinstance(event, ev.Replied | ev.AttemptFailed) and event.key:
            self.replies.note(run, event, position)
        if isinstance(event, ev.Started | ev.Resumed | ev.Ended):
            run.note(path, event)
        elif isinstance(event, ev.Sent | ev.Heard):
            run.unheard += 0 if path else 1 if isinstance(event, ev.Sent) else -1
        elif isinstance(event, ev.Admitted):
            session.take_state(event.state, event.given, run.turn)
        elif isinstance(event, ev.Suspended) and not path:
            run.owner = None
        elif path in run.writer_records and (amounts := run.writer_records[path].account.charge(event)):
            for holder in path_and_ancestors(path):
                run.writer_record(holder).account.add(amounts)
            if run.batch and is_paid(event):
                spent = await self.batch_spent(run.batch)
                spent |= {name: spent.get(name, 0) + amount for name, amount in amounts.items()}
                self._charged.add(run.batch)
        return run

    async def _select(self, session: SessionRow, event: ev.Selected, position: int, first: bool) -> None:
        before = {} if first else await self.answers(session, event.turn)
        after = {event.slot: event.run_id} if event.only else before | {event.slot: event.run_id}
        self._turns.append(TurnRow(session.key, event.turn, position, json_text(sorted(after.items())), event.by))
        session.change_state(event.state, event.turn)
        for key, value in event.merged.items():
            session.change_state(ev.Delta(put={key: value}), max(event.turn, session.writers().get(key, 0)))
        for run_id in {*before.values(), event.run_id}:
            if (run := await self.run(run_id)) and run.session == session.key and run.status in ANSWERED:
                run.status = (RunStatus.completed if run_id in after.values() else RunStatus.regenerated).value
                if run.status == RunStatus.regenerated:
                    self._replaced.append((run.session, run.top))
                self._changed[run] = None

    async def flush(self, last: bool = True) -> None:
        """Pass `last=False` unless the commit comes next."""
        if not (self._changed or self._new or (last and (self._leases or self._texts))):
            return
        old = [row for row in self._changed if row not in self._new]
        sessions = [(s.updated_at, s.position, s.turns, s.state, s.key) for s in old if isinstance(s, SessionRow)]
        writes: list[tuple[str, Sequence[Sequence[object]]]] = [
            (_SAVE_SESSION, [row.values() for row in self._new if isinstance(row, SessionRow)]),
            (_SAVE_RUN, [row.values() for row in self._new if isinstance(row, RunRow)]),
            (_UPDATE_SESSION, sessions),
            (_UPDATE_RUN, [(*row.values()[-4:], row.run_id) for row in old if isinstance(row, RunRow)]),
            (_SAVE_EVENTS, self._events),
            ("INSERT INTO {t}_turns (session, turn, position, answers, member) VALUES (?,?,?,?,?)", self._turns),
            (_SAVE_BATCH, [(name, json_text(self._batches[name])) for name in self._charged]),
            (SAVE_WORDS, self._words),
            (FORGET_WORDS, self._replaced),
        ]
        if last:
            # Shared rows come last and in order, so that writers hold them briefly and cannot deadlock on them.
            writes.append((_SAVE_LEASE, sorted(self._leases.items())))
            writes.append((_SAVE_TEXT, [(name, *self._texts[name]) for name in sorted(self._texts)]))
            self._leases, self._texts = {}, {}
        self._clear()
        for statement, rows in writes:
            if rows:
                await self.connection.execute_many(statement, rows)
        await self.replies.flush()


def _needs_more(chain: list[RunRow]) -> bool:
    return chain[0].needs is not None and not (chain[0].windowed and any(link.windowed for link in chain[1:]))


def _as_json(rows: list[tuple[int, bytes]], end: int | None) -> str:
    kept = b",".join(data for position, data in rows if end is None or position <= end)
    return f"[{kept.decode(errors='replace')}]"


# A session's stored rows, a page at a time, for the jobs that go through all of them.

PAGE = 400
DELETED = json_list([encode(ev.SessionDeleted())[1]]).encode()
"""The last row of a hidden session."""


class Place(NamedTuple):
    position: int
    top: int


class Stored(NamedTuple):
    session: int
    top: int
    position: int
    at: float
    path: str
    data: bytes


async def sessions_where(connection: Connection, column: str, wanted: Iterable[object]) -> list[SessionRow]:
    statement = f"SELECT {SESSION_COLUMNS} FROM {{t}}_sessions WHERE {column} IN (...)"
    return [SessionRow(*row) for row in await fetch_in(connection, statement, wanted)]


async def session_by_key(connection: Connection, key: int) -> SessionRow | None:
    return next(iter(await sessions_where(connection, "key", [key])), None)


async def places_of(connection: Connection, key: int) -> list[Place]:
    """Oldest first."""
    rows = await connection.fetch("SELECT position, top FROM {t}_events WHERE session = ?", [key])
    return sorted(Place(*row) for row in rows)


async def pages(connection: Connection, key: int, places: Sequence[Place]) -> AsyncIterator[list[Stored]]:
    """The rows at these places, which must be in order."""
    for start in range(0, len(places), PAGE):
        some = places[start : start + PAGE]
        tops, positions = {place.top for place in some}, {place.position for place in some}
        statement = """SELECT session, top, position, at, path, data FROM {t}_events
            WHERE session = ? AND position >= ? AND position <= ? AND top IN (...)"""
        rows = await fetch_in(connection, statement, tops, [key, some[0].position, some[-1].position])
        yield sorted((Stored(*row) for row in rows if row[2] in positions), key=lambda row: row.position)


async def insert(connection: Connection, rows: Sequence[Stored]) -> None:
    """Store whole rows at their own positions, without indexing them."""
    short, long_texts = [], []
    for row in rows:
        data, found = texts.split(row.data)
        short.append(row._replace(data=data))
        long_texts += [(name, 1, body) for name, body in found]
    await connection.execute_many(_SAVE_EVENTS, short)
    await connection.execute_many(_SAVE_TEXT, long_texts)


async def mark_deleted(connection: Connection, key: int, at: float) -> None:
    [(last,)] = await connection.fetch("SELECT max(position) FROM {t}_events WHERE session = ?", [key])
    await insert(connection, [Stored(key, 0, last + 1, at, "", DELETED)])


async def hide(connection: Connection, key: int) -> None:
    """Free the session's id, and forget its state and its words. Those forked from it have their own."""
    await connection.fetch("DELETE FROM {t}_words WHERE session = ?", [key])
    await connection.fetch("UPDATE {t}_sessions SET session_id = NULL, state = '{}' WHERE key = ?", [key])
