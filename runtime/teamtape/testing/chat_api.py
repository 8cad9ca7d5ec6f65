"""The server's side of Chat Completions."""

from collections.abc import Iterator

from teamtape.schema.base import Json
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, Text, ToolCall, ToolSpec, Usage
from teamtape.testing.rules import BadRequest, check_body
from teamtape.testing.script import words

_NULLABLE = {"content", "refusal", "strict", "temperature", "top_p", "seed", "stop", "stream", "max_completion_tokens"}


def read(body: dict[str, Json]) -> ModelRequest:
    check_body(body, _NULLABLE)
    if body.get("tools") == []:
        raise BadRequest("'tools' may not be empty")
    return ModelRequest(
        messages=tuple(map(_message, body["messages"])),
        tools=tuple(ToolSpec.model_validate(tool["function"]) for tool in body.get("tools", [])),
        tool_choice="none" if body.get("tool_choice") == "none" else "auto",
        output_schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
    )


def whole(reply: ModelReply, body: dict[str, Json]) -> dict[str, Json]:
    message: dict[str, Json] = {"role": "assistant", "content": None, _text_field(reply): reply.message.content}
    if reply.message.tool_calls:
        message["tool_calls"] = [_call(call) for call in reply.message.tool_calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _envelope(body, "chat.completion", [choice]) | _usage(reply.usage)


def events(reply: ModelReply, body: dict[str, Json]) -> Iterator[Json]:
    def chunk(delta: dict[str, Json], finish_reason: str | None = None) -> Json:
        return _envelope(body, "chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    yield chunk({"role": "assistant"})
    for word in words(reply.message.content):
        yield chunk({_text_field(reply): word})
    for index, call in enumerate(reply.message.tool_calls):
        yield chunk({"tool_calls": [{"index": index} | _call(call.model_copy(update={"arguments": ""}))]})
        for piece in words(call.arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, _finish_reason(reply))
    if reply.usage and body.get("stream_options", {}).get("include_usage"):
        yield _envelope(body, "chat.completion.chunk", []) | _usage(reply.usage)
    yield "[DONE]"


def _message(message: dict[str, Json]) -> Message:
    content, calls = message.get("content"), message.get("tool_calls")
    if calls == []:
        raise BadRequest("'tool_calls' may not be empty")
    if content is None and not calls:
        raise BadRequest("a message without tool calls needs 'content'")
    parts = (Text(text=content),) if isinstance(content, str) else tuple(map(_part, content or []))
    if message["role"] != "user" and any(isinstance(part, Image) for part in parts):
        raise BadRequest("only a user message may hold an image")
    return Message(
        role="system" if message["role"] == "developer" else message["role"],
        parts=parts,
        tool_calls=tuple(ToolCall(id=call["id"], **call["function"]) for call in calls or []),
        tool_call_id=message.get("tool_call_id"),
    )


def _part(part: dict[str, Json]) -> Part:
    return Image(**part["image_url"]) if part["type"] == "image_url" else Text(text=part["text"])


def _call(call: ToolCall) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _text_field(reply: ModelReply) -> str:
    return "refusal" if reply.finish == "refusal" else "content"


def _finish_reason(reply: ModelReply) -> str:
    if reply.finish in ("length", "content_filter"):
        return reply.finish
    return "tool_calls" if reply.message.tool_calls else "stop"


def _envelope(body: dict[str, Json], kind: str, choices: list[Json]) -> dict[str, Json]:
    return {"id": "chatcmpl-scripted", "object": kind, "created": 0, "model": body["model"], "choices": choices}


def _usage(usage: Usage | None) -> dict[str, Json]:
    if usage is None:
        return {}
    return {
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
    }
