"""A question that comes while other runs of its session are under way or paused."""

from teamtape.core.replay import ReplayedRuns, children
from teamtape.core.state import RunState, unfinished
from teamtape.schema import events as ev
from teamtape.schema.events import RunStatus
from teamtape.session.appends import selection
from teamtape.stores.rows import LEASE_SECONDS, RunRow, SessionRow
from teamtape.stores.tapes import Tapes


async def live_lease(tapes: Tapes, row: RunRow, now: float) -> float | None:
    """When the run's owner last renewed its lease, if that still holds."""
    renewed = await tapes.lease(row.owner) if row.owner and row.status == RunStatus.running else None
    return renewed if renewed is not None and now - renewed < LEASE_SECONDS else None


async def running_in(tapes: Tapes, session: SessionRow, before: RunRow | None = None) -> list[RunRow]:
    """Oldest first, and queued ones too. A paused run waits for a person, and holds up nobody."""
    rows = await tapes.under_way(session)
    return [row for row in rows if row.status == RunStatus.running and (before is None or row.top < before.top)]


async def end_run(tapes: Tapes, session: SessionRow, row: RunRow, events: list[ev.Event], now: float) -> None:
    """End a run over its owner's head."""
    await tapes.append(session, row, "", events, now)
    row.writer_record("").writer = ""


async def with_duration(tapes: Tapes, row: RunRow, run: RunState, ended: ev.Ended, now: float) -> ev.Ended:
    """The time since its last event counts only if its owner lives, and so was at work."""
    if (run.started.turn and run.started.turn.queued) or await live_lease(tapes, row, now) is None:
        return ended
    return ended.model_copy(update={"duration": round(run.duration + max(0, now - run.last_active), 4)})


async def interrupt(tapes: Tapes, session: SessionRow, row: RunRow, by: str, now: float) -> None:
    """Cancel it. Unless its turn has an answer, the session keeps its question, finished work and state."""
    run = (replay := ReplayedRuns(await tapes.snapshot(session, row))).top
    assert run.started.turn is not None
    ended = await with_duration(tapes, row, run, unfinished("cancelled", f"Run {by} interrupted it."), now)
    if set((await tapes.answers(session, row.turn)).values()) - {row.run_id}:
        await end_run(tapes, session, row, [ended], now)
        return
    kept = {"interrupted": True, "state": _changes_so_far(replay, run), "by": run.started.turn.previous}
    ended = ended.model_copy(update=kept)
    await end_run(tapes, session, row, [ended, await selection(tapes, session, row, ended)], now)


def _changes_so_far(replay: ReplayedRuns, run: RunState) -> ev.Delta:
    """As if each member had answered now, since history tells of their finished calls too. It changes the fold."""
    for step, child in children(replay, run):
        if step.outstanding:
            step.settle(ev.Answered(step=step.id, state=_changes_so_far(replay, child)))
    return run.changes()


async def keep_unanswered(tapes: Tapes, session: SessionRow, before: int, now: float) -> None:
    """Have history show each earlier turn that is paused, or whose owner has died, until it has an answer.

    One that has moved on since, as by a message, is selected again, so that no summary of it is used any more.
    """
    for row in await tapes.under_way(session):
        if row.turn >= before or await live_lease(tapes, row, now) is not None:
            continue
        shown = next(iter(await tapes.turns(session, row.turn + 1, limit=1, first=row.turn)), None)
        kept = shown.slots() if shown else {}
        if not kept or (shown and kept == {row.slot: row.run_id} and shown.position < await tapes.end_of(row)):
            answered = await tapes.turns(session, row.turn, limit=1)
            by = answered[0].member if answered else None
            await tapes.append(
                session, None, "", [ev.Selected(turn=row.turn, run_id=row.run_id, slot=row.slot, by=by)], now
            )
