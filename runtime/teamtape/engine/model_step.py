"""A step of the run's own model: replies and tool calls, until it answers or makes a move."""

from functools import partial

from teamtape.core.prompts import CALLED_IN_SUMMARY
from teamtape.core.state import CallState, Exchange, StepState, unfinished
from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.core.targets import changes_at
from teamtape.core.written_calls import call_written_in
from teamtape.engine.fitting import fitted_call
from teamtape.engine.hooks import hear
from teamtape.engine.journal import Unheard
from teamtape.engine.member_step import planned_model
from teamtape.engine.model_call import ask_in_turn
from teamtape.engine.run import Run
from teamtape.engine.tool_step import settle_calls
from teamtape.protocols.delegation import DELEGATE, with_names
from teamtape.schema.base import MAX_REPLY_CHARS
from teamtape.schema.codec import decode_specs
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.schema.events import Answered, Discarded, Ended, ToolEnded
from teamtape.schema.steps import Move

_MAX_DISCARDS = 3
_WRITTEN_CALL = "The model wrote a call to {} as text. Check that its server parses this model's tool calls."
_CUT_SHORT = {
    "length": "The model's reply was cut off at its token limit. Raise max_output_tokens, or ask for less.",
    "content_filter": "The provider's content filter stopped the reply.",
    "refusal": "The model refused to answer.",
}


async def model_step(run: Run, step: StepState) -> Ended | None:
    plan = step.plan
    output_schema = OutputSchema(plan.output_schema, enforce=plan.enforce) if plan.output_schema else run.output_schema
    offered = {spec.name for spec in (*decode_specs(plan.offers), *run.offers)}
    while step.result is None:
        last = step.exchanges[-1] if step.exchanges else None
        if last and not last.discarded and not all(call.ended for call in last.calls):
            if halt := await _act_on(run, step, last, offered):
                return halt
            continue
        try:
            finish = await _obtain_reply(run, step, output_schema)
        except Unheard:
            if halt := await hear(run, step):
                return halt
        except (ModelError, ConfigurationError) as error:
            if run.scope.batch and isinstance(error, ModelError) and error.fault == "fatal":
                return unfinished("error", str(error), fatal=True)
            run.journal.record(Answered(step=step.id, error=str(error)))
        else:
            _judge(run, step, finish, output_schema, offered)
    return None


def _judge(run: Run, step: StepState, finish: str, output_schema: OutputSchema | None, offered: set[str]) -> None:
    """Decide what the latest reply is worth. This goes into the same append as the reply."""
    message = step.exchanges[-1].replied.message
    text = message.content or ""
    if finish != "stop":
        said = f" It said: {text[:500]}" if finish == "refusal" and text else ""
        _discard(run, step, _CUT_SHORT[finish] + said, final=True)
    elif len(text) > MAX_REPLY_CHARS:
        _discard(run, step, f"The reply has {len(text):,} characters; the limit is {MAX_REPLY_CHARS:,}.", final=True)
    elif message.tool_calls:
        if step.plan.summary:
            _discard(run, step, CALLED_IN_SUMMARY, final=step.discards > 0)
    elif not text.strip():
        _discard(run, step, "The model's reply was empty.")
    elif name := call_written_in(text, _tool_names(run, step, offered), output_schema):
        if step.plan.summary:
            _discard(run, step, CALLED_IN_SUMMARY, final=step.discards > 0)
        else:
            retort = f"You wrote a call to {name} as text, so nothing ran. Make it as a tool call, or give your answer."
            _discard(run, step, _WRITTEN_CALL.format(name), retort)
    else:
        try:
            run.journal.record(Answered(step=step.id, output=output_schema.read(text) if output_schema else text))
        except Mismatch as mismatch:
            retort = f"That reply cannot be used: {mismatch}. Reply with one JSON value that fits the schema."
            _discard(run, step, f"The reply does not fit the output_schema: {mismatch}.", retort)


def _tool_names(run: Run, step: StepState, offered: set[str]) -> set[str]:
    own = (spec.name for spec in run.state.definition.tools)
    return {*own, *offered, *([DELEGATE] if step.plan.summary and run.spec.roster.members else [])}


def _discard(run: Run, step: StepState, reason: str, retort: str | None = None, final: bool = False) -> None:
    run.journal.record(Discarded(step=step.id, reason=reason, retort=retort))
    if final or step.discards >= _MAX_DISCARDS:
        run.journal.record(Answered(step=step.id, error=reason))


async def _act_on(run: Run, step: StepState, exchange: Exchange, offered: set[str]) -> Ended | None:
    moves: list[Move] = []
    own: list[CallState] = []
    for call in exchange.calls:
        if call.ended:
            continue
        if call.call.name not in offered:
            own.append(call)
        elif (arguments := call.arguments) is not None:
            moves.append(
                Move(id=call.call.id, name=call.call.name, arguments=with_names(arguments, run.spec.names_by_id))
            )
        else:
            problem = "the arguments are not a whole JSON object. Call it again."
            run.journal.record(ToolEnded(step=step.id, call=call.number, attempt=0, error=problem))
    if own and (halt := await settle_calls(run, step, own, offered)):
        return halt
    if moves:
        run.journal.record(Answered(step=step.id, output=exchange.replied.message.content, moves=tuple(moves)))
    return None


async def _obtain_reply(run: Run, step: StepState, output_schema: OutputSchema | None) -> str:
    """Record a reply, and return how it finished. Raises `ModelError` once every model has failed for good."""
    other = run.step_model if (change := changes_at(run.state, step)[0]) and change.other_model else None
    if (first := other or planned_model(run, step) or run.model) is None:
        raise ConfigurationError(f"{run.spec.name} has no model to write the answer with. Pass model=.")
    return await ask_in_turn(first, partial(fitted_call, run, step, output_schema))
