"""Sessions, turns and runs, read by folding. It takes no protocol, no user code and no Ray."""

from collections.abc import Sequence
from itertools import groupby

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.errors import RunNotFoundError
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import RunOutput, Session, SessionInfo, SessionTurn, TeamRunOutput
from teamtape.stores.lookup import is_shown, no_run, run_or_raise
from teamtape.stores.rows import RUN_COLUMNS, SESSION_COLUMNS, RunRow, SessionRow
from teamtape.stores.scan import session_by_key
from teamtape.stores.sql import fetch_in
from teamtape.stores.tapes import Tapes

_SNAPSHOTS_AT_ONCE = 200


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
        if (where := session_id or await session_of_run(tapes, run_id)) is None:
            raise no_run(run_id, session_id)
        return (await run_or_raise(tapes, run_id, where, user_id))[2]
    except RunNotFoundError:
        return None


async def read_evaluated_run(tapes: Tapes, run_id: str) -> RunOutput | None:
    """An evaluation still sees its runs after their session was deleted."""
    run = await tapes.run(run_id)
    if run and run.batch and (session := await session_by_key(tapes.connection, run.session)):
        return output_of(ReplayedRuns(await tapes.snapshot(session, run)))
    return None


async def read_outputs(tapes: Tapes, wanted: Sequence[tuple[SessionRow, RunRow]]) -> list[RunOutput]:
    outputs = []
    for start in range(0, len(wanted), _SNAPSHOTS_AT_ONCE):
        some = wanted[start : start + _SNAPSHOTS_AT_ONCE]
        for (session, run), snapshot in zip(some, await tapes.snapshots(some), strict=True):
            if is_shown(session, run, replay := ReplayedRuns(snapshot)):
                outputs.append(output_of(replay))
    return outputs


async def _runs_of_turns(tapes: Tapes, session: SessionRow, first: int, last: int) -> list[RunOutput]:
    """Top runs, oldest first."""
    statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE session = ? AND turn >= ? AND turn <= ? AND top <= ?"
    rows = [
        RunRow.read(values)
        for part in session.reach()
        for values in await tapes.connection.fetch(statement, [part.key, first, min(last, part.turn), part.position])
    ]
    return await read_outputs(tapes, [(session, row) for row in sorted(rows, key=lambda row: row.top)])


def _with_members(run: RunOutput) -> list[RunOutput]:
    """The run, and the members' runs that it paid for."""
    members = run.member_responses if isinstance(run, TeamRunOutput) else []
    own = [member for member in members if member.parent_run_id == run.run_id]
    return [run, *(each.model_copy(deep=True) for member in own for each in _with_members(member))]


async def read_session(tapes: Tapes, session_id: str, user_id: str | None) -> Session | None:
    if (session := await tapes.session(session_id, user_id)) is None:
        return None
    runs = [each for run in await _runs_of_turns(tapes, session, 1, session.turns) for each in _with_members(run)]
    return Session(**dict(session_info(session)), session_state=session.current_state(), runs=runs)


async def read_turns(
    tapes: Tapes, session_id: str, user_id: str | None, offset: int, limit: int | None
) -> list[SessionTurn]:
    if (session := await tapes.session(session_id, user_id)) is None:
        return []
    first = 1 + (offset if offset >= 0 else max(0, session.turns + offset))
    last = session.turns if limit is None else min(session.turns, first + limit - 1)
    chosen = {row.turn: row.run_ids()[0] for row in await tapes.turns(session, last + 1, last - first + 1, first=first)}
    runs = sorted(await _runs_of_turns(tapes, session, first, last), key=lambda run: run.turn or 0)
    turns = []
    for number, group in groupby(runs, key=lambda run: run.turn or 0):
        attempts = list(group)
        current = next((run for run in attempts if run.run_id == chosen.get(number)), attempts[-1])
        others = [run for run in attempts if run is not current]
        turns.append(SessionTurn(number=number, input=current.input, current=current, alternatives=others))
    return turns


async def read_sessions(tapes: Tapes, user_id: str | None, offset: int, limit: int) -> list[SessionInfo]:
    mine, values = ("AND user_id = ?", [user_id]) if user_id is not None else ("", [])
    statement = f"SELECT {SESSION_COLUMNS} FROM {{t}}_sessions WHERE session_id IS NOT NULL {mine}"
    rows = await tapes.connection.fetch(f"{statement} ORDER BY key DESC LIMIT ? OFFSET ?", [*values, limit, offset])
    return [session_info(SessionRow(*row)) for row in rows]


async def find_runs(
    tapes: Tapes, status: RunStatus | None, user_id: str | None, name: str | None, offset: int, limit: int
) -> list[tuple[SessionRow, RunRow]]:
    """Top runs, newest first."""
    filters = {"status": status and status.value, "user_id": user_id, "name": name}
    tests = [f"{column} = ?" for column, value in filters.items() if value is not None]
    if status not in (None, RunStatus.completed):
        tests.append("status <> 'COMPLETED'")  # Spelt out, so that the partial index is used.
    tests.append("EXISTS (SELECT 1 FROM {t}_sessions s WHERE s.key = session AND s.session_id IS NOT NULL)")
    statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE {' AND '.join(tests)} ORDER BY created_at DESC, top DESC"
    values = [*(value for value in filters.values() if value is not None), limit, offset]
    runs = [RunRow.read(row) for row in await tapes.connection.fetch(f"{statement} LIMIT ? OFFSET ?", values)]
    statement = f"SELECT {SESSION_COLUMNS} FROM {{t}}_sessions WHERE key IN (...)"
    sessions = {
        row[0]: SessionRow(*row) for row in await fetch_in(tapes.connection, statement, {r.session for r in runs})
    }
    return [(sessions[run.session], run) for run in runs]


async def read_runs(
    tapes: Tapes, status: RunStatus | None, user_id: str | None, name: str | None, offset: int, limit: int
) -> list[RunOutput]:
    return await read_outputs(tapes, await find_runs(tapes, status, user_id, name, offset, limit))
