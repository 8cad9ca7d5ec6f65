"""Finding the numbers in a text, each with all that is attached to it, and reading one whole or not at all."""

import math
import re
from collections.abc import Callable
from fractions import Fraction

from teamtape.evaluation.scorers.expressions import Value, evaluate
from teamtape.evaluation.scorers.tokens import SCALES, Token, tokenize

Span = list[Token]

_MAX_DIGITS = 1000
# The patterns here match kinds of token.
_UNIT_POWER = re.compile(r"(?<=w)\^(?:-?n|\{-?n\})")
_IN_A_NAME = re.compile(r"(?<=w)-?n")
_GAP = re.compile(r"(?<=[nx)\]]) (?=[nx(\[])(?!(?<=n )n/n)|(?<=m) (?=[x(\[])")
_PUNCTUATION_BEFORE = re.compile(r"(?:[ m]|[)\]]+ |- )*(?:\+(?=n))?")
_FORMS: dict[str, Callable[..., Fraction | None]] = {
    r"n": lambda value: value,
    r"n/n|F\{n\}\{n\}": lambda top, bottom: top / bottom,
    r"nn/n|nF\{n\}\{n\}": lambda whole, top, bottom: (
        whole + top / bottom if whole.denominator == top.denominator == 1 and 0 < top < bottom else None
    ),
    r"n\*n\^(?:n|\{n\}|\(n\))": lambda value, base, power: (
        value * base**power if base == 10 and power.denominator == 1 and abs(power) < _MAX_DIGITS else None
    ),
}


def find_numbers(text: str, decimal_comma: bool = False) -> tuple[list[Span], range | None]:
    r"""The numbers in order, and the positions inside the last `\boxed{}`."""
    tokens, box = tokenize(text, decimal_comma)
    kinds = _UNIT_POWER.sub(lambda match: "." * len(match[0]), _kinds(tokens))
    kinds = _GAP.sub(".", _IN_A_NAME.sub(lambda match: "b" * len(match[0]), kinds))
    tokens = [Token(kind, *token[1:]) for kind, token in zip(kinds, tokens, strict=True)]
    runs = (run for run in re.finditer(r"[^w.]+", kinds) if re.search("[nbFRP]", run[0]))
    return [_trimmed(tokens[run.start() : run.end()]) for run in runs], box


def positions_within_numbers(text: str) -> set[int]:
    """Where a piece of the text cannot begin or end without cutting a number in two."""
    return {position for span in find_numbers(text)[0] for position in range(span[0].start + 1, span[-1].end)}


def value_of(span: Span, decimal_comma: bool = False) -> Value | None:
    """None for what is not one number, such as a range, a time, a version or a sum that was not worked out."""
    span = [token for token in span if token.kind != " "]
    kinds = _kinds(span)
    try:
        values = [_numeral(token.text, decimal_comma) for token in span if token.kind == "n"]
        if (plain := _plain(span, values)) is not None:
            return plain
    except (ValueError, ZeroDivisionError):
        return None
    return evaluate(kinds, values) if re.search(r"[FRP^]", kinds) else None


def _kinds(tokens: list[Token]) -> str:
    return "".join(token.kind for token in tokens)


def _trimmed(span: Span) -> Span:
    """Without the dashes and brackets that belong to the sentence."""
    kinds = _kinds(span)
    start = len(kinds) - len(_PUNCTUATION_BEFORE.sub("", kinds, count=1))
    end = len(kinds.rstrip(" -/(["))
    partner, opened = {}, []
    for index in range(start, end):
        if kinds[index] in "([{":
            opened.append(index)
        elif kinds[index] in ")]}" and opened:
            partner[index] = opened.pop()
            partner[partner[index]] = index
    while True:
        if kinds[start] in " ([{" and start not in partner:
            start += 1
        elif kinds[end - 1] in " )]}" and end - 1 not in partner:
            end -= 1
        elif partner.get(start) == end - 1:
            start, end = start + 1, end - 1
        else:
            return span[start:end]


def _numeral(text: str, decimal_comma: bool) -> Fraction:
    digits, _, exponent = text.lower().replace("−", "-").partition("e")
    if len(text) > _MAX_DIGITS or abs(int(exponent or 0)) >= _MAX_DIGITS:
        raise ValueError("The number is too long.")
    digits = digits.replace(r"\,", "")
    decimals = re.sub(r"\D", "", digits.partition("," if decimal_comma else ".")[2])
    return int(re.sub(r"\D", "", digits)) * Fraction(10) ** (int(exponent or 0) - len(decimals))


def _plain(span: Span, values: list[Fraction]) -> Fraction | None:
    """The value of a form that needs no library."""
    kinds = _kinds(span)
    body = kinds.removeprefix("-")
    scales = [token.text.lower().removesuffix("s") for token in span if token.kind == "m"]
    signs = [-1 if numeral == "-n" else 1 for numeral in re.findall("-?n", body)]
    shape = re.sub(r"(?<=[{(^/])[-+]n", "n", body).rstrip("m")
    for form, read in _FORMS.items():
        if re.fullmatch(form, shape) and len(scales) <= 3 and all(name in SCALES for name in scales):
            value = read(*(sign * value for sign, value in zip(signs, values, strict=True)))
            factor = math.prod(SCALES[name] for name in scales) * (1 if body == kinds else -1)
            return None if value is None else value * factor
    return None
