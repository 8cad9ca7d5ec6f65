"""Conditional appends: who may write, what may start, and how a completed run becomes its turn's answer."""

from typing import Any

from teamtape.core.budget import needs_grant
from teamtape.core.ids import split_id
from teamtape.core.merge import MISSING, Clash, merge_values, same, written
from teamtape.core.replay import ReplayedRuns
from teamtape.schema import events as ev
from teamtape.schema.base import Json
from teamtape.schema.codec import decode_events, encode, json_list
from teamtape.schema.errors import RunNotFoundError
from teamtape.schema.events import Delta, Ended, Event, RunStatus, Selected
from teamtape.schema.limits import UNHEARD, Denial
from teamtape.schema.messages import Append, Appended, Claim, Opened, SessionRequest
from teamtape.session import grants
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes


async def owned_rows(tapes: Tapes, request: SessionRequest[Any], run_id: str) -> tuple[SessionRow, RunRow]:
    session, run = await tapes.session(request.session_id), await tapes.run(split_id(run_id)[0])
    if session is None or run is None or run.session != session.key or request.session_key not in (0, session.key):
        raise session_deleted(request.session_id, run_id)
    return session, run


def session_deleted(session_id: str, run_id: str) -> RunNotFoundError:
    return RunNotFoundError(f"Session {session_id!r} was deleted while run {run_id} was under way.")


def is_fenced(run: RunRow, epoch: int) -> bool:
    return run.epoch != epoch or run.status != RunStatus.running


async def append(tapes: Tapes, request: Append, now: float) -> Appended:
    session, run = await owned_rows(tapes, request, request.run_id)
    path, events = split_id(request.run_id)[1], decode_events(request.events)
    fenced = is_fenced(run, request.epoch)
    if path not in run.writer_records and not fenced and events and isinstance(events[0], ev.Started):
        run.writer_record(path).take(request.writer, (request.epoch, 0))
    record = run.writer_records.get(path)
    stale_owner = not path and run.epoch != request.epoch
    if record is None or not request.writer or record.writer != request.writer or stale_owner:
        # Whoever called a tool may always say what came of it, and what it spent.
        if outcomes := [event for event in events if _is_from_a_tool(event)]:
            await tapes.append(session, run, path, outcomes, now)
        return Appended(superseded=True, fenced=fenced)
    replies = await _recorded_replies(tapes, run, request, events) if request.wanted else {}
    if request.number == record.appends:
        streams = request.stream or run.watched
        record.denials = await _admit(tapes, session, run, path, events, request, replies, now)
        record.position = session.position if streams else 0
        record.appends += 1
        tapes.changed(run)
    denials = {int(index): Denial(**denial) for index, denial in record.denials.items()}
    finished = not path and run.status != RunStatus.running
    if finished:
        return Appended(finished=True, position=record.position)
    inbox = ReplayedRuns(await tapes.snapshot(session, run)).top.inbox if UNHEARD in denials.values() else {}
    return Appended(
        denials=denials, fenced=fenced, messages=tuple(inbox.values()), position=record.position, replies=replies
    )


async def _recorded_replies(
    tapes: Tapes, run: RunRow, request: Append, events: list[Event]
) -> dict[str, ev.Replied | ev.AttemptFailed]:
    assert request.reuse is not None
    return {
        event.key: reply
        for event in events
        if isinstance(event, ev.Granted)
        and event.key
        and (reply := await grants.recorded_reply(tapes, run, request.reuse, event))
    }


def _is_from_a_tool(event: Event) -> bool:
    return bool(event.attempt if isinstance(event, ev.ToolEnded) else isinstance(event, ev.UsageReported) and event.by)


