"""Showing a model the start and the end of a long text, and letting it read the rest."""

import json
import re
from collections.abc import Iterable

from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Message, Part, Text, ToolSpec
from teamtape.schema.errors import ArgumentError
from teamtape.schema.files import File

READ_RESULT = "read_tool_result"
READ_RESULT_TOOL = ToolSpec(
    name=READ_RESULT,
    description="Read a part of a tool result that was too long to show whole, or search it.",
    parameters={
        "type": "object",
        "properties": {
            "id": {"type": "string", "description": "The id that the shortened result gives."},
            "offset": {"type": "integer", "description": "The character to start at. The first is 0."},
            "search": {"type": "string", "description": "Show only the places that hold this text, in any case."},
        },
        "required": ["id"],
    },
)
FEWEST_CHARS = 200
"""No text is cut to less, to make a request fit."""
_AROUND_MATCH = 150


def _ends(text: str, most: int, note: str) -> str:
    half = max(1, max(most - len(note) - 2, most // 2) // 2)
    return f"{text[:half]}\n{note}\n{text[-half:]}"


def clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return _ends(text, most, f"[The middle of these {len(text):,} characters is left out.]")


def with_files_read(message: Message) -> Message:
    """Each text file becomes text, which every model takes. The files that are left are PDFs."""

    def read(part: Part) -> Part:
        if isinstance(part, File) and (text := part.text) is not None:
            return Text(text=f"\n\n<file name={json.dumps(part.name, ensure_ascii=False)}>\n{text}\n</file>")
        return part

    has_files = any(isinstance(part, File) for part in message.parts)
    return message.model_copy(update={"parts": tuple(map(read, message.parts))}) if has_files else message


def clipped_message(message: Message, most: int | None) -> Message:
    if most is None:
        return message
    message = with_files_read(message)
    if not any(isinstance(part, Text) and len(part.text) > most for part in message.parts):
        return message
    parts = (Text(text=clipped(part.text, most)) if isinstance(part, Text) else part for part in message.parts)
    return message.model_copy(update={"parts": tuple(parts)})


def chars_in(messages: Iterable[Message]) -> int:
    return sum(len(with_files_read(message).content or "") for message in messages)


def result_id(result: str) -> str:
    """By its content, so that a run which gets the same result sends the same request."""
    return digest(result)[:10]


def with_reference(result: str, most: int, name: str) -> str:
    note = f'[Cut from {len(result):,} characters. For the rest, call {READ_RESULT} with id "{name}".]'
    return _ends(result, most, note)


def read_arguments(arguments: dict[str, Json] | None) -> tuple[str, int, str]:
    """The id, the offset and the text to search for."""
    given = arguments or {}
    name, offset, search = given.get("id"), str(given.get("offset") or 0), given.get("search") or ""
    if not (isinstance(name, str) and isinstance(search, str) and offset.isdecimal() and len(offset) < 12):
        raise ArgumentError("id and search are text, and offset is a whole number, 0 or more.")
    if unknown := given.keys() - READ_RESULT_TOOL.parameters["properties"].keys():
        raise ArgumentError(f"there is no argument {min(unknown)!r}. The arguments are id, offset and search.")
    return name, int(offset), search


def part_of(result: str, offset: int, search: str, most: int) -> str:
    """About `most` characters from `offset` on, or as many of the places that hold `search`."""
    if search:
        return _matches(result, offset, search, most)
    end = min(len(result), offset + most)
    more = f"Go on with offset={end}." if end < len(result) else "That is the end."
    return f"{result[offset:end]}\n[Characters {min(offset, end)} to {end} of {len(result)}. {more}]"


def _matches(result: str, offset: int, search: str, most: int) -> str:
    pattern, around, room = re.compile(re.escape(search), re.IGNORECASE), min(_AROUND_MATCH, most // 2), most
    found: list[str] = []
    while match := pattern.search(result, offset):
        start, end = max(0, match.start() - around), match.end() + around
        if (room := room - (end - start)) < 0 and found:
            return "\n".join([*found, f"[There are more. Search again with offset={match.start()}.]"])
        found.append(f"[At {start}] {result[start:end]}")
        offset = max(match.end(), end - len(search) + 1)
    return "\n".join(found) or f"[{search!r} is not found from offset {offset} on.]"
