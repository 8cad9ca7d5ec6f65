"""An MCP server for the tests. Given a listening socket's descriptor it serves HTTP, and otherwise stdio."""

import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

TOKEN = "open-sesame-42"

server = MCPServer("shop", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="server.pid")
def pid() -> int:
    return os.getpid()


@server.tool()
def fail() -> str:
    raise ToolError(f"the token {TOKEN} has expired")


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
def slow_behind_gateway() -> str:
    return "the gateway never lets this through"


def behind_gateway(app):
    async def gateway(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            status = 401
        elif headers.get(b"mcp-name") == b"slow_behind_gateway":
            status = 504
        if status is None:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status, "headers": []})
        return await send({"type": "http.response.body", "body": b""})

    return gateway


if __name__ == "__main__":
    if len(sys.argv) > 1:
        config = uvicorn.Config(behind_gateway(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run(sockets=[socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
