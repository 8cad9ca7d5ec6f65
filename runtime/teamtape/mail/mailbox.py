"""The receiving side of the mail. Each request is handled in a task of its own, and fails alone."""

import asyncio
import contextvars
import functools
import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from teamtape.schema.base import Record
from teamtape.schema.codec import encode, json_list
from teamtape.schema.errors import logger
from teamtape.schema.live import ReasoningDelta, TextDelta, TextDiscarded
from teamtape.schema.messages import Failure, Notify, Streamed, envelopes

T = TypeVar("T")

_JOINED_PAST = 1000
"""With this many items waiting, text is joined, since an event takes far more room than its token."""
_LOST = "The listener fell behind, and this text is incomplete. The run's output has all of it."


@dataclass(slots=True)
class _Text:
    first: Streamed
    pieces: list[str]

    def goes_on_with(self, later: Streamed) -> bool:
        return type(self.first.event) is type(later.event) and self.first.place == later.place

    def joined(self) -> Streamed:
        if not self.pieces[1:]:
            return self.first
        event = self.first.event.model_copy(update={"content": "".join(self.pieces)})
        return Streamed(event=event, place=self.first.place)


class Backlog(Generic[T]):
    """What a receiver has not taken yet: stream events and other items in order, each with its request's number.

    A run never waits for its listener, so past a bound, text is lost, and says so.
    """

    def __init__(self, max_chars: int) -> None:
        self._max_chars, self._chars = max_chars, 0
        self._items: list[tuple[int, T | Streamed | _Text]] = []
        self._texts: dict[tuple[int, str], _Text] = {}
        self._cut: set[tuple[int, str]] = set()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, number: int, item: T | Streamed) -> None:
        if not isinstance(item, Streamed):
            self._items.append((number, item))
            return
        event = item.event
        run = (number, event.run_id)
        if not isinstance(event, TextDelta | ReasoningDelta):
            self._texts.pop(run, None)
            self._cut.discard(run)
            self._items.append((number, item))
        elif run in self._cut:
            return  # The rest of a reply would read as the start of one.
        elif self._chars > self._max_chars:
            lost = TextDiscarded(run_id=event.run_id, member=event.member, reason=_LOST)
            self.put(number, Streamed(event=lost, place=item.place))
            self._cut.add(run)
        else:
            self._chars += len(event.content)
            if len(self._items) > _JOINED_PAST and run in self._texts and self._texts[run].goes_on_with(item):
                self._texts[run].pieces.append(event.content)
            else:
                self._texts[run] = _Text(item, [event.content])
                self._items.append((number, self._texts[run]))

    def take(self) -> list[tuple[int, T | Streamed]]:
        items, self._items, self._texts, self._chars = self._items, [], {}, 0
        return [(number, item.joined() if isinstance(item, _Text) else item) for number, item in items]


Handler = Callable[[Any, Notify], Awaitable[Record]]


_HOLD_SECONDS = 5
_GONE_SECONDS = 10
_STALLED_SECONDS = 300
"""Where work goes on without its sender, waiting longer costs only the room of its notifications."""
_CANCEL_SECONDS = 2
_MAX_QUEUED_CHARS = 32_000_000


@dataclass(slots=True)
class _Peer:
    """One sender's requests, and what waits for it."""

    token: str
    seen: float
    latest_call: int = -1
    held: "asyncio.Future[None] | None" = None
    outgoing: Backlog[str] = field(default_factory=lambda: Backlog(_MAX_QUEUED_CHARS))
    handlers: dict[int, "asyncio.Task[None]"] = field(default_factory=dict)
    gone: bool = False

    def release(self) -> None:
        if self.held and not self.held.done():
            self.held.set_result(None)

    def put(self, number: int, message: Record) -> None:
        if self.gone:
            return
        self.outgoing.put(number, message if isinstance(message, Streamed) else encode(message)[1])
        self.release()

    def take(self) -> str:
        return json_list(
            f"[{number},{item if isinstance(item, str) else encode(item)[1]}]" for number, item in self.outgoing.take()
        )


