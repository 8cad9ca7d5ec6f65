"""What went into a run, lane by lane, whether the run paid for it or took it from another."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns, children
from teamtape.core.state import RunState
from teamtape.schema.base import Json
from teamtape.schema.events import Ended, RunStatus
from teamtape.tracing.activity import Activity, activities
from teamtape.tracing.requests import model_of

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
    for exchange in (exchange for step in run.steps for exchange in step.exchanges):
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
            {"name": lane[-1], "depth": len(lane) - 1, "kind": runs[lane].definition.outline.kind} for lane in lanes
        ],
        "bars": [bar(replay, each, status) | {"lane": lanes.index(each.lane)} for each in placed],
    }


def bar(replay: ReplayedRuns, placed: Placed, status: str) -> dict[str, Json]:
    """`status` is the top run's."""
    activity = placed.activity
    run = replay.run(activity.run_id)
    if activity.kind == "run":
        label = run.name
    elif activity.kind == "model":
        label = model_of(run, activity)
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
        "outcome": _outcome(activity, status),
    }


def _outcome(activity: Activity, status: str) -> str:
    if activity.closing is None:
        abandoned = status == "interrupted" and activity.kind != "wait"
        return "cut off" if activity.cut_off or abandoned else "under way"
    if isinstance(activity.closing, Ended) and activity.closing.status in _NOT_FAILURES:
        return activity.closing.status.name
    return "done" if activity.error is None else "failed"
