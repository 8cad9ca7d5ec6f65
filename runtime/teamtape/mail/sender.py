"""The sending side of the mail.

A call between actors is what costs, so each call carries all that has queued up, and returns with all the
replies that are ready. The receiver holds a call until it has a reply or the next call arrives. So a request
and its reply take one call, many share one under load, and a dead receiver is noticed at once.

A receiver that stops answering is restarted once that holds up other work or passes a timeout.
"""

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from teamtape.mail.watchdog import Watchable, Watchdog
from teamtape.schema.codec import encode, json_list
from teamtape.schema.errors import ClusterError, logger
from teamtape.schema.messages import (
    Accepted,
    Acquire,
    Deadline,
    Failure,
    Notification,
    Notify,
    R,
    Request,
    SessionRequest,
    Stalled,
    envelopes,
)

CONNECT_SECONDS = 120
_OPEN_CALLS = 2
_BUSY_RUNS, _LINGER_PER_RUN, _LONGEST_LINGER = 16, 0.00012, 0.012
"""A busy process waits this many seconds between calls, so that each call and each commit carries more."""
_LOADING_SECONDS = 60
_SESSION_PATIENCE = 4
"""A session actor runs none of the user's code, so what keeps it busy is more likely to end."""


class Transport(Protocol):
    def exchange(self, address: str, sender: str, token: str, number: int, mail: str) -> Awaitable[tuple[str, str]]:
        """Call `Mailbox.exchange` in the actor at this address. The result may raise `Unreachable`."""


class Unreachable(Exception):
    """The actor did not answer. It may be starting, or starting again."""


@dataclass
class Crashed(Exception):
    """The receiver died with this request."""

    incarnation: str
    alone: bool
    """No other run was known to be there."""
    stalled: float
    """If it was restarted for not answering: after how many seconds."""


@dataclass(slots=True)
class _Request:
    message: Any
    envelope: str
    reply: "asyncio.Future[Any]"
    listener: Notify | None
    resend: bool
    sent: bool = False
    received: bool = False
    deadlines: dict[str, float] = field(default_factory=dict)
    stalled: Stalled | None = None
    stalled_at: float = 0

    def note(self, notification: Stalled | Deadline, now: float) -> None:
        if isinstance(notification, Deadline):
            self.deadlines.pop(notification.key, None)
            if notification.seconds is not None:
                self.deadlines[notification.key] = now + notification.seconds
        elif notification.waiting:
            self.stalled, self.stalled_at = notification, self.stalled_at if self.stalled else now
        elif self.stalled:
            self.deadlines = {key: at + now - self.stalled_at for key, at in self.deadlines.items()}
            self.stalled = None


IsCancelled = Callable[[Any], Awaitable[bool]]


class Sender:
    def __init__(self, transport: Transport, is_cancelled: IsCancelled | None = None) -> None:
        """`is_cancelled` is asked about a message whose receiver has stopped answering, and so cannot find out."""
        self.id = secrets.token_hex(6)
        self.load: Callable[[], int] = lambda: 0
        """How many runs its process is working on."""
        self._transport, self._is_cancelled = transport, is_cancelled
        self._links: dict[str, _Link] = {}
        self._numbers = itertools.count()

    async def request(
        self, address: str, message: Request[R], listener: Notify | None = None, resend: bool = True
    ) -> R:
        """The reply. If the receiver dies, the request is sent again, or without `resend`, raises `Crashed`.

        Cancelling the caller withdraws the request, which cancels its handler.
        """
        if (link := self._links.get(address)) is None:
            link = self._links[address] = _Link(self._transport, address, self.id, self._is_cancelled, self.load)
        number = next(self._numbers)
        request = _Request(message, f"[{number},{encode(message)[1]}]", asyncio.Future(), listener, resend)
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

    def close(self, error: Exception | None = None) -> None:
        while self._links:
            self._links.popitem()[1].close(error)


