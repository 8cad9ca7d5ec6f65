"""Threads for the user's blocking code. It may block for good, so none waits for a place or holds up the exit."""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_IDLE_SECONDS = 60

Outcome = tuple[Any, BaseException | None]


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    context: contextvars.Context
    future: asyncio.Future[Outcome]
    task: "asyncio.Task[Any] | None"
    cpu_when_left: float | None = None


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        # Counts the idle threads that no queued job has claimed.
        self._idle = threading.Semaphore(0)
        self.running: dict[int, _Job] = {}
        """By thread."""

    def submit(self, job: _Job) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="teamtape-tool", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._run(self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _run(self, job: _Job) -> None:
        outcome: Outcome
        future, self.running[threading.get_ident()] = job.future, job
        try:
            outcome = (None if future.cancelled() else job.context.run(job.work), None)
        except BaseException as error:
            outcome = (None, error)
        self.running.pop(threading.get_ident(), None)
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
    _pool.submit(_Job(work, contextvars.copy_context(), future, asyncio.current_task()))
    return future


_abandoned: "weakref.WeakSet[asyncio.Task[Any]]" = weakref.WeakSet()


def abandon(task: "asyncio.Task[Any]") -> None:
    """No run waits for this task any more, though it is not cancelled."""
    _abandoned.add(task)


def abandoned_cpu() -> float:
    """The most CPU seconds that one thread has used since its caller stopped waiting. It counts from the first look."""
    most = 0.0
    for thread, job in list(_pool.running.items()) if hasattr(time, "pthread_getcpuclockid") else ():
        if job.future.cancelled() or job.task in _abandoned:
            used = time.clock_gettime(time.pthread_getcpuclockid(thread))
            job.cpu_when_left = used if job.cpu_when_left is None else job.cpu_when_left
            most = max(most, used - job.cpu_when_left)
    return most
