"""Joining Ray, or starting one of our own that is quiet and stays on this machine."""

import atexit
import concurrent.futures
import ctypes
import functools
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import ray

from teamtape.schema.errors import ClusterError

# Mail is nearly always small enough to travel inside its call.
_OBJECT_STORE_BYTES = 400_000_000


_POLL_SECONDS = 0.2
_FORKED = (
    "This process was forked from one that had used Ray, and Ray cannot be used after a fork. Fork before the first "
    "run (with gunicorn, leave out --preload, or run nothing while loading), or start processes with "
    "multiprocessing.get_context('spawn')."
)

_started_in: int | None = None


class Session:
    """A connection to Ray that we made, and have to end."""

    def __init__(self) -> None:
        self.has_ended = False
        self._ending = threading.Lock()

    def end(self) -> None:
        with self._ending:
            if not self.has_ended:
                self.has_ended = True
                ray.shutdown()

    def watch(self, vital: Mapping[str, "subprocess.Popen[bytes]"], on_lost: Callable[[ClusterError], None]) -> None:
        """Left alone, Ray would end the application once it missed one of these processes."""
        job = ray.get_runtime_context().get_job_id()
        while not (dead := [name for name, process in vital.items() if process.poll() is not None]):
            time.sleep(_POLL_SECONDS)
        with self._ending:
            if self.has_ended or not ray.is_initialized() or ray.get_runtime_context().get_job_id() != job:
                return
            self.has_ended = True
            on_lost(
                ClusterError(
                    f"Ray's {dead[0]} has died. The next call starts Ray again, "
                    "and recover() finishes the runs that were under way."
                )
            )
            ray.shutdown()


def start(address: str | None, on_lost: Callable[[ClusterError], None]) -> Session | None:
    """None if the application has a Ray of its own."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise ClusterError(_FORKED)
    _started_in = os.getpid()
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise _not_on_a_node("This process is connected through Ray Client")
        return None
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise _not_on_a_node(f"The address starts with {address.partition('://')[0]}://")
    started: concurrent.futures.Future[None] = concurrent.futures.Future()
    # Ray's processes die with the thread that started them, so that thread lives as long as we do.
    # Off the main thread, Ray also leaves the SIGTERM handler alone.
    session = Session()
    threading.Thread(
        target=_start_and_stay, args=(address, started, session, on_lost), name="teamtape-ray", daemon=True
    ).start()
    try:
        started.result()
    except ClusterError:
        raise
    except Exception as error:
        what = "start" if address == "local" else f"be reached at {address}"
        raise ClusterError(f"Ray could not {what}: {error}") from None
    return session


def _not_on_a_node(cause: str) -> ClusterError:
    return ClusterError(
        f"{cause}, and teamtape's driver must run on one of the cluster's nodes. There, give the head's host:port "
        "as RAY_ADDRESS. From another machine, send the script with `ray job submit`."
    )


def _start_and_stay(
    address: str, started: "concurrent.futures.Future[None]", session: Session, on_lost: Callable[[ClusterError], None]
) -> None:
    vital: Mapping[str, subprocess.Popen[bytes]] = {}
    init = functools.partial(ray.init, address, logging_level=logging.ERROR)
    try:
        if address == "local":
            from teamtape_actors.on_ray.embedded import embedded

            with embedded() as vital:
                init(include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        else:
            init()
    except BaseException as error:
        started.set_exception(error)
        return
    started.set_result(None)
    if vital:
        session.watch(vital, on_lost)
    else:
        threading.Event().wait()


def _leave_ray_to_the_parent() -> None:
    """At a child's exit, Ray would wait for threads that the fork left behind, or end the parent's cluster."""
    if _started_in is None:
        return
    atexit.unregister(ray.shutdown)
    if ray.is_initialized():
        # Never to be destroyed here: it holds the worker, whose destructor joins those threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(ray.get_runtime_context()))
    with suppress(AttributeError, OSError):
        # Its C++ part has such handlers too. This one comes first, once Python has finished, and gets the exit code.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_ray_to_the_parent)
