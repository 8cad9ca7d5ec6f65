"""What reading a reply takes, whichever API it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from teamtape.models.base import OnText
from teamtape.models.calls import arguments_text, with_unique_ids
from teamtape.schema.base import Json, valid_json, valid_text
from teamtape.schema.chat import Message, ModelReply, ModelRequest, Text, ToolCall, Usage
from teamtape.schema.sizes import MAX_REPLY_CHARS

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
        self._unsent: list[str] = []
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
        if self._on_text is not None:
            for piece in pieces:
                self._on_text(valid_text(piece))

    def _count(self, chars: int) -> None:
        self._chars += chars
        if self._chars > MAX_REPLY_CHARS:
            raise TooLarge

    def _written(self, text: str) -> str:
        if text:
            self._count(len(text))
            self._unsent.append(text)
        return text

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
        )
        return ModelReply(message=message, finish=finish, usage=usage)


SHAPE_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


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
    cached = _tokens(usage.get(f"{input_key}_details"), "cached_tokens") or _tokens(usage, "prompt_cache_hit_tokens")
    return Usage(input_tokens=input_tokens, output_tokens=output_tokens, cached_tokens=min(cached, input_tokens))


def _tokens(counts: Json, key: str) -> int:
    value = counts.get(key) if isinstance(counts, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0
