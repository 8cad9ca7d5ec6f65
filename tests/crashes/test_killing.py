"""Real processes, killed in the middle of real runs."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

import teamtape
from support import (
    POPULATION,
    QUESTION,
    WEATHER,
    await_until,
    finish_script,
    http_model,
    speaker,
    start_script,
    travel_team,
    wait_until,
)
from teamtape import Agent, Decision, Hierarchical, Limits, RunContext, RunStatus, Team, tool
from teamtape.testing import ScriptedModel, call

pytestmark = pytest.mark.slow

ANSWER = f"{WEATHER} {POPULATION}"


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def hold_weathers_answer(server, ledger):
    """Weather-agent's second call waits at the gate, so it is in flight with a tool result behind it."""
    default = ScriptedModel()

    async def script(request):
        if speaker(request) == "weather-agent" and request.messages[-1].role == "tool":
            await ledger.await_at()
        return await default.respond(request)

    server.script = script


def only_weather_is_left(db, server):
    run = db.get_run("r")
    return run and [step.done for step in run.steps] == [True, False, True] and len(server.requests) == 5


@pytest.mark.parametrize(("victim", "calls"), [("session", 6), ("team", 6), ("member", 7), ("team through Ray", 6)])
async def test_invariant_2_only_calls_in_flight_are_paid_again(on_ray, server, db, ledger, victim, calls):
    def weather(city: str) -> str:
        ledger.add(os.getpid())
        return WEATHER

    hold_weathers_answer(server, ledger)
    running = asyncio.create_task(travel_team(http_model(server), db, weather).arun(QUESTION, run_id="r"))
    await await_until(lambda: only_weather_is_left(db, server))
    if victim == "team through Ray":
        [found] = [each for each in ray.util.list_named_actors(all_namespaces=True) if each["name"] == "team-0"]
        process = psutil.Process(teamtape.actor_processes()["team-0"])
        ray.kill(ray.get_actor(**found))
        await await_until(lambda: not is_running(process))  # Ray returns at once, and kills it later.
    else:
        kill(ledger.entries()[0] if victim == "member" else teamtape.actor_processes()[f"{victim}-0"])
    if victim == "member":
        await await_until(lambda: len(server.requests) == 6)
    ledger.open()
    run = await running
    assert (run.content, len(ledger.entries()), len(server.requests), run.metrics.model_calls) == (
        ANSWER,
        1,
        calls,
        calls,
    )


def test_the_supervisor_dies(on_ray, db, ledger):
    def writer(brief):
        ledger.add("written")
        return "Draft."

    def supervisor(brief):
        if "writer" not in brief.outputs:
            return Decision(action="delegate", assignee="writer")
        if not ledger.is_open("died"):
            ledger.open("died")
            ledger.add(os.getpid(), "pids")
            kill(os.getpid())
        return Decision(action="finish")

    team = Team(members=[writer], protocol=Hierarchical(supervisor=supervisor), db=db)
    ledger.open("died")
    team.run("Warm up.")
    own_process = teamtape.actor_processes()["supervisor-0"]
    (ledger.folder / "died.open").unlink()
    assert team.run("Write.").content == "Draft."
    assert (ledger.entries(), ledger.entries("pids")) == (["written"] * 2, [own_process])


@pytest.mark.parametrize("idempotent", [True, False])
def test_invariant_3_a_tool_whose_process_died(on_ray, db, ledger, idempotent):
    def weather(city: str, run_context: RunContext) -> str:
        ledger.add(run_context.idempotency_key)
        if len(ledger.entries()) == 1:
            kill(os.getpid())
        return WEATHER

    team = travel_team(ScriptedModel(), db, tool(weather, idempotent=idempotent))
    run = team.run(QUESTION)
    if not idempotent:
        assert (run.status, len(ledger.entries())) == (RunStatus.paused, 1)
        assert run.requirements[0].kind == "unknown_outcome"
        run.requirements[0].confirm(by="ops")
        run = team.continue_run(run)
    assert (run.content, run.metrics.model_calls) == (ANSWER, 6)
    assert ledger.entries() == [run.member_responses[0].tools[0].idempotency_key] * 2


