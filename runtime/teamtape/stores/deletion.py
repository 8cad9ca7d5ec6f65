"""Deleting a session: it is hidden, and then whatever nothing else refers to is erased."""

import json
import time
from collections import Counter
from collections.abc import Iterable

from teamtape.core.state import unfinished
from teamtape.stores import tapes as stored, texts
from teamtape.stores.reading import UNDER_WAY
from teamtape.stores.references import References, extents, forks_elsewhere
from teamtape.stores.rows import SessionRow
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.tapes import Tapes


async def delete_session(tapes: Tapes, session_id: str, user_id: str | None, cascade: bool) -> bool:
    if not (doomed := await find(tapes, session_id, user_id, cascade)):
        return False
    if cascade:
        doomed = await _with_dependants(tapes.connection, doomed)
    for each in doomed:
        if each.session_id is not None:
            await _close(tapes, each, time.time())
    keys = {each.key for each in doomed}
    await sweep(tapes.connection, keys, despite_evaluations=keys if cascade else set())
    if cascade and await tapes.connection.has_table("evaluations"):
        # An evaluation keeps each item's answer beside its scores. That copy goes with the run; the scores stay.
        await tapes.connection.fetch(
            """UPDATE {t}_eval_items SET content = NULL, error = NULL WHERE run_id IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM {t}_runs r WHERE r.run_id = {t}_eval_items.run_id)"""
        )
    return True


async def find(tapes: Tapes, session_id: str, user_id: str | None, cascade: bool) -> list[SessionRow]:
    """A cascade also finds what an earlier deletion of this id spared, or else nothing could ever erase that."""
    found = [session] if (session := await tapes.session(session_id)) else []
    if cascade and not found:
        statement = """SELECT s.key, e.data FROM {t}_sessions s JOIN {t}_events e ON e.session = s.key AND e.top = 0
            WHERE s.session_id IS NULL"""
        rows = await tapes.connection.fetch(statement)
        for (key, _), whole in zip(rows, await tapes.whole([data for _, data in rows]), strict=True):
            if json.loads(whole)[0].get("session_id") == session_id:
                found += await stored.sessions_where(tapes.connection, "key", [key])
    return [session for session in found if user_id in (None, session.user_id)]


async def _close(tapes: Tapes, session: SessionRow, now: float) -> None:
    statement = "SELECT run_id FROM {t}_runs WHERE session = ? AND status IN (?,?)"
    for (run_id,) in await tapes.connection.fetch(statement, [session.key, *(status.value for status in UNDER_WAY)]):
        ended = unfinished("cancelled", "Its session was deleted.")
        await tapes.append(session, await tapes.run(run_id), "", [ended], now)
    await tapes.flush()
    await stored.mark_deleted(tapes.connection, session.key, now)
    await stored.hide(tapes.connection, session.key)


async def _descendants(connection: Connection, key: int) -> list[SessionRow]:
    found: list[SessionRow] = []
    parents = [key]
    while children := await stored.sessions_where(connection, "parent", parents):
        found += children
        parents = [child.key for child in children]
    return found


async def _with_dependants(connection: Connection, sessions: list[SessionRow]) -> list[SessionRow]:
    """The sessions, those forked from them, those that hold a fork of one of their runs, and so on from each."""
    found = {session.key: session for session in sessions}
    pending = list(found)
    while pending:
        key = pending.pop()
        holders = {fork.session for fork in await forks_elsewhere(connection, key)}
        for row in await stored.sessions_where(connection, "key", holders) + await stored.sessions_where(
            connection, "parent", [key]
        ):
            if row.key not in found:
                found[row.key] = row
                pending.append(row.key)
    return list(found.values())


async def sweep(connection: Connection, keys: Iterable[int], despite_evaluations: Iterable[int] = ()) -> None:
    """Erase what is no longer referred to in these hidden sessions, and then in those that they referred to."""
    pending, forced, seen = set(keys), set(despite_evaluations), set()
    while pending:
        key = max(pending)  # References mostly point back in time, so this way most sessions are swept once.
        pending.remove(key)
        session = await stored.session_by_key(connection, key)
        if session is None or session.session_id is not None:
            continue
        forks = await extents(connection, "r.session = ? AND r.needs IS NOT NULL", [key])
        sources = {base.session for base, _ in await References(connection).bases_of(forks)}
        if await _erase_unreferenced(connection, key, key in forced) or key not in seen:
            pending |= (sources | {part.key for part in session.ancestors()}) - {key}
        seen.add(key)


async def _erase_unreferenced(connection: Connection, key: int, despite_evaluations: bool) -> bool:
    references = References(connection)
    living = [session for session in await _descendants(connection, key) if session.session_id is not None]
    if parts := [part for session in living for part in session.ancestors() if part.key == key]:
        await references.add_parts(key, parts)
    await references.add_runs(await references.bases_of(await forks_elsewhere(connection, key)))
    if not despite_evaluations:
        evaluated = await extents(connection, "r.session = ? AND r.batch IS NOT NULL", [key])
        await references.add_runs((run, run.last) for run in evaluated)
    kept = set(await references.places(key))
    places = await stored.places_of(connection, key)
    if kept:
        statement = "SELECT position FROM {t}_events WHERE session = ? AND top = 0 AND data = ?"
        kept |= {stored.Place(position, 0) for (position,) in await connection.fetch(statement, [key, stored.DELETED])}
    else:
        await connection.fetch("DELETE FROM {t}_sessions WHERE key = ?", [key])
    await _erase(connection, key, [place for place in places if place not in kept])
    return len(kept) < len(places)


async def _erase(connection: Connection, key: int, places: list[stored.Place]) -> None:
    uses: Counter[str] = Counter()
    async for page in stored.pages(connection, key, places):
        uses.update(name for row in page for name in texts.references(row.data))
        statement = "DELETE FROM {t}_events WHERE session = ? AND top = ? AND position = ?"
        await connection.execute_many(statement, [(key, row.top, row.position) for row in page])
    statement = "UPDATE {t}_texts SET uses = uses - ? WHERE digest = ?"
    await connection.execute_many(statement, [(count, name) for name, count in uses.items()])
    await fetch_in(connection, "DELETE FROM {t}_texts WHERE uses <= 0 AND digest IN (...)", uses)

    gone = {place.position for place in places}
    runs = await connection.fetch("SELECT run_id, top FROM {t}_runs WHERE session = ?", [key])
    await fetch_in(connection, "DELETE FROM {t}_runs WHERE run_id IN (...)", [run for run, top in runs if top in gone])
    turns = await connection.fetch("SELECT session, turn, position FROM {t}_turns WHERE session = ?", [key])
    statement = "DELETE FROM {t}_turns WHERE session = ? AND turn = ? AND position = ?"
    await connection.execute_many(statement, [tuple(turn) for turn in turns if turn[2] in gone])
