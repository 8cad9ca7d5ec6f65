"""Working through an evaluation's items, a bounded number at a time: scoring them, and storing what comes of them."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.scoring import Scorer, score
from teamtape.schema.base import valid_text
from teamtape.schema.outputs import RunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Item

T = TypeVar("T")

# An outcome that is lost in a crash is read from the tape again, so saving can wait, and leave the database to runs.
_SAVE_SECONDS = 1.0
_MAX_UNSAVED = 2000
_RUNS_AT_ONCE = 100
_MAX_ERROR_CHARS = 500


async def work_through(
    db: Db, key: str, jobs: AsyncIterator[tuple[Item, T]], work: Callable[[Item, T], Awaitable[Item]], concurrency: int
) -> None:
    """The first exception ends it all, and is raised as it is. What was finished by then is saved."""
    places, saving, finished = asyncio.Semaphore(concurrency), asyncio.Lock(), asyncio.Event()
    unsaved: list[Item] = []

    async def save() -> None:
        async with saving:
            if items := unsaved[:]:
                await evaluations.save_items(db, key, items)
                del unsaved[: len(items)]

    async def keep_saving() -> None:
        while not finished.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), _SAVE_SECONDS)
            await save()

    async def one(job: tuple[Item, T]) -> None:
        try:
            unsaved.append(await work(*job))
            if len(unsaved) >= _MAX_UNSAVED:
                await save()
        finally:
            places.release()

    try:
        async with asyncio.TaskGroup() as outer:
            outer.create_task(keep_saving())
            async with asyncio.TaskGroup() as running:
                while await places.acquire() and (job := await anext(jobs, None)) is not None:
                    running.create_task(one(job))
            finished.set()
        await save()
    except BaseException as error:
        with suppress(Exception):  # It would only hide the cause.
            await save()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def score_item(item: Item, run: RunOutput, scorers: Mapping[str, Scorer]) -> Item:
    """Fill in the scores that the item lacks."""
    for name, scorer in scorers.items():
        if name not in item.scores:
            try:
                value = await score(scorer, run, copy.deepcopy(item.target), Row(item.row, item.position))
            except Exception as error:
                item.scorer_errors[name] = valid_text(f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS])
            else:
                item.scores[name] = float(value)
                item.scorer_errors.pop(name, None)
    return item


async def score_from_tape(
    db: Db, key: str, scorers: Mapping[str, Scorer], typed: Callable[[RunOutput], RunOutput], concurrency: int
) -> None:
    """Score the answered items that lack a score. It only reads their runs, so it needs no actor."""

    async def jobs() -> AsyncIterator[tuple[Item, RunOutput | None]]:
        async for page in evaluations.pages_of(db, key, "answered"):
            lacking = [item for item in page if scorers.keys() - item.scores.keys()]
            for start in range(0, len(lacking), _RUNS_AT_ONCE):
                some = lacking[start : start + _RUNS_AT_ONCE]
                for job in zip(some, await evaluations.read_outputs(db, [item.run_id for item in some]), strict=True):
                    yield job

    async def work(item: Item, run: RunOutput | None) -> Item:
        if run is None:
            item.scorer_errors |= dict.fromkeys(scorers.keys() - item.scores.keys(), "Its run has been deleted.")
            return item
        return await score_item(item, typed(run), scorers)

    await work_through(db, key, jobs(), work, concurrency)
