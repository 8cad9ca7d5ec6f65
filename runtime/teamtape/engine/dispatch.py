"""Getting a task done by an actor, whatever happens to that actor."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from teamtape.engine.platform import Platform
from teamtape.mail.sender import Crashed, Sender
from teamtape.schema.errors import PayloadMissing
from teamtape.schema.messages import Notify, R, Role, RunRequest, Stalled, Task

HERE = ""
"""The address of the actor that is asking."""
_SHARED_DEATHS = 2
_DEATHS_ALONE = 2
_ISOLATED_ACTORS = 4


class CrashLoop(Exception):
    """The task kills every process that it runs in."""

    def __str__(self) -> str:
        return (
            "It killed its process repeatedly, even with a process to itself. "
            "Look for a tool that exits, crashes the interpreter or runs out of memory."
        )


def pick(addresses: Sequence[str], key: str) -> str:
    """The same replica every time, since it may know of a tool that is still running."""
    return addresses[0] if len(addresses) == 1 else addresses[zlib.crc32(key.encode()) % len(addresses)]


class Dispatcher:
    def __init__(self, platform: Platform, sender: Sender) -> None:
        self._platform, self._sender = platform, sender
        self.here: Callable[[Any, Notify], Awaitable[Any]] | None = None
        self._slots = asyncio.Semaphore(_ISOLATED_ACTORS)
        self._spare: dict[str, tuple[Role, str | None]] = {}
        """Idle isolated actors, each with its role and the key of its Ray options."""
        self._suspects = 0

    async def send(self, message: RunRequest[R], task: Task, payloads: Mapping[str, str], listener: Notify) -> R:
        """A task that was present at two deaths may be their cause, or a bystander. Only running alone can tell."""

        async def tries(address: str, count: int) -> R | None:
            nonlocal task
            for _ in range(count):
                try:
                    with suppress(PayloadMissing):
                        return await self._sender.request(address, _with(message, task), listener, resend=False)
                    return await self._sender.request(address, _with(message, task, payloads), listener, resend=False)
                except Crashed:
                    task = task.model_copy(update={"deaths": task.deaths + 1})
            return None

        home = pick(task.placement.addresses, message.run_id)
        if home == HERE and self.here:
            reply: R | None = await self.here(_with(message, task, payloads), listener)
        elif (reply := await tries(home, _SHARED_DEATHS)) is None:
            listener(Stalled(waiting=True))
            async with self._isolated(message.role, home, task.placement.options, payloads) as address:
                listener(Stalled(waiting=False))
                reply = await tries(address, _DEATHS_ALONE)
        if reply is None:
            raise CrashLoop
        return reply

    @asynccontextmanager
    async def _isolated(
        self, role: Role, home: str, options: str | None, payloads: Mapping[str, str]
    ) -> AsyncIterator[str]:
        self._suspects += 1
        try:
            async with self._slots:
                if address := next((each for each, kind in self._spare.items() if kind == (role, options)), ""):
                    del self._spare[address]
                else:
                    address = await self._platform.spawn(role, (home, payloads[options]) if options else None)
                try:
                    yield address
                finally:
                    self._spare[address] = role, options
        finally:
            self._suspects -= 1
            while self._spare and not self._suspects:
                self._sender.forget(address := self._spare.popitem()[0])
                await self._platform.retire(address)


def _with(message: RunRequest[R], task: Task, payloads: Mapping[str, str] | None = None) -> RunRequest[R]:
    if payloads is not None:
        task = task.model_copy(update={"payloads": {key: payloads[key] for key in task.placement.all_keys()}})
    return message.model_copy(update={"task": task})
