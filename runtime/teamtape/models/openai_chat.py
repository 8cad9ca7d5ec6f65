"""The Chat Completions API, which nearly every server speaks."""

from collections.abc import Sequence

from teamtape.models.calls import sendable_arguments, sendable_name
from teamtape.models.chat_reader import ChatReader
from teamtape.models.http_model import HttpModel
from teamtape.models.refusals import Features
from teamtape.models.replies import own_data
from teamtape.schema.base import Json
from teamtape.schema.chat import Image, Message, ModelRequest, Part, ToolCall, ToolSpec


class OpenAIChat(HttpModel):
    """A model behind Chat Completions, at OpenAI or at any compatible `base_url`.

    The keywords are listed in docs/models.md. The usual ones are `base_url`, `api_key`, `temperature`,
    `max_output_tokens`, `reasoning_effort`, `timeout`, `prices`, `retries` and `fallbacks`.
    """

    _path = "/chat/completions"
    _reader = ChatReader

    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        options = self._options
        return {
            "messages": _messages(messages, self._owner),
            "tools": [_tool(tool) for tool in request.tools] or None,
            "response_format": format and {"type": "json_schema", "json_schema": format},
            "stream_options": {"include_usage": True} if streamed and features.use("usage in streams") else None,
            "seed": options.seed,
            "reasoning_effort": options.reasoning_effort,
            # Some servers know only the old name, and OpenAI's reasoning models only the new one.
            "max_tokens" if options.max_tokens else "max_completion_tokens": self.max_output_tokens,
        }


def _messages(messages: Sequence[Message], owner: str) -> list[Json]:
    sent: list[Json] = []
    # Only a user message can hold an image, and none may come between the results of one batch of calls.
    held: list[Part] = []
    for position, message in enumerate(messages):
        sent.append(_message(message, owner))
        if message.role == "tool":
            held += [part for part in message.parts if isinstance(part, Image)]
            if held and (position + 1 == len(messages) or messages[position + 1].role != "tool"):
                sent.append({"role": "user", "content": [_part(part) for part in held]})
                held = []
    return sent


def _message(message: Message, owner: str) -> dict[str, Json]:
    sent: dict[str, Json] = {"role": message.role, "content": message.content or ""}
    if message.role == "user" and any(isinstance(part, Image) for part in message.parts):
        sent["content"] = [_part(part) for part in message.parts]
    elif message.role == "tool":
        sent["tool_call_id"] = message.tool_call_id
    elif message.tool_calls:
        sent["content"] = message.content or None
        sent["tool_calls"] = [_call(call, owner) for call in message.tool_calls]
    return sent | own_data(message.provider_data, owner)


def _part(part: Part) -> dict[str, Json]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}}
    return {"type": "text", "text": part.text}


def _call(call: ToolCall, owner: str) -> dict[str, Json]:
    function = {"name": sendable_name(call.name), "arguments": sendable_arguments(call.arguments)}
    return {"id": call.id, "type": "function", "function": function} | own_data(call.provider_data, owner)


def _tool(tool: ToolSpec) -> dict[str, Json]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
