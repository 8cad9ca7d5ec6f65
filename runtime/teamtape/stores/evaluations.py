"""Evaluations' tables: the rows that were asked, what came of each item, and its scores.

An item is one repeat of one row. Its run is on the tape; these tables hold what lists and statistics need.
"""

import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.codec import json_text
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, RunOutput, Spend
from teamtape.stores.db import Db, transact
from teamtape.stores.evaluation_records import (
    HELD_UP,
    NO_SOURCE,
    UNFINISHED,
    Case,
    EvaluationInfo,
    Heading,
    Item,
    Result,
    RowScore,
    ScoreSummary,
)
from teamtape.stores.formats import ITEM_COLUMNS_OF_FORMAT_2, ITEM_TEXTS_OF_FORMAT_2
from teamtape.stores.reading import read_evaluated_run
from teamtape.stores.rows import LEASE_SECONDS
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.tapes import Tapes

T = TypeVar("T")
Which = Literal["all", "answered", "failed", "wrong"]
Sought = Literal["all", "answered", "failed", "wrong", "right", "errors", "unfinished"]

PAGE = 500
"""How many rows or items are read or stored at a time."""
_COUNTS = (
    "model_calls",
    "tool_calls",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "estimated",
)
_SPEND = (*_COUNTS, "cost", "duration")
_METRICS = (*_SPEND, *(f"reused_{name}" for name in _SPEND))
_PLAIN = ("run_id", "session_id", "status", "cause", "error")
_AS_JSON = ("content", "outcome", "earlier_run_ids", "reused_members", "failed_members")
_OUTCOME = (*_PLAIN, *_AS_JSON, *_METRICS)

_HEADING = tuple(Heading.model_fields)
_CASE = "r.id, r.input, r.target, r.state, r.data"
_ITEMS = "{t}_eval_items i JOIN {t}_eval_rows r ON r.evaluation = i.evaluation AND r.position = i.position"
_ITS_SCORE = "s.evaluation = i.evaluation AND s.position = i.position AND s.repeat = i.repeat"
_WITH_SCORE = f"LEFT JOIN {{t}}_eval_scores s ON {_ITS_SCORE} AND s.scorer = ?"
# An item without an answer is wrong. One that its scorer failed on is NULL, which `avg` leaves out.
_MEAN = "avg(CASE WHEN i.cause IS NULL THEN s.value ELSE 0 END)"
_HAS_RUN = f"(i.cause IS NULL OR i.cause NOT IN {HELD_UP!r})"
# The fields of `RowScore`. `p` is the row of the scorer that was called, which for one of a dict's scores is another.
_ROW_SCORE = f"""{_MEAN} AS mean, count(CASE WHEN i.cause IS NOT NULL OR s.value IS NOT NULL THEN 1 END) AS counted,
    count(CASE WHEN i.cause IS NULL AND s.value = 1 THEN 1 END) AS passed,
    count(CASE WHEN i.cause IS NOT NULL OR s.value = 0 THEN 1 END) AS missed, count(p.error) AS errors,
    count(CASE WHEN i.cause IS NULL AND p.scorer IS NULL THEN 1 END) AS unscored,
    count(CASE WHEN p.scorer IS NOT NULL AND p.error IS NULL AND s.value IS NULL THEN 1 END) AS not_applicable,
    min(p.error) AS error"""
_WITH_SCORES = f"{_WITH_SCORE} {_WITH_SCORE.replace(' s ', ' p ').replace(' s.', ' p.')}"
_PRICES = {
    "model_calls": "model_calls + reused_model_calls",
    "total_tokens": "input_tokens + output_tokens + reused_input_tokens + reused_output_tokens",
    "cost": "coalesce(cost + reused_cost, cost, reused_cost)",
    "duration": "duration + reused_duration",
}
_ADD_ITEMS = f"""INSERT INTO {{t}}_eval_items (evaluation, position, repeat, status, cause)
    SELECT evaluation, position, CAST(? AS BIGINT), '{RunStatus.pending.value}', '{UNFINISHED}'
    FROM {{t}}_eval_rows WHERE evaluation = ? AND position > ?"""
