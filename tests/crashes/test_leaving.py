"""A driver that ends, or disconnects, while its runs are under way."""

import sqlite3
from contextlib import closing

import pytest

import teamtape
from support import POPULATION, WEATHER, run_script, travel_team
from teamtape import RunStatus, evaluate, tool
from teamtape.testing import ScriptedModel

LEAVER = """
    import asyncio, contextlib, sys
    import teamtape
    from support import QUESTION, Ledger, http_model, speaker, travel_team, wait_until
    from teamtape.testing import ModelServer, ScriptedModel

    ledger = Ledger("ledger")

    @contextlib.asynccontextmanager
    async def open_pool():
        closed = asyncio.Event()
        yield closed
        closed.set()
        await asyncio.sleep(0.2)

    @teamtape.tool(idempotent=True)
    async def get_population(city: str, run_context: teamtape.RunContext) -> str:
        ledger.add("in a tool")
        await run_context.dependencies["pool"].wait()
        raise ConnectionError("The pool is closed.")

    async def script(request):
        if speaker(request) == "weather-agent":
            ledger.add("in a model call")
            await asyncio.Future()
        return await ScriptedModel().respond(request)

    teamtape.connect(inline=sys.argv[1] == "inline")
    with ModelServer() as server:
        server.script = script
        options = {"population": get_population, "dependencies": {"pool": teamtape.Resource(open_pool)}}
        travel_team(http_model(server), teamtape.SqliteDb("tape.db"), **options).submit(QUESTION, run_id="r")
        wait_until(lambda: len(ledger.entries()) == 2)
        teamtape.disconnect()
"""


@pytest.mark.parametrize("where", ["inline", "ray"])
@pytest.mark.slow
def test_disconnecting_interrupts_a_run_and_fails_no_member(inline, db, tmp_path, where):
    @tool(idempotent=True)
    def get_population(city: str) -> str:
        return POPULATION

    run_script(tmp_path, LEAVER, where)
    left = db.get_run("r")
    assert left.status is RunStatus.running
    assert [member.status for member in left.member_responses] == [RunStatus.running] * 2
    with closing(sqlite3.connect(db.db_file)) as tape:
        assert tape.execute("SELECT owner FROM teamtape_runs").fetchall() == [(None,)], "Nobody waits for its lease."
    [run] = travel_team(ScriptedModel(), db, population=get_population).recover()
    assert run.content == f"{WEATHER} {POPULATION}"


def test_exiting_from_a_callback_reaches_the_caller_and_spares_later_calls(inline, db):
    def leave(progress):
        raise SystemExit(7)

    agent = teamtape.Agent(name="echo", model=ScriptedModel(), db=db)
    options = {"name": "some", "input": "q", "scorers": {"answered": lambda run, target: True}}
    rows = [{"q": "One"}, {"q": "Two"}]
    with pytest.raises(SystemExit, match="7"):
        evaluate(agent, rows, progress=leave, **options)
    assert evaluate(agent, rows, **options).complete
