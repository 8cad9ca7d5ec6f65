"""The team actor owns top runs: it runs the protocol, asks the members, and writes the summary.

It takes `Start`, `Resume`, `Regenerate`, `Branch` and `Stop` from a driver. For each command it asks the session actor
to open a run, and then drives that run with the one loop, under a lease. It never touches the database.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from teamtape.core.replay import ReplayedRuns, family
from teamtape.engine.journal import Fenced
from teamtape.engine.loop import drive
from teamtape.engine.platform import Platform
from teamtape.engine.run import describe
from teamtape.engine.suspicion import check_suspicion
from teamtape.schema import messages as m
from teamtape.schema.codec import Snapshot
from teamtape.schema.errors import EnvironmentFailed, EnvironmentLost, RunNotFoundError
from teamtape.schema.events import Resumed, RunStatus, Started
from teamtape.schema.live import EventPlace, RunStarted
from teamtape_actors.drafts import Drafts
from teamtape_actors.leases import Leases
from teamtape_actors.member import MemberActor
from teamtape_actors.supervisor import SupervisorActor
from teamtape_actors.worker import LoadedTask, this_task

_ALIVE_SECONDS = 4
"""How long another owner must go on renewing to count as alive. Actors outlast their killed driver by a moment."""
_RECOVERY_SECONDS = 15
"""How long a queued run waits for someone to recover the runs ahead of it, once those have no owner."""


class TeamActor(MemberActor):
    """It takes `AskMember` too, since a team may be a member of another."""

    def __init__(self, process: Callable[[Any], Platform]) -> None:
        super().__init__(process)
        self._leases = Leases(self.services)
        self._calls: dict[str, asyncio.Task[Any]] = {}

    @m.Start.handler
    async def start(self, command: m.Start, notify: m.Notify) -> m.Done:
        return await self._carry_out(command, m.StartRun, notify)

    @m.Resume.handler
    async def resume(self, command: m.Resume, notify: m.Notify) -> m.Done:
        return await self._carry_out(command, m.ResumeRun, notify)

    @m.Regenerate.handler
    async def regenerate(self, command: m.Regenerate, notify: m.Notify) -> m.Done:
        """The session actor forks the run just before its answer, so the loop has only the summary left to do."""
        return await self._carry_out(command, m.ForkRun, notify)

    @m.Branch.handler
    async def branch(self, command: m.Branch, notify: m.Notify) -> m.Done:
        return await self._carry_out(command, m.ForkRun, notify)

    @m.Stop.handler
    async def stop(self, message: m.Stop, notify: m.Notify) -> m.Done:
        scope, run_id = message.scope, message.run_id
        if call := self._calls.get(message.call_id):
            call.cancel()
            await asyncio.wait([call])
        if message.cancel:
            with suppress(RunNotFoundError):
                cancel = m.Cancel(db=scope.db, session_id=scope.session_id, run_id=run_id, user_id=message.user_id)
                await self.services.sender.request(scope.session_actor, cancel)
        elif self._leases.drive_of(scope.db, run_id) is None:
            await self._leases.release(scope, run_id)
        return m.Done()

    async def _carry_out(self, command: m.Command, kind: type[m.Open], notify: m.Notify) -> m.Done:
        loaded = await self.load(command.task, notify)
        while earlier := self._calls.get(command.call_id):
            await asyncio.wait([earlier])  # The same message twice. The tape will show what became of the first.
        request = kind(
            db=loaded.task.scope.db,
            session_id=command.session_id,
            command=command.model_copy(update={"task": None}),
            deaths=loaded.task.deaths,
            owner=self._leases.owner,
            writer=self.new_writer(),
            definition=loaded.spec.definition,
            limits=loaded.spec.limits.caps(),
            defaults=loaded.spec.session_state,
        )
        self._calls[command.call_id] = this_task()
        try:
            return m.Done(snapshot=await self._drive_or_wait(loaded, request))
        finally:
            del self._calls[command.call_id]

    async def _drive_or_wait(self, loaded: LoadedTask, request: m.Open) -> Snapshot | None:
        """Drive the run if the session actor makes it ours, and wait for it while it is another's."""
        command, scope = request.command, loaded.task.scope
        recovering = isinstance(command, m.Resume) and command.unless_alive
        first_lease, pause = None, 0.02
        while True:
            opened = await self.services.sender.request(scope.session_actor, request)
            if command.acknowledge and not request.joined:
                loaded.notify(m.Accepted())
            if opened.behind:
                opened = await self._queue(loaded, request, opened)
            if scope.stream and opened.lease is not None and first_lease is None:
                loaded.notify(m.Missed(elsewhere=True))
            if opened.epoch is not None:
                if snapshot := await self._drive(loaded, request, opened):
                    return snapshot
                request = request.model_copy(update={"writer": self.new_writer()})
            elif opened.lease is None:
                return None if recovering and first_lease else opened.snapshot
            elif recovering and first_lease and opened.lease - first_lease >= _ALIVE_SECONDS:
                return None
            elif not recovering and (local := self._leases.drive_of(scope.db, command.run_id)):
                await asyncio.wait([local])
            else:
                first_lease = first_lease or opened.lease
                await asyncio.sleep(pause := min(2 * pause, 0.3))
            request = request.model_copy(update={"joined": True})

    async def _queue(self, loaded: LoadedTask, request: m.Open, opened: m.Opened) -> m.Opened:
        """Keep the run's lease, and ask again until the runs ahead of it have ended, or it has."""
        scope, clock = loaded.task.scope.model_copy(update={"epoch": opened.epoch}), asyncio.get_running_loop().time

        async def wait(opened: m.Opened) -> m.Opened:
            pause, moved_at = 0.01, clock()
            while opened.behind:
                pause, moved_at = min(2 * pause, 0.3), moved_at if opened.stuck else clock()
                if ahead := self._leases.drive_of(scope.db, opened.behind):
                    await asyncio.wait([ahead])
                else:
                    await asyncio.sleep(pause)
                again = {"joined": True, "overtake": opened.stuck and clock() - moved_at > _RECOVERY_SECONDS}
                opened = await self.services.sender.request(scope.session_actor, request.model_copy(update=again))
            return opened

        waiting = asyncio.create_task(wait(opened))
        with self._leases.holding(scope, request.command.run_id, waiting):
            try:
                return await waiting
            except asyncio.CancelledError:
                if this_task().cancelling():
                    raise
        return await self.services.sender.request(scope.session_actor, request.model_copy(update={"joined": True}))

    async def _drive(self, loaded: LoadedTask, request: m.Open, opened: m.Opened) -> Snapshot | None:
        """The run once it has ended or is suspended, or None if it was cancelled or taken over."""
        assert opened.snapshot is not None
        state = (replay := ReplayedRuns(opened.snapshot)).top
        turn = state.started.turn
        assert turn is not None
        shared = {"user_id": turn.user_id, "metadata": turn.metadata, "permissions": state.terms.permissions}
        shared["forgotten"] = tuple(set(state.terms.dependencies).difference(request.command.dependencies))
        shared["sample"] = turn.sample if turn.batch else ""
        scope = loaded.task.scope.model_copy(
            update=shared | {"epoch": opened.epoch, "batch": turn.batch, "session_key": opened.session_key}
        )
        drafts = Drafts(scope, state.run_id, loaded.notify)
        run = self.new_run(replace(loaded, notify=drafts.relay), scope, state, request.writer)
        run.history, run.new_dependencies = opened.history, bool(request.command.dependencies)
        if loaded.task.deaths:
            check_suspicion(run, loaded.task, family(replay, state))
        if scope.stream:
            loaded.notify(_opening(replay, request))
        driving = asyncio.create_task(drive(run))
        with self._leases.holding(scope, state.run_id, driving, drafts):
            try:
                ended = await driving
            except Fenced:
                return None
            except asyncio.CancelledError:
                if this_task().cancelling():
                    raise
                return None
        if ended.status is RunStatus.running:
            return (await run.journal.ask(m.ReadRun)).snapshot
        return run.journal.snapshot

    async def finish_writing(self) -> None:
        await super().finish_writing()
        await self._leases.release_ended()


