"""The driver's side: it places a team on actors, sends commands and waits."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from teamtape.core.replay import ReplayedRuns
from teamtape.engine.dispatch import HERE, CrashLoop, Dispatcher, pick
from teamtape.engine.environments import may_use_environment
from teamtape.engine.platform import Packed, PlacementRequest, Runtime, Settings
from teamtape.engine.spec import Payload, SpecTree
from teamtape.mail.sender import Crashed, Sender
from teamtape.models.base import Model
from teamtape.schema import messages as m
from teamtape.schema.base import Json, digest
from teamtape.schema.codec import Location, Snapshot
from teamtape.schema.errors import (
    ClusterError,
    ConfigurationError,
    EnvironmentLost,
    OverloadedError,
    TeamtapeError,
    logger,
)
from teamtape.schema.events import RunStatus

_STOP_SECONDS = 2
_CLOSE_SECONDS = 12
_OWN_ACTORS = 4
"""How many environments may have an actor to themselves at once."""


@dataclass(repr=False)
class _Placed:
    """A spec tree as it was packed and placed."""

    generation: int
    placement: m.Placement = field(init=False)
    payloads: dict[str, str] = field(default_factory=dict)
    values: list[object] = field(default_factory=list)
    warned: bool = False

    def add(self, runtime: Runtime, value: object) -> str:
        packed = runtime.pack(value)
        self.values.append(value)
        self.payloads.setdefault(key := digest(packed), packed)
        return key

    def is_stale(self) -> bool:
        return any(isinstance(packed, Packed) and packed.is_stale() for packed in self.payloads.values())


@dataclass
class Environment:
    """An item's environment, as its driver knows it."""

    address: str
    key: str
    outcome: Json = None
    """Once it is closed."""


@dataclass(kw_only=True, repr=False)
class Call:
    """A command, and all that travels with it but is never stored."""

    tree: SpecTree
    db: Location
    command: m.Command
    dependencies: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None
    step_model: Payload | None = None
    only: frozenset[str] | None = None
    """The members that may be needed, if not all. No actor is started for the others."""
    environment: Environment | None = None
    stream: bool = False
    cancel_if_left: bool = True
    """Whether a caller who stops waiting cancels the run, or leaves it to be resumed."""
    listener: m.Notify = lambda notification: None


