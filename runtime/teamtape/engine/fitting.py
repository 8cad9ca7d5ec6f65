"""A step's request within the model's context: summarised if the user asked for that, and otherwise cut."""

import time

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

    def cut_chars(self, dropped: int, shortening: Shortening | None) -> int:
        by_window = (
            sum(turn.cut_chars for turn in kept_turns(self.earlier, self.turns - dropped)) if self.earlier else 0
        )
        if shortening is None:
            return by_window
        return (
            by_window
            + chars_in(self.without(dropped, None).messages)
            - chars_in(self.without(dropped, shortening).messages)
        )


async def fitted_call(
    run: Run, step: StepState, output_schema: OutputSchema | None, model: Model, has_fallback: bool
) -> str:
    """Record a reply, and return how it finished. Each refusal for length halves what can be left out."""
    limit, refusals = _known_limit(run, model), 0
    while True:
        request = _Request(run, step, output_schema)
        dropped, shortening = 0, None
        if (room := _room(run, request, limit)) is not None:
            if await compact(run, step, room, model):
                continue
            dropped, shortening = fit(request.tokens, request.turns, room)
            if shortening and has_fallback and limit and room == limit.fits:
                raise ModelError(f"The request is too long for {model.id}.", "context")  # The next may take it whole.
        sent = request.without(dropped, shortening)
        # Pictures and PDFs are estimated too roughly to say anything about other requests.
        found = (
            limit
            if not refusals or all(isinstance(part, Text) for each in sent.messages for part in each.parts)
            else None
        )
        held = {"history_turns": request.turns - dropped, "dropped_turns": dropped, "shortening": shortening}
        try:
            finish = await call_model(
                run, step, model, sent, **held, cut_chars=request.cut_chars(dropped, shortening), limit=found
            )
        except ModelError as error:
            if error.fault != "context":
                raise
            size, least = request.tokens(dropped, shortening), request.tokens(request.turns, SHORTEST)
            if size <= least and not (run.spec.compaction and await compact(run, step, size // 2, model)):
                raise
            fits = least if (refusals := refusals + 1) >= _MOST_REFUSALS else (min(least, size - 1) + size) // 2
            limit = ContextLimit(model=_name(model), fits=fits, refused=size, found_at=time.time())
            continue
        if found:
            run.spec.context_limits[found.model] = found
        return finish


def _room(run: Run, request: _Request, limit: ContextLimit | None) -> int | None:
    """The size to bring the request down to, if it is too long."""
    compaction = run.spec.compaction
    if not (compaction or limit):
        return None
    size = request.tokens()
    rooms = [compaction.max_tokens] if compaction and size > compaction.max_tokens else []
    return min([*rooms, limit.fits] if limit and size >= limit.refused else rooms, default=None)


def _name(model: Model) -> str:
    return digest(model.id, model.endpoint)


def _known_limit(run: Run, model: Model) -> ContextLimit | None:
    """As this team has found it in this actor, or else an earlier turn of the session."""
    if not (run.spec.context_limits or run.history.limits):
        return None
    limit = run.spec.context_limits.get(name := _name(model)) or run.history.limits.get(name)
    return limit if limit and time.time() - limit.found_at < _REMEMBERED_SECONDS else None
