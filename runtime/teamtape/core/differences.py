"""Where a run that found no recorded reply first differs from the run that it was meant to repeat."""

import difflib
import json
from collections.abc import Iterator

from teamtape.core.activity import Activity, activities, request_of
from teamtape.core.clipping import clipped
from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns, family
from teamtape.core.state import Exchange, RunState
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import ModelRequest, Text, content_of
from teamtape.schema.events import Granted
from teamtape.schema.limits import NOT_RECORDED

_MAX_CHARS = 4000
_ALL = 10**9


def first_difference(then: ReplayedRuns, now: ReplayedRuns) -> str:
    runs = list(family(now, now.top))
    stopped = (run for run in runs if run.ended and run.ended.stop_reason == NOT_RECORDED.reason)
    waiting = ((run, step) for run in stopped for step in (*run.compactions, *run.steps))
    run, step = next((run, step) for run, step in waiting if step.outstanding and not step.is_member)
    number = [each.run_id for each in runs if each.name == run.name].index(run.run_id)
    answered = len(exchanges_of(run))
    olds = [each for each in family(then, then.top) if each.name == run.name][number:]
    if not olds or len(exchanges_of(olds[0])) <= answered:
        return f"It is call {answered + 1} of {run.name}, which the recorded run did not make."
    old = exchanges_of(olds[0])[answered]
    top = split_id(old.run_id)[0]
    recorded = next(each for each in activities(top, then.rows[top]) if each.closing is old.replied)
    missing = Activity(
        "model", run.run_id, now.position(run.run_id), _ALL, Granted(step=step.id, history_turns=_ALL), 0
    )
    before = _lines(olds[0].definition.model, request_of(then, recorded))
    after = _lines(run.definition.model, request_of(now, missing))
    if not (diff := "\n".join(difflib.unified_diff([*before], [*after], "recorded", "now", n=1, lineterm=""))):
        return (
            f"Call {answered + 1} of {run.name} differs only in the earlier turns that it is shown, or it was recorded "
            "at another endpoint or in format 1, in which case reuse= must name that evaluation."
        )
    return f"Call {answered + 1} of {run.name} differs from the recorded one:\n{clipped(diff, _MAX_CHARS)}"


def exchanges_of(run: RunState) -> list[Exchange]:
    return [exchange for step in (*run.steps, *run.compactions) for exchange in step.exchanges]


def _lines(model: dict[str, Json] | None, request: ModelRequest) -> Iterator[str]:
    yield from (f"model {name}: {value}" for name, value in (model or {}).items())
    yield from (
        f"tool {spec.name}: {json.dumps([spec.description, spec.parameters], ensure_ascii=False)}"
        for spec in request.tools
    )
    yield f"tool_choice: {request.tool_choice}"
    yield f"output_schema: {json.dumps(request.output_schema, ensure_ascii=False)}"
    for message in request.messages:
        for part in message.parts:
            text = part.text if isinstance(part, Text) else f"[attachment {digest(content_of(part))}]"
            yield from (f"{message.role}: {line}" for line in text.split("\n"))
        yield from (f"{message.role} calls {call.name}({call.arguments})" for call in message.tool_calls)
