"""Working through an evaluation's items, a bounded number at a time, and storing what comes of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from teamtape.schema.outputs import RunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Item

T = TypeVar("T")

PAGE = 500
# An outcome that is lost in a crash is read from the tape again, so saving can wait, and leave the database to runs.
_SAVE_SECONDS = 1.0
_MAX_UNSAVED = 2000


async def pages_of(db: Db, key: str, which: evaluations.Which) -> AsyncIterator[list[Item]]:
    last = None
    while page := await evaluations.read_items(db, key, which=which, limit=PAGE, after=last):
        last = page[-1]
        yield page


async def runs_of(db: Db, items: list[Item]) -> list[RunOutput | None]:
    """None for an item that has not run, or whose run has been erased."""
    return await evaluations.read_outputs(db, [item.run_id for item in items])


async def work_through(
    db: Db, key: str, jobs: AsyncIterator[T], work: Callable[[T], Awaitable[Item]], concurrency: int
) -> None:
    """The first exception ends it all, and is raised as it is. What was finished by then is saved."""
    places, saver = asyncio.Semaphore(concurrency), _Saver(db, key)

    async def one(job: T) -> None:
        try:
            await saver.add(await work(job))
        finally:
            places.release()

    try:
        async with asyncio.TaskGroup() as outer:
            saving = outer.create_task(saver.keep_saving())
            async with asyncio.TaskGroup() as running:
                while await places.acquire() and (job := await anext(jobs, None)) is not None:
                    running.create_task(one(job))
            saver.stop()
            await saving
    except BaseException as error:
        with suppress(Exception):  # It would only hide the cause.
            await saver.save()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


class _Saver:
    def __init__(self, db: Db, key: str) -> None:
        self._db, self._key = db, key
        self._unsaved: list[Item] = []
        self._stopped = asyncio.Event()
        self._saving = asyncio.Lock()

    async def add(self, item: Item) -> None:
        self._unsaved.append(item)
        if len(self._unsaved) >= _MAX_UNSAVED:
            await self.save()

    async def save(self) -> None:
        async with self._saving:
            if items := self._unsaved[:]:
                await evaluations.save_items(self._db, self._key, items)
                del self._unsaved[: len(items)]

    async def keep_saving(self) -> None:
        while not self._stopped.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), _SAVE_SECONDS)
            await self.save()
        await self.save()

    def stop(self) -> None:
        self._stopped.set()
