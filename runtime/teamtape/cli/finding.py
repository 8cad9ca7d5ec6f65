"""Runs and sessions by the start of their id, or the latest. These only read."""

import re
from collections.abc import Sequence
from typing import Any

from teamtape.blocking import wait
from teamtape.cli.exits import UsageError
from teamtape.core.ids import split_id
from teamtape.schema.events import RunStatus
from teamtape.schema.names import check_id
from teamtape.schema.outputs import RunOutput, SessionInfo
from teamtape.stores import reading
from teamtape.stores.db import Db, SqliteDb, transact
from teamtape.stores.tapes import Tapes

_LISTED = 5
_RUNS = """SELECT r.run_id, s.session_id FROM {t}_runs r JOIN {t}_sessions s ON s.key = r.session
    WHERE s.session_id IS NOT NULL"""
_SESSIONS = "SELECT s.session_id FROM {t}_sessions s WHERE s.session_id IS NOT NULL"
_NO_EVALUATION = "NOT EXISTS (SELECT 1 FROM {t}_runs r WHERE r.session = s.key AND r.batch IS NOT NULL)"


def place_of(db: Db) -> str:
    return str(db.db_file) if isinstance(db, SqliteDb) else repr(db)


def _ids(db: Db, statement: str, values: Sequence[Any] = ()) -> list[str]:
    rows: list[Any] = wait(transact(db, lambda tapes: tapes.connection.fetch(statement, values), []))
    return [row[0] for row in rows]


def _completed(db: Db, noun: str, statement: str, column: str, start: str) -> str:
    check_id(**{f"The {noun}'s id": start})
    found = _ids(db, f"{statement} AND {column} = ?", [start]) or _ids(
        db, f"{statement} AND substr({column}, 1, {len(start)}) = ? LIMIT {_LISTED + 1}", [start]
    )
    if not found:
        advice = "Instructions go after -i." if noun == "run" and " " in start else f"See: teamtape {noun}s"
        raise UsageError(f"No {noun} in {place_of(db)} has an id that starts with {start!r}. {advice}")
    if len(found) > 1:
        some = ", ".join(sorted(found)[:_LISTED]) + ", and more" * (len(found) > _LISTED)
        raise UsageError(f"Several {noun}s have an id that starts with {start!r}: {some}.")
    return found[0]


def find_run(db: Db, start: str | None, team: str | None = None) -> RunOutput:
    """Without an id, the latest run of this team. An evaluation's runs are never taken unless they are named."""
    if start is None:
        if latest := list_runs(db, 1, team=team):
            return latest[0]
        whose = f" of {team}" if team else ""
        raise UsageError(f'{place_of(db)} has no run{whose} yet. Start one with: teamtape run "QUESTION"')
    top, path = split_id(start)
    run_id = _completed(db, "run", _RUNS, "r.run_id", top) + path
    if (run := db.get_run(run_id)) is None:
        raise UsageError(f"There is no run {run_id!r}.")
    return run


def find_session(db: Db, start: str | None) -> str:
    return (
        find_run(db, None).session_id if start is None else _completed(db, "session", _SESSIONS, "s.session_id", start)
    )


def session_to_join(db: Db, given: str | None) -> str | None:
    """Any name starts a session, so only a generated id, as it is printed, is completed: `s1` never joins `s10`."""
    if (
        given
        and re.fullmatch(r"[0-9a-f]{8}", given)
        and _ids(db, f"{_SESSIONS} AND s.session_id LIKE ?", [f"{given}-%"])
    ):
        return find_session(db, given)
    return given


def list_runs(
    db: Db,
    most: int,
    *,
    team: str | None = None,
    status: RunStatus | None = None,
    session_id: str | None = None,
    user_id: str | None = None,
    evaluations: bool = False,
) -> list[RunOutput]:
    """Top runs, newest first."""
    given = {"r.name": team, "r.status": status and status.value, "s.session_id": session_id, "r.user_id": user_id}
    filters = {column: value for column, value in given.items() if value is not None}
    tests = [_RUNS, *(f"{column} = ?" for column in filters), *([] if evaluations else ["r.batch IS NULL"])]
    statement = f"{' AND '.join(tests)} ORDER BY r.created_at DESC, r.top DESC LIMIT ?"

    async def read(tapes: Tapes) -> list[RunOutput]:
        ids = await tapes.connection.fetch(statement, [*filters.values(), most])
        await tapes.prefetch(run_ids=[row[0] for row in ids], session_ids=[row[1] for row in ids])
        rows = [(await tapes.session(session), await tapes.run(run)) for run, session in ids]
        return await reading.read_outputs(tapes, [(session, run) for session, run in rows if session and run])

    return wait(transact(db, read, []))


def list_sessions(
    db: Db, most: int, user_id: str | None, evaluations: bool
) -> list[tuple[SessionInfo, RunOutput | None]]:
    """Newest first, each with the current run of its last turn."""
    tests = [_SESSIONS, *(["s.user_id = ?"] if user_id else []), *([] if evaluations else [_NO_EVALUATION])]
    statement = f"{' AND '.join(tests)} ORDER BY s.key DESC LIMIT ?"

    async def read(tapes: Tapes) -> list[tuple[SessionInfo, RunOutput | None]]:
        listed = []
        for (session_id,) in await tapes.connection.fetch(statement, [*filter(None, [user_id]), most]):
            if row := await tapes.session(session_id):
                turns = await reading.read_turns(tapes, session_id, None, -1, 1)
                listed.append((reading.session_info(row), turns[0].current if turns else None))
        return listed

    return wait(transact(db, read, []))
