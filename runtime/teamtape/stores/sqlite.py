"""A connection to a SQLite file."""

import asyncio
import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiosqlite

from teamtape.schema.errors import StorageError
from teamtape.schema.events import FORMAT_VERSION
from teamtape.schema.location import Location
from teamtape.stores import formats
from teamtape.stores.sql import Connection, Unavailable, Values
from teamtape.stores.sqlite_files import WrittenFile, remove_foreign_log, replaced_error

_APPLICATION_ID = int.from_bytes(b"Tape")
_LOCK_WAIT_SECONDS = 1.0
_LOCK_POLL_SECONDS = 0.002


class SqliteConnection(Connection):
    idle_check_seconds = 0.05

    def __init__(self, location: Location) -> None:
        self._path, self._table = Path(location.target), location.table
        self._lock_wait = min(_LOCK_WAIT_SECONDS, location.retry_seconds)
        self._file: WrittenFile | None = None
        self._connected = self._direct = False
        self._format = 0

    async def open(self, write: bool) -> bool:
        if self._path.is_dir():
            raise StorageError(f"{self._path} is a folder. Give the path of a file.")
        remove_foreign_log(self._path)
        # Looked at through a read-only connection first, so that a file we refuse is left as it was.
        if self._path.exists():
            # SQLite reads a WAL database through a helper file, which a read-only folder cannot take.
            sealed = not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists()
            await self._connect("immutable=1" if sealed else "mode=ro")
            self._format = await self.read_format()
        if write:
            await self.close()
            self._make_writable()
            await self._connect("mode=rwc")
            for pragma in ("synchronous=FULL", "secure_delete=ON", "journal_mode=WAL"):
                await self.fetch(f"PRAGMA {pragma}")
            await self.prepare_to_write()
            self._file = WrittenFile(self._path, self._table)
        return write or self._format > 0

    async def _connect(self, mode: str) -> None:
        def connector() -> sqlite3.Connection:
            address = f"{self._path.as_uri()}?{mode}"
            self._raw = sqlite3.connect(
                address, self._lock_wait, uri=True, isolation_level=None, check_same_thread=False
            )
            return self._raw

        try:
            self._db = await aiosqlite.Connection(connector, iter_chunk_size=64)
        except sqlite3.Error as error:
            raise self._explained(error) from None
        self._connected = True

    async def read_format(self) -> int:
        [(application, newest, tables, has_tape, has_format)] = await self.fetch(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master),
                (SELECT count(*) FROM sqlite_master WHERE name = '{t}_events' COLLATE NOCASE),
                (SELECT count(*) FROM sqlite_master WHERE name = '{t}_format')
            FROM pragma_application_id, pragma_user_version"""
        )
        if application != _APPLICATION_ID and (application or tables):
            raise StorageError(f"{self._path} is another program's database. Choose another file.")
        formats.refuse_newer(self._path, newest)  # The file's number is that of the newest of its tapes.
        if has_tape and has_format:
            return int((await self.fetch("SELECT version FROM {t}_format"))[0][0])
        return 1 if has_tape else 0

    async def prepare_to_write(self) -> None:
        if self._format < FORMAT_VERSION:
            marks = f"PRAGMA application_id={_APPLICATION_ID}", f"PRAGMA user_version={FORMAT_VERSION}"
            await formats.upgrade(self, "sqlite", *marks)
            self._format = FORMAT_VERSION

    async def has_table(self, name: str) -> bool:
        return bool(await self.fetch("SELECT 1 FROM sqlite_master WHERE name = ?", [f"{self._table}_{name}"]))

    def _make_writable(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot make the folder for {self._path}: {error.strerror}.") from None
        # The mode is checked too, since root may write to a file that was marked read-only.
        if self._path.exists() and not (os.access(self._path, os.W_OK) and self._path.stat().st_mode & 0o222):
            raise StorageError(f"{self._path} is read-only. Make it writable, or choose another file.")

    async def begin(self, write: bool, locks: Iterable[str] = ()) -> None:
        give_up = asyncio.get_running_loop().time() + (self._lock_wait if self._direct else 0)
        while True:
            try:
                await self.fetch("BEGIN IMMEDIATE" if write else "BEGIN")
                return
            except Unavailable:
                if asyncio.get_running_loop().time() >= give_up:
                    raise
            await asyncio.sleep(_LOCK_POLL_SECONDS)

    async def go_direct(self) -> None:
        """For the session actor, whose statements take less time than handing each to a thread would.

        Only commits, which wait for the disk, still go there. Locks are waited for in `begin`.
        """
        await self.fetch("PRAGMA busy_timeout=0")
        self._direct = True

    async def fetch(self, statement: str, values: Values = ()) -> list[Any]:
        try:
            if self._direct:
                return self._raw.execute(statement.replace("{t}", self._table), values).fetchall()
            return list(await self._db.execute_fetchall(statement.replace("{t}", self._table), values))
        except sqlite3.Error as error:
            raise self._explained(error) from None

    async def execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        try:
            if self._direct:
                self._raw.executemany(statement.replace("{t}", self._table), rows)
            else:
                await self._db.executemany(statement.replace("{t}", self._table), rows)
        except sqlite3.Error as error:
            raise self._explained(error) from None

    async def commit(self) -> None:
        if self.is_replaced():
            raise replaced_error(self._path)
        try:
            await self._db.commit()
        except sqlite3.Error as error:
            raise self._explained(error) from None
        if self._file:
            self._file.change()  # A commit may start the log again, or copy it into the file.

    async def empty_log(self) -> None:
        if self._file and self._file.has_log() and self.is_current():
            await self._checkpoint()
            self._file.change()

    async def _checkpoint(self) -> None:
        with suppress(sqlite3.Error):
            await self._db.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")

    async def close(self) -> None:
        file, self._file = self._file, None
        change = file and file.change()
        if change == "moved":
            # SQLite would leave the log behind. Its commits belong in the old file, whatever that is called now.
            with suppress(sqlite3.Error):
                await self._db.rollback()
            await self._checkpoint()
        if file and change in ("moved", "overwritten"):
            with suppress(StorageError):  # Whoever opens the file next is told.
                file.release_log()
        if self._connected:
            self._connected = False
            with suppress(sqlite3.Error):
                await self._db.close()
        if file:
            file.closed()

    def is_current(self) -> bool:
        return self._file is not None and self._file.change() is None

    def is_replaced(self) -> bool:
        return self._file is not None and self._file.change() in ("moved", "overwritten")

    def _explained(self, error: sqlite3.Error) -> StorageError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
            return Unavailable(f"{self._path} is locked by another connection")
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return Unavailable(f"{self._path} cannot be written; its disk may be full ({error})")
        problems = {
            sqlite3.SQLITE_NOTADB: "is not a SQLite database. Choose another file.",
            sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup, or try sqlite3's .recover on a copy.",
            sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or choose another file.",
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the permissions of the file and its folder.",
        }
        return StorageError(f"{self._path} {problems.get(code, f'cannot be used: {error}.')}")