async def test_work_that_kills_its_process_fails_alone(on_ray, db, ledger):
    @tool(idempotent=True)
    async def weather(city: str) -> str:
        ledger.add([city, os.getpid()])
        if city == "Poison":
            # Only once the bystander has arrived, for as long as the two share a process.
            if sum(name == city for name, _ in ledger.entries()) <= 2:
                await await_until(lambda: ["Paris", os.getpid()] in ledger.entries())
            kill(os.getpid())
        if sum(name == city for name, _ in ledger.entries()) <= 2:
            await asyncio.Future()
        return WEATHER

    team = travel_team(ScriptedModel(), db, weather)
    poisoned, bystander = await asyncio.gather(team.arun("How is Poison?"), team.arun(QUESTION))
    assert bystander.content == ANSWER
    assert [member.status for member in poisoned.member_responses] == [RunStatus.error, RunStatus.completed]
    assert "killed its process" in poisoned.member_responses[0].error
    alone = {pid for name, pid in ledger.entries()[4:] if name == "Poison"}
    assert alone and not any(name == "Paris" and pid in alone for name, pid in ledger.entries())


DRIVER = """
    import json, sys
    import teamtape
    from support import QUESTION, Ledger, travel_team

    ledger = Ledger("ledger")

    def weather(city: str) -> str:
        ledger.add(city)
        return "Paris is cloudy."

    teamtape.connect(inline=sys.argv[3] == "inline")
    model, db = teamtape.OpenAIChat("m", base_url=sys.argv[1]), teamtape.SqliteDb("tape.db")
    team = travel_team(model, db, weather, limits=teamtape.Limits(max_model_calls=6))
    ledger.open(f"{sys.argv[2]} is ready")
    runs = [team.run(QUESTION, run_id="r")] if sys.argv[2] == "run" else team.recover()
    print(json.dumps([[run.stop_reason, run.content] for run in runs]))
"""


@pytest.mark.parametrize("victims", ["all", "the driver"])
def test_everything_dies_and_a_new_process_recovers(server, db, ledger, tmp_path, victims):
    hold_weathers_answer(server, ledger)
    with start_script(tmp_path, DRIVER, server.url, "run", "ray") as driver:
        wait_until(lambda: only_weather_is_left(db, server))
        tree = psutil.Process(driver.pid).children(recursive=True)
        assert len(tree) > 4
        for process in [driver, *(tree if victims == "all" else ())]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(is_running(process) for process in tree))
    ledger.open()
    recovered, _ = finish_script(start_script(tmp_path, DRIVER, server.url, "recover", "inline"))
    # The call that was in flight stays spent, so the summary no longer fits the budget.
    assert (json.loads(recovered), len(server.requests)) == ([["max_model_calls", None]], 6)
    teamtape.connect(inline=True)
    team = travel_team(http_model(server), db)
    assert team.continue_run(run_id="r", extend_limits=Limits(max_model_calls=7)).content == ANSWER
    assert (ledger.entries(), team.recover()) == (["Paris"], [])


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_invariant_4_a_living_owner_is_never_taken_over(inline, server, db, ledger, tmp_path):
    hold_weathers_answer(server, ledger)
    with start_script(tmp_path, DRIVER, server.url, "run", "inline") as owner:
        wait_until(lambda: only_weather_is_left(db, server))
        assert travel_team(http_model(server), db).recover() == []
        ledger.open()
        assert json.loads(finish_script(owner)[0]) == [["finished", ANSWER]]
    assert len(server.requests) == 6


def test_recovery_does_not_take_a_dying_owner_for_a_living_one(inline, server, db, ledger, tmp_path):
    hold_weathers_answer(server, ledger)
    with start_script(tmp_path, DRIVER, server.url, "run", "inline") as owner:
        wait_until(lambda: only_weather_is_left(db, server))
        owner.kill()
    ledger.open()
    with ThreadPoolExecutor() as pool, contextlib.closing(sqlite3.connect(db.db_file, isolation_level=None)) as tape:
        recovering = pool.submit(travel_team(http_model(server), db).recover)
        beats = iter(range(100))

        def beat():
            """Actors outlast their killed driver by a moment, in which they still renew their lease."""
            tape.execute("UPDATE teamtape_leases SET renewed_at = renewed_at + 0.01")
            return next(beats, None) is None

        wait_until(beat)
        tape.execute("UPDATE teamtape_leases SET renewed_at = renewed_at - 10")
        assert [run.run_id for run in recovering.result()] == ["r"]


