"""Evaluations: how far they are, their scores and prices, and their items."""

import math
import time
from collections.abc import Iterator
from typing import cast, get_args

from starlette.exceptions import HTTPException

from teamtape.evaluation.report import caveats
from teamtape.evaluation.results import conversation_of, info_or_raise
from teamtape.evaluation.statistics import t_critical, wilson_interval
from teamtape.schema.base import Json
from teamtape.schema.outputs import RunOutput
from teamtape.stores import evaluations as stored
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import HELD_UP, UNFINISHED, EvaluationInfo, Item
from teamtape.terminal import counted
from teamtape.viewer import reports
from teamtape.viewer.query import Query, shown, snippet

_EVALUATIONS_A_PAGE = 20
ITEMS_A_PAGE = 50


async def evaluations_view(db: Db, query: Query) -> Json:
    page, names = query.page(_EVALUATIONS_A_PAGE), await stored.read_names(db)
    live = await stored.read_live_batches(db)
    listed = await stored.list_evaluations(db, limit=page.size, offset=page.offset)
    return {
        "page": page.of(len(names)),
        "names": names,
        "evaluations": [await about(db, info, live) for info in listed],
        "searches": await reports.list_searches(db, live),
    }


async def about(db: Db, info: EvaluationInfo, live: set[str]) -> dict[str, Json]:
    """Its scores and failures are those of the items that have finished."""
    state, scores = _state(info, live), await stored.read_finished_scores(db, info)
    fields = {"name", "team", "created_at", "repeats", "regenerated_from", "reused_from", "part_of", "total"}
    return info.model_dump(include=fields | {"metrics", "judge_metrics", "user_metrics"}) | {
        "state": state,
        "failed": info.failed - info.unfinished,
        "failures": {cause: count for cause, count in info.failures.items() if cause not in HELD_UP},
        "unfinished": info.unfinished,
        "scores": [
            {
                "scorer": name,
                "mean": score.mean,
                "rows": score.rows,
                "errors": score.errors,
                "binary": score.tallies is not None,
                # The items that finish first are no fair sample.
                "interval": interval(score.mean, score.stderr, score.rows) if state == "complete" else None,
            }
            for name, score in scores.items()
        ],
        "price": info.item_price,
        "notes": list(_notes(info, state)),
    }


def _state(info: EvaluationInfo, live: set[str]) -> str:
    if info.halted:
        return "halted"
    if UNFINISHED in info.failures:
        return "running" if reports.is_live(info, live) else "interrupted"
    if info.unfinished:  # Every item was tried, and some were held up, as by a fault in their environment.
        return "running" if info.batch in live else "incomplete"
    is_scoring = any(score.unscored for score in info.scores.values()) and reports.is_live(info, live)
    return "running" if is_scoring else "complete"


def _notes(info: EvaluationInfo, state: str) -> Iterator[str]:
    if state != "complete":
        how = {"halted": "halted", "interrupted": "was interrupted, or has gone quiet"}.get(state, f"is {state}")
        done = f"{info.total - info.unfinished:,} of {counted(info.total, 'item')}"
        advice = "" if state == "running" else " The same call again goes on with it."
        why = f" {info.halted}" if info.halted else ""
        yield f"{info.name} {how}. Its figures are of the {done} that have finished.{advice}{why}"
    if (failed := info.failed - info.unfinished) and info.scores:
        yield (
            f"In {info.name}, every scorer counts the {counted(failed, 'item')} without an answer as 0. "
            "Where lower is better, that flatters it."
        )
    yield from caveats(info.model_copy(update={"failures": {}, "halted": None}))


def interval(mean: float, stderr: float, rows: int) -> tuple[float, float] | None:
    """At 95%: Wilson's for right-or-wrong scores, where ten of ten is no certainty, and otherwise Student's."""
    if rows < 2:
        return None
    # Among scores from 0 to 1, only those that are all 0 or 1 spread this widely.
    if math.isclose(stderr**2 * (rows - 1), mean * (1 - mean), abs_tol=1e-12):
        return wilson_interval(mean, rows)
    margin = t_critical(0.05, rows - 1) * stderr
    return mean - margin, mean + margin


