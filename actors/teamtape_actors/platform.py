"""Reaching Ray actors by name, from the driver or from another actor."""

import secrets
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from teamtape.engine.platform import Unreachable
from teamtape.schema.errors import ClusterError
from teamtape.tools import call_user
from teamtape_actors import packing
from teamtape_actors.actors import MemberActor

T = TypeVar("T")


@cache
def _remote(shell: type) -> Any:
    # Task events cost more than the calls that they describe.
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
    return ray.remote(**options)(shell)


class RayPlatform:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._handles: dict[str, Any] = {}

    def create(self, shell: type, address: str, **options: Any) -> Any:
        handle = _remote(shell).options(name=address, namespace=self.namespace, **options).remote(self.namespace)
        self._handles[address] = handle
        return handle

    async def exchange(self, address: str, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        handle = self._handles.get(address) or await self._find(address)
        try:
            reply: tuple[str, str] = await handle.exchange.remote(sender, token, number, batch)
        except RayError as error:
            raise self._explained(address, handle, error) from None
        return reply

    async def _find(self, address: str) -> Any:
        try:
            handle = await call_user(ray.get_actor, address, self.namespace)
        except ValueError:
            raise Unreachable("it does not exist") from None
        return self._handles.setdefault(address, handle)

    def _explained(self, address: str, handle: Any, error: RayError) -> Exception:
        last_line = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
        if isinstance(error, ActorUnschedulableError) or getattr(error, "actor_init_failed", False):
            return ClusterError(f"The actor {address} cannot start: {last_line}")
        if isinstance(error, ActorDiedError) and self._handles.get(address) is handle:
            self.lost(address)
        return Unreachable(last_line)

    def lost(self, address: str) -> None:
        """Its creator may make another under the same name."""
        del self._handles[address]

    def pack(self, value: object) -> str:
        return packing.pack(value)

    def unpack(self, text: str) -> Any:
        return packing.unpack(text)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = await call_user(function, *arguments)
        return result

    async def spawn(self) -> str:
        self.create(MemberActor, address := f"isolated-{secrets.token_hex(4)}")
        return address

    async def retire(self, address: str) -> None:
        if handle := self._handles.pop(address, None):
            ray.kill(handle)
