"""Reading a run's history: the runs before it, latest first, as they stood when it began."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from teamtape.core import transcript
from teamtape.core.forks import follow_up_behind
from teamtape.core.history import TOP, HistoryBuilder, runs_of
from teamtape.core.replay import ReplayedRuns, family
from teamtape.core.state import RunState, StepState
from teamtape.schema.chat import Window
from teamtape.schema.errors import StorageError
from teamtape.schema.events import Turn
from teamtape.schema.history import NO_HISTORY, History
from teamtape.stores.reading import is_shown
from teamtape.stores.rows import SessionRow
from teamtape.stores.tapes import Tapes

LOOKBACK = 50
"""How many turns are searched for a member's own runs, or for a long result."""
_PAGE = 16
_RUNS_PER_ANSWER = 1000
"""Where history keeps several answers to a turn, a member's runs for each have keys of their own."""


class _Earlier(NamedTuple):
    replay: ReplayedRuns
    top: RunState
    turn: Turn
    order: int
    """Among the runs that history shows for its turn."""
    followed: bool
    """The reader follows it up, and so has the very history that it had."""


async def history(
    tapes: Tapes, session: SessionRow, turn: Turn, window: Window | None, replay: ReplayedRuns | None
) -> History:
    """A top run's. Without a window that is only what it follows up, for which it needs its own `replay`."""
    if window is None and not turn.follows_up:
        return NO_HISTORY
    builder = HistoryBuilder(window or Window())
    page = min(_PAGE, window.runs or _PAGE) if window else 0
    async for each in _earlier(tapes, session, turn, replay, page):
        wanted = builder.summary is None and (window is None or window.summaries)
        compaction = await _holding(tapes, session, turn, window, each, each.top) if wanted else None
        if not builder.add(each.replay, each.top, (each.turn.number, TOP + each.order), compaction):
            break
    return builder.build()


async def member_history(
    tapes: Tapes, session: SessionRow, replay: ReplayedRuns, run_id: str, name: str, window: Window
) -> History:
    """A member's own runs. Those of the present turn do not count against the window's number of runs."""
    builder, turn = HistoryBuilder(window), _turn_of(replay.top)

    async def add(each: _Earlier, before: str | None = None) -> bool:
        for index, run in reversed(runs_of(name, each.replay, each.top, before)):
            wanted = builder.summary is None and window.summaries
            compaction = await _holding(tapes, session, turn, window, each, run) if wanted else None
            key = (each.turn.number, each.order * _RUNS_PER_ANSWER + index)
            if not builder.add(each.replay, run, key, compaction, counts=before is None):
                return False
        return True

    if await add(_Earlier(replay, replay.top, turn, 0, followed=True), run_id):
        searched = 0
        async for each in _earlier(tapes, session, turn, replay, _PAGE):
            # A summary may lie any distance back.
            if not await add(each) or ((searched := searched + 1) >= LOOKBACK and not window.summaries):
                break
    return builder.build()


async def whole_result(tapes: Tapes, session: SessionRow, replay: ReplayedRuns, name: str) -> str | None:
    def held_by(replay: ReplayedRuns, top: RunState) -> str | None:
        return next(filter(None, (transcript.whole_result(run, name) for run in family(replay, top))), None)

    if found := held_by(replay, replay.top):
        return found
    searched = 0
    async for each in _earlier(tapes, session, _turn_of(replay.top), replay, _PAGE):
        if (found := held_by(each.replay, each.top)) or (searched := searched + 1) >= LOOKBACK:
            break
    return found


async def _holding(
    tapes: Tapes, session: SessionRow, reader: Turn, window: Window | None, each: _Earlier, run: RunState
) -> StepState | None:
    """The run's summary, unless it is of another conversation than the reader's, as after an edit of an old turn."""
    compaction, then = run.compaction, run.definition.window
    saw_enough = then == window or (window is not None and then == Window(summaries=True))
    if compaction is None or compaction.covers is None or not saw_enough:
        return None
    if each.followed:
        return compaction
    if each.turn.follows_up:
        return None
    covered = min(compaction.covers.through[0], each.turn.number - 1)
    return None if await tapes.has_changed(session, covered, each.turn.history[1], reader.history[1]) else compaction


def _turn_of(top: RunState) -> Turn:
    assert top.started.turn is not None
    return top.started.turn


async def _earlier(
    tapes: Tapes, session: SessionRow, turn: Turn, replay: ReplayedRuns | None, page: int
) -> AsyncIterator[_Earlier]:
    """The runs that it follows up, and then, a `page` of turns at a time, those that the session's history keeps."""
    if replay and turn.follows_up:
        run = replay.top
        while fork := follow_up_behind(run):
            if fork.base not in replay.rows:
                if (row := await tapes.run(fork.base)) is None:
                    raise StorageError(f"Run {fork.base} is missing, though run {run.run_id} follows it up.")
                replay = ReplayedRuns(await tapes.snapshot(session, row))
            run = replay.run(fork.base, fork.position)
            yield _Earlier(replay, run, _turn_of(run), 0, followed=True)
    before, position = turn.history
    began_here = not session.parent or position > session.ancestors()[0].position
    while page and (turns := await tapes.turns(session, before, page, position)):
        shown = [(index, run_id) for row in turns for index, run_id in reversed(list(enumerate(row.run_ids())))]
        await tapes.prefetch(run_ids=[run_id for _, run_id in shown])
        rows = [(index, row) for index, run_id in shown if (row := await tapes.run(run_id))]
        snapshots = await tapes.snapshots([(session, row) for _, row in rows])
        for (index, row), snapshot in zip(rows, snapshots, strict=True):
            found = ReplayedRuns(snapshot, until=position)
            if not began_here or is_shown(session, row, found):
                yield _Earlier(found, found.top, _turn_of(found.top), index, followed=False)
        before = turns[-1].turn
