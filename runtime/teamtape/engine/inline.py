"""The same actors and the same mail, all on one event loop in the driver's process."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from teamtape.engine.host import Host
from teamtape.engine.keeper.actor import SessionActor
from teamtape.engine.platform import Unreachable, Wish
from teamtape.tools import call_user

T = TypeVar("T")


class InlineRuntime:
    """Nothing is pickled, so tools share the driver's variables and a debugger can step into them."""

    shares_memory = True

    def __init__(self) -> None:
        self.actors: dict[str, Host | SessionActor] = {}
        self._packed: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def make_actor(self, address: str) -> Host | SessionActor:
        return SessionActor() if address == "session" else Host(self)

    async def exchange(self, address: str, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        if address not in self.actors:
            raise Unreachable("it has ended")
        return await self.actors[address].mailroom.exchange(sender, token, number, batch)

    def pack(self, value: object) -> str:
        self._packed[name := str(next(self._numbers))] = value
        return name

    def unpack(self, text: str) -> Any:
        return self._packed[text]

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = function(*arguments) if function == self.unpack else await call_user(function, *arguments)
        return result

    async def place(self, wish: Wish) -> tuple[str, ...]:
        return (self._start(f"member-{wish.name}" if wish.role == "member" else wish.role),)

    async def spawn(self) -> str:
        return self._start(f"isolated-{next(self._numbers)}")

    async def spawn_like(self, address: str, options: str) -> str:
        return await self.spawn()

    def _start(self, address: str) -> str:
        if address not in self.actors:
            self.actors[address] = self.make_actor(address)
        return address

    async def retire(self, address: str) -> None:
        await self.actors.pop(address).mailroom.close()

    def addresses(self) -> list[str]:
        return list(self.actors)

    async def processes(self) -> dict[str, int]:
        return dict.fromkeys(self.actors, os.getpid())

    def is_alive(self) -> bool:
        return True

    def shut_down(self) -> None:
        pass

    async def close(self) -> None:
        for address in self.addresses():
            await self.retire(address)
