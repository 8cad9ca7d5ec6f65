"""A model that follows a script, with no server: what a script may be, and how it is played."""

import asyncio
import copy
import json
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_json

from teamtape.models.base import OnText
from teamtape.models.options import SettableModel
from teamtape.models.replies import tell, with_unique_ids
from teamtape.schema.base import MAX_NESTING, Json, is_json
from teamtape.schema.chat import Message, ModelReply, ModelRequest, Text, ToolCall, ToolSpec, Usage
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.tools import call_user
from teamtape.tools.fingerprint import fingerprint

Line = str | BaseModel | dict[str, Json] | Sequence[str | ToolCall] | ModelError
"""One reply: text, a call, a list of calls and text, a value to send as JSON, a `ModelReply`, or an error."""
Script = Callable[[ModelRequest], Line | Awaitable[Line]] | Sequence[Line] | None

_CHARS_PER_TOKEN = 4
# Capitalised words in mid-sentence, which do not label what follows: "Paris", "New York", "City7".
_PROPER_NAME = re.compile(r"(?<=[\w,] )(?!I\b)[A-Z]\w*+(?: [A-Z]\w*+)*+(?!:)")
_NUMBER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?")
_TAKES_PROSE = re.compile("task|question|query|prompt|input|text|message|request|content")
_FORMATS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "PT1S",
    "email": "someone@example.com",
    "time": "00:00:00Z",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def call(name: str, /, **arguments: Json) -> ToolCall:
    """A tool call to use as a reply in a script. Its id is assigned when the reply is sent."""
    return ToolCall(id="", name=name, arguments=to_json(arguments).decode())


def checked(script: Script) -> Script:
    if script is None or callable(script) or (isinstance(script, list | tuple) and script):
        return script
    raise ConfigurationError(
        f"A script is a function of the request, or a list of at least one reply, such as ['Hello']; got {script!r}."
    )


async def play(script: Script, request: ModelRequest) -> ModelReply:
    if script is None:
        line = _improvise(request)
    elif not callable(script):
        replies_so_far = sum(message.role == "assistant" for message in current_turn(request))
        line = script[min(replies_so_far, len(script) - 1)]
    else:
        line = await call_user(script, request)
    return _as_reply(line, request)


def words(text: str | None) -> list[str]:
    """The pieces in which a text is streamed. Joined, they are the text."""
    return re.findall(r"\s*\S+|\s+", text or "")


def _improvise(request: ModelRequest) -> Line:
    """The default part: call every tool once, and then answer with the results."""
    turn = current_turn(request)
    question = next((message.content or "" for message in turn if message.role == "user"), "")
    results = [message.content or "" for message in turn if message.role == "tool"]
    if request.tools and not results and request.tool_choice != "none":
        return [each for tool in request.tools for each in _calls_of(tool, question)]
    answer = " ".join(results) if results else f"Answer to: {question}"
    if turn and turn[-1].role == "user" and (turn[-1].content or "") != question:
        answer += f" [steered: {turn[-1].content}]"
    if request.output_schema is None:
        return answer
    return json.dumps(guess_value(request.output_schema, answer), ensure_ascii=False)


def _calls_of(tool: ToolSpec, question: str) -> list[ToolCall]:
    arguments = guess_arguments(tool.parameters, question)
    members = tool.parameters.get("properties", {}).get("member_id", {}).get("enum")
    if tool.name == "delegate_task_to_member" and members:
        return [call(tool.name, **arguments | {"member_id": member}) for member in members]
    return [call(tool.name, **arguments)]


def _as_reply(line: Line, request: ModelRequest) -> ModelReply:
    if isinstance(line, ModelError):
        raise ModelError(str(line), line.fault, line.retry_after)
    if isinstance(line, ModelReply):
        return line
    if isinstance(line, str | ToolCall):
        line = [line]
    elif isinstance(line, BaseModel | dict):
        line = [to_json(line).decode()]
    if not isinstance(line, list | tuple) or not all(isinstance(piece, str | ToolCall) for piece in line):
        raise TypeError(
            f"A script replies with text, call(...), a list of calls, a dict, a pydantic model or a ModelReply; "
            f"got {line!r}."
        )
    text = "".join(piece for piece in line if isinstance(piece, str))
    calls = with_unique_ids([piece for piece in line if isinstance(piece, ToolCall)], request.messages)
    message = Message(role="assistant", parts=(Text(text=text),) if text else (), tool_calls=calls)
    usage = Usage(input_tokens=sum(map(_tokens, request.messages)), output_tokens=_tokens(message), estimated=True)
    return ModelReply(message=message, usage=usage)


def _tokens(message: Message) -> int:
    chars = len(message.content or "") + sum(len(each.name) + len(each.arguments) for each in message.tool_calls)
    return chars // _CHARS_PER_TOKEN + 1


def current_turn(request: ModelRequest) -> tuple[Message, ...]:
    """The messages after the last answer: the question, the calls made for it, and any steering."""
    for index in reversed(range(len(request.messages))):
        if _is_answer(request.messages[index], request.output_schema):
            return request.messages[index + 1 :]
    return request.messages


