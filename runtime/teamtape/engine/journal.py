"""One writer's connection to one run's tape.

Events are applied at once and sent later, all together, at the next point where something is about to be done
in the world. So a reply, the decision it leads to and the next grant take one append.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from teamtape.core.fold import apply
from teamtape.core.narrate import narrate
from teamtape.core.state import RunState
from teamtape.engine.stopwatch import Stopwatch
from teamtape.mail.sender import Sender
from teamtape.schema.base import Json
from teamtape.schema.codec import Snapshot, encode, json_list
from teamtape.schema.events import AttemptFailed, Ended, Event, Granted, Replied, Started, ToolEnded, UsageReported
from teamtape.schema.limits import NOT_RECORDED, UNHEARD, Denial
from teamtape.schema.live import EventPlace
from teamtape.schema.masking import unmasked, with_masked_error
from teamtape.schema.messages import Append, Appended, Notification, Notify, R, Scope, SessionRequest, Stalled, Streamed

_LONGEST_WAIT_SECONDS = 600
"""For other runs' calls in flight."""


class Fenced(Exception):
    """The run has ended or has a new owner. This writer may start nothing more."""


class Superseded(Fenced):
    """Only this run has another writer, or had one before. Claiming it may work."""


class Denied(Exception):
    def __init__(self, denial: Denial) -> None:
        self.denial = denial


class Unheard(Exception):
    """Nothing was started, since the user has sent messages. They are in the run's inbox now."""


