"""Applying named scorers to items, as they finish or later from the tape."""

import copy
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from teamtape.evaluation.rows import Row
from teamtape.evaluation.scorers import Scorer, check_scorer, score
from teamtape.evaluation.workers import pages_of, runs_of, work_through
from teamtape.schema.base import valid_text
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.names import check_id
from teamtape.schema.outputs import RunOutput
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Item
from teamtape.tools import name_of

Scorers = Sequence[Scorer] | Mapping[str, Scorer] | Scorer

_RUNS_AT_ONCE = 100
_MAX_ERROR_CHARS = 500


def by_name(scorers: Scorers) -> dict[str, Scorer]:
    listed = [scorers] if callable(scorers) else scorers
    if isinstance(listed, str) or not isinstance(listed, Sequence | Mapping):
        raise ConfigurationError(f"scorers must be a list or a dict of functions, and is a {type(scorers).__name__}.")
    pairs = listed.items() if isinstance(listed, Mapping) else [(name_of(scorer), scorer) for scorer in listed]
    named: dict[str, Scorer] = {}
    for name, scorer in pairs:
        check_scorer(scorer)
        check_id(scorer=name)
        if name in named:
            raise ConfigurationError(f"Two scorers are called {name!r}. Name them: scorers={{'a': ..., 'b': ...}}.")
        named[name] = scorer
    return named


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
    db: Db, key: str, scorers: Mapping[str, Scorer], typed: Callable[[RunOutput], RunOutput] | None, concurrency: int
) -> None:
    """Score the answered items that lack a score. It only reads their runs, so it needs no actor."""

    async def jobs() -> AsyncIterator[tuple[Item, RunOutput | None]]:
        async for page in pages_of(db, key, "answered"):
            lacking = [item for item in page if scorers.keys() - item.scores.keys()]
            for start in range(0, len(lacking), _RUNS_AT_ONCE):
                some = lacking[start : start + _RUNS_AT_ONCE]
                for job in zip(some, await runs_of(db, some), strict=True):
                    yield job

    async def work(job: tuple[Item, RunOutput | None]) -> Item:
        item, run = job
        if run is None:
            item.scorer_errors |= dict.fromkeys(scorers.keys() - item.scores.keys(), "Its run has been deleted.")
            return item
        return await score_item(item, typed(run) if typed else run, scorers)

    await work_through(db, key, jobs(), work, concurrency)
