"""Putting an app on a port with uvicorn, for the service and the viewer alike."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from teamtape.blocking import wait
from teamtape.schema.errors import ConfigurationError, bad_value

_BACKLOG = 4096
_serving: set["asyncio.Task[None]"] = set()


def listen(host: str, port: int) -> socket.socket:
    """With port 0, a free one is taken."""
    if not isinstance(port, int) or not 0 <= port < 2**16:
        raise bad_value("port", port, "a number from 0 to 65535")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on port {port} of {host} ({error.strerror}). Choose another."
        ) from None
    # Connections inherit it. Without it, a body waits 40 ms behind its headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def host_name(header: str) -> str:
    """A Host header without its port."""
    return (header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]).lower()


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"


class _Unlogged(HttpToolsProtocol):
    """uvicorn's `access_log=False` would also silence any other server of this process."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self.access_log = False


def uvicorn_server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """It leaves the process's logging as it is."""
    quiet: dict[str, Any] = {"http": _Unlogged, "ws": "none", "log_config": None, "server_header": False}
    return uvicorn.Server(uvicorn.Config(app, backlog=_BACKLOG, timeout_graceful_shutdown=2, **quiet, **options))


@contextmanager
def in_background(app: ASGIApp, listening: socket.socket) -> Iterator[None]:
    """Serve an app that has no lifespan from the home loop, while the block runs."""
    server = uvicorn_server(app, lifespan="off")

    async def start() -> None:
        _serving.add(task := asyncio.create_task(server.serve([listening])))
        task.add_done_callback(_serving.discard)
        while not server.started:
            await asyncio.sleep(0)
            if task.done():
                return task.result()
        return None

    async def stop() -> None:
        """The port is free at once. uvicorn closes the connections at its next tick."""
        server.should_exit = True
        for each in server.servers:
            each.close()

    wait(start())
    try:
        yield
    finally:
        wait(stop())
