"""Our messages as Pydantic AI's, and its reply as ours."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import to_jsonable_python

from teamtape.models.faults import Complaint
from teamtape.models.replies import GAVE_UP, CutShort, Finish, ReplyReader, own_data, sendable
from teamtape.schema.base import Json
from teamtape.schema.chat import Image, Message, ModelReply, Part, Text, ToolCall, Usage

_MARKS = ("id", "signature", "provider_name", "provider_details")
_ORIGIN = ("model_name", "provider_name", "canonical_system")


class LibraryReader(ReplyReader):
    _response: ai.ModelResponse

    def read_event(self, event: Json) -> None:
        match getattr(event, "delta", None) or (event.part if isinstance(event, ai.PartStartEvent) else None):
            case ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text):
                self._written(text)
            case ai.ThinkingPart(content=text) | ai.ThinkingPartDelta(content_delta=str(text)):
                self._count(len(text))
                self._thought(text)

    def read_whole(self, body: Json) -> None:
        self._response = body
        self._thoughts = [part.content for part in body.parts if isinstance(part, ai.ThinkingPart)]

    def reply(self) -> ModelReply:
        response = self._response
        # The library may stream even when nobody listens.
        said = (response.provider_details or {}).get("finish_reason")
        if response.finish_reason is None and not said:
            raise CutShort
        has_failed = str(said).lower() in (*GAVE_UP, "other", "pause_turn")
        if has_failed or response.state != "complete":
            raise Complaint(200, f"the reply ended with {said or response.state}")
        usage = _usage(response.usage)
        if response.finish_reason == "error":  # Such as Gemini's malformed call. It is paid for, and asked again.
            return self._reply("", [], {}, "stop", usage)
        finish: Finish = response.finish_reason if response.finish_reason in ("length", "content_filter") else "stop"
        text = "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))
        calls = [self._call(part.tool_call_id, part.tool_name, part.args or "{}", {}) for part in response.tool_calls]
        return self._reply(text, calls, _outline(response), finish, usage)


def _usage(usage: Any) -> Usage | None:
    if not (usage.input_tokens or usage.output_tokens):
        return None
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens or usage.details.get("reasoning_tokens", 0),
    )


def _outline(response: ai.ModelResponse) -> dict[str, Json]:
    """Thinking and signatures go back in their places. The text and the calls are in the message already."""
    outline: list[dict[str, Json]] = []
    for part in response.parts:
        marks = {name: value for name in _MARKS if (value := getattr(part, name, None))}
        if isinstance(part, ai.ThinkingPart):
            outline.append({"thinking": part.content, "marks": marks})
        elif isinstance(part, ai.TextPart):
            outline.append({"chars": len(part.content), "marks": marks})
        elif isinstance(part, ai.ToolCallPart):
            outline.append({"marks": marks})
    if not any("thinking" in place or place["marks"].keys() - {"provider_name"} for place in outline):
        return {}
    origin = {name: getattr(response, name) for name in _ORIGIN}
    return {"origin": origin, "parts": to_jsonable_python(outline, bytes_mode="base64", fallback=str)}


def oldest_signature(messages: Sequence[Message], owner: str) -> Json:
    return next(filter(None, (own_data(message.provider_data, owner) for message in messages)), None)


def has_plain_calls(messages: Sequence[Message], owner: str) -> bool:
    """Whether the turn under way began with calls that this model did not think about."""
    turn = [*takewhile(lambda message: message.role != "user", reversed(messages))]
    return bool(turn and turn[-1].tool_calls and not own_data(turn[-1].provider_data, owner))


def library_messages(messages: Sequence[Message], owner: str) -> list[ai.ModelMessage]:
    converted: list[ai.ModelMessage] = []
    tools: dict[str | None, str] = {}
    for message in messages:
        if message.role == "assistant":
            tools |= {call.id: sendable(call)["name"] for call in message.tool_calls}
            converted.append(_response(message, own_data(message.provider_data, owner)))
            continue
        part: ai.ModelRequestPart
        if message.role == "system":
            part = ai.SystemPromptPart(message.content or "")
        elif message.role == "user":
            part = ai.UserPromptPart(_content(message))
        else:
            part = ai.ToolReturnPart(tools.get(message.tool_call_id, ""), _content(message), message.tool_call_id or "")
        earlier = converted.pop().parts if converted and isinstance(converted[-1], ai.ModelRequest) else ()
        converted.append(ai.ModelRequest([*earlier, part]))
    return converted


def _response(message: Message, data: dict[str, Json]) -> ai.ModelResponse:
    parts: list[ai.ModelResponsePart] = []
    text, calls, outline = message.content or "", iter(message.tool_calls), data.get("parts", ())
    last_text = next((place for place in reversed(outline) if "chars" in place), None)
    for place in outline:
        if "thinking" in place:
            parts.append(ai.ThinkingPart(place["thinking"], **place["marks"]))
        elif "chars" in place:
            end = len(text) if place is last_text else place["chars"]
            parts.append(ai.TextPart(text[:end], **place["marks"]))
            text = text[end:]
        elif call := next(calls, None):
            parts.append(_call(call, place["marks"]))
    parts += [ai.TextPart(text)] if text else []
    return ai.ModelResponse([*parts, *(_call(call, {}) for call in calls)], **data.get("origin", {}))


def _call(call: ToolCall, marks: dict[str, Json]) -> ai.ToolCallPart:
    sent = sendable(call)
    return ai.ToolCallPart(sent["name"], sent["arguments"], call.id, **marks)


def _content(message: Message) -> Any:
    if all(isinstance(part, Text) for part in message.parts):
        return message.content or ""
    return [_part(part) for part in message.parts]


def _part(part: Part) -> ai.UserContent:
    if isinstance(part, Text):
        return part.text
    if isinstance(part, Image):
        return ai.BinaryContent.from_data_uri(part.url) if part.url.startswith("data:") else ai.ImageUrl(part.url)
    return ai.BinaryContent(part.content, media_type=part.media_type)
