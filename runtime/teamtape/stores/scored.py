"""What an evaluation made of one of its runs."""

import json
from typing import NamedTuple

from teamtape.schema.base import Json
from teamtape.stores.sql import Connection


class Scored(NamedTuple):
    row_id: str
    target: Json
    scores: dict[str, float | None]


async def scored_item(connection: Connection, evaluation: str, run_id: str) -> Scored | None:
    if not await connection.has_table("evaluations"):
        return None
    statement = """SELECT r.id, r.target, s.scorer, s.value FROM {t}_evaluations e
        JOIN {t}_eval_items i ON i.evaluation = e.key
        JOIN {t}_eval_rows r ON r.evaluation = e.key AND r.position = i.position
        LEFT JOIN {t}_eval_scores s ON s.evaluation = e.key AND s.position = i.position AND s.repeat = i.repeat
        WHERE e.name = ? AND i.run_id = ? ORDER BY s.scorer"""
    if not (rows := await connection.fetch(statement, [evaluation, run_id])):
        return None
    return Scored(rows[0][0], json.loads(rows[0][1]), {row[2]: row[3] for row in rows if row[2] is not None})
