"""A run, with its answer, timeline, decisions and budgets, and two runs side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from teamtape.core.budget import Account
from teamtape.core.ids import path_and_ancestors, split_id
from teamtape.core.replay import ReplayedRuns, children, family
from teamtape.core.report import output_of
from teamtape.core.state import RunState, StepState
from teamtape.schema.base import Json
from teamtape.schema.events import Heard, Sent
from teamtape.schema.limits import Limits
from teamtape.schema.outputs import Requirement, RunOutput, TeamRunOutput
from teamtape.schema.steps import SELF, SUPERVISOR, Step
from teamtape.stores.reading import Found
from teamtape.stores.scored import scored_item
from teamtape.stores.tapes import Tapes
from teamtape.viewer.difference import difference
from teamtape.viewer.markdown import markdown
from teamtape.viewer.query import Query, shown, snippet
from teamtape.viewer.sessions import find_run, read_turns, session_showing, summary, unrecorded_seconds
from teamtape.viewer.timeline import Placed, attachments, placed_activities, proposed_arguments, timeline_of


async def run_view(tapes: Tapes, query: Query) -> Json:
    session, row, replay = found = await find_run(tapes, query.text("id"), query.optional("session"))
    output, placed = output_of(replay), placed_activities(replay)
    about = await summary(tapes, found, output)
    return about | {
        "protocol": replay.top.definition.outline.protocol,
        "input": shown(output.input),
        **attachments(replay.top.started),
        "sent": _sent(replay),
        "answer": shown(output.content),
        "markdown": markdown(output.content),
        "warnings": output.warnings,
        "edited": list(_edited_calls(replay)),
        "partial": shown(output.partial),
        "error": output.error,
        "state": shown(output.session_state or None),
        "requirements": [requirement(each) for each in output.requirements],
        "timeline": timeline_of(replay, placed, about["status"]),
        "decisions": list(_decisions(replay, replay.top, _bars_of_steps(placed))),
        "budgets": _budgets(replay, about["status"]),
        "attempts": (await read_turns(tapes, session, row.turn, row.turn))[0],
    }


def requirement(waiting: Requirement) -> Json:
    about = waiting.model_dump(include={"id", "kind", "member", "tool_name", "reason"})
    earlier = [{"name": each.tool_name, "arguments": shown(each.tool_args)} for each in waiting.earlier]
    return about | {"arguments": shown(waiting.tool_args), "earlier": earlier}


def _sent(replay: ReplayedRuns) -> list[Json]:
    """What the user added after the question."""
    top = replay.top
    events = [event for row in replay.rows[top.run_id] if not row.path for event in row.events]
    refused = {event.id for event in events if isinstance(event, Heard) and event.text is None}
    return [
        *({"text": each.text, "fate": "heard"} for each in top.heard),
        *({"text": each.text, "fate": "refused"} for each in events if isinstance(each, Sent) and each.id in refused),
        *({"text": each.text, "fate": "not heard"} for each in top.inbox.values()),
    ]


def _edited_calls(replay: ReplayedRuns) -> Iterator[Json]:
    for run in family(replay, replay.top):
        for call in (call for step in run.steps for call in step.calls if call.edited is not None):
            about = {"member": run.name, "tool_name": call.call.name, "by": call.resolution and call.resolution.by}
            yield about | {"pieces": difference(proposed_arguments(call), shown(call.edited) or "")}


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


def _decisions(
    replay: ReplayedRuns, run: RunState, bars: dict[object, str], above: tuple[int, ...] = ()
) -> Iterator[Json]:
    """A run's asks, refusals and stops. A nested team's follow the ask that started it."""
    members = {step.id: child for step, child in children(replay, run)}
    compactions = iter(run.compactions)
    for step in output_of(replay, run).steps:
        path = (*above, step.id)
        about = _decision(run, step) | {"depth": len(above), "path": path, "key": f"{step.kind} {path}"}
        if step.kind == "ask":
            about |= _result(run, run.steps[step.id], members.get(step.id), bars)
            about["reused"] = split_id(run.steps[step.id].origin.run_id)[0] != replay.top.run_id
        elif step.kind == "compact":
            about |= _result(run, next(compactions), None, bars)
        yield about
        if (child := members.get(step.id)) and child.definition.outline.kind == "team":
            yield from _decisions(replay, child, bars, path)


def _decision(run: RunState, step: Step) -> dict[str, Json]:
    plain = step.model_dump(include={"id", "kind", "reason", "round", "done", "verdict", "feedback", "error"})
    return plain | {
        "member": run.name if step.member == SELF else step.member,
        "decided_by": run.name if step.decided_by == SELF else step.decided_by,
        "supervises": step.member == SUPERVISOR,
        "task": snippet(step.task),
        "output": snippet(step.output),
        "moves": [move.name for move in step.moves],
    }


def _result(run: RunState, step: StepState, child: RunState | None, bars: dict[object, str]) -> dict[str, Json]:
    key = child.run_id if child else id(step.exchanges[-1].replied) if step.exchanges else (run.run_id, step.id)
    return {"bar": bars.get(key), "corrected": bool(step.result and step.result.corrected)}


def _budgets(replay: ReplayedRuns, status: str) -> list[Json]:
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
    return [_budget(run, accounts[run.path], status) for run in own if run is top or run.terms.limits]


def _budget(run: RunState, account: Account, status: str) -> Json:
    seconds = run.duration + unrecorded_seconds(run, status)
    limits, used = run.terms.limits, account.spent | {"max_rounds": run.round, "timeout_seconds": seconds}
    names = [name for name in Limits.model_fields if name in limits or (not run.path and used.get(name))]
    return {
        "member": run.name if run.path else None,
        "limits": [{"name": name, "limit": limits.get(name), "used": used.get(name, 0)} for name in names],
    }


async def diff_view(tapes: Tapes, query: Query) -> Json:
    """By default, a fork and its source."""
    second = await find_run(tapes, query.text("id"), query.optional("session"))
    fork = second.replay.top.fork
    if other := query.optional("against"):
        first = await find_run(tapes, other)
    elif fork:
        source = fork.source or fork.base
        first = await find_run(tapes, source, await session_showing(tapes, second.session, source))
    else:
        raise HTTPException(404, "This run is no fork, so it has no source to be compared with.")
    before, after = output_of(first.replay), output_of(second.replay)
    return {
        "sides": [await _side(tapes, first, before), await _side(tapes, second, after)],
        "answer": difference(shown(before.content) or "", shown(after.content) or ""),
        "members": _members(before, after),
    }


async def _side(tapes: Tapes, found: Found, output: RunOutput) -> Json:
    about = await summary(tapes, found, output)
    item = await scored_item(tapes.connection, found.row.batch, output.run_id) if found.row.batch else None
    return about | {
        "error": output.error,
        "item": item and {"id": item.row_id, "target": shown(item.target), "scores": list(item.scores.items())},
        "timeline": timeline_of(found.replay, placed_activities(found.replay), about["status"]),
    }


def _members(before: RunOutput, after: RunOutput) -> list[Json]:
    """Each time that a member was asked, beside the same time in the other run."""
    old, new = _asks(before), _asks(after)
    times = Counter(name for name, _ in old | new)
    return [
        {
            "name": name,
            "number": number,
            "of": times[name],
            "asked": [(name, number) in old, (name, number) in new],
            "statuses": [member and member.status.name for member in pair],
            "reused": pair[1] is not None and split_id(pair[1].run_id)[0] != after.run_id,
            "corrected": pair[1] is not None and bool(pair[1].metadata.get("corrected")),
            "pieces": difference(*map(_said, pair)),
        }
        for name, number in old | new
        for pair in [(old.get((name, number)), new.get((name, number)))]
    ]


def _asks(run: RunOutput) -> dict[tuple[str, int], RunOutput]:
    times, asks = Counter[str](), {}
    for name, member in _descendants(run):
        times[name] += 1
        asks[name, times[name]] = member
    return asks


def _descendants(run: RunOutput, above: str = "") -> Iterator[tuple[str, RunOutput]]:
    for member in run.member_responses if isinstance(run, TeamRunOutput) else ():
        yield above + member.name, member
        yield from _descendants(member, f"{above}{member.name} / ")


def _said(member: RunOutput | None) -> str:
    if member is None:
        return ""
    return shown(member.content) or "" if member.error is None else f"Error: {member.error}"