_FILTERS: dict[Which, str] = {
    "all": "",
    "answered": "AND i.cause IS NULL",
    "failed": "AND i.cause IS NOT NULL",
    "wrong": "AND (i.cause IS NOT NULL OR EXISTS "
    f"(SELECT 1 FROM {{t}}_eval_scores s WHERE {_ITS_SCORE} AND s.value <= 0))",
}
_HAS_SCORE = f"EXISTS (SELECT 1 FROM {{t}}_eval_scores s WHERE {_ITS_SCORE} AND"
_SOUGHT: dict[Sought, str] = {
    "all": "1 = 1",
    "answered": "i.cause IS NULL",
    "failed": f"i.cause IS NOT NULL AND {_HAS_RUN}",
    "wrong": f"{_HAS_RUN} AND (i.cause IS NOT NULL OR {_HAS_SCORE} s.scorer = ? AND s.value <= 0))",
    "right": f"i.cause IS NULL AND {_HAS_SCORE} s.scorer = ? AND s.value > 0)",
    "errors": f"{_HAS_SCORE} s.error IS NOT NULL)",
    "unfinished": f"NOT {_HAS_RUN}",
}


class Earlier(NamedTuple):
    """An item that has run, as another evaluation draws on it."""

    run_ids: list[str]
    """One for each turn."""
    session_id: str
    cause: str | None
    outcome: Any


def same_place(db: Db, other: Db) -> bool:
    return all(getattr(db._location, part) == getattr(other._location, part) for part in ("kind", "target", "table"))


async def _read(db: Db, work: Callable[[Connection], Awaitable[T]], empty: T) -> T:
    async def if_there(tapes: Tapes) -> T:
        return await work(tapes.connection) if await tapes.connection.has_table("evaluations") else empty

    return await transact(db, if_there, empty)


async def _fetch(db: Db, statement: str, values: Sequence[object] = ()) -> list[Any]:
    return await _read(db, lambda connection: connection.fetch(statement, values), [])


async def _write(db: Db, key: str, work: Callable[[Connection], Awaitable[None]]) -> None:
    async def in_turn(tapes: Tapes) -> None:
        # This also locks the evaluation's row, so that its writers take turns.
        await tapes.connection.fetch("UPDATE {t}_evaluations SET updated_at = ? WHERE key = ?", [time.time(), key])
        await work(tapes.connection)

    await transact(db, in_turn, None, write=True)


# Reading.


async def list_evaluations(db: Db, *, limit: int = 100, offset: int = 0) -> list[EvaluationInfo]:
    """Evaluations with their scores and spend, newest first."""
    return await _infos(db, "WHERE part_of IS NULL ORDER BY created_at DESC, name LIMIT ? OFFSET ?", [limit, offset])


async def read_evaluation(db: Db, name: str) -> EvaluationInfo | None:
    return next(iter(await _infos(db, "WHERE name = ?", [name])), None)


async def _infos(db: Db, test: str, values: Sequence[object]) -> list[EvaluationInfo]:
    async def work(connection: Connection) -> list[EvaluationInfo]:
        return [await _info(connection, heading) for heading in await _headings(connection, test, values)]

    return await _read(db, work, [])


async def read_headings(db: Db, names: Sequence[str] | None = None) -> list[Heading]:
    """Those of these evaluations that exist, or of all, newest first."""
    test = "" if names is None else f"WHERE name IN ({','.join('?' * len(names))})"
    return await _read(
        db, lambda connection: _headings(connection, f"{test} ORDER BY created_at DESC", names or ()), []
    )


