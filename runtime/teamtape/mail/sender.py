"""The sending side of the mail.

A call between actors is what costs, so each call carries all that has queued up, and returns with all the
replies that are ready. The receiver holds a call until it has a reply or the next call arrives. So a request
and its reply take one call, many share one under load, and a dead receiver is noticed at once.
"""

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol

from teamtape.schema.codec import encode, json_list
from teamtape.schema.errors import ClusterError
from teamtape.schema.messages import Accepted, Failure, Notification, Notify, R, Request, Stalled, Streamed, envelopes

CONNECT_SECONDS = 120
_OPEN_CALLS = 2


class Transport(Protocol):
    def exchange(self, address: str, sender: str, token: str, number: int, mail: str) -> Awaitable[tuple[str, str]]:
        """Call `Mailbox.exchange` in the actor at this address. The result may raise `Unreachable`."""


class Unreachable(Exception):
    """The actor did not answer. It may be starting, or starting again."""


class Crashed(Exception):
    """The receiver died with this request."""


@dataclass(slots=True)
class _Request:
    envelope: str
    reply: "asyncio.Future[Any]"
    listener: Notify | None
    resend: bool
    sent: bool = False


class Sender:
    def __init__(self, transport: Transport) -> None:
        self.id = secrets.token_hex(6)
        self._transport = transport
        self._links: dict[str, _Link] = {}
        self._numbers = itertools.count()

    async def request(
        self, address: str, message: Request[R], listener: Notify | None = None, resend: bool = True
    ) -> R:
        """The reply. If the receiver dies, the request is sent again, or without `resend`, raises `Crashed`.

        Cancelling the caller withdraws the request, which cancels its handler.
        """
        if (link := self._links.get(address)) is None:
            link = self._links[address] = _Link(self._transport, address, self.id)
        number = next(self._numbers)
        request = _Request(f"[{number},{encode(message)[1]}]", asyncio.Future(), listener, resend)
        link.send(number, request)
        try:
            reply: R | Failure = await request.reply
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
    def __init__(self, transport: Transport, address: str, sender: str) -> None:
        self._transport, self._address, self._sender = transport, address, sender
        self._pending: dict[int, _Request] = {}
        self._outbox: dict[int, str] = {}
        self._token = ""  # The receiver's incarnation, and its queue for us.
        self._connected = False
        self._calls = itertools.count()
        self._wake = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None

    def send(self, number: int, request: _Request) -> None:
        self._pending[number] = request
        if not self._connected and request.listener:
            request.listener(Stalled(waiting=True))
        self._queue(number, request.envelope)

    def withdraw(self, number: int) -> None:
        self._outbox.pop(number, None)
        if (request := self._pending.pop(number, None)) and request.sent:
            self._queue(number, f"[{number},null]")

    def close(self) -> None:
        if self._pump:
            self._pump.cancel()
        self._fail_all(ClusterError("teamtape was disconnected while this call was under way."))

    def _queue(self, number: int, envelope: str) -> None:
        self._outbox[number] = envelope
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
            if request.listener:
                request.listener(Stalled(waiting=waiting))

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
                self._outbox[number] = request.envelope
        self._outbox = dict(sorted(self._outbox.items()))

    async def _greet(self) -> str:
        cause = "it may be waiting for resources that no node has"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                while True:
                    try:
                        return (await self._transport.exchange(self._address, self._sender, "", 0, ""))[0]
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
                # In the order made, so that notifications stay ahead of their reply.
                while calls and calls[0].done():
                    token, mail = calls.popleft().result()
                    if token != self._token:
                        raise Unreachable
                    self._deliver(mail)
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
        mail, self._outbox = json_list(self._outbox.values()), {}
        exchange = self._transport.exchange(self._address, self._sender, self._token, next(self._calls), mail)
        call = asyncio.ensure_future(exchange)
        call.add_done_callback(lambda _: self._wake.set())
        return call

    def _deliver(self, mail: str) -> None:
        for number, message in envelopes().validate_json(mail) if mail else ():
            if (request := self._pending.get(number)) is None:
                continue
            if isinstance(message, Streamed | Stalled | Accepted):
                if request.listener:
                    request.listener(message)
                continue
            del self._pending[number]
            if not request.reply.done():
                request.reply.set_result(message)


class Acceptance:
    """The listener of a request whose sender goes on once that is accepted, or has ended."""

    def __init__(self) -> None:
        self._settled = asyncio.Event()

    def __call__(self, notification: Notification) -> None:
        if isinstance(notification, Accepted):
            self._settled.set()

    async def wait(self, request: "asyncio.Future[Any]") -> None:
        request.add_done_callback(lambda _: self._settled.set())
        await self._settled.wait()
