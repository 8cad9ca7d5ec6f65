"""One connection to an MCP server, reopened when it has died. Only this module imports `mcp`."""

import asyncio
import base64
import contextlib
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from teamtape.schema.base import MAX_IMAGE_BYTES, Json, as_text, json_or, valid_text
from teamtape.schema.chat import Image, ToolSpec
from teamtape.schema.errors import MCPToolError, OutcomeUnknown
from teamtape.schema.files import PDF, File
from teamtape.tools.arguments import as_parameters
from teamtape.tools.mcp_server import MCPServer, revealed
from teamtape.tools.resources import Holder

_MAX_EVENT_BYTES = 4 * MAX_IMAGE_BYTES
# The client makes up errors that begin so, and raises them as it does a server's own.
_UNREADABLE_ANSWERS = ("Failed to parse SSE message", "Failed to parse JSON response", "SSE stream failed")


# What an HTTP response proves about a call. The client reports most failures alike, whether or not a tool ran.

# Each says that the request itself was turned away. Any other status may come from a gateway, after the tool ran.
_REFUSALS = {400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 422, 426, 428, 429, 431}


class Refused(httpx2.RequestError):
    """The server turned the request away before any tool ran."""


class Unanswered(httpx2.RequestError):
    """The response is no JSON-RPC answer to the request."""


def never_arrived(error: BaseException | None) -> bool:
    # A GET only resumes the answer to a call that did arrive.
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout):
        return error.request.method == "POST"
    return isinstance(error, Refused)


