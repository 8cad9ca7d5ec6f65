"""Compaction: a step in which a model summarises the older part of a conversation."""

from collections.abc import Sequence

from teamtape.core import compaction
from teamtape.core.budget import estimate_tokens
from teamtape.core.history import conversation_of, earlier_turns
from teamtape.core.state import StepState
from teamtape.engine.member_step import joins_conversation
from teamtape.engine.model_call import ask_in_turn, call_model
from teamtape.engine.run import Run
from teamtape.models.base import Model
from teamtape.schema.chat import ModelRequest
from teamtape.schema.errors import ModelError
from teamtape.schema.events import Answered


async def compact(run: Run, step: StepState | None, max_tokens: int, model: Model | None) -> bool:
    """Summarise the oldest part of what `step` would be sent. Returns whether there is a new summary."""
    state, options, before = run.state, run.spec.compaction, run.state.compaction
    if options is None or (model := options.model or model) is None:
        return False
    async with run.lock:
        if state.compaction is not before:
            return True  # A parallel step has made one.
        if any(each.result and each.result.error is not None for each in state.compactions):
            return False
        earlier = earlier_turns(state, run.history)
        if (covers := compaction.plan(state, step, earlier, max_tokens, options.instructions)) is None:
            return False
        request, cut_chars = compaction.request_for(state, covers, earlier)
        last = state.compactions[-1] if state.compactions else None
        if not (last and last.outstanding and last.covers == covers):
            run.journal.record(covers)
        own = state.compactions[-1]
        try:
            run.journal.record(Answered(step=own.id, output=await _summary(run, own, model, request, cut_chars)))
        except ModelError as error:
            run.journal.record(Answered(step=own.id, error=str(error)))
    return state.compaction is not before


async def _summary(run: Run, step: StepState, first: Model, request: ModelRequest, cut_chars: int) -> str:
    async def ask(model: Model, has_fallback: bool) -> str:
        finish = await call_model(run, step, model, request, cut_chars=cut_chars)
        if finish != "stop":
            raise ModelError(f"The summariser's reply is not whole: it ended with {finish!r}.")
        if not (text := (step.exchanges[-1].replied.message.content or "").strip()):
            raise ModelError("The summariser's reply was empty.")
        return text

    return await ask_in_turn(first, ask)


async def compact_for_members(run: Run, steps: Sequence[StepState]) -> None:
    """A team summarises the conversation once for all its members, and leaves half the room for their own work."""
    assert run.spec.compaction is not None
    room = run.spec.compaction.max_tokens // 2
    members = run.state.definition.outline.members
    while any(joins_conversation(run, step) and not members[step.plan.member or ""].checks_input for step in steps):
        turns = conversation_of(run.state, run.history).turns
        if estimate_tokens(message for turn in turns for message in turn.messages) <= room:
            return
        if not await compact(run, None, room, run.model or run.spec.members_model):
            return
