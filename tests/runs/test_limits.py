import asyncio
import itertools

import pytest

import teamtape
from support import (
    POPULATION,
    QUESTION,
    WEATHER,
    await_until,
    get_weather,
    http_model,
    speaker,
    travel_team,
    wait_until,
)
from teamtape import (
    Agent,
    ConfigurationError,
    Hierarchical,
    Limits,
    ModelError,
    OverloadedError,
    Prices,
    RunStatus,
    Sequential,
    Team,
    tool,
)
from teamtape.schema.chat import Usage
from teamtape.testing import ScriptedModel, call


def test_invariant_6_nested_parallel_members_never_make_a_13th_request(runtime, server, db):
    default, numbers = ScriptedModel(), itertools.count()

    async def flaky(request):
        if speaker(request).startswith("agent") and next(numbers) % 2:
            raise ModelError("busy", "transient")
        return await default.respond(request)

    server.script = flaky
    squads = [Team(name=f"squad{s}", members=[Agent(name=f"agent{s}{n}") for n in range(5)]) for s in range(4)]
    team = Team(members=squads, model=http_model(server, retries=9), limits=Limits(max_model_calls=12), db=db)
    run = team.run("Everyone, report.")
    assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, "max_model_calls", None)
    assert len(server.requests) == run.metrics.model_calls == 12
    assert "max_model_calls=12" in run.error

    server.script = None
    done = team.continue_run(run, extend_limits=Limits(max_model_calls=100))
    failures = sum(number % 2 for number in range(next(numbers)))
    assert (done.status, len(server.requests)) == (RunStatus.completed, 20 + 2 * 4 + 2 + failures)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("max_model_calls", 3, 6),
        ("max_tool_calls", 1, 2),
        ("max_steps", 1, 2),
        ("max_tokens", 120, 9000),
        ("max_cost", 0.1, 9),
    ],
)
def test_a_stopped_run_goes_on_at_no_repeated_cost(runtime, server, db, name, low, high):
    default = ScriptedModel()

    async def script(request):
        return (await default.respond(request)).model_copy(update={"usage": Usage(input_tokens=100, output_tokens=10)})

    server.script = script
    team = travel_team(http_model(server, prices=Prices(input=1000, output=0)), db, limits=Limits(**{name: low}))
    stopped = team.run(QUESTION)
    assert (stopped.status, stopped.stop_reason, stopped.steps[-1].output) == (RunStatus.stopped, name, name)
    spent = len(server.requests)
    for no_higher in ({}, {"limits": Limits(**{name: high})}):
        assert team.continue_run(stopped, **no_higher).stop_reason == name
    assert len(server.requests) == spent
    done = team.continue_run(stopped, extend_limits=Limits(**{name: high}))
    assert (done.content, len(server.requests), done.metrics.tool_calls) == (f"{WEATHER} {POPULATION}", 6, 2)


def test_a_model_that_never_stops_meets_a_default_limit(inline, db):
    looping = Agent(model=ScriptedModel([call("get_weather", city="Paris")]), tools=[get_weather], db=db).run("Go.")
    assert (looping.stop_reason, looping.metrics.model_calls, looping.partial) == ("max_model_calls", 100, WEATHER)
    stranger = ScriptedModel([call("delegate_task_to_member", member_id="nobody", task="")])
    assert travel_team(stranger, db).run(QUESTION).stop_reason in ("max_steps", "max_model_calls")


def test_token_budgets_bind_when_the_server_reports_no_usage(inline, db):
    default = ScriptedModel([call("get_weather", city="Paris")])

    async def silent(request):
        return (await default.respond(request)).model_copy(update={"usage": None})

    run = Agent(model=ScriptedModel(silent), tools=[get_weather], limits=Limits(max_tokens=500), db=db).run("Go.")
    assert (run.stop_reason, run.metrics.estimated) == ("max_tokens", True)
    assert 500 <= run.metrics.total_tokens < 700


