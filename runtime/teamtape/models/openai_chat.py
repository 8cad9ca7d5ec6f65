"""The Chat Completions API, which nearly every server speaks: its replies and its requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from teamtape.models.base import OnText
from teamtape.models.faults import Complaint, is_error
from teamtape.models.features import Features
from teamtape.models.openai_model import OpenAIModel
from teamtape.models.replies import (
    GAVE_UP,
    CutShort,
    Finish,
    ReplyReader,
    own_data,
    read_usage,
    sendable,
    sendable_file,
)
from teamtape.models.schemas import sendable_tool
from teamtape.models.servers import Feature
from teamtape.models.transcripts import for_server, with_results_shown
from teamtape.schema.base import Json, as_text, is_json
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, Text, ToolCall, Usage
from teamtape.schema.files import File

# The names under which servers hand out reasoning, and want it back.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content")
# Google documents this for calls that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_TEXT_FIELDS = ("text", "summary", "thinking")
_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "refusal": "refusal",
}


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
        if self._finish_reason in GAVE_UP:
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
        self._thought(_thought_in(message))
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        if refusal := message.get("refusal"):
            self._refused, content = True, content + refusal
        if self._written(content):
            self._text.append(content)
        for name in _REASONING_FIELDS:
            if (piece := message.get(name)) or (
                piece == "" and name == "reasoning_content"
            ):  # DeepSeek wants even that.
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


def _thought_in(message: Json) -> str:
    """Gateways send the same words in several of these fields."""
    for name in ("reasoning_content", "reasoning"):
        if isinstance(text := message.get(name), str) and text:
            return text
    blocks = [*(message.get("reasoning_details") or message.get("thinking_blocks") or ())]
    for part in message["content"] if isinstance(message.get("content"), list) else ():  # Mistral's.
        blocks += part["thinking"] if isinstance(part.get("thinking"), list) else ()
    texts = (block.get(key) for block in blocks if isinstance(block, dict) for key in _TEXT_FIELDS)
    return "".join(text for text in texts if isinstance(text, str))


def _whole_blocks(pieces: list[list[Json]]) -> list[Json]:
    """A stream sends a block's text bit by bit, and then its signature, which holds only for all of that text."""
    blocks: list[Json] = []
    for piece in pieces:
        for position, block in enumerate(piece):
            if position == 0 and blocks and _continues(blocks[-1], block):
                last = blocks.pop()
                texts = {key: (last.get(key) or "") + (block.get(key) or "") for key in _TEXT_FIELDS}
                block = last | {key: value for key, value in (block | texts).items() if value}
            blocks.append(block)
    return blocks


def _continues(last: Json, block: Json) -> bool:
    if not (isinstance(last, dict) and isinstance(block, dict)) or last.get("signature") or "data" in last | block:
        return False
    return all(last.get(key) == block.get(key) for key in ("type", "index"))


def _joined(pieces: list[Json]) -> Json:
    if isinstance(pieces[0], str):
        return "".join(pieces)
    if isinstance(pieces[0], list):
        return _whole_blocks(pieces)
    return {key: value for piece in pieces for key, value in piece.items()}


class OpenAIChat(OpenAIModel):
    """A model behind Chat Completions, at OpenAI or at any compatible `base_url`.

    The keywords are listed in docs/models.md. The usual ones are `base_url`, `api_key`, `temperature`,
    `max_output_tokens`, `reasoning_effort`, `timeout`, `prices`, `retries` and `fallbacks`.
    """

    _path = "/chat/completions"
    _reader = ChatReader

    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        options, cap = self._options, {}
        if self.max_output_tokens:
            named = next((name for name in ("max_tokens", "max_completion_tokens") if getattr(options, name)), None)
            cap[named or features.either(Feature.max_completion_tokens, Feature.max_tokens).name] = (
                self.max_output_tokens
            )
        tools = request.tools if request.tool_choice != "none" or features.use(Feature.forbidden_tools) else ()
        return cap | {
            "messages": [
                _message(each, self._owner, features) for each in for_server(with_results_shown(messages), features)
            ],
            "tools": [{"type": "function", "function": sendable_tool(tool)} for tool in tools] or None,
            "tool_choice": "none" if tools and request.tool_choice == "none" else None,
            "response_format": format and {"type": "json_schema", "json_schema": format},
            "stream_options": {"include_usage": True} if streamed and features.use(Feature.stream_usage) else None,
            "seed": options.seed,
            "reasoning_effort": options.reasoning_effort,
        }


def _message(message: Message, owner: str, features: Features) -> dict[str, Json]:
    sent: dict[str, Json] = {"role": message.role, "content": message.content or ""}
    if message.role == "user" and not all(isinstance(part, Text) for part in message.parts):
        sent["content"] = [_part(part) for part in message.parts]
    elif message.role == "tool":
        sent["tool_call_id"] = message.tool_call_id
    elif message.tool_calls:
        sent["content"] = message.content or None
        sent["tool_calls"] = calls = [_call(call, owner) for call in message.tool_calls]
        if "extra_content" not in calls[0] and not features.use(Feature.unsigned_calls):
            calls[0]["extra_content"] = _NO_SIGNATURE
        if not features.use(Feature.calls_without_reasoning):
            sent["reasoning_content"] = ""
    return sent | own_data(message.provider_data, owner)


def _part(part: Part) -> dict[str, Json]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}}
    if isinstance(part, File):
        return {"type": "file", "file": sendable_file(part)}
    return {"type": "text", "text": part.text}


def _call(call: ToolCall, owner: str) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": sendable(call)} | own_data(call.provider_data, owner)
