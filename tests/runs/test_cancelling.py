import asyncio
import os
import signal
import time

import pytest

from support import (
    POPULATION,
    QUESTION,
    WEATHER,
    await_until,
    http_model,
    run_script,
    speaker,
    start_script,
    travel_team,
    wait_until,
)
from teamtape import RunNotContinuableError, RunStatus, tool
from teamtape.testing import ScriptedModel


@pytest.fixture
def hanging(server, ledger):
    """A server on which weather-agent's first call hangs until the gate opens."""
    default = ScriptedModel()

    async def script(request):
        if speaker(request) == "weather-agent":
            await ledger.await_at()
        return await default.respond(request)

    server.script = script
    return server


def half_done(db):
    run = db.get_run("r")
    return run and [step.done for step in run.steps] == [True, False, True]


@pytest.mark.parametrize("how", ["cancel_run", "task", "another process"])
async def test_cancelling_closes_calls_and_keeps_what_finished(runtime, hanging, db, ledger, tmp_path, how):
    team = travel_team(http_model(hanging), db)
    waiting = asyncio.create_task(team.arun(QUESTION, run_id="r"))
    await await_until(lambda: half_done(db) and hanging.open_requests == 1)
    if how == "task":
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
    elif how == "cancel_run":
        assert await team.acancel_run("r")
    else:
        source = """
            import sys
            from teamtape import Agent, SqliteDb

            assert Agent(db=SqliteDb("tape.db")).cancel_run("r") and "ray" not in sys.modules
        """
        await asyncio.to_thread(run_script, tmp_path, source)
    cancelled = await (team.aget_run_output("r") if how == "task" else waiting)
    assert (cancelled.status, cancelled.stop_reason, cancelled.partial) == (
        RunStatus.cancelled,
        "cancelled",
        POPULATION,
    )
    assert [member.status for member in cancelled.member_responses] == [RunStatus.cancelled, RunStatus.completed]
    await await_until(lambda: hanging.open_requests == 0)
    assert not await team.acancel_run("r")
    with pytest.raises(RunNotContinuableError, match="fork=True"):
        await team.acontinue_run(cancelled)

    ledger.open()
    assert len(hanging.requests) == 4
    fork = await team.acontinue_run(cancelled, fork=True)
    assert (fork.content, len(hanging.requests)) == (f"{WEATHER} {POPULATION}", 7)
    summed = await team.acontinue_run(cancelled, regenerate=True)
    assert (summed.content, hanging.rejected) == (f"Error: weather-agent did not finish. {POPULATION}", [])


@pytest.mark.parametrize("blocking", [True, False])
def test_invariant_3_a_cancelled_write_records_its_outcome_and_starts_nothing(runtime, server, db, ledger, blocking):
    def blocked(city: str) -> str:
        ledger.add(city)
        ledger.wait_at()
        return WEATHER

    async def waiting(city: str) -> str:
        ledger.add(city)
        await ledger.await_at()
        return WEATHER

    team = travel_team(http_model(server), db, blocked if blocking else waiting)
    team.submit(QUESTION, run_id="r")
    wait_until(lambda: ledger.entries() and half_done(db))
    team.cancel_run("r")
    ledger.open()
    wait_until(lambda: db.get_run("r").member_responses[0].tools[0].result == WEATHER)
    assert len(server.requests) == 4
    assert team.continue_run(run_id="r", fork=True).content == f"{WEATHER} {POPULATION}"
    assert (ledger.entries(), len(server.requests)) == (["Paris"], 6)


def test_a_fork_does_not_repeat_a_write_that_its_source_still_runs(runtime, db, ledger):
    def weather(city: str) -> str:
        ledger.add(city)
        ledger.wait_at()
        return WEATHER

    team = travel_team(ScriptedModel(), db, tool(weather, timeout=60))
    team.submit(QUESTION, run_id="r")
    wait_until(ledger.entries)
    team.cancel_run("r")
    team.members[0].tools = [tool(weather, timeout=0.05)]
    fork = team.continue_run(run_id="r", fork=True)
    assert [requirement.kind for requirement in fork.requirements] == ["unknown_outcome"]
    assert ledger.entries() == ["Paris"]
    ledger.open()


def test_a_paused_run_can_be_cancelled(runtime, db):
    team = travel_team(ScriptedModel(), db, tool(lambda city: WEATHER, name="weather", requires_confirmation=True))
    paused = team.run(QUESTION)
    assert team.cancel_run(paused.run_id)
    cancelled = team.get_run_output(paused.run_id)
    assert (cancelled.status, cancelled.requirements) == (RunStatus.cancelled, [])
    assert cancelled.member_responses[0].requirements == []


@pytest.mark.parametrize("inline", ["inline", ""])
def test_ctrl_c_cancels_the_run(hanging, db, tmp_path, inline):
    source = """
        import signal, sys
        import teamtape
        from support import QUESTION, travel_team

        signal.signal(signal.SIGINT, signal.default_int_handler)
        teamtape.connect(inline=bool(sys.argv[2]))
        team = travel_team(teamtape.OpenAIChat("m", base_url=sys.argv[1]), teamtape.SqliteDb("tape.db"))
        team.run(QUESTION, run_id="r")
    """
    with start_script(tmp_path, source, hanging.url, inline) as process:
        wait_until(lambda: half_done(db))
        # As a terminal does it: to the whole process group.
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert err.strip().endswith("KeyboardInterrupt")
    assert db.get_run("r").status is RunStatus.cancelled


@pytest.mark.parametrize("how", ["cancel_run", "interrupt"])
def test_a_cancelled_run_took_until_it_was_cancelled(runtime, hanging, db, ledger, how):
    team = travel_team(http_model(hanging), db)
    team.submit(QUESTION, run_id="r", session_id="s")
    wait_until(lambda: half_done(db))
    recorded, since = db.get_run("r").metrics.duration, time.time()
    wait_until(lambda: time.time() > since + 0.2)
    team.cancel_run("r") if how == "cancel_run" else team.submit("Stop.", session_id="s", if_busy="interrupt")
    assert db.get_run("r").metrics.duration > recorded + 0.19
    ledger.open()