def _is_answer(message: Message, schema: dict[str, Json] | None) -> bool:
    """A reply that is empty or misses the schema ends no turn, since the model is asked again."""
    if message.role != "assistant" or message.tool_calls or not (text := message.content):
        return False
    if schema is None:
        return True
    from jsonschema import Draft202012Validator

    if not is_json(text):
        return False
    value, names = json.loads(text), list(schema.get("properties", ()))
    # Over HTTP, a schema that is no object comes wrapped in one, and earlier answers do not.
    forms = [value, {names[0]: value}] if len(names) == 1 and names[0].rstrip("_") == "value" else [value]
    return any(map(Draft202012Validator(schema).is_valid, forms))


def guess_arguments(parameters: dict[str, Json], question: str) -> dict[str, Json]:
    """Arguments for a tool. A text parameter gets the question's subject, unless its name asks for prose."""
    names = _PROPER_NAME.findall(question) or re.findall(r"\w+", question)[-1:] or [question]
    return dict(_Guesser(parameters, question, names[0]).value(parameters | {"type": "object"}))


def guess_value(schema: dict[str, Json], text: str) -> Json:
    """A value for an output schema, with the text in each of its strings."""
    return _Guesser(schema, text, text).value(schema)


class _Guesser:
    def __init__(self, root: dict[str, Json], text: str, subject: str) -> None:
        self.root, self.text, self.subject = root, text, subject
        self.numbers = (float(number) for number in _NUMBER.findall(text))

    def value(self, schema: Json, name: str = "", depth: int = 0) -> Json:
        if not isinstance(schema, dict):
            return self.subject
        if depth > MAX_NESTING:
            return None
        if "$ref" in schema:
            return self.value(self._referent(schema["$ref"]), name, depth + 1)
        if "const" in schema:
            return schema["const"]
        if options := schema.get("enum"):
            return next((option for option in options if str(option).lower() in self.text.lower()), options[0])
        if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            # Deep down, null is how a recursive schema ends.
            ends_here = depth > MAX_NESTING // 2 and {"type": "null"} in branches
            return None if ends_here else self.value(branches[0], name, depth + 1)
        return self._typed(schema, name, depth)

    def _typed(self, schema: dict[str, Json], name: str, depth: int) -> Json:
        kind = schema.get("type", "object" if "properties" in schema else "string")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                fields = schema.get("properties", {})
                return {key: self.value(fields.get(key), key, depth + 1) for key in schema.get("required", [])}
            case "array":
                length = max(schema.get("minItems", 0), min(schema.get("maxItems", 1), int(depth < MAX_NESTING // 2)))
                items = schema.get("prefixItems") or [schema.get("items")] * length
                return [self.value(item, name, depth + 1) for item in items]
            case "integer":
                return math.ceil(self._number(schema))
            case "number":
                return self._number(schema)
            case "boolean":
                return True
            case "null":
                return None
        text = self.text if _TAKES_PROSE.search(name) else self.subject
        text = text.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
        return _FORMATS.get(schema.get("format", ""), text)

    def _number(self, schema: dict[str, Json]) -> float:
        low: Json = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high: Json = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        candidates = (next(self.numbers, 1.0), (low + high) / 2, low + 1, high - 1)
        return float(next((number for number in candidates if low < number < high), low))

    def _referent(self, reference: str) -> Json:
        schema: Json = self.root
        for key in reference.split("/")[1:]:
            schema = schema[key]
        return schema


class ScriptedModel(SettableModel):
    """Replies as its script says. Each actor gets a copy, so a reply may depend only on the request.

    The script is one of:

    - a function of the `ModelRequest`, sync or async, which returns a reply or raises `ModelError`;
    - a list of replies, from which each turn takes the first, then the second, and so on; the last repeats;
    - nothing: the model calls each tool once, delegates to each member, and answers with the results.

    A reply is text, a `call(...)`, a list of calls, a dict or pydantic model (sent as JSON), or a `ModelReply`.
    The keywords are `prices`, `retries`, `retry_delay`, `fallbacks`, `max_concurrency` and `max_output_tokens`.
    """

    reads_pdf = True

    def __init__(self, script: Script = None, id: str = "scripted", **options: Any) -> None:
        self.script = script
        super().__init__(id, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, checked(value) if name == "script" else value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r})"

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        reply = await play(self.script, request)
        if on_text is not None:
            for word in words(reply.message.reasoning):
                tell(on_text, word, is_thought=True)
            for word in words(reply.message.content):
                on_text(word)
                await asyncio.sleep(0)  # lets the listener have each word before the next
        calls = with_unique_ids(reply.message.tool_calls, request.messages)
        if calls == reply.message.tool_calls:
            return reply
        return reply.model_copy(update={"message": reply.message.model_copy(update={"tool_calls": calls})})

    def describe(self) -> dict[str, Json]:
        return super().describe() | {"script": fingerprint(self.script)}

    def resolved(self) -> Self:
        if not self.fallbacks:
            return self
        model = copy.copy(self)
        model.fallbacks = tuple(fallback.resolved() for fallback in self.fallbacks)
        return model

    def secrets(self) -> tuple[str, ...]:
        return tuple(secret for fallback in self.fallbacks for secret in fallback.secrets())
