"""One row of a data set, which knows where it came from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from teamtape.schema.errors import ConfigurationError


class DatasetError(ConfigurationError):
    """A data set cannot be read, or could be read in more than one way."""


class MissingColumnError(DatasetError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show its repr.


def column_key(name: object) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(str(name).casefold().replace("-", " ").split())


class Row(Mapping[str, Any]):
    """A mapping in which `row["user_id"]` also finds a column called `User ID`. An exact match comes first."""

    __slots__ = ("_source", "_values", "line")

    def __init__(self, values: Mapping[str, Any], line: int, source: str | None = None) -> None:
        self._values = dict(values)
        self._source = source
        self.line = line
        """The line on which it starts, or its position in an iterable. Both count from 1."""

    @property
    def where(self) -> str:
        return f"Row {self.line}" if self._source is None else f"{self._source}, line {self.line}"

    def require(self, columns: Iterable[str]) -> None:
        """Raise `DatasetError` unless it has each of these."""
        for column in columns:
            self[column]

    def __getitem__(self, column: str) -> Any:
        if column in self._values:
            return self._values[column]
        key = column_key(column)
        found = [name for name in self._values if column_key(name) == key]
        if len(found) > 1:
            raise DatasetError(f"{self.where}: {column!r} could mean {found[0]!r} or {found[1]!r}. Spell it exactly.")
        if not found:
            names = ", ".join(repr(name)[:60] for name in list(self._values)[:20]) or "none"
            raise MissingColumnError(f"{self.where}: there is no column {column!r}. The columns are: {names}.")
        return self._values[found[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Row({self._values!r}, line={self.line})"
