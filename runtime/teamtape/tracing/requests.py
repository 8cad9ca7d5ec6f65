"""What a model was sent. The tape keeps only a request's digest, so the request is built again from the fold."""

from collections.abc import Sequence

from teamtape.core.fold import apply
from teamtape.core.ids import SEPARATOR, parent_id, split_id
from teamtape.core.prompts import earlier_turns, request_for
from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import RunState
from teamtape.core.structured import OutputSchema
from teamtape.schema.chat import Message, ModelRequest
from teamtape.schema.codec import decode_specs
from teamtape.schema.events import Granted, Plan, Replied, Started
from teamtape.schema.steps import Verdict
from teamtape.tracing.activity import Activity


def turns_sent(call: Activity) -> int:
    """How many earlier turns the request held."""
    return _told(call).history_turns


def model_of(run: RunState, call: Activity) -> str:
    return _told(call).model or str((run.definition.model or {}).get("id", ""))


def _told(call: Activity) -> Granted | Replied:
    event = call.replied or call.opening
    assert isinstance(event, Granted | Replied)
    return event


def request_of(replay: ReplayedRuns, call: Activity, history: Sequence[Sequence[Message]] = ()) -> ModelRequest:
    """The request of a model call. The session's earlier turns are on other tapes, so they are passed in."""
    run = _as_it_stood(replay, call)
    step, asked = run.steps[call.step], asked_by(replay, run)
    earlier = earlier_turns(run, history)
    kept = earlier[max(0, len(earlier) - turns_sent(call)) :]
    offers = decode_specs(asked.offers if asked else None)
    return request_for(run, step, kept, offers, _output_schema(run, step.plan, asked))


def _as_it_stood(replay: ReplayedRuns, call: Activity) -> RunState:
    """Folded up to the very event, since a reused reply shares its row with what followed it."""
    top, path = split_id(call.run_id)
    run = None
    for row in replay.rows[top]:
        if row.path == path and row.position <= call.position:
            for event in row.events[: call.index if row.position == call.position else None]:
                if isinstance(event, Started):
                    run = replay.begin(call.run_id, event, row.at)
                elif run:
                    apply(run, event, row.at)
    assert run is not None
    return run


def asked_by(replay: ReplayedRuns, run: RunState) -> Plan | None:
    """The ask that started a member's run."""
    parent = parent_id(run.run_id)
    return replay.run(parent).steps[int(run.run_id.rpartition(SEPARATOR)[2])].plan if parent else None


def _output_schema(run: RunState, own: Plan, asked: Plan | None) -> OutputSchema | None:
    if own.output_schema:
        return OutputSchema(own.output_schema)
    if asked and asked.reviews is not None:
        return OutputSchema.of(Verdict)
    if asked and asked.output_schema:
        return OutputSchema(asked.output_schema)
    schema = run.definition.outline.output_schema
    return OutputSchema(schema) if schema else None
