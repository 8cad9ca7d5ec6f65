"""This process's one connection to its actors."""

import asyncio
import atexit
import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields
from typing import Any

from teamtape.blocking import refuse_at_home, wait, wait_at_most
from teamtape.engine.platform import Runtime, Settings
from teamtape.schema.codec import Location
from teamtape.schema.errors import ClusterError, ConfigurationError, bad_value, check_count, logger, refuse_unknown
from teamtape.schema.messages import Close, R, SessionRequest
from teamtape.scratch import scratch_folder
from teamtape.stores import sqlite_files
from teamtape.stores.db import SqliteDb, location_of
from teamtape.tools import call_user
from teamtape_actors import actor_class
from teamtape_actors.client import Client

_BLOCKED_SECONDS = 5
_CLOSE_SECONDS = 40

_locks: dict[int, "threading.RLock"] = {}
_temporary_dbs: dict[int, SqliteDb] = {}
_clients: dict[int, Client] = {}
_starting: dict[int, "asyncio.Future[Client]"] = {}


def using(db: Location) -> AbstractContextManager[None]:
    """Refuses a call whose SQLite file has been replaced."""
    # The system may clear out temporary files, and the user has no way to make that database anew.
    temporary = _temporary_dbs.get(os.getpid())
    return nullcontext() if temporary and db is location_of(temporary) else sqlite_files.using(db)


def _lock(action: str) -> "threading.RLock":
    """Its holder waits for the home loop, so that loop must never wait for it. A forked child has its own."""
    refuse_at_home(action)
    return _locks.setdefault(os.getpid(), threading.RLock())


def connect(address: str | None = None, **settings: Any) -> None:
    """Choose where runs happen. Without this call, the first run does `connect()`.

    It uses the Ray that this process has initialised, or else the one at `address` or `RAY_ADDRESS`, or else starts
    one on loopback.

    - `inline=True` runs the same engine in this process, without Ray, for debuggers and unit tests.
    - `detached=True` leaves the actors, and so the runs, on the cluster when this process ends. Other drivers find
      them by `namespace` ("teamtape"), and `disconnect(end_detached=True)` ends them.
    - `replicas` is how many there are of each actor. By default that follows the cluster's size.
    - `wait_for_nodes=True` lets a member ask for resources that no node has yet, for an autoscaler to add.
    - `unix_socket=False` sends all mail through Ray's own calls, also within a node. That is slower.
    - `max_stall_seconds` (4): an actor that does not answer for this long is restarted, once that holds up other runs
      or passes a timeout. With None, none is.
    - `max_member_actors` (8): members get an actor each up to this many, and then share them.
    - `max_in_flight` (10,000) runs are under way at once. `max_queued` (100,000) more wait, and any beyond that
      raise `OverloadedError`.
    """
    refuse_unknown("connect", settings, [each.name for each in fields(Settings)])
    wanted = Settings(address=address, **settings)
    _check(wanted)
    if (client := _connected()) and client.settings == wanted:
        return
    _warn_of_unused(wanted)
    with _lock("connect()"):
        if (client := _connected()) and client.settings != wanted and client.calls:
            raise ConfigurationError("Runs are under way with other settings. Call connect() before the first run.")
        if client is None or client.settings != wanted:
            disconnect()
            _open(wanted)


def adjust(**changes: Any) -> None:
    """Connect with these settings, and otherwise with those already chosen."""
    client = _connected()
    connect(**(asdict(client.settings) if client else {}) | changes)


def _check(settings: Settings) -> None:
    for name, least in (("max_member_actors", 1), ("max_in_flight", 1), ("max_queued", 0), ("replicas", 1)):
        if name != "replicas" or settings.replicas is not None:
            check_count(name, getattr(settings, name), least)
    if (stall := settings.max_stall_seconds) is not None and not (
        isinstance(stall, int | float) and 1 <= stall < math.inf
    ):
        raise bad_value("max_stall_seconds", stall, "a number of seconds, 1 or more, or None")
    if settings.inline and (settings.address or settings.detached):
        other = "an address" if settings.address else "detached=True"
        raise ConfigurationError(f"connect() takes {other} or inline=True, not both.")
    if settings.namespace is not None and not settings.detached:
        raise ConfigurationError("namespace= is where drivers find detached actors, so it needs detached=True.")
    if settings.namespace is not None and not (isinstance(settings.namespace, str) and settings.namespace):
        raise bad_value("namespace", settings.namespace, "a name")


