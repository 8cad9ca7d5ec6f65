"""The databases that users hold. They read by themselves, without Ray."""

import asyncio
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from teamtape.blocking import at_home, blocking
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.schema.codec import Location
from teamtape.schema.errors import ConfigurationError, StorageError, bad_value, check_id, nearest, refuse_unknown
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import RunOutput, Session, SessionInfo, SessionTurn
from teamtape.stores import archive, deletion, postgres_url, reading, rebuild
from teamtape.stores.connect import borrowed, require_asyncpg, waiting_since, with_retries
from teamtape.stores.evaluation_records import EvaluationInfo
from teamtape.stores.reading import no_session
from teamtape.stores.rows import LEASE_SECONDS, RunRow, SessionRow
from teamtape.stores.sql import EVERYTHING
from teamtape.stores.tapes import Tapes

T = TypeVar("T")


class Db:
    """A place for tapes. It holds no connection, so it is cheap to make and safe to share."""

    def __init__(self, kind: str, target: str, session_table: str, retry_seconds: float) -> None:
        if not isinstance(session_table, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,39}", session_table):
            raise ConfigurationError(
                f"session_table={session_table!r} cannot name tables. Use up to 40 ASCII letters, digits and "
                "underscores, not starting with a digit.",
                option="session_table",
            )
        if not isinstance(retry_seconds, int | float) or not 0 <= retry_seconds < math.inf:
            raise bad_value("retry_seconds", retry_seconds, "a number of seconds, 0 or more")
        self._location = Location(kind=kind, target=target, table=session_table.lower(), retry_seconds=retry_seconds)

    async def aget_session(
        self, session_id: str, session_type: object = None, *, user_id: str | None = None
    ) -> Session | None:
        """A whole session, or None. `session_type` is accepted as in agno; a session may hold runs of any kind."""
        check_id(session_id=session_id, user_id=user_id)
        return await transact(self, lambda tapes: reading.read_session(tapes, session_id, user_id), None)

    async def aget_sessions(
        self, *, user_id: str | None = None, limit: int = 100, offset: int = 0
    ) -> list[SessionInfo]:
        """Sessions without their runs, newest first."""
        check_id(user_id=user_id)
        _check_page(limit=limit, offset=offset)
        rows = await transact(self, lambda tapes: reading.find_sessions(tapes, user_id, offset, limit), None)
        return [reading.session_info(row) for row in rows or ()]

    async def aget_turns(
        self, session_id: str, *, user_id: str | None = None, limit: int | None = None, offset: int = 0
    ) -> list[SessionTurn]:
        """The conversation in order. A negative `offset` counts from the end."""
        check_id(session_id=session_id, user_id=user_id)
        _check_page(limit=limit or 0)
        return await transact(self, lambda tapes: reading.read_turns(tapes, session_id, user_id, offset, limit), [])

    async def aget_runs(
        self,
        *,
        status: RunStatus | str | None = None,
        user_id: str | None = None,
        name: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[RunOutput]:
        """The top-level runs of all sessions, newest first. `name` selects a team or agent."""
        check_id(user_id=user_id, name=name)
        _check_page(limit=limit, offset=offset)
        wanted = None if status is None else _status(status)

        async def read(tapes: Tapes) -> list[RunOutput]:
            rows = await reading.find_runs(tapes, offset, limit, wanted, user_id=user_id, name=name)
            return await reading.read_outputs(tapes, rows)

        return await transact(self, read, [])

    async def aget_run(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None
    ) -> RunOutput | None:
        """The top-level or member's run with this id, or None."""
        check_id(run_id=run_id, session_id=session_id, user_id=user_id)
        replay = await replay_run(self, run_id, session_id, user_id)
        return output_of(replay, replay.run(run_id)) if replay else None

    async def aexport_session(
        self, session_id: str, path: str | os.PathLike[str], *, user_id: str | None = None
    ) -> None:
        """Write a session to a JSON Lines file, with all that it needs of the sessions and runs it was forked from."""
        check_id(session_id=session_id, user_id=user_id)
        file = Path(path).expanduser()
        if self._location.kind == "sqlite" and str(file.resolve()) == self._location.target:
            raise StorageError(f"{file} is the database itself. Export to another file.")
        if not await transact(self, lambda tapes: archive.export_session(tapes, session_id, user_id, file), False):
            raise no_session(session_id)

    async def aimport_session(self, path: str | os.PathLike[str]) -> str:
        """Store an exported session, whole or not at all, and return its id. What is here already is left alone."""
        file = await asyncio.to_thread(archive.Reader, Path(path).expanduser())
        await _alone(self, lambda tapes: archive.import_session(tapes, file, time.time()), None)
        return file.header.session_id

    async def adelete_session(self, session_id: str, *, user_id: str | None = None, cascade: bool = False) -> bool:
        """Hide a session, end its runs, and erase all of it that no forked session, fork or evaluation refers to.

        `cascade=True` erases it whole, even after an earlier deletion, and deletes the sessions that refer to it.
        Returns False if there is no such session.
        """
        check_id(session_id=session_id, user_id=user_id)
        # Looked for by reading first, so that no database is made only to delete from it.
        if not await transact(self, lambda tapes: deletion.find(tapes, session_id, user_id, cascade), None):
            return False
        return await _erase(self, lambda tapes: deletion.delete_session(tapes, session_id, user_id, cascade))

    async def aget_evaluations(self, *, limit: int = 100, offset: int = 0) -> list[EvaluationInfo]:
        """Evaluations with their scores and spend, newest first. `load_evaluation` opens one."""
        from teamtape.stores.evaluations import list_evaluations  # It imports this module.

        _check_page(limit=limit, offset=offset)
        return await list_evaluations(self, limit=limit, offset=offset)

    async def adelete_evaluation(self, name: str) -> bool:
        """Erase an evaluation and its runs. Those that another evaluation or a fork needs stay until that is deleted.

        Returns False if there is no such evaluation. Raises `SessionBusyError` while one of its runs is under way.
        """
        check_id(name="" if name is None else name)
        if not await transact(self, lambda tapes: deletion.find_evaluation(tapes.connection, name), None):
            return False
        return await _erase(self, lambda tapes: deletion.delete_evaluation(tapes.connection, name))

    async def arebuild_indexes(self) -> None:
        """Rebuild the indexes of sessions, runs, turns, budgets and replies from the events. Writers wait."""
        if await transact(self, lambda tapes: tapes.connection.fetch("SELECT 1"), []):
            await _alone(self, lambda tapes: rebuild.rebuild_indexes(tapes.connection, time.time()), None)

    export_session = blocking(aexport_session)
    import_session = blocking(aimport_session)
    delete_session = blocking(adelete_session)
    delete_evaluation = blocking(adelete_evaluation)
    rebuild_indexes = blocking(arebuild_indexes)
    get_session = blocking(aget_session)
    get_sessions = blocking(aget_sessions)
    get_turns = blocking(aget_turns)
    get_runs = blocking(aget_runs)
    get_run = blocking(aget_run)
    get_evaluations = blocking(aget_evaluations)


class SqliteDb(Db):
    """A tape in a SQLite file. Missing folders are made on the first write.

    `session_table` is the prefix of the tables' names, so that one file can hold separate tapes.
    A locked file or a full disk is tried again for `retry_seconds`.
    """

    def __init__(
        self,
        db_file: str | os.PathLike[str] = "teamtape.db",
        *,
        session_table: str = "teamtape",
        retry_seconds: float = 30,
        **unknown: Any,
    ) -> None:
        refuse_unknown("SqliteDb", unknown, ["db_file", "session_table", "retry_seconds"])
        if not isinstance(db_file, str | os.PathLike) or str(db_file) in ("", ":memory:") or "\0" in str(db_file):
            raise ConfigurationError(
                f"db_file={db_file!r} is not the path of a file, which several processes must reach. "
                "For a temporary tape, leave db= out."
            )
        # Made absolute now, since the session actor has a working folder of its own.
        self.db_file = Path(db_file).expanduser().resolve()
        super().__init__("sqlite", str(self.db_file), session_table, retry_seconds)

    def __repr__(self) -> str:
        return f"SqliteDb({str(self.db_file)!r}, session_table={self._location.table!r})"


class PostgresDb(Db):
    """A tape in a PostgreSQL database, which every node of a cluster can reach. Needs `teamtape[postgres]`.

    `session_table` is the prefix of the tables' names. They are made on the first write.
    A server that is restarting or out of reach is tried again for `retry_seconds`.
    """

    def __init__(
        self, db_url: str, *, session_table: str = "teamtape", retry_seconds: float = 30, **unknown: Any
    ) -> None:
        refuse_unknown("PostgresDb", unknown, ["db_url", "session_table", "retry_seconds"])
        require_asyncpg()
        super().__init__("postgres", postgres_url.checked(db_url), session_table, retry_seconds)

    def __repr__(self) -> str:
        return f"PostgresDb({postgres_url.shown(self._location.target)!r}, session_table={self._location.table!r})"


def _status(status: RunStatus | str) -> RunStatus:
    name = str(status).lower()
    if name not in RunStatus.__members__:
        raise ValueError(f"There is no status {status!r}. {nearest(name, RunStatus.__members__)}")
    return RunStatus[name]


def _check_page(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int) or not 0 <= number < 2**62:
            raise ValueError(f"{name}={number!r} must be a whole number, 0 or more.")


def location_of(db: Db) -> Location:
    return db._location


async def transact(
    db: Db, work: Callable[[Tapes], Awaitable[T]], empty: T, write: bool = False, locks: Iterable[str] = ()
) -> T:
    """Do the work in one transaction. A read gives `empty` if nothing has been stored yet."""

    async def attempt() -> T:
        async with borrowed(db._location, write) as connection:
            if connection is None:
                return empty
            await connection.begin(write, locks)
            result = await work(tapes := Tapes(connection))
            await tapes.flush()
            await connection.commit()
            return result

    attempts = with_retries(db._location, attempt, waiting_since(db._location, write))
    return await (attempts if db._location.kind == "sqlite" else at_home(attempts))


async def _alone(db: Db, work: Callable[[Tapes], Awaitable[T]], empty: T) -> T:
    """Work that follows references between sessions, which no other writer may add to meanwhile."""
    return await transact(db, work, empty, write=True, locks=[EVERYTHING])


async def _erase(db: Db, work: Callable[[Tapes], Awaitable[bool]]) -> bool:
    deleted = await _alone(db, work, False)
    if db._location.kind == "sqlite":
        # The log holds copies of the erased rows. If a reader is in the way, the last connection empties it.
        with suppress(StorageError):
            async with borrowed(db._location, write=True) as connection:
                assert connection is not None
                await connection.fetch("PRAGMA busy_timeout=1000")
                await connection.empty_log()
    return deleted


async def replay_run(db: Db, run_id: str, session_id: str | None, user_id: str | None) -> ReplayedRuns | None:
    return await transact(db, lambda tapes: reading.read_replay(tapes, run_id, session_id, user_id), None)


async def find_running(db: Db, name: str, limit: int) -> list[tuple[SessionRow, RunRow]]:
    return await transact(db, lambda tapes: reading.find_runs(tapes, 0, limit, RunStatus.running, name=name), [])


async def find_abandoned(db: Db, name: str, limit: int = 10_000) -> list[tuple[str, str]]:
    return await transact(db, lambda tapes: reading.find_abandoned(tapes, name, time.time() - LEASE_SECONDS, limit), [])
