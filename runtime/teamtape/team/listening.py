"""Streams of a run's events: from the mail for a run that we started, and from the tape for any other."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any

from teamtape.blocking import at_home
from teamtape.core.fold import apply
from teamtape.core.library import Library
from teamtape.core.narrate import narrate
from teamtape.core.state import RunState
from teamtape.engine.post import OnNote
from teamtape.schema import events as ev
from teamtape.schema.live import LiveEvent, TextDelta
from teamtape.schema.mail import Heard, Note
from teamtape.schema.outputs import RunOutput

_MAX_BACKLOG_CHARS = 1_000_000
_MAX_BACKLOG_EVENTS = 10_000
POLL_SECONDS = 0.1

_detached: set["asyncio.Task[Any]"] = set()


def detach(work: Coroutine[Any, Any, RunOutput]) -> "asyncio.Task[RunOutput]":
    """Let a run go on whether or not anybody waits for it."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class _Backlog:
    """What the listener has not taken yet. The run never waits for it: past a bound, text is dropped."""

    def __init__(self, run: Callable[[OnNote], Coroutine[Any, Any, RunOutput]]) -> None:
        self._run = run
        self._events: list[LiveEvent] = []
        self._chars = 0
        self._ready = asyncio.Event()
        self.task: asyncio.Task[RunOutput] | None = None
        self.abandoned = False

    def _hear(self, note: Note) -> None:
        if not isinstance(note, Heard) or self.abandoned:
            return
        if isinstance(note.event, TextDelta):
            if self._chars > _MAX_BACKLOG_CHARS or len(self._events) > _MAX_BACKLOG_EVENTS:
                return
            self._chars += len(note.event.content)
        self._events.append(note.event)
        self._ready.set()

    async def take(self) -> list[LiveEvent | RunOutput]:
        if self.task is None:
            self.task = detach(self._run(self._hear))
            self.task.add_done_callback(lambda _: self._ready.set())
        try:
            while not (self._events or self.task.done()):
                self._ready.clear()
                await self._ready.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            await asyncio.wait([self.task])
            raise
        events, self._events, self._chars = self._events, [], 0
        return [*events] or [self.task.result()]


async def stream(
    run: Callable[[OnNote], Coroutine[Any, Any, RunOutput]],
) -> AsyncGenerator[LiveEvent | RunOutput, None]:
    """Leaving the loop only detaches. Being cancelled while waiting for an event cancels the run."""
    backlog = _Backlog(run)
    try:
        while True:
            for item in await at_home(backlog.take()):
                yield item
                if isinstance(item, RunOutput):
                    return
    finally:
        backlog.abandoned = True


async def follow(read: Callable[[], Awaitable[Library]]) -> AsyncGenerator[LiveEvent | Library, None]:
    """Replay a run's tape from its start, keep up with it, and last give the tape as it ended."""
    states: dict[str, RunState] = {}
    seen = 0
    while True:
        library = await read()
        top = library.top
        for row in library.rows[top.run_id]:
            if row.position <= seen:
                continue
            seen, run_id = row.position, top.run_id + row.path
            for event in row.events:
                if isinstance(event, ev.Started):
                    states[run_id] = library.begin(run_id, event, row.at)
                apply(state := states[run_id], event, row.at)
                if isinstance(event, ev.Replied) and (text := event.message.content):
                    yield TextDelta(run_id=run_id, member=state.name, content=text)
                for heard in narrate(state, event):
                    yield heard
        if top.ended:
            yield library
            return
        await asyncio.sleep(POLL_SECONDS)
