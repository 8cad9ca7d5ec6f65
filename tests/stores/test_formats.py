"""Tapes of format 1, which are read as they are and upgraded by the first write, and tapes that are newer than we."""

import asyncio
import json
import shutil
import signal
import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import pytest

from release import stored_digests, stored_tapes
from stores.stored import ask, contents, shown, sql, team_on
from support import finish_script, start_script, wait_until
from teamtape import PostgresDb, SqliteDb, StorageError, load_evaluation
from teamtape.schema.events import FORMAT_VERSION
from teamtape.stores.formats import migrations

FORMAT_1 = stored_tapes.TAPES / "format1"
# How the release of format 1 stores an event.
OLD_INSERT = "INSERT INTO {t}_events (session, top, position, at, path, data) VALUES (1, 0, 1, 0, '', '[]')"


@asynccontextmanager
async def connected(db):
    import asyncpg

    connection = await asyncpg.connect(db._location.target)
    try:
        yield connection
    finally:
        await connection.close()


def restore(db, name="tape"):
    """For PostgreSQL, the tables are as the release made them there, and the rows are those of the SQLite file."""
    if isinstance(db, SqliteDb):
        shutil.copy(FORMAT_1 / f"{name}.db", db.db_file)
        return db

    async def load(file, prefix):
        async with connected(db) as connection:
            await connection.execute((FORMAT_1 / "postgres.sql").read_text().replace("teamtape_", f"{prefix}_"))
            for (table,) in file.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                rows = file.execute(f"SELECT * FROM {table}").fetchall()
                await connection.copy_records_to_table(table.replace("teamtape", prefix), records=rows)

    with closing(sqlite3.connect(f"{(FORMAT_1 / f'{name}.db').as_uri()}?immutable=1", uri=True)) as file:
        asyncio.run(load(file, db._location.table))
    return db


@pytest.fixture
def old(inline, db):
    return restore(db)


def format_of(db):
    """Where the release of format 1 looks for it."""
    return sql(db, "PRAGMA user_version" if isinstance(db, SqliteDb) else "SELECT version FROM {t}_format")[0][0]


def sessions(db):
    return [shown(db, name) for name in stored_tapes.FORMAT_1_SESSIONS]


def confirm_refund(db):
    paused = db.get_run("paused")
    paused.requirements[0].confirm()
    done = stored_tapes.clerk(db).continue_run(paused)
    assert (done.content, [each.attempts for each in done.tools]) == ("Done. Regards.", [1, 1])


def read_everything(db, folder):
    assert all(sessions(db)) and db.get_sessions() and db.get_runs(status="paused")
    assert stored_tapes.travel_team(db).wait_run("first").content
    assert len(list(load_evaluation("base", db).items)) == 2
    assert not db.delete_session("none such")
    db.export_session("forked", folder / "export.jsonl")


def test_reading_leaves_it_as_it_is(old, tmp_path):
    before = contents(old)
    read_everything(old, tmp_path)
    assert (format_of(old), contents(old)) == (1, before)


def test_a_read_only_file_is_read_and_not_upgraded(inline, tmp_path):
    db = restore(SqliteDb(tmp_path / "tape.db"))
    db.db_file.chmod(0o444)
    read_everything(db, tmp_path)
    with pytest.raises(StorageError, match="is read-only"):
        confirm_refund(db)
    assert db.db_file.read_bytes() == (FORMAT_1 / "tape.db").read_bytes()


