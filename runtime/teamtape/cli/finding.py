"""Runs and sessions by the start of their id, or the latest. These only read."""

import re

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


def place_of(db: Db) -> str:
    return str(db.db_file) if isinstance(db, SqliteDb) else repr(db)


def _ids(db: Db, noun: str, start: str) -> list[str]:
    """The one whose id is `start`, or else some of those whose ids begin so."""

    async def read(tapes: Tapes) -> list[str]:
        if await (reading.session_of_run(tapes, start) if noun == "run" else tapes.session(start)):
            return [start]
        if noun == "run":
            return [run_id for run_id, *_ in await reading.runs_starting(tapes, start, _LISTED + 1)]
        return await reading.sessions_starting(tapes, start, _LISTED + 1)

    return wait(transact(db, read, []))


def _completed(db: Db, noun: str, start: str) -> str:
    check_id(**{f"The {noun}'s id": start})
    found = _ids(db, noun, start)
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
    run_id = _completed(db, "run", top) + path
    if (run := db.get_run(run_id)) is None:
        raise UsageError(f"There is no run {run_id!r}.")
    return run


def find_session(db: Db, start: str | None) -> str:
    return find_run(db, None).session_id if start is None else _completed(db, "session", start)


def session_to_join(db: Db, given: str | None) -> str | None:
    """Any name starts a session, so only a generated id, as it is printed, is completed: `s1` never joins `s10`."""
    if given and re.fullmatch(r"[0-9a-f]{8}", given) and _ids(db, "session", f"{given}-"):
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

    async def read(tapes: Tapes) -> list[RunOutput]:
        session = None if session_id is None else await tapes.session(session_id)
        if session_id is not None and session is None:
            return []
        key = session.key if session else None
        rows = await reading.find_runs(tapes, status, user_id, team, 0, most, key, evaluations)
        return await reading.read_outputs(tapes, rows)

    return wait(transact(db, read, []))


def list_sessions(
    db: Db, most: int, user_id: str | None, evaluations: bool
) -> list[tuple[SessionInfo, RunOutput | None]]:
    """Newest first, each with the current run of its last turn."""

    async def read(tapes: Tapes) -> list[tuple[SessionInfo, RunOutput | None]]:
        listed = []
        for row in await reading.find_sessions(tapes, user_id or None, 0, most, evaluations):
            turns = await reading.read_turns(tapes, row.session_id or "", None, -1, 1)
            listed.append((reading.session_info(row), turns[0].current if turns else None))
        return listed

    return wait(transact(db, read, []))