async def read_names(db: Db) -> list[str]:
    listed = "WHERE part_of IS NULL ORDER BY created_at DESC"
    found: list[Heading] = await _read(db, lambda connection: _headings(connection, listed, []), [])
    return [each.name for each in found]


async def read_items(
    db: Db, key: str, *, which: Which = "all", limit: int = 100, offset: int = 0, after: Item | None = None
) -> list[Item]:
    """A page of the items of the evaluation with this `key`, in order. Unlike `offset`, `after` costs nothing.

    `failed` are those without an answer. `wrong` adds those to which a scorer gave 0 or less.
    """
    place = (after.position, after.repeat) if after else (0, 0)
    test = f"{_FILTERS[which]} AND (i.position, i.repeat) > (?, ?) ORDER BY i.position, i.repeat LIMIT ? OFFSET ?"
    return await _read(db, lambda connection: _items(connection, key, test, [*place, limit, offset]), [])


async def find_items(
    db: Db, key: str, which: Sought, *, scorer: str, id_start: str, limit: int, offset: int
) -> tuple[list[Item], int]:
    """A page of items, and how many there are. Unlike in `read_items`, an unfinished one is neither failed nor wrong.

    `wrong` and `right` go by `scorer` alone. An id that is given whole comes before those that only start like it.
    """
    test, values = f"AND {_SOUGHT[which]}", list[object]([scorer] * _SOUGHT[which].count("?"))
    order, first = "i.position, i.repeat", []
    if id_start:
        test, values = f"{test} AND substr(r.id, 1, ?) = ?", [*values, len(id_start), id_start]
        order, first = f"r.id <> ?, {order}", [id_start]

    async def work(connection: Connection) -> tuple[list[Item], int]:
        counting = f"SELECT count(*) FROM {_ITEMS} WHERE i.evaluation = ? {test}"
        [(total,)] = await connection.fetch(counting, [key, *values])
        page = f"{test} ORDER BY {order} LIMIT ? OFFSET ?"
        return await _items(connection, key, page, [*values, *first, limit, offset]), total

    return await _read(db, work, ([], 0))


async def read_finished_scores(db: Db, info: EvaluationInfo) -> dict[str, ScoreSummary]:
    """Its scores without the unfinished items, which `info.scores` count as 0."""

    async def work(connection: Connection) -> dict[str, ScoreSummary]:
        scores = info.scores.items()
        return {name: await _score(connection, info.key, name, score.scorer, _HAS_RUN) for name, score in scores}

    return await _read(db, work, {}) if info.unfinished else info.scores


async def read_trials(db: Db) -> list[Heading]:
    """The parts of all searches, oldest first. Those of an evaluation are its probes, and are left out."""
    test = "WHERE part_of IS NOT NULL AND part_of NOT IN (SELECT name FROM {t}_evaluations) ORDER BY created_at, name"
    return await _read(db, lambda connection: _headings(connection, test, []), [])


async def read_live_batches(db: Db) -> set[str]:
    """The evaluations and searches that have a run under way, in a process that is alive."""
    statement = """SELECT DISTINCT r.batch FROM {t}_runs r JOIN {t}_leases l ON l.owner = r.owner
        WHERE r.status = 'RUNNING' AND r.status <> 'COMPLETED' AND r.batch IS NOT NULL AND l.renewed_at > ?"""
    return {batch for (batch,) in await _fetch(db, statement, [time.time() - LEASE_SECONDS])}


async def read_span(db: Db, key: str) -> tuple[float, float] | None:
    """When its first run began, and when its last was last heard from. Judges' and users' runs count."""
    statement = """SELECT min(r.created_at), max((SELECT e.at FROM {t}_events e
        WHERE e.session = r.session AND e.top = r.top ORDER BY e.position DESC LIMIT 1))
        FROM {t}_runs r WHERE substr(r.run_id, 1, ?) = ?"""
    start = f"eval-{key}-"
    found = await _fetch(db, statement, [len(start), start])
    return next(((began, ended) for began, ended in found if ended is not None), None)


