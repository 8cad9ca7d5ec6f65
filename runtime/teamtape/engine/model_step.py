"""A step of the run's own model: replies and tool calls, until it answers or makes a move.

Every attempt at a reply, retries and fallbacks included, is granted beforehand.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from teamtape.core.budget import estimate_tokens
from teamtape.core.prompts import CALLED_IN_SUMMARY, earlier_turns, request_for, with_files_read
from teamtape.core.reasoning import AnswerStream, without_reasoning
from teamtape.core.reuse import recorded_reply, request_digest
from teamtape.core.state import CallState, Exchange, StepState, unfinished
from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.core.written_calls import call_written_in
from teamtape.engine.member_step import planned_model
from teamtape.engine.run import Run, TextSender, describe
from teamtape.engine.spec import with_fallbacks
from teamtape.engine.tool_step import settle_calls
from teamtape.mail.sender import Acceptance
from teamtape.models.base import Listener, Model
from teamtape.models.prices import cost_of
from teamtape.models.retries import given_up, retry_delay
from teamtape.protocols.delegation import DELEGATE
from teamtape.schema.base import MAX_REPLY_CHARS
from teamtape.schema.chat import ModelReply, ModelRequest, Usage
from teamtape.schema.codec import decode_specs
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.schema.events import Answered, AttemptFailed, Discarded, Ended, Granted, Replied, ToolEnded
from teamtape.schema.files import File
from teamtape.schema.live import ReasoningDelta
from teamtape.schema.messages import Acquire, RateLimited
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
            finish = await obtain_reply(run, step, output_schema)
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
    return {*run.spec.tools, *offered, *([DELEGATE] if step.plan.summary and run.spec.roster.members else [])}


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


_MAX_RESERVED_INPUT = 32_000
_RESERVED_OUTPUT = 256


async def obtain_reply(run: Run, step: StepState, output_schema: OutputSchema | None) -> str:
    """Record a reply, and return how it finished. Raises `ModelError` once every model has failed for good."""
    if (first := planned_model(run, step) or run.model) is None:
        raise ConfigurationError(f"{run.spec.name} has no model to write the answer with. Pass model=.")
    *others, last = with_fallbacks(first)
    for model in others:
        with suppress(ModelError):
            return await _with_retries(run, step, output_schema, model)
    return await _with_retries(run, step, output_schema, last)


async def _with_retries(run: Run, step: StepState, output_schema: OutputSchema | None, model: Model) -> str:
    earlier, retries = earlier_turns(run.state, run.history), 0
    while True:
        kept = earlier[run.dropped_turns :]
        request = request_for(run.state, step, kept, run.offers, output_schema)
        fingerprint = request_digest(model.describe(), request)
        if recorded := recorded_reply(run.state, step, fingerprint):
            run.journal.record(recorded.model_copy(update={"message": without_reasoning(recorded.message)}))
            return "stop"
        request = _readable_by(model, request)
        try:
            reply, usage = await _attempt(run, step, model, request, len(kept))
        except ModelError as error:
            run.journal.record(AttemptFailed(step=step.id, error=str(error)))
            if error.fault == "context" and kept:
                run.dropped_turns += max(1, len(kept) // 2)
                continue
            if (delay := retry_delay(model, error, retries)) is None:
                raise given_up(error, retries) from None
            run.journal.push()
            await asyncio.sleep(delay)
            retries += 1
            continue
        replied = Replied(
            step=step.id,
            message=without_reasoning(reply.message),
            usage=usage,
            model=model.id,
            request=fingerprint,
            cost=cost_of(model, usage),
            history_turns=len(kept),
            dropped_turns=run.dropped_turns,
        )
        run.journal.record(replied)
        return reply.finish


def _readable_by(model: Model, request: ModelRequest) -> ModelRequest:
    request = with_files_read(request)
    for part in () if model.reads_pdf else (part for message in request.messages for part in message.parts):
        if isinstance(part, File):
            raise ModelError(
                f"The model {model.id} cannot read the PDF {part.name}. Pass its text, or use a model that can.",
                "invalid",
            )
    return request


async def _attempt(
    run: Run, step: StepState, model: Model, request: ModelRequest, history_turns: int
) -> tuple[ModelReply, Usage]:
    input_tokens = estimate_tokens(request.messages, request.tools)
    reserved = Usage(
        input_tokens=min(input_tokens, _MAX_RESERVED_INPUT),
        output_tokens=min(model.max_output_tokens or _RESERVED_OUTPUT, _RESERVED_OUTPUT),
    )
    tokens, cost = reserved.input_tokens + reserved.output_tokens, cost_of(model, reserved) or 0
    run.services.model_classes.add(type(model))
    async with _place_at(run, model):
        other = None if model is run.spec.model else model.id
        granted = Granted(
            step=step.id, tokens=tokens, cost=cost, model=other, history_turns=history_turns, streamed=run.scope.stream
        )
        await run.journal.request(granted)
        try:
            reply = await _respond(run, model, request)
        except ModelError as error:
            if error.fault == "rate_limit" and model.max_concurrency:
                await run.services.sender.request(run.scope.limiter, RateLimited(endpoint=model.endpoint))
            raise
    if reply.usage:
        return reply, reply.usage
    return reply, Usage(input_tokens=input_tokens, output_tokens=estimate_tokens([reply.message]), estimated=True)


async def _respond(run: Run, model: Model, request: ModelRequest) -> ModelReply:
    sender = TextSender(run)
    stream = AnswerStream(
        sender.send,
        lambda text: sender.send(text, ReasoningDelta),
        lambda: sender.withdraw("It was the model's reasoning."),
    )
    try:
        reply = await model.respond(request, Listener(stream.write, stream.think) if run.scope.stream else None)
        if run.scope.stream:
            stream.close(without_reasoning(reply.message))
        return reply
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"The model {model.id} raised {describe(error)}") from None
    finally:
        sender.flush()


@asynccontextmanager
async def _place_at(run: Run, model: Model) -> AsyncIterator[None]:
    """Wait for one of the endpoint's places, which all actors share."""
    if not model.max_concurrency:
        yield
        return
    run.journal.push()
    acquire, acceptance = Acquire(endpoint=model.endpoint, limit=model.max_concurrency), Acceptance()
    holding = asyncio.create_task(run.services.sender.request(run.scope.limiter, acquire, acceptance))
    try:
        with run.watch.waiting():
            await acceptance.wait(holding)
        if holding.done():
            holding.result()
        yield
    finally:
        holding.cancel()
