"""The stream of a call: from the mail while its actors drive the run, and from the tape wherever mail is missing."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from teamtape.blocking import at_home, wake
from teamtape.core.narrator import Narrator
from teamtape.core.replay import ReplayedRuns
from teamtape.mail.mailbox import Backlog
from teamtape.schema.live import LiveEvent, RunEnded
from teamtape.schema.messages import Command, Missed, Notification, Notify, Streamed
from teamtape.schema.outputs import RunOutput
from teamtape.stores.db import Db, replay_run
from teamtape.stores.reading import no_run
from teamtape.team.watching import follow
from teamtape_actors.client import Call

_LOOK_AGAIN_SECONDS = 0.1
_MAX_BACKLOG_CHARS = 1_000_000

_detached: set["asyncio.Task[Any]"] = set()


def detach(work: Coroutine[Any, Any, RunOutput]) -> "asyncio.Task[RunOutput]":
    """Let a run go on whether or not anybody waits for it."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class Listener:
    """Hears one call's notifications on the home loop, and is read from any.

    A trip there and back for each token would cost more than the rest.
    """

    def __init__(self, db: Db, command: Command) -> None:
        self._db, self._command = db, command
        self._narrator = Narrator(command.run_id)
        self._backlog: Backlog[Missed] = Backlog(_MAX_BACKLOG_CHARS)
        self._lock = threading.Lock()
        self._waiter: asyncio.Future[None] | None = None
        self._task: asyncio.Task[RunOutput] | None = None
        self._is_deaf = False

    def __call__(self, notification: Notification) -> None:
        if isinstance(notification, Streamed | Missed) and not self._is_deaf:
            with self._lock:
                self._backlog.put(0, notification)
            self._wake_reader()

    def until(self, task: "asyncio.Task[RunOutput]") -> None:
        """Call this on the home loop, with the task that carries the call out."""
        self._task = task
        task.add_done_callback(lambda _: self._wake_reader())

    def _wake_reader(self) -> None:
        with self._lock:
            waiter, self._waiter = self._waiter, None
        if waiter:
            wake(waiter)

    async def _take(self) -> list[Streamed | Missed]:
        """Nothing, once the call has ended."""
        assert self._task is not None
        while True:
            with self._lock:
                if self._backlog or self._task.done():
                    return [item for _, item in self._backlog.take()]
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    async def batches(self) -> AsyncGenerator[list[LiveEvent | RunOutput], None]:
        """The events that have come since the last batch, and last the output."""
        assert self._task is not None
        has_ended = False
        try:
            while items := await self._take():
                if any(isinstance(item, Missed) and item.elsewhere for item in items):
                    self._is_deaf, has_ended = True, False
                    async for followed in self._followed():
                        yield [*followed]
                    break
                if events := await self._narrated(items):
                    has_ended |= any(isinstance(each, RunEnded) and each.run_id == self._run_id for each in events)
                    yield [*events]
            output = self._task.result()
            yield [*(() if has_ended else self._narrator.catch_up(await self._read())), output]
        finally:
            self._is_deaf = True

    @property
    def _run_id(self) -> str:
        return self._command.run_id

    async def _narrated(self, items: list[Streamed | Missed]) -> list[LiveEvent]:
        events: list[LiveEvent] = []
        is_current = False  # The tape is ahead of any mail that came before it was read.
        for item in items:
            if not is_current and (isinstance(item, Missed) or self._narrator.needs_tape(item.event)):
                events += self._narrator.catch_up(await self._read())
                is_current = True
            if isinstance(item, Streamed) and (event := self._narrator.hear(item.event, item.place)):
                events.append(event)
        return events

    async def _followed(self) -> AsyncGenerator[list[LiveEvent], None]:
        """Follow the tape until the call ends, which may be past a pause that it was waiting for."""

        async def ended() -> None:
            while await self._take():
                pass

        ending = asyncio.ensure_future(ended())
        coming: asyncio.Future[Any] = ending
        try:
            while not ending.done():
                changes = follow(self._db, self._read, self._narrator)
                while not ending.done():
                    coming = asyncio.ensure_future(anext(changes))
                    await asyncio.wait([coming, ending], return_when=asyncio.FIRST_COMPLETED)
                    if coming.done():
                        events, last = coming.result()
                        if events:
                            yield events
                        if last:
                            await asyncio.wait([ending], timeout=_LOOK_AGAIN_SECONDS)
                            break
        finally:
            ending.cancel()
            coming.cancel()

    async def _read(self) -> ReplayedRuns:
        if replay := await replay_run(self._db, self._run_id, self._command.session_id, self._command.user_id):
            return replay
        raise no_run(self._run_id, self._command.session_id)


async def stream(
    db: Db,
    prepare: Callable[[], Coroutine[Any, Any, Call]],
    carry_out: Callable[[Call, Notify], Coroutine[Any, Any, RunOutput]],
) -> AsyncGenerator[LiveEvent | RunOutput, None]:
    """Leaving the loop only detaches. Being cancelled while waiting for an event cancels the run."""
    started: list[asyncio.Task[RunOutput]] = []

    async def start() -> Listener:
        call = await prepare()
        listener = Listener(db, call.command)
        started.append(detach(carry_out(call, listener)))
        listener.until(started[0])
        return listener

    async def cancel() -> None:
        for task in started:
            task.cancel()
            await asyncio.wait([task])

    try:
        async with aclosing((await at_home(start())).batches()) as batches:
            async for batch in batches:
                for item in batch:
                    yield item
    except asyncio.CancelledError:
        await at_home(cancel())
        raise
