"""What every record shares: immutability, valid text, limits on size, and stable digests."""

import hashlib
import io
import json
from collections.abc import Callable
from typing import Any, TextIO

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json, to_json

# Far above real use. Past one, the refusal is quick and names it.
MAX_INPUT_CHARS = 4_000_000
MAX_IMAGE_BYTES = 20_000_000
MAX_FILE_BYTES = 20_000_000
"""Of the files of one call, or of one tool's result, together."""
MAX_RESULT_CHARS = 4_000_000
MAX_REPLY_CHARS = 4_000_000
MAX_ID_CHARS = 256
MAX_NESTING = 16
"""Teams within teams."""
MAX_DEPTH = 64
"""Lists and dicts within each other. pydantic refuses to write or read JSON that is nested much deeper."""


# Any value that JSON can hold. pydantic's JsonValue would check it again at every hop.
Json = Any

_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Record(BaseModel):
    # Validators are built on first use, so that commands which only read start quickly.
    model_config = ConfigDict(frozen=True, defer_build=True)


def as_released(record: BaseModel, *added: str) -> dict[str, Any]:
    """For `__fingerprint_state__`: a field that is newer than a stored fingerprint counts only once it is set."""
    return {name: value for name, value in record if name not in added or value not in (None, 0, ())}


def decoded(content: Any, encoding: str | None = None, errors: str = "strict", newline: str | None = None) -> TextIO:
    """A buffered binary stream as text. UTF-16, UTF-32 and marks are recognised. The rest is `encoding`, or UTF-8."""
    shown = json.detect_encoding(content.peek(4)[:4])
    return io.TextIOWrapper(content, encoding if encoding and shown == "utf-8" else shown, errors, newline)


def valid_text(text: str) -> str:
    """Replace what UTF-8 or a database cannot hold: lone surrogates and NUL."""
    if not text.isascii():
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\0", "\ufffd")


def valid_json(value: Json) -> Json:
    """A copy of the value with `valid_text` applied to every string in it."""
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, dict):
        return {valid_json(key): valid_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [valid_json(item) for item in value]
    return value


def too_deep(value: Json, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    return room == 0 or any(too_deep(item, room - 1) for item in (value.values() if isinstance(value, dict) else value))


def as_text(value: Json) -> str:
    """How a JSON value is shown to a model: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_json(text: str) -> Json:
    """As `json.loads`, which is several times slower, and is left what is broken, very deep or has lone surrogates."""
    try:
        return from_json(text)
    except (TypeError, ValueError):
        return json.loads(text)


def json_or(text: Any, default: Json = None, decode: Callable[[Any], Json] = json.loads) -> Json:
    try:
        return decode(text)
    except (ValueError, RecursionError):
        return default


def is_json(text: str, decode: Callable[[Any], Json] = json.loads) -> bool:
    return json_or(text, ..., decode) is not ...


def json_bytes(value: Json) -> bytes:
    """Compact UTF-8, by the fast encoder where that can."""
    try:
        return to_json(value)
    except ValueError:
        return json.dumps(value, separators=(",", ":")).encode()


def digest(*values: Json) -> str:
    """A short name for JSON values that is the same in every process and release."""
    return hashlib.blake2b(_canonical(values).encode(), digest_size=10).hexdigest()
