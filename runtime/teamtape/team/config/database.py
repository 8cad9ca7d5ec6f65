"""The `db` of a file. It is read without the rest, so that a command can find the tape and import no user code."""

import os
from pathlib import Path
from typing import Any

from teamtape.stores import db as stores
from teamtape.team.config.nodes import Node, Seconds

_PLACES = ("db_file", "db_url", "db_url_env")


def is_url(text: str) -> bool:
    return "://" in text


def database(node: Node, folder: Path) -> stores.Db:
    if isinstance(node.value, dict):
        fields = node.fields([*_PLACES, "session_table", "retry_seconds"])
    else:
        fields = {"db_url" if is_url(node.word()) else "db_file": node}
    if sum(place in fields for place in _PLACES) != 1:
        raise node.error("db needs exactly one of db_file, db_url and db_url_env.")
    options: dict[str, Any] = {}
    if table := fields.get("session_table"):
        options["session_table"] = table.word()
    if retry := fields.get("retry_seconds"):
        options["retry_seconds"] = retry.coerced(Seconds)
    with node.blamed():
        if file := fields.get("db_file"):
            return stores.SqliteDb(folder / Path(file.word()).expanduser(), **options)
        return stores.PostgresDb(_url(fields), **options)


def _url(fields: dict[str, Node]) -> str:
    if written := fields.get("db_url"):
        written.refuse_secret_url("db_url_env")
        return written.word()
    variable = (named := fields["db_url_env"]).variable_name()
    if not (url := os.environ.get(variable, "").strip()):
        raise named.error(f"the environment variable {variable} is not set. It holds the database's URL.")
    return url
