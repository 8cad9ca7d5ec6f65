"""A script served over real HTTP, as strictly as the real API."""

import asyncio
import json
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Self

from aiohttp import web

from teamtape.models.schemas import SCHEMA_INSTRUCTION
from teamtape.schema.base import Json, is_json, json_or
from teamtape.schema.chat import Image, Message, ModelReply, ModelRequest, Part, Text, ToolCall, ToolSpec, Usage
from teamtape.schema.errors import ModelError
from teamtape.schema.files import PDF, File
from teamtape.testing.scripted_model import Script, checked, play, words

_MAX_BODY_BYTES = 256 * 2**20
_NULLABLE = {"strict", "stream", "temperature", "top_p"}
_CHAT_NULLABLE = _NULLABLE | {"content", "refusal", "seed", "stop", "max_completion_tokens"}
_RESPONSES_NULLABLE = _NULLABLE | {"description", "encrypted_content", "instructions"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Users' own JSON Schemas, in which null is a value like any other.
_OPAQUE = ("parameters", "schema")
_FAULTS = {
    "transient": (503, "server_error"),
    "rate_limit": (429, "rate_limit_exceeded"),
    "context": (400, "context_length_exceeded"),
    "fatal": (403, "permission_denied"),
    "invalid": (400, "invalid_request_error"),
}


class ModelServer:
    """Serves Chat Completions and Responses on 127.0.0.1, from a thread of this process.

        with ModelServer(script) as server:
            model = OpenAIChat("any", base_url=server.url)

    The script is as for `ScriptedModel`, but stays in this process, so it may keep state. It can be replaced
    at any time. If it raises anything but `ModelError`, the client gets a 400 and leaving the block raises it.
    """

    url: str
    """The base URL, once the block is entered."""
    # Any prefix will do, so that Azure's paths are served too.
    _route = "/{prefix:.*}/{api:chat/completions|responses}"

    def __init__(self, script: Script = None, *, api_key: str | None = None) -> None:
        self.script = checked(script)
        self.api_key = api_key
        self.requests: list[ModelRequest] = []
        """Each request that reached the script. `bodies` and `headers` are in the same order."""
        self.bodies: list[dict[str, Json]] = []
        self.headers: list[Mapping[str, str]] = []
        self.rejected: list[str] = []
        """Why each of the other requests was refused."""
        self.open_requests = 0
        self.peak_requests = 0
        self._script_error: Exception | None = None

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="teamtape-model-server", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *exception: object) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._script_error is not None:
            raise self._script_error

    async def _start(self) -> None:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post(self._route, self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _stop(self) -> None:
        await self._runner.cleanup()
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        keys = (http.headers.get("Authorization", "").removeprefix("Bearer "), http.headers.get("api-key"))
        if self.api_key is not None and self.api_key not in keys:
            return self._reject(401, "invalid_api_key", "Incorrect API key provided")
        read, whole, events = _APIS[http.match_info["api"]]
        try:
            body = json.loads(await http.read())
            request = read(body)
            _check_request(request)
            request = _with_instructed_schema(request)
        except _BadRequest as error:
            return self._reject(400, "invalid_request_error", str(error))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return self._reject(400, "invalid_request_error", f"malformed request: {error!r}")
        self.bodies.append(body)
        self.headers.append(http.headers)
        self.open_requests += 1
        self.peak_requests = max(self.peak_requests, self.open_requests)
        self.requests.append(request)
        try:
            reply = await play(checked(self.script), request)
        except ModelError as error:
            return _error(*_FAULTS[error.fault], str(error), error.retry_after)
        except Exception as error:
            self._script_error = self._script_error or error
            return _error(400, "script_failed", f"the script raised {error!r}")
        finally:
            self.open_requests -= 1
        if body.get("stream"):
            return web.Response(text=_event_stream(events(reply, body)), content_type="text/event-stream")
        return web.json_response(whole(reply, body))

    def _reject(self, status: int, code: str, reason: str) -> web.Response:
        self.rejected.append(reason)
        return _error(status, code, reason)


def _error(status: int, code: str, message: str, retry_after: float | None = None) -> web.Response:
    headers = {} if retry_after is None else {"Retry-After": f"{retry_after:g}"}
    error = {"message": message, "type": code, "param": None, "code": code}
    return web.json_response({"error": error}, status=status, headers=headers)


def _event_stream(events: Iterable[Json]) -> str:
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines)


class _BadRequest(Exception):
    pass


def _check_body(body: dict[str, Json], nullable: Collection[str]) -> None:
    if not body.get("model"):
        raise _BadRequest("'model' is required")
    if "tool_choice" in body and not body.get("tools"):
        raise _BadRequest("'tool_choice' is only allowed when 'tools' are given")
    if "stream_options" in body and not body.get("stream"):
        raise _BadRequest("'stream_options' is only allowed when 'stream' is true")
    _check_nulls(body, "body", nullable)


