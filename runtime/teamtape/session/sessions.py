"""The requests that need no ownership."""

import json
from typing import Any

from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import unfinished
from teamtape.schema import events as ev, messages as m
from teamtape.schema.base import MAX_INPUT_CHARS, Json
from teamtape.schema.codec import json_text
from teamtape.schema.errors import OverloadedError, RunNotContinuableError
from teamtape.schema.events import RunStatus
from teamtape.session.appends import is_fenced, owned_rows, selection
from teamtape.session.busy import end_run, with_duration
from teamtape.session.opening import new_session_key
from teamtape.stores import drafts, history, reading
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes

_FORGET_LEASE_SECONDS = 3600


async def cancel(tapes: Tapes, request: m.Cancel, now: float) -> m.Done:
    session, row, replay = await reading.run_or_raise(tapes, request.run_id, request.session_id, request.user_id)
    if row.session != session.key or replay.top.status not in reading.UNDER_WAY:
        return m.Done(changed=False, snapshot=replay.snapshot)
    ended = unfinished("error", request.error) if request.error else unfinished("cancelled", "The caller cancelled it.")
    await end_run(tapes, session, row, [await with_duration(tapes, row, replay.top, ended, now)], now)
    return m.Done(snapshot=await tapes.snapshot(session, row))


async def send(tapes: Tapes, request: m.Send, now: float) -> m.Done:
    session, row, replay = await reading.run_or_raise(tapes, request.run_id, request.session_id, request.user_id)
    run, message = replay.top, request.message
    if message.id in run.inbox or message.id in run.taken:
        return m.Done()  # This request has come twice.
    if row.session != session.key or run.status not in reading.UNDER_WAY:
        return m.Done(changed=False)
    if len(message.text) + sum(len(each.text) for each in run.inbox.values()) > MAX_INPUT_CHARS:
        raise OverloadedError(f"More than {MAX_INPUT_CHARS:,} characters of messages would wait for run {run.run_id}.")
    await tapes.append(session, row, "", [message], now)
    return m.Done()


async def select(tapes: Tapes, request: m.Select, now: float) -> m.Done:
    session, row, replay = await reading.run_or_raise(tapes, request.run_id, request.session_id, request.user_id)
    ended = replay.top.ended
    if ended is None or ended.status is not RunStatus.completed:
        raise RunNotContinuableError(f"Run {row.run_id} is {replay.top.status.name}, so it has no answer to keep.")
    selected = await selection(tapes, session, row, ended, only=True)
    await tapes.append(session, None, "", [selected], now)
    return m.Done(snapshot=await tapes.snapshot(session, row), warnings=selected.warnings)


async def fork_session(tapes: Tapes, request: m.ForkSession, now: float) -> m.Done:
    source = await reading.session_or_raise(tapes, request.session_id, request.user_id)
    position, turn, state = source.position, source.turns, source.current_state()
    if request.up_to_run_id:
        _, row, replay = await reading.run_or_raise(tapes, request.up_to_run_id, request.session_id, request.user_id)
        if replay.top.status in reading.UNDER_WAY:
            raise RunNotContinuableError(
                f"Run {row.run_id} is still {replay.top.status.name}, so a fork cannot take it."
            )
        position, turn, run = replay.position(row.run_id), row.turn, replay.top
        state = run.session_state() if run.keeps_changes else json.loads(run.started.state)
    elif request.before_run_id:
        _, row, _ = await reading.run_or_raise(tapes, request.before_run_id, request.session_id, request.user_id)
        turn, (position, state) = row.turn - 1, await _before_turn(tapes, source, row.turn)
    if existing := await tapes.session(request.new_session_id):
        if existing.parent == source.key and not request.named:
            return m.Done(changed=False)  # This request has come twice.
        raise ValueError(f"There is already a session {request.new_session_id!r}.")
    lineage = tuple(
        part.model_copy(update={"position": min(part.position, position), "turn": min(part.turn, turn)})
        for part in source.reach()
    )
    opened = ev.SessionOpened(
        session_id=request.new_session_id, user_id=source.user_id, lineage=lineage, state=json_text(state)
    )
    tapes.open_session(new_session_key(), opened, now)
    return m.Done()


