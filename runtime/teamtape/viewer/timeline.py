"""What went into a run, lane by lane, whether the run paid for it or took it from another, and each bar in full."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from starlette.exceptions import HTTPException

from teamtape.core.activity import Activity, activities, asked_by, model_of, request_of, turns_sent
from teamtape.core.history import conversation_of, merged
from teamtape.core.ids import parent_id, split_id
from teamtape.core.replay import ReplayedRuns, children
from teamtape.core.reuse import request_digest
from teamtape.core.state import CallState, RunState
from teamtape.schema import events as ev
from teamtape.schema.base import Json, json_or
from teamtape.schema.chat import Image, Message, Window
from teamtape.schema.events import Ended, RunStatus
from teamtape.schema.files import File
from teamtape.schema.history import NO_HISTORY, History
from teamtape.stores.history import history, member_history
from teamtape.stores.reading import Found
from teamtape.stores.replies import payer_of
from teamtape.stores.tapes import Tapes, sessions_where
from teamtape.viewer.query import Query, shown
from teamtape.viewer.sessions import find_run, session_showing, status_of

Lane = tuple[str, ...]
"""The names from the team down to a member."""

_NOT_FAILURES = (RunStatus.paused, RunStatus.stopped, RunStatus.cancelled)


class Placed(NamedTuple):
    lane: Lane
    activity: Activity
    reused: bool


def lanes_of(replay: ReplayedRuns, run: RunState, above: Lane = ()) -> Iterator[tuple[Lane, RunState]]:
    lane = (*above, run.name)
    yield lane, run
    for _, child in children(replay, run):
        yield from lanes_of(replay, child, lane)


def placed_activities(replay: ReplayedRuns) -> list[Placed]:
    """In the order begun, so that what was reused comes first."""
    done_by: defaultdict[str, list[Activity]] = defaultdict(list)
    for top, rows in replay.rows.items():
        for activity in activities(top, rows):
            if activity.kind != "usage":  # A report has no extent. It shows in the metrics.
                done_by[activity.run_id].append(activity)
    placed: dict[Activity, Placed] = {}
    for lane, run in lanes_of(replay, replay.top):
        for activity in _behind(replay, run, done_by):
            taken = activity.kind == "model" and not activity.made
            placed[activity] = Placed(lane, activity, taken or not _is_own(replay, activity.run_id))
    return sorted(placed.values(), key=lambda each: (each.activity.start, each.activity.position, each.activity.index))


def _is_own(replay: ReplayedRuns, run_id: str) -> bool:
    return split_id(run_id)[0] == replay.top.run_id


def _behind(replay: ReplayedRuns, run: RunState, done_by: dict[str, list[Activity]]) -> Iterator[Activity]:
    """A run's own activities, and those behind the replies and results that it kept from its source."""
    own = _is_own(replay, run.run_id)
    yield from (activity for activity in done_by[run.run_id] if own or activity.kind == "run")
    for exchange in (exchange for step in (*run.compactions, *run.steps) for exchange in step.exchanges):
        if not (own and exchange.run_id == run.run_id):
            yield from (activity for activity in done_by[exchange.run_id] if activity.closing is exchange.replied)
        for call in exchange.calls:
            if not (own and call.run_id == run.run_id):
                yield from (each for each in done_by[call.run_id] if (each.step, each.call) == (call.step, call.number))


def timeline_of(replay: ReplayedRuns, placed: list[Placed], status: str) -> Json:
    runs = dict(lanes_of(replay, replay.top))
    first_asked = {lane: number for number, lane in enumerate(runs)}
    lanes = sorted(runs, key=lambda lane: [first_asked[lane[:depth]] for depth in range(1, len(lane) + 1)])
    return {
        "lanes": [
            {"name": lane[-1], "path": lane, "depth": len(lane) - 1, "kind": runs[lane].definition.outline.kind}
            for lane in lanes
        ],
        "bars": [bar(replay, each, status) | {"lane": lanes.index(each.lane)} for each in placed],
    }


def bar(replay: ReplayedRuns, placed: Placed, status: str) -> dict[str, Json]:
    """`status` is the top run's."""
    activity = placed.activity
    run = replay.run(activity.run_id)
    if activity.kind in ("run", "model"):
        label = run.name if activity.kind == "run" else model_of(run, activity)
    else:
        label = run.steps[activity.step].calls[activity.call].call.name
    return {
        "id": activity.id,
        "kind": "function" if run.definition.outline.kind == "function" else activity.kind,
        "member": run.name,
        "label": label,
        "start": activity.start,
        "end": activity.end,
        "reused": placed.reused,
        "compacts": activity.kind == "model" and activity.step < 0,
        "outcome": _outcome(activity, status),
    }