WRITES = {
    "a run": lambda db: ask(team_on(db), "Paris"),
    "a deletion": lambda db: db.delete_session("survivor"),
    "an import": lambda db: db.import_session(FORMAT_1 / "export.jsonl"),
    "a rebuild": lambda db: db.rebuild_indexes(),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_first_write_upgrades_it_and_changes_nothing_that_was_there(old, write):
    before = sessions(old)
    WRITES[write](old)
    assert (format_of(old), sessions(old)) == (FORMAT_VERSION, before)
    confirm_refund(old)


def test_a_half_done_evaluation_goes_on(inline, db):
    team = stored_digests.team_of("sequential", restore(db, "evaluations"))
    assert (load_evaluation("sequential", db).metrics.model_calls, format_of(db)) == (8, 1)
    if sys.version_info[:2] != (3, 11):
        return  # Another Python compiles the team's functions to other code, which makes it another team.
    done = stored_digests.half_done(team)
    assert (done.failed, done.scores["contains"].rows, format_of(db)) == (0, 3, FORMAT_VERSION)


def test_an_export_of_format_1_is_imported(inline, db, tmp_path):
    assert json.loads((FORMAT_1 / "export.jsonl").read_text().splitlines()[0])["format"] == 1
    assert db.import_session(FORMAT_1 / "export.jsonl") == "forked"
    assert shown(db, "forked") == shown(restore(SqliteDb(tmp_path / "old.db")), "forked")


def test_a_process_of_format_1_that_is_still_connected_can_add_nothing(old):
    ask(team_on(old), "Paris")
    with pytest.raises(Exception, match="Upgrade teamtape"):
        sql(old, OLD_INSERT)


def test_each_tape_of_a_file_is_upgraded_by_its_own_first_write(inline, tmp_path):
    old = restore(SqliteDb(tmp_path / "tape.db"))
    before = sessions(old)
    ask(team_on(SqliteDb(old.db_file, session_table="other")), "Paris")
    assert (format_of(old), sessions(old)) == (FORMAT_VERSION, before)
    confirm_refund(old)


UPGRADER = """
    import itertools, os, signal, sys
    import teamtape
    from support import Ledger
    from teamtape.stores import formats

    kind, target, table, folder, name, fatal = sys.argv[1:]
    db = (teamtape.SqliteDb if kind == "sqlite" else teamtape.PostgresDb)(target, session_table=table)
    ledger, upgrade = Ledger(folder), formats.upgrade
    calls = itertools.count(1)

    def mortal(method):
        async def call(*arguments, **options):
            result = await method(*arguments, **options)
            if fatal in (method.__name__, str(next(calls))):
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    async def watched(connection):
        ledger.add(name)
        await ledger.await_at()
        read_format, connection.commit = connection.read_format, mortal(connection.commit)

        async def locked():
            found = await read_format()
            connection.fetch = mortal(connection.fetch)
            return found

        connection.read_format = locked
        await upgrade(connection)

    formats.upgrade = watched
    teamtape.connect(inline=True)
    teamtape.Agent(name="travel", db=db).fork_session("travel", new_session_id=name)
"""


def upgrader(db, ledger, name, fatal=""):
    """Its first write finds format 1 and waits at the gate. It is killed after the `fatal` statement, or the commit."""
    where = db._location
    arguments = (where.kind, where.target, where.table, ledger.folder, name, fatal)
    return start_script(ledger.folder, UPGRADER, *arguments, name=f"{name}.py")


@pytest.mark.slow
def test_a_kill_during_the_upgrade_loses_nothing(old, ledger):
    rows, before = contents(old), sessions(old)
    ledger.open()
    for fatal in (1, len(migrations(old._location.kind, 1)), "commit"):
        assert (format_of(old), contents(old)) == (1, rows)
        process = upgrader(old, ledger, "killed", fatal)
        errors = process.communicate(timeout=150)[1]
        assert process.returncode == -signal.SIGKILL, errors
        assert sessions(old) == before
    assert format_of(old) == FORMAT_VERSION
    confirm_refund(old)


def test_two_processes_upgrade_at_once(old, ledger):
    before, processes = sessions(old), [upgrader(old, ledger, name) for name in ("left", "right")]
    wait_until(lambda: len(ledger.entries()) == 2)
    ledger.open()
    for process in processes:
        finish_script(process)
    assert (format_of(old), sessions(old)) == (FORMAT_VERSION, before)
    assert len(old.get_turns("left")) == len(old.get_turns("right")) == 2


def test_an_upgrade_that_a_newer_release_overtakes_is_refused(old, ledger):
    process = upgrader(old, ledger, "slow")
    wait_until(ledger.entries)
    sql(old, "PRAGMA user_version = 99" if isinstance(old, SqliteDb) else "UPDATE {t}_format SET version = 99")
    ledger.open()
    assert "written by a newer teamtape" in process.communicate(timeout=150)[1]
    assert format_of(old) == 99


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ('{"t":"from_the_future"}', "does not know, 'from_the_future'. Upgrade teamtape"),
        ('{"t":"started"}', "is damaged"),
        ('{"t":7}', "is damaged"),
        ('{"t":"star', "is damaged"),
    ],
)
def test_an_unknown_event_says_upgrade_and_a_broken_one_says_damaged(team, db, tmp_path, event, message):
    run = ask(team, "Paris")
    data = f"CAST('[{event}]' AS {'BYTEA' if isinstance(db, PostgresDb) else 'BLOB'})"
    sql(db, f"UPDATE {{t}}_events SET data = {data} WHERE position = 3")
    for use in (
        lambda: db.get_run(run.run_id),
        lambda: db.get_session("s"),
        lambda: db.export_session("s", tmp_path / "s.jsonl"),
        db.rebuild_indexes,
        lambda: team.continue_run(run, regenerate=True),
        lambda: team.run("And Lima?", session_id="s"),
    ):
        with pytest.raises(StorageError, match=message) as raised:
            use()
        assert ("damaged" in str(raised.value)) != ("Upgrade" in str(raised.value))
