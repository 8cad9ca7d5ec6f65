"""The index by which an evaluation finds the recorded reply to a request.

Each reply of an evaluation's run has a row, under its key (`core/reuse.py`), that points to its place on the tape.

| kind    | the run                                                                       |
|---------|-------------------------------------------------------------------------------|
| paid    | paid for this reply                                                           |
| copy    | took it from another run                                                      |
| failure | gave the request up. Only an offline run takes that for an answer             |
| claim   | is asking the model now, so another run that wants the same reply waits for it |
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from teamtape.schema.events import AttemptFailed, Granted, Replied
from teamtape.stores.rows import LEASE_SECONDS, RunRow
from teamtape.stores.sql import Connection, fetch_in

if TYPE_CHECKING:  # Reading a tape needs no messages.
    from teamtape.schema.messages import Reuse

# A regenerated evaluation shares its source's sessions, and may repeat a request. The row stays the source's.
_SAVE = """INSERT INTO {t}_replies (key, session, top, position, batch, endpoint, kind) VALUES (?,?,?,?,?,?,?)
    ON CONFLICT (key, session) DO UPDATE SET top = excluded.top, position = excluded.position, kind = excluded.kind
    WHERE {t}_replies.batch = excluded.batch"""
_RELEASE = "DELETE FROM {t}_replies WHERE key = ? AND session = ? AND kind = 'claim'"
_FIND = """SELECT r.key, r.session, r.top, r.position, r.batch, r.endpoint, r.kind, e.data FROM (SOME) found
    JOIN {t}_replies r ON r.key = found.key AND r.session = found.session
    LEFT JOIN {t}_events e ON e.session = r.session AND e.top = r.top AND e.position = r.position"""
_LATEST = "SELECT key, max(session) AS session FROM {t}_replies WHERE key IN (...) GROUP BY key"
_OF_NAMED = "SELECT key, session FROM {t}_replies WHERE batch IN (NAMES) AND key IN (...)"
_OF_ANY = "SELECT key, session FROM {t}_replies WHERE key IN (...)"
_IS_DRIVEN = """SELECT 1 FROM {t}_runs r JOIN {t}_leases l ON l.owner = r.owner
    WHERE r.session = ? AND r.top = ? AND r.status = 'RUNNING' AND l.renewed_at > ?"""


class Entry(NamedTuple):
    key: str
    session: int
    top: int
    position: int
    batch: str
    endpoint: str
    kind: Literal["paid", "copy", "failure", "claim"]
    data: bytes | None = None
    """The row that holds the reply. None for a claim, and once the row is erased."""


class ReplyIndex:
    """One transaction's view of it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._found: dict[tuple[str, str, Reuse], list[Entry]] = {}
        self._claims: dict[str, list[Entry]] = {}
        self._unsaved: dict[tuple[str, int], Entry | None] = {}

    async def prefetch(self, batch: str, reuse: "Reuse", keys: Iterable[str], only_latest: bool = True) -> None:
        """Of the whole database, a key's latest row nearly always serves, however many evaluations there are."""
        names = [] if reuse.anywhere else [batch, *reuse.evaluations]
        some = _OF_NAMED.replace("NAMES", ",".join("?" * len(names))) if names else _LATEST if only_latest else _OF_ANY
        found: dict[str, list[Entry]] = {key: [] for key in keys}
        for row in await fetch_in(self._connection, _FIND.replace("SOME", some), found, names):
            found[row[0]].append(Entry(*row))
        self._found |= {(key, batch, reuse): entries for key, entries in found.items()}

    async def entries(self, batch: str, reuse: "Reuse", wanted: Granted) -> list[Entry]:
        """The replies and claims that would do, the best first. They must have been prefetched."""
        key, rank = (
            wanted.key or "",
            {name: number for number, name in enumerate(dict.fromkeys([batch, *reuse.evaluations]))},
        )

        def would_do(entry: Entry) -> bool:
            is_shared = reuse.anywhere or entry.batch == batch
            return entry.batch in reuse.evaluations or (is_shared and entry.endpoint == wanted.endpoint)

        if reuse.anywhere and len(found := self._found[key, batch, reuse]) == 1:
            serves = would_do(found[0]) and found[0].data and found[0].kind != "failure"
            if reuse.evaluations or not serves:
                await self.prefetch(batch, reuse, [key], only_latest=False)
        stored = (
            each for each in self._found[key, batch, reuse] if each.data or self._unsaved.get((key, each.session), each)
        )
        usable = filter(would_do, (*stored, *self._claims.get(key, ())))
        return sorted(usable, key=lambda each: (each.kind == "failure", rank.get(each.batch, len(rank)), -each.session))

    async def is_held(self, claim: Entry, now: float) -> bool:
        """A claim ends with its run, or with that run's owner."""
        return claim in self._claims.get(claim.key, ()) or bool(
            await self._connection.fetch(_IS_DRIVEN, [claim.session, claim.top, now - LEASE_SECONDS])
        )

    def claim(self, run: RunRow, wanted: Granted, in_place_of: list[Entry]) -> None:
        assert wanted.key is not None and run.batch is not None
        entry = Entry(wanted.key, run.session, run.top, 0, run.batch, wanted.endpoint, "claim")
        for old in in_place_of:
            self._unsaved.setdefault((old.key, old.session), None)
        self._claims.setdefault(entry.key, []).append(entry)
        self._unsaved[entry.key, run.session] = entry

    def note(self, run: RunRow, event: Replied | AttemptFailed, position: int) -> None:
        assert event.key is not None and run.batch is not None
        if (first := self._unsaved.get((event.key, run.session))) and first.batch != run.batch:
            return
        entry = Entry(event.key, run.session, run.top, position, run.batch, event.endpoint, "failure")
        if isinstance(event, Replied):
            self._unsaved[event.key, run.session] = entry._replace(kind="copy" if event.reused else "paid")
        else:
            self._unsaved[event.key, run.session] = entry if event.gave_up else None

    async def flush(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if saved := [entry[:-1] for entry in unsaved.values() if entry]:
            await self._connection.execute_many(_SAVE, saved)
        if released := [place for place, entry in unsaved.items() if entry is None]:
            await self._connection.execute_many(_RELEASE, released)


async def reusers_of(connection: Connection, session: int) -> set[int]:
    """The sessions that hold a copy of a reply to one of this session's requests."""
    statement = """SELECT copy.session FROM {t}_replies own JOIN {t}_replies copy ON copy.key = own.key
        WHERE own.session = ? AND own.kind = 'paid' AND copy.kind = 'copy'"""
    return {key for (key,) in await connection.fetch(statement, [session])}


async def payer_of(connection: Connection, key: str, before: float) -> str | None:
    """The latest run that had paid for the reply with this key by a time, if its session is still there."""
    statement = """SELECT r.run_id FROM {t}_replies p JOIN {t}_runs r ON r.session = p.session AND r.top = p.top
        JOIN {t}_sessions s ON s.key = p.session
        WHERE p.key = ? AND p.kind = 'paid' AND r.created_at <= ? AND s.session_id IS NOT NULL
        ORDER BY r.created_at DESC LIMIT 1"""
    return next((run_id for (run_id,) in await connection.fetch(statement, [key, before])), None)