def _opening(replay: ReplayedRuns, request: m.Open) -> m.Streamed | m.Missed:
    """How a stream begins. One that goes on with a run starts there, and one that joins a run is told all of it."""
    top = replay.top
    rows = [row for row in replay.rows[top.run_id] if not row.path and isinstance(row.events[0], Started | Resumed)]
    if request.joined or request.deaths or (rows[1:] and not isinstance(request.command, m.Resume)):
        return m.Missed()
    return m.Streamed(event=RunStarted(run_id=top.run_id, member=top.name), place=EventPlace(rows[-1].position, 0))


class AgentActor(TeamActor, SupervisorActor):
    """For agents that run alone and bring code, which so stays out of the team actor.

    An agent with Ray options has one of its own. It holds them once, whether it is asked as a member or run alone.
    It also holds evaluations' environments, and drives all the runs that may use one, whatever their role.
    """

    @m.OpenEnvironment.handler
    async def open_environment(self, message: m.OpenEnvironment, notify: m.Notify) -> m.Done:
        factory = (await self.services.cache.unpack(message.factory)).value
        try:
            await self.services.environments.open(message.key, factory)
        except Exception as error:
            raise EnvironmentFailed(f"The environment could not be made: {describe(error)}") from None
        return m.Done()

    @m.CloseEnvironment.handler
    async def close_environment(self, message: m.CloseEnvironment, notify: m.Notify) -> m.EnvironmentClosed:
        environments = self.services.environments
        try:
            try:
                outcome = await environments.outcome(message.key) if message.with_outcome else None
            finally:
                await environments.close(message.key)
        except EnvironmentLost:
            raise
        except Exception as error:
            raise EnvironmentFailed(f"The environment failed at its end: {describe(error)}") from None
        return m.EnvironmentClosed(outcome=outcome)
