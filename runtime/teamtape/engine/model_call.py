"""One request to one model. Every attempt, retries included, is granted beforehand."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from teamtape.core.budget import estimate_tokens
from teamtape.core.clipping import with_files_read
from teamtape.core.reasoning import AnswerStream, without_reasoning
from teamtape.core.reuse import recorded_failure, recorded_reply, reply_key, request_digest
from teamtape.core.state import StepState
from teamtape.engine.journal import Denied
from teamtape.engine.run import Run, TextSender, describe
from teamtape.engine.spec import with_fallbacks
from teamtape.mail.sender import Acceptance
from teamtape.models.base import Listener, Model
from teamtape.models.prices import cost_of
from teamtape.models.retries import given_up, retry_delay
from teamtape.schema.base import digest
from teamtape.schema.chat import ModelReply, ModelRequest, Usage
from teamtape.schema.errors import ModelError
from teamtape.schema.events import AttemptFailed, GaveUp, Granted, Replied
from teamtape.schema.files import File
from teamtape.schema.limits import NOT_RECORDED
from teamtape.schema.live import EventPlace, ReasoningDelta
from teamtape.schema.messages import Acquire, RateLimited

_MAX_RESERVED_INPUT = 32_000
_RESERVED_OUTPUT = 256


async def ask_in_turn(first: Model, ask: Callable[[Model, bool], Awaitable[str]]) -> str:
    """Try a model and then its fallbacks. `ask` is told whether another is left."""
    *others, last = with_fallbacks(first)
    for model in others:
        with suppress(ModelError):
            return await ask(model, True)
    return await ask(last, False)


async def call_model(run: Run, step: StepState, model: Model, request: ModelRequest, **held: Any) -> str:
    """Record a reply, and return how it finished. `held` are the fields of `Replied` that say what the request held."""
    fingerprint, retries = request_digest(model.describe(), request), 0
    key = reply_key(run.state, step, run.scope.sample + model.routing(), fingerprint) if run.scope.sample else None
    endpoint = digest(model.endpoint)[:8] if key else ""
    request = _readable_by(model, request)
    reply: ModelReply | Replied | None
    seconds = 0.0
    while (reply := await _recorded(run, step, fingerprint, key, endpoint)) is None:
        try:
            reply, seconds = await _attempt(run, step, model, request, held)
            break
        except ModelError as error:
            final = given_up(error, retries) if (delay := retry_delay(model, error, retries)) is None else None
            gave_up = (
                GaveUp(request=fingerprint, error=str(final), fault=final.fault)
                if final and final.fault != "fatal"
                else None
            )
            run.journal.record(
                AttemptFailed(step=step.id, error=str(error), key=key, endpoint=endpoint, gave_up=gave_up)
            )
            if final:
                raise final from None
            run.journal.push()
            await asyncio.sleep(delay or 0)
            retries += 1
    assert reply.usage is not None
    if isinstance(reply, Replied):
        await run.skip_time(step, reply.seconds)
    run.journal.record(
        Replied(
            step=step.id,
            message=without_reasoning(reply.message),
            usage=reply.usage,
            model=model.id,
            request=fingerprint,
            cost=cost_of(model, reply.usage),
            reused=isinstance(reply, Replied),
            finish=reply.finish,
            key=key,
            endpoint=reply.endpoint if isinstance(reply, Replied) else endpoint,
            seconds=reply.seconds if isinstance(reply, Replied) else round(seconds, 3) if key else 0,
            **held,
        )
    )
    return reply.finish


async def _recorded(run: Run, step: StepState, request: str, key: str | None, endpoint: str) -> Replied | None:
    """From the run that this one draws on, or else from the index. It is granted like any call."""
    reuse = run.scope.reuse
    recorded: Replied | AttemptFailed | None = None
    if not (reuse and reuse.anywhere):  # A base's replies may be from any endpoint.
        recorded = recorded_reply(run.state, step, request)
        recorded = recorded or recorded_failure(run.state, step, request, bool(reuse and reuse.offline))
    if recorded:
        await run.journal.request(Granted(step=step.id, reused=True))
    elif reuse and key:
        recorded = await run.journal.request_recorded(Granted(step=step.id, reused=True, key=key, endpoint=endpoint))
    if isinstance(recorded, AttemptFailed):
        assert recorded.gave_up is not None
        run.journal.record(recorded.model_copy(update={"step": step.id, "key": key}))
        raise ModelError(recorded.gave_up.error, recorded.gave_up.fault)
    if recorded is None and reuse and reuse.offline:
        # No failure of the member's, which its team might work around. It stops the top run.
        message = f"The model of {run.state.name} would have to be called, since its request is not recorded."
        raise Denied(NOT_RECORDED.model_copy(update={"message": message}))
    return recorded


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
) -> tuple[ModelReply, float]:
    """The reply, with its usage, and how long the model took."""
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
        began = time.monotonic()
        try:
            reply = await _respond(run, model, request, place)
        except ModelError as error:
            if error.fault == "rate_limit" and model.max_concurrency:
                await run.services.sender.request(run.scope.limiter, RateLimited(endpoint=model.endpoint))
            raise
    seconds = time.monotonic() - began
    if reply.usage:
        return reply, seconds
    usage = Usage(input_tokens=input_tokens, output_tokens=estimate_tokens([reply.message]), estimated=True)
    return reply.model_copy(update={"usage": usage}), seconds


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