class Journal:
    def __init__(
        self,
        sender: Sender,
        scope: Scope,
        state: RunState,
        writer: str,
        secrets: Sequence[str],
        watch: Stopwatch,
        notify: Notify,
        keep: Callable[["asyncio.Task[Any]"], object],
    ) -> None:
        self.state, self.writer = state, writer
        self.snapshot: Snapshot | None = None
        self.position = 0
        """Of its latest row, if the run is streamed or watched."""
        self._sender, self._scope, self.secrets = sender, scope, secrets
        self._watch, self._notify, self._keep = watch, notify, keep
        self._queued: list[tuple[Event, str, bool]] = []
        self._next: asyncio.Future[Appended | Exception] | None = None
        self._sending: asyncio.Future[Appended | Exception] | None = None
        self._appends = 0
        self.ending = False
        self._failure: Exception | None = None
        self._waiters: set[Notify] = set()
        self._stall: Stalled | None = None
        self.dependency_secrets: Sequence[str] = ()

    def record(self, event: Event) -> None:
        """Something has happened."""
        event, text = self._encode(event)
        if not isinstance(event, Started):
            apply(self.state, event, time.time())
        self._queued.append((event, text, False))

    def push(self) -> None:
        """Send what is recorded without waiting for it."""
        if self._queued:
            self._next_append()

    async def commit(self, check: bool = False) -> None:
        """Wait until all that is recorded is durable. With `check`, ask even if there is nothing to send."""
        if sending := self._next_append() if self._queued or check else self._next or self._sending:
            self._raise_for(await self._wait_for(sending))
        elif self._failure:
            raise self._failure

    async def finish(self, ended: Ended) -> bool:
        """Commit the run's end, unless the user has sent a message first. It starts nothing, so fencing lets it by."""
        self._queued.append((*self._encode(ended), True))
        self.ending = True
        reply = await self._wait_for(self._next_append())
        if isinstance(reply, Exception) or reply.superseded:
            self._raise_for(reply)
        self.ending = self.state.ended is not None
        return self.ending

    async def request(self, event: Event) -> EventPlace | None:
        """Something is about to be done. It takes effect only if the session actor agrees, or else raises.

        Returns its place on the tape, if the run is streamed or watched.
        """
        reply, index = await self._granted(event)
        return _place(reply, index) if reply.position else None

    async def request_recorded(self, wanted: Granted) -> Replied | AttemptFailed | None:
        """Like `request`, for a reply that the session actor is to find. None if there is none."""
        try:
            return (await self._granted(wanted))[0].replies.get(wanted.key or "")
        except Denied as denied:
            if denied.denial.reason != NOT_RECORDED.reason:
                raise
            return None

    async def _granted(self, event: Event) -> tuple[Appended, int]:
        waited, pause = 0.0, 0.01
        while True:
            index = len(self._queued)
            self._queued.append((*self._encode(event), True))
            reply = self._raise_for(await self._wait_for(self._next_append()))
            if (denial := reply.denials.get(index)) is None:
                return reply, index
            if not denial.wait or waited > _LONGEST_WAIT_SECONDS:
                raise Unheard if denial == UNHEARD else Denied(denial)
            with self._watch.waiting():
                await asyncio.sleep(pause := min(2 * pause, 0.3))
            waited += pause

    async def record_late(self, event: ToolEnded | UsageReported) -> None:
        """The outcome or the spend of a call that nobody waits for any more."""
        await self._send(json_list([self._encode(event)[1]]), writer="")

    async def ask(self, kind: type[SessionRequest[R]], **fields: Any) -> R:
        """Any other request to the session actor about this run."""
        with self._watch.listening() as listener:
            return await self._request(kind, listener, **fields)

    async def _request(self, kind: type[SessionRequest[R]], listener: Notify | None, **fields: Any) -> R:
        scope, fields = self._scope, fields | {"session_key": self._scope.session_key}
        request = kind(db=scope.db, session_id=scope.session_id, run_id=self.state.run_id, **fields)  # type: ignore[call-arg]
        return await self._sender.request(scope.session_actor, request, listener)

    async def _wait_for(self, sending: "asyncio.Future[Appended | Exception]") -> Appended | Exception:
        """A stalled append holds up only the parts of the run that wait for it. The others are still at work."""
        with self._watch.listening() as listener:
            self._waiters.add(listener)
            try:
                if self._stall:
                    listener(self._stall)
                return await asyncio.shield(sending)
            finally:
                self._waiters.discard(listener)

    def _tell_waiters(self, notification: Notification) -> None:
        self._stall = notification if isinstance(notification, Stalled) and notification.waiting else None
        for listener in self._waiters:
            listener(notification)

    def _encode(self, event: Event) -> tuple[Event, str]:
        if self.dependency_secrets:
            event = with_masked_error(event, self.dependency_secrets)
        return encode(event, self.secrets)

    def unmasked(self, value: Json) -> Json:
        """Arguments or state, for the user's code."""
        return unmasked(value, self.secrets)

    def _raise_for(self, reply: Appended | Exception) -> Appended:
        if isinstance(reply, Exception):
            raise reply
        if reply.fenced:
            raise Fenced
        if reply.superseded:
            raise Superseded
        return reply

    def _next_append(self) -> "asyncio.Future[Appended | Exception]":
        if self._next is None:
            self._next = asyncio.Future()
            if self._sending is None:
                self._keep(asyncio.create_task(self._flush()))
        return self._next

    async def _flush(self) -> None:
        """One append at a time, so that each can be told from its repeat by its number."""
        while self._next:
            self._sending, self._next = self._next, None
            queued, self._queued = self._queued, []
            reply: Appended | Exception
            try:
                reply = self._failure or await self._append(queued)
            except Exception as error:
                reply = self._failure = error
            self._sending.set_result(reply)
        self._sending = None

    async def _append(self, queued: list[tuple[Event, str, bool]]) -> Appended:
        fields: dict[str, Any] = {}
        if self._scope.reuse and (
            keys := [each.key for each, _, _ in queued if isinstance(each, Granted) and each.key]
        ):
            fields = {"wanted": keys, "reuse": self._scope.reuse.of_member(self.state.name)}
        reply = await self._send(json_list(text for _, text, _ in queued), self.writer, self._tell_waiters, **fields)
        self._appends += 1
        self.snapshot, self.position = reply.snapshot, reply.position
        for message in reply.messages:
            apply(self.state, message, time.time())
        for index, (event, _, requested) in enumerate(queued):
            if reply.superseded or index in reply.denials:
                continue
            if requested:
                apply(self.state, event, time.time())
            if reply.position:
                for part, streamed in enumerate(narrate(self.state, event)):
                    self._notify(Streamed(event=streamed, place=_place(reply, index, part)))
        return reply

    async def _send(self, events: str, writer: str, listener: Notify | None = None, **fields: Any) -> Appended:
        scope = self._scope
        shared = {"epoch": scope.epoch, "batch": scope.batch, "stream": scope.stream, **fields}
        return await self._request(Append, listener, writer=writer, number=self._appends, events=events, **shared)


def _place(reply: Appended, index: int, part: int = 0) -> EventPlace:
    """What was denied is not in the row."""
    return EventPlace(reply.position, index - sum(denied < index for denied in reply.denials), part)