def _outcome(activity: Activity, status: str) -> str:
    if activity.closing is None:
        abandoned = status == "interrupted" and activity.kind != "wait"
        return "cut off" if activity.cut_off or abandoned else "under way"
    if isinstance(activity.closing, Ended) and activity.closing.status in _NOT_FAILURES:
        return activity.closing.status.name
    if isinstance(activity.closing, ev.Suspended):
        return "handed over"
    return "done" if activity.error is None else "failed"


async def activity_view(tapes: Tapes, query: Query) -> Json:
    found, wanted = await find_run(tapes, query.text("id"), query.optional("session")), query.text("pick")
    replay = found.replay
    if (placed := next((each for each in placed_activities(replay) if each.activity.id == wanted), None)) is None:
        raise HTTPException(404, "This run has no such step.")
    activity = placed.activity
    run = replay.run(activity.run_id)
    if activity.kind == "model":
        details = await _model_call(tapes, found, run, activity)
    elif activity.kind == "run":
        details = _member_run(run, activity) | _briefing(replay, run)
    else:
        details = _tool_call(run, activity)
    source = await _source(tapes, run, activity) if placed.reused else None
    session = source and await session_showing(tapes, found.session, source)
    about = bar(replay, placed, await status_of(tapes, found.row, replay.top.status))
    return about | details | {"error": activity.error, "source": source, "source_session": session}


async def _source(tapes: Tapes, run: RunState, reused: Activity) -> str | None:
    """The top run that it was taken from. An evaluation finds a reply by its key, with no fork."""
    if reused.made or reused.replied is None:
        return split_id(run.run_id)[0]
    if reused.replied.key and (payer := await payer_of(tapes.connection, reused.replied.key, reused.start)):
        return payer
    return split_id(run.fork.base)[0] if run.fork else None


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
        "cut_chars": replied.cut_chars if replied else 0,
        "reply": _message(replied.message) if replied else None,
        "usage": replied.usage.model_dump() if replied else None,
        "cost": replied.cost if replied else None,
    }


async def _history(tapes: Tapes, found: Found, run: RunState, call: Activity) -> History:
    """The earlier turns as the call saw them, in the session where it was made."""
    if (row := await tapes.run(split_id(run.run_id)[0])) is None:
        return NO_HISTORY
    [session] = await sessions_where(tapes.connection, "key", [row.session])
    replay = ReplayedRuns(await tapes.snapshot(session, row), until=call.position)

    async def shown_to(run: RunState, window: Window | None) -> History:
        if turn := run.started.turn:
            return await history(tapes, session, turn, window, replay)
        told, team = NO_HISTORY, replay.run(parent_id(run.run_id) or "")
        if run.started.in_conversation:
            told = conversation_of(team, await shown_to(team, team.definition.window))
        return (
            merged(told, await member_history(tapes, session, replay, run.run_id, run.name, window), run.name, window)
            if window
            else told
        )

    run = replay.run(run.run_id)
    # Format 1 did not store the window.
    is_unstored = turns_sent(call) > len(run.prelude) and not (run.started.in_conversation or run.started.messages)
    return await shown_to(
        run, run.definition.window or (Window(runs=turns_sent(call)) if is_unstored and not run.compactions else None)
    )


def _message(message: Message) -> Json:
    return {
        "role": message.role,
        "text": message.content,
        "images": [part.url for part in message.parts if isinstance(part, Image)],
        "files": [{"name": part.name, "size": part.size} for part in message.parts if isinstance(part, File)],
        "reasoning": message.reasoning,
        "calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        "answers": message.tool_call_id,
    }


def attachments(event: ev.Started | ev.ToolEnded) -> dict[str, Json]:
    files = [{"name": file.name, "size": file.size} for file in event.files]
    return {"images": [image.url for image in event.images], "files": files}


def proposed_arguments(call: CallState) -> str:
    """As the model wrote them, before a person edited them."""
    return shown(json_or(call.call.arguments or "{}")) or call.call.arguments


def _tool_call(run: RunState, activity: Activity) -> dict[str, Json]:
    call, closing = run.steps[activity.step].calls[activity.call], activity.closing
    details: dict[str, Json] = {"input": shown(call.arguments) or call.call.arguments, "ran": activity.made}
    if call.edited is not None:
        details["proposed"] = proposed_arguments(call)
    if isinstance(activity.opening, ev.ToolHeld):
        details |= {"waits_for": activity.opening.kind, "reason": activity.opening.reason}
    if isinstance(closing, ev.Settled):
        resolution = closing.resolution
        details |= {
            "resolution": resolution.model_dump(exclude={"result", "tool_args"}),
            "output": shown(resolution.result),
        }
    if isinstance(closing, ev.ToolEnded):
        details |= {"output": shown(closing.output), "state": _change(closing.state), **attachments(closing)}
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
