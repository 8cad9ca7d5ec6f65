"""A step's request within the model's context: summarised if the user asked for that, and otherwise cut."""

import time
from typing import Any

from teamtape.core.budget import estimate_tokens
from teamtape.core.clipping import chars_in
from teamtape.core.fitting import SHORTEST, fit
from teamtape.core.history import earlier_turns
from teamtape.core.prompts import kept_turns, request_for
from teamtape.core.state import StepState
from teamtape.core.structured import OutputSchema
from teamtape.engine.compaction import compact
from teamtape.engine.model_call import call_model
from teamtape.engine.run import Run
from teamtape.models.base import Model
from teamtape.schema.base import digest
from teamtape.schema.chat import ModelRequest, Text
from teamtape.schema.errors import ModelError
from teamtape.schema.history import ContextLimit, Shortening

_REMEMBERED_SECONDS = 24 * 3600
"""A server's limit may be raised, and a request that is cut beforehand would never show that."""
_MOST_REFUSALS = 12


class _Request:
    """A step's request, whole and in its shorter forms."""

    def __init__(self, run: Run, step: StepState, output_schema: OutputSchema | None) -> None:
        self._run, self._step, self._output_schema = run, step, output_schema
        self.earlier = earlier_turns(run.state, run.history)
        self.turns = sum(not turn.summary for turn in self.earlier)
        self.whole = request_for(run.state, step, self.earlier, run.offers, output_schema)

    def without(self, dropped: int, shortening: Shortening | None) -> ModelRequest:
        if not (dropped or shortening):
            return self.whole
        run, kept = self._run, kept_turns(self.earlier, self.turns - dropped)
        return request_for(run.state, self._step, kept, run.offers, self._output_schema, shortening)

    def tokens(self, dropped: int = 0, shortening: Shortening | None = None) -> int:
        request = self.without(dropped, shortening)
        return estimate_tokens(request.messages, request.tools)

    def least_tokens(self) -> int:
        return self.tokens(self.turns, SHORTEST)

    def held(self, dropped: int, shortening: Shortening | None) -> dict[str, Any]:
        """What a reply records of it."""
        kept = self.turns - dropped
        cut = sum(turn.cut_chars for turn in kept_turns(self.earlier, kept))
        if shortening:
            cut += chars_in(self.without(dropped, None).messages) - chars_in(self.without(dropped, shortening).messages)
        return {"history_turns": kept, "dropped_turns": dropped, "shortening": shortening, "cut_chars": cut}


async def fitted_call(
    run: Run, step: StepState, output_schema: OutputSchema | None, model: Model, has_fallback: bool
) -> str:
    """Record a reply, and return how it finished."""
    limit, refusals = _known_limit(run, model), 0
    while True:
        request = _Request(run, step, output_schema)
        dropped, shortening = 0, None
        if (room := _room(run, request, limit)) is not None:
            if await compact(run, step, room, model):
                continue
            if limit is None or room < limit.fits:
                # A long question may pass the user's max_tokens by itself, and the server may well take that.
                room = max(room, request.least_tokens() + room // 2)
            room = min(room, limit.fits) if limit else room
            dropped, shortening = fit(request.tokens, request.turns, room)
            if shortening and has_fallback and limit and room == limit.fits:
                raise ModelError(f"The request is too long for {model.id}.", "context")  # The next may take it whole.
        sent = request.without(dropped, shortening)
        found = None if refusals and _has_attachments(sent) else limit
        try:
            finish = await call_model(run, step, model, sent, **request.held(dropped, shortening), limit=found)
        except ModelError as error:
            if error.fault != "context":
                raise
            size, least = request.tokens(dropped, shortening), request.least_tokens()
            if size <= least and not await compact(run, step, size // 2, model):
                raise
            limit = _after_refusal(limit, _name(model), size, least, refusals := refusals + 1)
            continue
        if found:
            run.spec.context_limits[found.model] = found
        return finish


def _after_refusal(known: ContextLimit | None, model: str, size: int, least: int, refusals: int) -> ContextLimit:
    """Try what has fitted before, or else half of what can be left out."""
    fits = least if refusals >= _MOST_REFUSALS else (min(least, size - 1) + size) // 2
    if known and fits < known.fits < size:
        fits = known.fits
    return ContextLimit(model=model, fits=fits, refused=size, found_at=time.time())


def _has_attachments(request: ModelRequest) -> bool:
    """Their tokens are estimated too roughly for a refusal to say anything about other requests."""
    return not all(isinstance(part, Text) for message in request.messages for part in message.parts)


def _room(run: Run, request: _Request, limit: ContextLimit | None) -> int | None:
    """The size to bring the request down to, if it is too long."""
    if compaction := run.spec.compaction:  # A summary loses little, so nothing that might be refused is tried.
        room = min(compaction.max_tokens, limit.fits) if limit else compaction.max_tokens
        return room if request.tokens() > room else None
    return limit.fits if limit and request.tokens() >= limit.refused else None


def _name(model: Model) -> str:
    return digest(model.id, model.endpoint)


def _known_limit(run: Run, model: Model) -> ContextLimit | None:
    """As this team has found it in this actor, or else an earlier turn of the session."""
    if not (run.spec.context_limits or run.history.limits):
        return None
    limit = run.spec.context_limits.get(name := _name(model)) or run.history.limits.get(name)
    return limit if limit and time.time() - limit.found_at < _REMEMBERED_SECONDS else None
