"""Results on stdout, and everything else on stderr."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.text import Text

from teamtape.terminal import one_line, safe, safe_json

# A pipe has no edge to wrap at.
_UNWRAPPED = 1_000_000


def short(id: str) -> str:
    """A generated id is known by its start. One that a person chose is left whole."""
    return one_line(re.sub(r"^([0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}", r"\1", id))


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def _console(stream: IO[str], stderr: bool) -> Console:
    width = None if stream.isatty() else _UNWRAPPED
    return Console(file=stream, stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


class Output:
    """It keeps the streams that it was made with, whatever they are redirected to later."""

    def __init__(self, as_json: bool, quiet: bool = False) -> None:
        self.as_json, self.quiet = as_json, quiet
        self._stdout = sys.stdout
        self._results = _console(sys.stdout, stderr=False)
        self.notes = _console(sys.stderr, stderr=True)

    def json(self, value: object) -> None:
        self._write(safe_json(value, indent=2, ascii_only=not self._results.encoding.startswith("utf")))

    def text(self, value: object) -> None:
        self._write(safe(value))

    def result(self, data: object, text: object) -> None:
        if self.as_json:
            self.json(data)
        else:
            self.text(text)

    def styled(self, *parts: RenderableType) -> None:
        for part in parts:
            self._results.print(part, soft_wrap=isinstance(part, Text))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
        """Only the last column is ever cut short, so ids can be copied from any terminal."""
        cells = [[Text(name, "bold") for name in header]]
        cells += [[cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        lines = []
        for *first, last in cells:
            for cell, width in zip(first, widths, strict=False):
                cell.append(" " * (width - cell.cell_len + 2))
            last.truncate(max(12, self._results.width - sum(cell.cell_len for cell in first)), overflow="ellipsis")
            lines.append(Text.assemble(*first, last))
        self.styled(Text("\n").join(lines))

    def note(self, line: str | Text) -> None:
        self.notes.print(Text(safe(line)) if isinstance(line, str) else line, soft_wrap=True)

    def _write(self, text: str) -> None:
        print(text, file=self._stdout, flush=True)