def _check_request(request: ModelRequest) -> None:
    if not request.messages:
        raise _BadRequest("the transcript is empty")
    calls = [call for message in request.messages for call in message.tool_calls]
    for name in [tool.name for tool in request.tools] + [call.name for call in calls]:
        if not _TOOL_NAME.fullmatch(name):
            raise _BadRequest(f"the tool name {name!r} does not match {_TOOL_NAME.pattern}")
    seen: set[str] = set()
    for call in calls:
        if not call.id or call.id in seen:
            raise _BadRequest(f"the call id {call.id!r} is empty or used twice")
        seen.add(call.id)
        if not is_json(call.arguments):
            raise _BadRequest(f"the arguments of call {call.id!r} are not valid JSON")
    _check_pairing(request.messages)


def _with_instructed_schema(request: ModelRequest) -> ModelRequest:
    """Beside tools, a schema comes in words. A model would follow those, so a script is given it."""
    _, found, schema = (request.messages[0].content or "").rpartition(SCHEMA_INSTRUCTION)
    return request.model_copy(update={"output_schema": json_or(schema)}) if found and request.tools else request


def _check_pairing(messages: tuple[Message, ...]) -> None:
    unanswered: set[str] = set()
    for message in messages:
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                raise _BadRequest(f"the tool result for {message.tool_call_id!r} follows no such call")
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            break
        unanswered = {call.id for call in message.tool_calls}
    if unanswered:
        raise _BadRequest(f"tool calls have no result: {', '.join(sorted(unanswered))}")


def _check_nulls(value: Json, path: str, nullable: Collection[str]) -> None:
    if value is None:
        raise _BadRequest(f"{path} may not be null")
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check_nulls(item, f"{path}[{index}]", nullable)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not (key in nullable if item is None else key in _OPAQUE):
                _check_nulls(item, f"{path}.{key}", nullable)


def _read_chat(body: dict[str, Json]) -> ModelRequest:
    _check_body(body, _CHAT_NULLABLE)
    if body.get("tools") == []:
        raise _BadRequest("'tools' may not be empty")
    return ModelRequest(
        messages=tuple(map(_message, body["messages"])),
        tools=tuple(ToolSpec.model_validate(tool["function"]) for tool in body.get("tools", [])),
        tool_choice="none" if body.get("tool_choice") == "none" else "auto",
        output_schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
    )


