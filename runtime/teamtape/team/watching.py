"""Following a run that any process may be driving: its tape, and the drafts that its owner writes when asked to."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from teamtape.blocking import home_loop
from teamtape.core.narrator import Narrator
from teamtape.core.replay import ReplayedRuns
from teamtape.schema.codec import Location
from teamtape.schema.errors import TeamtapeError, logger
from teamtape.schema.events import FORMAT_VERSION
from teamtape.schema.live import LiveEvent
from teamtape.schema.messages import Watch
from teamtape.stores.db import Db, location_of, transact
from teamtape.stores.drafts import pieces_of
from teamtape.stores.tapes import Tapes
from teamtape.stores.waiting import Seen, until_changed
from teamtape.team.connection import ask_session_actor

_MARK_SECONDS = 15
_RENEW_SECONDS = 5
_RUNS_A_REQUEST = 500

Read = Callable[[], Awaitable[ReplayedRuns]]


async def follow(
    db: Db, read: Read, narrator: Narrator
) -> AsyncGenerator[tuple[list[LiveEvent], ReplayedRuns | None], None]:
    """Events as they come, and with the last ones, the tape as it ended. The first come at once, even if none."""
    replay, draft = await read(), 0
    run_id, events = replay.top.run_id, list(narrator.catch_up(replay))
    if not replay.top.ended:
        with _watching(db, replay.snapshot.session_id, run_id):
            while not replay.top.ended:
                yield events, None
                change = await until_changed(db, run_id, Seen(narrator.position, draft))
                draft = change.drafts[-1][0] if change.drafts else draft
                narrator.add(pieces_of(change.drafts))
                events = list(narrator.catch_up(replay := await read())) if change.on_tape else []
                events += narrator.drafted()
    yield events, replay


@contextmanager
def _watching(db: Db, session_id: str, run_id: str) -> Iterator[None]:
    def count(change: int) -> None:
        if (key := (os.getpid(), location_of(db))) not in _marks:
            _marks[key] = _Marks(db, key)
        _marks[key].count((session_id, run_id), change)

    home_loop().call_soon_threadsafe(count, 1)
    try:
        yield
    finally:
        home_loop().call_soon_threadsafe(count, -1)


class _Marks:
    """Keeps the runs that this process watches in one database marked so. It lives on the home loop."""

    def __init__(self, db: Db, key: tuple[int, Location]) -> None:
        self._db, self._key = db, key
        self._watchers: Counter[tuple[str, str]] = Counter()
        self._due: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()
        self._has_warned = False
        self._task = asyncio.create_task(self._keep())

    def count(self, run: tuple[str, str], change: int) -> None:
        if run not in self._watchers:
            self._due.add(run)
        self._watchers[run] += change
        if not self._watchers[run]:
            del self._watchers[run]
            self._due.discard(run)
        self._changed.set()

    async def _keep(self) -> None:
        loop = asyncio.get_running_loop()
        renew_at = loop.time() + _RENEW_SECONDS
        try:
            while self._watchers:
                self._changed.clear()
                if loop.time() >= renew_at:
                    self._due, renew_at = set(self._watchers), loop.time() + _RENEW_SECONDS
                due, self._due = sorted(self._due), set()
                if due:
                    await self._mark(due)
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(renew_at):
                        await self._changed.wait()
        finally:
            del _marks[self._key]

    async def _mark(self, runs: list[tuple[str, str]]) -> None:
        async def format_of(tapes: Tapes) -> int:
            return tapes.connection.format

        try:
            # A write would upgrade the tape, and so stop the older release that is driving the run.
            if await transact(self._db, format_of, 0) == FORMAT_VERSION:
                for start in range(0, len(runs), _RUNS_A_REQUEST):
                    some = tuple(runs[start : start + _RUNS_A_REQUEST])
                    await ask_session_actor(Watch(db=self._key[1], runs=some, seconds=_MARK_SECONDS))
        except TeamtapeError as error:
            if not self._has_warned:
                logger.warning("Text comes reply by reply, since the run cannot be marked as watched. %s", error)
            self._has_warned = True


_marks: dict[tuple[int, Location], _Marks] = {}
