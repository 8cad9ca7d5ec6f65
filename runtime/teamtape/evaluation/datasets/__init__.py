"""Reading a data set, one row at a time."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from teamtape.evaluation.datasets.json_rows import json_rows
from teamtape.evaluation.datasets.rows import DatasetError, Row
from teamtape.evaluation.datasets.tables import table_rows
from teamtape.evaluation.datasets.text_files import TextFile
from teamtape.schema.errors import logger

Dataset = str | os.PathLike[str] | Iterable[Any]


def read_rows(source: Dataset, *, columns: Sequence[str] = (), encoding: str | None = None) -> Iterator[Row]:
    """The rows of a JSON Lines, JSON, CSV or TSV file, gzipped or not, or of an iterable of mappings or records.

    There must be a row, and each must have `columns`. Name those that you will read: they also show which
    line of a table is its header, which otherwise is judged by its shape.
    UTF-8, UTF-16 and UTF-32 are recognised; others need `encoding`.

    A row may have up to 32 million characters, and a file any number of rows, except that a JSON object which
    wraps them all counts as one row. Raises `DatasetError`, naming the line, on reaching a fault, so read the
    rows through once before spending anything on them.
    """
    if isinstance(source, str | os.PathLike):
        file = TextFile(Path(source).expanduser(), encoding)
        name = file.name
        rows = json_rows(file, columns) if _is_json(file) else table_rows(file, columns)
    else:
        if encoding is not None:
            logger.warning("encoding has no effect, since the data set is not a file.")
        name = "The data set (an iterator can be read only once)" if isinstance(source, Iterator) else "The data set"
        rows = _given_rows(source)
    is_empty = True
    for row in rows:
        row.require(columns)
        is_empty = False
        yield row
    if is_empty:
        raise DatasetError(f"{name} has no rows.")


def _is_json(file: TextFile) -> bool:
    if file.suffix in (".csv", ".tsv"):
        return False
    if file.suffix in (".json", ".jsonl", ".ndjson"):
        return True
    return next(filter(None, map(str.strip, file.pieces())), "").startswith(("{", "["))


def _given_rows(source: Iterable[Any]) -> Iterator[Row]:
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise DatasetError(f"A data set is a path or an iterable of rows, not a {type(source).__name__}.")
    for number, item in enumerate(source, 1):
        if isinstance(item, Mapping | BaseModel):
            yield Row(dict(item), number)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            yield Row({field.name: getattr(item, field.name) for field in dataclasses.fields(item)}, number)
        elif hasattr(item, "_asdict"):
            yield Row(item._asdict(), number)
        else:
            advice = ' Pass frame.to_dict("records").' if hasattr(source, "to_dict") else ""
            raise DatasetError(f"Row {number} is a {type(item).__name__}, but a row must be a dict.{advice}")
