"""Reaching Ray actors by name, from the driver or from another actor."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from teamtape.engine.platform import Unreachable
from teamtape.schema.errors import ClusterError
from teamtape.tools import call_user
from teamtape_actors import packing
from teamtape_actors.actors import MemberActor, Setup
from teamtape_actors.importing import MailedModules
from teamtape_actors.sources import Gatherer

T = TypeVar("T")

_OUR_OPTIONS = {"name", "namespace", "lifetime", "get_if_exists"}


@cache
def _remote(shell: type) -> Any:
    # Task events cost more than the calls that they describe.
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
    return ray.remote(**options)(shell)


def check_options(options: Mapping[str, Any]) -> None:
    if ours := sorted(_OUR_OPTIONS & options.keys()):
        raise ValueError(f"teamtape sets {ours[0]} itself.")
    if options:
        _remote(MemberActor).options(**options)


class RayPlatform:
    def __init__(self, setup: Setup, gatherer: Gatherer | None = None) -> None:
        self._setup, self._gatherer = setup, gatherer
        self._mailed = MailedModules(shared=setup.detached)
        self._handles: dict[str, Any] = {}

    def create(self, shell: type, address: str, **options: Any) -> Any:
        """A detached actor may be there already, and is then used as it is."""
        if self._setup.detached:
            options |= {"lifetime": "detached", "get_if_exists": True}
        handle = _remote(shell).options(name=address, namespace=self._setup.namespace, **options).remote(self._setup)
        self._handles[address] = handle
        return handle

    async def exchange(self, address: str, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        handle = self._handles.get(address) or await self._find(address)
        try:
            reply: tuple[str, str] = await handle.exchange.remote(sender, token, number, batch)
        except RayError as error:
            raise self._explained(address, handle, error) from None
        return reply

    async def pid_of(self, address: str) -> int:
        handle = self._handles.get(address) or await self._find(address)
        try:
            return int(await handle.pid.remote())
        except RayError as error:
            raise self._explained(address, handle, error) from None

    async def _find(self, address: str) -> Any:
        try:
            handle = await call_user(ray.get_actor, address, self._setup.namespace)
        except ValueError:
            raise Unreachable("it does not exist") from None
        return self._handles.setdefault(address, handle)

    def _explained(self, address: str, handle: Any, error: RayError) -> Exception:
        last_line = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
        init_failed = isinstance(error, ActorDiedError) and error.actor_init_failed
        if init_failed or isinstance(error, ActorUnschedulableError | RuntimeEnvSetupError):
            return ClusterError(f"The actor {address} cannot start: {last_line.rpartition('ClusterError: ')[2]}")
        if isinstance(error, ActorDiedError) and self._handles.get(address) is handle:
            del self._handles[address]  # Its creator may make another under the same name.
        return Unreachable(last_line)

    def pack(self, value: object) -> str:
        return packing.pack(value, self._gatherer)

    def unpack(self, text: str) -> Any:
        return packing.unpack(text, self._mailed)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = await call_user(function, *arguments)
        return result

    async def spawn(self) -> str:
        # On this node, which is known to have the package.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self.create(MemberActor, address := f"isolated-{secrets.token_hex(4)}", scheduling_strategy=here)
        return address

    async def retire(self, address: str) -> None:
        with suppress(Unreachable):
            handle = self._handles.get(address) or await self._find(address)
            self._handles.pop(address, None)
            ray.kill(handle)
