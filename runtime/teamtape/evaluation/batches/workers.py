"""Working through an evaluation's items, a bounded number at a time, and storing what comes of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from teamtape.schema.limits import Caps
from teamtape.schema.outputs import Spend
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item, Result

T = TypeVar("T")

# An outcome that is lost in a crash is read from the tape again, so saving can wait, and leave the database to runs.
_SAVE_SECONDS = 1.0
_MAX_UNSAVED = 2000
_MEASURES = {
    "max_model_calls": "model_calls",
    "max_tool_calls": "tool_calls",
    "max_tokens": "total_tokens",
    "max_cost": "cost",
}


class Pace:
    """How many items may be under way: as many as the rest of the budget is expected to finish, and at least one."""

    def __init__(self, concurrency: int, budget: Caps, info: EvaluationInfo) -> None:
        self._concurrency, self._budget = concurrency, budget
        self._done, self._spent = info.total - info.unfinished, dict.fromkeys(budget, 0.0)
        self._add(1, info.metrics, info.judge_metrics, info.user_metrics)

    def _add(self, sign: int, *spends: Spend) -> None:
        for limit in self._budget:
            self._spent[limit] += sign * sum(getattr(spend, _MEASURES[limit]) or 0 for spend in spends)

    def note(self, before: Item, result: Result) -> None:
        self._done += 1
        self._add(-1, before.metrics)
        self._add(1, result.item.metrics, *(run.metrics for run in result.others))

    def __call__(self) -> int:
        if self._budget and not self._done:
            return 1  # Nothing says yet what an item costs.
        fit = (
            int((self._budget[limit] - spent) / spent * self._done) for limit, spent in self._spent.items() if spent > 0
        )
        return max(1, min([self._concurrency, *fit]))


async def work_through(
    db: Db,
    key: str,
    jobs: AsyncIterator[tuple[Item, T]],
    work: Callable[[Item, T], Awaitable[Result]],
    room: Callable[[], int],
) -> None:
    """The first exception ends it all, and is raised as it is. What was finished by then is saved."""
    saving, finished, freed, under_way = asyncio.Lock(), asyncio.Event(), asyncio.Event(), 0
    unsaved: list[Result] = []

    async def save() -> None:
        async with saving:
            if items := unsaved[:]:
                await evaluations.save_results(db, key, items)
                del unsaved[: len(items)]

    async def keep_saving() -> None:
        while not finished.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), _SAVE_SECONDS)
            await save()

    async def one(job: tuple[Item, T]) -> None:
        nonlocal under_way
        try:
            result = await work(*job)
            unsaved.append(result)
            if len(unsaved) >= _MAX_UNSAVED:
                await save()
        finally:
            under_way -= 1
            freed.set()

    try:
        async with asyncio.TaskGroup() as outer:
            outer.create_task(keep_saving())
            async with asyncio.TaskGroup() as running:
                while (job := await anext(jobs, None)) is not None:
                    running.create_task(one(job))
                    under_way += 1
                    while under_way >= room():
                        freed.clear()
                        await freed.wait()
            finished.set()
        await save()
    except BaseException as error:
        with suppress(Exception):  # It would only hide the cause.
            await save()
        _raise_first(error)


async def together(jobs: Iterable[Coroutine[Any, Any, None]], concurrency: int) -> None:
    """So many at a time, made only as they are needed. The first exception ends it all, and is raised as it is."""
    waiting = iter(jobs)

    async def work() -> None:
        for job in waiting:
            await job

    try:
        async with asyncio.TaskGroup() as running:
            for _ in range(concurrency):
                running.create_task(work())
    except BaseExceptionGroup as error:
        _raise_first(error)


def _raise_first(error: BaseException) -> NoReturn:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    raise error from error.__cause__
