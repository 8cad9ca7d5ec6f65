"""What was said, in the JSON forms of the GenAI conventions. Spans carry it only when asked to."""

import json
from collections.abc import Sequence

from teamtape.core import transcript
from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import CallState, RunState
from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import Image, Message, Text, ToolCall
from teamtape.schema.codec import json_text
from teamtape.schema.events import Ended, RunStatus, ToolEnded
from teamtape.tracing.activity import Activity
from teamtape.tracing.attributes import Attributes
from teamtape.tracing.requests import request_of


def of_run(run: RunState, ended: Ended | None) -> Attributes:
    said = _input([transcript.question(run)])
    if ended and ended.status is RunStatus.completed:
        said |= _output(Message.of("assistant", as_text(ended.output)), "stop")
    return said


def of_model_call(replay: ReplayedRuns, call: Activity) -> Attributes:
    request = request_of(replay, call)
    said = _input(request.messages)
    if request.tools:
        said["gen_ai.tool.definitions"] = json_text([{"type": "function", **dict(spec)} for spec in request.tools])
    if replied := call.replied:
        finish = "error" if call.discarded else "tool_call" if replied.message.tool_calls else "stop"
        said |= _output(replied.message, finish)
    return said


def of_tool_call(call: CallState, activity: Activity) -> Attributes:
    said: Attributes = {
        "gen_ai.tool.call.arguments": call.call.arguments if call.edited is None else as_text(call.edited)
    }
    if isinstance(ended := activity.closing, ToolEnded) and ended.error is None:
        said["gen_ai.tool.call.result"] = as_text(ended.output)
    return said


def _input(messages: Sequence[Message]) -> Attributes:
    return {"gen_ai.input.messages": json_text([_message(message) for message in messages])}


def _output(message: Message, finish: str) -> Attributes:
    return {"gen_ai.output.messages": json_text([_message(message) | {"finish_reason": finish}])}


def _message(message: Message) -> dict[str, Json]:
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}]
    else:
        parts = [*map(_part, message.parts), *map(_call, message.tool_calls)]
    return {"role": message.role, "parts": parts}


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "content": part.text}
    # An inline image would outgrow most exporters' limits, so only its type is given.
    url = part.url.partition(",")[0] if part.url.startswith("data:") else part.url
    return {"type": "uri", "modality": "image", "uri": url}


def _call(call: ToolCall) -> Json:
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
