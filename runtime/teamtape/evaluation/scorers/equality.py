"""Whether an answer is the same text, number or structure as a target."""

import json
import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any

from teamtape.evaluation.scorers.tokens import DASHES, FRACTIONS, SUPERSCRIPTS
from teamtape.schema.base import as_text
from teamtape.tools import to_json

# NFKC would make 52 of 5², and 31/2 of 3½.
_KEPT = re.compile(rf"(?<=\d)([{SUPERSCRIPTS}{FRACTIONS}₀-₉]+)")
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


def text_of(content: Any) -> str:
    return "" if content is None else as_text(to_json(content, lenient=True))


def is_numeric(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def normalized(text: str, ignore_case: bool) -> str:
    """One form of each character and dash, and one space or line break between words."""
    parts = _KEPT.split(text)
    parts[::2] = [unicodedata.normalize("NFKC", part) for part in parts[::2]]
    lines = (" ".join(line.split()) for line in "".join(parts).translate(DASHES).splitlines())
    text = "\n".join(filter(None, lines))
    return text.casefold() if ignore_case else text


def is_same(answer: Any, target: Any, ignore_case: bool) -> bool:
    """A target that is text compares as text, unless it is the JSON of a structure."""
    expected = _data(target)
    if isinstance(expected, dict | list) or is_numeric(target):
        if _equal(_data(answer), expected, ignore_case):
            return True
        if not isinstance(target, str):
            return False
    return _equal(text_of(answer), text_of(target), ignore_case)


def _data(value: Any) -> Any:
    """As JSON data, which a text may spell out."""
    value = to_json(value, lenient=True)
    if not isinstance(value, str):
        return value
    text = value.strip().rstrip(".。")
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    elif not text.startswith(("[", "{")):
        text = normalized(text, ignore_case=False)
    try:
        return json.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        return value


def _equal(given: Any, expected: Any, ignore_case: bool) -> bool:
    if isinstance(given, dict) and isinstance(expected, dict):
        return given.keys() == expected.keys() and all(_equal(given[key], expected[key], ignore_case) for key in given)
    if isinstance(given, list) and isinstance(expected, list):
        pairs = zip(given, expected, strict=False)
        return len(given) == len(expected) and all(_equal(left, right, ignore_case) for left, right in pairs)
    if isinstance(given, str) and isinstance(expected, str):
        return _bare(given, ignore_case) == _bare(expected, ignore_case)
    if is_numeric(given) and is_numeric(expected):
        return Decimal(str(given)) == Decimal(str(expected))
    return given is expected


def _bare(text: str, ignore_case: bool) -> str:
    return re.sub(r"(?<=.)[.。]$", "", normalized(text, ignore_case).replace("\n", " "))
