"""A lock between processes, as a lease that its holder renews."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from teamtape.schema.errors import StorageError
from teamtape.stores.db import Db, transact
from teamtape.stores.rows import LEASE_SECONDS
from teamtape.stores.tapes import Tapes

_RENEW_SECONDS = LEASE_SECONDS / 5
_POLL_SECONDS = 0.2


@asynccontextmanager
async def holding(db: Db, name: str) -> AsyncIterator[None]:
    """Wait until no living process holds the name. One that died holds it until its lease ends."""
    owner = f"{name} {secrets.token_hex(6)}"

    async def take(tapes: Tapes) -> bool:
        statement = "SELECT 1 FROM {t}_leases WHERE substr(owner, 1, ?) = ? AND owner <> ? AND renewed_at > ?"
        if await tapes.connection.fetch(statement, [len(name) + 1, f"{name} ", owner, time.time() - LEASE_SECONDS]):
            return False
        tapes.renew(owner, time.time())
        return True

    async def renew() -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(StorageError):  # The holder's own writes report that.
                await transact(db, take, False, write=True, locks=[name])

    while not await transact(db, take, False, write=True, locks=[name]):
        await asyncio.sleep(_POLL_SECONDS)
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])
        release = "DELETE FROM {t}_leases WHERE owner = ?"
        with suppress(StorageError):
            await transact(db, lambda tapes: tapes.connection.fetch(release, [owner]), None, write=True)
