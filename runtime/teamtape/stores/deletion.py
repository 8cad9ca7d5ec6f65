"""Deleting a session or an evaluation: whatever nothing else refers to is erased, and the rest when that changes.

What is spared meanwhile is marked. A session is hidden, and an evaluation's run is dropped: its batch becomes ''.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from teamtape.core.state import unfinished
from teamtape.schema.codec import json_text
from teamtape.schema.errors import SessionBusyError
from teamtape.schema.events import FORMAT_VERSION, Ancestor
from teamtape.stores import drafts, tapes as stored, texts
from teamtape.stores.reading import UNDER_WAY
from teamtape.stores.rebuild import reindex
from teamtape.stores.references import References, extents, forks_elsewhere
from teamtape.stores.replies import reusers_of
from teamtape.stores.rows import LEASE_SECONDS, SessionRow
from teamtape.stores.sql import Connection, fetch_in
from teamtape.stores.tapes import Tapes


async def delete_session(tapes: Tapes, session_id: str, user_id: str | None, cascade: bool) -> bool:
    if not (doomed := await find(tapes, session_id, user_id, cascade)):
        return False
    if cascade:
        doomed = await _with_dependants(tapes.connection, doomed)
        doomed = await _with_dependants(tapes.connection, doomed + await _judges_and_users(tapes.connection, doomed))
    for each in doomed:
        if each.session_id is not None:
            await _close(tapes, each, time.time())
    keys = {each.key for each in doomed}
    await sweep(tapes.connection, keys, despite_evaluations=keys if cascade else set())
    if cascade:
        await _erase_copies(tapes.connection)
    return True


async def _judges_and_users(connection: Connection, sessions: list[SessionRow]) -> list[SessionRow]:
    """The sessions of those who were shown these items' answers."""
    statement = """SELECT other.session FROM {t}_eval_items i JOIN {t}_runs r ON r.run_id = i.run_id
        JOIN {t}_eval_runs e ON e.evaluation = i.evaluation AND e.position = i.position AND e.repeat = i.repeat
        JOIN {t}_runs other ON other.run_id = e.run_id WHERE r.session IN (...)"""
    rows = await fetch_in(connection, statement, [session.key for session in sessions])
    return await stored.sessions_where(connection, "key", {key for (key,) in rows})


async def _erase_copies(connection: Connection) -> None:
    """An evaluation keeps each item's answer beside its scores. That copy goes with the run; the scores stay."""
    gone = "run_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM {t}_runs r WHERE r.run_id = {t}_eval_items.run_id)"
    await connection.fetch(f"UPDATE {{t}}_eval_items SET content = NULL, error = NULL, outcome = NULL WHERE {gone}")
    await connection.fetch(
        f"""UPDATE {{t}}_eval_scores SET explanation = NULL WHERE (evaluation, position, repeat)
        IN (SELECT evaluation, position, repeat FROM {{t}}_eval_items WHERE {gone})"""
    )
    await connection.fetch(
        "DELETE FROM {t}_replies WHERE NOT EXISTS (SELECT 1 FROM {t}_sessions s WHERE s.key = {t}_replies.session)"
    )


async def find_evaluation(connection: Connection, name: str) -> dict[str, str]:
    """By name, the keys of the evaluation or search, of its parts, and of theirs."""
    if not await connection.has_table("evaluations"):
        return {}
    found = dict(map(tuple, await connection.fetch("SELECT name, key FROM {t}_evaluations WHERE name = ?", [name])))
    wholes = [name] if await connection.has_table("reports") else []
    while parts := await fetch_in(connection, "SELECT name, key FROM {t}_evaluations WHERE part_of IN (...)", wholes):
        found |= dict(map(tuple, parts))
        wholes = [part for part, _ in parts]
    return found