class _Link:
    def __init__(
        self, transport: Transport, address: str, sender: str, is_cancelled: IsCancelled | None, load: Callable[[], int]
    ) -> None:
        self._load = load
        self._transport, self._address, self._sender = transport, address, sender
        self._pending: dict[int, _Request] = {}
        self._outbox: dict[int, str] = {}
        self._token = ""  # The receiver's incarnation, and its queue for us.
        self._connected = False
        self._calls = itertools.count()
        self._wake = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None
        self._patience: float = getattr(transport, "max_stall_seconds", None) or 0
        self._watchdog = Watchdog(cast(Watchable, transport), address, self._is_pumping, self._on_silence)
        self._is_cancelled = is_cancelled
        self._asking: asyncio.Task[None] | None = None
        self._has_withdrawn = False
        """Since the receiver was last heard."""
        self._stalled = 0.0

    def send(self, number: int, request: _Request) -> None:
        self._pending[number] = request
        if not self._connected and request.listener:
            request.listener(Stalled(waiting=True))
        self._queue(number, request.envelope)

    def withdraw(self, number: int) -> None:
        self._outbox.pop(number, None)
        if (request := self._pending.pop(number, None)) and request.sent:
            self._has_withdrawn = True
            self._queue(number, f"[{number},null]")

    def close(self, error: Exception | None = None) -> None:
        if self._pump:
            self._pump.cancel()
        self._fail_all(error or ClusterError("teamtape was disconnected while this call was under way."))

    def _queue(self, number: int, envelope: str) -> None:
        self._outbox[number] = envelope
        self._wake.set()
        if not self._is_pumping():
            self._pump = asyncio.create_task(self._run())
            if self._patience:
                self._watchdog.start()

    def _is_pumping(self) -> bool:
        return self._pump is not None and not self._pump.done()

    def _on_silence(self) -> None:
        """One run that keeps an actor busy by itself, within its timeouts, is left to it."""
        requests, now = self._pending.values(), asyncio.get_running_loop().time()
        patience = self._patience
        if any(each.stalled and each.stalled.loading for each in requests):
            patience = max(patience, _LOADING_SECONDS)
        elif any(isinstance(each.message, SessionRequest | Acquire) for each in requests):
            patience *= _SESSION_PATIENCE
        if self._watchdog.silent < patience:
            return
        is_late = any(now > at for each in requests if not each.stalled for at in each.deadlines.values())
        is_waiting = any(each.resend for each in requests) or not any(each.received for each in requests)
        if is_late or is_waiting or self._has_withdrawn or not self._is_alone():
            self._restart()
        elif self._is_cancelled and (self._asking is None or self._asking.done()):
            self._asking = asyncio.create_task(self._restart_if_cancelled(self._is_cancelled, next(iter(requests))))

    async def _restart_if_cancelled(self, is_cancelled: IsCancelled, request: _Request) -> None:
        if await is_cancelled(request.message) and self._watchdog.silent >= self._patience:
            self._restart()

    def _restart(self) -> None:
        self._stalled, self._has_withdrawn = self._watchdog.restart(), False
        logger.warning("The actor %s has not answered for %.0f s, and is restarted.", self._address, self._stalled)

    def _is_alone(self) -> bool:
        runs = {getattr(each.message, "run_id", "").partition("~")[0] for each in self._pending.values()}
        return len(runs) <= 1 and self._watchdog.senders <= 1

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
        alone = self._is_alone()
        token = await self._greet()
        self._watchdog.heard()
        died = token.partition("/")[0] != (incarnation := self._token.partition("/")[0])
        stalled, self._stalled = self._stalled, 0
        self._token, self._connected = token, True
        self._tell(waiting=False)
        for number, request in list(self._pending.items()):
            if died and request.sent and not request.resend:
                del self._pending[number]
                if not request.reply.done():
                    request.reply.set_exception(
                        Crashed(incarnation, alone and (request.received or not stalled), stalled)
                    )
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
        calls: deque[tuple[asyncio.Future[tuple[str, str]], list[_Request]]] = deque()
        try:
            while self._pending or self._outbox or calls:
                if (self._outbox and len(calls) < _OPEN_CALLS) or (self._pending and not calls):
                    calls.append(self._call())
                await self._wake.wait()
                self._wake.clear()
                # In the order made, so that notifications stay ahead of their reply.
                while calls and calls[0][0].done():
                    call, carried = calls.popleft()
                    token, mail = call.result()
                    if token != self._token:
                        raise Unreachable
                    self._watchdog.heard()
                    self._has_withdrawn = False
                    for request in carried:
                        request.received = True
                    self._deliver(mail)
                # Those who just got replies mostly have more to send. Let them, rather than call with nothing.
                await asyncio.sleep(0)
                load = self._load()
                await asyncio.sleep(min(load * _LINGER_PER_RUN, _LONGEST_LINGER) if load >= _BUSY_RUNS else 0)
        except Unreachable:
            self._connected = False
        finally:
            for call, _ in calls:
                call.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _call(self) -> tuple["asyncio.Future[tuple[str, str]]", list[_Request]]:
        carried = [self._pending[number] for number in self._outbox if number in self._pending]
        for request in carried:
            request.sent = True
        mail, self._outbox = json_list(self._outbox.values()), {}
        exchange = self._transport.exchange(self._address, self._sender, self._token, next(self._calls), mail)
        call = asyncio.ensure_future(exchange)
        call.add_done_callback(lambda _: self._wake.set())
        return call, carried

    def _deliver(self, mail: str) -> None:
        for number, message in envelopes().validate_json(mail) if mail else ():
            if (request := self._pending.get(number)) is None:
                continue
            if isinstance(message, Stalled | Deadline):
                request.note(message, asyncio.get_running_loop().time())
            if isinstance(message, Notification):
                if request.listener and not isinstance(message, Deadline):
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

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    async def wait(self, request: "asyncio.Future[Any]") -> None:
        request.add_done_callback(lambda _: self._settled.set())
        await self._settled.wait()
