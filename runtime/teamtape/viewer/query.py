"""A request's parameters, and the forms in which values go back to the page."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException

from teamtape.schema.base import Json, as_text, valid_text

_MAX_DIGITS = 12
_SNIPPET = 240


class Page(NamedTuple):
    number: int
    """From 1."""
    size: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def of(self, total: int) -> Json:
        return {"number": self.number, "count": max(1, -(-total // self.size)), "total": total}


class Query:
    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given

    def optional(self, name: str) -> str | None:
        return valid_text(self._given.get(name, "")) or None

    def text(self, name: str) -> str:
        if (value := self.optional(name)) is None:
            raise HTTPException(400, f"The address lacks {name}=.")
        return value

    def number(self, name: str) -> int | None:
        if (value := self.optional(name)) is None:
            return None
        if not (value.isascii() and value.isdigit() and len(value) <= _MAX_DIGITS and int(value)):
            raise HTTPException(400, f"{name}={value!r} must be a whole number, 1 or more.")
        return int(value)

    def page(self, size: int) -> Page:
        return Page(self.number("page") or 1, size)


def shown(value: Json) -> str | None:
    """Values travel as text, since JavaScript would round a large integer."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def snippet(value: Json) -> str | None:
    if value is None:
        return None
    text = as_text(value)
    return " ".join(text[:_SNIPPET].split()) + ("…" if len(text) > _SNIPPET else "")
