"""A server's life: it adopts runs whose owner has gone, until a signal, Ray Serve or its lifespan tells it to stop."""

import asyncio
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

from teamtape.blocking import at_home, home_loop
from teamtape.core.report import output_of
from teamtape.schema.errors import OverloadedError, RunNotFoundError, TeamtapeError, check_type, logger
from teamtape.schema.events import Granted
from teamtape.schema.outputs import RunOutput
from teamtape.server.errors import HttpError
from teamtape.server.service import Served, Service
from teamtape.stores.db import find_abandoned
from teamtape.team import calls
from teamtape.terminal import safe
from teamtape.tools import call_user

DependenciesOf = Callable[[RunOutput], Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None]

_ADOPT_SECONDS = 0.5
_STOP_SECONDS = 0.1
_RETRY_SECONDS = 30
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Lifecycle:
    def __init__(self, service: Service, dependencies: DependenciesOf | None, adopts: bool = True) -> None:
        self._service, self._dependencies, self._adopts = service, dependencies, adopts
        self.is_started = False
        self.can_read = True
        """Whether the databases answered the last time."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._adopting: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._draining: asyncio.Task[None] | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """A team that cannot work fails the start, and so the deploy."""
        for team in self._service.teams.values():
            await at_home(calls.warm_up(team))
        self.start()
        try:
            yield
        finally:
            await at_home(self._stop())
            self._restore_handlers()
            self.is_started = False

    def start(self) -> None:
        """A mounted app has no lifespan, so its first request calls this too."""
        if self.is_started:
            return
        self.is_started, self._draining = True, None
        self._service.open()
        calls.OBSERVERS.append(self._service.observe)
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        home_loop().call_soon_threadsafe(self._begin)

    def _begin(self) -> None:
        self._tasks = {asyncio.create_task(self._keep_adopting())}
        if "ray.serve" in sys.modules:
            from teamtape_actors.on_ray.serve import replica_is_stopping

            if is_stopping := replica_is_stopping():
                self._tasks.add(asyncio.create_task(self._stop_when(is_stopping)))

    # Stopping.

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """The ASGI server gets the signal only after the hand-over, or else it would wait for the streams first."""
        self._restore_handlers()  # So a second signal reaches it at once.

        def pass_on(_: object) -> None:
            signal.raise_signal(number)

        home_loop().call_soon_threadsafe(lambda: self._drain().add_done_callback(pass_on))

    def _restore_handlers(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    async def _stop_when(self, is_stopping: Callable[[], bool]) -> None:
        while not is_stopping():
            await asyncio.sleep(_STOP_SECONDS)
        self._drain()

    def _drain(self) -> "asyncio.Task[None]":
        if self._draining is None:
            for task in (*self._tasks, *self._adopting.values()):
                task.cancel()
            self._draining = asyncio.create_task(self._service.drain())
            self._draining.add_done_callback(lambda _: calls.OBSERVERS.remove(self._service.observe))
        return self._draining

    async def _stop(self) -> None:
        await self._drain()

    # Adopting.

    async def _keep_adopting(self) -> None:
        while True:
            try:
                for team in self._service.teams.values():
                    for session_id, run_id in await find_abandoned(team.db, team.name):
                        # A server that adopts nothing still looks, since that is how it knows its health.
                        if self._adopts and (key := (team.name, run_id)) not in self._adopting:
                            self._adopting[key] = asyncio.create_task(self._adopt(team, session_id, run_id))
                self.can_read = True
            except TeamtapeError as error:
                if self.can_read:
                    logger.error("Cannot look for runs to adopt. %s", safe(str(error)))
                self.can_read = False
            await asyncio.sleep(_ADOPT_SECONDS)

    async def _adopt(self, team: Served, session_id: str, run_id: str) -> None:
        try:
            replay = await calls.read_run(team, run_id, session_id, None)
            dependencies = await self.dependencies_of(output_of(replay))
            if missing := set(replay.top.terms.dependencies).difference(dependencies):
                message = "Run %s is adopted without the dependencies %s. Give them with create_app(dependencies=)."
                logger.warning(message, run_id, sorted(missing))
            events = (event for row in replay.rows[run_id] for event in row.events)
            stream = any(isinstance(event, Granted) and event.streamed for event in events)
            await self._service.start(team, calls.recovering(team, run_id, session_id, dependencies), stream=stream)
        except (HttpError, OverloadedError, RunNotFoundError):
            pass
        except Exception as error:
            # Such as a run of a newer release of the team. Another server may be able to go on with it.
            logger.error(
                "Run %s cannot be adopted, and is tried again in %d s. %s", run_id, _RETRY_SECONDS, safe(str(error))
            )
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._adopting[team.name, run_id]

    async def dependencies_of(self, run: RunOutput) -> Mapping[str, Any]:
        """For a run whose own caller is not there to give them."""
        given = await call_user(self._dependencies, run) if self._dependencies else None
        check_type("What dependencies= returns", given, Mapping, "a dict")
        return given or {}
