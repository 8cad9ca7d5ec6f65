"""A connection to a PostgreSQL database."""

import asyncio
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import asyncpg

from teamtape.schema.codec import Location
from teamtape.schema.errors import StorageError
from teamtape.stores import formats, postgres_url
from teamtape.stores.sql import EVERYTHING, Connection, Unavailable, Values

_CONNECT_SECONDS = 10
_STATEMENT_SECONDS = 60
_LEAST_PATIENCE = 2
_LOCK_WAIT_SECONDS = 5
# A writer whose machine has vanished would hold its locks until TCP notices, which takes hours.
_SILENT_WRITER_SECONDS = 20
# By the start of the SQLSTATE: connection lost, rolled back, out of resources, locked, shutting down, silent too long.
_PASSING = ("08", "40", "53", "55P03", "57", "25P03")
_LIST = re.compile(r"IN \(\?(?:,\?)*\)")
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)


_pooled: set[str] = set()


class PostgresConnection(Connection):
    kind = "postgres"

    def __init__(self, location: Location) -> None:
        self._location, self._table = location, location.table
        self._name = f"PostgreSQL at {postgres_url.shown(location.target)}"
        self._connected = False
        self._address, timeout = postgres_url.for_asyncpg(location.target)
        self._patience = max(_LEAST_PATIENCE, location.retry_seconds / 2)
        self._connect_seconds = timeout or min(_CONNECT_SECONDS, 2 * self._patience)
        self._statements = 0
        """Odd while one is under way."""
        self._watching: asyncio.Task[None] | None = None

    async def _connect(self, timeout: float) -> asyncpg.Connection:
        return await asyncpg.connect(
            self._address,
            timeout=timeout,
            command_timeout=max(_STATEMENT_SECONDS, self._location.retry_seconds),
            # Behind a pooler, the next transaction may get a server connection that lacks the prepared statement.
            statement_cache_size=0 if self._address in _pooled else 100,
            server_settings=None if "application_name=" in self._address else {"application_name": "teamtape"},
        )

    async def _watch(self) -> None:
        """A slow statement and a server that has frozen, or failed over, look alike. A second connection can tell."""
        while True:
            seen = self._statements
            await asyncio.sleep(self._patience / 2)
            await asyncio.sleep(self._patience / 2 if seen % 2 and seen == self._statements else 0)
            if seen % 2 and seen == self._statements and not await self._is_served() and seen == self._statements:
                self._db.terminate()
                return

    async def _is_served(self) -> bool:
        ours = "" if self._address in _pooled else f"FROM pg_stat_activity WHERE pid = {self._db.get_server_pid()}"
        try:
            async with asyncio.timeout(self._patience):
                other = await self._connect(self._patience)
                try:
                    return await other.execute(f"SELECT 1 {ours}") == "SELECT 1"
                finally:
                    other.terminate()
        except _FAILURES as error:
            return isinstance(error, asyncpg.PostgresError)  # Such as too many connections, which is an answer.

    async def open(self, write: bool) -> bool:
        try:
            with self._explaining():
                was_pooled = self._address in _pooled
                self._db, self._connected = await self._connect(self._connect_seconds), True
                # PgBouncer makes up the process id that it gives its clients.
                is_own = f"SELECT 1 WHERE pg_backend_pid() = {self._db.get_server_pid()}"
                if not was_pooled and await self._db.execute(is_own, timeout=2 * self._patience) != "SELECT 1":
                    _pooled.add(self._address)
                    self._db.terminate()
                    self._db = await self._connect(self._connect_seconds)
        except ValueError as error:
            raise StorageError(f"{self._name} cannot be used: {self._said(error)}. Check db_url.") from None
        self._watching = asyncio.create_task(self._watch())
        self.format = await self.read_format()
        if write:
            await formats.upgrade(self)
        return self.format > 0

    async def read_format(self) -> int:
        ours = ("format", "events", "texts", "leases", "sessions", "runs", "turns")
        names = [f"{self._table}_{name}" for name in ours]
        statement = "SELECT relname FROM pg_class WHERE relname = ANY(?) AND pg_table_is_visible(oid) ORDER BY 1"
        found = [name for (name,) in await self.fetch(statement, [names])]
        if found and names[0] not in found:
            raise StorageError(f"{self._name} has another program's table {found[0]}. Choose another session_table.")
        version: int = (await self.fetch("SELECT version FROM {t}_format"))[0][0] if found else 0
        formats.refuse_newer(self._name, version)
        return version

    async def has_table(self, name: str) -> bool:
        return bool(await self.fetch("SELECT 1 WHERE to_regclass(?) IS NOT NULL", [f"{self._table}_{name}"]))

    async def begin(self, write: bool, locks: Iterable[str] = ()) -> None:
        if not write:
            return await self._run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        names, whole = set(locks), self._lock_number(EVERYTHING)
        # In one order for everybody, so that two writers never hold what the other waits for.
        numbers = ",".join(map(str, sorted(map(self._lock_number, names - {EVERYTHING}))))
        wait = max(0.05, min(_LOCK_WAIT_SECONDS, self._location.retry_seconds))
        return await self._run(
            # Each statement must see what the lock's last holder wrote, whatever the server's default is.
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL lock_timeout = {round(wait * 1000)}",
            f"SET LOCAL idle_in_transaction_session_timeout = {_SILENT_WRITER_SECONDS * 1000}",
            f"SELECT pg_advisory_xact_lock{'' if EVERYTHING in names else '_shared'}({whole})",
            f"SELECT count(pg_advisory_xact_lock(number)) FROM unnest('{{{numbers}}}'::bigint[]) number",
        )

    def _lock_number(self, name: str) -> int:
        return int.from_bytes(hashlib.blake2b(f"{self._table} {name}".encode(), digest_size=8).digest()) >> 1

    async def _run(self, *statements: str) -> None:
        """Statements without values travel together."""
        with self._explaining():
            await self._db.execute(";".join(statements))

    async def fetch(self, statement: str, values: Values = ()) -> list[Any]:
        if found := _LIST.search(statement):
            # As one array, so that lists of any length share a prepared statement.
            start, length = statement.count("?", 0, found.start()), found[0].count("?")
            statement = f"{statement[: found.start()]}= ANY(?){statement[found.end() :]}"
            values = [*values[:start], values[start : start + length], *values[start + length :]]
        with self._explaining():
            return await self._db.fetch(_translated(statement, self._table), *values)

    async def execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        if rows:
            with self._explaining():
                await self._db.executemany(_translated(statement, self._table), rows)

    async def commit(self) -> None:
        await self._run("COMMIT")

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        if not self._connected:
            return
        try:
            with suppress(*_FAILURES):
                await self._db.close(timeout=1)
        finally:
            self._db.terminate()

    def is_current(self) -> bool:
        return not self._db.is_closed()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        self._statements += 1
        try:
            yield
        except _FAILURES as error:
            code, said = getattr(error, "sqlstate", None) or "", self._said(error)
            if code == "55P03":
                raise Unavailable(f"{self._name} is locked by another connection") from None
            lost = not code and not isinstance(error, ValueError)
            if lost or code.startswith(_PASSING):
                raise Unavailable(f"{self._name} is unavailable ({said})") from None
            if code.startswith(("28", "3D")):
                raise StorageError(f"{self._name} refused the connection: {said}. Check db_url.") from None
            raise StorageError(f"{self._name} cannot be used: {said}.") from None
        finally:
            self._statements += 1

    def _said(self, error: Exception) -> str:
        text = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        for password in postgres_url.passwords(self._location.target):
            text = text.replace(password, "[secret]")
        return text


@lru_cache(maxsize=512)
def _translated(statement: str, table: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement.replace("{t}", table))
