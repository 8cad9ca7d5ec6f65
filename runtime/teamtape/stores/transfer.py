"""Moving a session between databases. Rows keep their keys and positions, so a row is the same row everywhere."""

from collections.abc import Iterable
from itertools import groupby, islice
from pathlib import Path

from teamtape.schema import events as ev
from teamtape.schema.errors import StorageError
from teamtape.stores import archive
from teamtape.stores.lookup import session_or_raise
from teamtape.stores.rebuild import reindex
from teamtape.stores.references import References, extents
from teamtape.stores.scan import DELETED, PAGE, insert, mark_deleted, pages, places_of, session_by_key
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.tapes import Tapes


async def export_session(tapes: Tapes, session_id: str, user_id: str | None, path: Path) -> bool:
    connection, session = tapes.connection, await session_or_raise(tapes, session_id, user_id)
    references = References(connection)
    for part in session.ancestors():
        await references.add_parts(part.key, [part])
    await references.add_runs((run, run.last) for run in await extents(connection, "r.session = ?", [session.key]))
    with archive.writing(path, archive.Header(session_id, session.key)) as writer:
        for key in [*sorted(references.sessions() - {session.key}), session.key]:
            places = await (places_of(connection, key) if key == session.key else references.places(key))
            async for page in pages(connection, key, places):
                for row, whole in zip(page, await tapes.whole([row.data for row in page]), strict=True):
                    writer.add(row._replace(data=whole))
    return True


async def import_session(tapes: Tapes, file: archive.Reader, now: float) -> None:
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

    def __init__(self, connection: Connection, file: archive.Reader, key: int) -> None:
        self._connection, self._file, self._key = connection, file, key
        self._is_source = key != file.header.key

    async def add(self, lines: Iterable[archive.Line], now: float) -> bool:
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

    def _is_missing(self, line: archive.Line, here: dict[int, tuple[object, ...]], name: str | None) -> bool:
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

    async def _check_run_ids(self, page: list[archive.Line]) -> None:
        starts = {
            event.turn.run_id: line.number
            for line in page
            if isinstance(event := line.events[0], ev.Started) and event.turn
        }
        if taken := await fetch_in(self._connection, "SELECT run_id FROM {t}_runs WHERE run_id IN (...)", starts):
            run_id = taken[0][0]
            raise self._file.problem(
                starts[run_id],
                f"this database has another run {run_id!r}. Delete its session, or use another database.",
            )
