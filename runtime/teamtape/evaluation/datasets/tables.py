"""A header with rows under it, as people lay them out in a sheet or a CSV file."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from teamtape.evaluation.datasets.rows import DatasetError, Row, column_key
from teamtape.schema.errors import logger

SAMPLE_RECORDS = 100
"""The header must be among this many rows at the top."""

Record = tuple[int, list[Any]]
"""The line on which it starts, and its cells."""


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def header_by_names(sample: list[Record], columns: Sequence[str]) -> int | None:
    """The line of the first row that names every column needed."""
    needed = set(map(column_key, columns))
    found = (line for line, cells in sample if needed <= set(map(column_key, filter(is_filled, cells))))
    return next(found, None) if needed else None


def header_by_shape(sample: list[Record]) -> int:
    """Above the header, a title fills one cell, or is a comment."""
    filled = ((line, cells[0]) for line, cells in sample if sum(map(is_filled, cells)) > 1)
    headers = (line for line, first in filled if not str(first).startswith("# "))
    is_table = 2 * rows_split_alike(sample) >= len(sample)
    return next(headers, sample[0][0]) if is_table else sample[0][0]


def rows_split_alike(sample: list[Record]) -> int:
    return max(Counter(len(cells) for _, cells in sample if len(cells) > 1).values(), default=0)


def rows_under_header(
    records: Iterator[Record], columns: Sequence[str], as_row: Callable[[Mapping[str, Any], int], Row], advice: str
) -> Iterator[Row]:
    """The first record is the header. `advice` is for a row that is wider than it."""
    line, header = next(records)
    names = [str(name).strip() if is_filled(name) else "" for name in header]
    heading = as_row(dict.fromkeys(filter(None, names)), line)
    check_distinct(filter(None, names), heading.where)
    heading.require(columns)
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    unnamed = [index for index in range(1, width) if not names[index]]  # An unnamed first column numbers the rows.
    for line, cells in records:
        if cells == header:  # Files that were joined repeat it.
            continue
        # A short row has no value for the last columns, which is an error only if one of them is needed.
        row = as_row({name: cell for name, cell in zip(names, cells, strict=False) if name}, line)
        if any(map(is_filled, cells[width:])):
            raise DatasetError(f"{row.where}: this row has {len(cells)} values, but the header names {width}. {advice}")
        for index in [index for index in unnamed if any(map(is_filled, cells[index : index + 1]))]:
            logger.warning("%s: column %d has a value but no name, and is left out.", row.where, index + 1)
            unnamed.remove(index)
        yield row


def check_distinct(names: Iterable[Any], where: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DatasetError(f"{where}: two columns are called {name!r}. Rename one.")


@contextlib.contextmanager
def library_errors(name: str) -> Iterator[None]:
    """Each library has errors of its own, and lets others through when a file is damaged."""
    try:
        yield
    except DatasetError:
        raise
    except ImportError as error:
        raise DatasetError(f"Reading {name} needs an extra: pip install 'teamtape[data]' ({error}).") from None
    except Exception as error:
        raise DatasetError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
