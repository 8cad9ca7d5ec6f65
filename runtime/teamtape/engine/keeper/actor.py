"""The session actor. It never calls a model or the user's code."""

import asyncio
from collections.abc import Callable

from teamtape.engine.keeper.endpoints import Endpoints
from teamtape.engine.keeper.keeper import Keeper
from teamtape.engine.mailroom import Mailroom
from teamtape.engine.post import OnNote
from teamtape.schema.base import Record
from teamtape.schema.location import Location
from teamtape.schema.mail import Acquire, Close, Done, KeeperRequest, Report


class SessionActor:
    def __init__(self, make_keeper: Callable[[Location], Keeper] = Keeper) -> None:
        self.mailroom = Mailroom(self._handle, outlive_senders=False)
        self._make_keeper = make_keeper
        self._keepers: dict[Location, Keeper] = {}
        self._endpoints = Endpoints()

    async def _handle(self, message: Record, note: OnNote) -> Record:
        if isinstance(message, KeeperRequest):
            if (keeper := self._keepers.get(message.db)) is None:
                self._keepers = {location: busy for location, busy in self._keepers.items() if not busy.idle}
                keeper = self._keepers[message.db] = self._make_keeper(message.db)
            return await keeper.handle(message)
        if isinstance(message, Acquire):
            await self._endpoints.hold(message, note)
        elif isinstance(message, Report):
            self._endpoints.report(message)
        elif isinstance(message, Close):
            await asyncio.gather(*(keeper.close() for keeper in self._keepers.values()))
        return Done()
