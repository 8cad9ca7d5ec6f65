"""What a script may be, and how it is played to get a reply."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from pydantic import BaseModel
from pydantic_core import to_json

from teamtape.models.calls import with_unique_ids
from teamtape.schema.base import Json
from teamtape.schema.chat import Message, ModelReply, ModelRequest, Text, ToolCall, ToolSpec, Usage
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.testing.guess import guess_arguments, guess_value
from teamtape.testing.turn import current_turn

Line = str | BaseModel | dict[str, Json] | Sequence[str | ToolCall] | ModelError
"""One reply: text, a call, a list of calls and text, a value to send as JSON, a `ModelReply`, or an error."""
Script = Callable[[ModelRequest], Line | Awaitable[Line]] | Sequence[Line] | None

_CHARS_PER_TOKEN = 4


def call(name: str, /, **arguments: Json) -> ToolCall:
    """A tool call for a script to reply with. It gets its id when it is played."""
    return ToolCall(id="", name=name, arguments=to_json(arguments).decode())


def checked(script: Script) -> Script:
    if script is None or callable(script) or (isinstance(script, list | tuple) and script):
        return script
    raise ConfigurationError(
        f"A script is a function of the request, or a list of at least one reply, such as ['Hello']; got {script!r}."
    )


async def play(script: Script, request: ModelRequest) -> ModelReply:
    line: Line | Awaitable[Line]
    if script is None:
        line = _improvise(request)
    elif not callable(script):
        replies_so_far = sum(message.role == "assistant" for message in current_turn(request))
        line = script[min(replies_so_far, len(script) - 1)]
    elif inspect.iscoroutinefunction(script):
        line = script(request)
    else:
        line = await _in_own_thread(script, request)
    return _as_reply(await line if isinstance(line, Awaitable) else line, request)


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


async def _in_own_thread(
    script: Callable[[ModelRequest], Line | Awaitable[Line]], request: ModelRequest
) -> Line | Awaitable[Line]:
    """A script may block for good, so it takes no place in a pool and does not hold up the process's exit."""
    outcome: Future[Line | Awaitable[Line]] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(script(request))
        except StopIteration:  # asyncio cannot carry this one, and would wait for ever
            outcome.set_exception(RuntimeError("The script ran out of replies."))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="teamtape-script", daemon=True).start()
    return await asyncio.wrap_future(outcome)