class Client:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime, self.settings = runtime, settings
        self.sender = Sender(runtime, self._is_cancelled)
        self.sender.load = lambda: self.calls
        self._dispatcher = Dispatcher(runtime, self.sender)
        self._places = asyncio.Semaphore(settings.max_in_flight)
        self._own_actors = asyncio.Semaphore(_OWN_ACTORS)
        self._session_addresses: set[str] = set()
        self._closed = self.is_lost = False
        self.calls = 0

    async def carry_out(self, call: Call) -> Snapshot | None:
        """The run's tape once it has ended, or None if it was left to a living owner."""
        async with self._admitted():
            # Held here until the call ends, since a runtime may pack by reference.
            dependencies, model, command = Payload(dict(call.dependencies)), Payload(call.model), call.command
            session_actors = await self._session_actors(call.db)
            placed = await self._placed(call.tree, call.only, together=call.environment is not None)
            placement = placed.placement
            if call.environment:
                placement = placement.model_copy(update={"addresses": (call.environment.address,)})
            packed = self.runtime.pack(dependencies) if call.dependencies else None
            scope = m.Scope(
                session_actor=pick(session_actors, command.run_id),
                limiter=session_actors[0],
                db=call.db,
                session_id=command.session_id,
                dependencies=packed,
                stream=call.stream,
                reuse=command.reuse,
                environment=command.environment,
                read_only=command.read_only,
                step_model=self.runtime.pack(call.step_model) if call.step_model else None,
            )
            packed_model = self.runtime.pack(model) if call.model else None
            task = m.Task(scope=scope, placement=placement, model=packed_model)
            return (await self._send(call, task, placed.payloads)).snapshot

    @asynccontextmanager
    async def environment(self, tree: SpecTree, factory: Callable[[], Any], alone: bool) -> AsyncIterator[Environment]:
        """Make one in the actor that is to drive its runs. Raises `EnvironmentLost` if that actor dies."""
        payload, key = Payload(factory), secrets.token_hex(8)
        async with self._actor_for_environment(tree, key, alone) as address:
            environment = Environment(address, key)
            try:
                await self.sender.request(
                    address, m.OpenEnvironment(key=key, factory=self.runtime.pack(payload)), resend=False
                )
                yield environment
                closing = m.CloseEnvironment(key=key, with_outcome=True)
                environment.outcome = (await self.sender.request(address, closing, resend=False)).outcome
            except Crashed:
                raise EnvironmentLost("Its environment was lost, since the actor that held it has died.") from None
            except BaseException:
                with suppress(TeamtapeError, TimeoutError):
                    await asyncio.wait_for(self.sender.request(address, m.CloseEnvironment(key=key)), _CLOSE_SECONDS)
                raise

    @asynccontextmanager
    async def _actor_for_environment(self, tree: SpecTree, key: str, alone: bool) -> AsyncIterator[str]:
        if not alone or tree.placement_request.options:
            yield pick((await self._placed(tree, None, together=True)).placement.addresses, key)
            return
        async with self._own_actors:
            address = await self.runtime.spawn("agent")
            try:
                yield address
            finally:
                self.sender.forget(address)
                await self.runtime.retire(address)

    async def warm_up(self, tree: SpecTree, db: Location) -> None:
        """Start the actors that a run would, without waiting until they are up."""
        await self._session_actors(db)
        await self._placed(tree, None)

    async def _send(self, call: Call, task: m.Task, payloads: dict[str, str]) -> m.Done:
        command, run_id, session_id = call.command, call.command.run_id, call.command.session_id
        try:
            return await self._dispatcher.send(command, task, payloads, call.listener)
        except CrashLoop as crashes:
            return await self.ask(m.Cancel(db=call.db, session_id=session_id, run_id=run_id, error=str(crashes)))
        except asyncio.CancelledError:
            stop = m.Stop(
                scope=task.scope,
                call_id=command.call_id,
                run_id=run_id,
                user_id=command.user_id,
                cancel=call.cancel_if_left,
            )
            cancel = m.Cancel(db=call.db, session_id=session_id, run_id=run_id, user_id=command.user_id)
            with suppress(TeamtapeError, TimeoutError):
                try:
                    await asyncio.wait_for(
                        self.sender.request(pick(task.placement.addresses, run_id), stop), _STOP_SECONDS
                    )
                except TimeoutError:
                    if call.cancel_if_left:  # Its actor does not answer.
                        await asyncio.wait_for(self.ask(cancel), _STOP_SECONDS)
            raise

    async def _is_cancelled(self, command: m.Command) -> bool:
        assert command.task is not None
        with suppress(TeamtapeError):
            read = await self.ask(
                m.ReadRun(db=command.task.scope.db, session_id=command.session_id, run_id=command.run_id)
            )
            return read.snapshot is not None and ReplayedRuns(read.snapshot).top.status is RunStatus.cancelled
        return False

    async def ask(self, request: m.SessionRequest[m.R]) -> m.R:
        return await self.sender.request(pick(await self._session_actors(request.db), request.session_id), request)

    async def _session_actors(self, db: Location) -> tuple[str, ...]:
        """Every call starts here. One that was queued at disconnect() would wait for actors that are gone."""
        request = PlacementRequest("session", local=db.kind == "sqlite")
        addresses = () if self._closed else await self.runtime.place(request)
        self._session_addresses.update(addresses)
        if self._closed:
            raise ClusterError("teamtape was disconnected before this call could start.")
        return addresses

    @asynccontextmanager
    async def _admitted(self) -> AsyncIterator[None]:
        if self.calls >= self.settings.max_in_flight + self.settings.max_queued:
            raise OverloadedError(
                f"{self.settings.max_in_flight:,} runs are in flight and {self.settings.max_queued:,} are waiting. "
                "Try again later, or raise max_in_flight or max_queued in connect()."
            )
        self.calls += 1
        try:
            async with self._places:
                yield
        finally:
            self.calls -= 1

    async def _placed(self, tree: SpecTree, only: frozenset[str] | None, together: bool = False) -> _Placed:
        """With `together`, the members that may use an environment run in the top run's actor."""
        known: dict[object, _Placed] = tree.placed.setdefault(self, {})
        if (
            (earlier := known.get((only, together)))
            and earlier.generation == self.runtime.generation
            and not earlier.is_stale()
        ):
            return earlier
        placed = _Placed(self.runtime.generation)
        request, spec = tree.placement_request, tree.spec
        if not request.options:
            has_code = request.role != "team" and (spec.tools or spec.pre_hooks or spec.post_hooks)
            request = PlacementRequest("agent" if has_code or together else "team", uses_sdk=request.uses_sdk)
        elif together and request.role == "team":
            request = replace(request, role="agent", name=f"{request.name}-environments")
        try:
            placed.placement = await self._place(tree, await self.runtime.place(request), placed, only, together)
        except ConfigurationError as error:
            if earlier is None:
                raise
            # Such as a toolkit that was called in the driver, and now holds a connection.
            if not earlier.warned:
                logger.warning("%s has changed, but runs as it was before. %s", tree.spec.name, error)
            earlier.warned = True
            return earlier
        known[only, together] = placed
        return placed

    async def _place(
        self, tree: SpecTree, addresses: tuple[str, ...], placed: _Placed, only: frozenset[str] | None, together: bool
    ) -> m.Placement:
        key = placed.add(self.runtime, tree.spec)
        spare = tree.spec.spare_models.items()
        models = {label: placed.add(self.runtime, Payload(model)) for label, model in spare}
        options = placed.add(self.runtime, Payload(tree.placement_request)) if tree.placement_request.options else None
        members = {}
        for name, member in tree.members.items():
            if only is None or name in only:
                request = member.placement_request
                needs_it = together and any(may_use_environment(each.spec) for each in member.walk())
                is_here = (request.role == "team" or needs_it) and not request.options
                where = (HERE,) if is_here else await self.runtime.place(request)
                members[name] = await self._place(member, where, placed, None, together)
        return m.Placement(key=key, addresses=addresses, members=members, models=models, options=options)

    async def lose(self, error: ClusterError) -> None:
        """Its Ray has died. No call that is under way will get a reply."""
        self._closed = self.is_lost = True
        self.sender.close(error)

    async def close(self) -> None:
        """The session actors go last, since the others have last words for the tape."""
        self._closed = True
        addresses = set(self.runtime.addresses())
        for group in (addresses - self._session_addresses, addresses & self._session_addresses):
            closing = [self.sender.request(address, m.Close(), resend=False) for address in group]
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _CLOSE_SECONDS)
        self.sender.close()
        await self.runtime.close()
