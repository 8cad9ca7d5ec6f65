"""The list of sessions, a session's turns with their trees of forks, and the few facts by which a run is shown."""

import time
from itertools import groupby

from starlette.exceptions import HTTPException

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus, Started
from teamtape.schema.outputs import RunOutput
from teamtape.stores import reading
from teamtape.stores.reading import Found, is_shown, run_or_raise, session_or_raise
from teamtape.stores.rows import LEASE_SECONDS, RunRow, SessionRow
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import Page, Query, snippet

_SESSIONS_A_PAGE = 40
_TURNS_A_PAGE = 20
_RUNS_A_PAGE = 12
"""Of one turn. A turn that was regenerated more often has pages of its own."""


async def sessions_view(tapes: Tapes, query: Query) -> Json:
    # An evaluation's sessions are reached from its own page.
    page, total = query.page(_SESSIONS_A_PAGE), await reading.count_sessions(tapes, evaluations=False)
    sessions = await reading.find_sessions(tapes, None, page.offset, page.size, evaluations=False, by_update=True)
    listed = [_about(session) | {"latest": await _latest(tapes, session)} for session in sessions]
    return {"page": page.of(total), "sessions": listed}


def _about(session: SessionRow) -> dict[str, Json]:
    info = reading.session_info(session)
    about = {"id": info.session_id, "user": info.user_id, "forked_from": info.forked_from_session_id}
    return about | info.model_dump(include={"turns", "updated_at"})


async def _latest(tapes: Tapes, session: SessionRow) -> Json:
    """Read from the index and one event, so that a list of sessions folds no run."""
    rows = await reading.rows_of_turns(tapes, session, session.turns, session.turns)
    if not rows:
        return None
    row = rows[-1]
    started = await tapes.first_event(row.session, row.top, row.top)
    assert isinstance(started, Started)
    status = await status_of(tapes, row, RunStatus(row.status))
    return {"id": row.run_id, "name": row.name, "status": status, "input": snippet(started.input)}


async def session_view(tapes: Tapes, query: Query) -> Json:
    """Turns, the latest first. With `turn`, only that one, and the pages are of its runs."""
    session = await session_or_raise(tapes, query.text("id"), None)
    if only := query.number("turn"):
        if only > session.turns:
            raise HTTPException(404, f"Session {session.session_id!r} has no turn {only}; its last is {session.turns}.")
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
    rows = await reading.rows_of_turns(tapes, session, first, last)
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
    """Sessions and runs by the start of their id."""
    wanted = query.text("q").strip()
    runs = await reading.runs_starting(tapes, split_id(wanted)[0], _SESSIONS_A_PAGE)
    return {
        "limit": _SESSIONS_A_PAGE,
        "sessions": await reading.sessions_starting(tapes, wanted, _SESSIONS_A_PAGE),
        "runs": [dict(zip(("id", "name", "session", "turn"), row, strict=True)) for row in runs],
    }


async def find_run(tapes: Tapes, run_id: str, session_id: str | None = None) -> Found:
    """A top run as its session shows it. A member's id finds its team's run."""
    return await run_or_raise(tapes, split_id(run_id)[0], session_id, None)


async def status_of(tapes: Tapes, row: RunRow, status: RunStatus) -> str:
    """The tape calls a run whose owner died `running`. Its lease tells the two apart."""
    if status is not RunStatus.running:
        return status.name
    renewed = await tapes.lease(row.owner) if row.owner else None
    return "running" if renewed and time.time() - renewed < LEASE_SECONDS else "interrupted"


async def summary(tapes: Tapes, found: Found, output: RunOutput) -> dict[str, Json]:
    return output.model_dump(include={"turn", "name", "stop_reason", "approved", "created_at", "metrics"}) | {
        "id": output.run_id,
        "session": output.session_id,
        "evaluation": found.row.batch,
        "status": await status_of(tapes, found.row, output.status),
        "input": snippet(output.input),
        "answer": snippet(output.content),
        "error": snippet(output.error),
        "fork": _fork(found.replay),
    }


def _fork(replay: ReplayedRuns) -> Json:
    if (fork := replay.top.fork) is None:
        return None
    about: dict[str, Json] = {
        "source": fork.source or fork.base,
        "steering": snippet(fork.steering),
        "corrected": list(fork.outputs),
        "rerun": list(fork.rerun),
    }
    for name, kind in dict.fromkeys((change.name, change.kind) for change in fork.changes if change.kind != "keep"):
        about["corrected" if kind == "correct" else "rerun"].append(name)
    return about | fork.model_dump(include={"mode", "message_index", "model"})
