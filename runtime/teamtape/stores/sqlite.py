"""A connection to a SQLite file."""

import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiosqlite

from teamtape import descriptors
from teamtape.schema.codec import Location
from teamtape.schema.errors import StorageError
from teamtape.stores import formats
from teamtape.stores.sql import Connection, Unavailable, Values
from teamtape.stores.sqlite_files import WrittenFile, remove_foreign_log, replaced_error

_LOCK_WAIT_SECONDS = 1.0
_LOCK_POLL_SECONDS = 0.002
_PROBLEMS = {
    sqlite3.SQLITE_NOTADB: "is not a SQLite database. Choose another file.",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup, or try sqlite3's .recover on a copy.",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or choose another file.",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the permissions of the file and its folder.",
}


_open: dict[int, Path] = {}
_inherited: set[Path] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.update(_open.values()))


class _Deferring(sqlite3.Connection):
    """It lives on aiosqlite's thread. A trip there costs more than most statements do, so `BEGIN` and writes wait in
    `deferred`, and go along with the next query or the commit. That takes a transaction from about nine trips to two.
    """

    deferred: deque[tuple[str, Sequence[Values] | None]]
    lock_wait: float

    def execute(self, statement: str, values: Any = (), /) -> sqlite3.Cursor:
        self._catch_up()
        return super().execute(statement, values)

    def commit(self) -> None:
        self._catch_up()
        super().commit()

    def rollback(self) -> None:
        self.deferred.clear()
        super().rollback()

    def _catch_up(self) -> None:
        while self.deferred:
            statement, rows = self.deferred[0]
            if rows is None:
                self._begin(statement)
            else:
                self.executemany(statement, rows)
            self.deferred.popleft()  # Only now, so that nothing is committed after one that failed.

    def _begin(self, statement: str) -> None:
        # SQLite's own waiting backs off to 100 ms, which would leave a busy writer in another process the lock.
        give_up = time.monotonic() + self.lock_wait
        while not self.in_transaction:
            try:
                super().execute(statement)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() >= give_up:
                    raise
                time.sleep(_LOCK_POLL_SECONDS)


class SqliteConnection(Connection):
    kind = "sqlite"
    idle_check_seconds = 0.05

    def __init__(self, location: Location) -> None:
        self._path, self._table = Path(location.target), location.table
        self._lock_wait = min(_LOCK_WAIT_SECONDS, location.retry_seconds)
        self._file: WrittenFile | None = None
        self._deferred: deque[tuple[str, Sequence[Values] | None]] = deque()
        self._connected = False

    async def open(self, write: bool) -> bool:
        if self._path.is_dir():
            raise StorageError(f"{self._path} is a folder. Give the path of a file.")
        if self._path in _inherited:
            # https://sqlite.org/howtocorrupt.html#carrying_an_open_database_connection_across_a_fork_
            raise StorageError(
                f"{self._path} was open when this process was forked, and SQLite could damage it if it were used here. "
                "Call teamtape.disconnect() before forking, or start processes with "
                "multiprocessing.get_context('spawn')."
            )
        remove_foreign_log(self._path)
        # Looked at through a read-only connection first, so that a file we refuse is left as it was.
        if self._path.exists():
            # SQLite reads a WAL database through a helper file, which a read-only folder cannot take.
            sealed = not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists()
            await self._connect("immutable=1" if sealed else "mode=ro")
            self.format = await self.read_format()
        if write:
            await self.close()
            self._make_writable()
            await self._connect("mode=rwc")
            for pragma in ("synchronous=FULL", "secure_delete=ON", "journal_mode=WAL"):
                await self.fetch(f"PRAGMA {pragma}")
            await formats.upgrade(self)
            await self.fetch("PRAGMA busy_timeout=0")
            self._file = WrittenFile(self._path, self._table)
        return write or self.format > 0

    async def _connect(self, mode: str) -> None:
        class Bound(_Deferring):
            deferred, lock_wait = self._deferred, self._lock_wait

        address = f"{self._path.as_uri()}?{mode}"
        with self._explaining():
            self._db = await aiosqlite.connect(
                address, timeout=self._lock_wait, uri=True, isolation_level=None, factory=Bound
            )
        self._connected = True
        _open[id(self)] = self._path

    async def read_format(self) -> int:
        [(application, newest, tables, has_tape, has_format)] = await self.fetch(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master),
                (SELECT count(*) FROM sqlite_master WHERE name = '{t}_events' COLLATE NOCASE),
                (SELECT count(*) FROM sqlite_master WHERE name = '{t}_format')
            FROM pragma_application_id, pragma_user_version"""
        )
        if application != formats.APPLICATION_ID and (application or tables):
            raise StorageError(f"{self._path} is another program's database. Choose another file.")
        formats.refuse_newer(self._path, newest)  # The file's number is that of the newest of its tapes.
        if has_tape and has_format:
            return int((await self.fetch("SELECT version FROM {t}_format"))[0][0])
        return 1 if has_tape else 0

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
        self._deferred.append(("BEGIN IMMEDIATE" if write else "BEGIN", None))

    async def fetch(self, statement: str, values: Values = ()) -> list[Any]:
        with self._explaining():
            return list(await self._db.execute_fetchall(statement.replace("{t}", self._table), values))

    async def execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        self._deferred.append((statement.replace("{t}", self._table), rows))

    async def commit(self) -> None:
        if self.is_replaced():
            raise replaced_error(self._path)
        with self._explaining():
            await self._db.commit()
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
            _open.pop(id(self), None)
        if file:
            file.closed()

    def is_current(self) -> bool:
        return self._file is not None and self._file.change() is None

    def is_replaced(self) -> bool:
        return self._file is not None and self._file.change() in ("moved", "overwritten")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
                raise Unavailable(f"{self._path} is locked by another connection") from None
            if code == sqlite3.SQLITE_CANTOPEN and (words := descriptors.exhausted()):
                raise Unavailable(f"{self._path} cannot be opened: {words}") from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Unavailable(f"{self._path} cannot be written; its disk may be full ({error})") from None
            raise StorageError(f"{self._path} {_PROBLEMS.get(code, f'cannot be used: {error}.')}") from None
