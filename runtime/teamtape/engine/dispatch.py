"""Getting a task done by an actor, whatever happens to that actor.

After a death, a task goes back to its actor. If it was in the user's code at the time, the actor refuses it, and all
such suspects of that death move to one new actor. If that dies too they are split, and so on, until the cause is alone.
So the others never stop running side by side.
"""

import asyncio
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from teamtape.core.ids import split_id
from teamtape.engine.platform import Platform
from teamtape.mail.sender import Crashed, Sender
from teamtape.schema.errors import PayloadMissing, Suspect
from teamtape.schema.messages import Notify, R, Role, RunRequest, Stalled, Task

HERE = ""
"""The address of the actor that is asking."""
_SHARED_DEATHS = 3
"""After so many, any task is moved, since the tape does not show a model's or a protocol's code."""
_DEATHS_ALONE = 2
_SPLIT_INTO = 4
_ISOLATED_ACTORS = 8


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


@dataclass
class _Isolated:
    address: "asyncio.Task[str]"
    tasks: int = 0


class Dispatcher:
    def __init__(self, platform: Platform, sender: Sender) -> None:
        self._platform, self._sender = platform, sender
        self.here: Callable[[Any, Notify], Awaitable[Any]] | None = None
        self._slots = asyncio.Semaphore(_ISOLATED_ACTORS)
        self._isolated: dict[tuple[str, int], _Isolated] = {}
        """By the incarnation that their tasks died with, and which part of those they have."""
        self._moved: Counter[str] = Counter()
        self._retiring: set[asyncio.Task[None]] = set()

    async def send(self, message: RunRequest[R], task: Task, payloads: Mapping[str, str], listener: Notify) -> R:
        # Replicas of one number share a node, so a run's mail stays there. Those with resources share out its steps.
        home = pick(task.placement.addresses, message.run_id if task.placement.options else split_id(message.run_id)[0])
        if home == HERE and self.here:
            reply: R = await self.here(_with(message, task, payloads), listener)
            return reply
        death = ""
        for deaths in range(_SHARED_DEATHS):
            # A second actor of a member with Ray options would share its devices, so one death is not enough for that.
            task = task.model_copy(update={"suspected": deaths > bool(task.placement.options)})
            try:
                return await self._request(home, message, task, payloads, listener)
            except Crashed as crash:
                task, death = _after(task, crash), crash.incarnation
            except Suspect:
                task = task.model_copy(update={"deaths": task.deaths + 1})  # So that the next actor may take over.
                break
        task, parts, deaths_alone = task.model_copy(update={"suspected": False}), 1, 0
        like = (home, payloads[task.placement.options]) if task.placement.options else None
        while True:
            async with self._isolation(death, parts, message.role, like, listener) as address:
                while True:
                    try:
                        return await self._request(address, message, task, payloads, listener)
                    except Crashed as crash:
                        task, death, parts = _after(task, crash), crash.incarnation, _SPLIT_INTO
                        if not crash.alone:
                            break
                        # A restart for a timeout ends the wait for that one call, and is no failure.
                        if not crash.stalled and (deaths_alone := deaths_alone + 1) >= _DEATHS_ALONE:
                            raise CrashLoop from None

    async def _request(
        self, address: str, message: RunRequest[R], task: Task, payloads: Mapping[str, str], listener: Notify
    ) -> R:
        with suppress(PayloadMissing):
            return await self._sender.request(address, _with(message, task), listener, resend=False)
        return await self._sender.request(address, _with(message, task, payloads), listener, resend=False)

    @asynccontextmanager
    async def _isolation(
        self, death: str, parts: int, role: Role, like: tuple[str, str] | None, listener: Notify
    ) -> AsyncIterator[str]:
        self._moved[death] += 1
        if (key := (death, self._moved[death] % parts)) not in self._isolated:
            self._isolated[key] = _Isolated(asyncio.create_task(self._spawn(role, like)))
        (actor := self._isolated[key]).tasks += 1
        try:
            listener(Stalled(waiting=True))
            address = await asyncio.shield(actor.address)
            listener(Stalled(waiting=False))
            yield address
        finally:
            actor.tasks -= 1
            if not actor.tasks:
                del self._isolated[key]
                if not any(other == death for other, _ in self._isolated):
                    del self._moved[death]
                self._retiring.add(retiring := asyncio.create_task(self._retire(actor.address)))
                retiring.add_done_callback(self._retiring.discard)

    async def _spawn(self, role: Role, like: tuple[str, str] | None) -> str:
        await self._slots.acquire()
        try:
            return await self._platform.spawn(role, like)
        except BaseException:
            self._slots.release()
            raise

    async def _retire(self, spawning: "asyncio.Task[str]") -> None:
        spawning.cancel()
        await asyncio.wait([spawning])
        if not spawning.cancelled() and not spawning.exception():
            self._slots.release()
            self._sender.forget(spawning.result())
            await self._platform.retire(spawning.result())


def _after(task: Task, crash: Crashed) -> Task:
    stalled, hung = task.stalled + crash.stalled, bool(crash.stalled) and crash.alone
    return task.model_copy(update={"deaths": task.deaths + 1, "stalled": stalled, "hung": hung})


def _with(message: RunRequest[R], task: Task, payloads: Mapping[str, str] | None = None) -> RunRequest[R]:
    if payloads is not None:
        task = task.model_copy(update={"payloads": {key: payloads[key] for key in task.placement.all_keys()}})
    return message.model_copy(update={"task": task})
