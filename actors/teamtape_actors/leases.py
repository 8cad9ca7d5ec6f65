"""A team actor's heartbeat. It keeps its runs its own, and brings word of those that are cancelled or watched."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from teamtape.engine.run import Services
from teamtape.schema.codec import Location
from teamtape.schema.errors import TeamtapeError
from teamtape.schema.messages import Publish, Renew, Scope
from teamtape_actors.drafts import Drafts

_BEAT_SECONDS = 0.4
_PUBLISH_SECONDS = 0.05
_MAX_MISSED_RELEASES = 20
_RUNS_A_REQUEST = 500


@dataclass
class _Lease:
    """One owner's runs in one database."""

    session_actor: str
    drives: dict[tuple[str, int], "asyncio.Task[Any]"] = field(default_factory=dict)
    released: set[tuple[str, int]] = field(default_factory=set)
    drafts: dict[str, Drafts] = field(default_factory=dict)
    watched: tuple[str, ...] = ()
    publishing: "asyncio.Task[None] | None" = None


class Leases:
    def __init__(self, services: Services) -> None:
        self.owner = services.sender.id
        self._services = services
        self._leases: dict[Location, _Lease] = {}
        self._first = True

    @contextmanager
    def holding(
        self, scope: Scope, run_id: str, drive: "asyncio.Task[Any]", drafts: Drafts | None = None
    ) -> Iterator[None]:
        """Renew the lease while the drive goes on, and cancel the drive if its run is cancelled."""
        if (lease := self._leases.get(scope.db)) is None:
            lease = self._leases[scope.db] = _Lease(scope.session_actor)
            self._services.keep(asyncio.create_task(self._beat(scope.db, lease)))
        lease.drives[key := (run_id, scope.epoch)] = drive
        if drafts:
            lease.drafts[run_id] = drafts
        try:
            yield
        finally:
            if drafts and lease.drafts.get(run_id) is drafts:
                del lease.drafts[run_id]
            if lease.drives.get(key) is drive:  # Or else its session was deleted, and a new run has its id.
                del lease.drives[key]
                if not drive.done() or drive.cancelled() or drive.exception():
                    lease.released.add(key)

    def drive_of(self, db: Location, run_id: str) -> "asyncio.Task[Any] | None":
        drives = self._leases[db].drives if db in self._leases else {}
        return next((drive for (held, _), drive in drives.items() if held == run_id), None)

    async def release(self, scope: Scope, run_id: str) -> None:
        """Let another process take the run at once."""
        renew = Renew(db=scope.db, session_id="", owner=self.owner, released=((run_id, 0),))
        await self._services.sender.request(scope.session_actor, renew)

    async def release_ended(self) -> None:
        """Without waiting for the next beat, since there may be none."""
        for db, lease in list(self._leases.items()):
            if lease.released:
                with suppress(TeamtapeError):
                    await self._renew(db, lease)

    async def _beat(self, db: Location, lease: _Lease) -> None:
        missed = 0
        try:
            while True:
                await asyncio.sleep(_BEAT_SECONDS)
                if not lease.drives and (not lease.released or missed > _MAX_MISSED_RELEASES):
                    return
                missed += 1
                # The drives meet the same trouble with the database, and they report it.
                with suppress(TeamtapeError):
                    await self._renew(db, lease)
                    missed = 0
        finally:
            del self._leases[db]

    async def _renew(self, db: Location, lease: _Lease) -> None:
        released, first, self._first = tuple(lease.released), self._first, False
        renew = Renew(db=db, session_id="", owner=self.owner, released=released, first=first)
        renewed = await self._services.sender.request(lease.session_actor, renew)
        lease.released.difference_update(released)
        for cancelled in renewed.cancelled:
            if drive := lease.drives.get(cancelled):
                drive.cancel()
            else:
                lease.released.add(cancelled)
        lease.watched = renewed.watched
        if lease.watched and (lease.publishing is None or lease.publishing.done()):
            lease.publishing = self._services.keep(asyncio.create_task(self._publish(db, lease)))

    async def _publish(self, db: Location, lease: _Lease) -> None:
        """Store what is new in the drafts of the runs that are watched, for as long as any is."""
        while watched := [lease.drafts[run_id] for run_id in lease.watched if run_id in lease.drafts]:
            for start in range(0, len(watched), _RUNS_A_REQUEST):
                news = {each: new for each in watched[start : start + _RUNS_A_REQUEST] if (new := each.take())}
                publish = Publish(db=db, runs=tuple(each.ids for each in news), drafts=tuple(news.values()))
                try:
                    if news:
                        await self._services.sender.request(lease.session_actor, publish)
                except TeamtapeError:
                    for each in news:
                        each.start_over()
            await asyncio.sleep(_PUBLISH_SECONDS)
