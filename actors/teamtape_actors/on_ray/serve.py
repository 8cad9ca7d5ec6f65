"""What a server needs to know of Ray Serve."""

from collections.abc import Callable
from typing import Any

import ray


def replica_is_stopping() -> Callable[[], bool] | None:
    """A test of whether Ray Serve has told this process's replica to stop, or None if it is no replica.

    A replica's lifespan ends only after its last request, and a stream lasts as long as its run. Nothing public tells
    of the stop before that. Without these private names, runs are handed over once the requests have ended.
    """
    worker: Any = getattr(getattr(ray, "_private", None), "worker", None)
    for actor in getattr(getattr(worker, "global_worker", None), "actors", {}).values():
        if hasattr(replica := getattr(actor, "_replica_impl", None), "_shutting_down"):
            return lambda: bool(getattr(replica, "_shutting_down", False))
    return None