def _warn_of_unused(settings: Settings) -> None:
    for name in ("replicas", "wait_for_nodes", "unix_socket", "max_stall_seconds", "max_member_actors"):
        if settings.inline and getattr(settings, name) != getattr(Settings(), name):
            logger.warning("%s has no effect with inline=True, which starts no Ray actors.", name)


def disconnect(*, end_detached: bool = False) -> None:
    """Close resources, end the actors, and stop Ray if teamtape started it. This also happens at exit.

    Runs under way are interrupted, and wait for `recover()`. Detached actors stay and carry on, unless
    `end_detached=True`, which ends all those of the namespace, whoever started them.
    """
    with _lock("disconnect()"):
        if end_detached:
            _end_detached(_connected())
        if client := _clients.pop(os.getpid(), None):
            try:
                _close(client)
            finally:
                client.runtime.shut_down()
        sqlite_files.forget_all()


def _close(client: Client) -> None:
    # Inline, an async tool that blocks holds up the home loop, and it may be waiting for this very thread.
    responds = wait_at_most(_BLOCKED_SECONDS, asyncio.sleep(0))
    if not wait_at_most(_CLOSE_SECONDS if responds else 0, client.close()):
        logger.warning("disconnect() did not wait for resources to close: async code is blocking its event loop.")


def _end_detached(client: Client | None) -> None:
    if client is None or not client.settings.detached:
        raise ConfigurationError("To end detached actors, first connect(detached=True, namespace=...) to them.")
    from teamtape_actors.on_ray.runtime import RayRuntime

    assert isinstance(client.runtime, RayRuntime)
    client.runtime.end_detached()


def actor_processes() -> dict[str, int]:
    """The actors that this process has started, or all the detached ones of its namespace, with their process ids."""
    client = _connected()
    return wait(client.runtime.processes()) if client else {}


def _connected() -> Client | None:
    client = _clients.get(os.getpid())
    return client if client and client.runtime.is_alive() else None


def _open(settings: Settings) -> Client:
    runtime: Runtime
    if settings.inline:
        from teamtape_actors.inline import InlineRuntime

        runtime = InlineRuntime()
    else:
        from teamtape_actors.on_ray.runtime import RayRuntime

        runtime = RayRuntime(settings, _on_lost)
    client = _clients[os.getpid()] = Client(runtime, settings)
    _disconnect_at_exit()
    return client


def _connect_by_default() -> Client:
    with _lock("connect()"):
        if client := _connected():
            return client
        # A forked child runs inline if its parent did, and a Ray that has died is replaced by one like it.
        last = _clients.get(os.getpid()) or next(reversed(_clients.values()), None)
        is_kept = last and (last.settings.inline or last.is_lost)
        disconnect()
        return _open(last.settings if last and is_kept else Settings())


def _on_lost(error: ClusterError) -> None:
    logger.warning("%s", error)
    if client := _clients.get(os.getpid()):
        wait_at_most(_BLOCKED_SECONDS, client.lose(error))


async def current_client() -> Client:
    if client := _connected():
        return client
    if (starting := _starting.get(os.getpid())) is None or starting.done():
        starting = _starting[os.getpid()] = asyncio.ensure_future(call_user(_connect_by_default))
    return await asyncio.shield(starting)


async def ask_session_actor(request: SessionRequest[R]) -> R:
    """Requests that need no owner need no Ray either: the database arbitrates between session actors."""
    if client := _connected():
        with using(request.db):
            return await client.ask(request)
    actor = actor_class("session")()
    try:
        reply: R = await actor.handle(request, lambda notification: None)
        return reply
    finally:
        await actor.handle(Close(), lambda notification: None)


def temporary_db() -> SqliteDb:
    """It takes no lock, since the home loop calls it."""
    if (db := _temporary_dbs.get(pid := os.getpid())) is None:
        db = _temporary_dbs.setdefault(pid, SqliteDb(scratch_folder() / "tape.db"))
        _disconnect_at_exit()
    return db


def _disconnect_at_exit() -> None:
    """Registered anew, so that it runs before Ray's own shutdown, and before the temporary folder goes."""
    atexit.unregister(disconnect)
    atexit.register(disconnect)
