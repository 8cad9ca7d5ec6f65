import pytest

from stores.postgres_server import pgbouncer, postgres  # noqa: F401
from stores.stored import team_on
from teamtape import SqliteDb


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """Runs the test on both databases."""
    return SqliteDb(tmp_path / "tape.db") if request.param == "sqlite" else request.getfixturevalue("postgres").db()


@pytest.fixture
def other_db(request, db, tmp_path):
    """An empty database of the other kind."""
    return request.getfixturevalue("postgres").db() if isinstance(db, SqliteDb) else SqliteDb(tmp_path / "other.db")


@pytest.fixture
def team(inline, db):
    return team_on(db)
