"""What sessions and forks refer to. Export takes exactly that along, and deletion spares exactly that."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from teamtape.schema.events import ANSWERED, Ancestor, RunStatus
from teamtape.stores.sql import Connection, Values, fetch_in
from teamtape.stores.tapes import Place, places_of

_EXTENTS = """SELECT r.run_id, r.session, r.top, r.turn, r.batch, r.status, r.needs,
    (SELECT max(position) FROM {t}_events e WHERE e.session = r.session AND e.top = r.top),
    (SELECT data FROM {t}_events e
        WHERE r.needs IS NOT NULL AND e.session = r.session AND e.top = r.top AND e.position = r.top)
    FROM {t}_runs r WHERE """


class Extent(NamedTuple):
    """Where a top run lies on the tape, and how much of another it needs."""

    run_id: str
    session: int
    top: int
    turn: int
    batch: str | None
    status: str
    needs: str | None
    last: int
    needs_until: int

    @classmethod
    def read(cls, values: Sequence[Any]) -> "Extent":
        *fields, first_row = values
        return cls._make([*fields, json.loads(first_row)[0]["fork"]["position"] if first_row else 0])


async def extents(connection: Connection, condition: str, values: Values) -> list[Extent]:
    return [Extent.read(row) for row in await connection.fetch(_EXTENTS + condition, values)]


async def forks_elsewhere(connection: Connection, key: int) -> list[Extent]:
    """The runs of other sessions that need one of this session's."""
    condition = "r.session <> ? AND r.needs IN (SELECT run_id FROM {t}_runs WHERE session = ?)"
    return await extents(connection, condition, [key, key])


class References:
    """Gathers the rows that must be there for some sessions and runs to be read."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._parts: dict[int, list[Ancestor]] = {}
        self._ends: dict[int, dict[int, int]] = {}

    def sessions(self) -> set[int]:
        return self._parts.keys() | self._ends.keys()

    async def add_parts(self, key: int, parts: Sequence[Ancestor]) -> None:
        """The parts of one session that others show as their own."""
        self._parts.setdefault(key, []).extend(parts)
        widest = sorted({(part.position, part.turn) for part in parts}, reverse=True)
        shown = []
        for run in await extents(self._connection, "r.session = ?", [key]):
            for position, turn in widest:
                if run.top <= position and run.turn <= turn and await self._had_finished(run, position):
                    shown.append((run, position))
                    break
        await self.add_runs(shown)

    async def add_runs(self, runs: Iterable[tuple[Extent, int]]) -> None:
        """Runs, each up to a position, and all that they were forked from."""
        pending = list(runs)
        while pending:
            forks = [run for run, _ in pending if run.needs and run.top not in self._ends.get(run.session, {})]
            for run, end in pending:
                ends = self._ends.setdefault(run.session, {})
                ends[run.top] = max(end, ends.get(run.top, 0))
            pending = await self.bases_of(forks)

    async def bases_of(self, forks: Sequence[Extent]) -> list[tuple[Extent, int]]:
        rows = await fetch_in(self._connection, _EXTENTS + "r.run_id IN (...)", {fork.needs for fork in forks})
        bases = {row[0]: Extent.read(row) for row in rows}
        return [(bases[fork.needs], fork.needs_until) for fork in forks if fork.needs in bases]

    async def places(self, key: int) -> list[Place]:
        """The rows of one session that are referred to, oldest first."""
        if key not in self.sessions():
            return []
        ends, own = self._ends.get(key, {}), set()
        statement = "SELECT position, data FROM {t}_events WHERE session = ? AND top = 0"
        for position, data in await self._connection.fetch(statement, [key]):
            event = json.loads(data)[0]
            parts = self._parts.get(key, []) if event["t"] == "selected" else []
            if event["t"] == "session_opened" or any(position <= p.position and event["turn"] <= p.turn for p in parts):
                own.add(position)
        places = await places_of(self._connection, key)
        return [place for place in places if place.position in own or place.position <= ends.get(place.top, 0)]

    async def _had_finished(self, run: Extent, position: int) -> bool:
        """A forked session does not show a run that was under way when it was made."""
        if run.last <= position and run.status in ANSWERED:
            return True
        statement = """SELECT data FROM {t}_events
            WHERE session = ? AND top = ? AND position <= ? AND path = '' ORDER BY position DESC"""
        for (data,) in await self._connection.fetch(statement, [run.session, run.top, position]):
            for event in reversed(json.loads(data)):
                if event["t"] in ("ended", "resumed"):
                    return bool(event["t"] == "ended" and event.get("status") != RunStatus.paused)
        return False
