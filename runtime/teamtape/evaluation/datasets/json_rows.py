"""Rows from JSON: objects one after another, on one line each or not, or in an array."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from teamtape.evaluation.datasets import text_files
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.datasets.text_files import TextFile

_READ_CHARS = 1 << 16
_FILLER = re.compile(r"[\s,\x1e]*")


def json_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    scanner = _Scanner(file)
    array_line = None
    while first := scanner.peek():
        if first == ("[" if array_line is None else "]"):
            array_line = scanner.line if first == "[" else None
            scanner.advance(1)
            continue
        line = scanner.line
        row = _as_row(scanner.value(), line, file)
        if array_line is None and (inner := _wrapped_rows(row, columns, file)) is not None:
            yield from (_as_row(item, line, file) for item in inner)
        else:
            yield row
    if array_line is not None:
        raise file.error(array_line, "the array that starts here is never closed. Was the file cut short?")


def _as_row(value: Any, line: int, file: TextFile) -> Row:
    if not isinstance(value, dict):
        raise file.error(line, f'a row must be an object such as {{"question": "..."}}, not {json.dumps(value)[:40]}.')
    return Row(value, line, file.name)


def _wrapped_rows(outer: Row, columns: Sequence[str], file: TextFile) -> list[Any] | None:
    """The rows of a document such as `{"version": 1, "data": [...]}`, or None if this is itself a row."""
    if any(column in outer for column in columns) or (not columns and file.suffix != ".json"):
        return None
    lists = {name: rows for name, rows in outer.items() if isinstance(rows, list) and rows and type(rows[0]) is dict}
    found = [name for name, rows in lists.items() if all(column in Row(rows[0], outer.line) for column in columns)]
    if len(found) > 1:
        raise file.error(
            outer.line, f"both {found[0]!r} and {found[1]!r} hold rows. Load it and pass the one you mean."
        )
    return lists[found[0]] if found else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise KeyError(key)
    return values


class _Scanner:
    """Reads one value at a time, so that an array of any length takes the memory of one row."""

    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._file = file
        self._pieces = file.pieces()
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def peek(self) -> str:
        """The first character of whatever follows the blanks, commas, comments and Markdown fences; "" at the end."""
        while self._position < len(self._text) or self._read_more():
            filler = _FILLER.match(self._text, self._position)
            self.advance(len(filler[0]) if filler else 0)
            first = self._text[self._position : self._position + 1]
            if first in ("#", "/", "`"):
                self._skip_line()
            elif first:
                return first
        return ""

    def _skip_line(self) -> None:
        while (end := self._text.find("\n", self._position)) < 0:
            self._position = len(self._text)
            if not self._read_more():
                return
        self.advance(end - self._position)

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the last line is not due to where reading stopped.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._invalid(error) from None
            except KeyError as error:
                raise self._file.error(self.line, f"this row has two values for {error.args[0]!r}.") from None
            except (RecursionError, ValueError):
                raise self._file.error(self.line, "this row is nested too deeply, or has too long a number.") from None
            else:
                if end - self._position > text_files.MAX_ROW_CHARS:
                    raise self._file.too_long(self.line)
                self.advance(end - self._position)
                return value

    def _invalid(self, error: json.JSONDecodeError) -> Exception:
        line = self.line + self._text.count("\n", self._position, error.pos)
        start = f", in the row that starts on line {self.line}" if line != self.line else ""
        return self._file.error(line, f"not valid JSON{start}: {error.msg} (column {error.colno}).")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is parsed a few times at most."""
        pieces = [self._text[self._position :]]
        held = len(pieces[0])
        if held > text_files.MAX_ROW_CHARS:
            raise self._file.too_long(self.line)
        added = 0
        for piece in self._pieces:
            pieces.append(piece)
            added += len(piece)
            if added >= max(held, _READ_CHARS):
                break
        if added:
            self._text, self._position = "".join(pieces), 0
        return added > 0
