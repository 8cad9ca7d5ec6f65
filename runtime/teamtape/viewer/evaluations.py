"""Evaluations: their scores and prices, their items, and the items on which two of them disagree."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import cast, get_args

from starlette.exceptions import HTTPException

from teamtape.evaluation.comparison import acompare
from teamtape.evaluation.report import caveats
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.statistics import t_critical, wilson_interval
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError
from teamtape.stores import evaluations as stored
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item, ScoreSummary
from teamtape.viewer.query import Query, snippet

_EVALUATIONS_A_PAGE = 12
_ITEMS_A_PAGE = 50


async def evaluations_view(db: Db, query: Query) -> Json:
    page, names = query.page(_EVALUATIONS_A_PAGE), await stored.read_names(db)
    listed = await stored.list_evaluations(db, limit=page.size, offset=page.offset)
    return {"page": page.of(len(names)), "names": names, "evaluations": [_about(info) for info in listed]}


def _about(info: EvaluationInfo) -> dict[str, Json]:
    shown = {"name", "team", "created_at", "repeats", "regenerated_from", "reused_from", "total", "failures", "metrics"}
    return info.model_dump(include=shown) | {
        "failed": info.failed,
        "unfinished": info.unfinished,
        "scores": [
            {"scorer": name, "mean": score.mean, "rows": score.rows, "interval": _interval(score)}
            for name, score in info.scores.items()
        ],
        "price": info.item_price,
        "notes": list(caveats(info)),
    }


async def evaluation_view(db: Db, query: Query) -> Json:
    page, which = query.page(_ITEMS_A_PAGE), cast(stored.Which, query.optional("which") or "all")
    if which not in get_args(stored.Which):
        raise HTTPException(400, f"which={which!r} must be one of: {', '.join(get_args(stored.Which))}.")
    info = await info_or_raise(db, query.text("name"))
    items = await stored.read_items(db, info.key, which=which, limit=page.size + 1, offset=page.offset)
    total = {"all": info.total, "failed": info.failed, "answered": info.total - info.failed}.get(which)
    uncounted = {"number": page.number, "count": page.number + (len(items) > page.size), "total": None}
    return _about(info) | {
        "page": uncounted if total is None else page.of(total),
        "names": await stored.read_names(db),
        "items": [_item(item, info) for item in items[: page.size]],
    }


def _item(item: Item, info: EvaluationInfo) -> Json:
    scores = [{"value": item.scores.get(name), "error": item.scorer_errors.get(name)} for name in info.scores]
    about = item.model_dump(include={"id", "position", "repeat", "metrics"})
    return about | _answer(item) | {"error": snippet(item.error), "scores": scores}


def _answer(item: Item) -> dict[str, Json]:
    return {
        "run": {"id": item.run_id, "session": item.session_id} if item.run_id else None,
        "input": snippet(item.input),
        "target": snippet(item.target),
        "answer": snippet(item.content),
        "cause": item.cause,
    }


async def comparison_view(db: Db, query: Query) -> Json:
    first, second = [await info_or_raise(db, query.text(side)) for side in ("first", "second")]
    scorers = [name for name in first.scores if name in second.scores]
    scorer = query.optional("scorer") or next(iter(scorers), None)
    if scorer is not None and scorer not in scorers:
        raise HTTPException(404, f"The two have no scorer {scorer!r} in common.")
    page, changes = query.page(_ITEMS_A_PAGE), await _changes(db, first, second, scorer) if scorer else []
    some = changes[page.offset : page.offset + page.size]
    before, after = [await _answers(db, info, [row for row, _, _ in some]) for info in (first, second)]
    return await _statistics(db, first, second) | {
        "sides": [_about(first), _about(second)],
        "scorers": scorers,
        "scorer": scorer,
        "page": page.of(len(changes)),
        "rows": [{"id": row, "scores": [old, new], "answers": [before[row], after[row]]} for row, old, new in some],
    }


async def _statistics(db: Db, first: EvaluationInfo, second: EvaluationInfo) -> dict[str, Json]:
    try:
        comparison = await acompare(Evaluation(db, first), Evaluation(db, second))
    except ConfigurationError as error:  # The two share no item.
        return {"differences": [], "spend": {}, "notes": [str(error)]}
    return {
        "differences": [
            asdict(change) | {"scorer": name, "sentence": change.sentence(first.name, second.name)}
            for name, change in comparison.items()
        ],
        "spend": {name: [change.first, change.second] for name, change in comparison.spend.items()},
        "notes": comparison.notes,
    }


async def _changes(
    db: Db, first: EvaluationInfo, second: EvaluationInfo, scorer: str
) -> list[tuple[str, float, float]]:
    """The rows that scored differently, from the greatest loss to the greatest gain."""
    old, new = [dict(await stored.read_row_scores(db, info.key, scorer)) for info in (first, second)]
    rows = [row for row in old if row in new and not math.isclose(old[row], new[row], rel_tol=1e-12)]
    rows.sort(key=lambda row: (new[row] - old[row], len(row), row))
    return [(row, old[row], new[row]) for row in rows]


async def _answers(db: Db, info: EvaluationInfo, ids: list[str]) -> dict[str, list[Json]]:
    """By row, what came of each of its repeats."""
    answers: defaultdict[str, list[Json]] = defaultdict(list)
    for item in await stored.read_items_of(db, info.key, ids):
        answers[item.id].append(_answer(item))
    return answers


def _interval(score: ScoreSummary) -> tuple[float, float] | None:
    """At 95%: Wilson's for right-or-wrong scores, where ten of ten is no certainty, and otherwise Student's."""
    mean, rows = score.mean, score.rows
    if rows < 2:
        return None
    # Among scores from 0 to 1, only those that are all 0 or 1 spread this widely.
    if math.isclose(score.stderr**2 * (rows - 1), mean * (1 - mean), abs_tol=1e-12):
        return wilson_interval(mean, rows)
    margin = t_critical(0.05, rows - 1) * score.stderr
    return mean - margin, mean + margin
