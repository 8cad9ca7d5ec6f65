"""Applying scorers."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from teamtape.evaluation.scorers import Answered
from teamtape.schema.errors import ConfigurationError, check_id
from teamtape.tools import call_user, declares, name_of

Scorer = Callable[..., Any]
Scorers = Sequence[Scorer] | Mapping[str, Scorer] | Scorer


def check_scorer(scorer: Scorer) -> None:
    """Raise `ConfigurationError` unless `score` can call it."""
    if not callable(scorer):
        raise ConfigurationError(f"A scorer must be a function, but this is a {type(scorer).__name__}.")
    try:
        inspect.signature(scorer).bind(None, None, **({"row": None} if declares(scorer, "row") else {}))
    except TypeError:
        name = name_of(scorer)
        is_ready_made = getattr(scorer, "__module__", "").startswith("teamtape.")
        advice = f" Write {name}(...), with the parentheses." if is_ready_made else ""
        raise ConfigurationError(f"The scorer {name} must take (run, target) or (run, target, row).{advice}") from None


def by_name(scorers: Scorers) -> dict[str, Scorer]:
    listed = [scorers] if callable(scorers) else scorers
    if isinstance(listed, str) or not isinstance(listed, Sequence | Mapping):
        raise ConfigurationError(f"scorers must be a list or a dict of functions, and is a {type(scorers).__name__}.")
    pairs = listed.items() if isinstance(listed, Mapping) else [(name_of(scorer), scorer) for scorer in listed]
    named: dict[str, Scorer] = {}
    for name, scorer in pairs:
        check_scorer(scorer)
        check_id(scorer=name)
        if name in named:
            raise ConfigurationError(f"Two scorers are called {name!r}. Name them: scorers={{'a': ..., 'b': ...}}.")
        named[name] = scorer
    return named


async def score(scorer: Scorer, run: Answered, target: Any, row: Mapping[str, Any]) -> bool | float:
    """Apply a scorer, sync or async. Its exceptions propagate, and a result that is no score is one too."""
    result = await call_user(scorer, run, target, **({"row": row} if declares(scorer, "row") else {}))
    if hasattr(result, "dtype"):  # NumPy's booleans are not Python's.
        result = result.tolist()
    if isinstance(result, bool):
        return result
    if not isinstance(result, Real | Decimal) or not math.isfinite(result):
        raise ValueError(f"The scorer {name_of(scorer)} returned {result!r:.80}, not a bool or a finite number.")
    return float(result)
