"""Threads for the user's blocking code. It may block for good, so none waits for a place or holds up the exit."""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

_IDLE_SECONDS = 60

Outcome = tuple[Any, BaseException | None]
_Job = tuple[Callable[[], Any], contextvars.Context, asyncio.Future[Outcome]]


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        # Counts the idle threads that no queued job has claimed.
        self._idle = threading.Semaphore(0)

    def submit(self, job: _Job) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="teamtape-tool", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _run(self, work: Callable[[], Any], context: contextvars.Context, future: asyncio.Future[Outcome]) -> None:
        outcome: Outcome
        try:
            outcome = (None if future.cancelled() else context.run(work), None)
        except BaseException as error:
            outcome = (None, error)
        # Before the caller wakes, so that its next call finds this thread.
        self._idle.release()
        with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
            future.get_loop().call_soon_threadsafe(_deliver, future, outcome)


def _deliver(future: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not future.done():
        future.set_result(outcome)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def run_on_thread(work: Callable[[], Any]) -> asyncio.Future[Outcome]:
    """Its result or its exception, as a pair, because a future cannot carry StopIteration or SystemExit."""
    future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    _pool.submit((work, contextvars.copy_context(), future))
    return future
