"""Readers' connections to a database server. Opening one costs more than most reads, and a server takes few."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from teamtape.schema.location import Location
from teamtape.stores.connect import connect
from teamtape.stores.sql import Connection

_MOST_CONNECTIONS = 4
_IDLE_SECONDS = 2


class _Pool:
    def __init__(self) -> None:
        self.places = asyncio.Semaphore(_MOST_CONNECTIONS)
        self.idle: dict[Connection, asyncio.Task[None]] = {}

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


@asynccontextmanager
async def borrowed(location: Location, write: bool) -> AsyncIterator[Connection | None]:
    """Use it on the home loop only, since a connection belongs to the loop that opened it."""
    pool = _pools.setdefault((os.getpid(), location), _Pool())
    async with pool.places:
        connection = pool.take() or await connect(location, write)
        try:
            yield connection
        except BaseException:
            if connection:
                await connection.close()
            raise
        if connection:
            pool.put(connection)
