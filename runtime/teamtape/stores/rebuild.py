"""Making the indexes again from the events."""

from collections import Counter
from collections.abc import Iterable

from teamtape.schema import events as ev
from teamtape.schema.codec import decode_stored
from teamtape.schema.errors import StorageError
from teamtape.stores import drafts, texts
from teamtape.stores.rows import RunRow
from teamtape.stores.sql import Connection
from teamtape.stores.tapes import DELETED, Stored, Tapes, hide, pages, places_of

# Who is driving a run is part of its lease and not of its events. Losing that would interrupt the run.
_OWNED = """SELECT r.owner, r.control, r.run_id, r.epoch FROM {t}_runs r
    JOIN {t}_leases l ON l.owner = r.owner WHERE l.renewed_at > ?"""
_GIVE_BACK = "UPDATE {t}_runs SET owner = ?, control = ? WHERE run_id = ? AND epoch = ?"
_RECENT_LEASE_SECONDS = 60


async def rebuild_indexes(connection: Connection, now: float) -> None:
    owned = await connection.fetch(_OWNED, [now - _RECENT_LEASE_SECONDS])
    for table in ("sessions", "runs", "turns", "batches", "replies", "words"):
        await connection.fetch(f"DELETE FROM {{t}}_{table}")
    keys = [key for (key,) in await connection.fetch("SELECT DISTINCT session FROM {t}_events")]
    uses = await _replay_all(connection, keys)
    await connection.execute_many(_GIVE_BACK, owned)
    await drafts.remove_unowned(connection)
    counted = await connection.fetch("SELECT digest, uses FROM {t}_texts")
    wrong = [(uses[name], name) for name, count in counted if uses[name] != count]
    await connection.execute_many("UPDATE {t}_texts SET uses = ? WHERE digest = ?", wrong)
    await connection.fetch("DELETE FROM {t}_texts WHERE uses = 0")


async def reindex(connection: Connection, keys: Iterable[int], now: float) -> None:
    """Index some sessions afresh. Batches keep their totals, to which a replay would add a second time."""
    owned = await connection.fetch(_OWNED, [now - _RECENT_LEASE_SECONDS])
    batches = await connection.fetch("SELECT spent, name FROM {t}_batches")
    rows = [(key,) for key in keys]
    for table, column in (("sessions", "key"), ("runs", "session"), ("turns", "session"), ("words", "session")):
        await connection.execute_many(f"DELETE FROM {{t}}_{table} WHERE {column} = ?", rows)
    await _replay_all(connection, [key for (key,) in rows])
    await connection.execute_many(_GIVE_BACK, owned)
    await drafts.remove_unowned(connection)
    await connection.execute_many("UPDATE {t}_batches SET spent = ? WHERE name = ?", batches)


async def _replay_all(connection: Connection, keys: list[int]) -> Counter[str]:
    """Returns how often each long text is used."""
    cache, sessions = texts.TextCache(), []
    statement = "SELECT session, top, position, at, path, data FROM {t}_events WHERE session = ? AND top = 0"
    for key in keys:
        own = sorted(map(Stored._make, await connection.fetch(statement, [key])))
        first = await Tapes(connection, cache).first_event(key, 0, own[0].position) if own else None
        if not isinstance(first, ev.SessionOpened):
            raise StorageError(f"The tape is damaged: session {key} has lost its first event. Restore a backup.")
        sessions.append((len(first.lineage), key, first, own[0].at, own[-1].data == DELETED))
    uses: Counter[str] = Counter()
    # A forked session's answers build on its ancestors', so those go first.
    for _, key, opened, at, hidden in sorted(sessions, key=lambda each: each[:2]):
        await _replay(Tapes(connection, cache), key, opened, at, hidden, uses)
    return uses


async def _replay(
    tapes: Tapes, key: int, opened: ev.SessionOpened, at: float, hidden: bool, uses: Counter[str]
) -> None:
    session = tapes.index_session(key, opened, at)
    if hidden:
        session.session_id = None  # Another session may have the id by now.
    runs: dict[int, RunRow | None] = {}
    async for page in pages(tapes.connection, key, await places_of(tapes.connection, key)):
        for row, whole in zip(page, await tapes.whole([row.data for row in page]), strict=True):
            uses.update(texts.references(row.data))
            for event in decode_stored(whole, row.position, key):
                runs[row.top] = await tapes.index(session, runs.get(row.top), row.path, event, row.position, row.at)
            session.position, session.updated_at = row.position, row.at
            tapes.changed(session)
        await tapes.flush()
    if hidden:
        await hide(tapes.connection, key)
