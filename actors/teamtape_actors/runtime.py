"""The driver's actors: which there are, who shares one, and making each again if Ray gives up on it."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from teamtape.engine.platform import Settings, Wish
from teamtape.schema.base import digest
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import SUPERVISOR
from teamtape_actors import startup
from teamtape_actors.actors import MemberActor, SessionActor, TeamActor
from teamtape_actors.platform import RayPlatform

_SHELLS = {"session": SessionActor, "team": TeamActor, "member": MemberActor}


class RayRuntime(RayPlatform):
    def __init__(self, settings: Settings) -> None:
        """Blocks until Ray is up."""
        self._owns_ray = startup.start(settings.address)
        super().__init__(f"teamtape-{secrets.token_hex(4)}")
        self._settings = settings
        self._job = self._current_job()
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._members: dict[str, str] = {}

    @staticmethod
    def _current_job() -> object:
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def is_alive(self) -> bool:
        return ray.is_initialized() and self._current_job() == self._job

    async def place(self, wish: Wish) -> tuple[str, ...]:
        options = dict(wish.options)
        replicas = options.pop("replicas", 1)
        if wish.local:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
        name = self._name(wish)
        addresses = tuple(f"{name}-{number}" for number in range(replicas))
        for address in addresses:
            if address not in self._watchers:
                try:
                    handle = self.create(_SHELLS[wish.role], address, **options)
                except (TypeError, ValueError) as error:
                    raise ConfigurationError(f"The ray_options of {wish.name} are not valid: {error}") from None
                self._watchers[address] = asyncio.create_task(self._watch(handle, wish, address, options))
        return addresses

    def _name(self, wish: Wish) -> str:
        if wish.options:
            return f"{wish.role}-{wish.name}-{digest(repr(sorted(wish.options.items())))[:6]}"
        if wish.role != "member":
            return wish.role
        if wish.name == SUPERVISOR:
            return SUPERVISOR
        if wish.name not in self._members:
            count, cap = len(self._members), self._settings.max_member_actors
            self._members[wish.name] = (
                f"member-{wish.name}" if count < cap else list(self._members.values())[count % cap]
            )
        return self._members[wish.name]

    async def _watch(self, handle: Any, wish: Wish, address: str, options: dict[str, Any]) -> None:
        """Ray restarts an actor whose process died, but not one that was killed through Ray."""
        while True:
            try:
                await handle.outlive.remote()
            except RayError as error:
                if isinstance(error, ActorDiedError) and not error.actor_init_failed and self.is_alive():
                    with suppress(ValueError):  # Its name is not free yet.
                        handle = self.create(_SHELLS[wish.role], address, **options)
            await asyncio.sleep(0.2)

    def addresses(self) -> list[str]:
        return list(self._watchers) if self.is_alive() else []

    async def processes(self) -> dict[str, int]:
        return {address: await (await self._find(address)).pid.remote() for address in self._watchers}

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        if self.is_alive() and not self._owns_ray:
            for address in list(self._handles):
                await self.retire(address)

    def shut_down(self) -> None:
        if self._owns_ray and self.is_alive():
            ray.shutdown()
