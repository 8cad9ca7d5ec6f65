"""The team actor and the member actors. They differ only in which runs they are sent."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from teamtape.core.library import Library
from teamtape.engine.asking import is_held_up
from teamtape.engine.job import Job
from teamtape.engine.journal import Fenced, Superseded
from teamtape.engine.leases import Leases
from teamtape.engine.loop import drive
from teamtape.engine.mailroom import Mailroom
from teamtape.engine.platform import Platform
from teamtape.engine.post import OnNote
from teamtape.engine.run import Services
from teamtape.schema import mail
from teamtape.schema.base import Record
from teamtape.schema.codec import Bundle
from teamtape.schema.errors import RunNotFoundError
from teamtape.schema.events import Ended, Resumed, RunStatus
from teamtape.schema.live import RunStarted
from teamtape.schema.location import Location
from teamtape.schema.mail import Assign, Done, Drive, Opened, Outcome, Stalled
from teamtape.schema.orders import GoOn

_ALIVE_SECONDS = 4
"""How long another owner must go on renewing to count as alive. Actors outlast their killed driver by a moment."""
_LAST_WRITES_SECONDS = 2


class Host:
    def __init__(self, platform: Platform) -> None:
        self.mailroom = Mailroom(self._handle, outlive_senders=True)
        self._services = Services(platform)
        self._services.dispatcher.here = self._handle
        self._leases = Leases(self._services)
        self._commands: dict[str, asyncio.Task[Any]] = {}
        self._members: dict[tuple[Location, str], asyncio.Task[Any]] = {}
        self._writers = itertools.count()
        self._closed = False

    async def _handle(self, message: Record, note: OnNote) -> Record:
        if isinstance(message, mail.Stop):
            return await self._stop(message)
        if not isinstance(message, Drive | Assign):
            return await self._close()
        if self._closed:
            await asyncio.Future()  # Any reply would go on the tape as this member's failure.
        if (parcels := self._services.shelf.parcels_for(message)) is None:
            return mail.Undefined()
        if (blueprint := self._services.shelf.ready(message.seat)) is None:
            note(Stalled(waiting=True))
            blueprint = await self._services.shelf.open(message.seat, parcels)
            note(Stalled(waiting=False))
        model = (await self._services.shelf.unpack(message.model)).value if message.model else blueprint.model
        job = Job(self._services, message, blueprint, parcels, model, note)
        return await (self._command(job, message) if isinstance(message, Drive) else self._member(job, message))

    async def _close(self) -> Done:
        """Runs stop first and stay interrupted. Going on, they would meet closed resources and record failures."""
        self._closed = True
        await self.mailroom.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITES_SECONDS):
                await self._services.appended()
                await self._leases.release_ended()
        await self._services.close()
        return Done()

    def discard(self, is_dead: Callable[[str], bool]) -> None:
        """Drop the parcels that hold objects which their driver no longer has."""
        self._services.shelf.discard(is_dead)

    async def close_resources(self, is_gone: Callable[[str], bool]) -> None:
        await self._services.resources.release(is_gone)

    def _new_writer(self) -> str:
        return f"{self._leases.owner}.{next(self._writers)}"

    # Top runs.

    async def _command(self, job: Job, request: Drive) -> Done:
        while earlier := self._commands.get(request.command):
            await asyncio.wait([earlier])  # The same mail twice. The tape will show what became of the first.
        self._commands[request.command] = _this_task()
        try:
            return await self._see_through(job, request)
        finally:
            del self._commands[request.command]

    async def _see_through(self, job: Job, request: Drive) -> Done:
        """Drive the run if it is ours, and wait for it while it is another's."""
        order, blueprint = request.order, job.blueprint
        opening = mail.Open(
            db=request.scope.db,
            session_id=order.session_id,
            order=order,
            command=request.command,
            deaths=request.deaths,
            owner=self._leases.owner,
            writer=self._new_writer(),
            definition=blueprint.definition,
            limits=blueprint.limits.caps(),
            defaults=blueprint.session_state,
            window=blueprint.window,
        )
        recovering = isinstance(order, GoOn) and order.unless_alive
        first_lease, pause = None, 0.02
        while True:
            opened: Opened = await self._services.post.request(request.scope.keeper, opening)
            if request.acknowledge and not opening.joined:
                job.note(mail.Accepted())
            if opened.epoch is not None:
                if bundle := await self._own(job, opened, opening.writer):
                    return Done(bundle=bundle)
                opening = opening.model_copy(update={"writer": self._new_writer()})
            elif opened.lease is None:
                return Done() if recovering and first_lease else Done(bundle=opened.bundle)
            elif recovering and first_lease and opened.lease - first_lease >= _ALIVE_SECONDS:
                return Done()
            elif not recovering and (local := self._leases.drive_of(request.scope.db, order.run_id)):
                await asyncio.wait([local])
            else:
                first_lease = first_lease or opened.lease
                await asyncio.sleep(pause := min(2 * pause, 0.3))
            opening = opening.model_copy(update={"joined": True})

    async def _own(self, job: Job, opened: Opened, writer: str) -> Bundle | None:
        """The finished run, or None if it was cancelled or taken over."""
        assert opened.bundle is not None
        state = Library(opened.bundle).top
        turn = state.started.turn
        assert turn is not None
        shared = {"user_id": turn.user_id, "metadata": turn.metadata, "permissions": state.terms.permissions}
        assert isinstance(job.work, Drive)
        shared["forgotten"] = tuple(set(state.terms.dependencies).difference(job.work.order.dependencies))
        scope = job.work.scope.model_copy(update=shared | {"epoch": opened.epoch, "batch": turn.batch})
        run = job.run(scope, state, writer)
        run.history = opened.history
        if scope.stream:
            job.note(mail.Heard(event=RunStarted(run_id=state.run_id, member=state.name)))
        driving = asyncio.create_task(drive(run))
        with self._leases.holding(scope, state.run_id, driving):
            try:
                await driving
            except Fenced:
                return None
            except asyncio.CancelledError:
                if _this_task().cancelling():
                    raise
                return None
        return run.journal.bundle

    async def _stop(self, request: mail.Stop) -> Done:
        scope, order = request.scope, request.order
        if command := self._commands.get(request.command):
            command.cancel()
            await asyncio.wait([command])
        local = self._leases.drive_of(scope.db, order.run_id)
        if request.cancel:
            with suppress(RunNotFoundError):
                cancel = mail.Cancel(
                    db=scope.db, session_id=order.session_id, run_id=order.run_id, user_id=order.user_id
                )
                await self._services.post.request(scope.keeper, cancel)
        elif local is None:
            await self._leases.release(scope, order.run_id)
        return Done()

    # Members' runs.

    async def _member(self, job: Job, request: Assign) -> Outcome:
        key = (request.scope.db, request.run_id)
        earlier, task = self._members.get(key), asyncio.create_task(self._after(self._members.get(key), job, request))
        self._members[key] = task
        try:
            return Outcome(ended=await task)
        except Fenced:
            return Outcome()
        except asyncio.CancelledError:
            if earlier:
                earlier.cancel()
            if _this_task().cancelling():
                raise
            return Outcome()
        finally:
            if self._members.get(key) is task:
                del self._members[key]

    async def _after(self, earlier: "asyncio.Task[Any] | None", job: Job, request: Assign) -> Ended:
        if earlier:
            # It worked for an owner that is gone. Its call in flight is paid for, so let it record that.
            await asyncio.wait([earlier])
        elif not (request.resumes or request.reuse or request.attempt or request.deaths):
            # Nearly every member's run is new, so start it without asking. If not, its first append is refused.
            with suppress(Superseded):
                return await job.start_member(request, self._new_writer(), None)
        return await self._take_up(job, request)

    async def _take_up(self, job: Job, request: Assign) -> Ended:
        scope, writer = request.scope, self._new_writer()
        claim = mail.Claim(
            db=scope.db,
            session_id=scope.session_id,
            run_id=request.run_id,
            epoch=scope.epoch,
            writer=writer,
            deaths=request.deaths,
        )
        opened: Opened = await self._services.post.request(scope.keeper, claim, job.note)
        if opened.bundle is None:
            raise Fenced
        library = Library(opened.bundle)
        if (state := library.find(request.run_id)) is None:
            return await job.start_member(request, writer, library)
        if ended := state.ended:
            reopened = request.attempt > state.terms.attempt and ended.status is not RunStatus.completed
            if not (reopened or is_held_up(ended, state.path, in_batch=scope.batch is not None)):
                return ended
        run = job.run(scope, state, writer)
        run.journal.record(Resumed(definition=job.blueprint.definition, terms=job.member_terms(request)))
        return await job.drive_member(run, request)


def _this_task() -> "asyncio.Task[Any]":
    task = asyncio.current_task()
    assert task is not None
    return task
