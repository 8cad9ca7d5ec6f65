"""Keeping a SQLite file and its write-ahead log together.

SQLite finds the log by name, and applies it to whatever file has the database's name by then. So a writer notes in
`NAME-owner` which file the log belongs to, and takes the log away once that file has been moved or copied over.
"""

import os
import sqlite3
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from teamtape.schema.codec import Location
from teamtape.schema.errors import StorageError, TeamtapeError, logger

Change = Literal["moved", "overwritten", "log removed"]

# In the header of the -shm file: the log's salt, the frames copied to the database, and those that a checkpoint set
# out to copy. See https://sqlite.org/walformat.html.
_CHECKPOINT_MARKS = struct.Struct("=32x8s56xI28xI")
_opening = threading.Lock()


def inode(path: str | Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def replaced_error(path: str | Path) -> StorageError:
    what = "replaced" if os.path.exists(path) else "deleted or renamed"
    return StorageError(
        f"{path} was {what} while this process was using it. Nothing more was written to it. To go on with what is "
        "there now, make a new SqliteDb, or call teamtape.disconnect() first."
    )


def remove_foreign_log(path: Path) -> None:
    """Call this before opening the file. The log's writer may be dead, or may not have noticed yet."""
    log, owner = f"{path}-wal", Path(f"{path}-owner")
    try:
        database, noted_log = map(int, owner.read_text().split())
    except (OSError, ValueError):
        return
    if inode(log) is None:
        with suppress(OSError):
            owner.unlink()
    # After a copy of the whole folder neither inode matches, and the log is the file's own.
    elif inode(log) == noted_log and inode(path) != database:
        _remove_log(path, noted_log)


class WrittenFile:
    """The files behind a connection that writes."""

    def __init__(self, path: Path, table: str) -> None:
        self._path, self._log, self._table = path, f"{path}-wal", table
        self._inode, self._log_inode = inode(path), inode(self._log)
        self._shm = _shared_memory(f"{path}-shm")
        self._change: Change | None = None
        self._marks: tuple[bytes, int, int] | None = None
        self._stamp: tuple[int, int] | None = None
        self._content: object = None
        owner, note = Path(f"{path}-owner"), f"{self._inode} {self._log_inode}\n"
        with suppress(OSError):
            if not owner.exists() or owner.read_text() != note:
                owner.write_text(note)
        self.change()

    def change(self) -> Change | None:
        """What someone else has done to the files, if anything."""
        self._change = self._change or self._look()
        return self._change

    def _look(self) -> Change | None:
        marks = self._checkpoint_marks()
        try:
            status = os.stat(self._path)
        except OSError:
            return "moved"
        if status.st_ino != self._inode:
            return "moved"
        stamp = status.st_size, status.st_mtime_ns
        if (marks, stamp) != (self._marks, self._stamp):
            content = status.st_size, self._last_event()
            if marks != self._checkpoint_marks():
                marks = None
            # Only a checkpoint writes to the file itself, and every checkpoint changes the marks.
            if marks is not None and marks == self._marks and content != self._content:
                return "overwritten"
            self._marks, self._stamp, self._content = marks, stamp, content
        return None if inode(self._log) == self._log_inode else "log removed"

    def _checkpoint_marks(self) -> tuple[bytes, int, int] | None:
        """None while a checkpoint may be under way."""
        if self._shm is None:
            return None
        header = os.pread(self._shm.descriptor, _CHECKPOINT_MARKS.size, 0)
        if len(header) < _CHECKPOINT_MARKS.size:
            return None
        salt, copied, attempted = _CHECKPOINT_MARKS.unpack(header)
        return (salt, copied, attempted) if copied == attempted else None

    def _last_event(self) -> object:
        """Read without the log. It tells a copy over the file from a mere change of its time."""
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True)) as bare:
                return bare.execute(f"SELECT rowid, at FROM {self._table}_events ORDER BY 1 DESC LIMIT 1").fetchall()
        except sqlite3.Error:
            return None

    def has_log(self) -> bool:
        return _size(self._log) > 0

    def release_log(self) -> None:
        """Call this before closing the connection to a file that was moved or overwritten."""
        if self._change == "overwritten" and inode(self._log) == self._log_inode:
            # Closing would copy the log into the file, through a descriptor that outlasts its name.
            with suppress(OSError):
                os.truncate(self._log, 0)
        if self._log_inode is not None:
            _remove_log(self._path, self._log_inode)
            with suppress(OSError):
                if not (kept := _kept_log(self._path, self._log_inode)).stat().st_size:
                    kept.unlink()

    def closed(self) -> None:
        if inode(self._log) is None:
            with suppress(OSError):
                os.unlink(f"{self._path}-owner")


def _remove_log(path: Path, log_inode: int) -> None:
    log = f"{path}-wal"
    if inode(log) != log_inode:
        return
    try:
        with _locked(path.parent):
            if inode(log) != log_inode:  # Another process came first, and this is the new file's log.
                return
            Path(f"{path}-shm").unlink(missing_ok=True)
            if _size(log):
                os.replace(log, kept := _kept_log(path, log_inode))
                logger.warning("%s is not the file that its log was written for. The log is now %s.", path, kept)
            else:
                os.unlink(log)
            Path(f"{path}-owner").unlink(missing_ok=True)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StorageError(f"{log} belongs to an earlier {path.name}. Remove it: {error.strerror}.") from None


def _kept_log(path: Path, log_inode: int) -> Path:
    """A log that is not empty may hold the last commits of a file that was only renamed."""
    return Path(f"{path}-wal.{log_inode}")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":  # There, an open file cannot be replaced.
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class _SharedMemory:
    """A descriptor of a -shm file. Closing it drops every lock that this process holds on that file."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


_shared_memories: dict[tuple[int, int], _SharedMemory] = {}
"""Each is held until its file is deleted, which the last connection does."""


def _shared_memory(path: str) -> _SharedMemory | None:
    if sys.platform == "win32":
        return None
    for key, held in list(_shared_memories.items()):
        if not os.fstat(held.descriptor).st_nlink:
            _shared_memories.pop(key, None)
    try:
        status = os.stat(path)
        key = status.st_dev, status.st_ino
        with _opening:
            if key not in _shared_memories:
                _shared_memories[key] = _SharedMemory(path)
            return _shared_memories.get(key)
    except OSError:
        return None


# Which file each SqliteDb has run on, so that it does not carry on in another as if nothing had happened.
# By the location's id, since a new SqliteDb for the same path starts afresh.
_inodes: dict[int, tuple[int, "weakref.ref[Location]"]] = {}


def check_same_file(location: Location) -> None:
    if (used := _inodes.get(id(location))) and inode(location.target) != used[0]:
        raise replaced_error(location.target)


@contextmanager
def using(location: Location) -> Iterator[None]:
    check_same_file(location)
    try:
        yield
    except TeamtapeError:
        check_same_file(location)  # A run that has lost its file may fail in other ways first.
        raise
    key = id(location)
    if location.kind == "sqlite" and key not in _inodes and (found := inode(location.target)) is not None:
        _inodes[key] = found, weakref.ref(location, lambda _: _inodes.pop(key, None))


def forget_all() -> None:
    _inodes.clear()
