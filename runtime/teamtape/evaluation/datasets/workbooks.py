"""Rows from a sheet of an xlsx workbook. A cell gives its value, whatever format it is shown in."""

import contextlib
import datetime
import functools
import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from teamtape.evaluation.datasets import tables
from teamtape.evaluation.datasets.rows import DatasetError, Row, TypedRow
from teamtape.evaluation.datasets.tables import Record
from teamtape.schema.errors import logger

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def workbook_rows(path: Path, sheet_name: str | None, columns: Sequence[str]) -> Iterator[Row]:
    with tables.library_errors(str(path)):
        import openpyxl

        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise DatasetError(f"{path} is not an xlsx workbook, or is damaged, or has a password.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            if (found := _find_table(book, path, sheet_name, columns)) is None:
                return
            sheet, header_line = found
            name = f"{path}, sheet {sheet.title!r}"
            merged = _merged_ranges(sheet, name, _is_uncalculated(zipfile.ZipFile(file)))
            records = itertools.dropwhile(lambda record: record[0] < header_line, _records(sheet))
            as_row = functools.partial(TypedRow, source=name)
            yield from tables.rows_under_header(_filled_in(records, merged), columns, as_row, "Name the column.")


def _find_table(book: Any, path: Path, sheet_name: str | None, columns: Sequence[str]) -> tuple[Any, int] | None:
    """The sheet to read and the line of its header, or None if there is nothing in it."""
    sheets = [sheet for sheet in book.worksheets if sheet_name in (None, sheet.title)]
    if not sheets:
        raise DatasetError(f"{path} has no sheet {sheet_name!r}. The sheets are: {_titles(book.worksheets)}.")
    samples = {sheet: sample for sheet in sheets if (sample := _sample(sheet))}
    if not samples:
        return None
    headers = {sheet: line for sheet, sample in samples.items() if (line := tables.header_by_names(sample, columns))}
    sheet, *others = candidates = list(headers or samples)
    if others:
        wanted = ", ".join(map(repr, columns))
        problem = f"no sheet has the columns {wanted}" if columns and not headers else "several sheets hold rows"
        example = f"{path.name}#{sheet.title}"
        raise DatasetError(f"{path}: {problem}. Choose one of {_titles(candidates)}, as in {example!r}.")
    if unread := [each for each in samples if each is not sheet]:
        logger.warning(
            "%s: only the sheet %r has the columns needed. Not read: %s.", path, sheet.title, _titles(unread)
        )
    return sheet, headers.get(sheet) or tables.header_by_shape(samples[sheet])


def _titles(sheets: Sequence[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _sample(sheet: Any) -> list[Record]:
    sample = list(itertools.islice(_records(sheet), tables.SAMPLE_RECORDS))
    width = max((len(cells) for _, cells in sample), default=0)
    return [(line, _padded(cells, width)) for line, cells in sample]


def _padded(cells: list[Any], width: int) -> list[Any]:
    return cells + [None] * (width - len(cells))


def _records(sheet: Any) -> Iterator[Record]:
    """The rows that are not blank, each up to its last cell that is not."""
    sheet.reset_dimensions()  # Some programs state too small a size, and the rows beyond it would be lost.
    for line, row in enumerate(sheet.iter_rows(), 1):
        if width := max((number for number, cell in enumerate(row, 1) if tables.is_filled(cell.value)), default=0):
            yield line, [_value(cell) for cell in row[:width]]


def _value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e" or not tables.is_filled(value):
        return None
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # openpyxl leaves Excel's escape in.
    if isinstance(value, float) and not value.is_integer():
        return float(f"{value:.15g}")  # A spreadsheet's precision, in which 0.1 + 0.2 is 0.3.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value if "h:" in cell.number_format.lower() else value.date()
    return value


def _filled_in(records: Iterator[Record], merged: dict[int, list[tuple[int, int]]]) -> Iterator[Record]:
    """Each row is as wide as the header, and has the value of a merged cell that reaches down into it."""
    yield (header := next(records))
    above: dict[int, tuple[int, Any]] = {}
    for line, cells in records:
        cells = _padded(cells, len(header[1]))
        above |= {index: (last, cells[index]) for index, last in merged.get(line, ()) if index < len(cells)}
        above = {index: (last, value) for index, (last, value) in above.items() if line <= last}
        yield line, [above[index][1] if index in above else cell for index, cell in enumerate(cells)]


def _is_uncalculated(archive: zipfile.ZipFile) -> bool:
    """A program that writes formulas without working them out asks the spreadsheet to, and may leave 0 in each."""
    with contextlib.suppress(KeyError):
        settings = ElementTree.fromstring(archive.read("xl/workbook.xml")).iter(f"{_XML}calcPr")
        return any(each.get("fullCalcOnLoad") in ("1", "true") for each in settings)
    return False


def _merged_ranges(sheet: Any, name: str, is_uncalculated: bool) -> dict[int, list[tuple[int, int]]]:
    """By first row, each range's first column and last row. Raises for a formula that has no result.

    openpyxl tells neither while it streams, so this goes through the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag == f"{_XML}c" and element.find(f"{_XML}f") is not None:
                result = element.findtext(f"{_XML}v")
                if (result == "0" and is_uncalculated) or not (result or element.get("t") in ("str", "inlineStr")):
                    problem = f"the formula in {element.get('r', 'a cell')} has not been calculated"
                    raise DatasetError(f"{name}: {problem}. Recalculate the file in a spreadsheet, and save it.")
            elif element.tag == f"{_XML}mergeCell":
                column, first, _, last = (edge or 0 for edge in range_boundaries(element.attrib["ref"]))
                merged.setdefault(first, []).append((column - 1, last))
            elif element.tag == f"{_XML}row":
                element.clear()
    return merged