async def read_items_of(db: Db, key: str, ids: Sequence[str]) -> list[Item]:
    """Every repeat of a few rows."""
    test = f"AND r.id IN ({','.join('?' * len(ids))}) ORDER BY i.repeat"
    return await _read(db, lambda connection: _items(connection, key, test, ids), []) if ids else []


async def read_runs_of(db: Db, key: str, ids: Iterable[str]) -> dict[tuple[str, int], Earlier]:
    """By row id and repeat, the items that have a run."""
    wanted = set(ids)

    async def work(connection: Connection) -> dict[tuple[str, int], Earlier]:
        # Joined, SQLite would go through all the items for each page.
        id_at, newer = (
            await _ids_by_position(connection, key, wanted),
            await _columns(connection, ITEM_TEXTS_OF_FORMAT_2),
        )
        statement = f"""SELECT position, repeat, run_id, session_id, cause, {", ".join(newer)} FROM {{t}}_eval_items
            WHERE evaluation = ? AND run_id IS NOT NULL AND position IN (...)"""
        return {
            (id_at[at], repeat): Earlier(
                [*json.loads(before or "[]"), run_id], session_id, cause, json.loads(outcome or "null")
            )
            for at, repeat, run_id, session_id, cause, before, outcome in await fetch_in(
                connection, statement, id_at, [key]
            )
        }

    return await _read(db, work, {})


async def read_duplicates(db: Db, key: str) -> dict[int, int]:
    """By position, each row that asks what an earlier one does, with the number of those."""
    statement = """SELECT position, number - 1 FROM (
        SELECT position, row_number() OVER (PARTITION BY input, state ORDER BY position) AS number
        FROM {t}_eval_rows WHERE evaluation = ?) numbered WHERE number > 1"""
    return dict(map(tuple, await _fetch(db, statement, [key])))


async def read_outputs(db: Db, run_ids: Sequence[str | None]) -> list[RunOutput | None]:
    return [output_of(replay) if replay else None for replay in await read_replays(db, run_ids)]


async def read_replays(db: Db, run_ids: Sequence[str | None]) -> list[ReplayedRuns | None]:
    """None for a run that has been erased."""

    async def read(tapes: Tapes) -> list[ReplayedRuns | None]:
        await tapes.prefetch(run_ids=filter(None, run_ids))
        return [await read_evaluated_run(tapes, run_id) if run_id else None for run_id in run_ids]

    return await transact(db, read, [None] * len(run_ids))


async def stored_cases(db: Db, key: str) -> AsyncIterator[Case]:
    statement = f"SELECT position, {_CASE} FROM {{t}}_eval_rows r WHERE evaluation = ? AND position > ?"
    position = 0
    while rows := await _fetch(db, f"{statement} ORDER BY position LIMIT ?", [key, position, PAGE]):
        for row in rows:
            yield Case(*row[1:])
        position = rows[-1][0]


async def pages_of(db: Db, key: str, which: Which = "all") -> AsyncIterator[list[Item]]:
    last = None
    while page := await read_items(db, key, which=which, limit=PAGE, after=last):
        last = page[-1]
        yield page


async def read_row_scores(db: Db, key: str, scorer: str) -> list[tuple[str, float]]:
    """Each row's id, with its mean score over the repeats that have run."""
    statement = f"SELECT r.id, {_MEAN} FROM {_ITEMS} {_WITH_SCORE} WHERE i.evaluation = ? AND {_HAS_RUN} GROUP BY r.id"
    return [(id, float(mean)) for id, mean in await _fetch(db, statement, [scorer, key]) if mean is not None]


