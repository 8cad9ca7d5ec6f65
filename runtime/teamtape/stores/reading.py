"""Finding sessions, turns and runs, and reading them by folding. It takes no user code and no Ray."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.errors import RunNotFoundError, SessionNotFoundError
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import RunOutput, Session, SessionInfo, SessionTurn, TeamRunOutput
from teamtape.stores.rows import RUN_COLUMNS, SESSION_COLUMNS, RunRow, SessionRow
from teamtape.stores.tapes import Tapes, session_by_key, sessions_where

UNDER_WAY = (RunStatus.running, RunStatus.paused)
_SNAPSHOTS_AT_ONCE = 200


async def session_or_raise(tapes: Tapes, session_id: str, user_id: str | None) -> SessionRow:
    if session := await tapes.session(session_id, user_id):
        return session
    raise no_session(session_id)


def no_session(session_id: str) -> SessionNotFoundError:
    return SessionNotFoundError(f"There is no session {session_id!r}.")


def no_run(run_id: str, session_id: str | None) -> RunNotFoundError:
    return RunNotFoundError(f"There is no run {run_id!r}" + (f" in session {session_id!r}." if session_id else "."))


def within_reach(session: SessionRow, run: RunRow) -> bool:
    parts = [part for part in session.reach() if part.key == run.session]
    return any(run.top <= part.position and run.turn <= part.turn for part in parts)


def is_shown(session: SessionRow, run: RunRow, replay: ReplayedRuns) -> bool:
    """A forked session takes finished runs only."""
    return run.session == session.key or replay.top.status not in UNDER_WAY


class Found(NamedTuple):
    session: SessionRow
    row: RunRow
    replay: ReplayedRuns


async def run_or_raise(tapes: Tapes, run_id: str, session_id: str | None, user_id: str | None) -> Found:
    """Without a `session_id`, as the session in which it ran shows it."""
    where = session_id or await session_of_run(tapes, run_id)
    session, run = where and await tapes.session(where, user_id), await tapes.run(split_id(run_id)[0])
    if session and run and within_reach(session, run):
        replay = ReplayedRuns(await tapes.snapshot(session, run))
        if is_shown(session, run, replay) and replay.find(run_id):
            return Found(session, run, replay)
    raise no_run(run_id, session_id)


# Outputs.


def session_info(session: SessionRow) -> SessionInfo:
    return SessionInfo(
        session_id=session.session_id or "",
        user_id=session.user_id,
        created_at=session.created_at,
        updated_at=session.updated_at,
        turns=session.turns,
        forked_from_session_id=session.ancestors()[0].session_id if session.parent else None,
    )


async def session_of_run(tapes: Tapes, run_id: str) -> str | None:
    statement = "SELECT s.session_id FROM {t}_runs r JOIN {t}_sessions s ON s.key = r.session WHERE r.run_id = ?"
    rows = await tapes.connection.fetch(statement, [split_id(run_id)[0]])
    return rows[0][0] if rows else None


async def read_replay(tapes: Tapes, run_id: str, session_id: str | None, user_id: str | None) -> ReplayedRuns | None:
    try:
        return (await run_or_raise(tapes, run_id, session_id, user_id)).replay
    except RunNotFoundError:
        return None


async def read_evaluated_run(tapes: Tapes, run_id: str) -> ReplayedRuns | None:
    """An evaluation still sees its runs after their session was deleted."""
    run = await tapes.run(run_id)
    if run and run.batch and (session := await session_by_key(tapes.connection, run.session)):
        return ReplayedRuns(await tapes.snapshot(session, run))
    return None


async def read_outputs(tapes: Tapes, wanted: Sequence[tuple[SessionRow, RunRow]]) -> list[RunOutput]:
    outputs = []
    for start in range(0, len(wanted), _SNAPSHOTS_AT_ONCE):
        some = wanted[start : start + _SNAPSHOTS_AT_ONCE]
        for (session, run), snapshot in zip(some, await tapes.snapshots(some), strict=True):
            if is_shown(session, run, replay := ReplayedRuns(snapshot)):
                outputs.append(output_of(replay))
    return outputs


async def rows_of_turns(tapes: Tapes, session: SessionRow, first: int, last: int) -> list[RunRow]:
    """Top runs, by turn and then oldest first."""
    statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE session = ? AND turn >= ? AND turn <= ? AND top <= ?"
    rows = [
        RunRow.read(values)
        for part in session.reach()
        for values in await tapes.connection.fetch(statement, [part.key, first, min(last, part.turn), part.position])
    ]
    return sorted(rows, key=lambda row: (row.turn, row.top))


def _with_members(run: RunOutput) -> list[RunOutput]:
    """The run, and the members' runs that it paid for."""
    members = run.member_responses if isinstance(run, TeamRunOutput) else []
    own = [member for member in members if member.parent_run_id == run.run_id]
    return [run, *(each.model_copy(deep=True) for member in own for each in _with_members(member))]


async def read_session(tapes: Tapes, session_id: str, user_id: str | None) -> Session | None:
    if (session := await tapes.session(session_id, user_id)) is None:
        return None
    rows = sorted(await rows_of_turns(tapes, session, 1, session.turns), key=lambda row: row.top)
    runs = [each for run in await read_outputs(tapes, [(session, row) for row in rows]) for each in _with_members(run)]
    return Session(**dict(session_info(session)), session_state=session.current_state(), runs=runs)


