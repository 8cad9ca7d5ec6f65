"""The driver's actors: which there are, who shares one, and making each again if Ray gives up on it."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from teamtape.engine.platform import PlacementRequest, Settings
from teamtape.mail.sender import Unreachable
from teamtape.schema.base import digest
from teamtape.schema.errors import ClusterError, ConfigurationError, logger
from teamtape.tools.identity import living, process_name
from teamtape.tools.resources import living_resources
from teamtape_actors.on_ray import startup
from teamtape_actors.on_ray.large import Store
from teamtape_actors.on_ray.nodes import OWN_PLACEMENT, Nodes, demand_of, preferably_on, version
from teamtape_actors.on_ray.platform import RayPlatform, check_options
from teamtape_actors.on_ray.process import Setup
from teamtape_actors.on_ray.sources import Gatherer

_MOST_SHARDS = 8
_FAILED_STARTS = 3
# Ray puts an actor that asks for nothing on a random node, whichever it prefers.
_TOKEN_MEMORY = 1_000_000
_SWEEP_SECONDS = 1
_REMIND_SECONDS = 30
_SURVEY_SECONDS = 3


@dataclass(frozen=True)
class _Group:
    """The replicas that serve one request."""

    name: str
    request: PlacementRequest
    options: dict[str, Any]


class RayRuntime(RayPlatform):
    def __init__(self, settings: Settings, on_lost: Callable[[ClusterError], None]) -> None:
        """Blocks until Ray is up. `on_lost` is called, on another thread, if a Ray of our own dies."""
        self._session = startup.start(settings.address, on_lost)
        self._owns_ray = self._session is not None
        self._embedded = self._owns_ray and (settings.address or os.environ.get("RAY_ADDRESS") or "local") == "local"
        if settings.detached and self._embedded:
            logger.warning("There is no cluster to detach to, so runs end with this process. Set RAY_ADDRESS.")
        detached = settings.detached and not self._embedded
        namespace = (settings.namespace or "teamtape") if detached else f"teamtape-{secrets.token_hex(4)}"
        # Embedded Ray shares the driver's disk and packages, so there is nothing to send or to check.
        setup = Setup(
            namespace, detached, None if self._embedded else version(), settings.unix_socket, settings.max_stall_seconds
        )
        super().__init__(setup, gatherer=None if self._embedded else Gatherer())
        self._settings, self._nodes = settings, Nodes(probe=not self._embedded)
        self._job = self._node_id, _ = self._current_job()
        self._placed: dict[str, tuple[str, ...]] = {}
        self._placing = asyncio.Lock()
        self._growing: list[_Group] = []
        self._following: asyncio.Task[None] | None = None
        self.generation = 0
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._workers: set[str] = set()
        self._releasing: asyncio.Task[None] | None = None
        self._members: dict[str, str] = {}
        self._ending: list[str] | None = None

    @staticmethod
    def _current_job() -> tuple[str, str]:
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def is_alive(self) -> bool:
        if self._session and self._session.has_ended:
            return False
        return ray.is_initialized() and self._current_job() == self._job

    async def place(self, request: PlacementRequest) -> tuple[str, ...]:
        name = self._name(request) + self._suffix(request)
        if name not in self._placed:
            async with self._placing:
                if name not in self._placed:
                    options = {option: value for option, value in request.options.items() if option != "replicas"}
                    self._placed[name] = await self._start(_Group(name, request, options))
        return self._placed[name]

    def _name(self, request: PlacementRequest) -> str:
        if request.options:
            kind = "team" if request.role == "team" else "member"
            return f"{kind}-{request.name}-{digest(repr(sorted(request.options.items())))[:6]}"
        if request.role == "session":
            return "session" if request.local or self._embedded else "shard"
        if request.role != "member":
            return request.role
        if request.name not in self._members:
            names, cap = list(self._members.values()), self._settings.max_member_actors
            self._members[request.name] = f"member-{request.name}" if len(names) < cap else names[len(names) % cap]
        return self._members[request.name]

    def _suffix(self, request: PlacementRequest) -> str:
        """A process holds one module of each name, so drivers share detached actors only if their code is the same."""
        if not (self._setup.detached and self._gatherer):
            return ""
        if request.role == "session":
            return f"-{digest(version(), request.local and self._node_id)[:8]}"
        installed = {key: value for key, value in ray.get_runtime_context().runtime_env.items() if key != "env_vars"}
        return f"-{digest(version(), self._gatherer.whole().digest, installed)[:8]}"

    async def _start(self, group: _Group) -> tuple[str, ...]:
        request = group.request
        try:
            check_options(group.options)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"The ray_options of {request.name} are not valid: {error}") from None
        demand = demand_of(group.options)
        if demand or not self._embedded:
            await self._nodes.survey()
        if request.local:
            self._nodes.check(self._node_id)
        addresses = tuple(f"{group.name}-{number}" for number in range(self._replicas(request, bool(demand))))
        if demand and not self._settings.wait_for_nodes and "scheduling_strategy" not in group.options:
            self._nodes.check_room(request.name, demand, len(set(addresses) - set(self._detached_actors())))
        handles = {address: self._create(group, address) for address in addresses}
        if "runtime_env" in group.options:
            await self._see_started(handles)
        self._adopt(group, handles)
        if not (
            self._embedded or request.local or demand or self._settings.replicas or request.options.get("replicas")
        ):
            self._growing.append(group)
            self._following = self._following or asyncio.create_task(self._follow_nodes())
        if request.role != "session":
            self._releasing = self._releasing or asyncio.create_task(self._release_copies())
        elif self._store is None and not self._setup.detached:  # What a driver stores ends with it.
            self._store = Store(addresses[0], partial(self._tell_holder, addresses[0]))
        return addresses

    def _adopt(self, group: _Group, handles: dict[str, Any]) -> None:
        for address, handle in handles.items():
            self._watchers[address] = asyncio.create_task(self._watch(handle, group, address))
        if group.request.role != "session":
            self._workers.update(handles)

    def _tell_holder(self, address: str, version: int, references: dict[str, Any]) -> None:
        if handle := self._handles.get(address):
            handle.control.remote("hold_objects", version, references)

    async def _follow_nodes(self) -> None:
        """Add replicas as nodes join. Runs that are under way keep the actors that they have."""
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            if not self.is_alive():
                return
            with suppress(ClusterError, RayError):
                await self._nodes.survey()
                for group in self._growing:
                    numbers = range(len(self._placed.get(group.name, ())), self._replicas(group.request, False))
                    if numbers and group.name in self._placed:
                        added = [f"{group.name}-{number}" for number in numbers]
                        self._adopt(group, {address: self._create(group, address) for address in added})
                        self._placed[group.name] += tuple(added)
                        self.generation += 1

    async def _release_copies(self) -> None:
        """Tell the actors which objects are left. It is the whole list, so a lost or late call does no harm."""
        told, last_bound, reminder, pause = set[int](), 0, 0.0, float(_SWEEP_SECONDS)
        calls: dict[str, asyncio.Task[None]] = {}
        held: object = None
        while True:
            await asyncio.sleep(pause)
            if not self.is_alive():
                return
            began, worked = time.monotonic(), time.thread_time()
            bound, alive = living()
            pause = max(_SWEEP_SECONDS, 100 * (time.thread_time() - worked))  # At most 1% of the driver's time.
            born = bound - last_bound - 1
            if self._store:
                self._store.publish(again=began >= reminder)
            made, resources = living_resources()
            stored = self._store.names() if self._store else set()
            if len(alive) < len(told) + born or held != (made, resources, stored) or began >= reminder:
                reminder, held = began + _REMIND_SECONDS, (made, resources, stored)
                for address in self._workers:
                    if address not in calls or calls[address].done():
                        calls[address] = asyncio.create_task(
                            self._tell_living(address, bound, alive, resources, stored)
                        )
            told, last_bound = alive, bound

    async def _tell_living(self, address: str, *living: object) -> None:
        with suppress(Unreachable, ClusterError):
            await self._call(address, "retain", process_name(), *living)

    async def _see_started(self, handles: dict[str, Any]) -> None:
        """Only its creator hears why an actor could not start. To the team actor it would just not exist."""
        try:
            for address in handles:
                with suppress(Unreachable):
                    await self.pid_of(address)
        except BaseException:
            for address in handles:
                await self.retire(address)
            raise

    def _replicas(self, request: PlacementRequest, has_demand: bool) -> int:
        if request.local or (request.role == "session" and self._embedded):
            return 1
        # Replicas that hold resources are made only when they are asked for.
        if wanted := request.options.get("replicas") or has_demand:
            return int(wanted)
        default = self._settings.replicas or (1 if self._embedded else self._nodes.replicas())
        return min(default, _MOST_SHARDS) if request.role == "session" else default

    def _create(self, group: _Group, address: str) -> Any:
        options, demand = dict(group.options), demand_of(group.options)
        ours_to_choose = (demand or not self._embedded) and not OWN_PLACEMENT & options.keys()
        if group.request.local:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        elif ours_to_choose and (node := self._nodes.choose(group.name, demand)):
            options["scheduling_strategy"] = preferably_on(node.id, unless_full=True)
            if not demand:
                options["memory"] = _TOKEN_MEMORY
        return self.create(group.request.role, address, **options)

    async def _watch(self, handle: Any, group: _Group, address: str) -> None:
        """Ray restarts an actor whose process died, but not one that was killed through Ray, or could not start."""
        failed_starts = 0
        while failed_starts < _FAILED_STARTS:
            try:
                if self._store and address == self._store.holder:
                    self._store.publish(again=True)
                if group.request.uses_sdk:
                    await handle.control.remote("warm_up")
                await handle.control.remote("outlive")
                failed_starts = 0
            except RayError as error:
                if isinstance(error, ActorDiedError) and self.is_alive():
                    failed_starts += error.actor_init_failed
                    with suppress(ValueError, ClusterError):  # Its name is not free yet, or no node will do.
                        handle = await self._replace(group, address)
                await asyncio.sleep(0.2)

    async def _replace(self, group: _Group, address: str) -> Any:
        if not self._embedded:
            await self._nodes.survey()  # Ray may have moved it to a new node that lacks the package.
        return self._create(group, address)

    def _detached_actors(self) -> list[str]:
        named: list[Any] = ray.util.list_named_actors(all_namespaces=True) if self._setup.detached else []
        return [actor["name"] for actor in named if actor["namespace"] == self._setup.namespace]

    def end_detached(self) -> None:
        """Have every actor of the namespace end with this runtime, whoever started it."""
        if self._setup.detached:
            self._ending = self._detached_actors()

    def addresses(self) -> list[str]:
        if not self.is_alive():
            return []
        return (self._ending or []) if self._setup.detached else list(self._watchers)

    async def processes(self) -> dict[str, int]:
        addresses = self._detached_actors() if self._setup.detached else list(self._watchers)
        found = {}
        for address in addresses:
            with suppress(Unreachable):  # It is restarting, and has no process just now.
                found[address] = await self.pid_of(address)
        return found

    async def close(self) -> None:
        for task in filter(None, [*self._watchers.values(), self._releasing, self._following]):
            task.cancel()
        for address in list(self._sockets):
            self.leave(address)
        if self.is_alive() and not self._embedded:
            for address in self.addresses() if self._setup.detached else list(self._handles):
                await self.retire(address)

    def shut_down(self) -> None:
        if self._session and (self._session.has_ended or self.is_alive()):
            self._session.end()