def test_a_members_own_limit_fails_only_that_member(runtime, db):
    team = travel_team(ScriptedModel(), db)
    team.members[0].limits = Limits(max_model_calls=1)
    run = team.run(QUESTION)
    assert [member.stop_reason for member in run.member_responses] == ["max_model_calls", "finished"]
    assert run.status is RunStatus.completed and "weather-agent failed: Stopped at max_model_calls=1" in run.content


@pytest.mark.parametrize("hanging", ["model", "async tool", "blocking tool"])
def test_the_timeout_ends_the_wait(runtime, server, db, ledger, hanging):
    default = ScriptedModel()

    async def script(request):
        if hanging == "model" and speaker(request) == "weather-agent":
            await ledger.await_at()
        return await default.respond(request)

    async def waiting(city: str) -> str:
        await ledger.await_at()
        return WEATHER

    def blocked(city: str) -> str:
        ledger.wait_at()
        return WEATHER

    server.script = script
    weather = tool({"model": get_weather, "async tool": waiting, "blocking tool": blocked}[hanging], idempotent=True)
    team = travel_team(http_model(server), db, weather, limits=Limits(timeout_seconds=1))
    run = team.run(QUESTION)
    assert (run.status, run.stop_reason) == (RunStatus.stopped, "timeout")
    assert run.member_responses[0].status is RunStatus.stopped
    wait_until(lambda: server.open_requests == 0)
    ledger.open()
    assert team.continue_run(run).stop_reason == "timeout"
    assert team.continue_run(run, extend_limits=Limits(timeout_seconds=100)).content == f"{WEATHER} {POPULATION}"


def test_max_cost_needs_prices(inline):
    with pytest.raises(ConfigurationError, match="max_cost needs prices"):
        travel_team(ScriptedModel(), limits=Limits(max_cost=1)).run(QUESTION)
    with pytest.raises(ConfigurationError, match="max_cost needs prices"):
        travel_team(ScriptedModel()).run(QUESTION, limits=Limits(max_cost=1))


def test_a_request_can_neither_pick_a_costly_protocol_nor_raise_a_limit(runtime, db):
    team = travel_team(ScriptedModel(), db, allowed_protocols={"cheap": Sequential()}, limits=Limits(max_model_calls=5))
    for name in ("hierarchical", "sequential", Hierarchical()):
        with pytest.raises(ValueError, match="allowed_protocols"):
            team.run(QUESTION, protocol=name)
    assert team.run(QUESTION, limits={"max_model_calls": 99}).stop_reason == "max_model_calls"
    assert team.run(QUESTION, limits={"max_model_calls": None}).stop_reason == "max_model_calls"
    assert team.run(QUESTION, protocol="cheap").metrics.model_calls == 4

    tight = team.run(QUESTION, protocol="cheap", limits=Limits(max_model_calls=2))
    done = team.continue_run(tight, extend_limits=Limits(max_model_calls=4))
    assert [step.member for step in done.steps if step.kind == "ask"] == ["weather-agent", "population-agent"]


async def test_admission_queues_and_then_refuses(db, ledger):
    await asyncio.to_thread(teamtape.connect, inline=True, max_in_flight=2, max_queued=1)

    async def script(request):
        ledger.add("asked")
        await ledger.await_at()
        return "Done."

    agent = Agent(model=ScriptedModel(script), db=db)
    runs = [asyncio.create_task(agent.arun("Hi")) for _ in range(3)]
    await await_until(lambda: len(ledger.entries()) == 2)
    with pytest.raises(OverloadedError, match="2 runs are in flight and 1 are waiting"):
        await agent.arun("Hi")
    assert len(await db.aget_runs()) == 2
    ledger.open()
    assert [run.content for run in await asyncio.gather(*runs)] == ["Done."] * 3


def test_the_clock_runs_while_one_member_works_and_its_siblings_queue(runtime):
    async def hang(request):
        await asyncio.sleep(120)

    model = ScriptedModel(hang, id="one-at-a-time", max_concurrency=1)
    inner = Team([Agent(name="a"), Agent(name="b")], name="inner", protocol="broadcast")
    team = Team([inner, Agent(name="c")], protocol="broadcast", model=model, limits=Limits(timeout_seconds=0.3))
    assert team.run("Go.").stop_reason == "timeout"
