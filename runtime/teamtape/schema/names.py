"""Errors for misspelt and unusable names, and for arguments of the wrong kind."""

import difflib
from collections.abc import Iterable
from typing import Any

from teamtape.schema.base import valid_text
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.sizes import MAX_ID_CHARS


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or else lists them all."""
    names = list(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


class UnknownKeywordError(ConfigurationError, TypeError):
    """A TypeError, as Python's own would be."""


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for word in given:
        if word not in names:
            raise UnknownKeywordError(f"{what} has no keyword {word!r}. {nearest(word, names)}")


def check_id(**ids: object) -> None:
    """Ids and names are keys, so unlike other text they are refused rather than mended."""
    for name, value in ids.items():
        if value is None:
            continue
        if not isinstance(value, str) or not value:
            raise ConfigurationError(f"{name} must be a string that is not empty, and is {value!r}.")
        if len(value) > MAX_ID_CHARS:
            raise ConfigurationError(f"{name} has {len(value):,} characters, and the limit is {MAX_ID_CHARS}.")
        if valid_text(value) != value:
            raise ConfigurationError(f"{name}={value!r} holds a NUL or a lone surrogate.")


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be {wanted}, and is a {type(value).__name__}.", option=name)


def check_count(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ConfigurationError(f"{name}={value!r} must be a whole number, {least} or more.", option=name)
    return value
