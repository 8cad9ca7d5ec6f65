"""Getting one reply from a model. Every attempt, retries and fallbacks included, is granted beforehand."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from teamtape.core.budget import estimate_tokens
from teamtape.core.prompts import earlier_turns, request_for
from teamtape.core.reasoning import AnswerStream, without_reasoning
from teamtape.core.reuse import recorded_reply, request_digest
from teamtape.core.state import StepState
from teamtape.core.structured import Form
from teamtape.engine.asking import planned_model
from teamtape.engine.blueprint import with_fallbacks
from teamtape.engine.run import Run, describe
from teamtape.engine.streaming import TextSender
from teamtape.models.base import Model
from teamtape.schema.chat import ModelReply, ModelRequest, Usage
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.schema.events import AttemptFailed, Granted, Replied
from teamtape.schema.mail import Accepted, Acquire, Note, Report

_MAX_RESERVED_INPUT = 32_000
_RESERVED_OUTPUT = 256
_MAX_BACKOFF_SECONDS = 30


async def obtain_reply(run: Run, step: StepState, form: Form | None) -> str:
    """Record a reply, and return how it finished. Raises `ModelError` once every model has failed for good."""
    if (first := planned_model(run, step) or run.model) is None:
        raise ConfigurationError(f"{run.blueprint.name} has no model to write the answer with. Pass model=.")
    *others, last = with_fallbacks(first)
    for model in others:
        try:
            return await _with_retries(run, step, form, model)
        except ModelError:
            continue
    return await _with_retries(run, step, form, last)


async def _with_retries(run: Run, step: StepState, form: Form | None, model: Model) -> str:
    earlier, retries = earlier_turns(run.state, run.history), 0
    while True:
        kept = earlier[run.dropped_turns :]
        request = request_for(run.state, step, kept, run.offers, form)
        fingerprint = request_digest(model.describe(), request)
        if recorded := recorded_reply(run.state, step, fingerprint):
            run.journal.record(recorded.model_copy(update={"message": without_reasoning(recorded.message)}))
            return "stop"
        try:
            reply, usage = await _attempt(run, step, model, request, len(kept))
        except ModelError as error:
            run.journal.record(AttemptFailed(step=step.id, error=str(error)))
            if error.fault == "context" and kept:
                run.dropped_turns += max(1, len(kept) // 2)
                continue
            if error.fault not in ("transient", "rate_limit") or retries >= model.retries:
                if retries:
                    raise ModelError(f"{error} (tried {retries + 1} times)", error.fault) from None
                raise
            run.journal.push()
            await asyncio.sleep(_backoff(model, retries, error.retry_after))
            retries += 1
            continue
        replied = Replied(
            step=step.id,
            message=without_reasoning(reply.message),
            usage=usage,
            model=model.id,
            request=fingerprint,
            cost=model.prices.cost(usage) if model.prices else None,
            history_turns=len(kept),
            dropped_turns=run.dropped_turns,
        )
        run.journal.record(replied)
        return reply.finish


def _backoff(model: Model, retries: int, retry_after: float | None) -> float:
    if retry_after is not None:
        return retry_after * random.uniform(1, 1.2)
    return min(model.retry_delay * 2.0 ** min(retries, 30), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


async def _attempt(
    run: Run, step: StepState, model: Model, request: ModelRequest, history_turns: int
) -> tuple[ModelReply, Usage]:
    input_tokens = estimate_tokens(request.messages, request.tools)
    reserved = Usage(
        input_tokens=min(input_tokens, _MAX_RESERVED_INPUT),
        output_tokens=min(model.max_output_tokens or _RESERVED_OUTPUT, _RESERVED_OUTPUT),
    )
    tokens, cost = reserved.input_tokens + reserved.output_tokens, model.prices.cost(reserved) if model.prices else 0
    run.services.model_classes.add(type(model))
    async with _place_at(run, model):
        other = None if model is run.blueprint.model else model.id
        await run.journal.request(
            Granted(step=step.id, tokens=tokens, cost=cost, model=other, history_turns=history_turns)
        )
        try:
            reply = await _respond(run, model, request)
        except ModelError as error:
            if error.fault == "rate_limit" and model.max_concurrency:
                await run.services.post.request(run.scope.gate, Report(endpoint=model.endpoint))
            raise
    estimate = reply.usage or Usage(
        input_tokens=input_tokens, output_tokens=estimate_tokens([reply.message]), estimated=True
    )
    return reply, estimate


async def _respond(run: Run, model: Model, request: ModelRequest) -> ModelReply:
    sender = TextSender(run)
    stream = AnswerStream(sender.send, lambda: sender.withdraw("It was the model's reasoning."))
    try:
        reply = await model.respond(request, stream.write if run.scope.stream else None)
        if run.scope.stream:
            stream.close(without_reasoning(reply.message).content or "")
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
    admitted: asyncio.Future[None] = asyncio.Future()

    def on_note(note: Note) -> None:
        if isinstance(note, Accepted) and not admitted.done():
            admitted.set_result(None)

    run.journal.push()
    acquire = Acquire(endpoint=model.endpoint, limit=model.max_concurrency)
    holding = asyncio.create_task(run.services.post.request(run.scope.gate, acquire, on_note))
    try:
        with run.watch.waiting():
            await asyncio.wait([admitted, holding], return_when=asyncio.FIRST_COMPLETED)
        if holding.done():
            holding.result()
        yield
    finally:
        holding.cancel()
