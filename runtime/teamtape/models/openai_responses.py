"""The Responses API, used without state on the server: the tape is the state."""

from collections.abc import Sequence
from typing import Any

from teamtape.models.base import OnText
from teamtape.models.calls import sendable_arguments, sendable_name
from teamtape.models.http_model import HttpModel
from teamtape.models.refusals import Features
from teamtape.models.replies import own_data
from teamtape.models.responses_reader import ResponsesReader
from teamtape.schema.base import Json
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, ToolCall, ToolSpec
from teamtape.schema.errors import ConfigurationError

_WITHOUT_REASONING = ("gpt-3", "gpt-4")


class OpenAIResponses(HttpModel):
    """A model behind the Responses API. It takes the keywords of `OpenAIChat`, except `seed`."""

    _path = "/responses"
    _reader = ResponsesReader

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        if self._options.seed is not None:
            raise ConfigurationError("The Responses API has no seed. Leave it out, or use OpenAIChat.", option="seed")

    def _set_option(self, name: str, value: Any) -> None:
        if name == "seed" and value is not None:
            self._warn(["seed has no effect, since the Responses API has none. Use OpenAIChat."])
        else:
            super()._set_option(name, value)

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        reply = await super().respond(request, on_text)
        # llama.cpp calls a response completed even when the cap cut it off.
        if reply.finish == "stop" and reply.usage and reply.usage.output_tokens == self.max_output_tokens:
            message = reply.message.model_copy(update={"tool_calls": ()})
            return ModelReply(message=message, finish="length", usage=reply.usage)
        return reply

    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        effort = self._options.reasoning_effort
        may_reason = not self.id.startswith(_WITHOUT_REASONING) and features.use("encrypted reasoning")
        items = [item for message in messages for item in _items(message, self._owner)]
        # Encrypted reasoning is bound to an account, so a stored session can outlive it.
        oldest = next((item for item in items if item["type"] == "reasoning"), None)
        if oldest and not features.use("stored reasoning", oldest):
            items = [item for message in messages for item in _items(message, owner="")]
        return {
            "input": items,
            "tools": [_tool(tool) for tool in request.tools] or None,
            "text": format and {"format": {"type": "json_schema"} | format},
            "reasoning": effort and {"effort": effort},
            "max_output_tokens": self.max_output_tokens,
            "include": ["reasoning.encrypted_content"] if may_reason else None,
            "store": False,
        }


def _items(message: Message, owner: str) -> list[Json]:
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": _content(message)}]
    if message.role != "assistant":
        return [{"type": "message", "role": message.role, "content": _content(message)}]
    data = own_data(message.provider_data, owner)
    if "output" in data:
        return _outlined_items(message, data["output"])
    text = {"type": "message", "role": "assistant", "content": message.content or ""} | data
    return ([text] if message.content or not message.tool_calls else []) + [_call(call) for call in message.tool_calls]


def _outlined_items(message: Message, outline: list[Json]) -> list[Json]:
    """The reply's items as the server sent them: its outline, filled from the message."""
    items: list[Json] = []
    text, calls = message.content or "", iter(message.tool_calls)
    last_text = next((place for place in reversed(outline) if place["type"] == "message"), None)
    for place in outline:
        if place["type"] == "reasoning":
            items.append(place)
        elif place["type"] == "message":
            end = len(text) if place is last_text else place["chars"]
            part, text = {"type": "output_text", "text": text[:end], "annotations": []}, text[end:]
            labels = {key: value for key, value in place.items() if key != "chars"}
            items.append(labels | {"role": "assistant", "status": "completed", "content": [part]})
        elif call := next(calls, None):
            items.append(place | _call(call))
    # Reasoning that led to nothing, as in a reply that was cut short, is refused.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    if text:
        items.append({"type": "message", "role": "assistant", "content": text})
    return items + [_call(call) for call in calls]


def _content(message: Message) -> Json:
    if any(isinstance(part, Image) for part in message.parts):
        return [_part(part) for part in message.parts]
    return message.content or ""


def _part(part: Part) -> dict[str, Json]:
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail}
    return {"type": "input_text", "text": part.text}


def _call(call: ToolCall) -> dict[str, Json]:
    name, arguments = sendable_name(call.name), sendable_arguments(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": name, "arguments": arguments}


def _tool(tool: ToolSpec) -> dict[str, Json]:
    # Tools are strict by default here, which would make every optional parameter required.
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "strict": False} | fields