async def delete_evaluation(connection: Connection, name: str) -> bool:
    if not (keys := await find_evaluation(connection, name)):
        return False
    names = {name, *keys}
    statement = """SELECT 1 FROM {t}_runs r JOIN {t}_leases l ON l.owner = r.owner
        WHERE r.status = 'RUNNING' AND r.status <> 'COMPLETED' AND l.renewed_at > ? AND r.batch IN (...) LIMIT 1"""
    if await fetch_in(connection, statement, names, [time.time() - LEASE_SECONDS]):
        raise SessionBusyError(
            f"The evaluation {name!r} has runs under way, so nothing was deleted. Let it finish, or stop it. "
            f"If its process has died, try again in {LEASE_SECONDS} seconds."
        )
    for table in ("eval_rows", "eval_items", "eval_scores", "eval_runs"):
        await fetch_in(connection, f"DELETE FROM {{t}}_{table} WHERE evaluation IN (...)", keys.values())
    for table, column in (("evaluations", "name"), ("batches", "name"), ("replies", "batch"), ("reports", "subject")):
        await fetch_in(connection, f"DELETE FROM {{t}}_{table} WHERE {column} IN (...)", names)
    batches = await fetch_in(connection, "SELECT DISTINCT batch FROM {t}_runs WHERE batch IN (...)", names)
    await sweep(connection, {key for (batch,) in batches for key in await _drop_runs(connection, batch)})
    await drafts.remove_unowned(connection)
    return True


async def _drop_runs(connection: Connection, batch: str) -> set[int]:
    """Returns their sessions. The events change too, or a rebuild would charge the next evaluation of that name."""
    runs = await connection.fetch("SELECT run_id, session FROM {t}_runs WHERE batch = ?", [batch])
    read = """SELECT e.session, e.top, e.data FROM {t}_runs r
        JOIN {t}_events e ON e.session = r.session AND e.top = r.top AND e.position = r.top WHERE r.run_id IN (...)"""
    # PostgreSQL refuses to write a row that says format 1, even by an update.
    write = f"""UPDATE {{t}}_events SET data = ?, format = {FORMAT_VERSION}
        WHERE session = ? AND top = ? AND position = ?"""
    for start in range(0, len(runs), stored.PAGE):
        uses, rows = Counter[str](), []
        for session, top, data in await fetch_in(
            connection, read, [run for run, _ in runs[start : start + stored.PAGE]]
        ):
            events = json.loads(data)
            uses.update(texts.references(json.dumps(events[0]["turn"]["batch"]).encode()))  # A long name is a text.
            events[0]["turn"]["batch"] = ""
            rows.append((json.dumps(events, ensure_ascii=False, separators=(",", ":")).encode(), session, top, top))
        await connection.execute_many(write, rows)
        await _release(connection, uses)
    await connection.fetch("UPDATE {t}_runs SET batch = '' WHERE batch = ?", [batch])
    return {session for _, session in runs}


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
    await _hide(tapes.connection, session)


async def _descendants(connection: Connection, key: int) -> list[SessionRow]:
    found: list[SessionRow] = []
    parents = [key]
    while children := await stored.sessions_where(connection, "parent", parents):
        found += children
        parents = [child.key for child in children]
    return found


async def _with_dependants(connection: Connection, sessions: list[SessionRow]) -> list[SessionRow]:
    """The sessions, those forked from them, those with a fork of their runs or a copy of their replies, and so on."""
    found = {session.key: session for session in sessions}
    pending = list(found)
    while pending:
        key = pending.pop()
        holders = {fork.session for fork in await forks_elsewhere(connection, key)} | await reusers_of(connection, key)
        for row in await stored.sessions_where(connection, "key", holders) + await stored.sessions_where(
            connection, "parent", [key]
        ):
            if row.key not in found:
                found[row.key] = row
                pending.append(row.key)
    return list(found.values())


async def sweep(connection: Connection, keys: Iterable[int], despite_evaluations: Iterable[int] = ()) -> None:
    """Erase what is deleted and no longer referred to in these sessions, and then in those that they referred to."""
    pending, forced, seen = set(keys), set(despite_evaluations), set()
    while pending:
        sessions = {each.key: each for each in await stored.sessions_where(connection, "key", pending)}
        settled, pending = await _erase_dropped(connection, sessions)
        # References mostly point back in time, so this way most sessions are swept once.
        for key in sorted(sessions.keys() - settled, reverse=True):
            if (session := sessions[key]).session_id is not None:
                continue
            pending.discard(key)
            forks = await extents(connection, "r.session = ? AND r.needs IS NOT NULL", [key])
            sources = {base.session for base, _ in await References(connection).bases_of(forks)}
            if await _erase_unreferenced(connection, key, key in forced) or key not in seen:
                pending |= (sources | {part.key for part in session.ancestors()}) - {key}
            seen.add(key)


