"""The Ray actors. Each is a thin shell around the engine's own."""

import asyncio
import os
from typing import NamedTuple

import ray

from teamtape.engine.mailroom import Mailroom
from teamtape.schema.errors import ClusterError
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
    mailroom: Mailroom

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

        self.mailroom = actor.SessionActor().mailroom


class _HostShell(_Shell):
    def __init__(self, setup: Setup) -> None:
        setup.check()
        from teamtape.engine.host import Host
        from teamtape_actors.platform import RayPlatform

        self.mailroom = Host(RayPlatform(setup)).mailroom


class TeamActor(_HostShell):
    pass


class MemberActor(_HostShell):
    pass
