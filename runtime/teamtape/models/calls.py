"""Repairs to tool calls, so that a server's slips reach neither the engine nor the next request."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import count

from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Message, ToolCall
from teamtape.schema.sizes import MAX_ID_CHARS


def arguments_text(arguments: Json) -> str:
    """Arguments as text, whether the server sent text, an object or nothing."""
    if isinstance(arguments, str):
        return arguments if arguments.strip() else "{}"
    return "{}" if arguments is None else json.dumps(arguments, ensure_ascii=False)


def sendable_arguments(arguments: str) -> str:
    """A JSON object in place of anything else: servers refuse a whole transcript over one broken call."""
    try:
        if isinstance(_read_strictly(arguments), dict):
            return arguments
    except (ValueError, RecursionError):
        pass
    return json.dumps({"invalid_arguments": arguments}) if arguments.strip() else "{}"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_read_strictly = json.JSONDecoder(parse_constant=_refuse_constant).decode


def with_unique_ids(calls: Sequence[ToolCall], transcript: Sequence[Message]) -> tuple[ToolCall, ...]:
    """The calls of a reply, each with an id that no other call here or in the transcript has."""
    if not calls:
        return ()
    taken = {call.id for message in transcript for call in message.tool_calls}
    fresh = _fresh_ids(transcript, taken)
    unique = []
    for call in calls:
        if not call.id.strip() or call.id in taken or len(call.id) > MAX_ID_CHARS:
            call = call.model_copy(update={"id": next(fresh)})
        taken.add(call.id)
        unique.append(call)
    return tuple(unique)


def without_repeated_ids(transcript: Sequence[Message]) -> Sequence[Message]:
    """The transcript with repeated call ids renamed. Turns that never saw each other can meet in history."""
    ids = [call.id for message in transcript for call in message.tool_calls]
    if len(ids) == len(set(ids)):
        return transcript
    repaired: list[Message] = []
    renamed: dict[str | None, str] = {}
    for message in transcript:
        if message.tool_calls:
            calls = with_unique_ids(message.tool_calls, repaired)
            renamed = {old.id: new.id for old, new in zip(message.tool_calls, calls, strict=True)}
            message = message.model_copy(update={"tool_calls": calls})
        elif message.tool_call_id in renamed:
            message = message.model_copy(update={"tool_call_id": renamed[message.tool_call_id]})
        repaired.append(message)
    return repaired


def _fresh_ids(transcript: Sequence[Message], taken: set[str]) -> Iterator[str]:
    # Derived from the request, so that the same request gives the same ids in every process.
    stem = digest([message.content for message in transcript])[:8]
    yield from (name for number in count(1) if (name := f"call_{stem}_{number}") not in taken)


def sendable_name(name: str) -> str:
    """A model may call a tool by a name that the server refuses when it comes back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
