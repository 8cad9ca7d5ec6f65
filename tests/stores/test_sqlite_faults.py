"""Files that cannot be used, and files that cannot be written for a while."""

import sqlite3
from contextlib import closing

import pytest

from stores.stored import ask, sql, team_on
from support import QUESTION, run_script, travel_team, wait_until
from teamtape import RunStatus, SqliteDb, StorageError, tool
from teamtape.testing import ScriptedModel


@pytest.fixture
def db(inline, tmp_path):
    """A closed file that holds one run."""
    source, db = SqliteDb(tmp_path / "source.db"), SqliteDb(tmp_path / "tape.db", retry_seconds=0.3)
    ask(team_on(source), "Paris")
    source.export_session("s", tmp_path / "s.jsonl")
    db.import_session(tmp_path / "s.jsonl")
    return db


def not_sqlite(db):
    db.db_file.write_text("name,city\n" * 100)


def foreign(db):
    db.db_file.unlink()
    sql(db, "CREATE TABLE customers (name)")


def newer(db):
    sql(db, "PRAGMA user_version = 99")


def truncated(db):
    db.db_file.write_bytes(db.db_file.read_bytes()[:6000])


def overwritten(db):
    data = db.db_file.read_bytes()
    db.db_file.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (not_sqlite, "is not a SQLite database"),
        (foreign, "is another program's database"),
        (newer, "written by a newer teamtape"),
        (truncated, "is damaged"),
        (overwritten, "is damaged"),
    ],
)
def test_a_bad_file_is_named_and_left_untouched(db, tmp_path, spoil, message):
    spoil(db)
    before = db.db_file.read_bytes()
    for use in (
        lambda: team_on(db).run(QUESTION, session_id="s"),
        lambda: db.get_session("s"),
        lambda: db.import_session(tmp_path / "s.jsonl"),
        lambda: db.delete_session("s"),
        db.rebuild_indexes,
    ):
        with pytest.raises(StorageError, match=f"tape.db.* {message}"):
            use()
    assert db.db_file.read_bytes() == before


def test_a_read_only_file_is_read_and_not_written(db, tmp_path):
    db.db_file.chmod(0o444)
    before = db.db_file.read_bytes()
    assert len(db.get_turns("s")) == 1
    db.export_session("s", tmp_path / "again.jsonl")
    for use in (lambda: team_on(db).run(QUESTION), lambda: db.delete_session("s")):
        with pytest.raises(StorageError, match=r"tape\.db is read-only"):
            use()
    assert db.db_file.read_bytes() == before


def test_the_database_is_not_exported_over(db):
    with pytest.raises(StorageError, match="is the database itself"):
        db.export_session("s", db.db_file)


@pytest.fixture
def locker(db):
    with closing(sqlite3.connect(db.db_file, isolation_level=None, check_same_thread=False, timeout=30)) as connection:
        yield connection


def test_a_run_waits_out_a_lock(db, locker, ledger):
    def get_weather(city: str) -> str:
        locker.execute("BEGIN IMMEDIATE")
        ledger.add(city)
        return "Rain."

    team = travel_team(ScriptedModel(), SqliteDb(db.db_file), weather=get_weather)
    run = team.submit(QUESTION)
    wait_until(ledger.entries)
    with pytest.raises(StorageError, match="is locked"):  # By the time this gives up, the run has met the lock too.
        db.delete_session("s")
    assert db.get_run(run.run_id).status is RunStatus.running
    locker.execute("ROLLBACK")
    assert team.wait_run(run.run_id).metrics.model_calls == 6


def test_a_lock_that_stays_is_an_error_and_the_run_can_go_on(db, locker, ledger):
    @tool(idempotent=True)
    def get_weather(city: str) -> str:
        if not ledger.is_open():
            locker.execute("BEGIN IMMEDIATE")
        return "Rain."

    team = travel_team(ScriptedModel(), db, weather=get_weather)
    with pytest.raises(StorageError, match=r"is locked by another connection, and still was after 0\.3 s"):
        team.run(QUESTION, session_id="t", run_id="r")
    ledger.open()
    locker.execute("ROLLBACK")
    assert "Rain." in team.continue_run(run_id="r", session_id="t").content


FULL_DISK = """
    import resource, sys
    import teamtape
    from support import QUESTION, travel_team
    from teamtape.testing import ScriptedModel

    # With a limit on the size of files, writes fail as they do on a full disk.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    fills = [1]

    @teamtape.tool(idempotent=True)
    def get_weather(city: str) -> str:
        if fills:
            resource.setrlimit(resource.RLIMIT_FSIZE, (fills.pop(), most))
        return "Rain."

    teamtape.connect(inline=True)
    team = travel_team(ScriptedModel(), teamtape.SqliteDb(sys.argv[1], retry_seconds=0.3), weather=get_weather)
    try:
        team.run(QUESTION, session_id="t")
    except teamtape.StorageError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    print(*(run.content for run in team.recover()))
"""


def test_a_full_disk_is_an_error_and_the_run_is_recovered(db, tmp_path):
    error, answer = run_script(tmp_path, FULL_DISK, db.db_file)[0].splitlines()
    assert "its disk may be full" in error and "recover()" in error
    assert "Rain." in answer
    assert sql(db, "PRAGMA integrity_check") == [("ok",)]
