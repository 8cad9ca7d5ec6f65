"""The requests that need no ownership."""

import json

from teamtape.core.library import Library
from teamtape.core.state import unfinished
from teamtape.engine.keeper.answers import selection
from teamtape.engine.keeper.appends import owned_rows
from teamtape.engine.keeper.opening import end_run, new_session_key
from teamtape.schema import events as ev
from teamtape.schema.codec import json_text
from teamtape.schema.errors import RunNotContinuableError
from teamtape.schema.events import RunStatus
from teamtape.schema.mail import Cancel, Done, ForkSession, Read, Recall, Recalled, Renew, Renewed, Select
from teamtape.stores import lookup
from teamtape.stores.tapes import Tapes

_FORGET_LEASE_SECONDS = 3600


async def cancel(tapes: Tapes, request: Cancel, now: float) -> Done:
    session, row, library = await lookup.run_or_raise(tapes, request.run_id, request.session_id, request.user_id)
    if row.session != session.key or library.top.status not in lookup.UNDER_WAY:
        return Done(changed=False, bundle=library.bundle)
    ended = unfinished("error", request.error) if request.error else unfinished("cancelled", "The caller cancelled it.")
    await end_run(tapes, session, row, ended, now)
    return Done(bundle=await tapes.bundle(session, row))


async def select(tapes: Tapes, request: Select, now: float) -> Done:
    session, row, library = await lookup.run_or_raise(tapes, request.run_id, request.session_id, request.user_id)
    ended = library.top.ended
    if ended is None or ended.status is not RunStatus.completed:
        raise RunNotContinuableError(f"Run {row.run_id} is {library.top.status.name}, so it has no answer to keep.")
    selected = await selection(tapes, session, row, ended, only=True)
    await tapes.append(session, None, "", [selected], now)
    return Done(bundle=await tapes.bundle(session, row), warnings=selected.warnings)


async def fork_session(tapes: Tapes, request: ForkSession, now: float) -> Done:
    source = await lookup.session_or_raise(tapes, request.session_id, request.user_id)
    position, turn, state = source.position, source.turns, source.current_state()
    if request.up_to_run_id:
        _, row, library = await lookup.run_or_raise(tapes, request.up_to_run_id, request.session_id, request.user_id)
        if library.top.status in lookup.UNDER_WAY:
            raise RunNotContinuableError(
                f"Run {row.run_id} is still {library.top.status.name}, so a fork cannot take it."
            )
        position, turn, run = library.position(row.run_id), row.turn, library.top
        # Only a completed run's changes are the session's.
        state = run.session_state() if run.status is RunStatus.completed else json.loads(run.started.state)
    if existing := await tapes.session(request.new_session_id):
        if existing.parent == source.key and not request.named:
            return Done(changed=False)  # This request has come twice.
        raise ValueError(f"There is already a session {request.new_session_id!r}.")
    lineage = tuple(
        part.model_copy(update={"position": min(part.position, position), "turn": min(part.turn, turn)})
        for part in source.reach()
    )
    opened = ev.SessionOpened(
        session_id=request.new_session_id, user_id=source.user_id, lineage=lineage, state=json_text(state)
    )
    tapes.open_session(new_session_key(), opened, now)
    return Done()


async def read(tapes: Tapes, request: Read) -> Done:
    return Done(bundle=await tapes.bundle(*await owned_rows(tapes, request.session_id, request.run_id)))


async def recall(tapes: Tapes, request: Recall) -> Recalled:
    session, row = await owned_rows(tapes, request.session_id, request.run_id)
    library = Library(await tapes.bundle(session, row))
    turn = library.top.started.turn
    assert turn is not None
    return Recalled(history=await lookup.history(tapes, session, turn.history, request.window, (request.name, library)))


async def renew(tapes: Tapes, request: Renew, now: float) -> Renewed:
    tapes.renew(request.owner, now)
    await tapes.flush(last=False)
    if request.released:
        await tapes.prefetch(run_ids=[run_id for run_id, _ in request.released])
        for run_id, epoch in request.released:
            if (row := await tapes.run(run_id)) and row.owner == request.owner and epoch in (0, row.epoch):
                await tapes.release(row)
    if request.first:
        await tapes.connection.fetch("DELETE FROM {t}_leases WHERE renewed_at < ?", [now - _FORGET_LEASE_SECONDS])
    statement = "SELECT run_id, epoch FROM {t}_runs WHERE owner = ? AND status = 'CANCELLED'"
    return Renewed(cancelled=tuple(map(tuple, await tapes.connection.fetch(statement, [request.owner]))))