async def read_row_prices(db: Db, key: str) -> dict[str, tuple[float | None, ...]]:
    """By row id: the mean model calls, tokens, cost and seconds of the repeats that have run, spent and reused."""
    statement = f"""SELECT r.id, {", ".join(f"avg({each})" for each in _PRICES.values())}
        FROM {_ITEMS} WHERE i.evaluation = ? AND i.run_id IS NOT NULL AND {_HAS_RUN} GROUP BY r.id"""
    rows = await _fetch(db, statement, [key])
    return {id: tuple(None if mean is None else float(mean) for mean in means) for id, *means in rows}


async def read_scores_by(db: Db, heading: Heading, group_of: Callable[[Any], T]) -> dict[T, dict[str, ScoreSummary]]:
    """The scores of each group of rows, in the order of their first rows. `group_of` is given a row's columns."""
    group_at: dict[int, T] = {}
    async for case in stored_cases(db, heading.key):
        group_at[len(group_at) + 1] = group_of(json.loads(case.data))

    async def work(connection: Connection) -> dict[T, dict[str, ScoreSummary]]:
        found: dict[T, dict[str, ScoreSummary]] = {group: {} for group in group_at.values()}
        for name, scorer in (await _score_names(connection, heading)).items():
            statement = f"""SELECT i.position, {_ROW_SCORE} FROM {{t}}_eval_items i {_WITH_SCORES}
                WHERE i.evaluation = ? AND i.position <= ? GROUP BY i.position"""
            rows: dict[T, list[tuple[RowScore, int]]] = {group: [] for group in found}
            for position, *score in await connection.fetch(statement, [name, scorer, heading.key, len(group_at)]):
                rows[group_at[position]].append((RowScore(*score), 1))
            for group, scores in found.items():
                scores[name] = ScoreSummary.of(scorer, rows[group])
        return found

    return await _read(db, work, {})


async def count_other_targets(db: Db, key: str, other_key: str) -> int:
    """How many ids have one target in this evaluation, and another in the other."""
    statement = """SELECT count(*) FROM {t}_eval_rows a JOIN {t}_eval_rows b ON b.id = a.id
        WHERE a.evaluation = ? AND b.evaluation = ? AND a.target <> b.target"""
    return sum(count for (count,) in await _fetch(db, statement, [key, other_key]))


async def _ids_by_position(connection: Connection, key: str, ids: Iterable[str]) -> dict[int, str]:
    statement = "SELECT position, id FROM {t}_eval_rows WHERE evaluation = ? AND id IN (...)"
    return dict(map(tuple, await fetch_in(connection, statement, ids, [key])))


async def _headings(connection: Connection, test: str, values: Sequence[object]) -> list[Heading]:
    columns = ", ".join(
        f"{each} AS {name}" for each, name in zip(await _columns(connection, _HEADING), _HEADING, strict=True)
    )
    rows = await connection.fetch(f"SELECT * FROM (SELECT {columns} FROM {{t}}_evaluations) e {test}", values)
    fields = [dict(zip(_HEADING, row, strict=True)) for row in rows]
    return [Heading(**each | {name: json.loads(each[name]) for name in ("setup", "scorers")}) for each in fields]


async def _is_format_1(connection: Connection) -> bool:
    """Another process may have upgraded it since we connected."""
    return connection.format == 1 and await connection.read_format() == 1


async def _columns(connection: Connection, names: Sequence[str]) -> Sequence[str]:
    """With a constant for those that format 1 lacks."""
    if not await _is_format_1(connection):
        return names
    lacking = dict.fromkeys(ITEM_COLUMNS_OF_FORMAT_2, "0")
    lacking |= dict.fromkeys((*ITEM_TEXTS_OF_FORMAT_2, "explanation", "part_of"), "NULL")
    return [lacking.get(name, name) for name in names]


