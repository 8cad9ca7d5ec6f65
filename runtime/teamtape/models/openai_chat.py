"""The Chat Completions API, which nearly every server speaks: its replies and its requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from teamtape.models.base import OnText
from teamtape.models.faults import Complaint, is_error
from teamtape.models.features import Features
from teamtape.models.http_model import HttpModel
from teamtape.models.replies import CutShort, Finish, ReplyReader, own_data, read_usage, sendable
from teamtape.schema.base import Json, as_text, is_json
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, ToolCall, Usage

# The names under which servers hand out reasoning, and want it back.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "refusal": "refusal",
}
_GAVE_UP = ("abort", "error", "insufficient_system_resource")


@dataclass
class _Call:
    index: Json
    id: Json
    name: Json
    pieces: list[str] = field(default_factory=list)
    data: dict[str, Json] = field(default_factory=dict)

    def is_continued_by(self, id: Json, name: Json, piece: str) -> bool:
        """Some servers give all calls one index or one id, and others repeat the name in every fragment."""
        if name and self.name and (name != self.name or (id and self.id and id != self.id)):
            return False
        return not (piece.lstrip().startswith("{") and self._has_whole_arguments())

    def _has_whole_arguments(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and is_json("".join(self.pieces))


class ChatReader(ReplyReader):
    """A whole message is read as a stream of one chunk."""

    def __init__(self, request: ModelRequest, owner: str, on_text: OnText | None) -> None:
        super().__init__(request, owner, on_text)
        self._text: list[str] = []
        self._calls: list[_Call] = []
        self._reasoning: dict[str, list[Json]] = {}
        self._refused = False
        self._finish_reason = ""
        self._usage: Usage | None = None

    def read_whole(self, body: Json) -> None:
        if (choice := self._read_envelope(body)) is None:
            if body["choices"] == []:
                raise Complaint(200, "the reply has no choices")
            raise ValueError("no choices")
        self._read_message(choice["message"])
        for position, call in enumerate(choice["message"].get("tool_calls") or ()):
            self._read_call(call, position)
        self.ended = True

    def read_event(self, event: Json) -> None:
        if (choice := self._read_envelope(event)) and (delta := choice.get("delta")):
            self._read_message(delta)
            for fragment in delta.get("tool_calls") or ():
                self._read_call(fragment, fragment.get("index"))

    def reply(self) -> ModelReply:
        if not (self.ended or self._finish_reason):
            raise CutShort
        if self._finish_reason in _GAVE_UP:
            raise Complaint(200, f"finish_reason is {self._finish_reason}")
        finish = "refusal" if self._refused else _FINISHES.get(self._finish_reason, "stop")
        calls = [self._call(call.id, call.name, "".join(call.pieces), call.data) for call in self._calls]
        reasoning = {name: _joined(pieces) for name, pieces in self._reasoning.items()}
        return self._reply("".join(self._text), calls, reasoning, finish, self._usage)

    def _read_envelope(self, body: Json) -> Json:
        if is_error(body):
            raise Complaint.from_body(body)
        # Where every chunk has usage it is a running total, so the last one counts.
        self._usage = read_usage(body.get("usage"), "prompt_tokens", "completion_tokens") or self._usage
        choice = next((each for each in body.get("choices") or () if not each.get("index")), None)
        if choice is not None:
            if choice.get("error"):
                raise Complaint.from_body(choice)
            self._finish_reason = (choice.get("finish_reason") or self._finish_reason).lower()
        return choice

    def _read_message(self, message: Json) -> None:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        if refusal := message.get("refusal"):
            self._refused, content = True, content + refusal
        if self._written(content):
            self._text.append(content)
        for name in _REASONING_FIELDS:
            if piece := message.get(name):
                self._count(len(as_text(piece)))
                self._reasoning.setdefault(name, []).append(piece)

    def _read_call(self, fragment: Json, index: Json) -> None:
        function = fragment.get("function") or {}
        id, name, arguments = fragment.get("id"), function.get("name"), function.get("arguments")
        piece, extra = "" if arguments is None else as_text(arguments), fragment.get("extra_content")
        call = self._latest_call(index, id, name)
        if call is None and not (id or name or piece):
            return
        if call is None or not call.is_continued_by(id, name, piece):
            call = _Call(index, id, name or (call and call.name))
            self._calls.append(call)
            self._count(len(f"{id}{name}"))
        call.id, call.name = call.id or id, call.name or name
        if piece:
            self._count(len(piece))
            call.pieces.append(piece)
        if extra:
            self._count(len(as_text(extra)))
            call.data["extra_content"] = extra

    def _latest_call(self, index: Json, id: Json, name: Json) -> _Call | None:
        candidates = [call for call in reversed(self._calls) if index is None or call.index == index]
        if not candidates and not id and not name:  # the index counts fragments here, not calls
            candidates = self._calls[-1:]
        return next((call for call in candidates if id and call.id == id), candidates[0] if candidates else None)


def _joined(pieces: list[Json]) -> Json:
    if isinstance(pieces[0], str):
        return "".join(pieces)
    if isinstance(pieces[0], list):
        return [item for piece in pieces for item in piece]
    return {key: value for piece in pieces for key, value in piece.items()}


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
            "tools": [{"type": "function", "function": dict(tool)} for tool in request.tools] or None,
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
    return {"id": call.id, "type": "function", "function": sendable(call)} | own_data(call.provider_data, owner)
