"""An actor's process on Ray, and what others ask of it besides mail."""

import asyncio
import gc
import os
from typing import NamedTuple

import ray

from teamtape.schema.errors import ClusterError
from teamtape_actors.actor import Actor
from teamtape_actors.on_ray.nodes import problem_of, version
from teamtape_actors.on_ray.unix_socket import listen

# Not for ever, or the calls of drivers that have gone would pile up in a detached actor.
WATCH_SECONDS = 60


class Setup(NamedTuple):
    """What all the actors of one driver are told. Ray stores it, so it holds nothing of the user's."""

    namespace: str
    detached: bool
    version: str | None
    """The driver's, if the actor's could differ."""
    unix_socket: bool

    def check(self) -> None:
        if self.version and (problem := problem_of(ray.util.get_node_ip_address(), self.version, version())):
            raise ClusterError(problem)


class Process:
    def __init__(self, setup: Setup, actor: Actor) -> None:
        setup.check()
        self._setup, self._mailbox = setup, actor.mailbox
        self._listening: asyncio.Future[tuple[str, asyncio.AbstractServer] | None] | None = None
        # Thousands of runs in flight make many objects and few cycles, and the default would walk them all the time.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)

    async def socket(self) -> tuple[str, str | None]:
        """This actor's node, and the name of its Unix socket there."""
        if self._setup.unix_socket:
            self._listening = self._listening or asyncio.ensure_future(listen(self._mailbox))
        opened = await self._listening if self._listening else None
        return ray.get_runtime_context().get_node_id(), opened[0] if opened else None

    async def pid(self) -> int:
        return os.getpid()

    async def outlive(self) -> None:
        """Takes its time, so that its caller hears at once when the actor dies."""
        await asyncio.sleep(WATCH_SECONDS)
