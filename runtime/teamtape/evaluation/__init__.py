"""Measuring a team on a data set: running its rows, scoring the answers, and comparing the scores."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.evaluation.comparison import compare
    from teamtape.evaluation.contest import aevaluate_protocols, evaluate_protocols
    from teamtape.evaluation.judging import judge
    from teamtape.evaluation.results import Evaluation, load_evaluation
    from teamtape.evaluation.running import aevaluate, evaluate
    from teamtape.evaluation.scorers import contains, exact_match, number, regex

_HOMES = {
    ".comparison": "compare",
    ".contest": "aevaluate_protocols evaluate_protocols",
    ".judging": "judge",
    ".results": "Evaluation load_evaluation",
    ".running": "aevaluate evaluate",
    ".scorers": "contains exact_match number regex",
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
