"""A data set's rows wait in a temporary file, so that memory stays flat and an iterator needs only one reading."""

import sqlite3
from collections.abc import Iterator
from typing import Any

from teamtape.stores.evaluation_records import Case

_CASE = ", ".join(Case._fields)


class CaseFile:
    def __init__(self) -> None:
        # One thread fills it and another reads it, but never at once.
        self._file = sqlite3.connect("", check_same_thread=False)
        self._file.execute(f"CREATE TABLE cases ({_CASE}, content, place, pickled, UNIQUE (id))")
        self._file.execute("CREATE INDEX by_content ON cases (content)")
        self.count = 0

    def close(self) -> None:
        self._file.close()

    def add(self, case: Case, content: str = "", place: str = "", pickled: bytes | None = None) -> bool:
        """False if its id is taken."""
        statement = "INSERT OR IGNORE INTO cases VALUES (?,?,?,?,?,?,?,?)"
        self.count += (added := self._file.execute(statement, (*case, content, place, pickled)).rowcount)
        return bool(added)

    def find(self, id: str) -> Case | None:
        return Case(*found) if (found := self._latest(_CASE, "id", id)) else None

    def place(self, id: str) -> Any:
        return self._latest("place", "id", id)[0]

    def pickled(self, id: str) -> Any:
        return self._latest("pickled", "id", id)[0]

    def latest_with(self, content: str) -> str | None:
        return found[0] if (found := self._latest("id", "content", content)) else None

    def _latest(self, wanted: str, column: str, value: str) -> Any:
        statement = f"SELECT {wanted} FROM cases WHERE {column} = ? ORDER BY rowid DESC LIMIT 1"
        return self._file.execute(statement, (value,)).fetchone()

    def pages(self, size: int) -> Iterator[list[Case]]:
        cursor = self._file.execute(f"SELECT {_CASE} FROM cases ORDER BY rowid")
        while page := cursor.fetchmany(size):
            yield [Case(*values) for values in page]
