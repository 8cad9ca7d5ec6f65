"""The text of model calls that are still open, for those who watch a run from another process.

It is no part of the tape. A run's owner writes it only while a watcher's mark is fresh, and both go when the run ends.
"""

import json
from collections.abc import Iterable, Mapping

from teamtape.schema.codec import json_text
from teamtape.schema.live import Piece
from teamtape.stores.sql import Connection

_RUNS_A_STATEMENT = 200

Drafts = list[tuple[int, str]]
"""Rows in the order written, each with its number."""


async def watch(connection: Connection, run_ids: Iterable[str], until: float) -> None:
    statement = """INSERT INTO {t}_watches (run_id, expires_at) VALUES (?,?)
        ON CONFLICT (run_id) DO UPDATE SET expires_at = excluded.expires_at"""
    await connection.execute_many(statement, [(run_id, until) for run_id in run_ids])


async def watched_runs(connection: Connection, owner: str, now: float) -> tuple[str, ...]:
    # CROSS JOIN makes SQLite start from the marks, of which there are mostly none.
    statement = """SELECT w.run_id FROM {t}_watches w CROSS JOIN {t}_runs r
        WHERE r.run_id = w.run_id AND r.owner = ? AND w.expires_at > ?"""
    return tuple(run_id for (run_id,) in await connection.fetch(statement, [owner, now]))


async def store(connection: Connection, rows: Iterable[tuple[str, int, Iterable[Piece]]]) -> None:
    statement = "INSERT INTO {t}_drafts (run_id, number, pieces) VALUES (?,?,?) ON CONFLICT DO NOTHING"
    await connection.execute_many(statement, [(run_id, number, json_text(list(each))) for run_id, number, each in rows])


async def remove(connection: Connection, run_id: str) -> None:
    await connection.execute_many("DELETE FROM {t}_watches WHERE run_id = ?", [(run_id,)])
    await connection.execute_many("DELETE FROM {t}_drafts WHERE run_id = ?", [(run_id,)])


async def remove_unowned(connection: Connection) -> None:
    """Once the indexes are rebuilt, only a run that has an owner still knows that it is watched."""
    for table in ("watches", "drafts"):
        owned = "SELECT run_id FROM {t}_runs WHERE owner IS NOT NULL"
        await connection.fetch(f"DELETE FROM {{t}}_{table} WHERE run_id NOT IN ({owned})")


async def read(connection: Connection, after: Mapping[str, int]) -> dict[str, Drafts]:
    """Each run's rows past a number."""
    wanted, found = list(after.items()), dict[str, Drafts]()
    for start in range(0, len(wanted), _RUNS_A_STATEMENT):
        some = wanted[start : start + _RUNS_A_STATEMENT]
        tests = " OR ".join(["(run_id = ? AND number > ?)"] * len(some))
        statement = f"SELECT run_id, number, pieces FROM {{t}}_drafts WHERE {tests} ORDER BY number"
        for run_id, number, pieces in await connection.fetch(statement, [value for pair in some for value in pair]):
            found.setdefault(run_id, []).append((number, pieces))
    return found


def pieces_of(drafts: Drafts) -> list[Piece]:
    return [Piece(*fields) for _, pieces in drafts for fields in json.loads(pieces)]
