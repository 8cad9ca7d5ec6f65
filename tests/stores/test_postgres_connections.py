"""The ways in which PostgreSQL is reached: libpq's URLs, a pooler, and a server that has stopped answering."""

import asyncio

import psutil
import pytest

from stores.postgres_server import PASSWORD
from support import POPULATION, QUESTION, WEATHER, travel_team
from teamtape import Agent, ConfigurationError, PostgresDb, StorageError, evaluate
from teamtape.testing import ScriptedModel


@pytest.mark.parametrize(
    "url",
    [
        "{base}?sslmode=prefer&channel_binding=prefer&connect_timeout=10&gssencmode=disable",
        "{base}?keepalives=1&keepalives_idle=30&tcp_user_timeout=9000&client_encoding=auto",
        "{base}?application_name=me@home&options=-c%20statement_timeout%3D9000&target_session_attrs=read-write",
        "postgresql:///postgres?host=127.0.0.1&port={port}&user=tape&password={password}",
        "postgresql://nobody:wrong@db.invalid:1/other?hostaddr=127.0.0.1&port={port}&user=tape&password={password}&dbname=postgres",
        "postgres://tape:{password}@127.0.0.1:1,127.0.0.1:{port}/postgres",
    ],
)
def test_a_url_that_psql_takes_works(inline, postgres, url):
    url = url.format(base=postgres.url, port=postgres.port, password=PASSWORD)
    assert postgres._run("psql", url, "-Atc", "SELECT 1").stdout == "1\n"
    db = PostgresDb(url, session_table=postgres.new_table(), retry_seconds=0)
    assert Agent(model=ScriptedModel(["Hi."]), db=db).run("x").content == "Hi."


def test_a_check_that_cannot_be_made_is_never_dropped_in_silence(postgres, caplog):
    db = PostgresDb(postgres.url.replace("ql:", "ql+asyncpg:") + "?ssl=prefer&channel_binding=require")
    assert db.get_session("none") is None and "channel_binding in db_url is not enforced" in caplog.text
    with pytest.raises(ConfigurationError, match="gssencmode"):
        PostgresDb(f"{postgres.url}?gssencmode=require")


async def test_pgbouncer_in_transaction_mode(runtime, postgres, pgbouncer):
    team = travel_team(
        ScriptedModel(), db := PostgresDb(pgbouncer, session_table=postgres.new_table(), retry_seconds=5)
    )

    async def story(number):
        first = await team.arun(QUESTION, session_id=f"s{number}")
        await team.acontinue_run(first, regenerate=True)
        return (await db.aget_turns(f"s{number}"))[0].current.content

    assert await asyncio.gather(*map(story, range(20))) == [f"{WEATHER} {POPULATION}"] * 20
    done = await asyncio.to_thread(evaluate, team, [{"input": QUESTION}], name="e", scorers=[])
    assert done.metrics.model_calls == 6 and await db.adelete_session("s0")


@pytest.mark.timeout(50)  # A statement alone may take 60 s.
async def test_a_frozen_server_fails_every_caller(inline, postgres):
    agent = Agent(model=ScriptedModel(["Hi."]), db=postgres.db(retry_seconds=1))
    await agent.aget_run_output((await agent.arun("x")).run_id)
    frozen = [server := psutil.Process(postgres._process.pid), *server.children()]
    try:
        for process in frozen:
            process.suspend()
        calls = [each for _ in range(100) for each in (agent.arun("x"), agent.db.aget_runs())]
        assert all(isinstance(each, StorageError) for each in await asyncio.gather(*calls, return_exceptions=True))
    finally:
        for process in frozen:
            process.resume()
    assert (await agent.arun("x")).content == "Hi."
