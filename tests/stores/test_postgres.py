"""What only PostgreSQL has: passwords, a server that goes away, and writers side by side."""

import asyncio
import sys
import traceback

import pytest

import teamtape
from stores.postgres_server import PASSWORD, free_port
from stores.stored import ask, sql, team_on
from support import QUESTION, await_until, travel_team, wait_until
from teamtape import ConfigurationError, PostgresDb, RunStatus, StorageError
from teamtape.stores.connect import connect
from teamtape.stores.sql import Unavailable
from teamtape.testing import ScriptedModel
from teamtape_actors.inline import InlineRuntime


@pytest.fixture
def db(postgres):
    return postgres.db()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'teamtape\[postgres\]'"):
        PostgresDb("postgresql://127.0.0.1/db")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (lambda url: url.replace(PASSWORD, f"x@{PASSWORD}"), "password authentication failed"),
        (lambda url: f"{url}x", 'database "postgresx" does not exist'),
        (lambda url: f"{url}?sslmode=sure", "`sslmode` parameter must be"),
        (lambda url: f"postgresql://127.0.0.1:{free_port()}/db?password={PASSWORD}", "unavailable .* after 0.1 s"),
        (lambda url: url.replace(PASSWORD, f"1/{PASSWORD}"), "In a password, write /"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}#"), "In a password, write /"),
        (lambda url: url.replace("postgresql", "mysql"), "must have the form"),
    ],
)
def test_a_bad_address_is_explained_without_its_password(inline, postgres, caplog, change, message):
    url, seen = change(postgres.url), []
    with pytest.raises((StorageError, ConfigurationError), match=message) as raised:
        seen.append(db := PostgresDb(url, retry_seconds=0.1))
        team_on(db).run(QUESTION)
    assert PASSWORD not in repr(seen) + caplog.text + "".join(traceback.format_exception(raised.value))


def test_agnos_address_and_a_password_in_the_environment_work(inline, postgres, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    db = PostgresDb(f"postgresql+psycopg://tape@127.0.0.1:{postgres.port}/postgres", session_table=postgres.new_table())
    monkeypatch.delenv("PGPASSWORD")  # As on another node.
    ask(team_on(db), "Paris")
    assert PASSWORD not in repr(db)


def test_newer_and_foreign_tables_are_refused(inline, db, postgres):
    ask(team_on(db), "Paris")
    sql(db, "UPDATE {t}_format SET version = 99")
    with pytest.raises(StorageError, match="written by a newer teamtape"):
        PostgresDb(postgres.url, session_table=db._location.table, retry_seconds=1).get_session("s")
    sql(other := postgres.db(), "CREATE TABLE {t}_sessions (id INT)")
    with pytest.raises(StorageError, match="another program's table"):
        team_on(other).run(QUESTION)


def test_a_run_outlasts_a_restart(inline, db, postgres, ledger):
    async def get_weather(city: str) -> str:
        ledger.add(city)
        await ledger.await_at()
        ledger.add("done")
        return "Rain."

    team = travel_team(ScriptedModel(), db, weather=get_weather)
    run = team.submit(QUESTION)
    wait_until(ledger.entries)
    postgres.stop()
    ledger.open()
    wait_until(lambda: "done" in ledger.entries())
    postgres.start()
    done = team.wait_run(run.run_id)
    assert (done.status, done.metrics.model_calls, ledger.entries()) == (RunStatus.completed, 6, ["Paris", "done"])


async def test_more_readers_than_the_server_takes_connections(inline, db, postgres):
    run = await team_on(db).arun(QUESTION)
    assert await asyncio.gather(*(db.aget_run(run.run_id) for _ in range(300))) == [run] * 300
    assert "too many clients" not in postgres.log()


# The rest cannot be brought about on purpose through one driver's teams, so it goes below them.


async def test_session_actors_side_by_side_do_not_deadlock(db, postgres, monkeypatch):
    async def four_of_each(runtime, request):
        return tuple(runtime._start(f"{request.role}-{request.name}-{number}", request.role) for number in range(4))

    async def run_and_regenerate(number):
        run = await team.arun(f"Tell me of City{number % 7}{' and so on' * 25}")
        return (await team.acontinue_run(run, regenerate=True)).status

    monkeypatch.setattr(InlineRuntime, "place", four_of_each)
    teamtape.connect(inline=True)
    team, before = team_on(db), postgres.log().count("deadlock detected")
    assert set(await asyncio.gather(*map(run_and_regenerate, range(60)))) == {RunStatus.completed}
    assert postgres.log().count("deadlock detected") == before


@pytest.fixture
async def connections(db):
    both = [await connect(db._location, True) for _ in range(2)]
    yield both
    for connection in both:
        await connection.close()


async def test_only_writers_that_share_a_lock_wait(db, connections):
    first, second = connections
    await first.begin(True, ["a", "b"])
    await second.begin(True, ["c"])
    await second.commit()
    waiting = asyncio.ensure_future(second.begin(True, ["c", "b"]))
    while not await first.fetch("SELECT 1 FROM pg_locks WHERE NOT granted"):
        assert not waiting.done()
    await first.commit()
    await await_until(waiting.done)
    waiting.result()


async def test_a_reader_sees_one_snapshot(connections):
    reader, writer = connections
    await reader.begin(False)
    assert await reader.fetch("SELECT * FROM {t}_leases") == []
    await writer.fetch("INSERT INTO {t}_leases VALUES ('a', 0)")
    assert await reader.fetch("SELECT * FROM {t}_leases") == []


async def test_a_deadlock_is_worth_trying_again(connections):
    insert = "INSERT INTO {t}_leases VALUES (?, 0) ON CONFLICT DO NOTHING"
    for connection, name in zip(connections, "ab", strict=True):
        await connection.begin(True)
        await connection.fetch(insert, [name])
    crossed = (connection.fetch(insert, [name]) for connection, name in zip(connections, "ba", strict=True))
    [error] = [outcome for outcome in await asyncio.gather(*crossed, return_exceptions=True) if outcome]
    assert isinstance(error, Unavailable) and "deadlock" in str(error)
