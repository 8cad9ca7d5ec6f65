"""Finding runs by their status, user, team, time and text."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from teamtape.schema.codec import decode_stored
from teamtape.schema.events import RunStatus
from teamtape.stores.rows import RUN_COLUMNS, RunRow, SessionRow
from teamtape.stores.sql import fetch_in
from teamtape.stores.tapes import PAGE, Tapes, sessions_where
from teamtape.stores.words import words_of

_COLUMNS = f"r.{RUN_COLUMNS.replace(', ', ', r.')}"
_MOST_WORDS, _LONGEST_TEXT = 20, 1000
_LIVING = "(SELECT s.session_id FROM {t}_sessions s WHERE s.key = r.session) IS NOT NULL"
_HAS_WORD = "(w.question LIKE ? ESCAPE '!' OR w.answer LIKE ? ESCAPE '!')"


class RunFilter(NamedTuple):
    """None stands for any."""

    status: RunStatus | None = None
    user_id: str | None = None
    name: str | None = None
    session: int | None = None
    since: float | None = None
    before: float | None = None
    text: str = ""
    """Each of its words must be somewhere in the question or the answer, in any case. A replaced run matches only if
    `status` asks for those."""
    evaluations: bool = False


async def search_runs(tapes: Tapes, wanted: RunFilter, offset: int, limit: int) -> list[tuple[SessionRow, RunRow]]:
    """Top runs, newest first."""
    if words := wanted.text[:_LONGEST_TEXT].casefold().split()[:_MOST_WORDS]:
        runs = (await _with_words(tapes, wanted, words, offset + limit))[offset : offset + limit]
    else:
        tests, values = _tests(wanted)
        statement = f"SELECT {_COLUMNS} FROM {{t}}_runs r WHERE {_in_order([*tests, _LIVING])} LIMIT ? OFFSET ?"
        runs = [RunRow.read(row) for row in await tapes.connection.fetch(statement, [*values, limit, offset])]
    sessions = {row.key: row for row in await sessions_where(tapes.connection, "key", {run.session for run in runs})}
    return [(sessions[run.session], run) for run in runs]


def _tests(wanted: RunFilter) -> tuple[list[str], list[object]]:
    given = {
        "r.status = ?": wanted.status and wanted.status.value,
        "r.user_id = ?": wanted.user_id,
        "r.name = ?": wanted.name,
        "r.session = ?": wanted.session,
        "r.created_at >= ?": wanted.since,
        "r.created_at < ?": wanted.before,
    }
    tests = [test for test, value in given.items() if value is not None]
    if not wanted.evaluations:
        tests.append("r.batch IS NULL")
    if wanted.status not in (None, RunStatus.completed):
        tests.append("r.status <> 'COMPLETED'")  # Spelt out, so that the partial index is used.
    return tests, [value for value in given.values() if value is not None]


def _in_order(tests: list[str]) -> str:
    return f"{' AND '.join(tests)} ORDER BY r.created_at DESC, r.top DESC, r.session DESC"


async def _with_words(tapes: Tapes, wanted: RunFilter, words: list[str], count: int) -> list[RunRow]:
    """Runs that the index lacks are read from their events: those of format 1, and those that were once replaced."""
    tests, values = _tests(wanted)
    if wanted.status is None:
        tests.append("r.status <> 'REGENERATED'")
    if tapes.connection.format > 1:
        source = "w.question IS NULL FROM {t}_runs r LEFT JOIN {t}_words w ON w.session = r.session AND w.top = r.top"
        # A deleted session has no words, which saves looking up the session of every run.
        tests.append(f"(w.question IS NULL AND {_LIVING} OR {' AND '.join([_HAS_WORD] * len(words))})")
        values += ["%" + re.sub("[!%_]", r"!\g<0>", word) + "%" for word in words for _ in range(2)]
    else:
        source = "TRUE FROM {t}_runs r"
        tests.append(_LIVING)
    tests.append("r.created_at <= ? AND (r.created_at, r.top, r.session) < (?, ?, ?)")
    statement = f"SELECT {_COLUMNS}, {source} WHERE {_in_order(tests)} LIMIT ?"
    found, after, size = list[RunRow](), (float("inf"), 0, 0), min(count, PAGE)
    while len(found) < count:
        rows = await tapes.connection.fetch(statement, [*values, after[0], *after, size])
        runs = [RunRow.read(tuple(row)[:-1]) for row in rows]
        texts = await _read_words(tapes, [row[0] for row in rows if row[-1]])
        found += [run for run in runs if run.run_id not in texts or all(word in texts[run.run_id] for word in words)]
        if len(rows) < size:
            break
        after, size = (runs[-1].created_at, runs[-1].top, runs[-1].session), PAGE
    return found


async def _read_words(tapes: Tapes, run_ids: Sequence[str]) -> dict[str, str]:
    statement = """SELECT r.run_id, e.session, e.position, e.data FROM {t}_runs r
        JOIN {t}_events e ON e.session = r.session AND e.top = r.top WHERE e.path = '' AND r.run_id IN (...)"""
    rows = sorted(await fetch_in(tapes.connection, statement, run_ids), key=lambda row: row[2])
    said: dict[str, dict[str, str]] = {run_id: {} for run_id in run_ids}
    for (run_id, session, position, _), data in zip(rows, await tapes.whole([row[3] for row in rows]), strict=True):
        for event in decode_stored(data, position, session):
            said[run_id] |= words_of(event)
    return {run_id: " ".join(parts.values()) for run_id, parts in said.items()}


async def unanswered_runs(tapes: Tapes, sessions: Sequence[int]) -> dict[int, Counter[RunStatus]]:
    """By session, how many of its own runs are under way, or ended in an error or at a limit."""
    statement = """SELECT session, status, count(*) FROM {t}_runs
        WHERE session IN (...) AND status NOT IN ('COMPLETED', 'REGENERATED', 'CANCELLED') GROUP BY session, status"""
    counts = defaultdict[int, Counter[RunStatus]](Counter)
    for session, status, count in await fetch_in(tapes.connection, statement, sessions):
        counts[session][RunStatus(status)] = count
    return counts