class ResponseCheck:
    """A response hook for one connection, which lets the client see only a real answer to a tool call."""

    def __init__(self) -> None:
        self.handshake_status: int | None = None
        self._redirects: set[tuple[httpx2.URL, str | None]] = set()

    async def __call__(self, response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        if status in (401, 403):
            raise Refused(f"HTTP {status}. Check the credentials in `headers`.")
        if status in (502, 503, 504):
            raise Unanswered(f"HTTP {status}.")
        sent = _message_in(await request.aread())
        redirect = (request.url, response.headers.get("location"))
        if sent.get("method") != "tools/call":
            self.handshake_status = status
            if response.has_redirect_location:
                self._redirects.add(redirect)
        # Following a redirect sends the call again, which is safe only where every request is redirected.
        elif status not in (307, 308) or redirect not in self._redirects:
            await _check_answer(response, sent["id"])


async def _check_answer(response: httpx2.Response, id: Any) -> None:
    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    has_result = response.is_success and status != 202
    if has_result and kind.startswith("text/event-stream"):
        return
    if status == 404 and "mcp-session-id" in response.request.headers:  # The session has expired.
        return
    answer = _message_in(await response.aread()) if kind.startswith("application/json") else {}
    is_error = answer.get("jsonrpc") == "2.0" and isinstance(answer.get("error"), dict)
    if status in _REFUSALS:
        if not is_error:
            raise Refused(f"HTTP {status}.")
    elif str(answer.get("id")) != str(id) or not ((has_result and "result" in answer) or is_error):
        raise Unanswered(f"HTTP {status}, with no JSON-RPC answer.")
    elif not has_result and status < 400:
        raise Unanswered(f"HTTP {status}.")


def _message_in(body: bytes) -> dict[str, Any]:
    return message if isinstance(message := json_or(body), dict) else {}


@dataclass
class _Link:
    client: mcp.Client
    is_alive: Callable[[], bool]


class Connection:
    """Connects on first use, so that a server which is down fails a tool call and not the whole run."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._holder: Holder | None = None
        self._responses = ResponseCheck()

    async def aclose(self) -> None:
        if self._holder is not None:
            await self._holder.close()

    async def list_tools(self) -> list[ToolSpec]:
        client = (await self._link()).client
        try:
            async with asyncio.timeout(self._server.connect_timeout):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            reason = _reason_for(error, self._server)
            raise MCPToolError(f"The MCP server {self._server.label} did not list its tools: {reason}") from None
        return [
            ToolSpec(
                name=tool.name,
                description=valid_text(tool.description or ""),
                parameters=as_parameters(tool.input_schema),
            )
            for tool in tools
        ]

    async def call(self, name: str, arguments: dict[str, Json]) -> Any:
        try:
            result = await self._send(name, arguments)
        except MCPToolError:
            raise
        except Exception as error:
            raise self._explain(name, error) from None
        if result.is_error:
            raise MCPToolError(self._server.redact(text_of(result)) or f"{name} failed, and gave no reason.")
        return value_of(result)

    async def _send(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        link = await self._link()
        try:
            return await link.client.call_tool(name, arguments)
        except mcp.SessionNotFoundError:  # The server was restarted, and ran nothing.
            link.is_alive = lambda: False
            return await (await self._link()).client.call_tool(name, arguments)

    def _explain(self, name: str, error: Exception) -> Exception:
        label = self._server.label
        if never_arrived(error.__cause__) or _is_servers_answer(error):
            return MCPToolError(f"The MCP server {label} failed on {name}: {_reason_for(error, self._server)}")
        if isinstance(error.__cause__, Unanswered):
            return OutcomeUnknown(f"The MCP server {label} may have run {name}, but the reply was {error.__cause__}")
        if isinstance(error, mcp.ConnectionClosedError | mcp.RequestTimeoutError):
            return OutcomeUnknown(f"The connection to the MCP server {label} was lost while {name} was running.")
        return OutcomeUnknown(f"The MCP server {label} may have run {name}, but its answer could not be read.")

    async def _link(self) -> _Link:
        holder = self._holder
        if holder is not None and not holder.ended:
            link = await self._opened_by(holder)
            if link.is_alive():
                return link
            await holder.close()
        if self._holder is None or self._holder is holder:  # Otherwise another call has reconnected already.
            self._holder = Holder(self._connect)
        return await self._opened_by(self._holder)

    async def _opened_by(self, holder: Holder) -> _Link:
        try:
            link: _Link = await holder.value()
        except Exception as error:
            reason = _reason_for(error, self._server) + self._advice()
            raise MCPToolError(f"Cannot connect to the MCP server {self._server.label}: {reason}") from None
        return link

    def _advice(self) -> str:
        """A server with the older transport takes no POST at the address of its event stream."""
        status = self._responses.handshake_status
        if self._server.url is None or status is None:
            return ""
        is_named_so = urlsplit(self._server.url.get_secret_value()).path.rstrip("/").endswith("/sse")
        if not is_named_so and status not in (404, 405):
            return f" (HTTP {status})" if status >= 400 else ""
        return (
            f" (HTTP {status}). The url is wrong, or the server uses the older HTTP+SSE transport, which is not "
            "supported. Give its Streamable HTTP address, which often ends in /mcp."
        )

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[_Link]:
        self._responses = ResponseCheck()
        async with (
            asyncio.timeout(self._server.connect_timeout) as deadline,
            _open(self._server, self._responses) as link,
        ):
            deadline.reschedule(None)
            yield link


@contextlib.asynccontextmanager
async def _open(server: MCPServer, responses: ResponseCheck) -> AsyncIterator[_Link]:
    # The tool has run by the time its result is checked, so a flaw in the result must not look like a failure.
    options: dict[str, Any] = {"validate_tool_results": False}
    if server.url is None:
        async with _start_process(server) as streams:
            incoming: Any = streams[0]
            async with mcp.Client(contextlib.nullcontext(streams), **options) as client:
                yield _Link(client, lambda: bool(incoming.statistics().open_send_streams))
    else:
        timeout = httpx2.Timeout(server.connect_timeout, read=None)  # A call's time is limited by its tool.
        hooks: dict[str, list[Any]] = {"response": [responses]}
        async with httpx2.AsyncClient(headers=revealed(server.headers), timeout=timeout, event_hooks=hooks) as http:
            url = server.url.get_secret_value()
            # The client's own limit of 1 MB on an event would lose a result that the engine can take.
            transport = streamable_http_client(
                url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
            )
            async with mcp.Client(transport, **options) as client:
                yield _Link(client, lambda: True)


def _start_process(server: MCPServer) -> contextlib.AbstractAsyncContextManager[Any]:
    program, *arguments = (word.get_secret_value() for word in server.command)
    cwd = server.cwd.get_secret_value() if server.cwd else None
    parameters = mcp.StdioServerParameters(command=program, args=arguments, env=revealed(server.env), cwd=cwd)
    # In a notebook, `sys.stderr` is no file that a process could inherit.
    return mcp.stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)


def _is_servers_answer(error: Exception) -> bool:
    """Whether it is a JSON-RPC error that the server sent."""
    was_cut_off = isinstance(error, mcp.ConnectionClosedError | mcp.RequestTimeoutError)
    return isinstance(error, mcp.MCPError) and not was_cut_off and not error.message.startswith(_UNREADABLE_ANSWERS)


def _reason_for(error: BaseException, server: MCPServer) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"no answer within {server.connect_timeout:g} s. Raise connect_timeout if it is slow to start."
    if isinstance(error.__cause__, Refused | Unanswered):
        return str(error.__cause__)
    if isinstance(error, mcp.ConnectionClosedError) and server.url is None:
        return "it exited. Run its command in a terminal to see why."
    details = f" {as_text(error.data)}" if isinstance(error, mcp.MCPError) and error.data else ""
    return server.redact((str(error) or type(error).__name__) + details)


# Model servers refuse a request that holds any other.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def value_of(result: types.CallToolResult) -> Any:
    """Its text, or its structured content if it has no other. With images or PDFs, a list of those and the texts."""
    if not result.content and result.structured_content is not None:
        return result.structured_content
    parts = _parts(result, [_attachment(block) or _text(block) for block in result.content])
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts if len(parts) > 1 else parts[0]


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(_parts(result, [_text(block) for block in result.content]))


def _parts(result: types.CallToolResult, blocks: list[Any]) -> list[Any]:
    structured = result.structured_content
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    return blocks if structured is None or _repeats(texts, structured) else [*blocks, as_text(structured)]


def _repeats(texts: list[str], structured: Json) -> bool:
    """Whether the texts hold all of the structured content, as the protocol recommends."""
    if any(_spells(text, structured) for text in texts):
        return True
    # The Python SDK puts what is no object under "result", and gives each item of a list a text of its own.
    if isinstance(structured, dict) and list(structured) == ["result"]:
        return _repeats(texts, structured["result"])
    return isinstance(structured, list) and 0 < len(texts) == len(structured) and all(map(_spells, texts, structured))


def _spells(text: str, value: Json) -> bool:
    return value in (text, json_or(text, text))


def _attachment(block: types.ContentBlock) -> Image | File | None:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.ImageContent | types.BlobResourceContents) and content.mime_type in _IMAGE_TYPES:
        data = content.data if isinstance(content, types.ImageContent) else content.blob
        return Image(url=f"data:{content.mime_type};base64,{data}")
    if isinstance(content, types.BlobResourceContents) and content.mime_type == PDF:
        return File(content=base64.b64decode(content.blob), name=str(content.uri).rpartition("/")[2])
    return None


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[link to {block.name}: {block.uri}]" + (f" {block.description}" if block.description else "")
    if not isinstance(block, types.EmbeddedResource):
        return f"[{block.mime_type}, not shown]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    kind = (resource.mime_type or "").partition(";")[0]
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        with contextlib.suppress(ValueError):
            return base64.b64decode(resource.blob).decode()
    return f"[file {resource.uri}, not shown]"
