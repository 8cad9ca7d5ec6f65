"""The Responses API, used without state on the server: the tape is the state."""

from collections.abc import Sequence
from typing import Any

from teamtape.models.base import OnText
from teamtape.models.faults import Complaint, is_error
from teamtape.models.features import Features
from teamtape.models.http_model import HttpModel
from teamtape.models.replies import CutShort, Finish, ReplyReader, TooLarge, own_data, read_usage, sendable
from teamtape.schema.base import MAX_REPLY_CHARS, Json, as_text
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, ToolCall
from teamtape.schema.errors import ConfigurationError

_WITHOUT_REASONING = ("gpt-3", "gpt-4")


class ResponsesReader(ReplyReader):
    def __init__(self, request: ModelRequest, owner: str, on_text: OnText | None) -> None:
        super().__init__(request, owner, on_text)
        self._response: Json = None
        self._items: list[Json] = []
        self._item_chars = 0
        self._streamed: list[str] = []

    def read_whole(self, body: Json) -> None:
        if is_error(body):
            raise Complaint.from_body(body)
        if (status := body.get("status")) in ("failed", "cancelled", "queued", "in_progress"):
            raise Complaint(200, f"the response's status is {status}")
        if not isinstance(body["output"], list):
            raise ValueError("no output")
        # Some servers close a stream with an empty output, having sent the items one by one.
        if body["output"]:
            self._items, self._item_chars = [], 0
            for item in body["output"]:
                self._keep(item)
        if not self._streamed:
            self._written("".join(map(_text_of, self._items)))
        self._response, self.ended = body, True

    def read_event(self, event: Json) -> None:
        match event.get("type") or "":
            case "response.output_text.delta" | "response.refusal.delta":
                if piece := self._written(event["delta"]):
                    self._streamed.append(piece)
            case "response.output_item.done":
                self._keep(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                response = event["response"]
                defaults = {"status": response.get("status") or kind.removeprefix("response.")}
                self.read_whole(response | defaults | {"output": response.get("output") or []})
            case _ if is_error(event):
                raise Complaint.from_body(event)
            case kind if kind.endswith(".delta"):
                self._count(len(event.get("delta") or ""))

    def reply(self) -> ModelReply:
        if self._response is None:
            raise CutShort
        calls = [
            self._call(item.get("call_id"), item.get("name"), item.get("arguments"), {})
            for item in self._items
            if item.get("type") == "function_call"
        ]
        text = "".join(map(_text_of, self._items)) or "".join(self._streamed)
        usage = read_usage(self._response.get("usage"), "input_tokens", "output_tokens")
        return self._reply(text, calls, self._outline(), self._finish(), usage)

    def _keep(self, item: Json) -> None:
        whole = item if item.get("type") == "reasoning" else item.get("arguments") or _text_of(item)
        self._item_chars += len(as_text(whole))
        if self._item_chars > MAX_REPLY_CHARS:
            raise TooLarge
        self._items.append(item)

    def _finish(self) -> Finish:
        if any(part.get("type") == "refusal" for item in self._items for part in _parts_of(item)):
            return "refusal"
        if all(each.get("status") != "incomplete" for each in (self._response, *self._items)):
            return "stop"
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        return "content_filter" if reason == "content_filter" else "length"

    def _outline(self) -> dict[str, Json]:
        """Reasoning has to go back in its place, before the item that followed it and with that item's id.

        Text and calls are in the message already, so only their places are kept.
        """
        outline: list[Json] = []
        for item in self._items:
            kind = item.get("type")
            # With store=false, reasoning that has only an id refers to nothing, and the server refuses it.
            if kind == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                outline.append(item)
            elif kind in ("message", "function_call"):
                place = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
                outline.append(place | {"chars": len(_text_of(item))} if kind == "message" else place)
        if any(item["type"] == "reasoning" for item in outline):
            return {"output": outline}
        phases = [item["phase"] for item in outline if "phase" in item]
        return {"phase": phases[-1]} if phases else {}


def _parts_of(item: Json) -> list[Json]:
    content = (item.get("content") or []) if item.get("type") == "message" else []
    return [{"text": content}] if isinstance(content, str) else content


def _text_of(item: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts_of(item))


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
            # Tools are strict by default here, which would make every optional parameter required.
            "tools": [{"type": "function", "strict": False, **dict(tool)} for tool in request.tools] or None,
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
    return {"type": "function_call", "call_id": call.id} | sendable(call)
