"""The engine's side of what servers do wrong. tests/models has the adapters' side."""

import asyncio
import itertools
import random
import socket

import pytest

from support import POPULATION, QUESTION, WEATHER, await_until, http_model, travel_team
from teamtape import Agent, Limits, ModelError, OpenAIChat, OpenAIResponses, RunStatus
from teamtape.schema.chat import Message, ModelReply
from teamtape.testing import ModelServer, ScriptedModel


@pytest.mark.slow
@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
async def test_200_runs_finish_though_a_third_of_requests_fail(runtime, server, db, api):
    chance, default, failures = random.Random(7), ScriptedModel(), itertools.count()

    async def flaky(request):
        if chance.random() < 1 / 3:
            next(failures)
            raise ModelError("busy", chance.choice(["transient", "rate_limit"]), retry_after=0)
        return await default.respond(request)

    server.script = flaky
    team = travel_team(http_model(server, api, retries=12), db, limits=Limits(max_model_calls=6 * 13))
    runs = await asyncio.gather(*(team.arun(f"How is City{number}?") for number in range(200)))
    assert all(f"City{number} is cloudy" in run.content for number, run in enumerate(runs))
    assert sum(run.metrics.model_calls for run in runs) == len(server.requests) == 1200 + next(failures) > 1600


def test_retries_end_and_each_counts(runtime, server, db):
    server.script = [ModelError("overloaded", "transient")]
    run = Agent(model=http_model(server, retries=2), db=db).run("Hi")
    assert (run.status, run.metrics.model_calls, len(server.requests)) == (RunStatus.error, 3, 3)
    assert "overloaded" in run.error and "tried 3 times" in run.error


def test_retry_after_is_honoured(runtime, server, db):
    server.script = [ModelError("slow down", "rate_limit", retry_after=50)]
    run = Agent(model=http_model(server), limits=Limits(timeout_seconds=0.5), db=db).run("Hi")
    assert (run.stop_reason, len(server.requests)) == ("timeout", 1)


def test_a_refused_key_is_not_retried(runtime, db):
    with ModelServer(api_key="right") as server:
        run = Agent(model=http_model(server, api_key="wrong"), db=db).run("Hi")
    assert (run.status, run.metrics.model_calls) == (RunStatus.error, 1)
    assert "key" in run.error


def test_a_wrong_url_gets_one_short_message(runtime, db):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        run = travel_team(OpenAIChat("m", base_url=url), db).run(QUESTION)
    assert (run.status, run.metrics.model_calls) == (RunStatus.error, 1)
    assert "base_url" in run.error and "\n" not in run.error and len(run.error) < 300


def test_a_fallback_takes_over(runtime, server, db):
    with ModelServer([ModelError("down", "transient")]) as broken:
        run = travel_team(http_model(broken, retries=1, fallbacks=[http_model(server, id="spare")]), db).run(QUESTION)
    assert (run.content, len(broken.requests), run.metrics.model_calls) == (f"{WEATHER} {POPULATION}", 12, 18)
    assert {body["model"] for body in server.bodies} == {"spare"}


def test_reasoning_returns_with_its_turn_after_a_fork(runtime, db):
    default = ScriptedModel()

    async def script(request):
        message = (await default.respond(request)).message
        if message.tool_calls:
            return ModelReply(message=message.model_copy(update={"provider_data": {"thought": ["hm", 1]}}))
        return ModelReply(message=Message.of("assistant", str(request.messages[2].provider_data)))

    team = travel_team(ScriptedModel(script), db)
    assert team.continue_run(run_id=team.run(QUESTION).run_id, regenerate=True).content == "{'thought': ['hm', 1]}"


async def test_all_actors_share_an_endpoints_limit(runtime, server, db, ledger):
    default = ScriptedModel()

    async def script(request):
        await ledger.await_at()
        return await default.respond(request)

    server.script = script
    team = travel_team(http_model(server, max_concurrency=3), db)
    runs = asyncio.gather(*(team.arun(QUESTION) for _ in range(10)))
    await await_until(lambda: server.open_requests == 3)
    ledger.open()
    assert all(run.content for run in await runs)
    assert (server.peak_requests, len(server.requests)) == (3, 60)


async def test_the_limit_narrows_on_429_and_recovers(runtime, server, db, ledger):
    async def script(request):
        asked = request.messages[-1].content
        if asked == "throttle":
            raise ModelError("slow down", "rate_limit", retry_after=0)
        if asked != "quick":
            await ledger.await_at(asked)
        return "Done."

    async def admitted_at_once(gate, expected):
        runs = asyncio.gather(*(agent.arun(gate) for _ in range(8)))
        await await_until(lambda: server.open_requests >= expected and len(db.get_runs(status="running")) == 8)
        granted = sum(run.metrics.model_calls for run in db.get_runs(status="running"))
        ledger.open(gate)
        await runs
        return granted

    server.script = script
    agent = Agent(model=http_model(server, max_concurrency=8, retries=0), db=db)
    await agent.arun("throttle")
    assert await admitted_at_once("narrow", 3) <= 4
    for _ in range(30):
        await agent.arun("quick")
    assert await admitted_at_once("wide", 8) == 8