async def _info(connection: Connection, heading: Heading) -> EvaluationInfo:
    its = "FROM {t}_eval_items WHERE evaluation = ?"
    summed = ", ".join(f"sum({name})" for name in await _columns(connection, _METRICS))
    [sums] = await connection.fetch(f"SELECT {summed} {its}", [heading.key])
    causes: Counter[str | None] = Counter()
    reused: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    kinds = "cause, reused_members, failed_members"
    statement = f"SELECT {kinds}, count(*) {its} GROUP BY {kinds}"
    for cause, reused_members, failed_members, count in await connection.fetch(statement, [heading.key]):
        causes[cause] += count
        reused.update(dict.fromkeys(json.loads(reused_members or "[]"), count))
        failed.update(dict.fromkeys(() if cause else json.loads(failed_members), count))
    statement = f"SELECT role, {summed} FROM {{t}}_eval_runs WHERE evaluation = ? GROUP BY role"
    others = [] if await _is_format_1(connection) else await connection.fetch(statement, [heading.key])
    by_role = {role: _metrics(spend) for role, *spend in others}
    ran = causes.total() - sum(causes[cause] for cause in (*HELD_UP, NO_SOURCE))
    statement = f"""SELECT {", ".join(f"sum({each})" for each in _PRICES.values())}
        FROM {{t}}_eval_items i WHERE evaluation = ? AND {_HAS_RUN}"""
    [prices] = await connection.fetch(statement, [heading.key])
    names, cut_off = await _score_names(connection, heading), 0
    if max_turns := heading.setup["terms"].get("max_turns"):
        turns = await connection.fetch(f"SELECT earlier_run_ids {its} AND cause IS NULL", [heading.key])
        cut_off = sum(len(json.loads(before)) + 1 >= max_turns for (before,) in turns)
    return EvaluationInfo(
        **dict(heading),
        total=causes.total(),
        failures={cause: count for cause, count in causes.most_common() if cause},
        scores={name: await _score(connection, heading.key, name, scorer) for name, scorer in names.items()},
        metrics=_metrics(sums),
        cut_off=cut_off,
        judge_metrics=by_role.get("judge", Metrics()),
        user_metrics=by_role.get("user", Metrics()),
        item_price={
            name: float(total) / ran if ran and total is not None else None
            for name, total in zip(_PRICES, prices, strict=True)
        },
        reused_members=dict(reused.most_common()),
        failed_members=dict(failed.most_common()),
    )


async def _score_names(connection: Connection, heading: Heading) -> dict[str, str]:
    """The name of each score, with that of the scorer that gives it. One that only returns dicts has none itself."""
    statement = """SELECT scorer, parent FROM {t}_eval_scores
        WHERE evaluation = ? AND value IS NOT NULL GROUP BY scorer, parent ORDER BY scorer"""
    found = [] if await _is_format_1(connection) else await connection.fetch(statement, [heading.key])
    names: dict[str, str] = {}
    for scorer in heading.scorers:
        names |= dict.fromkeys([name for name, parent in found if (parent or name) == scorer] or [scorer], scorer)
    return names


async def _score(connection: Connection, key: str, name: str, scorer: str, test: str = "1 = 1") -> ScoreSummary:
    kinds = "mean, counted, passed, missed, errors, unscored, not_applicable"
    statement = f"""SELECT {kinds}, min(error), count(*) FROM (
        SELECT {_ROW_SCORE} FROM {{t}}_eval_items i {_WITH_SCORES} WHERE i.evaluation = ? AND {test}
        GROUP BY i.position) by_row GROUP BY {kinds}"""
    rows = await connection.fetch(statement, [name, scorer, key])
    return ScoreSummary.of(scorer, [(RowScore(*score), count) for *score, count in rows])


def _metrics(values: Sequence[Any]) -> Metrics:
    def spend(*numbers: Any) -> dict[str, Any]:
        *counts, cost, duration = numbers
        fields = {name: int(count or 0) for name, count in zip(_COUNTS, counts, strict=True)}
        tokens = fields["input_tokens"] + fields["output_tokens"]
        estimated = bool(fields["estimated"])
        return fields | {"total_tokens": tokens, "estimated": estimated, "cost": cost, "duration": duration or 0}

    return Metrics(**spend(*values[: len(_SPEND)]), reused=Spend(**spend(*values[len(_SPEND) :])))


