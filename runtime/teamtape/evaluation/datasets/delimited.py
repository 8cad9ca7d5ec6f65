"""Rows from CSV and TSV. A value is text, as it was typed."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from teamtape.evaluation.datasets import tables, text_files
from teamtape.evaluation.datasets.rows import DatasetError, Row, TextRow
from teamtape.evaluation.datasets.tables import Record
from teamtape.evaluation.datasets.text_files import TextFile
from teamtape.schema.errors import logger

_DELIMITERS = ",\t;|"
_FENCE = re.compile(r"```\w*")  # Left by copying from a chat.


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int = 1
    quoted: bool = True
    padded: bool = False
    """A space follows each delimiter."""


def delimited_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_ROW_CHARS))
    layout = _find_layout(file, columns)
    if layout is None:
        return
    if layout.delimiter == "\t" and _quotes_are_text(file, layout):
        layout = replace(layout, quoted=False)
    advice = "Put quotes around a value that holds the delimiter, or name the column."
    as_row = functools.partial(TextRow, source=file.name)
    yield from tables.rows_under_header(_records(file, layout), columns, as_row, advice)


def _records(file: TextFile, layout: _Layout, strict: bool = True) -> Iterator[Record]:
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

    def plain_widths() -> set[int]:
        return {len(cells) for _, cells in _records(file, replace(layout, quoted=False))}

    widths: set[int] = set()
    doubtful: tuple[int, str] | None = None  # A quoted value whose lines could be rows.
    try:
        for line, cells in _records(file, layout):
            widths.add(len(cells))
            spanning = ((line, cell) for cell in cells if "\n" in cell and ("\t" in cell or len(cells) == 1))
            doubtful = doubtful or next(spanning, None)
    except DatasetError:
        return len(plain_widths()) == 1
    if doubtful is None:
        return len(widths) > 1 and len(plain_widths()) == 1
    line, value = doubtful
    # A line that starts with a tab is more likely indented text than a row.
    are_text = "\t" in value and "\n\t" not in value and len(plain_widths()) == 1
    reading = "as text, and each line as a row" if are_text else "as enclosing one value, of several lines"
    advice = "If that is wrong, save the rows as CSV or JSON Lines."
    logger.warning("%s, line %d: the quotes that start here are read %s. %s", file.name, line, reading, advice)
    return are_text


def _find_layout(file: TextFile, columns: Sequence[str]) -> _Layout | None:
    """None if the file is empty."""
    declared = re.match(r'"?sep=(.)"?\s*$', next(file.lines(), ""))  # Excel's own hint.
    delimiters = declared[1] if declared else "\t" + _DELIMITERS if file.suffix == ".tsv" else _DELIMITERS
    samples: dict[_Layout, list[Record]] = {}
    for delimiter in delimiters:
        layout = _Layout(delimiter, header_line=2 if declared else 1)
        sample = _records(file, replace(layout, padded=True), strict=False)
        samples[layout] = list(itertools.islice(sample, tables.SAMPLE_RECORDS))
    samples = {layout: sample for layout, sample in samples.items() if sample}
    if not samples:
        return None
    layout = _by_columns(samples, columns) or _by_shape(samples)
    header = next(itertools.islice(file.lines(), layout.header_line - 1, None))
    return replace(layout, padded=0 < header.count(layout.delimiter) == header.count(layout.delimiter + " "))


def _by_columns(samples: dict[_Layout, list[Record]], columns: Sequence[str]) -> _Layout | None:
    headers = {layout: tables.header_by_names(sample, columns) for layout, sample in samples.items()}
    found = [replace(layout, header_line=line) for layout, line in headers.items() if line]
    return min(found, key=lambda layout: layout.header_line, default=None)


def _by_shape(samples: dict[_Layout, list[Record]]) -> _Layout:
    """The delimiter that splits the most rows alike."""
    layout = max(samples, key=lambda each: tables.rows_split_alike(samples[each]))
    return replace(layout, header_line=tables.header_by_shape(samples[layout]))
