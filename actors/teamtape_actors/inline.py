"""The same actors and the same mail, all on one event loop in the driver's process."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from teamtape.engine.platform import PlacementRequest
from teamtape.mail.sender import Unreachable
from teamtape.schema.messages import Role
from teamtape.tools import call_user
from teamtape_actors import actor_class
from teamtape_actors.actor import Actor


class InlineRuntime:
    """Nothing is pickled, so tools share the driver's variables and a debugger can step into them."""

    shares_memory = True
    generation = 0

    def __init__(self) -> None:
        self.actors: dict[str, Actor] = {}
        self._packed: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    async def exchange(self, address: str, sender: str, token: str, number: int, mail: str) -> tuple[str, str]:
        if address not in self.actors:
            raise Unreachable("it has ended")
        return await self.actors[address].mailbox.exchange(sender, token, number, mail)

    def pack(self, value: object) -> str:
        self._packed[name := str(next(self._numbers))] = value
        return name

    def unpack(self, text: str) -> Any:
        return self._packed[text]

    async def offload(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if function == self.unpack else await call_user(function, *arguments)

    async def place(self, request: PlacementRequest) -> tuple[str, ...]:
        role = request.role
        return (self._start(f"{role}-{request.name}" if request.name and role in ("member", "agent") else role, role),)

    async def spawn(self, role: Role, like: tuple[str, str] | None = None) -> str:
        return self._start(f"isolated-{next(self._numbers)}", role)

    def _start(self, address: str, role: Role) -> str:
        if address not in self.actors:
            self.actors[address] = actor_class(role)(lambda actor: self)
        return address

    async def retire(self, address: str) -> None:
        await self.actors.pop(address).mailbox.close()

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
