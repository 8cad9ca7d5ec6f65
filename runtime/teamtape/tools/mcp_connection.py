"""One connection to an MCP server, reopened when it has died. This is the only module that imports `mcp`."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from teamtape.schema.base import Json, valid_json, valid_text
from teamtape.schema.chat import ToolSpec
from teamtape.tools.errors import MCPToolError, OutcomeUnknown
from teamtape.tools.mcp_server import MCPServer, revealed
from teamtape.tools.resources import Holder


class _Refused(httpx2.RequestError):
    """The server turned the request away before any tool ran."""


_NEVER_ARRIVED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, _Refused)


@dataclass
class _Link:
    client: mcp.Client
    is_alive: Callable[[], bool]


class Connection:
    """Connects on first use, so that a server which is down fails a tool call and not the whole run."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._holder: Holder | None = None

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
                parameters={"type": "object", "properties": {}, **valid_json(tool.input_schema)},
            )
            for tool in tools
        ]

    async def call(self, name: str, arguments: dict[str, Json]) -> Json:
        try:
            result = await self._send(name, arguments)
        except MCPToolError:
            raise
        except Exception as error:
            raise self._explain(name, error) from None
        text = "\n".join(map(_as_text, result.content))
        if result.is_error:
            raise MCPToolError(self._server.redact(text) or f"{name} failed, and gave no reason.")
        return text if result.content or result.structured_content is None else result.structured_content

    async def _send(self, name: str, arguments: dict[str, Json]) -> types.CallToolResult:
        link = await self._link()
        try:
            return await link.client.call_tool(name, arguments)
        except mcp.SessionNotFoundError:  # The server was restarted, and ran nothing.
            link.is_alive = lambda: False
            return await (await self._link()).client.call_tool(name, arguments)

    def _explain(self, name: str, error: Exception) -> Exception:
        label = self._server.label
        was_cut_off = isinstance(error, mcp.ConnectionClosedError | mcp.RequestTimeoutError)
        if was_cut_off and not isinstance(error.__cause__, _NEVER_ARRIVED):
            return OutcomeUnknown(f"The connection to the MCP server {label} was lost while {name} was running.")
        return MCPToolError(f"The MCP server {label} failed on {name}: {_reason_for(error, self._server)}")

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
            reason = _reason_for(error, self._server)
            raise MCPToolError(f"Cannot connect to the MCP server {self._server.label}: {reason}") from None
        return link

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[_Link]:
        async with asyncio.timeout(self._server.connect_timeout) as deadline, _open(self._server) as link:
            deadline.reschedule(None)
            yield link


@contextlib.asynccontextmanager
async def _open(server: MCPServer) -> AsyncIterator[_Link]:
    # The tool has run by the time its result is checked, so a flaw in the result must not look like a failure.
    options: dict[str, Any] = {"validate_tool_results": False}
    if server.url is None:
        async with _start_process(server) as streams:
            incoming: Any = streams[0]
            async with mcp.Client(contextlib.nullcontext(streams), **options) as client:
                yield _Link(client, lambda: bool(incoming.statistics().open_send_streams))
    else:
        timeout = httpx2.Timeout(server.connect_timeout, read=None)  # A call's time is limited by its tool.
        hooks = {"response": [_raise_for_status]}
        async with httpx2.AsyncClient(headers=revealed(server.headers), timeout=timeout, event_hooks=hooks) as http:
            url = server.url.get_secret_value()
            transport = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
            async with mcp.Client(transport, **options) as client:
                yield _Link(client, lambda: True)


def _start_process(server: MCPServer) -> contextlib.AbstractAsyncContextManager[Any]:
    program, *arguments = (word.get_secret_value() for word in server.command)
    cwd = server.cwd.get_secret_value() if server.cwd else None
    parameters = mcp.StdioServerParameters(command=program, args=arguments, env=revealed(server.env), cwd=cwd)
    # In a notebook, `sys.stderr` is no file that a process could inherit.
    return mcp.stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)


async def _raise_for_status(response: httpx2.Response) -> None:
    """The client reports all of these alike, though after a gateway's error the tool may well have run."""
    if response.request.method == "POST":
        if response.status_code in (401, 403):
            raise _Refused(f"HTTP {response.status_code}. Check the credentials in `headers`.")
        if response.status_code in (502, 503, 504):
            raise httpx2.RequestError(f"HTTP {response.status_code}.")


def _reason_for(error: BaseException, server: MCPServer) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"no answer within {server.connect_timeout:g} s. Raise connect_timeout if it is slow to start."
    if type(error.__cause__) in (_Refused, httpx2.RequestError):
        return str(error.__cause__)
    if isinstance(error, mcp.ConnectionClosedError) and server.url is None:
        return "it exited. Run its command in a terminal to see why."
    return server.redact(str(error) or type(error).__name__)


def _as_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        return resource.text if isinstance(resource, types.TextResourceContents) else f"[file {resource.uri}]"
    if isinstance(block, types.ResourceLink):
        return f"[link to {block.name}: {block.uri}]"
    return f"[{block.mime_type}, not shown]"
