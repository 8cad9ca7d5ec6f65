"""Waiting for runs that any process may be driving. All who wait on one database share one poll."""

import asyncio
import os
import time
from typing import NamedTuple

from teamtape.blocking import at_home
from teamtape.schema.codec import Location
from teamtape.schema.events import FORMAT_VERSION, RunStatus
from teamtape.stores import drafts
from teamtape.stores.db import Db, location_of, transact
from teamtape.stores.sql import fetch_in
from teamtape.stores.tapes import Tapes

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 0.5
_SHARE_OF_A_CORE = 0.025


class Seen(NamedTuple):
    position: int
    draft: int
    """The number of the last row of drafts."""


class Change(NamedTuple):
    on_tape: bool
    drafts: drafts.Drafts


_Waiters = dict["asyncio.Future[Change]", tuple[str, Seen | None]]
_polls: dict[tuple[int, Location], tuple[_Waiters, "asyncio.Task[None]"]] = {}


async def until_changed(db: Db, run_id: str, seen: Seen | None = None) -> Change:
    """Until the run is no longer running, or with `seen`, also until its tape or its drafts have gone past that."""
    return await at_home(_wait(db, run_id, seen))


async def _wait(db: Db, run_id: str, seen: Seen | None) -> Change:
    if (key := (os.getpid(), location_of(db))) not in _polls:
        _polls[key] = {}, asyncio.create_task(_poll(db, key))
    waiters = _polls[key][0]
    changed: asyncio.Future[Change] = asyncio.get_running_loop().create_future()
    waiters[changed] = run_id, seen
    try:
        return await changed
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
    async def read(tapes: Tapes) -> tuple[dict[str, Seen], dict[str, drafts.Drafts]]:
        has_drafts = tapes.connection.format == FORMAT_VERSION and any(seen for _, seen in waiters.values())
        statement = f"""SELECT run_id,
                (SELECT max(position) FROM {{t}}_events e WHERE e.session = r.session AND e.top = r.top),
                {"(SELECT max(number) FROM {t}_drafts d WHERE d.run_id = r.run_id)" if has_drafts else "0"}
            FROM {{t}}_runs r WHERE status = '{RunStatus.running.value}' AND run_id IN (...)"""
        rows = await fetch_in(tapes.connection, statement, {run_id for run_id, _ in waiters.values()})
        latest, after = {run_id: Seen(position, draft or 0) for run_id, position, draft in rows}, dict[str, int]()
        for run_id, seen in waiters.values():
            if seen and run_id in latest and latest[run_id].draft > seen.draft:
                after[run_id] = min(seen.draft, after.get(run_id, seen.draft))
        return latest, await drafts.read(tapes.connection, after)

    running, written, failure = dict[str, Seen](), dict[str, drafts.Drafts](), None
    try:
        running, written = await transact(db, read, (running, written))
    except Exception as error:
        failure = error
    for changed, (run_id, seen) in waiters.items():
        if changed.done():
            continue
        on_tape = run_id not in running or (seen is not None and running[run_id].position > seen.position)
        new = [row for row in written[run_id] if row[0] > seen.draft] if seen and run_id in written else []
        if failure:
            changed.set_exception(failure)
        elif on_tape or new:
            changed.set_result(Change(on_tape, new))
