"""Waiting for runs that any process may be driving. All who wait on one database share one poll."""

import asyncio
import os
import time

from teamtape.blocking import at_home
from teamtape.schema.codec import Location
from teamtape.schema.events import RunStatus
from teamtape.stores.db import Db, location_of, transact
from teamtape.stores.sql import fetch_in
from teamtape.stores.tapes import Tapes

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 0.5
_SHARE_OF_A_CORE = 0.025

_Waiters = dict["asyncio.Future[None]", tuple[str, int | None]]
_polls: dict[tuple[int, Location], tuple[_Waiters, "asyncio.Task[None]"]] = {}


async def until_changed(db: Db, run_id: str, position: int | None = None) -> None:
    """Until the run is no longer running, or with a `position`, also until its tape has gone past that."""
    await at_home(_wait(db, run_id, position))


async def _wait(db: Db, run_id: str, position: int | None) -> None:
    if (key := (os.getpid(), location_of(db))) not in _polls:
        _polls[key] = {}, asyncio.create_task(_poll(db, key))
    waiters, changed = _polls[key][0], asyncio.get_running_loop().create_future()
    waiters[changed] = run_id, position
    try:
        await changed
    finally:
        del waiters[changed]


async def _poll(db: Db, key: tuple[int, Location]) -> None:
    waiters, pause = _polls[key][0], _SHORTEST_PAUSE
    try:
        while True:
            await asyncio.sleep(pause)
            if not waiters:
                return
            began, worked = time.monotonic(), time.process_time()
            await _wake(db, dict(waiters))
            cost = min(time.monotonic() - began, time.process_time() - worked)
            pause = min(max(_SHORTEST_PAUSE, cost / _SHARE_OF_A_CORE), _LONGEST_PAUSE)
    finally:
        del _polls[key]


async def _wake(db: Db, waiters: _Waiters) -> None:
    async def read(tapes: Tapes) -> dict[str, int]:
        statement = f"""SELECT run_id,
                (SELECT max(position) FROM {{t}}_events e WHERE e.session = r.session AND e.top = r.top)
            FROM {{t}}_runs r WHERE status = '{RunStatus.running.value}' AND run_id IN (...)"""
        return dict(map(tuple, await fetch_in(tapes.connection, statement, {run_id for run_id, _ in waiters.values()})))

    running: dict[str, int] = {}
    failure = None
    try:
        running = await transact(db, read, {})
    except Exception as error:
        failure = error
    for changed, (run_id, seen) in waiters.items():
        if changed.done():
            continue
        if failure:
            changed.set_exception(failure)
        elif run_id not in running or (seen is not None and running[run_id] > seen):
            changed.set_result(None)
