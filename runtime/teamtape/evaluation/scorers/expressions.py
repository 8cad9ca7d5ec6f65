r"""The value of an expression with roots, powers or pi. math-verify parses it, and the arithmetic is done here.

The library's timeouts are signals, which a worker thread cannot use. It also computes while it parses, so that
\sqrt[9^{9^9}]{8} hangs it, takes 2(3) for the mixed number 5, and hands digits to `eval`. So it gets only the
expression's shape, with a symbol for each numeral and none of the text.
"""

import decimal
import functools
import itertools
import operator
import re
import threading
from decimal import Decimal
from fractions import Fraction
from typing import Any

from teamtape.schema.errors import ConfigurationError

Value = Fraction | Decimal  # A Decimal is an approximation.

_MAX_TOKENS, _MAX_DEPTH, _MAX_BITS = 80, 5, 10_000
_CONTEXT = decimal.Context(
    prec=60,
    Emin=-3000,
    Emax=3000,
    traps=[decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow, decimal.Underflow],
)
_OPERATIONS = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow}
_LATEX = {"F": r"\frac", "R": r"\sqrt", "P": r"\pi ", "*": r"\cdot "}
# Variables and unknown operators, and what has two readings: 3\frac{1}{2}\pi, 1/2\pi and 2^3^2.
_UNREADABLE = re.compile(r"[^-+*/^(){}\[\]nFRP]|nn|nF\{-?n\}\{-?n\}|/n[FRP(]|\^\{[^{}]*\}\^")
_PARSING = threading.Lock()  # All of the library's parsers share one cache.


def evaluate(kinds: str, values: list[Fraction]) -> Value | None:
    """The value of tokens of these kinds, whose numerals have these values. None if it is not real, or is huge."""
    depths = itertools.accumulate((kind in "([{") - (kind in ")]}") for kind in kinds)
    if len(kinds) > _MAX_TOKENS or max(depths) > _MAX_DEPTH:
        return None
    kinds = re.sub(r"(?<=[R^\]])(?:(-?[nP])|\(([^()]*)\))", r"{\1\2}", kinds)
    if _UNREADABLE.search(kinds) or (tree := _parse(re.sub(r"(?<=[nP)}])(?=[nFRP(])", "*", kinds))) is None:
        return None
    try:
        with decimal.localcontext(_CONTEXT):
            return _compute(tree, values)
    except (ArithmeticError, ValueError):
        return None


def is_close(given: Value, expected: Value, tolerance: Fraction) -> bool:
    if isinstance(given, Decimal) or isinstance(expected, Decimal):
        tolerance += abs(Fraction(expected)) / 10**40
    return abs(Fraction(given) - Fraction(expected)) <= tolerance


@functools.lru_cache(maxsize=1024)
def _parse(kinds: str) -> Any:
    count = itertools.count()
    latex = "".join(f"x_{{{next(count)}}}" if kind == "n" else _LATEX.get(kind, kind) for kind in kinds)
    with _PARSING:
        try:
            from math_verify.parser import parse_latex_cached
        except ImportError:
            raise ConfigurationError("Roots, powers and pi need an extra: pip install 'teamtape[math]'.") from None
        try:
            return parse_latex_cached(latex)
        except Exception:  # It reports a syntax error as a plain Exception.
            return None


def _compute(node: Any, values: list[Fraction]) -> Value:
    kind = type(node).__name__
    if kind == "Symbol":
        return values[int(node.name.strip("x_{}"))]
    if kind == "Pi":
        return Decimal(str(node.evalf(_CONTEXT.prec)))
    if getattr(node, "is_Rational", False):
        return Fraction(node.p, node.q)
    if kind not in _OPERATIONS:
        raise ValueError(f"A {kind} is not a number.")
    parts: list[Any] = [_compute(part, values) for part in node.args]
    if any(isinstance(part, Decimal) for part in parts) or (kind == "Pow" and parts[1].denominator != 1):
        parts = [part if isinstance(part, Decimal) else Decimal(part.numerator) / part.denominator for part in parts]
    elif kind == "Pow" and max(map(abs, parts[0].as_integer_ratio())).bit_length() * abs(parts[1]) > _MAX_BITS:
        raise OverflowError
    value: Value = functools.reduce(_OPERATIONS[kind], parts)
    if isinstance(value, Decimal) and not value.is_finite():  # Zero to a negative power sets off no trap.
        raise OverflowError
    return value
