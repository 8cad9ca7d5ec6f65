"""One row of a data set, which knows where it came from."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from teamtape.schema.errors import ConfigurationError
from teamtape.tools import tables

# What a spreadsheet writes into a text file for a formula that failed.
ERROR_CELLS = frozenset(["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"])
_MAX_EXACT_FLOAT = 2**53


class DatasetError(ConfigurationError):
    """A data set cannot be read, or could be read in more than one way."""


class MissingColumnError(DatasetError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show its repr.


def column_key(name: object) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def is_missing(value: Any) -> bool:
    """NaN, NaT or NA, of any library."""
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, float) or tables.is_instance(value, "numpy", "floating", "datetime64", "timedelta64"):
        return bool(value != value)
    return tables.is_missing(value)


class Row(Mapping[str, Any]):
    """A mapping in which `row["user_id"]` also finds a column called `User ID`. An exact match comes first.

    A missing value is None.
    """

    __slots__ = ("_source", "_values", "given", "line")

    def __init__(self, values: Mapping[str, Any], line: int, source: str | None = None) -> None:
        self.given = dict(values)
        """The values before missing ones became None. Its id is made from these, as in stored evaluations."""
        self._values = {name: None if self._is_missing(value) else value for name, value in self.given.items()}
        self._source = source
        self.line = line
        """The line on which it starts, or its position in an iterable. Both count from 1."""

    def _is_missing(self, value: Any) -> bool:
        return type(value) not in (str, int) and is_missing(value)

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


class TextRow(Row):
    """A row of a CSV or TSV file."""

    __slots__ = ()

    def _is_missing(self, value: Any) -> bool:
        return value in ERROR_CELLS


class TypedRow(Row):
    """A row of a sheet, a Parquet file or a data frame, in values that are the same whichever library read it."""

    __slots__ = ()

    def __init__(self, values: Mapping[str, Any], line: int, source: str | None = None) -> None:
        super().__init__({name: _whole(_plain(value)) for name, value in values.items()}, line, source)

    @property
    def where(self) -> str:
        return super().where if self._source is None else f"{self._source}, row {self.line}"


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if is_missing(value):
        return None
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return list(map(_plain, value))
    if tables.is_instance(value, "pandas", "Timedelta") and not value.nanoseconds:
        return value.to_pytimedelta()  # Its text differs from Python's.
    if tables.is_instance(value, "numpy", "ndarray", "generic"):
        plain = tables.from_array(value)
        return plain if type(plain) is type(value) else _plain(plain)  # Python has no long double.
    return value


def _whole(value: Any) -> Any:
    """A spreadsheet cannot tell 3.0 from 3, and pandas makes floats of a column's integers if one is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT else value
