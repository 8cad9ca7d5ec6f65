"""A data file as lines of text, whatever its encoding and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from teamtape.evaluation.datasets.rows import DatasetError
from teamtape.schema.base import decoded
from teamtape.schema.errors import Advice

MAX_ROW_CHARS = 32_000_000
"""The longest row. A file may have any number of them."""

_PIECE_CHARS = 1 << 16
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip file. Unpack it, or if it is a workbook, end its name in .xlsx",
    b"\xd0\xcf\x11\xe0": "a workbook in Excel's old format. Save it as .xlsx or CSV",
    b"PAR1": "a Parquet file. End its name in .parquet",
    b"ARROW1": "an Arrow file. Load it with pyarrow and pass the table",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    """Each reading starts again from the top."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self.name = str(path)
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        try:
            if path.exists() and not path.is_file():
                raise DatasetError(f"{path} is not a regular file. Give a file's path, or the rows themselves.")
            with path.open("rb") as file:
                self._is_compressed = file.read(2) == _GZIP
            with self._open() as content:
                head = content.read(8)
        except (OSError, EOFError, zlib.error) as error:
            raise DatasetError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        for start, kind in _NOT_TEXT.items():
            if head.startswith(start):
                raise DatasetError(f"{path} is {kind}.")
        try:
            with self._open() as content, decoded(content, encoding) as text:
                self._encoding = codecs.lookup(text.encoding).name.removesuffix("-sig")
        except LookupError:
            raise DatasetError(f"There is no encoding called {encoding!r}.") from None

    def error(self, line: int, problem: str, advice: Advice | None = None) -> DatasetError:
        return DatasetError(f"{self.name}, line {line}: {problem}", advice=advice)

    def too_long(self, line: int) -> DatasetError:
        return self.error(line, f"this row is longer than the limit of {MAX_ROW_CHARS:,} characters.")

    def pieces(self) -> Iterator[str]:
        """Its lines, each ending in "\\n", with long ones cut into several pieces."""
        line = 1
        try:
            with decoded(self._open(), self._encoding, "surrogateescape") as text:
                while piece := text.readline(_PIECE_CHARS):
                    if not piece.isascii() and _UNDECODED.search(piece):
                        raise UnicodeError
                    # Files that were joined have a byte order mark inside, and DOS ends a file with Ctrl-Z.
                    yield piece.removeprefix("\ufeff").removesuffix("\x1a")
                    line += piece.endswith("\n")
        except UnicodeError:
            problem = f"the text is not valid {self._encoding.upper()}. Save it as UTF-8, or name its encoding:"
            excel = "Excel on Western Windows writes"
            advice = Advice(f'{excel} encoding="cp1252".', f"{excel} --encoding cp1252.")
            raise self.error(line, problem, advice) from None
        except (OSError, EOFError, zlib.error) as error:
            raise self.error(line, f"the file cannot be read further: {error}.") from None

    def lines(self) -> Iterator[str]:
        number, line = 1, ""
        for piece in self.pieces():
            line += piece
            if len(line) > MAX_ROW_CHARS:
                raise self.too_long(number)
            if line.endswith("\n"):
                yield line
                number, line = number + 1, ""
        if line:
            yield line

    def _open(self) -> gzip.GzipFile | io.BufferedReader:
        return gzip.open(self._path) if self._is_compressed else self._path.open("rb")
