"""Measuring a team on a data set: running its rows, scoring the answers, and comparing the scores."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.evaluation.blaming import ablame as ablame, blame as blame
    from teamtape.evaluation.comparison import (
        acompare as acompare,
        acompare_many as acompare_many,
        compare as compare,
        compare_many as compare_many,
    )
    from teamtape.evaluation.results import Evaluation as Evaluation, load_evaluation as load_evaluation
    from teamtape.evaluation.running import (
        aevaluate as aevaluate,
        aevaluate_protocols as aevaluate_protocols,
        evaluate as evaluate,
        evaluate_protocols as evaluate_protocols,
    )
    from teamtape.evaluation.scorers import (
        contains as contains,
        exact_match as exact_match,
        number as number,
        regex as regex,
    )
    from teamtape.evaluation.scorers.judge import judge as judge
    from teamtape.evaluation.scoring import Score as Score
    from teamtape.evaluation.searching import aoptimize as aoptimize, optimize as optimize

__getattr__, __dir__ = lazy_names(__name__)
__all__ = __dir__()
