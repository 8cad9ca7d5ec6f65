"""A data set, read through once and checked before anything is spent on it."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from teamtape.evaluation.datasets import Dataset, read_rows
from teamtape.evaluation.datasets.rows import ERROR_CELLS, DatasetError, Row, TextRow, column_key, is_missing
from teamtape.schema.base import MAX_INPUT_CHARS, Json, as_text, digest, json_or
from teamtape.schema.codec import json_text
from teamtape.schema.errors import ConfigurationError, check_id, logger
from teamtape.stores.case_file import CaseFile
from teamtape.stores.evaluation_records import Case
from teamtape.tools import to_json

Column = str | Callable[[Any], Any]
"""A column's name, or a function of the row."""

_DEFAULT_COLUMNS: dict[str, Column | None] = {
    "input": "input",
    "target": lambda row: row.get("target"),
    "id": None,
    "session_state": None,
    "dependencies": None,
}
_MISSING_AS_TEXT = {"", "NaN", "NaT", "<NA>", *ERROR_CELLS}


def _value_in(row: Row, role: str, column: Column | None) -> Any:
    if column is None or isinstance(column, str):
        return None if column is None else row[column]
    try:
        return None if is_missing(value := column(row)) else value
    except DatasetError:
        raise
    except Exception as error:
        raise DatasetError(f"{row.where}: the function for {role} raised {type(error).__name__}: {error}") from error


def mapping_in(row: Row, role: str, column: Column | None) -> dict[str, Any]:
    """A table's cell can hold a mapping only as JSON."""
    value = _value_in(row, role, column)
    if isinstance(value, str) and (value := json_or(value, ...) if value.strip() else None) is ...:
        raise DatasetError(f"{row.where}: {role} must be a dict or a JSON object, and is other text.")
    if value is not None and not isinstance(value, Mapping):
        raise DatasetError(f"{row.where}: {role} must be a dict, and is a {type(value).__name__}.")
    return dict(value or {})


class _FoundCase(Case):
    """It also equals itself as stored when missing values were kept as text, so that such an evaluation goes on."""

    def __eq__(self, stored: object) -> bool:
        if not isinstance(stored, Case) or self.id != stored.id:
            return False
        pairs = zip(self[1:], stored[1:], strict=True)
        return all(now == then or _is_stored_as(json.loads(now), json.loads(then)) for now, then in pairs)

    def __ne__(self, stored: object) -> bool:
        return not self == stored


def _is_stored_as(now: Json, then: Json) -> bool:
    if isinstance(now, dict) and isinstance(then, dict):
        return now.keys() == then.keys() and all(_is_stored_as(now[key], then[key]) for key in now)
    if isinstance(now, list) and isinstance(then, list):
        return len(now) == len(then) and all(map(_is_stored_as, now, then))
    return bool(now == then) or (now is None and isinstance(then, str) and then.strip() in _MISSING_AS_TEXT)


class Cases(CaseFile):
    def __init__(self, check_input: Callable[[Json], Json] = lambda given: given) -> None:
        super().__init__()
        self._check_input = check_input
        self._warned = False
        self._unpicklable: dict[str, Row] = {}

    def read(self, dataset: Dataset, options: Mapping[str, Any]) -> Iterator[None]:
        """Add the rows, by the keywords of `evaluate`. It yields after each, so that an event loop can go on."""
        columns = {role: options.get(role, default) for role, default in _DEFAULT_COLUMNS.items()}
        for role, column in columns.items():
            if not (isinstance(column, str) or callable(column) or (column is None and role != "input")):
                wanted = "a column's name or a function of the row"
                raise ConfigurationError(f"{role} must be {wanted}, and is a {type(column).__name__}.")
        named = [column for column in columns.values() if isinstance(column, str)]
        for row in read_rows(dataset, columns=named, encoding=options.get("encoding")):
            self._add_row(row, columns)
            yield

    def _add_row(self, row: Row, columns: Mapping[str, Column | None]) -> None:
        def value(role: str, read: Callable[..., Any] = _value_in) -> Json:
            return to_json(read(row, role, columns[role]), lenient=True)

        dependencies = columns["dependencies"]
        # Dependencies may be secrets, so their column is left out.
        hidden = column_key(dependencies) if isinstance(dependencies, str) else None
        given = to_json({name: cell for name, cell in row.given.items() if column_key(name) != hidden}, lenient=True)
        content = digest(sorted((column_key(name), digest(cell)) for name, cell in given.items()))
        cells = (row[name] for name in row if column_key(name) != hidden)
        data = {name: None if cell is None else given[name] for name, cell in zip(given, cells, strict=True)}
        id = self._id_by_content(content) if columns["id"] is None else _checked_id(row, value("id"))
        if hidden and id != content and columns["id"] is None and not self._warned:
            message = (
                "%s differs from an earlier row at most in its dependencies, so only their order tells them apart."
            )
            logger.warning(f"{message} Pass id=, or keep the order when you go on.", row.where)
            self._warned = True
        target, state = value("target"), _sized(row, "session_state", value("session_state", mapping_in))
        if isinstance(row, TextRow) and isinstance(target, str) and not target.strip():
            target = None
        if isinstance(dependencies, str):
            mapping_in(row, "dependencies", dependencies)
        if (input := value("input")) is None or (isinstance(input, str) and not input.strip()):
            raise DatasetError(f"{row.where}: the input is empty.")
        try:
            input = self._check_input(input)
        except ValueError as error:
            raise DatasetError(f"{row.where}: {error}") from None
        case = Case(id, *map(json_text, (_sized(row, "input", input), target, state, data)))
        if not self.add(case, content, row.where, self._pickled(id, row) if dependencies else None):
            raise DatasetError(f"{row.where}: the id {id!r} is used twice. See {self.place(id)}.")

    def find(self, id: str) -> Case | None:
        return _FoundCase(*case) if (case := super().find(id)) else None

    def _id_by_content(self, content: str) -> str:
        """Equal rows are told apart by their order."""
        before = self.latest_with(content)
        return f"{content}-{int(before.partition('-')[2] or 1) + 1}" if before else content

    def original(self, id: str) -> Row:
        """The row as it was given. It is kept only where dependencies are taken from it."""
        row: Row = pickle.loads(pickled) if (pickled := self.pickled(id)) else self._unpicklable[id]
        return row

    def _pickled(self, id: str, row: Row) -> bytes | None:
        try:
            return pickle.dumps(row)
        except Exception:
            self._unpicklable[id] = row
            return None


def _checked_id(row: Row, value: Json) -> str:
    id = "" if value is None else as_text(value).strip()
    try:
        check_id(id=id)
    except ConfigurationError as error:
        raise DatasetError(f"{row.where}: {error.problem}", advice=error.advice) from None
    return id


def _sized(row: Row, role: str, value: Json) -> Json:
    if (size := len(as_text(value))) > MAX_INPUT_CHARS:
        raise DatasetError(f"{row.where}: the {role} has {size:,} characters, and the limit is {MAX_INPUT_CHARS:,}.")
    return value