async def _items(connection: Connection, key: str, test: str, values: Sequence[object]) -> list[Item]:
    outcome = ", ".join(await _columns(connection, _OUTCOME))
    statement = f"SELECT i.position, i.repeat, {_CASE}, {outcome} FROM {_ITEMS} WHERE i.evaluation = ?"
    items = {(row[0], row[1]): _item(*row) for row in await connection.fetch(f"{statement} {test}", [key, *values])}
    [explained], positions = await _columns(connection, ["explanation"]), {at for at, _ in items}
    statement = f"""SELECT position, repeat, scorer, value, error, {explained} FROM {{t}}_eval_scores
        WHERE evaluation = ? AND position IN (...)"""
    for position, repeat, scorer, *score in await fetch_in(connection, statement, positions, [key]):
        if item := items.get((position, repeat)):
            fields: tuple[dict[str, Any], ...] = item.scores, item.scorer_errors, item.explanations
            for kept, value in zip(fields, score, strict=True):
                if value is not None:
                    kept[scorer] = value
    statement = """SELECT position, repeat, role, run_id FROM {t}_eval_runs
        WHERE evaluation = ? AND position IN (...) ORDER BY length(run_id), run_id"""
    others = [] if await _is_format_1(connection) else await fetch_in(connection, statement, positions, [key])
    for position, repeat, role, run_id in others:
        if item := items.get((position, repeat)):
            (item.judge_run_ids if role == "judge" else item.user_run_ids).append(run_id)
    return list(items.values())


def _item(position: int, repeat: int, id: str, *values: Any) -> Item:
    case = dict(zip(("input", "target", "session_state", "row"), map(json.loads, values[:4]), strict=True))
    stored = dict(zip(_OUTCOME, values[4:], strict=True))
    outcome = {name: stored[name] for name in _PLAIN}
    outcome |= {
        name: json.loads(stored[name] or ("null" if name in ("content", "outcome") else "[]")) for name in _AS_JSON
    }
    metrics = _metrics([stored[name] for name in _METRICS])
    return Item(id=id, position=position, repeat=repeat, metrics=metrics, **case, **outcome)


# Writing.


async def create(db: Db, heading: Heading) -> Heading:
    """Store the heading unless its name is taken. Either way, the stored one is returned."""
    fields = dict(heading) | {"setup": json_text(heading.setup), "scorers": json_text(heading.scorers)}
    insert = f"INSERT INTO {{t}}_evaluations ({', '.join(fields)}) VALUES ({','.join('?' * len(fields))})"

    async def work(tapes: Tapes) -> Heading | None:
        await tapes.connection.fetch(f"{insert} ON CONFLICT (name) DO NOTHING", list(fields.values()))
        return (await _headings(tapes.connection, "WHERE name = ?", [heading.name]))[0]

    stored = await transact(db, work, None, write=True, locks=["evaluations"])
    assert stored is not None
    return stored


async def revise(
    db: Db, key: str, *, scorers: dict[str, str], repeats: int = 0, setup: Any = None, keep: Sequence[str] = ()
) -> None:
    """Add repeats and scorers. A scorer loses its scores if its fingerprint is another, unless it is to `keep` them."""

    async def work(connection: Connection) -> None:
        [old] = await _headings(connection, "WHERE key = ?", [key])
        await connection.execute_many(_ADD_ITEMS, [(repeat, key, 0) for repeat in range(old.repeats + 1, repeats + 1)])
        stale = [name for name, code in scorers.items() if old.scorers.get(name, code) != code and name not in keep]
        statement = "DELETE FROM {t}_eval_scores WHERE evaluation = ? AND coalesce(parent, scorer) = ?"
        await connection.execute_many(statement, [(key, name) for name in stale])
        values = [max(repeats, old.repeats), json_text(old.scorers | scorers), json_text(setup or old.setup), key]
        await connection.fetch("UPDATE {t}_evaluations SET repeats = ?, scorers = ?, setup = ? WHERE key = ?", values)

    await _write(db, key, work)


