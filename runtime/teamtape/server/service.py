"""The runs of one server: starting them apart from their requests, and handing them over when it stops.

Its state lives on the home loop. Requests reach it from whichever loop the ASGI server has.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from teamtape.blocking import at_home, wake
from teamtape.core.replay import ReplayedRuns
from teamtape.mail.sender import Acceptance
from teamtape.schema.codec import Location
from teamtape.schema.errors import TeamtapeError, logger, nearest
from teamtape.schema.events import RunStatus
from teamtape.schema.live import LiveEvent
from teamtape.schema.messages import Drain, Notification, Resume
from teamtape.schema.outputs import RunOutput
from teamtape.server.errors import HandedOver, HttpError
from teamtape.server.metrics import Metrics
from teamtape.stores.db import find_abandoned
from teamtape.team import calls
from teamtape.team.connection import ask_session_actor
from teamtape.team.listening import Listener, detach
from teamtape.team.runnable import Runnable
from teamtape.terminal import safe
from teamtape_actors.client import Call

Served = Runnable[Any]
Batch = list[LiveEvent | RunOutput]

_LOOK_SECONDS = 0.1
_ADOPTION_SECONDS = 3
"""A run that nobody has adopted by then has no other server to go to."""
_RELEASE_SECONDS = 5
_RUNS_A_REQUEST = 500


@dataclass(eq=False)
class Started:
    """A call that this server carries out."""

    team: Served
    call: Call
    listener: Listener | None
    task: "asyncio.Task[RunOutput]" = field(init=False)
    acceptance: Acceptance = field(default_factory=Acceptance)

    @property
    def run_id(self) -> str:
        return self.call.command.run_id

    def hear(self, notification: Notification) -> None:
        self.acceptance(notification)
        if self.listener:
            self.listener(notification)

    def batches(self) -> AsyncGenerator[Batch, None]:
        assert self.listener is not None
        return self.listener.batches()


class Service:
    def __init__(self, teams: dict[str, Served], drain_seconds: float, keep_alive_seconds: float) -> None:
        self.teams, self.drain_seconds, self.keep_alive_seconds = teams, drain_seconds, keep_alive_seconds
        self.metrics = Metrics()
        self.is_draining = False
        self._started: dict[str, Started] = {}
        self._followed: set[Started] = set()
        """Handed over, while a request that cannot resume waits for their answer."""
        self._lock = threading.Lock()
        self._on_close: set[asyncio.Future[None]] = set()
        self._is_closed = False
        self.metrics.in_flight.set_function(lambda: len(self._started))

    def team(self, name: str) -> Served:
        if name not in self.teams:
            raise HttpError(404, "team_not_found", f"There is no team {name!r}. {nearest(name, self.teams)}")
        return self.teams[name]

    def observe(self, replay: ReplayedRuns, call_id: str) -> None:
        if started := self._started.get(call_id):
            command = started.call.command
            self.metrics.drove(replay, call_id, is_adopted=isinstance(command, Resume) and command.unless_alive)

    # Starting. A request that is cancelled or loses its client only stops waiting.

    async def start(
        self, team: Served, preparing: Coroutine[Any, Any, Call], listen: bool = False, stream: bool = False
    ) -> Started:
        """Returns once the run is on the tape. With `stream`, its text is kept for whoever watches later."""
        return await at_home(self._start(team, preparing, listen, stream))

    async def run(self, team: Served, preparing: Coroutine[Any, Any, Call]) -> RunOutput:
        async def both() -> RunOutput:
            return await self._output(await self._start(team, preparing, False, False))

        return await at_home(both())

    async def output(self, started: Started) -> RunOutput:
        return await at_home(self._output(started))

    async def _start(self, team: Served, preparing: Coroutine[Any, Any, Call], listen: bool, stream: bool) -> Started:
        call = await preparing
        if self.is_draining:
            raise HttpError(503, "stopping", "This server is stopping, and takes no new work. Nothing was stored.")
        call.command = call.command.model_copy(update={"acknowledge": True})
        started = Started(team, call, Listener(team.db, call.command) if listen else None)
        call.listener, call.stream, call.cancel_if_left = started.hear, listen or stream, False
        self._started[call.command.call_id] = started
        started.task = detach(self._carry_out(started))
        started.task.add_done_callback(lambda _: self._started.pop(call.command.call_id))
        if started.listener:
            started.listener.until(started.task)
        await started.acceptance.wait(started.task)
        if started.task.done() and not isinstance(started.task.exception(), HandedOver):
            started.task.result()
        return started

    async def _carry_out(self, started: Started) -> RunOutput:
        try:
            output: RunOutput = await calls.carry_out(started.team, started.call)
        except asyncio.CancelledError:
            raise HandedOver(started.run_id) from None
        except Exception as error:
            if started.acceptance.is_settled:  # There may be no request left to report it to.
                logger.warning("Run %s of %s is interrupted. %s", started.run_id, started.team.name, safe(str(error)))
            raise
        if output and output.status is RunStatus.running:
            raise HandedOver(started.run_id)
        return output

    async def _output(self, started: Started) -> RunOutput:
        """If the run is handed over, another server may still finish it before this one has to go."""
        self._followed.add(started)
        try:
            with suppress(HandedOver):
                return await asyncio.shield(started.task)
            session_id = started.call.command.session_id
            finishing = asyncio.ensure_future(started.team.await_run(started.run_id, session_id=session_id))
            try:
                with self.closing() as closed:
                    await asyncio.wait([finishing, closed], return_when=asyncio.FIRST_COMPLETED)
                if not finishing.done():
                    raise HandedOver(started.run_id)
                output: RunOutput = finishing.result()
                return output
            finally:
                finishing.cancel()
        finally:
            self._followed.discard(started)

    # Stopping.

    @contextmanager
    def closing(self) -> Iterator["asyncio.Future[None]"]:
        """A future of the caller's loop, which is done once the server has handed its runs over."""
        closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._on_close.add(closed)
            if self._is_closed:
                closed.set_result(None)
        try:
            yield closed
        finally:
            with self._lock:
                self._on_close.discard(closed)

    def open(self) -> None:
        self.is_draining = self._is_closed = False

    async def drain(self) -> None:
        """Take no more work, and let go of each run as soon as its calls in flight are recorded."""
        self.is_draining = True
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.drain_seconds):
                    while self._started:
                        await self._ask_to_suspend()
                        await asyncio.sleep(_LOOK_SECONDS)
                    await self._wait_for_others()
            if late := [started.task for started in self._started.values()]:
                logger.warning("%d runs are handed over with calls in flight, after drain_seconds.", len(late))
                for task in late:
                    task.cancel()
                await asyncio.wait(late, timeout=_RELEASE_SECONDS)
        finally:
            self._close()

    async def _ask_to_suspend(self) -> None:
        """Again and again, since a run may be on its way to the tape."""
        accepted: dict[Location, list[Call]] = {}
        for started in self._started.values():
            if started.acceptance.is_settled and not started.task.cancelling():
                accepted.setdefault(started.call.db, []).append(started.call)
        for db, all_calls in accepted.items():
            for start in range(0, len(all_calls), _RUNS_A_REQUEST):
                commands = [call.command for call in all_calls[start : start + _RUNS_A_REQUEST]]
                runs = tuple((command.session_id, command.run_id) for command in commands)
                drain = Drain(db=db, runs=runs, call_ids=tuple(command.call_id for command in commands))
                with suppress(TeamtapeError):  # The runs meet the same trouble, and they report it.
                    for call_id in (await ask_session_actor(drain)).waiting:
                        self._stop_waiting(call_id)

    def _stop_waiting(self, call_id: str) -> None:
        # One that has settled a requirement stays, since it must restart the run if that pauses meanwhile.
        if started := self._started.get(call_id):
            command = started.call.command
            if not (isinstance(command, Resume) and command.resolutions):
                started.task.cancel()

    async def _wait_for_others(self) -> None:
        """For as long as some request waits for a run that another server has adopted, or may yet."""
        loop = asyncio.get_running_loop()
        give_up = loop.time() + _ADOPTION_SECONDS
        while self._followed:
            await asyncio.sleep(_LOOK_SECONDS)
            if loop.time() >= give_up:
                waiting = {started.run_id for started in self._followed}
                with suppress(TeamtapeError):
                    for team in {started.team.name: started.team for started in self._followed}.values():
                        waiting.difference_update(run_id for _, run_id in await find_abandoned(team.db, team.name))
                if not waiting:
                    return
                give_up = loop.time() + _ADOPTION_SECONDS

    def _close(self) -> None:
        with self._lock:
            self._is_closed, waiting = True, list(self._on_close)
        for closed in waiting:
            wake(closed)
