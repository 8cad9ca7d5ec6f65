"""What the real API answers 400 to, whichever of its two forms a request takes."""

import json
import re
from collections.abc import Collection

from teamtape.schema.base import Json
from teamtape.schema.chat import Message, ModelRequest

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Users' own JSON Schemas, in which null is a value like any other.
_OPAQUE = ("parameters", "schema")


class BadRequest(Exception):
    pass


def check_body(body: dict[str, Json], nullable: Collection[str]) -> None:
    if not body.get("model"):
        raise BadRequest("'model' is required")
    if "tool_choice" in body and not body.get("tools"):
        raise BadRequest("'tool_choice' is only allowed when 'tools' are given")
    if "stream_options" in body and not body.get("stream"):
        raise BadRequest("'stream_options' is only allowed when 'stream' is true")
    _check_nulls(body, "body", nullable)


def check_request(request: ModelRequest) -> None:
    if not request.messages:
        raise BadRequest("the transcript is empty")
    calls = [call for message in request.messages for call in message.tool_calls]
    for name in [tool.name for tool in request.tools] + [call.name for call in calls]:
        if not _TOOL_NAME.fullmatch(name):
            raise BadRequest(f"the tool name {name!r} does not match {_TOOL_NAME.pattern}")
    seen: set[str] = set()
    for call in calls:
        if not call.id or call.id in seen:
            raise BadRequest(f"the call id {call.id!r} is empty or used twice")
        seen.add(call.id)
        try:
            json.loads(call.arguments)
        except ValueError:
            raise BadRequest(f"the arguments of call {call.id!r} are not valid JSON") from None
    _check_pairing(request.messages)


def _check_pairing(messages: tuple[Message, ...]) -> None:
    unanswered: set[str] = set()
    for message in messages:
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                raise BadRequest(f"the tool result for {message.tool_call_id!r} follows no such call")
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            break
        unanswered = {call.id for call in message.tool_calls}
    if unanswered:
        raise BadRequest(f"tool calls have no result: {', '.join(sorted(unanswered))}")


def _check_nulls(value: Json, path: str, nullable: Collection[str]) -> None:
    if value is None:
        raise BadRequest(f"{path} may not be null")
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check_nulls(item, f"{path}[{index}]", nullable)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not (key in nullable if item is None else key in _OPAQUE):
                _check_nulls(item, f"{path}.{key}", nullable)
