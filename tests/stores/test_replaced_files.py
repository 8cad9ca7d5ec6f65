"""A SQLite file that is replaced, renamed or deleted under a live process."""

import os
import shutil

import pytest

import teamtape
from stores.stored import sql
from support import wait_until
from teamtape import Agent, SqliteDb, StorageError
from teamtape.testing import ScriptedModel


def agent_on(db, *tools):
    return Agent(name="clerk", model=ScriptedModel(), db=db, tools=tools)


def sessions(path):
    """As another program reads them."""
    assert sql(SqliteDb(path), "PRAGMA integrity_check") == [("ok",)]
    return {name for (name,) in sql(SqliteDb(path), "SELECT session_id FROM {t}_sessions")}


@pytest.fixture
def db(tmp_path):
    return SqliteDb(tmp_path / "tape.db")


@pytest.fixture
def backup(runtime, tmp_path):
    """A copy that is taken as soon as a run returns."""
    source = SqliteDb(tmp_path / "source.db")
    agent_on(source).run("Remember this. " * 500, session_id="saved")
    return shutil.copy(source.db_file, tmp_path / "backup.db")


def test_a_file_replaced_between_runs_is_refused_and_a_new_db_goes_on(db, backup):
    agent, saved = agent_on(db), backup.read_bytes()
    agent.run("One.", session_id="first")
    os.replace(backup, db.db_file)
    for use in (lambda: agent.run("Two."), db.get_sessions, lambda: agent.fork_session("saved")):
        with pytest.raises(StorageError, match=r"tape\.db was replaced .* make a new SqliteDb"):
            use()
    assert db.db_file.read_bytes() == saved
    agent_on(SqliteDb(db.db_file)).run("Three.", session_id="third")
    assert sessions(db.db_file) == {"saved", "third"}


def test_a_deleted_file_is_refused_until_disconnect(inline, db):
    agent = agent_on(db)
    agent.run("One.", session_id="first")
    db.db_file.unlink()
    with pytest.raises(StorageError, match="was deleted or renamed"):
        agent.run("Two.")
    wait_until(lambda: not list(db.db_file.parent.iterdir()))  # The idle connection takes its log away.
    teamtape.disconnect()
    teamtape.connect(inline=True)
    agent.run("Three.", session_id="third")
    assert sessions(db.db_file) == {"third"}


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_a_run_whose_file_is_replaced_fails_and_leaves_the_new_one_whole(db, backup, put):
    path, saved = db.db_file, backup.read_bytes()

    async def restore() -> None:
        put(backup, path)

    with pytest.raises(StorageError, match="was replaced"):
        agent_on(db, restore).run("Go.")
    assert path.read_bytes() == saved and not list(path.parent.glob("tape.db-*"))


def test_a_file_renamed_during_a_run_keeps_its_commits(runtime, db, tmp_path):
    path, moved = db.db_file, tmp_path / "moved.db"

    async def archive() -> None:
        path.rename(moved)

    with pytest.raises(StorageError, match="was deleted or renamed"):
        agent_on(db, archive).run("Go.", session_id="first")
    assert sessions(moved) == {"first"} and not list(tmp_path.glob("tape.db*"))


def test_a_copy_in_place_between_runs_is_used_as_it_is(db, backup):
    agent = agent_on(db)
    agent.run("One.", session_id="first")
    shutil.copyfile(backup, db.db_file)
    agent.run("Two.", session_id="second")
    assert sessions(db.db_file) == {"saved", "second"}


def test_a_touch_and_anothers_checkpoint_are_no_replacement(inline, db):
    async def maintain() -> None:
        os.utime(db.db_file, (0, 0))

    async def checkpoint() -> None:
        sql(db, "PRAGMA wal_checkpoint")

    for tool in (maintain, checkpoint):
        agent_on(db, tool).run("Go.", session_id=tool.__name__).raise_for_status()
    assert sessions(db.db_file) == {"maintain", "checkpoint"}


@pytest.mark.parametrize("runtime", ["inline"], indirect=True)
def test_the_log_of_a_killed_process_is_applied_only_to_its_own_file(db, backup, tmp_path):
    crashed, copied = tmp_path / "crashed", tmp_path / "copied"

    async def snapshot() -> None:
        """Leaves what a kill would: the same files, with a full log that nobody has open."""
        crashed.mkdir()
        shutil.copy(db.db_file, crashed)
        shutil.copy(f"{db.db_file}-wal", crashed)
        note = (tmp_path / "tape.db-owner").read_text()
        for name in ("tape.db", "tape.db-wal"):
            note = note.replace(str((tmp_path / name).stat().st_ino), str((crashed / name).stat().st_ino))
        (crashed / "tape.db-owner").write_text(note)

    agent_on(db, snapshot).run("Go.", session_id="first")
    shutil.copytree(crashed, copied)
    os.replace(backup, crashed / "tape.db")
    for folder, expected in [(crashed, "saved"), (copied, "first")]:
        assert [each.session_id for each in SqliteDb(folder / "tape.db").get_sessions()] == [expected]
        assert sessions(folder / "tape.db") == {expected}
