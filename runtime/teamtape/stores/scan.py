"""A session's stored rows, a page at a time, for the jobs that go through all of them."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from teamtape.schema.codec import encode, json_list
from teamtape.schema.events import SessionDeleted
from teamtape.stores import texts
from teamtape.stores.rows import SESSION_COLUMNS, SessionRow
from teamtape.stores.sql import Connection
from teamtape.stores.tapes import SAVE_EVENTS

PAGE = 400
DELETED = json_list([encode(SessionDeleted())[1]]).encode()
"""The last row of a hidden session."""

_SAVE_TEXT = """INSERT INTO {t}_texts (digest, uses, body) VALUES (?,?,?)
    ON CONFLICT (digest) DO UPDATE SET uses = {t}_texts.uses + 1"""


class Place(NamedTuple):
    position: int
    top: int


class Stored(NamedTuple):
    session: int
    top: int
    position: int
    at: float
    path: str
    data: bytes


async def session_by_key(connection: Connection, key: int) -> SessionRow | None:
    rows = await connection.fetch(f"SELECT {SESSION_COLUMNS} FROM {{t}}_sessions WHERE key = ?", [key])
    return SessionRow(*rows[0]) if rows else None


async def places_of(connection: Connection, key: int) -> list[Place]:
    """Oldest first."""
    rows = await connection.fetch("SELECT position, top FROM {t}_events WHERE session = ?", [key])
    return sorted(Place(*row) for row in rows)


async def pages(connection: Connection, key: int, places: Sequence[Place]) -> AsyncIterator[list[Stored]]:
    """The rows at these places, which must be in order."""
    for start in range(0, len(places), PAGE):
        some = places[start : start + PAGE]
        tops, positions = {place.top for place in some}, {place.position for place in some}
        statement = (
            "SELECT session, top, position, at, path, data FROM {t}_events"
            f" WHERE session = ? AND position >= ? AND position <= ? AND top IN ({','.join('?' * len(tops))})"
        )
        rows = await connection.fetch(statement, [key, some[0].position, some[-1].position, *tops])
        yield sorted((Stored(*row) for row in rows if row[2] in positions), key=lambda row: row.position)


async def insert(connection: Connection, rows: Sequence[Stored]) -> None:
    """Store whole rows at their own positions, without indexing them."""
    short, long_texts = [], []
    for row in rows:
        data, found = texts.split(row.data)
        short.append(row._replace(data=data))
        long_texts += [(name, 1, body) for name, body in found]
    await connection.execute_many(SAVE_EVENTS, short)
    await connection.execute_many(_SAVE_TEXT, long_texts)


async def mark_deleted(connection: Connection, key: int, at: float) -> None:
    [(last,)] = await connection.fetch("SELECT max(position) FROM {t}_events WHERE session = ?", [key])
    await insert(connection, [Stored(key, 0, last + 1, at, "", DELETED)])


async def hide(connection: Connection, key: int) -> None:
    """Free the session's id, and forget its state. Those forked from it have their own."""
    await connection.fetch("UPDATE {t}_sessions SET session_id = NULL, state = '{}' WHERE key = ?", [key])
