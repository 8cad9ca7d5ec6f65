"""Reading a data set, one row at a time."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from teamtape.evaluation.datasets.delimited import delimited_rows
from teamtape.evaluation.datasets.frames import frame_rows, parquet_rows
from teamtape.evaluation.datasets.json_rows import json_rows
from teamtape.evaluation.datasets.rows import DatasetError, Row
from teamtape.evaluation.datasets.text_files import TextFile
from teamtape.evaluation.datasets.workbooks import workbook_rows
from teamtape.schema.errors import logger
from teamtape.tools.tables import has

_WORKBOOK = re.compile(r"(.*\.xls[xm])(?:#([^/\\]+))?", re.IGNORECASE)


class Table(Protocol):
    """The tables of Polars, Arrow and Ray Data, which need not be iterable."""

    @property
    def schema(self) -> Any: ...


Dataset = str | os.PathLike[str] | Iterable[Any] | Table


def read_rows(source: Dataset, *, columns: Sequence[str] = (), encoding: str | None = None) -> Iterator[Row]:
    """The rows of a file, a data frame, or an iterable of mappings or records. docs/datasets.md lists the formats.

    There must be a row, and each must have `columns`. Name those that you will read: they also show which
    line of a table is its header, which otherwise is judged by its shape.
    UTF-8, UTF-16 and UTF-32 are recognised; others need `encoding`.

    A row of text may have up to 32 million characters, and a file any number of rows, except that a JSON object which
    wraps them all counts as one row. Raises `DatasetError`, naming the line, on reaching a fault, so read the
    rows through once before spending anything on them.
    """
    if isinstance(source, str | os.PathLike):
        name = str(path := Path(source).expanduser())
        rows = _file_rows(path, columns, encoding)
    else:
        _warn_of_unused(encoding, "a file")
        is_stream = isinstance(source, Iterator) or has(source, "read_next_batch")
        name = "The data set (an iterator can be read only once)" if is_stream else "The data set"
        rows = frame_rows(source) or _given_rows(source)
    is_empty = True
    for row in rows:
        row.require(columns)
        is_empty = False
        yield row
    if is_empty:
        raise DatasetError(f"{name} has no rows.")


def _file_rows(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[Row]:
    if workbook := _WORKBOOK.fullmatch(str(path)):
        _warn_of_unused(encoding, "a text file")
        return workbook_rows(Path(workbook[1]), workbook[2], columns)
    if path.suffix.lower() in (".parquet", ".pq"):
        _warn_of_unused(encoding, "a text file")
        return parquet_rows(path)
    file = TextFile(path, encoding)
    return json_rows(file, columns) if _is_json(file) else delimited_rows(file, columns)


def _warn_of_unused(encoding: str | None, kind: str) -> None:
    if encoding is not None:
        logger.warning("encoding has no effect, since the data set is not %s.", kind)


def _is_json(file: TextFile) -> bool:
    if file.suffix in (".csv", ".tsv"):
        return False
    if file.suffix in (".json", ".jsonl", ".ndjson"):
        return True
    return next(filter(None, map(str.strip, file.pieces())), "").startswith(("{", "["))


def _given_rows(source: object) -> Iterator[Row]:
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise DatasetError(f"A data set is a path, a data frame or an iterable of rows, not a {type(source).__name__}.")
    for number, item in enumerate(source, 1):
        if isinstance(item, Mapping | BaseModel):
            yield Row(dict(item), number)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            yield Row({field.name: getattr(item, field.name) for field in dataclasses.fields(item)}, number)
        elif hasattr(item, "_asdict"):
            yield Row(item._asdict(), number)
        else:
            advice = ' Pass frame.to_dict("records").' if has(source, "to_dict", "columns") else ""
            raise DatasetError(f"Row {number} is a {type(item).__name__}, but a row must be a dict.{advice}")
