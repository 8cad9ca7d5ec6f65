"""Opening a location, and trying again while it is unavailable."""

import asyncio
import platform
import random
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import TypeVar

from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.location import Location
from teamtape.stores.sql import Connection, Unavailable

T = TypeVar("T")
Connect = Callable[[Location, bool], Awaitable[Connection | None]]


async def connect(location: Location, write: bool) -> Connection | None:
    """For reading, None if nothing has been stored there yet."""
    if location.kind == "postgres":
        require_asyncpg()
        from teamtape.stores.postgres import PostgresConnection

        return await PostgresConnection.open(location, write)
    from teamtape.stores.sqlite import SqliteConnection

    return await SqliteConnection.open(location, write)


def require_asyncpg() -> None:
    if find_spec("asyncpg") is None:
        raise ConfigurationError(
            f"PostgresDb needs asyncpg, which {platform.node()} lacks. Run: pip install 'teamtape[postgres]'"
        )


async def with_retries(location: Location, attempt: Callable[[], Awaitable[T]]) -> T:
    loop = asyncio.get_running_loop()
    give_up, pause = loop.time() + location.retry_seconds, 0.005
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if loop.time() >= give_up:
                raise Unavailable(
                    f"{error}, and still was after {location.retry_seconds:g} s. Everything acknowledged so far is "
                    "stored; once that is mended, go on with",
                    advice=Advice("continue_run() or recover().", "teamtape resume."),
                ) from None
        await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        pause = min(2 * pause, 0.5)
