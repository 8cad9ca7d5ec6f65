"""The Ray actors. Each is a thin shell around the engine's own."""

import asyncio
import os

from teamtape.engine.mailroom import Mailroom


class _Shell:
    mailroom: Mailroom

    async def exchange(self, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        return await self.mailroom.exchange(sender, token, number, batch)

    async def pid(self) -> int:
        return os.getpid()

    async def outlive(self) -> None:
        """Never returns, so its caller hears at once when the actor dies."""
        await asyncio.Future()


class SessionActor(_Shell):
    def __init__(self, namespace: str) -> None:
        from teamtape.engine.keeper import actor

        self.mailroom = actor.SessionActor().mailroom


class _HostShell(_Shell):
    def __init__(self, namespace: str) -> None:
        from teamtape.engine.host import Host
        from teamtape_actors.platform import RayPlatform

        self.mailroom = Host(RayPlatform(namespace)).mailroom


class TeamActor(_HostShell):
    pass


class MemberActor(_HostShell):
    pass