async def _admit(
    tapes: Tapes,
    session: SessionRow,
    run: RunRow,
    path: str,
    events: list[Event],
    request: Append,
    replies: dict[str, ev.Replied | ev.AttemptFailed],
    now: float,
) -> dict[str, object]:
    """Store what has happened, and of what is about to, only what the epoch and the budgets allow."""
    kept, denials, text, fenced = [], {}, request.events, is_fenced(run, request.epoch)
    for index, event in enumerate(events):
        if run.unheard and not path and not fenced and _must_hear_first(event):
            denials[str(index)] = UNHEARD.model_dump()
            continue
        if needs_grant(event) and (denial := _FENCED if fenced else await grants.refusal(tapes, run, path, event, now)):
            denials[str(index)] = denial.model_dump()
            continue
        if request.reuse and isinstance(event, ev.Granted) and event.key and event.key not in replies:
            denials[str(index)] = (await grants.wait_or_claim(tapes, run, request.reuse, event, now)).model_dump()
            continue
        if run.watched and isinstance(event, ev.Granted) and event.step >= 0:
            event = event.model_copy(update={"streamed": True})
        kept.append(event)
        await tapes.index(session, run, path, event, session.position + 1, now)
    if denials or run.watched:
        text = json_list(encode(event)[1] for event in kept)
    last = kept[-1] if kept else None
    if not path and isinstance(last, ev.Ended) and last.status is RunStatus.completed:
        # In the commit that completes it, so that nothing is ever replaced by a run that failed.
        selected = await selection(tapes, session, run, last)
        await tapes.index(session, run, path, selected, session.position + 1, now)
        text = f"{text[:-1]},{encode(selected)[1]}]"
    if kept:
        tapes.store(session, run, path, text, now)
    return dict(denials)


def _must_hear_first(event: Event) -> bool:
    if isinstance(event, ev.Ended):
        return event.status is RunStatus.completed
    return needs_grant(event) and not isinstance(event, ev.ToolStarted)


_FENCED = Denial(reason="cancelled", holder="", message="The run has ended, or has another owner.")


async def claim(tapes: Tapes, request: Claim, now: float) -> Opened:
    session, run = await owned_rows(tapes, request, request.run_id)
    if is_fenced(run, request.epoch):
        return Opened()
    record, rank = run.writer_record(split_id(request.run_id)[1]), (request.epoch, request.deaths)
    if record.writer != request.writer:
        if rank < record.rank:
            return Opened()
        record.take(request.writer, rank)
        tapes.changed(run)
    return Opened(snapshot=await tapes.snapshot(session, run), epoch=run.epoch)


async def selection(tapes: Tapes, session: SessionRow, run: RunRow, ended: Ended, only: bool = False) -> Selected:
    """Other turns may have written the same keys since this run started. No write is lost without a warning."""
    delta = ended.state
    selected = Selected(turn=run.turn, run_id=run.run_id, slot=run.slot, only=only, by=ended.by, state=delta)
    if not (delta.put or delta.drop) or session.turns == 1:
        return selected
    answers = await tapes.answers(session, run.turn)
    replaced = await tapes.run(answers.get(run.slot) or answers[max(answers)]) if answers else None
    known = ReplayedRuns(await tapes.snapshot(session, replaced or run)).top
    if replaced and not known.keeps_changes:
        # History showed it for want of an answer, and its changes never became the session's.
        replaced, known = None, ReplayedRuns(await tapes.snapshot(session, run)).top
    expected = known.session_state() if replaced else known.starting_state()
    current, writers = session.current_state(), session.writers()
    skipped, warnings = set(), []
    merged: dict[str, Json] = {}
    for key in (*delta.put, *delta.drop):
        before, theirs, ours = expected.get(key, MISSING), current.get(key, MISSING), written(delta, key)
        if key not in writers or (same(before, theirs) and writers[key] <= run.turn):
            continue
        if replaced and same(before, ours):
            skipped.add(key)  # The session has this change already, and more on top of it.
            continue
        before = delta.defaults.get(key, MISSING) if before is MISSING else before
        try:
            if replaced:
                raise Clash
            if (value := merge_values([(before, theirs), (before, ours)])) is not MISSING:
                merged[key] = value
                skipped.add(key)
        except Clash:
            kept = "The session keeps that value" if writers[key] > run.turn else "This run's value replaces that"
            warnings.append(f"Another turn changed session_state[{key!r}] without this run seeing it. {kept}.")
    put = {key: value for key, value in delta.put.items() if key not in skipped}
    state = Delta(put=put, drop=tuple(key for key in delta.drop if key not in skipped))
    return selected.model_copy(update={"state": state, "merged": merged, "warnings": tuple(warnings)})
