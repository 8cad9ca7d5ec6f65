"""The Ray actors. Each is a thin shell around the engine's own."""

import asyncio
import gc
import os
from typing import NamedTuple

import ray

from teamtape.engine.mailroom import Mailroom
from teamtape.schema.errors import ClusterError
from teamtape_actors.doorway import open_doorway
from teamtape_actors.nodes import problem_of, version

# Not for ever, or the calls of drivers that have gone would pile up in a detached actor.
_WATCH_SECONDS = 60


class Setup(NamedTuple):
    """What all the actors of one driver are told. Ray stores it, so it holds nothing of the user's."""

    namespace: str
    detached: bool
    version: str | None
    """The driver's, if the actor's could differ."""

    def check(self) -> None:
        if self.version and (problem := problem_of(ray.util.get_node_ip_address(), self.version, version())):
            raise ClusterError(problem)


class _Shell:
    def __init__(self, mailroom: Mailroom) -> None:
        self.mailroom = mailroom
        self._doorway: asyncio.Future[tuple[str, asyncio.AbstractServer] | None] | None = None
        # Thousands of runs in flight make many objects and few cycles, and the default would walk them all the time.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)

    async def doorway(self) -> tuple[str, str | None]:
        """This actor's node, and the name of its socket there."""
        self._doorway = self._doorway or asyncio.ensure_future(open_doorway(self.mailroom))
        opened = await self._doorway
        return ray.get_runtime_context().get_node_id(), opened[0] if opened else None

    async def exchange(self, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        return await self.mailroom.exchange(sender, token, number, batch)

    async def pid(self) -> int:
        return os.getpid()

    async def outlive(self) -> None:
        """Takes its time, so that its caller hears at once when the actor dies."""
        await asyncio.sleep(_WATCH_SECONDS)


class SessionActor(_Shell):
    def __init__(self, setup: Setup) -> None:
        setup.check()
        from teamtape.engine.keeper import actor

        super().__init__(actor.SessionActor().mailroom)


class _HostShell(_Shell):
    def __init__(self, setup: Setup) -> None:
        setup.check()
        from teamtape.engine.host import Host
        from teamtape_actors.platform import RayPlatform

        super().__init__(Host(RayPlatform(setup)).mailroom)


class TeamActor(_HostShell):
    pass


class MemberActor(_HostShell):
    pass