async def read_turns(
    tapes: Tapes, session_id: str, user_id: str | None, offset: int, limit: int | None
) -> list[SessionTurn]:
    if (session := await tapes.session(session_id, user_id)) is None:
        return []
    first = 1 + (offset if offset >= 0 else max(0, session.turns + offset))
    last = session.turns if limit is None else min(session.turns, first + limit - 1)
    chosen = {row.turn: row.run_ids()[0] for row in await tapes.turns(session, last + 1, last - first + 1, first=first)}
    runs = await read_outputs(tapes, [(session, row) for row in await rows_of_turns(tapes, session, first, last)])
    turns = []
    for number, group in groupby(runs, key=lambda run: run.turn or 0):
        attempts = list(group)
        answers = (run for run in attempts if run.run_id == chosen.get(number) and run.status is RunStatus.completed)
        current = next(answers, attempts[-1])
        others = [run for run in attempts if run is not current]
        turns.append(SessionTurn(number=number, input=current.input, current=current, alternatives=others))
    return turns


# Lists.


def _listed_sessions(evaluations: bool) -> str:
    """An evaluation opens a session for each item, which would bury the others."""
    evaluated = "SELECT 1 FROM {t}_runs r WHERE r.session = s.key AND r.turn = 1 AND r.batch IS NOT NULL"
    living = "FROM {t}_sessions s WHERE session_id IS NOT NULL"
    return living if evaluations else f"{living} AND NOT EXISTS ({evaluated})"


async def count_sessions(tapes: Tapes, evaluations: bool) -> int:
    return int((await tapes.connection.fetch(f"SELECT count(*) {_listed_sessions(evaluations)}"))[0][0])


async def find_sessions(
    tapes: Tapes, user_id: str | None, offset: int, limit: int, evaluations: bool = True, by_update: bool = False
) -> list[SessionRow]:
    """Newest first, or the latest updated first."""
    mine, values = ("AND user_id = ?", [user_id]) if user_id is not None else ("", [])
    order = "updated_at DESC, key DESC" if by_update else "key DESC"
    statement = f"SELECT {SESSION_COLUMNS} {_listed_sessions(evaluations)} {mine} ORDER BY {order} LIMIT ? OFFSET ?"
    return [SessionRow(*row) for row in await tapes.connection.fetch(statement, [*values, limit, offset])]


async def find_runs(
    tapes: Tapes, offset: int, limit: int, status: RunStatus | None, evaluations: bool = True, **columns: object
) -> list[tuple[SessionRow, RunRow]]:
    """Top runs, newest first, that have these values in these columns. None stands for any."""
    filters = {"status": status and status.value, **columns}
    tests = [f"{column} = ?" for column, value in filters.items() if value is not None]
    if not evaluations:
        tests.append("batch IS NULL")
    if status not in (None, RunStatus.completed):
        tests.append("status <> 'COMPLETED'")  # Spelt out, so that the partial index is used.
    tests.append("EXISTS (SELECT 1 FROM {t}_sessions s WHERE s.key = session AND s.session_id IS NOT NULL)")
    statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE {' AND '.join(tests)} ORDER BY created_at DESC, top DESC"
    values = [*(value for value in filters.values() if value is not None), limit, offset]
    runs = [RunRow.read(row) for row in await tapes.connection.fetch(f"{statement} LIMIT ? OFFSET ?", values)]
    sessions = {row.key: row for row in await sessions_where(tapes.connection, "key", {run.session for run in runs})}
    return [(sessions[run.session], run) for run in runs]


async def find_abandoned(tapes: Tapes, name: str, renewed_before: float, limit: int) -> list[tuple[str, str]]:
    """The session and id of this name's running runs that have no living owner, oldest first. No evaluation's."""
    statement = """SELECT s.session_id, r.run_id FROM {t}_runs r JOIN {t}_sessions s ON s.key = r.session
        WHERE r.status = 'RUNNING' AND r.status <> 'COMPLETED' AND r.name = ? AND r.batch IS NULL
        AND s.session_id IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM {t}_leases l WHERE l.owner = r.owner AND l.renewed_at > ?)
        ORDER BY r.created_at LIMIT ?"""
    return list(map(tuple, await tapes.connection.fetch(statement, [name, renewed_before, limit])))


async def sessions_starting(tapes: Tapes, start: str, limit: int) -> list[str]:
    """By the start of their id. LIKE would need escapes, and differs between the databases."""
    statement = "SELECT session_id FROM {t}_sessions WHERE substr(session_id, 1, ?) = ? ORDER BY session_id LIMIT ?"
    return [row[0] for row in await tapes.connection.fetch(statement, [len(start), start, limit])]


async def runs_starting(tapes: Tapes, start: str, limit: int) -> list[tuple[str, str, str, int]]:
    """By the start of their id: each top run's id, name, session and turn."""
    statement = """SELECT r.run_id, r.name, s.session_id, r.turn FROM {t}_runs r JOIN {t}_sessions s
        ON s.key = r.session WHERE substr(r.run_id, 1, ?) = ? AND s.session_id IS NOT NULL ORDER BY r.run_id LIMIT ?"""
    return await tapes.connection.fetch(statement, [len(start), start, limit])
