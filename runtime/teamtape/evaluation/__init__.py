"""Measuring a team on a data set: running its rows, scoring the answers, and comparing the scores."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from teamtape.evaluation.comparison import compare
    from teamtape.evaluation.contest import aevaluate_protocols, evaluate_protocols
    from teamtape.evaluation.judging import judge
    from teamtape.evaluation.results import Evaluation, load_evaluation
    from teamtape.evaluation.running import aevaluate, evaluate
    from teamtape.evaluation.scorers import contains, exact_match, number, regex

# Names are imported on first use, so that reading an evaluation does not load the engine.
_HOMES = {
    "comparison": "compare",
    "contest": "aevaluate_protocols evaluate_protocols",
    "judging": "judge",
    "results": "Evaluation load_evaluation",
    "running": "aevaluate evaluate",
    "scorers": "contains exact_match number regex",
}

__all__ = [
    "Evaluation",
    "aevaluate",
    "aevaluate_protocols",
    "compare",
    "contains",
    "evaluate",
    "evaluate_protocols",
    "exact_match",
    "judge",
    "load_evaluation",
    "number",
    "regex",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
