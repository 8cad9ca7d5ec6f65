"""What both APIs' readers share, and repairs that keep a server's slips from the engine and the next request."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Literal

from teamtape.models.base import OnText
from teamtape.schema.base import MAX_ID_CHARS, MAX_REPLY_CHARS, Json, digest, json_or, valid_json, valid_text
from teamtape.schema.chat import Message, ModelReply, ModelRequest, Text, ToolCall, Usage
from teamtape.schema.files import File

Finish = Literal["stop", "length", "content_filter", "refusal"]


class CutShort(Exception):
    """The stream ended before the reply did."""


class TooLarge(Exception):
    """The reply is past `MAX_REPLY_CHARS`."""


class Unreadable(Exception):
    """The server sent something that is neither a reply nor an error. The argument is its text."""


class ReplyReader(ABC):
    """Builds one reply from a whole body, or from a stream's events. A wrong shape raises `SHAPE_ERRORS`."""

    def __init__(self, request: ModelRequest, owner: str, on_text: OnText | None) -> None:
        self._request, self._owner, self._on_text = request, owner, on_text
        self._chars = 0
        self._unsent: list[tuple[bool, str]] = []
        self._thoughts: list[str] = []
        self.ended = False
        """The stream has said that nothing follows."""

    @abstractmethod
    def read_whole(self, body: Json) -> None: ...

    @abstractmethod
    def read_event(self, event: Json) -> None: ...

    @abstractmethod
    def reply(self) -> ModelReply: ...

    def flush_text(self) -> None:
        """Kept apart from reading, so that a listener's exception is not taken for the server's fault."""
        pieces, self._unsent = self._unsent, []
        for is_thought, piece in pieces if self._on_text else ():
            tell(self._on_text, piece, is_thought)

    def _count(self, chars: int) -> None:
        self._chars += chars
        if self._chars > MAX_REPLY_CHARS:
            raise TooLarge

    def _written(self, text: str) -> str:
        if text:
            self._count(len(text))
            self._unsent.append((False, text))
        return text

    def _thought(self, text: str) -> None:
        if text:
            self._thoughts.append(text)
            self._unsent.append((True, text))

    def _tagged(self, data: dict[str, Json]) -> dict[str, Json] | None:
        return {"model": self._owner, **valid_json(data)} if data else None

    def _call(self, id: Json, name: Json, arguments: Json, data: dict[str, Json]) -> ToolCall:
        return ToolCall(
            id=valid_text(str(id or "")),
            name=valid_text(name or ""),
            arguments=valid_text(arguments_text(arguments)),
            provider_data=self._tagged(data),
        )

    def _reply(
        self, text: str, calls: Sequence[ToolCall], data: dict[str, Json], finish: Finish, usage: Usage | None
    ) -> ModelReply:
        message = Message(
            role="assistant",
            parts=(Text(text=valid_text(text)),) if text else (),
            # In a reply that was cut short, even a call that parses may be half of what was meant.
            tool_calls=with_unique_ids(calls, self._request.messages) if finish == "stop" else (),
            provider_data=self._tagged(data),
            reasoning=valid_text("".join(self._thoughts)) or None,
        )
        return ModelReply(message=message, finish=finish, usage=usage)


GAVE_UP = ("abort", "error", "insufficient_system_resource")
"""Reasons for finishing that mean a fault."""
SHAPE_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


def tell(on_text: OnText | None, piece: str, is_thought: bool) -> None:
    if listener := getattr(on_text, "reasoning", None) if is_thought else on_text:
        listener(valid_text(piece))


def own_data(data: dict[str, Json] | None, owner: str) -> dict[str, Json]:
    """What a reply left to be sent back, if it was this model's. Another would refuse it, or be misled."""
    if not data or data.get("model") != owner:
        return {}
    return {key: value for key, value in data.items() if key != "model"}


def read_usage(usage: Json, input_key: str, output_key: str) -> Usage | None:
    """None unless the server really counted: some send zeros instead of nothing."""
    if not isinstance(usage, dict):
        return None
    input_tokens, output_tokens = _tokens(usage, input_key), _tokens(usage, output_key)
    if not input_tokens and not output_tokens:
        return None
    read, written = usage.get(f"{input_key}_details"), usage.get(f"{output_key}_details")
    cached = min(_tokens(read, "cached_tokens") or _tokens(usage, "prompt_cache_hit_tokens"), input_tokens)
    stored = _tokens(read, "cache_write_tokens") or _tokens(usage, "cache_creation_input_tokens")
    # Gemini and xAI bill thinking as output, and count it only in the total.
    hidden = max(0, _tokens(usage, "total_tokens") - input_tokens - output_tokens)
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens + hidden,
        cached_tokens=cached,
        cache_write_tokens=min(stored, input_tokens - cached),
        reasoning_tokens=min(_tokens(written, "reasoning_tokens") or hidden, output_tokens + hidden),
    )


def _tokens(counts: Json, key: str) -> int:
    value = counts.get(key) if isinstance(counts, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def arguments_text(arguments: Json) -> str:
    """Arguments as text, whether the server sent text, an object or nothing."""
    if isinstance(arguments, str):
        return arguments if arguments.strip() else "{}"
    return "{}" if arguments is None else json.dumps(arguments, ensure_ascii=False)


def sendable(call: ToolCall) -> dict[str, Json]:
    """Its name and arguments, mended: servers refuse a whole transcript over one broken call."""
    arguments = call.arguments
    if not isinstance(json_or(arguments, decode=_read_strictly), dict):
        arguments = json.dumps({"invalid_arguments": arguments}) if arguments.strip() else "{}"
    return {"name": re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed", "arguments": arguments}


def sendable_file(file: File) -> dict[str, Json]:
    return {"filename": file.name, "file_data": f"data:{file.media_type};base64,{file.data}"}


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


def _fresh_ids(transcript: Sequence[Message], taken: set[str]) -> Iterator[str]:
    # Derived from the request, so that the same request gives the same ids in every process.
    stem = digest([message.content for message in transcript])[:8]
    yield from (name for number in count(1) if (name := f"call_{stem}_{number}") not in taken)
