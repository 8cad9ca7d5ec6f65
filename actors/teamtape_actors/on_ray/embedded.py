"""Keeping a Ray of our own on loopback, out of the home folder, quiet, and ending with its driver.

Ray has no public settings for this, so these are its private names. A Ray that we only join never comes here.
A name that has gone costs start-up time or quiet, unless loopback depends on it.
"""

import contextlib
import os
import pkgutil
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray

from teamtape.schema.errors import ClusterError, logger
from teamtape.scratch import scratch_folder

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this makes loopback the node's address anywhere.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process on the machine starves the actors.
}
_REGISTER_SECONDS = 5
# One for the life of the process, since Ray remembers the first that it reads.
_TOKEN = secrets.token_hex(32)
# Asks Linux for SIGKILL when the parent dies, and then becomes the command that follows.
_DIE_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
_IDLE = "import signal; signal.pause()"


@contextlib.contextmanager
def embedded() -> Iterator[dict[str, Any]]:
    """Gives the processes without which Ray cannot go on, by name, as they are started."""
    vital: dict[str, Any] = {}
    with contextlib.ExitStack() as undo:
        variables = _ENVIRONMENT | _own_token()
        if "RAY_TMPDIR" not in os.environ:
            variables["RAY_TMPDIR"] = str(scratch_folder(short=True))
        undo.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update(variables)
        # It would print a page of stack at SIGTERM.
        _replace(undo, "ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
        # They would end the cluster at a forked child's exit. We end it ourselves.
        _replace(undo, "node:Node", "_register_shutdown_hooks", _nothing)
        _replace(undo, "ray_constants", "ENABLE_RAY_CLUSTER", False, for_loopback=True)
        # The dashboard's process asks the cloud metadata addresses where it is, even when switched off.
        _replace(undo, "node:Node", "start_api_server", _nothing, for_loopback=True)
        # Under `uv run`, Ray would copy the working folder and start each worker through uv.
        _replace(undo, "ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        # As if ray[default] were not installed, which spares the driver importing the dashboard's libraries.
        _replace(undo, "utils", "get_dashboard_dependency_error", ImportError)
        # One node has nothing to autoscale.
        _replace(undo, "node:Node", "start_monitor", _nothing)
        if start := _find("services", "start_ray_process"):
            _replace(undo, "services", "start_ray_process", partial(_start_process, start, vital))
        if get_node := _find("services", "get_node"):
            _replace(undo, "services", "get_node", partial(_once_registered, get_node, vital))
        # Ray hands this one to its logging thread, which keeps it, and looks it up again when it shuts down.
        if print_message := _find("worker", "print_to_stdstream"):
            _replace(None, "worker", "print_to_stdstream", _unless_raylet(print_message))
        yield vital


def _find(place: str, name: str = "") -> Any:
    try:
        owner = pkgutil.resolve_name(f"ray._private.{place}")
        return getattr(owner, name) if name else owner
    except (ImportError, AttributeError):
        return None


def _replace(undo: contextlib.ExitStack | None, place: str, name: str, value: Any, for_loopback: bool = False) -> None:
    original = _find(place, name)
    if original is None and for_loopback:
        raise ClusterError(
            f"Ray {ray.__version__} has no {name}, without which teamtape cannot keep it on loopback. Install a "
            "version of Ray that teamtape declares, or start Ray yourself and call ray.init() first."
        )
    if owner := _find(place):
        setattr(owner, name, value)
        if undo and original is not None:
            undo.callback(setattr, owner, name, original)


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _nothing(*arguments: object, **options: object) -> None:
    pass


def _start_process(start: Any, vital: dict[str, Any], command: list[str], *arguments: Any, **options: Any) -> Any:
    is_raylet = Path(command[0]).stem == "raylet" and sys.platform == "linux"
    started = start(_with_lighter_agents(command) if is_raylet else command, *arguments, **options)
    if (name := Path(command[0]).stem) in ("gcs_server", "raylet"):
        vital[name] = started.process
    return started


def _with_lighter_agents(command: list[str]) -> list[str]:
    """The raylet insists on two agents, which would outlive a killed driver by a minute.

    With no dashboard, that one's agent only costs start-up time, so an idle process takes its place. A port of -1 is
    Ray's word for a service that is not in use.
    """
    python, changed = [sys.executable, "-Sc"], []
    for part in command:
        flag, _, agent = part.partition("=")
        if flag == "--dashboard_agent_command":
            agent = subprocess.list2cmdline([*python, _IDLE])
        if flag.endswith("_agent_command"):
            part = f"{flag}={subprocess.list2cmdline([*python, _DIE_WITH_PARENT])} {agent}"
        changed.append(part)
    return [*changed, "--metrics-agent-port=-1", "--metrics_export_port=-1", "--dashboard_agent_listen_port=-1"]


def _once_registered(get_node: Any, vital: dict[str, Any], gcs_address: str, *arguments: Any, **options: Any) -> Any:
    """Ray looks for its new node only once a second."""
    give_up = time.monotonic() + _REGISTER_SECONDS
    with contextlib.suppress(Exception):  # Ray's own wait follows, and reports what is wrong.
        client = pkgutil.resolve_name("ray._raylet:GcsClient")(address=gcs_address)
        while not client.get_all_node_info(timeout=1) and vital["raylet"].poll() is None and time.monotonic() < give_up:
            time.sleep(0.02)
    return get_node(gcs_address, *arguments, **options)


def _own_token() -> dict[str, str]:
    """Left without a token, Ray writes one into the user's home and says so."""
    configured = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    return {} if configured or (Path.home() / ".ray" / "auth_token").exists() else {"RAY_AUTH_TOKEN": _TOKEN}


def _unless_raylet(print_message: Any) -> Any:
    """What tools print still reaches the driver. Ray's page about each dead worker goes to our log."""

    def unless_raylet(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") == "raylet":
            logger.info("Ray says: %s", " ".join(data["lines"]))
        else:
            print_message(data, ignore_prefix)

    return print_message if print_message.__name__ == unless_raylet.__name__ else unless_raylet
