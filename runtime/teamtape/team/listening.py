"""Streams of a run's events: from the mail for a run that we started, and from the tape for any other."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

from teamtape.blocking import at_home
from teamtape.core.fold import apply
from teamtape.core.narrate import narrate
from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import RunState
from teamtape.mail.mailbox import Backlog
from teamtape.schema import events as ev
from teamtape.schema.live import LiveEvent, ReasoningDelta, RunEnded, RunStarted, TextDelta, TextDiscarded
from teamtape.schema.messages import Notification, Notify, Streamed
from teamtape.schema.outputs import RunOutput
from teamtape.stores.db import Db
from teamtape.stores.waiting import until_changed

_MAX_BACKLOG_CHARS = 1_000_000

_detached: set["asyncio.Task[Any]"] = set()


def detach(work: Coroutine[Any, Any, RunOutput]) -> "asyncio.Task[RunOutput]":
    """Let a run go on whether or not anybody waits for it."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


def _members_first(output: RunOutput) -> Iterator[RunOutput]:
    for member in getattr(output, "member_responses", ()):
        yield from _members_first(member)
    yield output


class _Listener:
    """Hears a run's notifications, and withdraws the text of any call whose end it did not hear.

    It hears on the home loop, and is read from any. A trip there and back for each token would cost more than the rest.
    """

    def __init__(self, run: Callable[[Notify], Coroutine[Any, Any, RunOutput]]) -> None:
        self._run = run
        self._backlog: Backlog[LiveEvent] = Backlog(_MAX_BACKLOG_CHARS)
        self._latest: dict[str, LiveEvent] = {}
        """Of each run that has not ended."""
        self._has_heard = False
        self._lock = threading.Lock()
        self._waiter: asyncio.Future[None] | None = None
        self.task: asyncio.Task[RunOutput] | None = None
        self.abandoned = False

    def _hear(self, notification: Notification) -> None:
        if not isinstance(notification, Streamed) or self.abandoned:
            return
        event, self._has_heard = notification.event, True
        latest = self._latest.pop(event.run_id, None)
        if isinstance(event, RunStarted) and isinstance(latest, TextDelta | ReasoningDelta):
            self._withdraw(latest, "The run was interrupted, and goes on.")
        if not isinstance(event, RunEnded):
            self._latest[event.run_id] = event
        self._put(event)

    def _put(self, event: LiveEvent | None) -> None:
        with self._lock:
            if event:
                self._backlog.put_event(0, event)
            waiter, self._waiter = self._waiter, None
        if waiter:
            with suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _withdraw(self, latest: LiveEvent, reason: str) -> None:
        self._put(TextDiscarded(run_id=latest.run_id, member=latest.member, reason=reason))

    async def _listen(self) -> RunOutput:
        output = await self._run(self._hear)
        for latest in self._latest.values():
            if isinstance(latest, TextDelta | ReasoningDelta) or output.status is ev.RunStatus.completed:
                self._withdraw(latest, "The stream did not hear the end of this run. The run's output has it.")
        unheard = self._latest.keys() if self._has_heard else {output.run_id}
        for run in _members_first(output) if unheard else ():
            if run.run_id in unheard and run.status is ev.RunStatus.completed and isinstance(run.content, str):
                self._put(TextDelta(run_id=run.run_id, member=run.name, content=run.content))
        return output

    async def _start(self) -> None:
        self.task = detach(self._listen())
        self.task.add_done_callback(lambda _: self._put(None))

    async def _cancel(self) -> None:
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])

    async def take(self) -> list[LiveEvent | RunOutput]:
        try:
            if self.task is None:
                await at_home(self._start())
            assert self.task is not None
            while True:
                with self._lock:
                    if self._backlog:
                        return [event for _, event in self._backlog.take()]
                    if self.task.done():
                        return [self.task.result()]
                    waiter = self._waiter = asyncio.get_running_loop().create_future()
                await waiter
        except asyncio.CancelledError:
            await at_home(self._cancel())
            raise


async def stream(
    run: Callable[[Notify], Coroutine[Any, Any, RunOutput]],
) -> AsyncGenerator[LiveEvent | RunOutput, None]:
    """Leaving the loop only detaches. Being cancelled while waiting for an event cancels the run."""
    listener = _Listener(run)
    try:
        while True:
            for item in await listener.take():
                yield item
                if isinstance(item, RunOutput):
                    return
    finally:
        listener.abandoned = True


async def follow(db: Db, read: Callable[[], Awaitable[ReplayedRuns]]) -> AsyncGenerator[LiveEvent | ReplayedRuns, None]:
    """Replay a run's tape from its start, keep up with it, and last give the tape as it ended."""
    states: dict[str, RunState] = {}
    seen = 0
    while True:
        replay = await read()
        top = replay.top
        for row in replay.rows[top.run_id]:
            if row.position <= seen:
                continue
            seen, run_id = row.position, top.run_id + row.path
            for event in row.events:
                if isinstance(event, ev.Started):
                    states[run_id] = replay.begin(run_id, event, row.at)
                apply(state := states[run_id], event, row.at)
                if isinstance(event, ev.Replied) and event.step < 0:
                    continue  # A compaction's summary is no part of the answer.
                if isinstance(event, ev.Replied) and (thought := event.message.reasoning):
                    yield ReasoningDelta(run_id=run_id, member=state.name, content=thought)
                if isinstance(event, ev.Replied) and (text := event.message.content):
                    yield TextDelta(run_id=run_id, member=state.name, content=text)
                for streamed in narrate(state, event):
                    yield streamed
        if top.ended:
            yield replay
            return
        await until_changed(db, top.run_id, seen)