async def add_cases(db: Db, key: str, cases: Sequence[Case]) -> None:
    """Add the rows whose ids are new, with their items."""

    async def work(connection: Connection) -> None:
        known = set((await _ids_by_position(connection, key, [case.id for case in cases])).values())
        statement = "SELECT coalesce(max(position), 0) FROM {t}_eval_rows WHERE evaluation = ?"
        [(last,)] = await connection.fetch(statement, [key])
        [(repeats,)] = await connection.fetch("SELECT repeats FROM {t}_evaluations WHERE key = ?", [key])
        new = [case for case in cases if case.id not in known]
        await connection.execute_many(
            "INSERT INTO {t}_eval_rows (evaluation, position, id, input, target, state, data) VALUES (?,?,?,?,?,?,?)",
            [(key, position, *case) for position, case in enumerate(new, last + 1)],
        )
        await connection.execute_many(_ADD_ITEMS, [(repeat, key, last) for repeat in range(1, repeats + 1)])

    await _write(db, key, work)


async def save_results(db: Db, key: str, results: Sequence[Result]) -> None:
    """An answer is final: a slower process cannot put a failure in its place."""
    its = "evaluation = ? AND position = ? AND repeat = ?"
    update = (
        f"UPDATE {{t}}_eval_items SET {', '.join(f'{name} = ?' for name in _OUTCOME)} WHERE {its} AND cause IS NOT NULL"
    )
    forget = f"DELETE FROM {{t}}_eval_scores WHERE {its} AND coalesce(parent, scorer) = ?"
    add_score = """INSERT INTO {t}_eval_scores (evaluation, position, repeat, scorer, value, error, explanation, parent)
        VALUES (?,?,?,?,?,?,?,?) ON CONFLICT (evaluation, position, repeat, scorer) DO UPDATE SET
        value = excluded.value, error = excluded.error, explanation = excluded.explanation, parent = excluded.parent"""
    add_run = f"""INSERT INTO {{t}}_eval_runs (evaluation, position, repeat, run_id, role, {", ".join(_METRICS)})
        VALUES (?,?,?,?,?{",?" * len(_METRICS)}) ON CONFLICT (evaluation, position, repeat, run_id)
        DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _METRICS)}"""
    rows: dict[str, list[Sequence[object]]] = {update: [], forget: [], add_score: [], add_run: []}
    for item, scores, others in results:
        place = key, item.position, item.repeat
        rows[update].append((*_outcome(item), *place))
        rows[forget] += [(*place, scorer) for scorer in scores]
        rows[add_score] += [(*place, *score) for given in scores.values() for score in given]
        rows[add_run] += [(*place, run.run_id, run.role, *_amounts(run.metrics)) for run in others]

    async def work(connection: Connection) -> None:
        for statement, values in rows.items():
            await connection.execute_many(statement, values)

    await _write(db, key, work)


async def set_halted(db: Db, key: str, reason: str | None) -> None:
    statement = "UPDATE {t}_evaluations SET halted = ? WHERE key = ?"
    await _write(db, key, lambda connection: connection.execute_many(statement, [(reason, key)]))


def _outcome(item: Item) -> list[Any]:
    values: list[Any] = [item.run_id, item.session_id, item.status.value, item.cause, item.error]
    values += [json_text(getattr(item, name)) for name in _AS_JSON]
    return values + _amounts(item.metrics)


def _amounts(metrics: Metrics) -> list[Any]:
    values: list[Any] = []
    for spend in (metrics, metrics.reused):
        values += [*(int(getattr(spend, name)) for name in _COUNTS), spend.cost, float(spend.duration)]
    return values
