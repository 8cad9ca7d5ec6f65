"""Events and mail as JSON text. Everything passes through here, so this is where text is made valid."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from teamtape.schema.base import Json, Record, valid_json
from teamtape.schema.chat import ToolSpec
from teamtape.schema.errors import StorageError
from teamtape.schema.events import Event
from teamtape.schema.masking import masked

R = TypeVar("R", bound=Record)


class Location(Record):
    """Where a tape is kept."""

    kind: str
    target: str = Field(repr=False)
    """A path, or an address that may hold a password."""
    table: str = "teamtape"
    retry_seconds: float = 30


class Row(NamedTuple):
    """One append: some events of one run. `path` leads from the top run to it."""

    position: int
    at: float
    path: str
    events: list[Event]


class Tape(Record):
    """A top run and all its descendants."""

    run_id: str
    rows: str
    """JSON text of a list of `Row`."""


class Snapshot(Record):
    """A run's tape, last, after the tapes that it refers to."""

    session_id: str
    tapes: tuple[Tape, ...]
    replaced: bool = False


def encode(record: R, secrets: Sequence[str] = ()) -> tuple[R, str]:
    """The record as it will be read back, and its JSON text. That is tagged with its `t`, or its class."""
    try:
        text = _dump(record)
        clean = "\\u0000" not in text and not (secrets and any(secret in text for secret in secrets))
    except PydanticSerializationError:
        clean = False
    if clean:
        return record, text
    record = type(record).model_validate(masked(valid_json(record.model_dump()), secrets))
    return record, _dump(record)


def _dump(record: Record) -> str:
    fields = record.__pydantic_serializer__.to_json(record, exclude_defaults=True).decode()[1:]
    tag = record.__dict__.get("t") or type(record).__name__
    return f'{{"t":"{tag}"{"" if fields == "}" else ","}{fields}'


def json_list(texts: Iterable[str]) -> str:
    return f"[{','.join(texts)}]"


def json_text(value: Json) -> str:
    return json.dumps(valid_json(value), ensure_ascii=False, separators=(",", ":"))


_events: TypeAdapter[list[Event]] = TypeAdapter(list[Event], config=ConfigDict(defer_build=True))
_rows = TypeAdapter(list[tuple[int, float, str, list[Event]]], config=ConfigDict(defer_build=True))


def decode_events(text: str) -> list[Event]:
    return _events.validate_json(text)


def decode_stored(data: bytes, position: int, session: int) -> list[Event]:
    """The events of one stored row."""
    try:
        return _events.validate_json(data)
    except ValidationError as error:
        raise _unreadable(error, "The tape", f" at position {position} of session {session}") from None


def decode_rows(tape: Tape) -> list[Row]:
    try:
        return [Row(*row) for row in _rows.validate_json(tape.rows)]
    except ValidationError as error:
        raise _unreadable(error, f"The tape of run {tape.run_id}") from None


def _unreadable(error: ValidationError, tape: str, where: str = "") -> StorageError:
    """A kind of event that we do not know is a newer release's. Anything else is damage."""
    problems = error.errors()
    for problem in problems:
        kind = problem["input"].get("t") if problem["type"] == "union_tag_invalid" else None
        if isinstance(kind, str) and kind.isidentifier():
            return StorageError(
                f"{tape} has an event{where} that this release does not know, {kind!r}. Upgrade teamtape."
            )
    return StorageError(f"{tape} is damaged{where} ({problems[0]['msg']}). Restore a backup.")


def encode_specs(specs: Iterable[ToolSpec]) -> str:
    return json_list(spec.model_dump_json() for spec in specs)


@lru_cache(maxsize=256)
def decode_specs(text: str | None) -> tuple[ToolSpec, ...]:
    return tuple(ToolSpec(**spec) for spec in json.loads(text)) if text else ()
