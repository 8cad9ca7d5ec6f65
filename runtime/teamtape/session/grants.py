"""Whether a run may start something: a model call, a tool call or a member's step."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from teamtape.core.budget import BATCH, Account, is_paid
from teamtape.core.ids import path_and_ancestors
from teamtape.schema.codec import decode_stored
from teamtape.schema.events import AttemptFailed, Event, Granted, Replied
from teamtape.schema.limits import DRAINING, NOT_RECORDED, Denial
from teamtape.schema.messages import Append, Reuse, SessionRequest
from teamtape.stores.rows import RunRow
from teamtape.stores.tapes import Tapes

_CLAIMED = NOT_RECORDED.model_copy(update={"wait": True})


async def refusal(tapes: Tapes, run: RunRow, path: str, event: Event, now: float) -> Denial | None:
    if run.draining:
        return DRAINING
    if is_paid(event) and (denial := await _batch_refusal(tapes, run, event, now)):
        return denial
    for holder in path_and_ancestors(path):
        if denial := run.writer_record(holder).account.refusal(event, holder):
            return denial
    return None


async def _batch_refusal(tapes: Tapes, run: RunRow, event: Event, now: float) -> Denial | None:
    if not (run.batch and run.batch_limits):
        return None
    batch = Account(run.batch_limits, dict(await tapes.batch_spent(run.batch)))
    if (denial := batch.refusal(event, BATCH)) is None or denial.reason not in ("max_tokens", "max_cost"):
        return denial
    reserved = await tapes.batch_reserved(run.batch, now)
    batch.add({name: -amount for name, amount in reserved.items()})
    return batch.refusal(event, BATCH) or denial.model_copy(update={"wait": True})


# A grant for a recorded reply is given only if there is one.


async def prefetch_replies(tapes: Tapes, requests: Iterable[SessionRequest[Any]]) -> None:
    wanted: defaultdict[tuple[str, Reuse], list[str]] = defaultdict(list)
    for request in requests:
        if isinstance(request, Append) and request.batch and request.reuse:
            wanted[request.batch, request.reuse] += request.wanted
    for (batch, reuse), keys in wanted.items():
        await tapes.replies.prefetch(batch, reuse, keys)


async def recorded_reply(tapes: Tapes, run: RunRow, reuse: Reuse, wanted: Granted) -> Replied | AttemptFailed | None:
    for entry in await tapes.replies.entries(run.batch or "", reuse, wanted):
        if entry.data is not None and (entry.kind != "failure" or reuse.offline):
            events = decode_stored((await tapes.whole([entry.data]))[0], entry.position, entry.session)
            return [each for each in events if isinstance(each, Replied | AttemptFailed) and each.key == wanted.key][-1]
    return None


async def wait_or_claim(tapes: Tapes, run: RunRow, reuse: Reuse, wanted: Granted, now: float) -> Denial:
    """Nothing is recorded. Either another run is asking the model, or it is this one's to ask."""
    claims = [each for each in await tapes.replies.entries(run.batch or "", reuse, wanted) if each.kind == "claim"]
    # A claim holds again when its run is resumed, so two runs that each had one must not wait for each other.
    if all(claim.session != run.session for claim in claims):
        for claim in claims:
            if await tapes.replies.is_held(claim, now):
                return _CLAIMED
    if not reuse.offline:
        tapes.replies.claim(run, wanted, in_place_of=claims)
    return NOT_RECORDED
