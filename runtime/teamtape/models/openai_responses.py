"""The Responses API, used without state on the server: the tape is the state."""

from collections.abc import Sequence
from typing import Any

from teamtape.models.base import OnText
from teamtape.models.faults import Complaint, is_error
from teamtape.models.features import Features
from teamtape.models.openai_model import OpenAIModel
from teamtape.models.replies import (
    CutShort,
    Finish,
    ReplyReader,
    TooLarge,
    own_data,
    read_usage,
    sendable,
    sendable_file,
)
from teamtape.models.schemas import sendable_tool
from teamtape.models.servers import Feature
from teamtape.models.transcripts import for_server
from teamtape.schema.base import MAX_REPLY_CHARS, Json, as_text
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, Text, ToolCall
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.files import File

_WITHOUT_REASONING = ("gpt-3", "gpt-4")


class ResponsesReader(ReplyReader):
    def __init__(self, request: ModelRequest, owner: str, on_text: OnText | None) -> None:
        super().__init__(request, owner, on_text)
        self._response: Json = None
        self._items: list[Json] = []
        self._item_chars = 0
        self._streamed: list[str] = []
        self._in_commentary = False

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
        if not self._thoughts:
            self._thought("\n\n".join(text for item in self._items for text in _thoughts_of(item)))
        if not self._streamed:
            self._written(self._answer())
        self._response, self.ended = body, True

    def read_event(self, event: Json) -> None:
        match event.get("type") or "":
            case "response.output_item.added":
                self._in_commentary = _is_commentary(event["item"])
            case "response.reasoning_summary_part.added" if self._thoughts:
                self._thought("\n\n")
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._count(len(event["delta"]))
                self._thought(event["delta"])
            case "response.output_text.delta" | "response.refusal.delta" if not self._in_commentary:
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
        text = self._answer() if any(map(_text_of, self._items)) else "".join(self._streamed)
        usage = read_usage(self._response.get("usage"), "input_tokens", "output_tokens")
        return self._reply(text, calls, self._outline(), self._finish(), usage)

    def _answer(self) -> str:
        return "".join(_text_of(item) for item in self._items if not _is_commentary(item))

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

        The answer and the calls are in the message already, so only their places are kept. Commentary is only here.
        """
        outline: list[Json] = []
        for item in self._items:
            kind = item.get("type")
            # With store=false, reasoning that has only an id refers to nothing, and the server refuses it.
            if kind == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                outline.append(item)
            elif kind in ("message", "function_call"):
                place = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
                if kind == "message":
                    place |= {"text": _text_of(item)} if _is_commentary(item) else {"chars": len(_text_of(item))}
                outline.append(place)
        if any(item["type"] == "reasoning" or "text" in item for item in outline):
            return {"output": outline}
        phases = [item["phase"] for item in outline if "phase" in item]
        return {"phase": phases[-1]} if phases else {}


def _is_commentary(item: Json) -> bool:
    return bool(item.get("phase") == "commentary")


def _thoughts_of(item: Json) -> list[str]:
    parts = (item.get("summary") or item.get("content") or ()) if item.get("type") == "reasoning" else ()
    return [part["text"] for part in parts if part.get("text")]


def _parts_of(item: Json) -> list[Json]:
    content = (item.get("content") or []) if item.get("type") == "message" else []
    return [{"text": content}] if isinstance(content, str) else content


def _text_of(item: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts_of(item))


class OpenAIResponses(OpenAIModel):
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
        may_reason = not self.id.startswith(_WITHOUT_REASONING) and features.use(Feature.encrypted_reasoning)
        messages = for_server(messages, features)
        items = [item for message in messages for item in _items(message, self._owner)]
        # Encrypted reasoning is bound to an account, so a stored session can outlive it.
        oldest = next((item for item in items if item["type"] == "reasoning"), None)
        if oldest and not features.use(Feature.stored_reasoning, oldest):
            items = [item for message in messages for item in _items(message, owner="")]
        return {
            "input": items,
            # Tools are strict by default here, which would make every optional parameter required.
            "tools": [{"type": "function", "strict": False, **sendable_tool(tool)} for tool in request.tools] or None,
            "tool_choice": "none" if request.tools and request.tool_choice == "none" else None,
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
    last_text = next((place for place in reversed(outline) if "chars" in place), None)
    for place in outline:
        if place["type"] == "reasoning":
            items.append(place)
        elif place["type"] == "message":
            end = len(text) if place is last_text else place.get("chars", 0)
            part, text = {"type": "output_text", "text": place.get("text", text[:end]), "annotations": []}, text[end:]
            labels = {key: value for key, value in place.items() if key not in ("chars", "text")}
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
    if not all(isinstance(part, Text) for part in message.parts):
        return [_part(part) for part in message.parts]
    return message.content or ""


def _part(part: Part) -> dict[str, Json]:
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail}
    if isinstance(part, File):
        return {"type": "input_file"} | sendable_file(part)
    return {"type": "input_text", "text": part.text}


def _call(call: ToolCall) -> dict[str, Json]:
    return {"type": "function_call", "call_id": call.id} | sendable(call)
