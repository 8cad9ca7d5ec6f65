"""What `optimize` and `blame` found, kept for the viewer and the command."""

import json
import time
from typing import Literal, NamedTuple

from teamtape.schema.base import Json
from teamtape.schema.codec import json_text
from teamtape.stores.db import Db, transact
from teamtape.stores.tapes import Tapes


class Report(NamedTuple):
    name: str
    kind: Literal["optimize", "blame"]
    subject: str
    """The search's name, or the blamed evaluation's."""
    body: Json
    updated_at: float = 0


async def save_report(db: Db, report: Report) -> None:
    statement = """INSERT INTO {t}_reports (name, kind, subject, body, updated_at) VALUES (?,?,?,?,?)
        ON CONFLICT (name) DO UPDATE SET body = excluded.body, updated_at = excluded.updated_at"""
    values = [report.name, report.kind, report.subject, json_text(report.body), time.time()]
    await transact(db, lambda tapes: tapes.connection.fetch(statement, values), None, write=True)


async def read_reports(db: Db, kind: str, subject: str | None = None) -> list[Report]:
    """Newest first."""

    async def read(tapes: Tapes) -> list[Report]:
        if not await tapes.connection.has_table("reports"):
            return []
        test, values = ("", [kind]) if subject is None else ("AND subject = ?", [kind, subject])
        statement = (
            f"SELECT {', '.join(Report._fields)} FROM {{t}}_reports WHERE kind = ? {test} ORDER BY updated_at DESC"
        )
        return [
            Report(*row)._replace(body=json.loads(row[3])) for row in await tapes.connection.fetch(statement, values)
        ]

    return await transact(db, read, [])
