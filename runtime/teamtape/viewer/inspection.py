"""One bar of a timeline in full: what a model was sent and answered, or a tool's or member's input and result."""

import json

from teamtape.core.ids import parent_id, split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.reuse import request_digest
from teamtape.core.state import RunState
from teamtape.schema import events as ev
from teamtape.schema.base import Json
from teamtape.schema.chat import History, Image, Message, Window
from teamtape.stores.lookup import history
from teamtape.stores.rows import SESSION_COLUMNS, SessionRow
from teamtape.stores.tapes import Tapes
from teamtape.tracing.activity import Activity
from teamtape.tracing.requests import asked_by, request_of, turns_sent
from teamtape.viewer.query import NotFound, Query, shown
from teamtape.viewer.summaries import Found, find_run, status_of
from teamtape.viewer.timeline import bar, placed_activities


async def activity_view(tapes: Tapes, query: Query) -> Json:
    found, wanted = await find_run(tapes, query.text("id"), query.optional("session")), query.text("pick")
    replay = found.replay
    if (placed := next((each for each in placed_activities(replay) if each.activity.id == wanted), None)) is None:
        raise NotFound("This run has no such step.")
    activity = placed.activity
    run = replay.run(activity.run_id)
    if activity.kind == "model":
        details = await _model_call(tapes, found, run, activity)
    elif activity.kind == "run":
        details = _member_run(run, activity) | _briefing(replay, run)
    else:
        details = _tool_call(run, activity)
    source = split_id(run.fork.base if run.fork and activity.kind == "model" and not activity.made else run.run_id)[0]
    about = bar(replay, placed, await status_of(tapes, found.row, replay.top.status))
    return about | details | {"error": activity.error, "source": source if placed.reused else None}


async def _model_call(tapes: Tapes, found: Found, run: RunState, call: Activity) -> dict[str, Json]:
    request = request_of(found.replay, call, await _history(tapes, found, run, call))
    replied, model = call.replied, run.definition.model
    return {
        "request": {
            "messages": [_message(message) for message in request.messages],
            "tools": [spec.model_dump() | {"parameters": shown(spec.parameters)} for spec in request.tools],
            "tool_choice": request.tool_choice,
            "output_schema": shown(request.output_schema),
        },
        # The digest covers the model's settings too, and only those of the run's own model are on the tape.
        "verified": bool(replied and model and request_digest(model, request) == replied.request),
        "history_turns": turns_sent(call),
        "dropped_turns": replied.dropped_turns if replied else 0,
        "reply": _message(replied.message) if replied else None,
        "usage": replied.usage.model_dump() if replied else None,
        "cost": replied.cost if replied else None,
    }


async def _history(tapes: Tapes, found: Found, run: RunState, call: Activity) -> History:
    """The earlier turns as the call saw them, in the session where it was made."""
    top = found.replay.run(split_id(run.run_id)[0])
    wanted, turn = turns_sent(call) - len(run.prelude), top.started.turn
    if wanted <= 0 or turn is None or (row := await tapes.run(top.run_id)) is None:
        return ()
    [values] = await tapes.connection.fetch(
        f"SELECT {SESSION_COLUMNS} FROM {{t}}_sessions WHERE key = ?", [row.session]
    )
    member = (run.name, found.replay) if run.path else None
    return await history(tapes, SessionRow(*values), turn.history, Window(runs=wanted), member)


def _message(message: Message) -> Json:
    return {
        "role": message.role,
        "text": message.content,
        "images": [part.url for part in message.parts if isinstance(part, Image)],
        "calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        "answers": message.tool_call_id,
    }


def _tool_call(run: RunState, activity: Activity) -> dict[str, Json]:
    call, closing = run.steps[activity.step].calls[activity.call], activity.closing
    details: dict[str, Json] = {"input": shown(call.arguments) or call.call.arguments, "ran": activity.made}
    if isinstance(activity.opening, ev.ToolHeld):
        details |= {"waits_for": activity.opening.kind, "reason": activity.opening.reason}
    if isinstance(closing, ev.Settled):
        resolution = closing.resolution
        details |= {"resolution": resolution.model_dump(exclude={"result"}), "output": shown(resolution.result)}
    if isinstance(closing, ev.ToolEnded):
        details |= {"output": shown(closing.output), "state": _change(closing.state)}
    return details


def _member_run(run: RunState, activity: Activity) -> dict[str, Json]:
    details: dict[str, Json] = {"input": shown(run.input), "state_before": shown(json.loads(run.started.state) or None)}
    if isinstance(ended := activity.closing, ev.Ended):
        moves = [{"id": move.id, "name": move.name, "arguments": shown(move.arguments)} for move in ended.moves]
        details |= {"output": shown(ended.output), "moves": moves, "state": _change(ended.state)}
    return details


def _briefing(replay: ReplayedRuns, run: RunState) -> dict[str, Json]:
    """What else a function was told. An agent's input is a prompt, which already holds it."""
    parent, plan = parent_id(run.run_id), asked_by(replay, run)
    if parent is None or plan is None or run.definition.outline.kind != "function":
        return {}
    steps = replay.run(parent).public_steps()
    seen = {steps[number].member: shown(steps[number].output) for number in plan.sees if steps[number].ok}
    return {"feedback": plan.feedback, "seen": list(seen.items())}


def _change(delta: ev.Delta) -> str | None:
    return shown(delta.model_dump(include={"put", "drop"}, exclude_defaults=True) or None)
