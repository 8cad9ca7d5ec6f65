"""Export and import. Rows keep their keys and positions, so a row is the same row in every database.

The file is JSON Lines, with a header, the rows, and an end. Each line has a `check`: a digest of its content and of the
check before it. It is taken over the values and not the bytes, so a file may be saved with other line ends or spacing,
but no line can be lost or changed unseen.
"""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from pydantic import ValidationError

from teamtape.schema import events as ev
from teamtape.schema.base import decoded, digest, json_or
from teamtape.schema.codec import decode_events, decode_stored, json_text
from teamtape.schema.errors import StorageError
from teamtape.schema.events import FORMAT_VERSION, Event
from teamtape.stores.formats import refuse_newer
from teamtape.stores.reading import session_or_raise
from teamtape.stores.rebuild import reindex
from teamtape.stores.references import References, extents
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.tapes import DELETED, PAGE, Stored, Tapes, insert, mark_deleted, pages, places_of, session_by_key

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
def replacing(path: str | os.PathLike[str], encoding: str) -> Iterator[TextIO]:
    """A file appears whole or not at all. A pipe or a device is written to directly."""
    if (target := Path(path).expanduser()).exists() and not target.is_file():
        with target.open("w", encoding=encoding, newline="") as file:
            yield file
        return
    draft = (target := target.resolve()).with_name(f".teamtape-{secrets.token_hex(8)}.part")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("w", encoding=encoding, newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, header: Header) -> Iterator[Writer]:
    try:
        with replacing(path, "utf-8") as file:
            yield (writer := Writer(file, header))
            writer.end()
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
        fields = json_or(text)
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


async def export_session(tapes: Tapes, session_id: str, user_id: str | None, path: Path) -> bool:
    connection, session = tapes.connection, await session_or_raise(tapes, session_id, user_id)
    references = References(connection)
    for part in session.ancestors():
        await references.add_parts(part.key, [part])
    await references.add_runs((run, run.last) for run in await extents(connection, "r.session = ?", [session.key]))
    with writing(path, Header(session_id, session.key)) as writer:
        for key in [*sorted(references.sessions() - {session.key}), session.key]:
            places = await (places_of(connection, key) if key == session.key else references.places(key))
            async for page in pages(connection, key, places):
                for row, whole in zip(page, await tapes.whole([row.data for row in page]), strict=True):
                    writer.add(row._replace(data=whole))
    return True


async def import_session(tapes: Tapes, file: Reader, now: float) -> None:
    """Add the rows that are missing. Other sessions' rows come as hidden sessions, unless those are here."""
    name, own = file.header
    if (taken := await tapes.session(name)) and taken.key != own:
        raise file.problem(1, f"this database has another session {name!r}. Delete that, or use another database.")
    changed = [
        key
        for key, lines in groupby(file.lines(), key=lambda line: line.row.session)
        if await _Merge(tapes.connection, file, key).add(lines, now)
    ]
    await reindex(tapes.connection, changed, now)
    if await Tapes(tapes.connection).session(name) is None:
        raise StorageError(f"{file.path} does not hold the session {name!r}. Nothing was imported.")


class _Merge:
    """The file's rows of one session, against those that the database has of it."""

    def __init__(self, connection: Connection, file: Reader, key: int) -> None:
        self._connection, self._file, self._key = connection, file, key
        self._is_source = key != file.header.key

    async def add(self, lines: Iterable[Line], now: float) -> bool:
        """Whether the session needs indexing."""
        session = await session_by_key(self._connection, self._key)
        name = session.session_id if session else None
        statement = "SELECT position, top, at, path FROM {t}_events WHERE session = ? AND NOT (top = 0 AND data = ?)"
        here = {row[0]: tuple(row[1:]) for row in await self._connection.fetch(statement, [self._key, DELETED])}
        missing = (line for line in lines if self._is_missing(line, here, name))
        page = list(islice(missing, PAGE))
        if not page and (name is not None or self._is_source):
            return False
        statement = "DELETE FROM {t}_events WHERE session = ? AND top = 0 AND data = ?"
        await self._connection.fetch(statement, [self._key, DELETED])
        while page:
            await self._check_run_ids(page)
            await insert(self._connection, [line.row for line in page])
            page = list(islice(missing, PAGE))
        if self._is_source:
            await mark_deleted(self._connection, self._key, now)
        return True

    def _is_missing(self, line: Line, here: dict[int, tuple[object, ...]], name: str | None) -> bool:
        row = line.row
        if row.position in here:
            if here[row.position] == (row.top, row.at, row.path):
                return False
            which = f"session {name!r}" if name else "a deleted session that is still referred to"
            raise self._file.problem(
                line.number, f"{which} went on differently in this database. Import into another one."
            )
        if self._is_source and name is not None:
            raise self._file.problem(
                line.number, f"this needs a later state of session {name!r} than is here. Import that session first."
            )
        return True

    async def _check_run_ids(self, page: list[Line]) -> None:
        starts = {
            event.turn.run_id: line.number
            for line in page
            if isinstance(event := line.events[0], ev.Started) and event.turn
        }
        if taken := await fetch_in(self._connection, "SELECT run_id FROM {t}_runs WHERE run_id IN (...)", starts):
            run_id = taken[0][0]
            problem = f"this database has another run {run_id!r}. Delete its session, or use another database."
            raise self._file.problem(starts[run_id], problem)
