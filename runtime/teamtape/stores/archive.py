"""The file that a session is exported to: JSON Lines, with a header, the rows, and an end.

Each line has a `check`: a digest of its content and of the check before it. It is taken over the values and
not the bytes, so a file may be saved with other line ends or spacing, but no line can be lost or changed unseen.
"""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import ValidationError

from teamtape.schema.base import decoded, digest
from teamtape.schema.codec import decode_events, decode_stored, json_text
from teamtape.schema.errors import StorageError
from teamtape.schema.events import FORMAT_VERSION, Event
from teamtape.stores.formats import refuse_newer
from teamtape.stores.scan import Stored

_ROW_TYPES = {"session": int, "top": int, "position": int, "at": int | float, "path": str, "events": list}


class Header(NamedTuple):
    session_id: str
    key: int


class Line(NamedTuple):
    number: int
    row: Stored
    events: list[Event]


class Writer:
    def __init__(self, file: IO[str], header: Header) -> None:
        self._file, self._check = file, ""
        self._write({"teamtape": "session", "format": FORMAT_VERSION, **header._asdict()})

    def add(self, row: Stored) -> None:
        decode_stored(row.data, row.position, row.session)  # Of what we cannot read, we cannot tell what it needs.
        fields = row._asdict()
        fields["events"] = json.loads(fields.pop("data"))
        self._write(fields)

    def end(self) -> None:
        self._write({"teamtape": "end"})

    def _write(self, fields: dict[str, Any]) -> None:
        self._check = digest(self._check, fields)
        self._file.write(json.dumps(fields | {"check": self._check}, ensure_ascii=False, separators=(",", ":")) + "\n")


@contextmanager
def writing(path: Path, header: Header) -> Iterator[Writer]:
    """A file appears whole or not at all. A pipe is written to directly."""
    direct = path.exists() and not path.is_file()
    target = path if direct else path.resolve()
    draft = path if direct else target.with_name(f".teamtape-{secrets.token_hex(4)}.part")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                yield (writer := Writer(file, header))
                writer.end()
                if not direct:
                    file.flush()
                    os.fsync(file.fileno())
            if not direct:
                draft.replace(target)
        finally:
            if not direct:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


class Reader:
    """Making one checks the whole file, so that nothing is stored from a bad one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file. Give the path of one that export_session wrote.")
        for _ in self.lines():
            pass

    def problem(self, number: int, what: str) -> StorageError:
        return StorageError(f"{self.path}, line {number}: {what} Nothing was imported.")

    def _damaged(self, number: int, what: str) -> StorageError:
        return self.problem(number, f"the file is damaged: {what}. Export the session again.")

    def lines(self) -> Iterator[Line]:
        check, ended, number = "", False, 0
        for number, text in self._texts():
            fields = self._fields(number, text, first=not check)
            if ended:
                raise self.problem(number, "there is more after the end of the session. A file holds one session.")
            if fields.pop("check", None) != (expected := digest(check, fields)):
                raise self._damaged(number, "this line was changed, or the one before it is missing")
            if not check:
                self.header = Header(fields["session_id"], fields["key"])
            elif not (ended := fields.get("teamtape") == "end"):
                yield self._line(number, fields)
            check = expected
        if not check:
            raise self.problem(1, "the file is empty.")
        if not ended:
            raise self._damaged(number, "it is cut short after this line")

    def _texts(self) -> Iterator[tuple[int, str]]:
        try:
            # Bytes that are not text become a character that fails the line's check.
            with self.path.open("rb") as file, decoded(file, errors="replace") as lines:
                yield from ((number, text) for number, text in enumerate(lines, 1) if text.strip())
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _fields(self, number: int, text: str, first: bool) -> dict[str, Any]:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        if first and not (isinstance(fields, dict) and fields.get("teamtape") == "session"):
            raise self.problem(number, "this is not the start of a session that teamtape exported.")
        if not isinstance(fields, dict):
            raise self._damaged(number, "this line is not a JSON object" if text[-1] == "\n" else "it is cut short")
        if first and isinstance(version := fields.get("format"), int):
            refuse_newer(f"{self.path}, line {number}: the file", version, "Nothing was imported.")
        if first and not (isinstance(fields.get("session_id"), str) and isinstance(fields.get("key"), int)):
            raise self._damaged(number, "the header names no session")
        return fields

    def _line(self, number: int, fields: dict[str, Any]) -> Line:
        if not all(isinstance(fields.get(name), kind) for name, kind in _ROW_TYPES.items()) or not fields["events"]:
            raise self._damaged(number, "this line is not a row of a tape")
        text = json_text(fields["events"])
        try:
            events = decode_events(text)
        except ValidationError:
            raise self.problem(number, "this release cannot read one of its events. Upgrade teamtape.") from None
        row = Stored(fields["session"], fields["top"], fields["position"], fields["at"], fields["path"], text.encode())
        return Line(number, row, events)
