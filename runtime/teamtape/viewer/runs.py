"""One run: its answer, its timeline, the protocol's decisions, and its budgets against their use."""

from collections import defaultdict
from collections.abc import Iterator

from teamtape.core.budget import Account
from teamtape.core.ids import path_and_ancestors, split_id
from teamtape.core.replay import ReplayedRuns, children, family
from teamtape.core.report import output_of
from teamtape.core.state import RunState, StepState
from teamtape.schema.base import Json
from teamtape.schema.limits import Limits
from teamtape.schema.outputs import Requirement
from teamtape.schema.steps import SELF, SUPERVISOR, Step
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import Query, shown, snippet
from teamtape.viewer.sessions import read_turns
from teamtape.viewer.summaries import find_run, summary
from teamtape.viewer.timeline import Placed, placed_activities, timeline_of


async def run_view(tapes: Tapes, query: Query) -> Json:
    session, row, replay = found = await find_run(tapes, query.text("id"), query.optional("session"))
    output, placed = output_of(replay), placed_activities(replay)
    about = await summary(tapes, found, output)
    return about | {
        "protocol": replay.top.definition.outline.protocol,
        "input": shown(output.input),
        "answer": shown(output.content),
        "partial": shown(output.partial),
        "error": output.error,
        "state": shown(output.session_state or None),
        "requirements": [_requirement(each) for each in output.requirements],
        "timeline": timeline_of(replay, placed, about["status"]),
        "decisions": list(_decisions(replay, replay.top, _bars_of_steps(placed))),
        "budgets": _budgets(replay),
        "attempts": (await read_turns(tapes, session, row.turn, row.turn))[0],
    }


def _requirement(requirement: Requirement) -> Json:
    about = requirement.model_dump(include={"id", "kind", "member", "tool_name", "reason"})
    return about | {"arguments": shown(requirement.tool_args)}


def _bars_of_steps(placed: list[Placed]) -> dict[object, str]:
    """The bar that stands for each member's run, by its id; for each reply, by its identity; and for a step's latest
    attempt that gave no reply, by run and step."""
    bars: dict[object, str] = {}
    for _, activity, _ in placed:
        if activity.kind == "run":
            bars[activity.run_id] = activity.id
        elif activity.replied:
            bars[id(activity.replied)] = activity.id
        elif activity.kind == "model":
            bars[activity.run_id, activity.step] = activity.id
    return bars


def _decisions(replay: ReplayedRuns, run: RunState, bars: dict[object, str], depth: int = 0) -> Iterator[Json]:
    """A run's asks, refusals and stops. A nested team's follow the ask that started it."""
    members = {step.id: child for step, child in children(replay, run)}
    for step in output_of(replay, run).steps:
        about = _decision(run, step) | {"depth": depth}
        if step.kind == "ask":
            about |= _result(run, run.steps[step.id], members.get(step.id), bars)
            about["reused"] = split_id(run.steps[step.id].origin.run_id)[0] != replay.top.run_id
        yield about
        if (child := members.get(step.id)) and child.definition.outline.kind == "team":
            yield from _decisions(replay, child, bars, depth + 1)


def _decision(run: RunState, step: Step) -> dict[str, Json]:
    plain = step.model_dump(include={"id", "kind", "reason", "round", "done", "verdict"})
    return plain | {
        "member": run.name if step.member == SELF else step.member,
        "decided_by": run.name if step.decided_by == SELF else step.decided_by,
        "supervises": step.member == SUPERVISOR,
        "task": snippet(step.task),
        "feedback": snippet(step.feedback),
        "output": snippet(step.output),
        "error": snippet(step.error),
        "moves": [move.name for move in step.moves],
    }


def _result(run: RunState, step: StepState, child: RunState | None, bars: dict[object, str]) -> dict[str, Json]:
    key = child.run_id if child else id(step.exchanges[-1].replied) if step.exchanges else (run.run_id, step.id)
    return {"bar": bars.get(key), "corrected": bool(step.result and step.result.corrected)}


def _budgets(replay: ReplayedRuns) -> list[Json]:
    """The run's limits, and those that its members set themselves, with the use that the engine counted."""
    top = replay.top
    # The index forgets a run's accounts once it completes, so they are added up again.
    accounts: defaultdict[str, Account] = defaultdict(Account)
    for row in replay.rows[top.run_id]:
        for event in row.events:
            amounts = accounts[row.path].charge(event)
            for holder in path_and_ancestors(row.path):
                accounts[holder].add(amounts)
    own = [run for run in family(replay, top) if split_id(run.run_id)[0] == top.run_id]
    return [_budget(run, accounts[run.path]) for run in own if run is top or run.terms.limits]


def _budget(run: RunState, account: Account) -> Json:
    limits, used = run.terms.limits, account.spent | {"max_rounds": run.round, "timeout_seconds": run.duration}
    names = [name for name in Limits.model_fields if name in limits or (not run.path and used.get(name))]
    return {
        "member": run.name if run.path else None,
        "limits": [{"name": name, "limit": limits.get(name), "used": used.get(name, 0)} for name in names],
    }
