"""Scorers: functions of a run and its target, and of its `row` if they declare one, that give a bool or a float.

A target may be a list, of which any one counts. A target that cannot be scored against raises `ValueError`, so
that a flaw in the data is not blamed on the team.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any, Protocol

from teamtape.schema.base import as_text
from teamtape.schema.errors import ConfigurationError
from teamtape.tools import to_json


class Answered(Protocol):
    """What the ready scorers need of a run."""

    @property
    def input(self) -> Any: ...
    @property
    def content(self) -> Any: ...


TextScorer = Callable[[Answered, Any], bool]


def exact_match(*, ignore_case: bool = True) -> TextScorer:
    """The answer is the target, apart from spacing and a closing full stop."""

    def exact_match(run: Answered, target: Any) -> bool:
        return _is_one_of(text_of(run.content), target, ignore_case)

    return exact_match


def contains(*, ignore_case: bool = True) -> TextScorer:
    """The target is in the answer, and not as part of a longer word or number: "no" is not in "I know"."""

    def contains(run: Answered, target: Any) -> bool:
        answer = _normalized(text_of(run.content), ignore_case)
        return any(_standing_alone(_normalized(text, ignore_case)).search(answer) for text in targets_of(target))

    return contains


def regex(pattern: str | re.Pattern[str] | None = None, *, ignore_case: bool = True) -> TextScorer:
    """The answer matches the pattern, which by default is the target.

    If a pattern given here has a group, that group of its last match must be the target: `r"Answer: (\\w)"`.
    """
    flags = re.IGNORECASE if ignore_case else re.NOFLAG
    try:
        compiled = re.compile(pattern, flags) if isinstance(pattern, str) else pattern
    except re.error as error:
        raise ConfigurationError(f"{pattern!r} is not a regular expression: {error}.") from None

    def regex(run: Answered, target: Any) -> bool:
        answer = text_of(run.content)
        if compiled is None:
            return any(re.search(text, answer, flags) for text in targets_of(target))
        matches = list(compiled.finditer(answer))
        if not matches or not compiled.groups:
            return bool(matches)
        return _is_one_of(next(filter(None, matches[-1].groups()), ""), target, ignore_case)

    return regex


def number(*, after: str | None = None, tolerance: float = 0, decimal_comma: bool = False) -> TextScorer:
    """The last number in the answer is the last in the target, give or take `tolerance`.

    With `after`, such as "Answer:", it is the first number after the last such mark, and an answer without the
    mark is wrong. A target need not have it. `decimal_comma` reads 1.234,5 in both.
    """
    if not 0 <= tolerance < math.inf:
        raise ConfigurationError(f"A tolerance must be zero or more, not {tolerance!r}.")

    def number(run: Answered, target: Any) -> bool:
        expected = [_target_number(item, after, decimal_comma) for item in _alternatives(target)]
        if after and after not in text_of(run.content) and not _is_numeric(run.content):
            return False
        given = _number_of(run.content, after, decimal_comma)
        return given is not None and any(abs(given - value) <= Fraction(str(tolerance)) for value in expected)

    return number


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _number_of(value: Any, after: str | None, decimal_comma: bool) -> Fraction | None:
    if _is_numeric(value):
        return next(iter(numbers_in(str(value))), None)
    text = text_of(value)
    if after and after in text:
        return next(iter(numbers_in(text.rpartition(after)[2], decimal_comma)), None)
    return next(reversed(numbers_in(text, decimal_comma)), None)


def _target_number(target: Any, after: str | None, decimal_comma: bool) -> Fraction:
    value = _number_of(target, after, decimal_comma)
    if value is None:
        raise ValueError(f"The target {target!r:.80} holds no number.")
    if isinstance(target, str) and not re.search(r"[^\W\d]", target) and len(numbers_in(target, decimal_comma)) > 1:
        advice = f"If it is one, try number(decimal_comma={not decimal_comma})."
        raise ValueError(f"The target {target!r:.80} reads as several numbers. {advice}")
    return value


def text_of(content: Any) -> str:
    return "" if content is None else as_text(to_json(content, lenient=True))


def _alternatives(target: Any) -> list[Any]:
    items = list(target) if isinstance(target, list | tuple | set | frozenset) else [target]
    if not items or not all(text_of(item).strip() for item in items):
        raise ValueError("The target is empty.")
    return items


def targets_of(target: Any) -> list[str]:
    return [text_of(item) for item in _alternatives(target)]


def _normalized(text: str, ignore_case: bool) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.casefold() if ignore_case else text


def _is_one_of(answer: str, target: Any, ignore_case: bool) -> bool:
    given, *accepted = (re.sub(r"(?<=.)[.。]$", "", _normalized(t, ignore_case)) for t in [answer, *targets_of(target)])
    return given in accepted


def _standing_alone(text: str) -> re.Pattern[str]:
    # Up to Cyrillic: later scripts include those that put no space between words.
    letter = "[0-9A-Za-zÀ-ÖØ-öø-\u052f]"
    before = r"(?<!\d[.,])" if text[0].isdigit() else ""
    after = r"(?![.,]\d)" if text[-1].isdigit() else ""
    before += f"(?<!{letter})" if re.match(letter, text[0]) else ""
    after += f"(?!{letter})" if re.match(letter, text[-1]) else ""
    return re.compile(before + re.escape(text) + after)


_MAX_DIGITS = 1000


def _pattern(group: str, point: str) -> re.Pattern[str]:
    whole = rf"\d{{1,3}}(?:{group}\d{{3}})+(?!\d)|\d+"
    # In "3-5" and "B-2" the dash is no minus, and in "so...5" the dot is no point.
    return re.compile(
        rf"(?P<minus>(?<![0-9A-Za-z)\-])-[$€£¥]?)?"
        rf"(?P<digits>(?:{whole})(?:{point}\d+)?|(?<![\w.,)]){point}\d+)"
        r"(?:[eE](?P<exponent>[+-]?\d{1,3})(?!\d)|/(?P<divisor>[1-9]\d{0,30})(?!\d))?"
    )


_WITH_POINT = _pattern(group="[,_']", point=r"\.")
_WITH_COMMA = _pattern(group="[. ']", point=",")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def numbers_in(text: str, decimal_comma: bool = False) -> list[Fraction]:
    """Exact values, in order. It reads -$1,200.50, 1e3 and 3/4, but not words; 50% is 50."""
    # A power is no number of its own, so that "12 m²" ends with 12.
    text = re.sub(r"[²³]|(?<=[a-z])\^[23]", " ", text)
    text = re.sub(r"(?<=\d)[\u2009\u202f](?=\d{3})", "", text)
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",").replace("\\$", "$")
    matches = (_WITH_COMMA if decimal_comma else _WITH_POINT).finditer(text)
    return [_value(match, "," if decimal_comma else ".") for match in matches if len(match[0]) <= _MAX_DIGITS]


def _value(match: re.Match[str], point: str) -> Fraction:
    whole, _, decimals = match["digits"].partition(point)
    digits = int(re.sub(r"\D", "", whole) + decimals)
    value = digits * Fraction(10) ** (int(match["exponent"] or 0) - len(decimals)) / int(match["divisor"] or 1)
    return -value if match["minus"] else value