class _Run(NamedTuple):
    run_id: str
    session: int
    top: int
    turn: int
    needs: str | None
    batch: str | None


async def _erase_dropped(connection: Connection, sessions: dict[int, SessionRow]) -> tuple[set[int], set[int]]:
    """Erase the dropped runs that nothing needs. An evaluation has thousands of sessions, so all are done at once.

    Returns the sessions that this settles, and those to sweep next.
    """
    statement = """SELECT run_id, session, top, turn, needs, batch FROM {t}_runs r WHERE session IN (...)
        AND EXISTS (SELECT 1 FROM {t}_runs dropped WHERE dropped.session = r.session AND dropped.batch = '')"""
    runs_in = defaultdict[int, list[_Run]](list)
    for run in map(_Run._make, await fetch_in(connection, statement, sessions)):
        runs_in[run.session].append(run)
    parents = {child.parent or 0 for child in await stored.sessions_where(connection, "parent", runs_in)}
    needed, selected = await _needed_elsewhere(connection, runs_in, parents), await _selected(connection, runs_in)
    gone, emptied, spared, stale = list[_Run](), set[int](), set[int](), set[int]()
    for key, runs in runs_in.items():
        session = sessions[key]
        if all(run.batch == "" for run in runs):
            if key not in parents and not any(run.run_id in needed for run in runs):
                gone += runs
                emptied.add(key)
                continue
            if session.session_id is not None:
                await _hide(connection, session)
            if key not in parents and all(run.run_id in needed for run in runs):
                spared.add(key)
        elif session.session_id is not None and (unneeded := _unneeded(runs, needed, selected)):
            gone += unneeded
            if session.state != "{}" or max(run.turn for run in {*runs} - {*unneeded}) < session.turns:
                stale.add(key)
    await _erase_runs(connection, gone)
    await _erase_sessions(connection, emptied)
    await _forget_answers(connection, [run for run in gone if run.session not in emptied])
    if stale:
        await reindex(connection, stale, time.time())
    bases = {run.needs for run in gone if run.needs}
    sources = {
        key for (key,) in await fetch_in(connection, "SELECT session FROM {t}_runs WHERE run_id IN (...)", bases)
    }
    return emptied | spared, sources | {part.key for key in emptied for part in sessions[key].ancestors()}


async def _hide(connection: Connection, session: SessionRow) -> None:
    await stored.mark_deleted(connection, session.key, time.time())
    await stored.hide(connection, session.key)
    session.session_id = None


async def _needed_elsewhere(connection: Connection, runs_in: dict[int, list[_Run]], parents: set[int]) -> set[str]:
    """The runs that have a fork in another session, or that were there when a session was forked from theirs."""
    place_of = {run.run_id: key for key, runs in runs_in.items() for run in runs}
    forks = await fetch_in(connection, "SELECT needs, session FROM {t}_runs WHERE needs IN (...)", place_of)
    needed = {base for base, key in forks if key != place_of[base]}
    for key in parents:
        end = max((part.position for part in await _parts_shown(connection, key)), default=0)
        needed |= {run.run_id for run in runs_in[key] if run.top <= end}
    return needed


async def _selected(connection: Connection, keys: Iterable[int]) -> set[str]:
    """The runs that a session's own events name, as after `select_run`."""
    rows = await fetch_in(connection, "SELECT data FROM {t}_events WHERE top = 0 AND session IN (...)", keys)
    events = [json.loads(whole)[0] for whole in await Tapes(connection).whole([data for (data,) in rows])]
    return {event["run_id"] for event in events if event["t"] == "selected"}


def _unneeded(runs: list[_Run], needed: set[str], selected: set[str]) -> list[_Run]:
    """In one session, a run that stays needs its base, and the turns that came before it."""
    unneeded, bases, last_turn = [], set[str | None](), 0
    for run in sorted(runs, key=lambda run: -run.top):
        if run.batch != "" or run.turn < last_turn or any(run.run_id in each for each in (needed, selected, bases)):
            bases.add(run.needs)
            last_turn = max(last_turn, run.turn)
        else:
            unneeded.append(run)
    return unneeded


