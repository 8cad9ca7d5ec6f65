"""What the store needs from a database."""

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

    kind: str
    format: int = 0
    """The tape's, when it was opened or upgraded."""
    idle_check_seconds: float = 30
    """How often a writer that is idle should call `is_current` and `empty_log`."""

    async def open(self, write: bool) -> bool:
        """False if it is for reading and nothing has been stored yet."""

    async def read_format(self) -> int:
        """The tape's format, or 0 if it is not there. Raises if it is newer than ours, or another program's."""

    async def has_table(self, name: str) -> bool: ...

    async def begin(self, write: bool, locks: Iterable[str] = ()) -> None:
        """Start a transaction. Writers that share a lock's name run one after the other."""

    async def fetch(self, statement: str, values: Values = ()) -> list[Any]: ...

    async def execute_many(self, statement: str, rows: Sequence[Values]) -> None:
        """Like `begin`, it may be put off until the next `fetch` or `commit`, which then raises its errors."""

    async def commit(self) -> None: ...

    async def close(self) -> None:
        """Close, which rolls back an open transaction."""

    def is_current(self) -> bool:
        """False once the database that was opened is no longer the one at its location."""

    def is_replaced(self) -> bool:
        """Whether the database is a file that was moved, deleted or copied over while it was open."""
        return False

    async def empty_log(self) -> None:
        """Leave a database that is a file whole without its write-ahead log, unless a reader is in the way."""
        return


_MAX_VALUES = 500


async def fetch_in(connection: Connection, statement: str, wanted: Iterable[Any], before: Values = ()) -> list[Any]:
    """Run a statement whose `(...)` stands for a list of values, however long. Its other values come `before`."""
    values, rows = list(wanted), []
    for start in range(0, len(values), _MAX_VALUES):
        some = values[start : start + _MAX_VALUES]
        rows += await connection.fetch(statement.replace("(...)", f"({','.join('?' * len(some))})"), [*before, *some])
    return rows
