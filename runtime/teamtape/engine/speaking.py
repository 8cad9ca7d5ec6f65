"""A step of the run's own model: replies and tool calls, until it answers or makes a move."""

from teamtape.core.prompts import CALLED_IN_SUMMARY
from teamtape.core.state import CallState, Exchange, StepState, unfinished
from teamtape.core.structured import Form, Mismatch
from teamtape.engine.attempts import obtain_reply
from teamtape.engine.run import Run
from teamtape.engine.tool_calls import settle_calls
from teamtape.schema.codec import decode_specs
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.schema.events import Answered, Discarded, Ended, ToolEnded
from teamtape.schema.sizes import MAX_REPLY_CHARS
from teamtape.schema.steps import Move

_MAX_DISCARDS = 3
_CUT_SHORT = {
    "length": "The model's reply was cut off at its token limit. Raise max_output_tokens, or ask for less.",
    "content_filter": "The provider's content filter stopped the reply.",
    "refusal": "The model refused to answer.",
}


async def speak(run: Run, step: StepState) -> Ended | None:
    plan = step.plan
    form = Form(plan.output_schema, enforce=plan.enforce) if plan.output_schema else run.form
    offered = {spec.name for spec in (*decode_specs(plan.offers), *run.offers)}
    while step.result is None:
        last = step.exchanges[-1] if step.exchanges else None
        if last and not last.discarded and not all(call.ended for call in last.calls):
            if halt := await _act_on(run, step, last, offered):
                return halt
            continue
        try:
            finish = await obtain_reply(run, step, form)
        except (ModelError, ConfigurationError) as error:
            if run.scope.batch and isinstance(error, ModelError) and error.fault == "fatal":
                return unfinished("error", str(error), fatal=True)
            run.journal.record(Answered(step=step.id, error=str(error)))
        else:
            _judge(run, step, finish, form)
    return None


def _judge(run: Run, step: StepState, finish: str, form: Form | None) -> None:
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
    else:
        try:
            run.journal.record(Answered(step=step.id, output=form.read(text) if form else text))
        except Mismatch as mismatch:
            retort = f"That reply cannot be used: {mismatch}. Reply with one JSON value that fits the schema."
            _discard(run, step, f"The reply does not fit the output_schema: {mismatch}.", retort)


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
            moves.append(Move(id=call.call.id, name=call.call.name, arguments=arguments))
        else:
            problem = "the arguments are not a whole JSON object. Call it again."
            run.journal.record(ToolEnded(step=step.id, call=call.number, attempt=0, error=problem))
    if own and (halt := await settle_calls(run, step, own, offered)):
        return halt
    if moves:
        run.journal.record(Answered(step=step.id, output=exchange.replied.message.content, moves=tuple(moves)))
    return None
