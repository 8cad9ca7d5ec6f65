"""The Ray actors. Each is a thin shell around the engine's own."""

import asyncio
import gc
import os
from collections.abc import Callable
from typing import NamedTuple

import ray

from teamtape.engine.mailroom import Mailroom
from teamtape.schema.errors import ClusterError
from teamtape_actors.doorway import open_doorway
from teamtape_actors.nodes import problem_of, version

# Not for ever, or the calls of drivers that have gone would pile up in a detached actor.
_WATCH_SECONDS = 60
_DRIVER_GONE_SECONDS = 3600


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

        self._platform = RayPlatform(setup)
        self._host = Host(self._platform)
        self._detached = setup.detached
        self._forgetting: asyncio.Task[None] | None = None
        super().__init__(self._host.mailroom)

    async def doorway(self) -> tuple[str, str | None]:
        if self._detached:
            self._forgetting = self._forgetting or asyncio.create_task(self._forget_gone_drivers())
        return await super().doorway()

    async def whereabouts(self) -> tuple[str, dict[str, str]]:
        """This actor's node, and the variables by which Ray gave it devices, such as CUDA_VISIBLE_DEVICES."""
        devices = {name: value for name, value in os.environ.items() if "_VISIBLE_" in name and value}
        return ray.get_runtime_context().get_node_id(), devices

    async def retain(self, driver: str, bound: int, living: set[int]) -> None:
        """Of this driver's objects with serial numbers below `bound`, only these are left."""
        await self._release(driver, lambda serial: serial < bound and serial not in living)

    async def _release(self, driver: str, is_gone: Callable[[int], bool]) -> None:
        from teamtape_actors.packing import origin_of

        def is_dead(text: str) -> bool:
            sender, serials = origin_of(text)
            return sender == driver and any(map(is_gone, serials))

        self._host.discard(is_dead)
        await self._platform.offload(self._platform.unpacker.release, driver, is_gone)
        await self._host.close_resources(lambda name: is_dead(f"{name}."))

    async def _forget_gone_drivers(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for driver in await self._platform.offload(self._platform.unpacker.forget_silent, _DRIVER_GONE_SECONDS):
                await self._release(driver, lambda serial: True)


class TeamActor(_HostShell):
    pass


class MemberActor(_HostShell):
    pass
