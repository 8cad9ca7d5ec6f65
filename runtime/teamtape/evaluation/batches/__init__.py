"""An evaluation's batch of runs. Here are the keywords that evaluating and regenerating share.

They are apart from `batch.py`, so that reading an evaluation does not import the engine.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

from teamtape.evaluation.report import Watcher
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.limits import Caps, Limits, as_limits

CONCURRENCY = 50
_BUDGETS = ("max_model_calls", "max_tool_calls", "max_tokens", "max_cost")


class BatchOptions(TypedDict, total=False):
    """docs/evaluation.md explains each."""

    concurrency: int
    budget: Limits | Mapping[str, Any] | None
    limits: Limits | Mapping[str, Any] | None
    progress: bool | Watcher | None
    retry_failed: bool
    accept_changes: bool


def chosen_limits(name: str, given: Limits | Mapping[str, Any] | None) -> Caps:
    return {limit: cap for limit, cap in as_limits(given, name).chosen().items() if cap is not None}


def budget_of(options: BatchOptions) -> Caps:
    caps = chosen_limits("budget", options.get("budget"))
    if others := [name for name in caps if name not in _BUDGETS]:
        problem = f"A budget takes {', '.join(_BUDGETS)}. {others[0]} is for each run:"
        raise ConfigurationError(problem, advice=Advice("use limits=.", "use --limit."))
    return caps
