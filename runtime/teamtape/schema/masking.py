"""Keeping secrets off the tape, without changing what the user's code is given."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from pydantic import BaseModel, Secret, SecretStr

from teamtape.schema.base import Json, digest
from teamtape.schema.events import Ended, Event, ToolEnded, ToolHeld

_MASK = "[secret]"
_MARK = re.compile(r"\[secret [0-9a-f]{20}\]")
# The fields of events that tools and hooks are given, and those that hold the user's data and are only shown.
_GIVEN = {"arguments", "put", "defaults", "state"}
_SHOWN = {"output", "parts", "input", "replacement", "edits"}

SECRET_NAME = re.compile("key|token|secret|passw|pwd|auth|credential|cookie", re.IGNORECASE)
_WORDS = re.compile(r"(?:[^\W\d_]{1,19}(?:[ ,.'_-]+|\Z))+")
_MIN_NAMED_CHARS, _MIN_CHARS, _MAX_CHARS = 4, 8, 10_000
_MAX_DEPTH, _MAX_ITEMS = 3, 100


def masked(fields: Json, secrets: Sequence[str]) -> Json:
    """An event's fields. In those that code is given, a secret leaves a mark by which `unmasked` puts it back."""
    if isinstance(fields, list):
        return [masked(item, secrets) for item in fields]
    if not isinstance(fields, dict):
        return _replaced(fields, secrets, lambda _: _MASK)
    return {
        name: _replaced(value, secrets, _mark if name in _GIVEN else lambda _: _MASK)
        if name in _GIVEN | _SHOWN
        else masked(value, secrets)
        for name, value in fields.items()
    }


def unmasked(value: Json, secrets: Sequence[str]) -> Json:
    if not secrets:
        return value
    marks = {_mark(secret): secret for secret in secrets}
    return _replaced(value, list(marks), marks.__getitem__)


def split_masked(text: str, secrets: Sequence[str]) -> tuple[str, str]:
    """What may be streamed of a text, and the end of it that could be the start of a secret."""
    text = _replaced(text, secrets, lambda _: _MASK)
    starts = range(max(0, len(text) - max(map(len, secrets), default=0)), len(text))
    cut = next((at for at in starts if any(secret.startswith(text[at:]) for secret in secrets)), len(text))
    return text[:cut], text[cut:]


def is_masked(text: str) -> bool:
    return _MARK.search(text) is not None


def _mark(secret: str) -> str:
    return f"[secret {digest(secret)}]"


def _replaced(value: Json, texts: Sequence[str], by: Callable[[str], str]) -> Json:
    if isinstance(value, str):
        for text in sorted(texts, key=len, reverse=True):
            if text in value:
                value = value.replace(text, by(text))
    elif isinstance(value, dict):
        return {_replaced(key, texts, by): _replaced(item, texts, by) for key, item in value.items()}
    elif isinstance(value, list):
        return [_replaced(item, texts, by) for item in value]
    return value


def with_masked_error(event: Event, secrets: Sequence[str]) -> Event:
    """Libraries quote addresses and credentials in their exceptions."""
    field = "reason" if isinstance(event, ToolHeld) else "error"
    if not isinstance(event, ToolEnded | ToolHeld | Ended) or not (text := getattr(event, field)):
        return event
    return event.model_copy(update={field: redact(text, secrets, _MASK)})


def redact(text: str, secrets: Iterable[str], mask: str = "***") -> str:
    for form in sorted({form for secret in secrets for form in _echoes(secret)}, key=len, reverse=True):
        if len(form) >= _MIN_CHARS:
            text = text.replace(form, mask)
        elif form in text:  # A short one, such as the key "1234", may be part of an ordinary word or number.
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", mask, text)
    return text


def _echoes(secret: str) -> Iterator[str]:
    """The forms in which a secret comes back in JSON, a URL, a page or a repr."""
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, escaped, escaped.replace("/", "\\/"), html.escape(secret), repr(secret)[1:-1])
    yield from (quote(secret), quote(secret, ""), quote_plus(secret))


def secrets_among(value: Any, named: bool = False, depth: int = 0) -> Iterator[str]:
    """The texts in dependencies, but for ordinary words whose name does not call them a credential."""
    if isinstance(value, Secret | SecretStr):
        yield from secrets_among(value.get_secret_value(), True, depth)
    elif isinstance(value, str):
        shortest = _MIN_NAMED_CHARS if named else _MIN_CHARS
        if shortest <= len(value) <= _MAX_CHARS and (named or not _is_prose(value)):
            yield from (value, *_credentials_in(value))
    elif isinstance(value, Mapping | list | tuple) and depth <= _MAX_DEPTH and (not depth or len(value) <= _MAX_ITEMS):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from secrets_among(item, named or bool(SECRET_NAME.search(str(name))), depth + 1)
    elif isinstance(value, bytes) and len(value) <= _MAX_CHARS:
        yield from secrets_among(value.decode(errors="replace"), named, depth)
    elif isinstance(value, BaseModel | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        names = [each.name for each in fields(value)] if is_dataclass(value) else vars(value)
        yield from secrets_among({name: getattr(value, name, None) for name in names}, named, depth)


def _is_prose(text: str) -> bool:
    words = re.split(r"[\W_]+", text)
    is_plain = all(word in (word.lower(), word.upper(), word.title()) for word in words)
    return is_plain and _WORDS.fullmatch(text) is not None and (" " in text or len(text) < 16)


def _credentials_in(text: str) -> Iterator[str]:
    """An error may quote only the token of "Bearer token", or only the password of an address."""
    scheme, _, token = text.partition(" ")
    found = [token] if scheme.lower() in ("bearer", "basic", "token") else []
    if "://" in text:
        with suppress(ValueError):
            address = urlsplit(text)
            found += [address.password or "", unquote(address.password or "")]
            found += [value for name, value in parse_qsl(address.query) if SECRET_NAME.search(name)]
    return (each for each in found if len(each) >= _MIN_NAMED_CHARS)
