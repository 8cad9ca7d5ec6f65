"""One request to one model. Every attempt, retries included, is granted beforehand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from teamtape.core.budget import estimate_tokens
from teamtape.core.clipping import with_files_read
from teamtape.core.reasoning import AnswerStream, without_reasoning
from teamtape.core.reuse import recorded_reply, request_digest
from teamtape.core.state import StepState
from teamtape.engine.run import Run, TextSender, describe
from teamtape.mail.sender import Acceptance
from teamtape.models.base import Listener, Model
from teamtape.models.prices import cost_of
from teamtape.models.retries import given_up, retry_delay
from teamtape.schema.chat import ModelReply, ModelRequest, Usage
from teamtape.schema.errors import ModelError
from teamtape.schema.events import AttemptFailed, Granted, Replied
from teamtape.schema.files import File
from teamtape.schema.live import EventPlace, ReasoningDelta
from teamtape.schema.messages import Acquire, RateLimited

_MAX_RESERVED_INPUT = 32_000
_RESERVED_OUTPUT = 256


async def call_model(run: Run, step: StepState, model: Model, request: ModelRequest, **held: Any) -> str:
    """Record a reply, and return how it finished. `held` are the fields of `Replied` that say what the request held."""
    fingerprint, retries = request_digest(model.describe(), request), 0
    if recorded := recorded_reply(run.state, step, fingerprint):
        run.journal.record(recorded.model_copy(update={"message": without_reasoning(recorded.message)}))
        return "stop"
    request = _readable_by(model, request)
    while True:
        try:
            reply, usage = await _attempt(run, step, model, request, held)
            break
        except ModelError as error:
            run.journal.record(AttemptFailed(step=step.id, error=str(error)))
            if (delay := retry_delay(model, error, retries)) is None:
                raise given_up(error, retries) from None
            run.journal.push()
            await asyncio.sleep(delay)
            retries += 1
    message, cost = without_reasoning(reply.message), cost_of(model, usage)
    run.journal.record(
        Replied(step=step.id, message=message, usage=usage, model=model.id, request=fingerprint, cost=cost, **held)
    )
    return reply.finish


def _readable_by(model: Model, request: ModelRequest) -> ModelRequest:
    if not any(isinstance(part, File) for message in request.messages for part in message.parts):
        return request
    request = request.model_copy(update={"messages": tuple(map(with_files_read, request.messages))})
    for part in () if model.reads_pdf else (part for message in request.messages for part in message.parts):
        if isinstance(part, File):
            raise ModelError(
                f"The model {model.id} cannot read the PDF {part.name}. Pass its text, or use a model that can.",
                "invalid",
            )
    return request


async def _attempt(
    run: Run, step: StepState, model: Model, request: ModelRequest, held: dict[str, Any]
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
        streamed = run.scope.stream and step.covers is None
        granted = Granted(step=step.id, tokens=tokens, cost=cost, model=other, streamed=streamed, **held)
        place = await run.journal.request(granted)
        place = place._replace(step=step.id, summary=step.plan.summary) if place and step.covers is None else None
        try:
            reply = await _respond(run, model, request, place)
        except ModelError as error:
            if error.fault == "rate_limit" and model.max_concurrency:
                await run.services.sender.request(run.scope.limiter, RateLimited(endpoint=model.endpoint))
            raise
    if reply.usage:
        return reply, reply.usage
    return reply, Usage(input_tokens=input_tokens, output_tokens=estimate_tokens([reply.message]), estimated=True)


async def _respond(run: Run, model: Model, request: ModelRequest, place: EventPlace | None) -> ModelReply:
    """With a `place`, the reply is streamed."""
    try:
        return await (_streamed(TextSender(run, place), model, request) if place else model.respond(request, None))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"The model {model.id} raised {describe(error)}") from None


async def _streamed(sender: TextSender, model: Model, request: ModelRequest) -> ModelReply:
    stream = AnswerStream(
        sender.send,
        lambda text: sender.send(text, ReasoningDelta),
        lambda: sender.withdraw("It was the model's reasoning."),
    )
    try:
        reply = await model.respond(request, Listener(stream.write, stream.think))
        stream.close(without_reasoning(reply.message))
        return reply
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
