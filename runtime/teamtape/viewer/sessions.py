"""The list of sessions, and a session's turns with their trees of forks."""

from itertools import groupby

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus, Started
from teamtape.stores.lookup import is_shown, session_or_raise
from teamtape.stores.rows import RUN_COLUMNS, SESSION_COLUMNS, RunRow, SessionRow
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import NotFound, Page, Query, snippet
from teamtape.viewer.summaries import Found, status_of, summary

_SESSIONS_A_PAGE = 40
_TURNS_A_PAGE = 20
_RUNS_A_PAGE = 12
"""Of one turn. A turn that was regenerated more often has pages of its own."""

# An evaluation opens a session for each item. Those are reached from its own page.
_LISTED = """FROM {t}_sessions s WHERE session_id IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM {t}_runs r WHERE r.session = s.key AND r.turn = 1 AND r.batch IS NOT NULL)"""


async def sessions_view(tapes: Tapes, query: Query) -> Json:
    page, fetch = query.page(_SESSIONS_A_PAGE), tapes.connection.fetch
    [(total,)] = await fetch(f"SELECT count(*) {_LISTED}")
    statement = f"SELECT {SESSION_COLUMNS} {_LISTED} ORDER BY updated_at DESC, key DESC LIMIT ? OFFSET ?"
    sessions = [SessionRow(*row) for row in await fetch(statement, [page.size, page.offset])]
    listed = [_about(session) | {"latest": await _latest(tapes, session)} for session in sessions]
    return {"page": page.of(total), "sessions": listed}


def _about(session: SessionRow) -> dict[str, Json]:
    return {
        "id": session.session_id,
        "user": session.user_id,
        "turns": session.turns,
        "updated_at": session.updated_at,
        "forked_from": session.ancestors()[0].session_id if session.parent else None,
    }


async def _latest(tapes: Tapes, session: SessionRow) -> Json:
    """Read from the index and one event, so that a list of sessions folds no run."""
    rows = await _rows_of_turns(tapes, session, session.turns, session.turns)
    if not rows:
        return None
    row = rows[-1]
    started = await tapes.first_event(row.session, row.top, row.top)
    assert isinstance(started, Started)
    status = await status_of(tapes, row, RunStatus(row.status))
    return {"id": row.run_id, "name": row.name, "status": status, "input": snippet(started.input)}


async def _rows_of_turns(tapes: Tapes, session: SessionRow, first: int, last: int) -> list[RunRow]:
    statement = f"SELECT {RUN_COLUMNS} FROM {{t}}_runs WHERE session = ? AND turn >= ? AND turn <= ? AND top <= ?"
    rows = [
        RunRow.read(values)
        for part in session.reach()
        for values in await tapes.connection.fetch(statement, [part.key, first, min(last, part.turn), part.position])
    ]
    return sorted(rows, key=lambda row: (row.turn, row.top))


async def session_view(tapes: Tapes, query: Query) -> Json:
    """Turns, the latest first. With `turn`, only that one, and the pages are of its runs."""
    session = await session_or_raise(tapes, query.text("id"), None)
    if only := query.number("turn"):
        if only > session.turns:
            raise NotFound(f"Session {session.session_id!r} has no turn {only}; its last is {session.turns}.")
        page = query.page(_RUNS_A_PAGE)
        turns = await read_turns(tapes, session, only, only, page)
        return _about(session) | {"page": page.of(turns[0]["total"] if turns else 0), "listed": turns}
    page = query.page(_TURNS_A_PAGE)
    last = session.turns - page.offset
    turns = await read_turns(tapes, session, last - page.size + 1, last)
    return _about(session) | {"page": page.of(session.turns), "listed": turns[::-1]}


async def read_turns(tapes: Tapes, session: SessionRow, first: int, last: int, page: Page | None = None) -> list[Json]:
    """Each turn with a page of its runs, counted from the latest."""
    page = page or Page(1, _RUNS_A_PAGE)
    rows = await _rows_of_turns(tapes, session, first, last)
    kept = {turn.turn: turn.run_ids() for turn in await tapes.turns(session, last + 1, _TURNS_A_PAGE, first=first)}
    turns = []
    for number, group in groupby(rows, key=lambda row: row.turn):
        attempts = list(group)
        some = attempts[::-1][page.offset : page.offset + page.size][::-1]
        runs = []
        for row, snapshot in zip(some, await tapes.snapshots([(session, row) for row in some]), strict=True):
            if is_shown(session, row, replay := ReplayedRuns(snapshot)):
                about = await summary(tapes, Found(session, row, replay), output_of(replay))
                runs.append(about | {"kept": row.run_id in kept.get(number, ())})
        turns.append({"number": number, "total": len(attempts), "runs": runs})
    return turns


async def find_view(tapes: Tapes, query: Query) -> Json:
    """Sessions and runs by the start of their id. LIKE would need escapes, and differs between the databases."""
    wanted, fetch = query.text("q").strip(), tapes.connection.fetch
    statement = "SELECT session_id FROM {t}_sessions WHERE substr(session_id, 1, ?) = ? ORDER BY session_id LIMIT ?"
    sessions = await fetch(statement, [len(wanted), wanted, _SESSIONS_A_PAGE])
    top = split_id(wanted)[0]
    statement = """SELECT r.run_id, r.name, s.session_id, r.turn FROM {t}_runs r JOIN {t}_sessions s
        ON s.key = r.session WHERE substr(r.run_id, 1, ?) = ? AND s.session_id IS NOT NULL ORDER BY r.run_id LIMIT ?"""
    runs = await fetch(statement, [len(top), top, _SESSIONS_A_PAGE])
    return {
        "limit": _SESSIONS_A_PAGE,
        "sessions": [row[0] for row in sessions],
        "runs": [dict(zip(("id", "name", "session", "turn"), row, strict=True)) for row in runs],
    }
