"""disconnect() returns, whatever else is going on, and leaves no caller waiting."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

import pytest

import teamtape
from support import wait_until
from teamtape import Agent, ClusterError, Resource, RunContext
from teamtape.team import connection
from teamtape.testing import ScriptedModel


def in_thread(work):
    """A daemon, so that a deadlock fails the test and lets the process end."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def agent_with(*tools, **options):
    return Agent(model=ScriptedModel(), tools=tools, **options)


def test_the_home_loop_goes_on_while_resources_close(inline, ledger):
    @contextlib.asynccontextmanager
    async def pool():
        yield
        ledger.add(type(agent_with().db).__name__)  # The temporary database, asked for on the home loop.

    def look(run_context: RunContext) -> str:
        return "seen"

    agent_with(look, dependencies={"pool": Resource(pool)}).run("Go.")
    in_thread(teamtape.disconnect).result(20)
    assert ledger.entries() == ["SqliteDb"]


def test_a_queued_run_is_told_as_well_as_one_under_way(db, ledger):
    async def hold() -> None:
        ledger.add("held")
        await asyncio.Event().wait()

    teamtape.connect(inline=True, max_in_flight=1)
    agent = agent_with(hold, db=db)
    runs = [in_thread(lambda: agent.run("Go.")) for _ in range(2)]
    wait_until(lambda: ledger.entries() and connection._connected().calls == 2)
    in_thread(teamtape.disconnect).result(20)
    assert [type(run.exception(20)) for run in runs] == [ClusterError] * 2


def test_an_async_tool_is_refused_and_the_connection_stays(inline):
    async def leave() -> None:
        teamtape.connect(inline=True)  # This changes nothing, so it is allowed.
        teamtape.disconnect()

    assert "disconnect() inside an async tool" in agent_with(leave).run("Go.").content
    assert teamtape.actor_processes()


def test_a_plain_tool_may_disconnect(inline, db, ledger):
    def leave() -> None:
        teamtape.disconnect()
        ledger.add("left")

    assert isinstance(in_thread(lambda: agent_with(leave, db=db).run("Go.")).exception(20), ClusterError)
    wait_until(ledger.entries)


def test_a_blocked_home_loop_is_not_waited_for(inline, db, caplog, monkeypatch):
    async def leave() -> None:
        in_thread(teamtape.disconnect).result(20)

    monkeypatch.setattr(connection, "_BLOCKED_SECONDS", 0.01)
    with contextlib.suppress(ClusterError):
        agent_with(leave, db=db).run("Go.")
    assert "async code is blocking its event loop" in caplog.text


@pytest.mark.parametrize("setting", [{"replicas": 2}, {"wait_for_nodes": True}, {"max_member_actors": 2}])
def test_invariant_11_a_setting_for_ray_gets_a_warning_inline(setting, caplog):
    teamtape.connect(inline=True, **setting)
    assert f"{next(iter(setting))} has no effect with inline=True" in caplog.text