async def _erase_runs(connection: Connection, runs: Sequence[_Run]) -> None:
    read = """SELECT e.data FROM {t}_runs r JOIN {t}_events e ON e.session = r.session AND e.top = r.top
        WHERE r.run_id IN (...)"""
    for start in range(0, len(runs), stored.PAGE):
        some = runs[start : start + stored.PAGE]
        await _release(connection, _uses(await fetch_in(connection, read, [run.run_id for run in some])))
        places = [(run.session, run.top) for run in some]
        await connection.execute_many("DELETE FROM {t}_events WHERE session = ? AND top = ?", places)
    await fetch_in(connection, "DELETE FROM {t}_runs WHERE run_id IN (...)", [run.run_id for run in runs])


async def _erase_sessions(connection: Connection, keys: set[int]) -> None:
    own_events = await fetch_in(connection, "SELECT data FROM {t}_events WHERE session IN (...)", keys)
    await _release(connection, _uses(own_events))
    for table, column in (("events", "session"), ("sessions", "key"), ("turns", "session")):
        await fetch_in(connection, f"DELETE FROM {{t}}_{table} WHERE {column} IN (...)", keys)


async def _forget_answers(connection: Connection, erased: Sequence[_Run]) -> None:
    """Take these runs out of their sessions' turns, as `reindex` would, in a tenth of its time."""
    run_ids, keys = {run.run_id for run in erased}, {run.session for run in erased}
    statement = """DELETE FROM {t}_turns WHERE session IN (...) AND NOT EXISTS
        (SELECT 1 FROM {t}_events e WHERE e.session = {t}_turns.session AND e.position = {t}_turns.position)"""
    await fetch_in(connection, statement, keys)
    statement = "SELECT answers, session, turn, position FROM {t}_turns WHERE session IN (...)"
    rows = [
        (kept, *place)
        for answers, *place in await fetch_in(connection, statement, keys)
        if (kept := json_text([pair for pair in json.loads(answers) if pair[1] not in run_ids])) != answers
    ]
    statement = "UPDATE {t}_turns SET answers = ? WHERE session = ? AND turn = ? AND position = ?"
    await connection.execute_many(statement, rows)


async def _parts_shown(connection: Connection, key: int) -> list[Ancestor]:
    living = [session for session in await _descendants(connection, key) if session.session_id is not None]
    return [part for session in living for part in session.ancestors() if part.key == key]


async def _erase_unreferenced(connection: Connection, key: int, despite_evaluations: bool) -> bool:
    references = References(connection)
    if parts := await _parts_shown(connection, key):
        await references.add_parts(key, parts)
    await references.add_runs(await references.bases_of(await forks_elsewhere(connection, key)))
    if not despite_evaluations:
        evaluated = await extents(connection, "r.session = ? AND r.batch <> ''", [key])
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
    await _release(connection, uses)

    gone = {place.position for place in places}
    runs = await connection.fetch("SELECT run_id, top FROM {t}_runs WHERE session = ?", [key])
    await fetch_in(connection, "DELETE FROM {t}_runs WHERE run_id IN (...)", [run for run, top in runs if top in gone])
    turns = await connection.fetch("SELECT session, turn, position FROM {t}_turns WHERE session = ?", [key])
    statement = "DELETE FROM {t}_turns WHERE session = ? AND turn = ? AND position = ?"
    await connection.execute_many(statement, [tuple(turn) for turn in turns if turn[2] in gone])


def _uses(rows: Iterable[Sequence[bytes]]) -> Counter[str]:
    return Counter(name for (data,) in rows for name in texts.references(data))


async def _release(connection: Connection, uses: Counter[str]) -> None:
    """Long texts are shared, so each goes with its last use."""
    statement = "UPDATE {t}_texts SET uses = uses - ? WHERE digest = ?"
    await connection.execute_many(statement, [(count, name) for name, count in uses.items()])
    await fetch_in(connection, "DELETE FROM {t}_texts WHERE uses <= 0 AND digest IN (...)", uses)
