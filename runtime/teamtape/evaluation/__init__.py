"""Measuring a team on a data set: running its rows, scoring the answers, and comparing the scores."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.evaluation.comparison import compare
    from teamtape.evaluation.results import Evaluation, load_evaluation
    from teamtape.evaluation.running import aevaluate, aevaluate_protocols, evaluate, evaluate_protocols
    from teamtape.evaluation.scorers import contains, exact_match, number, regex
    from teamtape.evaluation.scorers.judge import judge

_HOMES = {
    ".comparison": "compare",
    ".results": "Evaluation load_evaluation",
    ".running": "aevaluate aevaluate_protocols evaluate evaluate_protocols",
    ".scorers": "contains exact_match number regex",
    ".scorers.judge": "judge",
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

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
