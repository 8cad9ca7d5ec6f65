"""A server that sends whatever a test tells it to, and builders for what the two APIs send."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import pytest
from aiohttp import web

from models.sdk_types import is_valid_request
from teamtape.models import Model
from teamtape.schema.chat import Message, ModelReply, ModelRequest, ToolSpec
from teamtape.schema.errors import ModelError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = ToolSpec(name="get_weather", description="The weather in a city.", parameters=CITY)
QUESTION = ModelRequest(messages=(Message.of("user", "What is the weather in Paris?"),), tools=(WEATHER,))


class RawServer:
    url: str

    def __init__(self) -> None:
        self.handler: Handler = says("ok")
        self.requests: list[web.Request] = []
        self.bodies: list[Any] = []
        self.expects_vendor_fields = False

    async def start(self, **site_options: Any) -> None:
        app = web.Application()
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, **site_options).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/v1"

    async def stop(self) -> None:
        await self._runner.cleanup()
        assert self.expects_vendor_fields or [body for body in self.bodies if not is_valid_request(body)] == []

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self.requests.append(request)
        self.bodies.append(await request.json())
        return await self.handler(request)


class Caller:
    """Calls a model, streamed or not, and keeps the text that it heard."""

    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.heard: list[str] = []

    async def __call__(self, model: Model, request: ModelRequest = QUESTION) -> ModelReply:
        return await model.respond(request, self.heard.append if self.streamed else None)

    async def error(self, model: Model, request: ModelRequest = QUESTION) -> ModelError:
        with pytest.raises(ModelError) as caught:
            await self(model, request)
        return caught.value


def after(reply: ModelReply, request: ModelRequest = QUESTION) -> ModelRequest:
    """The request that follows a reply, which has been stored and read back meanwhile."""
    message = Message.model_validate_json(reply.message.model_dump_json())
    results = [Message.of("tool", "Sunny.", call.id) for call in message.tool_calls] or [Message.of("user", "Go on.")]
    return request.model_copy(update={"messages": (*request.messages, message, *results)})


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def fixed(body: Any, status: int = 200, content_type: str = "application/json", **headers: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        text = body if isinstance(body, str) else json.dumps(body)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(text=text, status=status, content_type=content_type, headers=named)

    return handle


def sse(*events: Any) -> str:
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def stream(*events: Any) -> Handler:
    return fixed(sse(*events), content_type="text/event-stream")


async def open_stream(request: web.Request, **headers: str) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **headers})
    await response.prepare(request)
    return response


def chunk(finish: str | None = None, usage: Any = None, **delta: Any) -> Any:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": usage}


def text_event(request: web.Request, text: str) -> Any:
    if request.path.endswith("/responses"):
        return {"type": "response.output_text.delta", "delta": text}
    return chunk(content=text)


def function(id: Any, name: Any, arguments: Any, **extra: Any) -> Any:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **extra}


def message_item(text: str, **extra: Any) -> Any:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": "assistant", "status": "completed", "content": [part], **extra}


def call_item(call_id: Any, name: Any, arguments: Any, **extra: Any) -> Any:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **extra}


def completion(finish: str = "stop", usage: Any = None, **message: Any) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        if not (await request.json()).get("stream"):
            return web.json_response({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", []))]
        return await stream(chunk(**message | {"tool_calls": calls}), chunk(finish, usage), "[DONE]")(request)

    return handle


def response(*items: Any, status: str = "completed", **fields: Any) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        body = {"status": status, "output": items, **fields}
        if not (await request.json()).get("stream"):
            return web.json_response(body)
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        deltas = [text_event(request, part["text"]) for part in parts if "text" in part]
        return await stream(*deltas, {"type": f"response.{status}", "response": body})(request)

    return handle


def either(chat: Handler, responses: Handler) -> Handler:
    return lambda request: (responses if request.path.endswith("/responses") else chat)(request)


def says(text: str) -> Handler:
    return either(completion(content=text), response(message_item(text)))


def calls(*triples: tuple[Any, Any, Any]) -> Handler:
    """Each call is its id, name and arguments. The chat form says "stop", as many servers do."""
    return either(
        completion("stop", tool_calls=[function(*each) for each in triples]),
        response(*[call_item(*each) for each in triples]),
    )
