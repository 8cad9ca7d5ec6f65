"""The sending side of the mail.

A call between actors is what costs, so each call carries all that has queued up, and returns with all the
replies that are ready. The receiver holds a call until it has a reply or the next call arrives. So a request
and its reply take one call, many share one under load, and a dead receiver is noticed at once.
"""

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from teamtape.engine.platform import Platform, Unreachable
from teamtape.schema.base import Record
from teamtape.schema.codec import encode, json_list
from teamtape.schema.errors import ClusterError
from teamtape.schema.mail import Accepted, Failure, Heard, Note, Stalled, letters

OnNote = Callable[[Note], None]

CONNECT_SECONDS = 120
_OPEN_CALLS = 2


class Crashed(Exception):
    """The receiver died with this request."""


@dataclass(slots=True)
class _Request:
    letter: str
    reply: "asyncio.Future[Any]"
    on_note: OnNote | None
    resend: bool
    sent: bool = False


class Post:
    def __init__(self, platform: Platform) -> None:
        self.sender = secrets.token_hex(6)
        self._platform = platform
        self._links: dict[str, _Link] = {}
        self._numbers = itertools.count()

    async def request(self, address: str, message: Record, on_note: OnNote | None = None, resend: bool = True) -> Any:
        """The reply. If the receiver dies, the request is sent again, or without `resend`, raises `Crashed`.

        Cancelling the caller withdraws the request, which cancels its handler.
        """
        if (link := self._links.get(address)) is None:
            link = self._links[address] = _Link(self._platform, address, self.sender)
        number = next(self._numbers)
        request = _Request(f"[{number},{encode(message)[1]}]", asyncio.Future(), on_note, resend)
        link.send(number, request)
        try:
            reply = await request.reply
        except asyncio.CancelledError:
            link.withdraw(number)
            raise
        if isinstance(reply, Failure):
            raise reply.exception()
        return reply

    def forget(self, address: str) -> None:
        if link := self._links.pop(address, None):
            link.close()

    def close(self) -> None:
        for address in list(self._links):
            self.forget(address)


class _Link:
    def __init__(self, platform: Platform, address: str, sender: str) -> None:
        self._platform, self._address, self._sender = platform, address, sender
        self._pending: dict[int, _Request] = {}
        self._outbox: dict[int, str] = {}
        self._token = ""  # The receiver's incarnation, and its mailbox for us.
        self._connected = False
        self._calls = itertools.count()
        self._wake = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None

    def send(self, number: int, request: _Request) -> None:
        self._pending[number] = request
        if not self._connected and request.on_note:
            request.on_note(Stalled(waiting=True))
        self._queue(number, request.letter)

    def withdraw(self, number: int) -> None:
        self._outbox.pop(number, None)
        if (request := self._pending.pop(number, None)) and request.sent:
            self._queue(number, f"[{number},null]")

    def close(self) -> None:
        if self._pump:
            self._pump.cancel()
        self._fail_all(ClusterError("teamtape was disconnected while this call was under way."))

    def _queue(self, number: int, letter: str) -> None:
        self._outbox[number] = letter
        self._wake.set()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while self._pending or self._outbox:
                if not self._connected:
                    await self._connect()
                await self._converse()
        except Exception as error:
            self._connected = False
            self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        for request in self._pending.values():
            if not request.reply.done():
                request.reply.set_exception(error)
        self._pending.clear()
        self._outbox.clear()

    def _tell(self, waiting: bool) -> None:
        for request in list(self._pending.values()):
            if request.on_note:
                request.on_note(Stalled(waiting=waiting))

    async def _connect(self) -> None:
        self._tell(waiting=True)
        token = await self._greet()
        died = token.partition("/")[0] != self._token.partition("/")[0]
        self._token, self._connected = token, True
        self._tell(waiting=False)
        for number, request in list(self._pending.items()):
            if died and request.sent and not request.resend:
                del self._pending[number]
                if not request.reply.done():
                    request.reply.set_exception(Crashed())
            else:
                self._outbox[number] = request.letter
        self._outbox = dict(sorted(self._outbox.items()))

    async def _greet(self) -> str:
        cause = "it may be waiting for resources that no node has"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                while True:
                    try:
                        return (await self._platform.exchange(self._address, self._sender, "", 0, ""))[0]
                    except Unreachable as error:
                        cause = str(error)
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise ClusterError(f"The actor {self._address} did not answer in {CONNECT_SECONDS} s: {cause}.") from None

    async def _converse(self) -> None:
        """Exchange mail until there is none, or the receiver is lost."""
        calls: deque[asyncio.Future[tuple[str, str]]] = deque()
        try:
            while self._pending or self._outbox or calls:
                if (self._outbox and len(calls) < _OPEN_CALLS) or (self._pending and not calls):
                    calls.append(self._call())
                await self._wake.wait()
                self._wake.clear()
                # In the order made, so that notes stay ahead of their reply.
                while calls and calls[0].done():
                    token, batch = calls.popleft().result()
                    if token != self._token:
                        raise Unreachable
                    self._deliver(batch)
                # Those who just got replies mostly have more to send. Let them, rather than call with nothing.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
        except Unreachable:
            self._connected = False
        finally:
            for call in calls:
                call.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _call(self) -> "asyncio.Future[tuple[str, str]]":
        for number in self._outbox:
            if request := self._pending.get(number):
                request.sent = True
        batch, self._outbox = json_list(self._outbox.values()), {}
        exchange = self._platform.exchange(self._address, self._sender, self._token, next(self._calls), batch)
        call = asyncio.ensure_future(exchange)
        call.add_done_callback(lambda _: self._wake.set())
        return call

    def _deliver(self, batch: str) -> None:
        for number, message in letters().validate_json(batch) if batch else ():
            if (request := self._pending.get(number)) is None:
                continue
            if isinstance(message, Heard | Stalled | Accepted):
                if request.on_note:
                    request.on_note(message)
                continue
            del self._pending[number]
            if not request.reply.done():
                request.reply.set_result(message)
