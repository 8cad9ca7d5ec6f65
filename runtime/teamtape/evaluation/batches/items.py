"""What an item's runs come to: its answer or its cause of failure, and its spend."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from teamtape.evaluation.batches.runner import cause_of
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, RunOutput, Spend, TeamRunOutput
from teamtape.stores.evaluation_records import Item, OtherRun
from teamtape.tools import to_json


class Played(NamedTuple):
    item: Item
    turns: Sequence[RunOutput] = ()
    others: Sequence[OtherRun] = ()


def with_turns(item: Item, turns: Sequence[RunOutput], abandoned: Sequence[RunOutput] = ()) -> Item:
    """`abandoned` are the runs of earlier attempts, whose environment was lost."""
    run = turns[-1]
    waits = "; ".join(f"{each.tool_name} waits for a person ({each.kind})" for each in run.requirements)
    members = [(turn, member) for turn in turns for member in _members(turn)]
    reusing = {member.name for turn, member in members if _is_taken(turn, member) or member.metrics.reused.model_calls}
    paying = {member.name for turn, member in members if not _is_taken(turn, member) and member.metrics.model_calls}
    paying |= {member.name for turn in abandoned for member in _members(turn) if member.metrics.model_calls}
    fields = {
        "run_id": run.run_id,
        "earlier_run_ids": [turn.run_id for turn in turns[:-1]],
        "session_id": run.session_id,
        "status": RunStatus.completed if run.status is RunStatus.regenerated else run.status,
        "cause": cause_of(run),
        "error": run.error or waits or None,
        "content": to_json(run.content, lenient=True),
        "metrics": total_of([turn.metrics for turn in turns], [run.metrics for run in abandoned]),
        "reused_members": sorted(reusing - paying),
        "failed_members": sorted({name for turn in turns for name in _failed_in(turn)}),
    }
    return item.model_copy(update=fields)


def total_of(turns: Sequence[Metrics], abandoned: Sequence[Metrics] = ()) -> Metrics:
    """What an abandoned attempt paid for is spent, and so not also saved. Its time and its tool calls are left out."""
    if len(turns) == 1 and not abandoned:
        return turns[0]
    spent, reused = summed(turns), summed([turn.reused for turn in turns])
    for name, amount in summed(abandoned).items():
        if amount and name not in ("duration", "tool_calls", "estimated"):
            spent[name], reused[name] = (spent[name] or 0) + amount, max(0, (reused[name] or 0) - amount)
    return Metrics(**spent, reused=Spend(**reused))


def summed(spends: Sequence[Spend]) -> dict[str, Any]:
    total = {name: sum(getattr(spend, name) or 0 for spend in spends) for name in Spend.model_fields}
    is_priced = any(spend.cost is not None for spend in spends)
    return total | {"estimated": bool(total["estimated"]), "cost": total["cost"] if is_priced else None}


def _is_taken(run: RunOutput, member: RunOutput) -> bool:
    return member.parent_run_id != run.run_id


def _members(run: RunOutput) -> list[RunOutput]:
    return [*run.member_responses, *run.supervisor_responses] if isinstance(run, TeamRunOutput) else []


def _failed_in(run: RunOutput) -> Iterator[str]:
    for member in _members(run):
        if member.error is not None:
            yield member.name
        yield from _failed_in(member)
