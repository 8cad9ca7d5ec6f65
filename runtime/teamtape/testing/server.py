"""A script served over real HTTP, as strictly as the real API."""

import asyncio
import json
import threading
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Self

from aiohttp import web

from teamtape.schema.base import Json
from teamtape.schema.chat import ModelRequest
from teamtape.schema.errors import ModelError
from teamtape.testing import chat_api, responses_api
from teamtape.testing.rules import BadRequest, check_request
from teamtape.testing.script import Script, checked, play

_MAX_BODY_BYTES = 256 * 2**20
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
        # Any prefix will do, so that Azure's paths are served too.
        app.router.add_post("/{prefix:.*}/{api:chat/completions|responses}", self._handle)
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
        api = responses_api if http.match_info["api"] == "responses" else chat_api
        try:
            body = json.loads(await http.read())
            request = api.read(body)
            check_request(request)
        except BadRequest as error:
            return self._reject(400, "invalid_request_error", str(error))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return self._reject(400, "invalid_request_error", f"malformed request: {error!r}")
        self.bodies.append(body)
        self.headers.append(http.headers)
        self.open_requests += 1
        self.peak_requests = max(self.peak_requests, self.open_requests)
        self.requests.append(request)
        try:
            return await self._answer(api, request, body)
        finally:
            self.open_requests -= 1

    async def _answer(self, api: ModuleType, request: ModelRequest, body: dict[str, Json]) -> web.Response:
        try:
            reply = await play(checked(self.script), request)
        except ModelError as error:
            return _error(*_FAULTS[error.fault], str(error), error.retry_after)
        except Exception as error:
            self._script_error = self._script_error or error
            return _error(400, "script_failed", f"the script raised {error!r}")
        if body.get("stream"):
            return web.Response(text=_event_stream(api.events(reply, body)), content_type="text/event-stream")
        return web.json_response(api.whole(reply, body))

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
