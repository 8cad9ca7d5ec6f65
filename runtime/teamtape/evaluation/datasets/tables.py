"""Rows from CSV and TSV. Every value is text, as it was typed."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from teamtape.evaluation.datasets import text_files
from teamtape.evaluation.datasets.rows import DatasetError, Row, column_key
from teamtape.evaluation.datasets.text_files import TextFile

_DELIMITERS = ",\t;|"
_FENCE = re.compile(r"```\w*")  # Left by copying from a chat.
_SAMPLE_RECORDS = 100
"""The header must be among this many rows at the top."""

_Record = tuple[int, list[str]]
"""The line on which it starts, and its cells."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int = 1
    quoted: bool = True
    padded: bool = False
    """A space follows each delimiter."""


def table_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_ROW_CHARS))
    layout = _find_layout(file, columns)
    if layout is None:
        return
    if layout.delimiter == "\t" and _quotes_are_text(file, layout):
        layout = replace(layout, quoted=False)
    records = _records(file, layout)
    line, header = next(records)
    names = _column_names(header, line, file)
    Row(dict.fromkeys(filter(None, names)), line, file.name).require(columns)
    for line, cells in records:
        if cells != header:  # Files that were joined repeat it.
            yield _as_row(names, cells, line, file)


def _column_names(header: list[str], line: int, file: TextFile) -> list[str]:
    names = [name.strip() for name in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise file.error(line, f"two columns are called {name!r}. Rename one.")
    return names


def _as_row(names: list[str], cells: list[str], line: int, file: TextFile) -> Row:
    width = max(index for index, name in enumerate(names, 1) if name)
    if any(map(str.strip, cells[width:])):
        advice = "Put quotes around a value that holds the delimiter, or name the column."
        raise file.error(line, f"this row has {len(cells)} values, but the header names {width}. {advice}")
    # A short row has no value for the last columns, which is an error only if one of them is needed.
    return Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, line, file.name)


def _records(file: TextFile, layout: _Layout, strict: bool = True) -> Iterator[_Record]:
    """The rows that are not blank, from the header on."""
    skipped = layout.header_line - 1
    reader = csv.reader(
        itertools.islice(file.lines(), skipped, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.padded,
        strict=strict,
    )
    line = layout.header_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise file.too_long(line) from None
        advice = 'Inside a quoted value, write each quote twice: "".'
        raise file.error(line, f"a quote in this row is not closed, or has text after it. {advice}") from None


def _quotes_are_text(file: TextFile, layout: _Layout) -> bool:
    """Spreadsheets quote the values in a TSV file, and most other programs do not."""
    with contextlib.suppress(DatasetError):
        for _ in _records(file, layout):
            pass
        return False
    return len({len(cells) for _, cells in _records(file, replace(layout, quoted=False))}) == 1


def _find_layout(file: TextFile, columns: Sequence[str]) -> _Layout | None:
    """None if the file is empty."""
    declared = re.match(r'"?sep=(.)"?\s*$', next(file.lines(), ""))  # Excel's own hint.
    delimiters = declared[1] if declared else "\t" + _DELIMITERS if file.suffix == ".tsv" else _DELIMITERS
    samples: dict[_Layout, list[_Record]] = {}
    for delimiter in delimiters:
        layout = _Layout(delimiter, header_line=2 if declared else 1)
        sample = _records(file, replace(layout, padded=True), strict=False)
        samples[layout] = list(itertools.islice(sample, _SAMPLE_RECORDS))
    samples = {layout: sample for layout, sample in samples.items() if sample}
    if not samples:
        return None
    layout = _by_columns(samples, columns) or _by_shape(samples)
    header = next(itertools.islice(file.lines(), layout.header_line - 1, None))
    return replace(layout, padded=0 < header.count(layout.delimiter) == header.count(layout.delimiter + " "))


def _by_columns(samples: dict[_Layout, list[_Record]], columns: Sequence[str]) -> _Layout | None:
    """The first row that names every column needed is the header."""
    needed = set(map(column_key, columns))
    found = [
        replace(layout, header_line=line)
        for layout, sample in samples.items()
        for line, cells in sample
        if needed and needed <= set(map(column_key, cells))
    ]
    return min(found, key=lambda layout: layout.header_line, default=None)


def _by_shape(samples: dict[_Layout, list[_Record]]) -> _Layout:
    """The delimiter that splits the most rows alike. Above the header, a title fills one cell, or is a comment."""
    layout = max(samples, key=lambda each: _rows_split_alike(samples[each]))
    sample = samples[layout]
    filled = ((line, cells[0]) for line, cells in sample if sum(bool(cell.strip()) for cell in cells) > 1)
    headers = (line for line, first in filled if not first.startswith("# "))
    is_table = 2 * _rows_split_alike(sample) >= len(sample)
    return replace(layout, header_line=next(headers, sample[0][0]) if is_table else sample[0][0])


def _rows_split_alike(sample: list[_Record]) -> int:
    return max(Counter(len(cells) for _, cells in sample if len(cells) > 1).values(), default=0)
