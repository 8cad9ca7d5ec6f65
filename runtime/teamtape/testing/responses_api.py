"""The server's side of Responses."""

from collections.abc import Iterator

from teamtape.schema.base import Json
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, Text, ToolCall, ToolSpec, Usage
from teamtape.testing.rules import check_body
from teamtape.testing.script import words

_NULLABLE = {"description", "encrypted_content", "instructions", "strict", "stream", "temperature", "top_p"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def read(body: dict[str, Json]) -> ModelRequest:
    check_body(body, _NULLABLE)
    messages = [Message.of("system", body["instructions"])] if body.get("instructions") else []
    for item in [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]:
        _add_item(messages, item)
    return ModelRequest(
        messages=tuple(messages),
        tools=tuple(
            ToolSpec(name=tool["name"], description=tool.get("description") or "", parameters=tool["parameters"])
            for tool in body.get("tools", [])
        ),
        tool_choice="none" if body.get("tool_choice") == "none" else "auto",
        output_schema=body.get("text", {}).get("format", {}).get("schema"),
    )


def whole(reply: ModelReply, body: dict[str, Json]) -> dict[str, Json]:
    reason = _INCOMPLETE.get(reply.finish)
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "error": None,
        "output": list(_output(reply)),
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
        "usage": _usage(reply.usage) if reply.usage else None,
    }


def events(reply: ModelReply, body: dict[str, Json]) -> Iterator[Json]:
    response = whole(reply, body)
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    stream: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(response["output"]):
        stream += [event | {"output_index": index} for event in _item_events(item)]
    stream.append({"type": f"response.{response['status']}", "response": response})
    return (event | {"sequence_number": number} for number, event in enumerate(stream))


def _add_item(messages: list[Message], item: dict[str, Json]) -> None:
    match item.get("type", "message"):
        case "message":
            role: Json = "system" if item["role"] == "developer" else item["role"]
            messages.append(Message(role=role, parts=_parts(item["content"])))
        case "function_call":
            call = ToolCall(id=item["call_id"], name=item["name"], arguments=item["arguments"])
            turn = messages.pop() if messages and messages[-1].role == "assistant" else Message(role="assistant")
            messages.append(turn.model_copy(update={"tool_calls": (*turn.tool_calls, call)}))
        case "function_call_output":
            messages.append(Message(role="tool", parts=_parts(item["output"]), tool_call_id=item["call_id"]))
        case "reasoning":
            pass
        case other:
            raise ValueError(f"unknown item type {other!r}")


def _parts(content: str | list[dict[str, Json]]) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (Text(text=content),)
    return tuple(
        Image(url=part["image_url"], detail=part["detail"])
        if part["type"] == "input_image"
        else Text(text=part["text"])
        for part in content
    )


def _output(reply: ModelReply) -> Iterator[dict[str, Json]]:
    if text := reply.message.content:
        part: dict[str, Json] = {"type": "output_text", "text": text, "annotations": []}
        if reply.finish == "refusal":
            part = {"type": "refusal", "refusal": text}
        yield {"type": "message", "id": "msg_0", "role": "assistant", "status": "completed", "content": [part]}
    for index, call in enumerate(reply.message.tool_calls):
        item = {"type": "function_call", "id": f"fc_{index}", "status": "completed"}
        yield item | {"call_id": call.id, "name": call.name, "arguments": call.arguments}


def _item_events(item: dict[str, Json]) -> Iterator[dict[str, Json]]:
    empty: dict[str, Json] = {"content": []} if item["type"] == "message" else {"arguments": ""}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    for piece in words(item.get("arguments")):
        yield {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": piece}
    for part in item.get("content", []):
        place = {"item_id": item["id"], "content_index": 0}
        field = "refusal" if part["type"] == "refusal" else "text"
        yield {"type": "response.content_part.added", "part": part | {field: ""}} | place
        for word in words(part[field]):
            yield {"type": f"response.{part['type']}.delta", "delta": word, "logprobs": []} | place
        yield {"type": "response.content_part.done", "part": part} | place
    yield {"type": "response.output_item.done", "item": item}


def _usage(usage: Usage) -> dict[str, Json]:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
