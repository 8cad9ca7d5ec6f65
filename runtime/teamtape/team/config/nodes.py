"""A file's values, each with its line. What a scalar means depends on the key it is under, not on its spelling."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat, TypeAdapter, ValidationError

from teamtape.schema.base import Json
from teamtape.schema.errors import Advice, ConfigurationError, nearest

_UNITS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_SPAN = re.compile(r"(\d++(?:\.\d++)?+|\.\d++)\s*+([a-z]++)\s*+")
_SHOWN_CHARS = 60
_SECRET_NAME = re.compile(r"authorization|cookie|(^|[_-])(api[_-]?key|key|token|secret|password)$", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"://[^/@:]*:[^/]*@|[?&][\w-]*(key|token|secret|password)=", re.IGNORECASE)
_LONGEST_LOWER_CASE_NAME = 24


def _in_seconds(text: str) -> float:
    spans = _SPAN.findall(text := text.lower())
    if re.fullmatch(f"(?:{_SPAN.pattern})++", text) and all(unit in _UNITS for _, unit in spans):
        return sum(float(amount) * _UNITS[unit] for amount, unit in spans)
    return float(text)


Seconds = Annotated[FiniteFloat, BeforeValidator(_in_seconds)]
# Python's `float` adds what pydantic does not read: 1e3 as a whole number, and the digits of other scripts.
_VIA_FLOAT = BeforeValidator(lambda text: float(text))
_SCALARS: dict[Any, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (int | Annotated[int, _VIA_FLOAT], "a whole number"),
    float: (Annotated[FiniteFloat, _VIA_FLOAT], "a number"),
    Seconds: (Seconds, "a number of seconds, or a time such as 90s, 2m or 1h30m"),
}


class FileError(ConfigurationError):
    """A fault whose message already says where it is."""


def error_at(file: str, line: int, problem: str, advice: Advice | None = None) -> FileError:
    return FileError(f"{file}, line {line}: {problem}" if line else f"{file}: {problem}", advice=advice)


def secret_advice(key: str) -> str:
    return f"A secret does not belong in this file. Put it in an environment variable, and name that in {key}."


def folded(name: str) -> str:
    """`max_rounds`, `Max-Rounds` and `maxRounds` are one name."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()


def same_name(name: str, known: Iterable[str]) -> str | None:
    """The known spelling of a name, unless several fit."""
    names = list(known)
    alike = [each for each in names if folded(each) == folded(name)]
    return name if name in names else alike[0] if len(alike) == 1 else None


def suggestion(name: str, known: Iterable[str]) -> str:
    spellings = {folded(each): each for each in known}
    close = difflib.get_close_matches(folded(name[:_SHOWN_CHARS]), spellings, n=1)
    return f"Did you mean {spellings[close[0]]!r}?" if close else nearest("", spellings.values())


@dataclass(frozen=True)
class Node:
    value: "dict[str, Node] | list[Node] | str | float | bool | None"
    file: str
    line: int
    key: str
    """The key that it is under, for messages."""
    written: str | None = None
    """A scalar as it was typed, so that `id: 1.10` is not 1.1."""

    def error(self, problem: str) -> FileError:
        return error_at(self.file, self.line, problem)

    def mismatch(self, wanted: str) -> FileError:
        if isinstance(self.value, dict | list):
            found = "a list" if isinstance(self.value, list) else "a mapping"
        else:
            found = repr(self._scalar()[:_SHOWN_CHARS]) if self._scalar() else "empty"
        return self.error(f"{self.key} must be {wanted}, and is {found}.")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give a constructor's complaint the line of the option at fault, or else this line."""
        try:
            yield
        except FileError:
            raise
        except ConfigurationError as error:
            node = (error.option and self.get(error.option)) or self
            raise error_at(node.file, node.line, error.problem, error.advice) from None

    def _scalar(self) -> str:
        if self.written is not None:
            return self.written
        return "" if self.value is None or isinstance(self.value, dict | list) else str(self.value)

    def says_none(self) -> bool:
        return self._scalar().strip().lower() in ("null", "none", "~")

    def text(self) -> str:
        if self.value is None or isinstance(self.value, dict | list):
            advice = " (text that holds ': ' needs quotes)" if isinstance(self.value, dict) else ""
            raise self.mismatch(f"text{advice}")
        return self._scalar()

    def word(self) -> str:
        if not (word := self.text().strip()):
            raise self.mismatch("a name")
        return word

    def choice(self, known: Iterable[str]) -> str:
        names = list(known)
        if (name := same_name(self.word(), names)) is None:
            raise self.error(f"{self.key} cannot be {self.word()[:_SHOWN_CHARS]!r}. {suggestion(self.word(), names)}")
        return name

    def coerced(self, kind: Any) -> Any:
        """The scalar as a `bool`, an `int`, a `float` or `Seconds`."""
        text, (annotation, wanted) = self._scalar().strip(), _SCALARS[kind]
        # "1,500" is 1.5 to half the world, and to that half, "1.000" is a thousand.
        if kind is not bool and "," in text:
            raise self.mismatch(f"{wanted}, written without commas")
        if kind is int and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise self.mismatch(f"{wanted}, written without a point")
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError:
            raise self.mismatch(wanted) from None

    def variable_name(self) -> str:
        """The message leaves the value out, since it may be the secret itself."""
        name = self.value.strip() if isinstance(self.value, str) else ""
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or (len(name) > _LONGEST_LOWER_CASE_NAME and not name.isupper()):
            raise self.error(
                f"{self.key} takes the name of an environment variable, such as MY_API_KEY, not its value."
            )
        return name

    def refuse_secret_url(self, instead: str) -> None:
        if isinstance(self.value, str) and _SECRET_IN_URL.search(self.value):
            raise self.error(f"{self.key} holds a password or a key. {secret_advice(instead)}")

    def refuse_secret_entries(self, instead: str) -> None:
        for name, entry in self.entries().items():
            if _SECRET_NAME.search(name):
                raise entry.error(f"{name} is a credential. {secret_advice(instead)}")

    def items(self) -> "list[Node]":
        """One item may stand for a list of it."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    def entries(self) -> "dict[str, Node]":
        """A mapping whose keys are the user's own."""
        if self.value is not None and not isinstance(self.value, dict):
            raise self.mismatch("a mapping of keys to values")
        return self.value or {}

    def get(self, name: str) -> "Node | None":
        entries = self.value if isinstance(self.value, dict) else {}
        return next((node for key, node in entries.items() if folded(key) == folded(name)), None)

    def fields(self, known: Iterable[str], advice: Mapping[str, str] | None = None) -> "dict[str, Node]":
        """A mapping whose keys are ours, by their known spellings. `advice` is for keys that are often tried."""
        names, found = list(known), dict[str, Node]()
        for key, node in self.entries().items():
            if (name := same_name(key, names)) is None:
                tried = same_name(key, advice or ())
                hint = advice[tried] if advice and tried else suggestion(key, names)
                raise node.error(f"{self.key} has no key {key[:_SHOWN_CHARS]!r}. {hint}")
            if name in found:
                raise repeated(node, found[name])
            found[name] = node
        return found

    def plain(self) -> Json:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


def repeated(again: Node, first: Node) -> FileError:
    return again.error(f"{again.key!r} is repeated: it is also on line {first.line}. Keep one of them.")
