"""Joining Ray, or starting one of our own that is quiet and stays on this machine."""

import concurrent.futures
import contextlib
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import node, ray_constants, services, utils, worker

from teamtape.schema.errors import ClusterError

_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes loopback the node's address anywhere.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process on the machine starves the actors.
}
# Mail is nearly always small enough to travel inside its call.
_OBJECT_STORE_BYTES = 400_000_000
# One for the life of the process, since Ray remembers the first that it reads.
_TOKEN = secrets.token_hex(32)
_print_ray_message = worker.print_to_stdstream
_start_ray_process = services.start_ray_process
# Asks Linux for SIGKILL when the parent dies, and then becomes the command that follows.
_DIE_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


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
    try:
        if address == "local":
            with _embedded():
                ray.init(
                    address,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_OBJECT_STORE_BYTES,
                )
        else:
            ray.init(address, logging_level=logging.ERROR)
    except BaseException as error:
        started.set_exception(error)
        return
    started.set_result(None)
    threading.Event().wait()


@contextlib.contextmanager
def _embedded() -> Iterator[None]:
    """These are Ray's private names. A test watches every connection, in case a release moves them."""
    environment = _EMBEDDED_ENVIRONMENT | _own_token()
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    worker.print_to_stdstream = _print_unless_raylet
    try:
        with (
            _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Under `uv run`, Ray would copy the working folder and start each worker through uv.
            _replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            # The dashboard's process asks the cloud metadata addresses where it is, even when switched off.
            _replaced(node.Node, "start_api_server", lambda *_, **__: None),
            # As if ray[default] were not installed, which spares the driver importing the dashboard's libraries.
            _replaced(utils, "get_dashboard_dependency_error", ImportError),
            # One node has nothing to autoscale.
            _replaced(node.Node, "start_monitor", lambda *_, **__: None),
            _replaced(services, "start_ray_process", _start_without_lingering_agents),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _start_without_lingering_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
    """The raylet's two agents would outlive a killed driver by a minute."""
    changed = []
    for part in command:
        flag, _, agent = part.partition("=")
        if flag.endswith("_agent_command") and sys.platform == "linux":
            part = f"{flag}={subprocess.list2cmdline([sys.executable, '-Sc', _DIE_WITH_PARENT])} {agent}"
        changed.append(part)
    return _start_ray_process(changed, *arguments, **options)


def _own_token() -> dict[str, str]:
    """Left without a token, Ray writes one into the user's home and says so."""
    configured = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    return {} if configured or (Path.home() / ".ray" / "auth_token").exists() else {"RAY_AUTH_TOKEN": _TOKEN}


def _print_unless_raylet(data: dict[str, Any], ignore_prefix: bool) -> None:
    """What tools print still reaches the driver. Ray's page about each dead worker goes to our log."""
    if data.get("pid") == "raylet":
        logging.getLogger("teamtape").info("Ray says: %s", " ".join(data["lines"]))
    else:
        _print_ray_message(data, ignore_prefix)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
