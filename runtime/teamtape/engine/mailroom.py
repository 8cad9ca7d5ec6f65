"""The receiving side of the mail. Each request is handled in a task of its own, and fails alone."""

import asyncio
import contextvars
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from teamtape.engine.backlog import Backlog
from teamtape.engine.post import OnNote
from teamtape.schema.base import Record
from teamtape.schema.codec import encode, json_list
from teamtape.schema.mail import Failure, Heard, letters

Handler = Callable[[Any, OnNote], Awaitable[Record]]

logger = logging.getLogger("teamtape")

_HOLD_SECONDS = 5
_GONE_SECONDS = 10
_STALLED_SECONDS = 300
"""Where work goes on without its sender, waiting longer costs only the room of its notes."""
_CANCEL_SECONDS = 2
_MAX_QUEUED_CHARS = 32_000_000


@dataclass(slots=True)
class _Mailbox:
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
        if isinstance(message, Heard):
            self.outgoing.put_event(number, message.event)
        else:
            self.outgoing.put(number, encode(message)[1])
        self.release()

    def take(self) -> str:
        return json_list(
            f"[{number},{item if isinstance(item, str) else encode(Heard(event=item))[1]}]"
            for number, item in self.outgoing.take()
        )


class Mailroom:
    def __init__(self, handler: Handler, outlive_senders: bool) -> None:
        """With `outlive_senders`, work goes on after whoever asked for it has gone."""
        self._handler, self._outlive_senders = handler, outlive_senders
        self._incarnation = secrets.token_hex(6)
        self._boxes: dict[str, _Mailbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_sweep = 0.0
        self.context = contextvars.Context()
        """Each handler starts from this. A batch arrives in its first sender's context, which others must not see."""

    async def exchange(self, sender: str, token: str, number: int, batch: str) -> tuple[str, str]:
        """Take a batch, and return with the replies that are ready. Mail for another incarnation is not read."""
        loop = asyncio.get_running_loop()
        box = self._mailbox(sender, loop.time())
        if token != box.token:
            return box.token, ""
        self._accept(box, batch)
        if number <= box.latest_call:
            return token, ""
        box.latest_call = number
        box.release()
        if not box.outgoing:
            box.held = held = loop.create_future()
            timer = loop.call_later(_HOLD_SECONDS, box.release)
            try:
                await held
            finally:
                timer.cancel()
                box.seen = loop.time()
        if box.latest_call != number or not box.outgoing:
            return token, ""
        return token, box.take()

    def _mailbox(self, sender: str, now: float) -> _Mailbox:
        if (box := self._boxes.get(sender)) is None:
            box = self._boxes[sender] = _Mailbox(f"{self._incarnation}/{secrets.token_hex(3)}", now)
        box.seen = now
        if now >= self._next_sweep:
            self._next_sweep = now + 1
            patience = _HOLD_SECONDS + (_STALLED_SECONDS if self._outlive_senders else _GONE_SECONDS)
            for name, other in list(self._boxes.items()):
                idle = now - other.seen
                # An empty mailbox costs little, and dropping it costs its sender a greeting.
                if idle > (patience if other.handlers or other.outgoing else 3600):
                    self._drop(self._boxes.pop(name))
        return box

    def _drop(self, box: _Mailbox) -> None:
        box.gone = True
        if not self._outlive_senders:
            for task in box.handlers.values():
                task.cancel()

    def _accept(self, box: _Mailbox, batch: str) -> None:
        for number, message in self._read(box, batch):
            if message is None:
                if task := box.handlers.pop(number, None):
                    task.cancel()
            elif number not in box.handlers:
                task = asyncio.create_task(self._handle(box, number, message), context=self.context.copy())
                box.handlers[number] = task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _read(self, box: _Mailbox, batch: str) -> list[tuple[int, Any]]:
        try:
            return letters().validate_json(batch)
        except ValidationError:
            read: list[tuple[int, Any]] = []
        for letter in json.loads(batch):
            try:
                read += letters().validate_json(json.dumps([letter]))
            except ValidationError as error:
                problem = error.errors(include_input=False)[0]["msg"]
                box.put(letter[0], Failure(kind="ValueError", message=f"This request cannot be read: {problem}."))
        return read

    async def _handle(self, box: _Mailbox, number: int, message: Record) -> None:
        try:
            box.put(number, await self._handler(message, lambda note: box.put(number, note)))
        except Exception as error:
            failure = Failure.of(error)
            if not failure.kind:
                logger.exception("Unexpected error while handling %s", type(message).__name__)
            box.put(number, failure)
        finally:
            box.handlers.pop(number, None)

    async def close(self) -> None:
        """Cancel every handler but the one that calls this. Their senders get no reply."""
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        for box in self._boxes.values():
            box.release()
        if others:
            await asyncio.wait(others, timeout=_CANCEL_SECONDS)
