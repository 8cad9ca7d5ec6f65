"""Getting a connection to a location, and trying again while it is unavailable."""

import asyncio
import os
import platform
import random
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TypeVar

from teamtape.schema.codec import Location
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.stores import formats, sqlite_files
from teamtape.stores.sql import Connection, Unavailable

T = TypeVar("T")
Connect = Callable[[Location, bool], Awaitable[Connection | None]]

_MOST_CONNECTIONS = 4
_MOST_FILE_CONNECTIONS = 8
_IDLE_SECONDS = 2


async def connect(location: Location, write: bool) -> Connection | None:
    """For reading, None if nothing has been stored there yet."""
    connection: Connection
    if location.kind == "postgres":
        require_asyncpg()
        from teamtape.stores.postgres import PostgresConnection

        connection = PostgresConnection(location)
    else:
        from teamtape.stores.sqlite import SqliteConnection

        connection = SqliteConnection(location)
    ready = False
    try:
        ready = await connection.open(write)
    finally:
        if not ready:
            await connection.close()
    return connection if ready else None


def require_asyncpg() -> None:
    if find_spec("asyncpg") is None:
        raise ConfigurationError(
            f"PostgresDb needs asyncpg, which {platform.node()} lacks. Run: pip install 'teamtape[postgres]'"
        )


async def with_retries(
    location: Location, attempt: Callable[[], Awaitable[T]], since: Callable[[], float] | None = None
) -> T:
    """`since` gives the time, on the loop's clock, from which the wait counts, if that is not now."""
    loop = asyncio.get_running_loop()
    began, pause = loop.time(), 0.005
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if loop.time() >= (since() if since else began) + location.retry_seconds:
                raise Unavailable(
                    f"{error}, and still was after {location.retry_seconds:g} s. Everything acknowledged so far is "
                    "stored; once that is mended, go on with",
                    advice=Advice("continue_run() or recover().", "teamtape resume."),
                ) from None
        await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        pause = min(2 * pause, 0.5)


class _Pool:
    """Bounds the connections to one database. A server's are kept, since opening one costs more than most reads."""

    def __init__(self, size: int) -> None:
        self._places = asyncio.Semaphore(size)
        self._failure: Unavailable | None = None
        self.moved_at = 0.0
        self.idle: dict[Connection, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Those in the queue share a failure, or else each would wait for its own, one after the other."""
        known = self._failure
        async with self._places:
            if self._failure and self._failure is not known:
                raise Unavailable(str(self._failure))
            try:
                yield
                self.moved_at = asyncio.get_running_loop().time()
            except Unavailable as error:
                self._failure = Unavailable(str(error))
                raise

    def take(self) -> Connection | None:
        while self.idle:
            connection, closing = self.idle.popitem()
            closing.cancel()
            if connection.is_current():
                return connection
        return None

    def put(self, connection: Connection) -> None:
        self.idle[connection] = asyncio.create_task(self._close_later(connection))

    async def _close_later(self, connection: Connection) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        del self.idle[connection]
        await connection.close()


# Keyed by process, since a forked child must not use its parent's sockets.
_pools: dict[tuple[int, Location], _Pool] = {}
_file_pools: "weakref.WeakValueDictionary[tuple[object, Location, bool], _Pool]" = weakref.WeakValueDictionary()


def _file_pool(location: Location, write: bool) -> _Pool:
    """A file has one writer at a time, and its lock is not fair. So this process's writers queue here."""
    places = _Pool(1 if write else _MOST_FILE_CONNECTIONS)
    return _file_pools.setdefault((asyncio.get_running_loop(), location, write), places)


def waiting_since(location: Location, write: bool) -> Callable[[], float] | None:
    """For `with_retries`. A queue that moves is no fault of the database's."""
    if location.kind != "sqlite":
        return None
    pool, began = _file_pool(location, write), asyncio.get_running_loop().time()
    return lambda: max(began, pool.moved_at)


@asynccontextmanager
async def borrowed(location: Location, write: bool) -> AsyncIterator[Connection | None]:
    """Use a server's on the home loop only, since a connection belongs to the loop that opened it."""
    if location.kind == "sqlite":
        sqlite_files.check_same_file(location)
        async with _file_pool(location, write).place():
            connection = await connect(location, write)
            try:
                yield connection
            finally:
                if connection:
                    await connection.close()
        return
    pool = _pools.setdefault((os.getpid(), location), _Pool(_MOST_CONNECTIONS))
    async with pool.place():
        connection = pool.take() or await connect(location, write)
        try:
            if connection and write:
                await formats.upgrade(connection)  # It may have been opened for reading.
            yield connection
        except BaseException:
            if connection:
                await connection.close()
            raise
        if connection:
            pool.put(connection)
