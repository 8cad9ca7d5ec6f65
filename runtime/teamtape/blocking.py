"""The one bridge between callers and the event loop on which a driver's side of teamtape runs.

That loop has a thread of its own, so blocking calls work in notebooks and from any thread, and async calls
work from any loop.
"""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

_CLEAN_UP_SECONDS = 5
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def home_loop() -> asyncio.AbstractEventLoop:
    # Keyed by process, since a forked child has none of its parent's threads.
    # It takes no lock, which a signal handler or a forked child could find held.
    if (loop := _loops.get(os.getpid())) is None:
        new = asyncio.new_event_loop()
        if (loop := _loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=_run_for_ever, args=(loop,), name="teamtape", daemon=True).start()
        else:
            new.close()
    return loop


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio stops its loop if a user's callback exits. The loop must go on, for the task to tell its caller."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def is_running_here(loop: asyncio.AbstractEventLoop | None) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def _at_home() -> bool:
    return is_running_here(_loops.get(os.getpid()))


def refuse_at_home(action: str) -> None:
    if _at_home():
        raise RuntimeError(f"{action} inside an async tool or hook would wait for ever. Call it outside the run.")


class _HomeTask(Generic[T]):
    """A coroutine on the home loop. Unlike run_coroutine_threadsafe's, its future waits for a cancelled one's end."""

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.future.set_running_or_notify_cancel()
        self._loop = home_loop()
        self._loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[T]") -> None:
        if task.cancelled():
            self.future.set_exception(concurrent.futures.CancelledError())
        elif error := task.exception():
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Block until the work is done. Ctrl-C cancels it, and gives it a moment to clean up."""
    if _at_home():
        work.close()
        raise RuntimeError("A blocking teamtape call inside an async tool would wait for ever. Await its async form.")
    task = _HomeTask(work)
    try:
        return task.future.result()
    except BaseException:
        if not task.future.done():
            task.cancel()
            concurrent.futures.wait([task.future], _CLEAN_UP_SECONDS)
        raise


def wait_at_most(seconds: float, work: Coroutine[Any, Any, object]) -> bool:
    """Whether the work ended in time. If not, it is left to go on."""
    future = _HomeTask(work).future
    if not concurrent.futures.wait([future], seconds).done:
        return False
    future.result()
    return True


async def at_home(work: Coroutine[Any, Any, T]) -> T:
    """Await the work from any loop. Cancelling the caller cancels it, and gives it a moment to clean up."""
    if _at_home():
        return await work
    task = _HomeTask(work)
    result = asyncio.wrap_future(task.future)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        task.cancel()
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([result], timeout=_CLEAN_UP_SECONDS)
        raise


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an async function whose name starts with `a`."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait(method(*args, **kwargs))

    call.__name__ = method.__name__[1:]
    call.__qualname__ = method.__qualname__.removesuffix(method.__name__) + call.__name__
    return call


def each(items: AsyncIterator[T]) -> Iterator[T]:
    """The blocking form of an async iterator."""

    async def following() -> T:
        return await anext(items)

    with suppress(StopAsyncIteration):
        while True:
            yield wait(following())


def wake(waiter: "asyncio.Future[None]") -> None:
    """Complete a future of any loop, from any thread."""

    def complete() -> None:
        if not waiter.done():
            waiter.set_result(None)

    with suppress(RuntimeError):  # Its loop has closed.
        waiter.get_loop().call_soon_threadsafe(complete)
