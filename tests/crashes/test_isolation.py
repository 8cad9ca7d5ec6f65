"""Invariant 13, on real Ray: one run's tool hangs, holds the GIL or kills its process, and the others go on."""

import asyncio
import contextlib
import ctypes
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import teamtape
from support import await_until, wait_until
from teamtape import Agent, RunStatus, Team, tool
from teamtape.events import TextDelta, TextDiscarded
from teamtape.testing import ScriptedModel, call

pytestmark = pytest.mark.slow


def hold_the_gil(seconds=3600):
    """As a regular expression that backtracks does, without using a core."""
    ctypes.PyDLL(None).sleep(seconds)


def asking_for(name):
    return ScriptedModel(
        lambda request: (
            request.messages[-1].content
            if request.messages[-1].role == "tool"
            else call(name, what=request.messages[-1].content)
        )
    )


def agent_with(function, db, **options):
    return Agent(name="worker", model=asking_for("work"), tools=[function], db=db, **options)


@pytest.fixture
def stuck(ledger):
    def work(what: str) -> str:
        ledger.add([what, os.getpid()])
        if what == "bad":
            hold_the_gil()
        return "Done."

    return work


@pytest.mark.parametrize("as_member", [False, True], ids=["agent", "member"])
async def test_invariant_13_a_tool_that_holds_the_gil_ends_at_its_runs_timeout(on_ray, db, ledger, stuck, as_member):
    top = agent_with(tool(stuck, idempotent=True), db)
    top = Team([top], protocol="sequential", db=db) if as_member else top
    bad = asyncio.create_task(top.arun("bad", limits={"timeout_seconds": 3}))
    await await_until(ledger.entries)
    others = await asyncio.gather(*(top.arun("good") for _ in range(5)))
    assert [run.content for run in others] == ["Done."] * 5
    assert (await bad).stop_reason == "timeout"


async def test_alone_it_ends_at_its_tools_timeout_and_the_model_is_told(on_ray, db, ledger, stuck):
    run = await agent_with(tool(stuck, idempotent=True, timeout=1), db).arun("bad")
    assert (run.content, len(ledger.entries())) == ("Error: the tool did not finish within 1 s.", 1)


async def test_a_slow_tool_is_left_alone_until_its_run_is_cancelled(on_ray, db, ledger):
    def work(what: str) -> str:
        ledger.add(os.getpid())
        hold_the_gil(8)  # Past the time after which it would be restarted for another run's sake.
        ledger.add(os.getpid())
        hold_the_gil()

    agent = agent_with(work, db)
    running = asyncio.create_task(agent.arun("x", run_id="r"))
    await await_until(lambda: len(ledger.entries()) == 2)
    assert len(set(ledger.entries())) == 1 and await agent.acancel_run("r")
    assert (await running).status is RunStatus.cancelled


async def test_a_caller_who_gives_up_cancels_a_run_whose_actor_is_blocked(on_ray, db, ledger):
    async def work(what: str) -> str:
        ledger.add(what)
        time.sleep(3600 * (what == "bad"))
        return "Done."

    agent = agent_with(work, db)
    running = asyncio.create_task(agent.arun("bad", run_id="r"))
    await await_until(ledger.entries)
    running.cancel()
    await asyncio.wait([running])
    assert (await db.aget_run("r")).status is RunStatus.cancelled
    assert (await agent.arun("good")).content == "Done."


async def test_invariant_13_only_those_in_the_users_code_are_moved_and_they_go_on_side_by_side(on_ray, db, ledger):
    @tool(idempotent=True)
    async def work(what: str) -> str:
        ledger.add([what, os.getpid()])
        if what == "bad" and not ledger.is_open("died"):
            await await_until(lambda: len(ledger.entries()) == 11 and len(ledger.entries("models")) == 10)
            ledger.open("died")
            os.kill(os.getpid(), signal.SIGKILL)
        # None ends before all have been called again.
        await await_until(lambda: len(ledger.entries()) == 22 and len(ledger.entries("models")) == 20)
        return "Done."

    async def thinking(request):
        ledger.add(os.getpid(), "models")
        await await_until(lambda: len(ledger.entries("models")) == 20)
        return "Thought."

    in_tools = [agent_with(work, db).arun(what) for what in ["bad", *["good"] * 10]]
    in_models = [Agent(model=ScriptedModel(thinking), tools=[work], db=db).arun("x") for _ in range(10)]
    runs = await asyncio.gather(*in_tools, *in_models)
    assert [run.content for run in runs] == ["Done."] * 11 + ["Thought."] * 10
    home = (await asyncio.to_thread(teamtape.actor_processes))["agent-0"]
    [isolated] = {pid for _, pid in ledger.entries()[11:]}
    assert set(ledger.entries("models")[10:]) == {home} != {isolated}


async def test_a_thread_that_spins_after_its_timeout_is_got_rid_of(on_ray, db, ledger):
    @tool(idempotent=True, timeout=0.1)
    def work(what: str) -> str:
        ledger.add(os.getpid())
        while True:
            pass

    async def until_restarted(request):
        await await_until(lambda: os.getpid() != ledger.entries()[0])
        return "Done."

    assert "did not finish" in (await agent_with(work, db).arun("x")).content
    assert (await Agent(model=ScriptedModel(until_restarted), tools=[work], db=db).arun("x")).content == "Done."


async def test_a_slow_write_beside_it_is_let_finish(on_ray, db, ledger):
    @tool(idempotent=True, timeout=0.1)
    def work(what: str) -> str:
        while True:
            pass

    def write(what: str) -> str:
        until = time.process_time() + 7  # The other thread's CPU passes the limit meanwhile.
        wait_until(lambda: time.process_time() > until, 60)
        return "Written."

    await agent_with(work, db).arun("x")
    assert (await Agent(model=asking_for("write"), tools=[write], db=db).arun("x")).content == "Written."
    await asyncio.to_thread(teamtape.disconnect)


async def test_a_stream_that_missed_text_gets_it_whole(on_ray, db, ledger):
    async def writer(brief):
        yield "One. "
        await ledger.await_at()
        yield "Two."

    team, heard = Team([writer], protocol="sequential", db=db), {"first": [], "joiner": []}

    async def listen(texts):
        async for event in team.arun("x", run_id="shared", stream=True):
            if isinstance(event, TextDiscarded):
                texts.clear()
            elif isinstance(event, TextDelta):
                texts.append(event.content)

    first = asyncio.create_task(listen(heard["first"]))
    await await_until(lambda: heard["first"])
    os.kill((await asyncio.to_thread(teamtape.actor_processes))["team-0"], signal.SIGKILL)
    ledger.open()
    await first
    await listen(heard["joiner"])
    assert ["".join(texts) for texts in heard.values()] == ["One. Two."] * 2


async def test_a_death_is_noticed_though_a_tools_child_lives_on(on_ray, db, ledger):
    @tool(idempotent=True)
    def work(what: str) -> str:
        with ProcessPoolExecutor(1) as pool:
            ledger.add(pool.submit(os.getpid).result())
            if len(ledger.entries()) == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return "Done."

    try:
        assert (await agent_with(work, db).arun("x")).content == "Done."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(ledger.entries()[0], signal.SIGKILL)