def test_invariant_4_an_owner_that_stalls_is_fenced(server, db, ledger, tmp_path):
    hold_weathers_answer(server, ledger)
    with start_script(tmp_path, DRIVER, server.url, "run", "inline") as stalled:
        wait_until(lambda: only_weather_is_left(db, server))
        wait_until(lambda: stop_outside_a_transaction(stalled, db))
        ledger.open()
        recovered, _ = finish_script(start_script(tmp_path, DRIVER, server.url, "recover", "inline"))
        stalled.send_signal(signal.SIGCONT)
        assert finish_script(stalled)[0] == recovered
    assert (json.loads(recovered), len(server.requests), ledger.entries()) == (
        [["max_model_calls", None]],
        6,
        ["Paris"],
    )


def stop_outside_a_transaction(process, db):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    try:
        with contextlib.closing(sqlite3.connect(db.db_file, timeout=0)) as connection:
            connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        process.send_signal(signal.SIGCONT)
        return False
    return True


REFUNDS = """
    import sys
    import teamtape
    from support import Ledger
    from teamtape.testing import ScriptedModel, call

    ledger = Ledger("ledger")

    @teamtape.tool(requires_confirmation=True)
    def refund(order: int) -> str:
        ledger.add(order)
        return "Refunded."

    teamtape.connect(inline=sys.argv[2] == "inline")
    model = ScriptedModel([call("refund", order=7), "Done."])
    agent = teamtape.Agent(name="clerk", model=model, tools=[refund], db=teamtape.SqliteDb("tape.db"))
    paused = agent.get_run_output("r")
    paused.requirements[0].confirm(by=sys.argv[1])
    agent.run("Start the actors.")
    ledger.add(sys.argv[1], "ready")
    ledger.wait_at()
    print(agent.continue_run(paused).content)
"""


def test_invariant_4_two_processes_that_approve_at_once_refund_once(inline, db, ledger, tmp_path):
    refund = tool(lambda order: "Refunded.", name="refund", requires_confirmation=True)
    Agent(name="clerk", model=ScriptedModel([call("refund", order=7)]), tools=[refund], db=db).run("Go.", run_id="r")
    approvers = [start_script(tmp_path, REFUNDS, name, "ray", name=f"{name}.py") for name in ("one", "two")]
    wait_until(lambda: len(ledger.entries("ready")) == 2, 120)
    ledger.open()
    assert [finish_script(process)[0] for process in approvers] == ["Done.\n"] * 2
    assert ledger.entries() == [7]
    assert db.get_run("r").tools[0].resolution.by in ("one", "two")


def test_invariant_4_four_processes_write_one_session(db, ledger, tmp_path):
    source = """
        import sys
        import teamtape
        from support import Ledger, travel_team
        from teamtape.testing import ScriptedModel

        teamtape.connect(inline=sys.argv[1] not in "AB")
        team = travel_team(ScriptedModel(), teamtape.SqliteDb("tape.db"), add_history_to_context=True)
        team.run("Start the actors.")
        Ledger("ledger").add("ready")
        Ledger("ledger").wait_at()
        for number in range(25):
            team.run(f"How is {sys.argv[1]}{number}?", session_id="s", session_state={sys.argv[1]: number})
    """
    writers = [start_script(tmp_path, source, name, name=f"{name}.py") for name in "ABCD"]
    wait_until(lambda: len(ledger.entries()) == 4, 120)
    ledger.open()
    for process in writers:
        finish_script(process)
    turns = db.get_turns("s")
    assert [turn.number for turn in turns] == list(range(1, 101))
    assert {turn.input for turn in turns} == {f"How is {name}{number}?" for name in "ABCD" for number in range(25)}
    assert {turn.current.status for turn in turns} == {RunStatus.completed}
    assert db.get_session("s").session_state == dict.fromkeys("ABCD", 24)
