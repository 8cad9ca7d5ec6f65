"""Getting work done by a host, whatever happens to it."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from teamtape.engine.platform import Platform
from teamtape.engine.post import Crashed, OnNote, Post
from teamtape.schema.mail import Stalled, Undefined, Work

HERE = ""
"""The address of the host that is asking."""
_SHARED_DEATHS = 2
_DEATHS_ALONE = 2
_ISOLATED_HOSTS = 4


class Lethal(Exception):
    """The work kills every process that it runs in."""

    def __str__(self) -> str:
        return (
            "It killed its process repeatedly, even with a process to itself. "
            "Look for a tool that exits, crashes the interpreter or runs out of memory."
        )


def pick(addresses: Sequence[str], key: str) -> str:
    """The same replica every time, since it may know of a tool that is still running."""
    return addresses[0] if len(addresses) == 1 else addresses[zlib.crc32(key.encode()) % len(addresses)]


class Dispatcher:
    def __init__(self, platform: Platform, post: Post) -> None:
        self._platform, self._post = platform, post
        self.here: Callable[[Any, OnNote], Awaitable[Any]] | None = None
        self._slots = asyncio.Semaphore(_ISOLATED_HOSTS)
        self._spare: dict[str, str | None] = {}
        """Idle isolated hosts, each with the key of its Ray options."""
        self._suspects = 0

    async def send(self, address: str, work: Work, parcels: Mapping[str, str], on_note: OnNote) -> Any:
        """Work that was present at two deaths may be their cause, or a bystander. Only running alone can tell."""
        if address == HERE and self.here:
            return await self.here(_with_parcels(work, parcels), on_note)
        for _ in range(_SHARED_DEATHS):
            try:
                return await self._try(address, work, parcels, on_note)
            except Crashed:
                work = work.model_copy(update={"deaths": work.deaths + 1})
        on_note(Stalled(waiting=True))
        async with self._isolated(address, work.seat.options, parcels) as address:
            on_note(Stalled(waiting=False))
            for _ in range(_DEATHS_ALONE):
                try:
                    return await self._try(address, work, parcels, on_note)
                except Crashed:
                    work = work.model_copy(update={"deaths": work.deaths + 1})
        raise Lethal

    async def _try(self, address: str, work: Work, parcels: Mapping[str, str], on_note: OnNote) -> Any:
        reply = await self._post.request(address, work, on_note, resend=False)
        if isinstance(reply, Undefined):
            reply = await self._post.request(address, _with_parcels(work, parcels), on_note, resend=False)
        return reply

    @asynccontextmanager
    async def _isolated(self, home: str, options: str | None, parcels: Mapping[str, str]) -> AsyncIterator[str]:
        self._suspects += 1
        try:
            async with self._slots:
                if address := next((each for each, its in self._spare.items() if its == options), ""):
                    del self._spare[address]
                elif options:
                    address = await self._platform.spawn_like(home, parcels[options])
                else:
                    address = await self._platform.spawn()
                try:
                    yield address
                finally:
                    self._spare[address] = options
        finally:
            self._suspects -= 1
            while self._spare and not self._suspects:
                self._post.forget(address := self._spare.popitem()[0])
                await self._platform.retire(address)


def _with_parcels(work: Work, parcels: Mapping[str, str]) -> Work:
    return work.model_copy(update={"parcels": {key: parcels[key] for key in work.seat.all_keys()}})
