"""Conditional appends: who may write, and what may start."""

from teamtape.core.budget import BATCH, Account, needs_grant
from teamtape.core.ids import path_and_ancestors, split_id
from teamtape.engine.keeper.answers import selection
from teamtape.schema import events as ev
from teamtape.schema.codec import decode_events, encode, json_list
from teamtape.schema.errors import RunNotFoundError
from teamtape.schema.events import Event, RunStatus
from teamtape.schema.limits import Denial
from teamtape.schema.mail import Append, Appended, Claim, Opened
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes


async def owned_rows(tapes: Tapes, session_id: str, run_id: str) -> tuple[SessionRow, RunRow]:
    session, run = await tapes.session(session_id), await tapes.run(split_id(run_id)[0])
    if session is None or run is None or run.session != session.key:
        raise session_deleted(session_id, run_id)
    return session, run


def session_deleted(session_id: str, run_id: str) -> RunNotFoundError:
    return RunNotFoundError(f"Session {session_id!r} was deleted while run {run_id} was under way.")


def is_fenced(run: RunRow, epoch: int) -> bool:
    return run.epoch != epoch or run.status != RunStatus.running


async def append(tapes: Tapes, request: Append, now: float) -> tuple[Appended, bool]:
    """The answer, and whether the top run has ended by this writer's hand."""
    session, run = await owned_rows(tapes, request.session_id, request.run_id)
    path, events = split_id(request.run_id)[1], decode_events(request.events)
    fenced = is_fenced(run, request.epoch)
    if path not in run.books and not fenced and events and isinstance(events[0], ev.Started):
        run.book(path).take(request.writer, (request.epoch, 0))
    book = run.books.get(path)
    stale_owner = not path and run.epoch != request.epoch
    if book is None or not request.writer or book.writer != request.writer or stale_owner:
        # Whoever called a tool may always say what came of it.
        if outcomes := [event for event in events if isinstance(event, ev.ToolEnded) and event.attempt]:
            await tapes.append(session, run, path, outcomes, now)
        return Appended(superseded=True, fenced=fenced), False
    if request.number == book.appends:
        book.denials = await _admit(tapes, session, run, path, events, request.events, fenced, now)
        book.appends += 1
        tapes.changed(run)
    denials = {int(index): Denial(**denial) for index, denial in book.denials.items()}
    return Appended(denials=denials, fenced=fenced), not path and run.status != RunStatus.running


async def _admit(
    tapes: Tapes, session: SessionRow, run: RunRow, path: str, events: list[Event], text: str, fenced: bool, now: float
) -> dict[str, object]:
    """Store what has happened, and of what is about to, only what the epoch and the budgets allow."""
    kept, denials = [], {}
    for index, event in enumerate(events):
        if needs_grant(event) and (denial := _FENCED if fenced else await _refusal(tapes, run, path, event)):
            denials[str(index)] = denial.model_dump()
            continue
        kept.append(event)
        await tapes.index(session, run, path, event, session.position + 1, now)
    if denials:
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


_FENCED = Denial(reason="cancelled", holder="", message="The run has ended, or has another owner.")


async def _refusal(tapes: Tapes, run: RunRow, path: str, event: Event) -> Denial | None:
    if run.batch and run.batch_limits:
        batch = Account(run.batch_limits, await tapes.batch_spent(run.batch))
        if denial := batch.refusal(event, BATCH):
            return denial
    for holder in path_and_ancestors(path):
        if denial := run.book(holder).account.refusal(event, holder):
            return denial
    return None


async def claim(tapes: Tapes, request: Claim) -> Opened:
    session, run = await owned_rows(tapes, request.session_id, request.run_id)
    if is_fenced(run, request.epoch):
        return Opened()
    book, rank = run.book(split_id(request.run_id)[1]), (request.epoch, request.deaths)
    if book.writer != request.writer:
        if rank < book.rank:
            return Opened()
        book.take(request.writer, rank)
        tapes.changed(run)
    return Opened(bundle=await tapes.bundle(session, run), epoch=run.epoch)