async def _before_turn(tapes: Tapes, session: SessionRow, number: int) -> tuple[int, dict[str, Json]]:
    """The session's position and state when the turn began."""
    row = (await reading.rows_of_turns(tapes, session, number, number))[0]
    first = ReplayedRuns(await tapes.snapshot(session, row)).top
    turn = first.started.turn
    assert turn is not None
    position, state = max(row.top - 1, turn.history[1]), first.starting_state()
    if not (turn.follows_up or turn.given):
        return position, state
    # The run started from more than the session had, so the turn before says what that was.
    answered = await tapes.turns(session, number, limit=1, position=position)
    last = await tapes.run(answered[0].run_ids()[-1]) if answered else None
    before = ReplayedRuns(await tapes.snapshot(session, last), until=position).top.session_state() if last else {}
    if turn.follows_up:
        return position, before
    own = {name: value for name, value in state.items() if name not in turn.given}
    return position, own | {name: before[name] for name in turn.given if name in before}


async def read_run(tapes: Tapes, request: m.ReadRun, now: float) -> m.Done:
    return m.Done(snapshot=await tapes.snapshot(*await owned_rows(tapes, request, request.run_id)))


async def read_history(tapes: Tapes, request: m.ReadHistory, now: float) -> m.HistoryRead:
    session, row = await owned_rows(tapes, request, request.run_id)
    replay = ReplayedRuns(await tapes.snapshot(session, row))
    own = await history.member_history(tapes, session, replay, request.run_id, request.name, request.window)
    return m.HistoryRead(history=own)


async def read_result(tapes: Tapes, request: m.ReadResult, now: float) -> m.ResultRead:
    session, row = await owned_rows(tapes, request, request.run_id)
    replay = ReplayedRuns(await tapes.snapshot(session, row))
    return m.ResultRead(text=await history.whole_result(tapes, session, replay, request.id))


async def renew(tapes: Tapes, request: m.Renew, now: float) -> m.Renewed:
    tapes.renew(request.owner, now)
    await tapes.flush(last=False)
    if request.released:
        await tapes.prefetch(run_ids=[run_id for run_id, _ in request.released])
        for run_id, epoch in request.released:
            if (row := await tapes.run(run_id)) and row.owner == request.owner and epoch in (0, row.epoch):
                await tapes.release(row)
    if request.first:
        await tapes.forget_leases(before=now - _FORGET_LEASE_SECONDS)
    watched = await drafts.watched_runs(tapes.connection, request.owner, now)
    return m.Renewed(cancelled=await tapes.cancelled_runs(request.owner), watched=watched)


async def _running(tapes: Tapes, request: m.AboutRuns[Any]) -> list[RunRow | None]:
    """The row of each run that is running."""
    await tapes.prefetch(run_ids=[run_id for _, run_id in request.runs])
    rows = [await tapes.run(run_id) for _, run_id in request.runs]
    return [row if row and row.status == RunStatus.running else None for row in rows]


async def watch(tapes: Tapes, request: m.Watch, now: float) -> m.Done:
    rows = [row for row in await _running(tapes, request) if row]
    for row in rows:
        if not row.watched:
            row.watched = True
            tapes.changed(row)
    await drafts.watch(tapes.connection, [row.run_id for row in rows], now + request.seconds)
    return m.Done()


async def publish(tapes: Tapes, request: m.Publish, now: float) -> m.Done:
    written = [
        (row.run_id, epoch << 32 | number, pieces)  # So that a later owner's rows come later.
        for row, (epoch, number, pieces) in zip(await _running(tapes, request), request.drafts, strict=True)
        if row and row.watched and not is_fenced(row, epoch)
    ]
    await drafts.store(tapes.connection, written)
    return m.Done()


async def drain(tapes: Tapes, request: m.Drain, now: float) -> m.Drained:
    waiting = []
    for row, call_id in zip(await _running(tapes, request), request.call_ids, strict=True):
        if row and row.command != call_id:
            waiting.append(call_id)
        elif row and not row.draining:
            row.draining = True
            tapes.changed(row)
    return m.Drained(waiting=tuple(waiting))
