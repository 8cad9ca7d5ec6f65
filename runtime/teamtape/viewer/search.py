"""The list of runs with its filters, and the inbox of those that wait for a person."""

from starlette.exceptions import HTTPException

from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus
from teamtape.stores.reading import Found, session_or_raise
from teamtape.stores.search import RunFilter, search_runs
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import Query
from teamtape.viewer.runs import requirement
from teamtape.viewer.sessions import summary

_RUNS_A_PAGE = 40


async def runs_view(tapes: Tapes, query: Query) -> Json:
    """`since` and `before` are seconds since 1970."""
    status, session = query.optional("status"), query.optional("session")
    if status and status not in RunStatus.__members__:
        raise HTTPException(400, f"status={status!r} must be one of {', '.join(RunStatus.__members__)}.")
    wanted = RunFilter(
        status=RunStatus[status] if status else None,
        user_id=query.optional("user"),
        name=query.optional("team"),
        session=(await session_or_raise(tapes, session, None)).key if session else None,
        since=query.number("since"),
        before=query.number("before"),
        text=query.optional("q") or "",
    )
    return await _listed(tapes, query, wanted)


async def inbox_view(tapes: Tapes, query: Query) -> Json:
    return await _listed(tapes, query, RunFilter(status=RunStatus.paused, evaluations=True))


async def _listed(tapes: Tapes, query: Query, wanted: RunFilter) -> Json:
    # Counting the matches would read them all. One more than a page tells whether there is another.
    page = query.page(_RUNS_A_PAGE)
    found = await search_runs(tapes, wanted, page.offset, page.size + 1)
    some, runs = found[: page.size], []
    for (session, row), snapshot in zip(some, await tapes.snapshots(some), strict=True):
        output = output_of(replay := ReplayedRuns(snapshot))
        about = await summary(tapes, Found(session, row, replay), output)
        runs.append(about | {"requirements": [requirement(each) for each in output.requirements]})
    return {
        "page": {"number": page.number, "count": page.number + (len(found) > page.size), "total": None},
        "runs": runs,
    }
