"""What a run spent, and what it took from others."""

from collections.abc import Sequence

from teamtape.core.ids import SEPARATOR
from teamtape.core.library import Library
from teamtape.core.state import CallState, Exchange, RunState
from teamtape.core.tree import children, family
from teamtape.schema.base import Json
from teamtape.schema.outputs import Metrics, Spend


def metrics_of(library: Library, run: RunState) -> Metrics:
    inside = run.run_id + SEPARATOR

    def is_own(run_id: str) -> bool:
        return run_id == run.run_id or run_id.startswith(inside)

    # Keyed, since a member that takes up an earlier attempt's work shows the same calls again.
    exchanges: dict[int, Exchange] = {}
    calls: dict[tuple[str, int, int], CallState] = {}
    unanswered, reused_seconds = 0, 0.0
    for each in family(library, run):
        for step in each.steps:
            unanswered += step.attempts if is_own(step.origin.run_id) else 0
            for exchange in step.exchanges:
                exchanges[id(exchange.replied)] = exchange
                calls |= {(call.run_id, call.step, call.number): call for call in exchange.calls}
        if each.fork and is_own(each.run_id):
            reused_seconds += sum(child.duration for _, child in children(library, each) if not is_own(child.run_id))
    paid = [each for each in exchanges.values() if is_own(each.run_id) and not each.replied.reused]
    taken = [each for each in exchanges.values() if not is_own(each.run_id) or each.replied.reused]
    own_tools = sum(call.attempts for call in calls.values() if is_own(call.run_id))
    all_tools = sum(call.attempts for call in calls.values())
    reused = Spend(**_sum(taken, 0), tool_calls=all_tools - own_tools, duration=reused_seconds)
    return Metrics(**_sum(paid, unanswered), tool_calls=own_tools, duration=run.duration, reused=reused)


def _sum(exchanges: Sequence[Exchange], unanswered: int) -> dict[str, Json]:
    if not exchanges:
        return {"model_calls": unanswered}
    usages = [exchange.replied.usage for exchange in exchanges]
    costs = [exchange.replied.cost for exchange in exchanges if exchange.replied.cost is not None]
    input_tokens, output_tokens = (
        sum(usage.input_tokens for usage in usages),
        sum(usage.output_tokens for usage in usages),
    )
    return {
        "model_calls": unanswered + sum(max(1, exchange.attempts) for exchange in exchanges),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "cost": sum(costs) if costs else None,
        "estimated": any(usage.estimated for usage in usages),
    }
