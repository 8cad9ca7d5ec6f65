"""A run's own time, which leaves out the time in which all of it waits for a queue or an actor."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from teamtape.schema.messages import Deadline, Notification, Notify, Stalled


class OutOfTime(Exception):
    pass


class Stopwatch:
    def __init__(self, elapsed: float, notify: Notify) -> None:
        self._loop = asyncio.get_running_loop()
        self._banked, self._since = elapsed, self._loop.time()
        self._working = 1
        self._notify = notify
        self.skipped = 0.0
        self._look: Callable[[], bool] | None = None

    @property
    def elapsed(self) -> float:
        return self._banked + (self._loop.time() - self._since if self._working > 0 else 0)

    def charge(self, seconds: float) -> None:
        self._banked += seconds

    async def skip(self, seconds: float) -> None:
        """Move the watch on. If that passes the limit, this waits to be cancelled."""
        self.charge(seconds)
        self.skipped += seconds
        if self._look and self._look():
            await asyncio.Future()

    def add_work(self, count: int) -> None:
        """Count parallel parts of the run in and out. The watch runs while any of them is at work."""
        self._banked, self._since = self.elapsed, self._loop.time()
        before, self._working = self._working, self._working + count
        if (before > 0) != (self._working > 0):
            self._notify(Stalled(waiting=before > 0))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.add_work(-1)
        try:
            yield
        finally:
            self.add_work(1)

    @contextmanager
    def listening(self) -> Iterator[Notify]:
        """For one request. Its part of the run waits while it is stalled, and other notifications are relayed."""
        waiting = False

        def listener(notification: Notification) -> None:
            nonlocal waiting
            if not isinstance(notification, Stalled):
                self._notify(notification)
            elif notification.waiting != waiting:
                waiting = notification.waiting
                self.add_work(-1 if waiting else 1)

        try:
            yield listener
        finally:
            if waiting:
                self.add_work(1)

    @asynccontextmanager
    async def limit(self, seconds: float | None, path: str) -> AsyncIterator[None]:
        """Cancel the body, and raise `OutOfTime`, once the watch shows this much."""
        if seconds is None:
            yield
            return
        if self.elapsed >= seconds:
            raise OutOfTime

        alarm: asyncio.TimerHandle

        def look() -> bool:
            nonlocal alarm
            alarm.cancel()
            if (left := seconds - self.elapsed) > 0:
                alarm = self._loop.call_later(max(left, 0.01), look)
            elif not deadline.expired():
                deadline.reschedule(0)
            return left <= 0

        alarm, self._look = self._loop.call_later(seconds - self.elapsed, look), look
        self._notify(Deadline(key=path, seconds=seconds - self.elapsed))
        try:
            async with asyncio.timeout(None) as deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise OutOfTime from None
            raise
        finally:
            alarm.cancel()
            self._look = None
            if path:  # A nested team's request goes on.
                self._notify(Deadline(key=path))
