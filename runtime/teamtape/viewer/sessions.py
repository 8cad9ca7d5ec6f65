"""The list of sessions, a session's turns with their trees of forks, and the few facts by which a run is shown."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from starlette.exceptions import HTTPException

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.core.state import RunState
from teamtape.schema.base import Json
from teamtape.schema.events import ANSWERED, RunStatus
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.stores import reading
from teamtape.stores.reading import Found, is_shown, run_or_raise, session_or_raise, within_reach
from teamtape.stores.rows import LEASE_SECONDS, RunRow, SessionRow
from teamtape.stores.search import unanswered_runs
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
    latest, unanswered = await _latest(tapes, sessions), await unanswered_runs(tapes, [each.key for each in sessions])
    listed = []
    for session in sessions:
        found, others, about = latest.get(session.key), unanswered.get(session.key, Counter()), None
        if found:
            about = await summary(tapes, found, output_of(found.replay))
            others -= Counter([RunStatus(found.row.status)] if found.row.session == session.key else [])
        listed.append(
            _about(session) | {"latest": about, "others": {each.name: others[each] for each in sorted(others)}}
        )
    return {"page": page.of(total), "sessions": listed}


def _about(session: SessionRow) -> dict[str, Json]:
    info = reading.session_info(session)
    about = {"id": info.session_id, "user": info.user_id, "forked_from": info.forked_from_session_id}
    return about | info.model_dump(include={"turns", "updated_at"})


async def _latest(tapes: Tapes, sessions: list[SessionRow]) -> dict[int, Found]:
    """By session, the answer that history keeps for its last turn, or while there is none, the latest attempt."""
    wanted = []
    for session in sessions:
        if rows := await reading.rows_of_turns(tapes, session, session.turns, session.turns):
            kept = (await tapes.answers(session, session.turns)).values() if len(rows) > 1 else ()
            answers = [row for row in rows if row.run_id in kept and row.status in ANSWERED]
            wanted.append((session, (answers or rows)[-1]))
    snapshots = await tapes.snapshots(wanted)
    return {
        session.key: Found(session, row, ReplayedRuns(snapshot))
        for (session, row), snapshot in zip(wanted, snapshots, strict=True)
    }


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
    """Each turn with a page of its runs, counted from the latest. Without `page`: the latest, and those kept."""
    with_kept, page = page is None, page or Page(1, _RUNS_A_PAGE)
    rows = await reading.rows_of_turns(tapes, session, first, last)
    kept = {turn.turn: turn.run_ids() for turn in await tapes.turns(session, last + 1, _TURNS_A_PAGE, first=first)}
    turns = []
    for number, group in groupby(rows, key=lambda row: row.turn):
        attempts = list(group)
        some = attempts[::-1][page.offset : page.offset + page.size][::-1]
        if with_kept:
            some = [row for row in attempts if row in some or row.run_id in kept.get(number, ())]
        runs = []
        for row, snapshot in zip(some, await tapes.snapshots([(session, row) for row in some]), strict=True):
            if is_shown(session, row, replay := ReplayedRuns(snapshot)):
                about = await summary(tapes, Found(session, row, replay), output_of(replay))
                runs.append(about | {"kept": row.run_id in kept.get(number, ())})
        turns.append({"number": number, "total": len(attempts) - len(some) + len(runs), "runs": runs})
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
    status = await status_of(tapes, found.row, output.status)
    seconds = output.metrics.duration + unrecorded_seconds(found.replay.top, status)
    return output.model_dump(include={"turn", "name", "stop_reason", "approved", "created_at"}) | {
        "id": output.run_id,
        "session": output.session_id,
        "evaluation": found.row.batch,
        "user": output.user_id or found.row.user_id,
        "status": status,
        "failed_members": list(dict.fromkeys(_failed_members(output))),
        "metrics": output.metrics.model_dump() | {"duration": seconds},
        "input": snippet(output.input),
        "answer": snippet(output.content),
        "error": snippet(output.error),
        "fork": await _fork(tapes, found),
    }


def unrecorded_seconds(run: RunState, status: str) -> float:
    """The tape's clock stands still between events, as during a long tool call. `status` is the top run's."""
    return max(0, time.time() - run.last_active) if status == "running" and run.ended is None else 0


def _failed_members(run: RunOutput) -> Iterator[str]:
    for member in run.member_responses if isinstance(run, TeamRunOutput) else ():
        if member.status is RunStatus.error:
            yield member.name
        yield from _failed_members(member)


async def session_showing(tapes: Tapes, session: SessionRow, run_id: str) -> str | None:
    """This session, if it shows the run. None stands for the run's own, as when another evaluation's is forked."""
    row = await tapes.run(run_id)
    return session.session_id if row and within_reach(session, row) else None


async def _fork(tapes: Tapes, found: Found) -> Json:
    if (fork := found.replay.top.fork) is None:
        return None
    about: dict[str, Json] = {
        "source": fork.source or fork.base,
        "session": await session_showing(tapes, found.session, fork.source or fork.base),
        "steering": snippet(fork.steering),
        "corrected": list(fork.outputs),
        "rerun": list(fork.rerun),
    }
    for name, kind in dict.fromkeys((change.name, change.kind) for change in fork.changes if change.kind != "keep"):
        about["corrected" if kind == "correct" else "rerun"].append(name)
    return about | fork.model_dump(include={"mode", "message_index", "model"})
