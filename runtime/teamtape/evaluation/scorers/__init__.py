"""Scorers: functions of a run and its target, and of its `row` if they declare one, that give a bool or a float.

A target may be a list, of which any one counts. A target that cannot be scored against raises `ValueError`, so
that a flaw in the data is not blamed on the team.
"""

import math
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, Protocol

from teamtape.evaluation.scorers.equality import is_numeric, is_same, normalized, text_of as text_of
from teamtape.evaluation.scorers.expressions import Value, is_close
from teamtape.evaluation.scorers.numerals import Span, find_numbers, positions_within_numbers, value_of
from teamtape.schema.errors import ConfigurationError


class Answered(Protocol):
    """What the ready scorers need of a run."""

    @property
    def input(self) -> Any: ...
    @property
    def content(self) -> Any: ...


TextScorer = Callable[[Answered, Any], bool]


def exact_match(*, ignore_case: bool = True) -> TextScorer:
    """The answer is the target, apart from spacing and a closing full stop. Numbers and structures go by value."""

    def exact_match(run: Answered, target: Any) -> bool:
        accepted = [target] if _is_list(target) else []
        if not accepted or target:  # An empty list is a structure like any other.
            accepted += _alternatives(target, skip_missing=True)
        return any(is_same(run.content, item, ignore_case) for item in accepted)

    return exact_match


def contains(*, ignore_case: bool = True) -> TextScorer:
    """The target is in the answer, and not as part of a longer word or number: 5 is not in "-5" or "1/5"."""

    def contains(run: Answered, target: Any) -> bool:
        items = _spellings(target)
        answer = normalized(text_of(run.content), ignore_case)
        patterns = [_standing_alone(normalized(text_of(item), ignore_case)) for item in items]
        if _any_whole(answer, (match.span() for pattern in patterns for match in pattern.finditer(answer))):
            return True
        return any(isinstance(item, dict) and is_same(run.content, item, ignore_case) for item in items)

    return contains


def regex(pattern: str | re.Pattern[str] | None = None, *, ignore_case: bool = True) -> TextScorer:
    """The answer matches the pattern, which by default is the target.

    If a pattern given here has a group, that group of its last match must be the target: `r"Answer: (\\w)"`.
    Neither the target's match nor the group may be part of a longer number.
    """
    flags = re.IGNORECASE if ignore_case else re.NOFLAG
    try:
        compiled = re.compile(pattern, flags) if isinstance(pattern, str) else pattern
    except re.error as error:
        raise ConfigurationError(f"{pattern!r} is not a regular expression: {error}.") from None

    def regex(run: Answered, target: Any) -> bool:
        answer = text_of(run.content)
        if compiled is None:
            patterns = [_target_pattern(item, flags) for item in _spellings(target)]
            return _any_whole(answer, (match.span() for each in patterns for match in each.finditer(answer)))
        if not compiled.groups:
            return bool(compiled.search(answer))
        accepted = _alternatives(target)
        for match in list(compiled.finditer(answer))[-1:]:
            group = next((index for index, text in enumerate(match.groups(), 1) if text), None)
            if group and any(is_same(match[group], item, ignore_case) for item in accepted):
                return _any_whole(answer, [match.span(group)])
        return False

    return regex


def number(*, after: str | None = None, tolerance: float = 0, decimal_comma: bool = False) -> TextScorer:
    r"""The last number in the answer is the last in the target, give or take `tolerance`.

    With `after`, such as "Answer:", it is the first number after the last such mark, and an answer without the
    mark is wrong. A target need not have it. A `\boxed{}` number comes before any other. `decimal_comma` reads
    1.234,5 in both. Roots, powers and pi need `teamtape[math]`.
    """
    if not 0 <= tolerance < math.inf:
        raise ConfigurationError(f"A tolerance must be zero or more, not {tolerance!r}.")

    def number(run: Answered, target: Any) -> bool:
        expected = [_target_number(item, after, decimal_comma) for item in _alternatives(target)]
        if after and after not in text_of(run.content) and not is_numeric(run.content):
            return False
        # An unreadable answer is wrong. If it raised, a team could leave its hard items out of the mean.
        given = _number_of(run.content, after, decimal_comma)
        return given is not None and any(is_close(given, value, Fraction(str(tolerance))) for value in expected)

    return number


def _number_of(value: Any, after: str | None, decimal_comma: bool) -> Value | None:
    if is_numeric(value):
        value, after, decimal_comma = str(value), None, False
    text = text_of(value)
    _, mark, text = text.rpartition(after) if after else ("", "", text)
    spans, box = find_numbers(text, decimal_comma)
    chosen: list[Span] = spans[:1] if mark else spans[-1:]
    if box is not None:
        chosen = [span for span in spans if span[0].start < box.stop and span[-1].end > box.start]
    return value_of(chosen[0], decimal_comma) if len(chosen) == 1 else None


def _target_number(target: Any, after: str | None, decimal_comma: bool) -> Value:
    value = _number_of(target, after, decimal_comma)
    has_words = not isinstance(target, str) or re.search(r"[^\W\dπ]", re.sub(r"\\[A-Za-z]+", "", target))
    if value is None or (not has_words and len(find_numbers(target, decimal_comma)[0]) > 1):
        could_be_one = re.search(r"\d,\d|\d\.\d", text_of(target)) and _number_of(target, after, not decimal_comma)
        advice = f" Try number(decimal_comma={not decimal_comma})." if could_be_one else ""
        raise ValueError(f"The target {target!r:.80} holds no number that can be read as one value.{advice}")
    return value


def _is_list(target: Any) -> bool:
    return isinstance(target, list | tuple | set | frozenset)


def _alternatives(target: Any, skip_missing: bool = False) -> list[Any]:
    items = list(target) if _is_list(target) else [target]
    present = [item for item in items if text_of(item).strip() and not (is_numeric(item) and item != item)]
    if not present or (len(present) < len(items) and not skip_missing):
        raise ValueError("The target is empty.")
    return present


def _spellings(target: Any) -> list[Any]:
    """The alternatives, with 3 beside 3.0, which is how a table may hold it."""
    items = _alternatives(target)
    return items + [int(item) for item in items if isinstance(item, float) and item.is_integer()]


def targets_of(target: Any) -> list[str]:
    return [text_of(item) for item in _alternatives(target)]


def _target_pattern(target: Any, flags: re.RegexFlag) -> re.Pattern[str]:
    try:
        return re.compile(re.escape(text_of(target)) if is_numeric(target) else text_of(target), flags)
    except re.error as error:
        raise ValueError(f"The target {target!r:.80} is not a regular expression: {error}.") from None


def _standing_alone(text: str) -> re.Pattern[str]:
    # Up to Cyrillic: later scripts include those that put no space between words.
    letter = "[0-9A-Za-zÀ-ÖØ-öø-\u052f]"
    before = f"(?<!{letter})" if re.match(letter, text[0]) else ""
    after = f"(?!{letter})" if re.match(letter, text[-1]) else ""
    return re.compile(before + r"\s".join(map(re.escape, text.split())) + after)


def _any_whole(text: str, pieces: Iterable[tuple[int, int]]) -> bool:
    """Whether any of these pieces of the text holds no part of a longer number."""
    within = None
    for start, end in pieces:
        if not re.search(r"[\dπ¼-¾⅐-⅞]|\\pi", text[start:end]):
            return True
        within = positions_within_numbers(text) if within is None else within
        if start not in within and end not in within:
            return True
    return False