class Mailbox:
    def __init__(self, handler: Handler, outlive_senders: bool) -> None:
        """With `outlive_senders`, work goes on after whoever asked for it has gone."""
        self._handler, self._outlive_senders = handler, outlive_senders
        self._incarnation = secrets.token_hex(6)
        self._peers: dict[str, _Peer] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_sweep = 0.0
        self.context = contextvars.Context()
        """Each handler starts from this. Mail arrives in its first sender's context, which others must not see."""

    async def exchange(self, sender: str, token: str, number: int, mail: str) -> tuple[str, str]:
        """Take mail, and return with the replies that are ready. Mail for another incarnation is not read."""
        loop = asyncio.get_running_loop()
        peer = self._peer_of(sender, loop.time())
        if token != peer.token:
            return peer.token, ""
        was_idle = not peer.handlers
        self._accept(peer, mail)
        if number <= peer.latest_call:
            return token, ""
        peer.latest_call = number
        peer.release()
        # A lone request is confirmed at once. Its sender can then tell whether a silence began before it, or with it.
        if not peer.outgoing and not (was_idle and peer.handlers and self._outlive_senders):
            peer.held = held = loop.create_future()
            timer = loop.call_later(_HOLD_SECONDS, peer.release)
            try:
                await held
            finally:
                timer.cancel()
                peer.seen = loop.time()
        if peer.latest_call != number or not peer.outgoing:
            return token, ""
        return token, peer.take()

    def count_requests(self) -> int:
        return len(self._tasks)

    def count_senders(self) -> int:
        """Those that it has work for. Any thread may ask."""
        return sum(bool(peer.handlers) for peer in list(self._peers.values()))

    def _peer_of(self, sender: str, now: float) -> _Peer:
        if (peer := self._peers.get(sender)) is None:
            peer = self._peers[sender] = _Peer(f"{self._incarnation}/{secrets.token_hex(3)}", now)
        peer.seen = now
        if now >= self._next_sweep:
            self._next_sweep = now + 1
            patience = _HOLD_SECONDS + (_STALLED_SECONDS if self._outlive_senders else _GONE_SECONDS)
            for name, other in list(self._peers.items()):
                idle = now - other.seen
                # An idle peer costs little, and dropping it costs its sender a greeting.
                if idle > (patience if other.handlers or other.outgoing else 3600):
                    self._drop(self._peers.pop(name))
        return peer

    def _drop(self, peer: _Peer) -> None:
        peer.gone = True
        if not self._outlive_senders:
            for task in peer.handlers.values():
                task.cancel()

    def _accept(self, peer: _Peer, mail: str) -> None:
        for number, message in self._read(peer, mail):
            if message is None:
                if task := peer.handlers.pop(number, None):
                    task.cancel()
            elif number not in peer.handlers:
                task = asyncio.create_task(self._handle(peer, number, message), context=self.context.copy())
                peer.handlers[number] = task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _read(self, peer: _Peer, mail: str) -> list[tuple[int, Any]]:
        try:
            return envelopes().validate_json(mail)
        except ValidationError:
            read: list[tuple[int, Any]] = []
        for envelope in json.loads(mail):
            try:
                read += envelopes().validate_json(json.dumps([envelope]))
            except ValidationError as error:
                problem = error.errors(include_input=False)[0]["msg"]
                peer.put(envelope[0], Failure(kind="ValueError", message=f"This request cannot be read: {problem}."))
        return read

    async def _handle(self, peer: _Peer, number: int, message: Record) -> None:
        try:
            peer.put(number, await self._handler(message, functools.partial(peer.put, number)))
        except Exception as error:
            failure = Failure.of(error)
            if not failure.kind:
                logger.exception("Unexpected error while handling %s", type(message).__name__)
            peer.put(number, failure)
        finally:
            peer.handlers.pop(number, None)

    async def close(self) -> None:
        """Cancel every handler but the one that calls this. Their senders get no reply."""
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        for peer in self._peers.values():
            peer.release()
        if others:
            await asyncio.wait(others, timeout=_CANCEL_SECONDS)
