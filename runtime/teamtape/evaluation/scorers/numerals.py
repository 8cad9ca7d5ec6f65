"""Finding the numbers in prose."""

import re
import unicodedata
from fractions import Fraction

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
