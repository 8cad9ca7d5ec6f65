"""Finding a run as a session shows it, and the history that a run sees."""

from collections.abc import AsyncIterator

from teamtape.core import transcript
from teamtape.core.budget import estimate_tokens
from teamtape.core.forks import is_follow_up
from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns, family
from teamtape.core.state import RunState
from teamtape.schema.chat import History, Message, Window
from teamtape.schema.errors import RunNotFoundError, SessionNotFoundError
from teamtape.schema.events import RunStatus
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes

UNDER_WAY = (RunStatus.running, RunStatus.paused)
MEMBER_LOOKBACK = 50
"""How many turns are searched for a member's own earlier runs."""
_PAGE = 16


async def session_or_raise(tapes: Tapes, session_id: str, user_id: str | None) -> SessionRow:
    if session := await tapes.session(session_id, user_id):
        return session
    raise no_session(session_id)


def no_session(session_id: str) -> SessionNotFoundError:
    return SessionNotFoundError(f"There is no session {session_id!r}.")


def no_run(run_id: str, session_id: str | None) -> RunNotFoundError:
    return RunNotFoundError(f"There is no run {run_id!r}" + (f" in session {session_id!r}." if session_id else "."))


def within_reach(session: SessionRow, run: RunRow) -> bool:
    return any(
        part.key == run.session and run.top <= part.position and run.turn <= part.turn for part in session.reach()
    )


def is_shown(session: SessionRow, run: RunRow, replay: ReplayedRuns) -> bool:
    """A forked session takes finished runs only."""
    return run.session == session.key or replay.top.status not in UNDER_WAY


async def run_or_raise(
    tapes: Tapes, run_id: str, session_id: str, user_id: str | None
) -> tuple[SessionRow, RunRow, ReplayedRuns]:
    session, run = await tapes.session(session_id, user_id), await tapes.run(split_id(run_id)[0])
    if session and run and within_reach(session, run):
        replay = ReplayedRuns(await tapes.snapshot(session, run))
        if is_shown(session, run, replay) and replay.find(run_id):
            return session, run, replay
    raise no_run(run_id, session_id)


async def history(
    tapes: Tapes,
    session: SessionRow,
    seen: tuple[int, int],
    window: Window,
    member: tuple[str, ReplayedRuns] | None = None,
) -> History:
    """The latest whole turns that fit the window, oldest first.

    `member` asks for a member's own runs in them: its name, and the tape of the top run that it works for.
    """
    kept: list[tuple[Message, ...]] = []
    tokens = 0
    async for run in _latest_runs(tapes, session, seen, min(_PAGE, window.runs or _PAGE), member):
        turn = transcript.turn_messages(run)
        if window.tokens is not None and (tokens := tokens + estimate_tokens(turn)) > window.tokens:
            break
        kept.append(turn)
        if len(kept) == window.runs:
            break
    return tuple(reversed(kept))


async def _latest_runs(
    tapes: Tapes, session: SessionRow, seen: tuple[int, int], page: int, member: tuple[str, ReplayedRuns] | None
) -> AsyncIterator[RunState]:
    if member is None:
        async for replay in _answers(tapes, session, seen, page, None):
            yield replay.top
        return
    name, current = member
    fork: RunState | None = current.top
    while fork and fork.prelude:  # A follow-up's members also remember the turns that it goes on from.
        if is_follow_up(fork.fork) and fork.base:
            for run in _runs_of(name, current, fork.base):
                yield run
        fork = fork.base
    async for replay in _answers(tapes, session, seen, page, MEMBER_LOOKBACK):
        for run in _runs_of(name, replay, replay.top):
            yield run


def _runs_of(member: str, replay: ReplayedRuns, top: RunState) -> list[RunState]:
    below = list(family(replay, top))[1:]
    return [run for run in reversed(below) if run.name == member and run.status is RunStatus.completed]


async def _answers(
    tapes: Tapes, session: SessionRow, seen: tuple[int, int], page: int, most: int | None
) -> AsyncIterator[ReplayedRuns]:
    """The runs that history keeps, latest first."""
    before, position = seen
    searched = 0
    while (most is None or searched < most) and (turns := await tapes.turns(session, before, page, position)):
        run_ids = [run_id for turn in turns for run_id in reversed(turn.run_ids())]
        await tapes.prefetch(run_ids=run_ids)
        rows = [row for run_id in run_ids if (row := await tapes.run(run_id))]
        for snapshot in await tapes.snapshots([(session, row) for row in rows]):
            yield ReplayedRuns(snapshot)
        before, searched = turns[-1].turn, searched + len(turns)
