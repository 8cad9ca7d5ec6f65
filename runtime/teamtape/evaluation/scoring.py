"""Applying scorers: what they are given, and what they may return."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from teamtape.evaluation.scorers import Answered
from teamtape.schema.base import valid_text
from teamtape.schema.errors import ConfigurationError, check_id
from teamtape.stores.evaluation_records import StoredScore
from teamtape.tools import call_user, declares, name_of
from teamtape.tools.calling import parameters_of

Scorer = Callable[..., Any]
Scorers = Sequence[Scorer] | Mapping[str, Scorer] | Scorer


@dataclass(frozen=True)
class Score:
    """A score with its explanation, for a scorer to return. A `value` of None means that it does not apply."""

    value: bool | float | None
    explanation: str | None = None


def wanted_by(scorer: Scorer) -> list[str]:
    """The keywords that it takes besides the run and the target, which may have any names."""
    named = list(parameters_of(scorer))[2:]
    return [*(["row"] if declares(scorer, "row") else []), *(name for name in ("messages", "outcome") if name in named)]


def check_scorer(scorer: Scorer) -> None:
    """Raise `ConfigurationError` unless `score` can call it."""
    if not callable(scorer):
        raise ConfigurationError(f"A scorer must be a function, but this is a {type(scorer).__name__}.")
    try:
        inspect.signature(scorer).bind(None, None, **dict.fromkeys(wanted_by(scorer)))
    except TypeError:
        name = name_of(scorer)
        is_ready_made = getattr(scorer, "__module__", "").startswith("teamtape.")
        advice = f" Write {name}(...), with the parentheses." if is_ready_made else ""
        problem = f"The scorer {name} must take (run, target), and then any of row, messages and outcome."
        raise ConfigurationError(problem + advice) from None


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


async def score(scorer: Scorer, run: Answered, target: Any, row: Mapping[str, Any], **more: Any) -> Any:
    """Call a scorer, sync or async. Each gets its own copies, so that one cannot change what another sees."""
    offered: dict[str, Any] = {"row": row, "messages": [], "outcome": None} | more
    return await call_user(
        scorer, run, copy.deepcopy(target), **{name: copy.deepcopy(offered[name]) for name in wanted_by(scorer)}
    )


def stored_scores(name: str, result: Any) -> list[StoredScore]:
    """What a scorer returned, as it is stored. Raises `ValueError` if it is no score."""
    if not isinstance(result, Mapping):
        return [_stored(name, result)]
    for key in result:
        if not isinstance(key, str):
            raise ValueError(f"The scorer {name} returned a dict whose key {key!r:.80} is not text.")
        check_id(score=key)
    parts = [_stored(key, value, None if key == name else name) for key, value in result.items()]
    return parts if name in result else [StoredScore(name), *parts]


def _stored(name: str, result: Any, parent: str | None = None) -> StoredScore:
    value: Any = result.value if isinstance(result, Score) else result
    explanation = result.explanation if isinstance(result, Score) else None
    if hasattr(value, "dtype"):  # NumPy's booleans are not Python's.
        value = value.tolist()
    if value is not None and not (isinstance(value, Real | Decimal) and math.isfinite(value)):
        raise ValueError(f"The scorer {parent or name} returned {value!r:.80}, not a bool or a finite number.")
    said = None if explanation is None else valid_text(str(explanation))
    return StoredScore(name, None if value is None else float(value), None, said, parent)
