"""An actor's process on Ray, and what others ask of it besides mail."""

import asyncio
import gc
import os
import time
from typing import Any, NamedTuple

import ray

from teamtape.mail.watchdog import Pulse
from teamtape.schema.errors import ClusterError
from teamtape_actors.actor import Actor
from teamtape_actors.on_ray.children import keep_sockets_from_children
from teamtape_actors.on_ray.nodes import problem_of, version
from teamtape_actors.on_ray.unix_socket import listen

# Not for ever, or the calls of drivers that have gone would pile up in a detached actor.
WATCH_SECONDS = 60
_TICK_SECONDS = 0.5


class Setup(NamedTuple):
    """What all the actors of one driver are told. Ray stores it, so it holds nothing of the user's."""

    namespace: str
    detached: bool
    version: str | None
    """The driver's, if the actor's could differ."""
    unix_socket: bool
    max_stall_seconds: float | None

    def check(self) -> None:
        if self.version and (problem := problem_of(ray.util.get_node_ip_address(), self.version, version())):
            raise ClusterError(problem)


class Process:
    def __init__(self, setup: Setup, actor: Actor) -> None:
        setup.check()
        self._setup, self._mailbox = setup, actor.mailbox
        self._listening: asyncio.Future[tuple[str, asyncio.AbstractServer] | None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._moved = time.monotonic()
        self._objects: tuple[int, dict[str, Any]] = 0, {}
        keep_sockets_from_children()
        # Thousands of runs in flight make many objects and few cycles, and the default would walk them all the time.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)

    async def socket(self) -> tuple[str, str | None]:
        """This actor's node, and the name of its Unix socket there."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self.tick()
        if self._setup.unix_socket:
            self._listening = self._listening or asyncio.ensure_future(listen(self._mailbox))
        opened = await self._listening if self._listening else None
        return ray.get_runtime_context().get_node_id(), opened[0] if opened else None

    def tick(self) -> None:
        self._moved = time.monotonic()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self.tick)

    def pulse(self) -> Pulse:
        task = asyncio.current_task(self._loop) if self._loop else None
        if task is not self._task or self._loop is None:
            self._task, self._moved = task, time.monotonic()
        blocked = time.monotonic() - self._moved
        return Pulse(blocked if blocked > 2 * _TICK_SECONDS else 0, self._mailbox.count_senders())

    async def hold_objects(self, version: int, references: dict[str, Any]) -> None:
        """A reference can reach an actor only in a Ray call, and not by mail. So one actor hands out the driver's."""
        if version > self._objects[0]:
            self._objects = version, references

    async def find_object(self, name: str) -> list[Any]:
        """In a list, so that Ray does not fetch it here."""
        return [reference] if (reference := self._objects[1].get(name)) else []

    async def pid(self) -> int:
        return os.getpid()

    async def outlive(self) -> None:
        """Takes its time, so that its caller hears at once when the actor dies."""
        await asyncio.sleep(WATCH_SECONDS)