async def evaluation_view(db: Db, query: Query) -> Json:
    page, which = query.page(ITEMS_A_PAGE), cast(stored.Sought, query.optional("which") or "all")
    if which not in get_args(stored.Sought):
        raise HTTPException(400, f"which={which!r} must be one of: {', '.join(get_args(stored.Sought))}.")
    if instead := await reports.page_instead(db, query.text("name")):
        return {"instead": instead}
    info = await info_or_raise(db, query.text("name"))
    chosen = query.optional("scorer")
    scorer = chosen if chosen in info.scores else next(iter(info.scores), None)
    id_start = (query.optional("item") or "").strip()
    items, total = await stored.find_items(
        db, info.key, which, scorer=scorer or "", id_start=id_start, limit=page.size, offset=page.offset
    )
    view = await about(db, info, await stored.read_live_batches(db))
    span = await stored.read_span(db, info.key)
    return view | {
        "seconds": span and (time.time() if view["state"] == "running" else span[1]) - span[0],
        "page": page.of(total),
        "names": await stored.read_names(db),
        "scorer": scorer,
        "items": [_listed(item, info) for item in items],
        "blames": await reports.list_blames(db, info.name),
        "settings": await reports.settings_of(db, info),
    }


def _listed(item: Item, info: EvaluationInfo) -> Json:
    return item.model_dump(include={"position", "metrics"}) | brief(item) | {"scores": _scores(item, info)}


def brief(item: Item) -> dict[str, Json]:
    return item.model_dump(include={"id", "repeat", "cause", "error"}) | {
        "run": {"id": item.run_id, "session": item.session_id} if item.run_id else None,
        "input": snippet(item.input),
        "target": snippet(item.target),
        "answer": snippet(item.content),
        "finished": item.cause not in HELD_UP,
    }


def _scores(item: Item, info: EvaluationInfo) -> list[dict[str, Json]]:
    return [
        {
            "scorer": name,
            "value": item.scores.get(name),
            "error": item.scorer_errors.get(score.scorer),
            "explained": name in item.explanations,
        }
        for name, score in info.scores.items()
    ]


async def item_view(db: Db, query: Query) -> Json:
    """One item whole: its scores with their reasons, and its conversation."""
    info, id, repeat = await info_or_raise(db, query.text("name")), query.text("id"), query.number("repeat") or 1
    item = next((each for each in await stored.read_items_of(db, info.key, [id]) if each.repeat == repeat), None)
    if item is None:
        which = f"repeat {repeat} of an " if repeat > 1 else ""
        raise HTTPException(404, f"{info.name!r} has no {which}item with the id {id!r}.")
    turns, judges, users = [
        [run for run in await stored.read_outputs(db, ids) if run]
        for ids in ([*item.earlier_run_ids, item.run_id], item.judge_run_ids, item.user_run_ids)
    ]
    scores = [
        score
        | {
            "explanation": item.explanations.get(name),
            "judges": [_link(run) for run in judges if run.metadata.get("scorer") == info.scores[name].scorer],
        }
        for name, score in zip(info.scores, _scores(item, info), strict=True)
    ]
    # What the user said after turn n is its run n. Those of abandoned attempts are in other sessions.
    replies = {run.turn: run for run in users if run.session_id == f"{item.session_id}-user"}
    is_conversation = bool(item.earlier_run_ids or users or info.setup["terms"].get("max_turns"))
    return brief(item) | {
        "evaluation": info.name,
        "repeats": info.repeats,
        "input": shown(item.input),
        "target": shown(item.target),
        "answer": shown(item.content),
        "outcome": shown(item.outcome),
        "scores": scores,
        "metrics": item.metrics.model_dump(),
        "turns": [_turn(run, replies.get((run.turn or 0) - 1)) for run in turns] if is_conversation else [],
        "closing": _said(replies[turns[-1].turn]) if turns and turns[-1].turn in replies else None,
        "cut_off": item.cause is None and len(item.earlier_run_ids) + 1 == info.setup["terms"].get("max_turns"),
    }


def _link(run: RunOutput) -> dict[str, Json]:
    return {"id": run.run_id, "session": run.session_id}


def _said(run: RunOutput) -> dict[str, Json]:
    return {"run": _link(run), "text": shown(run.content), "error": run.error}


def _turn(run: RunOutput, user: RunOutput | None) -> Json:
    messages = conversation_of([run])
    results = {message.tool_call_id: message.content for message in messages}
    return {
        "number": run.turn,
        "user": {"run": user and _link(user), "text": shown(run.input), "error": None},
        "calls": [
            {"name": call.name, "arguments": shown(call.arguments), "result": results.get(call.id)}
            for message in messages
            for call in message.tool_calls
        ],
        "team": _said(run) | {"name": run.name},
    }
