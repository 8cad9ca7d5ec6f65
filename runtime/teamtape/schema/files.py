"""A document for a model to read: a PDF, or text."""

import base64
import codecs
import io
import mimetypes
import re
from typing import Any

from pydantic import Field

from teamtape.schema.base import MAX_FILE_BYTES, Record, decoded, valid_text
from teamtape.schema.errors import ConfigurationError

PDF = "application/pdf"
# Readers allow anything in the first kilobyte of a PDF, and mail programs leave a few bytes there.
_PDF_START = re.compile(rb"[\s\0-\x1f\x80-\xff]{0,1024}%PDF-")


_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class File(Record):
    """`File("report.pdf")`, `File(content=b"...", name="report.pdf")` or `File(url="https://...")`.

    A path is read at once. An address is fetched when the file is given to a run, or returned by a tool.
    """

    name: str
    media_type: str = ""
    data: str = Field(default="", repr=False)
    """The content, in base64."""
    url: str | None = Field(default=None, repr=False)
    """Set only until it has been fetched."""

    def __init__(self, path: Any = None, *, content: bytes | str | None = None, **fields: Any) -> None:
        if sum(source is not None for source in (path, content, fields.get("url"), fields.get("data") or None)) != 1:
            raise ConfigurationError("A File takes one of a path, content= and url=.")
        if unknown := sorted(fields.keys() - type(self).model_fields.keys()):
            raise ConfigurationError(f"File has no keyword {unknown[0]!r}. It takes a path, content, url and name.")
        place = str(fields.get("url") or "").partition("?")[0] if path is None else str(path)
        fields["name"] = name = valid_text(fields.get("name") or re.split(r"[/\\]", place)[-1] or "file")
        if path is not None or content is not None:
            data = _read(path) if content is None else content.encode() if isinstance(content, str) else bytes(content)
            fields |= {"media_type": _media_type(name, data), "data": base64.b64encode(data).decode()}
        super().__init__(**fields)

    @property
    def content(self) -> bytes:
        """The file's bytes."""
        return base64.b64decode(self.data)

    @property
    def text(self) -> str | None:
        """The decoded text, or None for a PDF."""
        return None if self.media_type == PDF else _text(self.content)

    @property
    def size(self) -> int:
        """The size in bytes."""
        return len(self.data) * 3 // 4 - self.data[-2:].count("=")


def _read(path: Any) -> bytes:
    try:
        with open(path if isinstance(path, str) else path.__fspath__(), "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"Cannot read the file {path}: {error.strerror}.") from None
    except AttributeError:
        raise ConfigurationError(f"A file's path is text or a Path, and this is a {type(path).__name__}.") from None


def _text(data: bytes) -> str:
    return decoded(io.BufferedReader(io.BytesIO(data))).read()


def _media_type(name: str, data: bytes) -> str:
    """By the content, since a download that failed is often a web page under a PDF's name."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigurationError(f"The file {name} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    if _PDF_START.match(data):
        return PDF
    named = mimetypes.guess_type(name)[0] or ""
    try:
        # Without its mark, a NUL would be taken for half of a character of UTF-16.
        text = _text(data) if b"\0" not in data[:4] or data.startswith(_MARKS) else "\0"
    except UnicodeDecodeError:
        text = "\0"
    if not text.strip():
        raise ConfigurationError(f"The file {name} is empty.")
    if named == PDF:
        raise ConfigurationError(f"The file {name} is named as a PDF, and is not one.")
    if "\0" in text:
        advice = "Pass an image in images=." if named.startswith("image/") else "Save it as one of those."
        raise ConfigurationError(f"The file {name} is neither a PDF nor text in UTF-8, UTF-16 or UTF-32. {advice}")
    return named if named.startswith("text/") else "text/plain"