def _chat_reply(reply: ModelReply, body: dict[str, Json]) -> dict[str, Json]:
    message: dict[str, Json] = {"role": "assistant", "content": None, _text_field(reply): reply.message.content}
    if reply.message.reasoning:
        message["reasoning_content"] = reply.message.reasoning
    if reply.message.tool_calls:
        message["tool_calls"] = [_call(call) for call in reply.message.tool_calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _envelope(body, "chat.completion", [choice]) | _chat_usage(reply.usage)


def _chat_events(reply: ModelReply, body: dict[str, Json]) -> Iterator[Json]:
    def chunk(delta: dict[str, Json], finish_reason: str | None = None) -> Json:
        return _envelope(body, "chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    yield chunk({"role": "assistant"})
    for word in words(reply.message.reasoning):
        yield chunk({"reasoning_content": word})
    for word in words(reply.message.content):
        yield chunk({_text_field(reply): word})
    for index, call in enumerate(reply.message.tool_calls):
        yield chunk({"tool_calls": [{"index": index} | _call(call.model_copy(update={"arguments": ""}))]})
        for piece in words(call.arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, _finish_reason(reply))
    if reply.usage and body.get("stream_options", {}).get("include_usage"):
        yield _envelope(body, "chat.completion.chunk", []) | _chat_usage(reply.usage)
    yield "[DONE]"


def _message(message: dict[str, Json]) -> Message:
    content, calls = message.get("content"), message.get("tool_calls")
    if calls == []:
        raise _BadRequest("'tool_calls' may not be empty")
    if content is None and not calls:
        raise _BadRequest("a message without tool calls needs 'content'")
    parts = _parts([] if content is None else content)
    if message["role"] != "user" and not all(isinstance(part, Text) for part in parts):
        raise _BadRequest("only a user message may hold an image or a file")
    return Message(
        role="system" if message["role"] == "developer" else message["role"],
        parts=parts,
        tool_calls=tuple(ToolCall(id=call["id"], **call["function"]) for call in calls or []),
        tool_call_id=message.get("tool_call_id"),
    )


def _parts(content: Json) -> tuple[Part, ...]:
    return (Text(text=content),) if isinstance(content, str) else tuple(map(_part, content))


def _part(part: Json) -> Part:
    match part["type"]:
        case "image_url":
            return Image(**part["image_url"])
        case "input_image":
            return Image(url=part["image_url"], detail=part["detail"])
        case "file" | "input_file":
            file = part.get("file", part)
            if not file["file_data"].startswith(start := f"data:{PDF};base64,"):
                raise _BadRequest("a file must be a PDF, as a data URL")
            return File(name=file["filename"], media_type=PDF, data=file["file_data"].removeprefix(start))
    return Text(text=part["text"])


def _call(call: ToolCall) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _text_field(reply: ModelReply) -> str:
    return "refusal" if reply.finish == "refusal" else "content"


def _finish_reason(reply: ModelReply) -> str:
    if reply.finish in ("length", "content_filter"):
        return reply.finish
    return "tool_calls" if reply.message.tool_calls else "stop"


def _envelope(body: dict[str, Json], kind: str, choices: list[Json]) -> dict[str, Json]:
    return {"id": "chatcmpl-scripted", "object": kind, "created": 0, "model": body["model"], "choices": choices}


def _usage(usage: Usage, read: str, written: str) -> dict[str, Json]:
    counts = {read: usage.input_tokens, written: usage.output_tokens}
    return counts | {
        "total_tokens": sum(counts.values()),
        f"{read}_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        f"{written}_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _chat_usage(usage: Usage | None) -> dict[str, Json]:
    return {"usage": _usage(usage, "prompt_tokens", "completion_tokens")} if usage else {}


def _read_responses(body: dict[str, Json]) -> ModelRequest:
    _check_body(body, _RESPONSES_NULLABLE)
    messages = [Message.of("system", body["instructions"])] if body.get("instructions") else []
    for item in [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]:
        _add_item(messages, item)
    return ModelRequest(
        messages=tuple(messages),
        tools=tuple(
            ToolSpec(name=tool["name"], description=tool.get("description") or "", parameters=tool["parameters"])
            for tool in body.get("tools", [])
        ),
        tool_choice="none" if body.get("tool_choice") == "none" else "auto",
        output_schema=body.get("text", {}).get("format", {}).get("schema"),
    )


def _responses_reply(reply: ModelReply, body: dict[str, Json]) -> dict[str, Json]:
    reason = _INCOMPLETE.get(reply.finish)
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "error": None,
        "output": list(_output(reply)),
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
        "usage": _usage(reply.usage, "input_tokens", "output_tokens") if reply.usage else None,
    }


def _responses_events(reply: ModelReply, body: dict[str, Json]) -> Iterator[Json]:
    response = _responses_reply(reply, body)
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    stream: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(response["output"]):
        stream += [event | {"output_index": index} for event in _item_events(item)]
    stream.append({"type": f"response.{response['status']}", "response": response})
    return (event | {"sequence_number": number} for number, event in enumerate(stream))


def _add_item(messages: list[Message], item: dict[str, Json]) -> None:
    match item.get("type", "message"):
        case "message":
            role: Json = "system" if item["role"] == "developer" else item["role"]
            messages.append(Message(role=role, parts=_parts(item["content"])))
        case "function_call":
            call = ToolCall(id=item["call_id"], name=item["name"], arguments=item["arguments"])
            turn = messages.pop() if messages and messages[-1].role == "assistant" else Message(role="assistant")
            messages.append(turn.model_copy(update={"tool_calls": (*turn.tool_calls, call)}))
        case "function_call_output":
            parts = _parts(item["output"])
            messages.append(Message(role="tool", parts=parts, tool_call_id=item["call_id"]))
        case "reasoning":
            pass
        case other:
            raise ValueError(f"unknown item type {other!r}")


def _output(reply: ModelReply) -> Iterator[dict[str, Json]]:
    if thought := reply.message.reasoning:
        yield {"type": "reasoning", "id": "rs_0", "summary": [{"type": "summary_text", "text": thought}]}
    if text := reply.message.content:
        part: dict[str, Json] = {"type": "output_text", "text": text, "annotations": []}
        if reply.finish == "refusal":
            part = {"type": "refusal", "refusal": text}
        yield {"type": "message", "id": "msg_0", "role": "assistant", "status": "completed", "content": [part]}
    for index, call in enumerate(reply.message.tool_calls):
        item = {"type": "function_call", "id": f"fc_{index}", "status": "completed"}
        yield item | {"call_id": call.id, "name": call.name, "arguments": call.arguments}


def _item_events(item: dict[str, Json]) -> Iterator[dict[str, Json]]:
    empty: Json = {"message": {"content": []}, "reasoning": {"summary": []}}.get(item["type"], {"arguments": ""})
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    for piece in (piece for part in item.get("summary", []) for piece in words(part["text"])):
        yield {
            "type": "response.reasoning_summary_text.delta",
            "item_id": item["id"],
            "summary_index": 0,
            "delta": piece,
        }
    for piece in words(item.get("arguments")):
        yield {"type": "response.function_call_arguments.delta", "item_id": item["id"], "delta": piece}
    for part in item.get("content", []):
        place = {"item_id": item["id"], "content_index": 0}
        field = "refusal" if part["type"] == "refusal" else "text"
        yield {"type": "response.content_part.added", "part": part | {field: ""}} | place
        for word in words(part[field]):
            yield {"type": f"response.{part['type']}.delta", "delta": word, "logprobs": []} | place
        yield {"type": "response.content_part.done", "part": part} | place
    yield {"type": "response.output_item.done", "item": item}


_APIS = {
    "chat/completions": (_read_chat, _chat_reply, _chat_events),
    "responses": (_read_responses, _responses_reply, _responses_events),
}
