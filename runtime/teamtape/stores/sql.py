"""What the store needs from a database, and the tables that it keeps there."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from teamtape.schema.errors import StorageError

Values = Sequence[Any]

EVERYTHING = "everything"
"""The lock that keeps all other writers out."""


class Unavailable(StorageError):
    """The database is locked, full or out of reach. Trying again may help."""


class Connection(Protocol):
    """Statements use `?` for values, and `{t}` for the prefix of the tables' names."""

    async def begin(self, write: bool, locks: Iterable[str] = ()) -> None:
        """Start a transaction. Writers that share a lock's name run one after the other."""

    async def fetch(self, statement: str, values: Values = ()) -> list[Any]: ...

    async def execute_many(self, statement: str, rows: Sequence[Values]) -> None: ...

    async def commit(self) -> None: ...

    async def close(self) -> None:
        """Close, which rolls back an open transaction."""

    def is_current(self) -> bool:
        """False once the database that was opened is no longer the one at its location."""


# `events` and `texts` are the tape. `leases` says who is alive. The rest are indexes, derived from events.
# A run is known to its session by `top`, the position of its first event; 0 marks the session's own events.
TABLES = (
    """CREATE TABLE IF NOT EXISTS {t}_events (
        session BIGINT NOT NULL, top BIGINT NOT NULL, position BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL, path TEXT NOT NULL, data {bytes} NOT NULL)""",
    "CREATE UNIQUE INDEX IF NOT EXISTS {t}_events_by_run ON {t}_events (session, top, position)",
    "CREATE TABLE IF NOT EXISTS {t}_texts (digest TEXT PRIMARY KEY, uses BIGINT NOT NULL, body {bytes} NOT NULL)",
    "CREATE TABLE IF NOT EXISTS {t}_leases (owner TEXT PRIMARY KEY, renewed_at DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {t}_sessions (
        key {key} PRIMARY KEY, session_id TEXT UNIQUE, user_id TEXT, parent BIGINT,
        created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
        position BIGINT NOT NULL, turns BIGINT NOT NULL, state TEXT NOT NULL, lineage TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {t}_sessions_by_user ON {t}_sessions (user_id, key) WHERE user_id IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_sessions_by_parent ON {t}_sessions (parent) WHERE parent IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS {t}_runs (
        run_id TEXT PRIMARY KEY, session BIGINT NOT NULL, top BIGINT NOT NULL, name TEXT NOT NULL, user_id TEXT,
        turn BIGINT NOT NULL, slot BIGINT NOT NULL, needs TEXT, batch TEXT, created_at DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL, epoch BIGINT NOT NULL, owner TEXT, control TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_turn ON {t}_runs (session, turn)",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_time ON {t}_runs (created_at)",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_status ON {t}_runs (status, created_at) WHERE status <> 'COMPLETED'",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_user ON {t}_runs (user_id, created_at) WHERE user_id IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_owner ON {t}_runs (owner, status) WHERE owner IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_need ON {t}_runs (needs) WHERE needs IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS {t}_turns (
        session BIGINT NOT NULL, turn BIGINT NOT NULL, position BIGINT NOT NULL, answers TEXT NOT NULL, member TEXT,
        PRIMARY KEY (session, turn, position)) {clustered}""",
    "CREATE TABLE IF NOT EXISTS {t}_batches (name TEXT PRIMARY KEY, spent TEXT NOT NULL)",
)

_MAX_VALUES = 500


async def fetch_in(connection: Connection, statement: str, wanted: Iterable[Any]) -> list[Any]:
    """Run a statement whose `(...)` stands for a list of values, however long."""
    values, rows = list(wanted), []
    for start in range(0, len(values), _MAX_VALUES):
        some = values[start : start + _MAX_VALUES]
        rows += await connection.fetch(statement.replace("(...)", f"({','.join('?' * len(some))})"), some)
    return rows


async def has_evaluations(connection: Connection, kind: str) -> bool:
    """Their tables are made by the first evaluation."""
    if kind == "sqlite":
        return bool(await connection.fetch("SELECT 1 FROM sqlite_master WHERE name = '{t}_evaluations'"))
    return bool(await connection.fetch("SELECT 1 WHERE to_regclass('{t}_evaluations') IS NOT NULL"))
