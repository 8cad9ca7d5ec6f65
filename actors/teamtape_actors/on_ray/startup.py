"""Joining Ray, or starting one of our own that is quiet and stays on this machine."""

import concurrent.futures
import functools
import logging
import os
import threading

import ray

from teamtape.schema.errors import ClusterError

# Mail is nearly always small enough to travel inside its call.
_OBJECT_STORE_BYTES = 400_000_000


def start(address: str | None) -> bool:
    """Returns whether this process has a Ray to shut down afterwards."""
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise _not_on_a_node("This process is connected through Ray Client")
        return False
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise _not_on_a_node(f"The address starts with {address.partition('://')[0]}://")
    started: concurrent.futures.Future[None] = concurrent.futures.Future()
    # Ray's processes die with the thread that started them, so that thread lives as long as we do.
    # Off the main thread, Ray also leaves the SIGTERM handler alone.
    threading.Thread(target=_start_and_stay, args=(address, started), name="teamtape-ray", daemon=True).start()
    try:
        started.result()
    except ClusterError:
        raise
    except Exception as error:
        what = "start" if address == "local" else f"be reached at {address}"
        raise ClusterError(f"Ray could not {what}: {error}") from None
    return True


def _not_on_a_node(cause: str) -> ClusterError:
    return ClusterError(
        f"{cause}, and teamtape's driver must run on one of the cluster's nodes. There, give the head's host:port "
        "as RAY_ADDRESS. From another machine, send the script with `ray job submit`."
    )


def _start_and_stay(address: str, started: "concurrent.futures.Future[None]") -> None:
    init = functools.partial(ray.init, address, logging_level=logging.ERROR)
    try:
        if address == "local":
            from teamtape_actors.on_ray.embedded import embedded

            with embedded():
                init(include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        else:
            init()
    except BaseException as error:
        started.set_exception(error)
        return
    started.set_result(None)
    threading.Event().wait()
