"""The tape's tables, and the path from each stored format to the next.

A tape in an earlier format is read as it is, so no statement that reads may need what a migration adds.
"""

from teamtape.schema.errors import StorageError
from teamtape.schema.events import FORMAT_VERSION
from teamtape.stores.sql import EVERYTHING, Connection

# `events` and `texts` are the tape. `leases` says who is alive. The rest are indexes, derived from events.
# A run is known to its session by `top`, the position of its first event; 0 marks the session's own events.
_FORMAT_1 = (
    """CREATE TABLE IF NOT EXISTS {t}_events (
        session BIGINT NOT NULL, top BIGINT NOT NULL, position BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL, path TEXT NOT NULL, data {bytes} NOT NULL)""",
    "CREATE UNIQUE INDEX IF NOT EXISTS {t}_events_by_run ON {t}_events (session, top, position)",
    "CREATE TABLE IF NOT EXISTS {t}_texts (digest TEXT PRIMARY KEY, uses BIGINT NOT NULL, body {bytes} NOT NULL)",
    "CREATE TABLE IF NOT EXISTS {t}_leases (owner TEXT PRIMARY KEY, renewed_at DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {t}_sessions (
        key {key} PRIMARY KEY, session_id TEXT UNIQUE, user_id TEXT, parent BIGINT,
        created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
        position BIGINT NOT NULL, turns BIGINT NOT NULL, state TEXT NOT NULL, lineage TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {t}_sessions_by_user ON {t}_sessions (user_id, key) WHERE user_id IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_sessions_by_parent ON {t}_sessions (parent) WHERE parent IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS {t}_runs (
        run_id TEXT PRIMARY KEY, session BIGINT NOT NULL, top BIGINT NOT NULL, name TEXT NOT NULL, user_id TEXT,
        turn BIGINT NOT NULL, slot BIGINT NOT NULL, needs TEXT, batch TEXT, created_at DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL, epoch BIGINT NOT NULL, owner TEXT, control TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_turn ON {t}_runs (session, turn)",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_time ON {t}_runs (created_at)",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_status ON {t}_runs (status, created_at) WHERE status <> 'COMPLETED'",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_user ON {t}_runs (user_id, created_at) WHERE user_id IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_owner ON {t}_runs (owner, status) WHERE owner IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS {t}_runs_by_need ON {t}_runs (needs) WHERE needs IS NOT NULL",
    """CREATE TABLE IF NOT EXISTS {t}_turns (
        session BIGINT NOT NULL, turn BIGINT NOT NULL, position BIGINT NOT NULL, answers TEXT NOT NULL, member TEXT,
        PRIMARY KEY (session, turn, position)) {clustered}""",
    "CREATE TABLE IF NOT EXISTS {t}_batches (name TEXT PRIMARY KEY, spent TEXT NOT NULL)",
)

# `evaluation` is an evaluation's key, and `position` a row's place in it. `cause` is NULL for an answered item.
# `setup`, `scorers`, `input`, `target`, `state`, `data`, `content` and the lists of members hold JSON.
# Format 1 made these only for its first evaluation.
_EVALUATIONS = (
    """CREATE TABLE IF NOT EXISTS {t}_evaluations (
        name TEXT PRIMARY KEY, key TEXT NOT NULL, team TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL, repeats BIGINT NOT NULL, regenerated_from TEXT, reused_from TEXT,
        halted TEXT, setup TEXT NOT NULL, scorers TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS {t}_eval_rows (
        evaluation TEXT NOT NULL, position BIGINT NOT NULL, id TEXT NOT NULL, input TEXT NOT NULL,
        target TEXT NOT NULL, state TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (evaluation, position))""",
    "CREATE UNIQUE INDEX IF NOT EXISTS {t}_eval_rows_by_id ON {t}_eval_rows (evaluation, id)",
    """CREATE TABLE IF NOT EXISTS {t}_eval_items (
        evaluation TEXT NOT NULL, position BIGINT NOT NULL, repeat BIGINT NOT NULL, run_id TEXT, session_id TEXT,
        status TEXT NOT NULL, cause TEXT, error TEXT, content TEXT, reused_members TEXT, failed_members TEXT,
        model_calls BIGINT, tool_calls BIGINT, input_tokens BIGINT, output_tokens BIGINT, estimated BIGINT,
        cost DOUBLE PRECISION, duration DOUBLE PRECISION,
        reused_model_calls BIGINT, reused_tool_calls BIGINT, reused_input_tokens BIGINT, reused_output_tokens BIGINT,
        reused_estimated BIGINT, reused_cost DOUBLE PRECISION, reused_duration DOUBLE PRECISION,
        PRIMARY KEY (evaluation, position, repeat))""",
    """CREATE TABLE IF NOT EXISTS {t}_eval_scores (
        evaluation TEXT NOT NULL, position BIGINT NOT NULL, repeat BIGINT NOT NULL, scorer TEXT NOT NULL,
        value DOUBLE PRECISION, error TEXT, PRIMARY KEY (evaluation, position, repeat, scorer))""",
)
ITEM_COLUMNS_OF_FORMAT_2 = ("cached_tokens", "reasoning_tokens", "reused_cached_tokens", "reused_reasoning_tokens")
ITEM_TEXTS_OF_FORMAT_2 = ("earlier_run_ids", "outcome")

# Format 1 looks at the format only when it connects, and folds wrongly what has fields that it does not know. So each
# row now says which format wrote it, and the database refuses rows from a process that was connected all along.
_FORMAT_2 = (
    "ALTER TABLE {t}_events ADD COLUMN format SMALLINT NOT NULL DEFAULT 1",
    "{refuse_format_1}",
    "CREATE INDEX {t}_runs_under_way ON {t}_runs (session) WHERE status IN ('RUNNING', 'PAUSED')",
    # With this, a list of sessions leaves out the evaluations' without reading every run.
    "CREATE INDEX {t}_runs_evaluated ON {t}_runs (session, turn, batch) WHERE batch IS NOT NULL",
    *_EVALUATIONS,
    *("ALTER TABLE {t}_eval_items ADD COLUMN " + name + " BIGINT" for name in ITEM_COLUMNS_OF_FORMAT_2),
    *("ALTER TABLE {t}_eval_items ADD COLUMN " + name + " TEXT" for name in ITEM_TEXTS_OF_FORMAT_2),
    # An evaluation that is `part_of` a search or another evaluation is not listed, and is deleted with that.
    "ALTER TABLE {t}_evaluations ADD COLUMN part_of TEXT",
    # What `optimize` and `blame` found, as JSON. `subject` is the search's name, or the blamed evaluation's.
    """CREATE TABLE IF NOT EXISTS {t}_reports (
        name TEXT PRIMARY KEY, kind TEXT NOT NULL, subject TEXT NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
        body TEXT NOT NULL)""",
    # A score with neither value nor error does not apply. `parent` is the scorer that returned it in a dict.
    "ALTER TABLE {t}_eval_scores ADD COLUMN explanation TEXT",
    "ALTER TABLE {t}_eval_scores ADD COLUMN parent TEXT",
    # The runs of judges and simulated users. `role` says which, and the other columns are as in `eval_items`.
    """CREATE TABLE IF NOT EXISTS {t}_eval_runs (
        evaluation TEXT NOT NULL, position BIGINT NOT NULL, repeat BIGINT NOT NULL, run_id TEXT NOT NULL,
        role TEXT NOT NULL,
        model_calls BIGINT, tool_calls BIGINT, input_tokens BIGINT, output_tokens BIGINT, cached_tokens BIGINT,
        reasoning_tokens BIGINT, estimated BIGINT, cost DOUBLE PRECISION, duration DOUBLE PRECISION,
        reused_model_calls BIGINT, reused_tool_calls BIGINT, reused_input_tokens BIGINT, reused_output_tokens BIGINT,
        reused_cached_tokens BIGINT, reused_reasoning_tokens BIGINT, reused_estimated BIGINT,
        reused_cost DOUBLE PRECISION, reused_duration DOUBLE PRECISION,
        PRIMARY KEY (evaluation, position, repeat, run_id))""",
    # An index, derived from events. See replies.py.
    """CREATE TABLE IF NOT EXISTS {t}_replies (
        key TEXT NOT NULL, session BIGINT NOT NULL, top BIGINT NOT NULL, position BIGINT NOT NULL,
        batch TEXT NOT NULL, endpoint TEXT NOT NULL, kind TEXT NOT NULL,
        PRIMARY KEY (key, session)) {clustered}""",
    # Another. See words.py.
    """CREATE TABLE IF NOT EXISTS {t}_words (
        session BIGINT NOT NULL, top BIGINT NOT NULL, question TEXT, answer TEXT, PRIMARY KEY (session, top))""",
    # These two are no part of the tape. See drafts.py.
    "CREATE TABLE IF NOT EXISTS {t}_watches (run_id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {t}_drafts (
        run_id TEXT NOT NULL, number BIGINT NOT NULL, pieces TEXT NOT NULL, PRIMARY KEY (run_id, number))""",
)

_MIGRATIONS = (_FORMAT_1, _FORMAT_2)
"""Each leads to its format from the one before. Format 0 is a database without the tape."""

APPLICATION_ID = int.from_bytes(b"Tape")
_MARK_FILE = (f"PRAGMA application_id={APPLICATION_ID}", f"PRAGMA user_version={FORMAT_VERSION}")
_DIALECTS = {
    "sqlite": {
        "bytes": "BLOB",
        "key": "INTEGER",
        "clustered": "WITHOUT ROWID",
        "refuse_format_1": """CREATE TRIGGER {t}_refuse_format_1 BEFORE INSERT ON {t}_events WHEN NEW.format < 2
            BEGIN SELECT RAISE(ABORT, 'it is now in a newer format. Upgrade teamtape'); END""",
    },
    "postgres": {
        "bytes": "BYTEA",
        "key": "BIGINT",
        "clustered": "",
        "refuse_format_1": 'ALTER TABLE {t}_events ADD CONSTRAINT "Upgrade teamtape" CHECK (format >= 2) NOT VALID',
    },
}


def migrations(kind: str, start: int) -> list[str]:
    """The statements that bring a tape from the format `start` to the present one."""
    steps = [statement for migration in _MIGRATIONS[start:] for statement in migration]
    return [
        *(statement.format(t="{t}", **_DIALECTS[kind]) for statement in steps),
        "CREATE TABLE IF NOT EXISTS {t}_format AS SELECT 0 AS version",
        f"UPDATE {{t}}_format SET version = {FORMAT_VERSION}",
        *(_MARK_FILE if kind == "sqlite" else ()),
    ]


async def upgrade(connection: Connection) -> None:
    """Make the tape, or bring it to the present format, in one transaction."""
    if connection.format < FORMAT_VERSION:
        await connection.begin(write=True, locks=[EVERYTHING])
        # Read again under the lock, since another process may have come first.
        if (start := await connection.read_format()) < FORMAT_VERSION:
            for statement in migrations(connection.kind, start):
                await connection.fetch(statement)
        await connection.commit()
        connection.format = FORMAT_VERSION


def refuse_newer(place: object, version: int, outcome: str = "") -> None:
    if version > FORMAT_VERSION:
        newer = f"format {version}; this release reads up to {FORMAT_VERSION}"
        raise StorageError(f"{place} was written by a newer teamtape ({newer}). Upgrade teamtape. {outcome}".strip())
