"""A short cut for mail between processes of one node.

A Ray call costs milliseconds of CPU, and a run alone needs about twenty. So on Linux each actor also listens on a
Unix socket, which has no file, takes only its own user, and whose name is handed out through Ray. Ray still places,
names and restarts the actors, and carries all mail between nodes.
"""

import asyncio
import itertools
import os
import secrets
import socket
import struct
import sys
from typing import Any

from teamtape.mail.mailbox import Mailbox
from teamtape.mail.sender import Unreachable
from teamtape_actors.on_ray.children import keep_from_children

_HEAD = struct.Struct("!QQ")  # The call's number, and the length of what follows.
_CREDENTIALS = struct.Struct("3i")


class _Frames(asyncio.Protocol):
    """Each frame is lines of text, of which only the last may hold line breaks."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self._received = transport, bytearray()
        raw = transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(raw)[1] != os.geteuid():
            transport.abort()

    def send(self, call: int, *fields: str) -> None:
        if not self.transport.is_closing():
            body = "\n".join(fields).encode()
            self.transport.write(_HEAD.pack(call, len(body)) + body)

    def data_received(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= _HEAD.size:
            call, length = _HEAD.unpack_from(self._received)
            if len(self._received) < (end := _HEAD.size + length):
                return
            body = self._received[_HEAD.size : end].decode()
            del self._received[:end]
            self.receive(call, body)

    def receive(self, call: int, body: str) -> None:
        raise NotImplementedError


class _SocketServer(_Frames):
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._calls: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: Any) -> None:
        keep_from_children(transport.get_extra_info("socket").fileno())
        super().connection_made(transport)

    def receive(self, call: int, body: str) -> None:
        task = asyncio.create_task(self._answer(call, *body.split("\n", 3)))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    async def _answer(self, call: int, sender: str, token: str, number: str, mail: str) -> None:
        try:
            self.send(call, *await self._mailbox.exchange(sender, token, int(number), mail))
        except Exception:
            self.transport.abort()  # Or else the caller would wait for ever.
            raise


async def listen(mailbox: Mailbox) -> tuple[str, asyncio.AbstractServer] | None:
    if sys.platform != "linux":
        return None
    listener = socket.socket(socket.AF_UNIX)
    keep_from_children(listener.fileno())
    listener.bind(name := f"\0teamtape-{secrets.token_hex(12)}")
    return name, await asyncio.get_running_loop().create_unix_server(lambda: _SocketServer(mailbox), sock=listener)


class SocketClient(_Frames):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[tuple[str, str]]] = {}

    @classmethod
    async def connect(cls, name: str) -> "SocketClient | None":
        """None if the socket cannot be used from here, as from another container or another user."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(name)
            _, client = await asyncio.get_running_loop().create_unix_connection(cls, sock=connection)
        except OSError:
            connection.close()
            return None
        return None if client.transport.is_closing() else client

    def exchange(self, sender: str, token: str, number: int, mail: str) -> "asyncio.Future[tuple[str, str]]":
        reply = self._waiting[call := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self.send(call, sender, token, str(number), mail)
        if self.transport.is_closing():
            self.connection_lost(None)
        return reply

    def receive(self, call: int, body: str) -> None:
        token, _, mail = body.partition("\n")
        if (reply := self._waiting.pop(call, None)) and not reply.done():
            reply.set_result((token, mail))

    def connection_lost(self, error: Exception | None) -> None:
        waiting, self._waiting = self._waiting, {}
        for reply in waiting.values():
            if not reply.done():
                reply.set_exception(Unreachable("its process has ended"))
