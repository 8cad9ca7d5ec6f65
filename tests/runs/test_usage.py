"""What calls cost: listed prices, the kinds of token, and usage that the user's own code reports."""

import pytest

from support import get_weather, http_model, list_price, wait_until
from teamtape import (
    Agent,
    ConfigurationError,
    Message,
    OpenAIChat,
    OpenAIResponses,
    RunContext,
    RunStatus,
    Team,
    evaluate,
    tool,
)
from teamtape.models import Model, ModelReply, ModelRequest, Usage
from teamtape.testing import ScriptedModel, call

USAGE = Usage(input_tokens=1000, output_tokens=100, cached_tokens=400, cache_write_tokens=200, reasoning_tokens=60)
EACH = list_price("gpt-4o", "openai", fresh=600, cached=400, output=100)
REPLY = ModelReply(message=Message.of("assistant", "Done."), usage=USAGE)


@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(
    ("id", "prices", "cost"),
    [
        ("claude-sonnet-5-5", None, list_price("claude-sonnet-5-5", "anthropic", 400, 400, 200, 100)),
        ("openai/gpt-4o", None, EACH),
        ("gpt-4o", {"input": 1, "output": 2}, (1000 + 100 * 2) / 1e6),
        ("m", {"input": 1, "output": 2, "cached_input": 0.1, "cache_write": 5}, (400 + 40 + 200 * 5 + 100 * 2) / 1e6),
    ],
)
def test_each_kind_of_token_is_counted_and_priced(inline, server, api, id, prices, cost):
    server.script = [REPLY]
    metrics = Agent(model=http_model(server, api, id, prices=prices), limits={"max_cost": 1}).run("Hi").metrics
    assert (metrics.total_tokens, metrics.cached_tokens, metrics.reasoning_tokens) == (1100, 400, 60)
    assert metrics.cost == pytest.approx(cost)


def test_max_cost_holds_by_listed_prices(runtime, server):
    server.script = [
        ModelReply(
            message=Message(
                role="assistant", tool_calls=[call("get_weather", city="P").model_copy(update={"id": "c"})]
            ),
            usage=USAGE,
        )
    ]
    run = Agent(model=http_model(server, id="gpt-4o"), tools=[get_weather]).run("Hi", limits={"max_cost": 1.5 * EACH})
    assert (run.stop_reason, len(server.requests), run.metrics.cost) == ("max_cost", 2, pytest.approx(2 * EACH))


@pytest.mark.parametrize("id", ["our-own", "llama-3.3-70b-versatile", "gpt-oss-120b"])
def test_a_model_that_anyone_may_serve_has_no_price_at_an_unknown_address(inline, server, id):
    agent = Agent(model=http_model(server, id=id))
    assert agent.run("Hi").metrics.cost is None
    with pytest.raises(ConfigurationError, match="max_cost needs prices"):
        agent.run("Hi", limits={"max_cost": 1})


def test_evaluations_keep_the_kinds_of_token(inline, db):
    agent, rows = Agent(model=ScriptedModel([REPLY]), db=db), [{"input": "a"}, {"input": "b"}]
    first = evaluate(agent, rows, name="first", scorers=[])
    again = evaluate(agent, rows, name="again", scorers=[], reuse="first")
    assert (first.metrics.cached_tokens, first.metrics.reasoning_tokens) == (800, 120)
    assert (again.metrics.cached_tokens, again.metrics.reused.cached_tokens, again.metrics.reused.reasoning_tokens) == (
        0,
        800,
        120,
    )


def test_a_model_of_ones_own_needs_only_public_names(runtime):
    class Echo(Model):
        id = "echo"

        async def respond(self, request: ModelRequest, on_text=None) -> ModelReply:
            text = request.messages[-1].content
            if on_text:
                on_text(text)
            return ModelReply(message=Message.of("assistant", text), usage=USAGE)

    *_, run = Agent(model=Echo()).run("Hello.", stream=True)
    assert (run.content, run.metrics.reasoning_tokens) == ("Hello.", 60)


def wrapped_agent(url, name):
    async def researcher(brief, run_context: RunContext) -> str:
        from pydantic_ai import Agent as TheirAgent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        def tide(port: str) -> str:
            return "At noon."

        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none"))
        async with TheirAgent(model, tools=[tide]) as agent:
            result = await agent.run(brief.task or brief.input)
        usage = result.usage
        run_context.report_usage(
            calls=usage.requests,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            model="openai:gpt-4o",
        )
        return result.output

    researcher.__name__ = name
    return researcher


def test_another_frameworks_agent_counts_against_the_budget(runtime, server, db):
    calling = Message(role="assistant", tool_calls=[call("tide", port="Turku").model_copy(update={"id": "c"})])
    server.script = [ModelReply(message=calling, usage=USAGE), REPLY]
    team = Team([wrapped_agent(server.url, name) for name in "abc"], protocol="sequential", db=db)
    stopped = team.run("When is high tide?", limits={"max_tokens": 3000})
    assert (stopped.stop_reason, len(server.requests), stopped.metrics.model_calls) == ("max_tokens", 4, 4)
    assert (stopped.metrics.total_tokens, stopped.metrics.cost) == (
        4400,
        pytest.approx(list_price("gpt-4o", "openai", fresh=4000, output=400)),
    )
    done = team.continue_run(stopped, extend_limits={"max_tokens": 5000})
    assert (done.content, done.metrics.model_calls, done.member_responses[0].metrics.total_tokens) == ("Done.", 6, 2200)
    rerun = team.continue_run(done, rerun="c")
    assert (rerun.metrics.total_tokens, rerun.metrics.reused.total_tokens) == (2200, 4400)


def test_tools_and_hooks_report_too_and_a_fork_shows_what_it_kept(runtime):
    def search(run_context: RunContext) -> str:
        run_context.report_usage(input_tokens=0, output_tokens=7, reasoning_tokens=7, cost=0.5)
        raise RuntimeError("It was paid for all the same.")

    async def moderate(run_context: RunContext) -> None:
        run_context.report_usage(input_tokens=0, output_tokens=1, reasoning_tokens=1, cost=0.25)

    agent = Agent(model=ScriptedModel([call("search"), "Done."]), tools=[search], post_hooks=[moderate])
    first = agent.run("Hi")
    assert (first.metrics.model_calls, first.metrics.reasoning_tokens, first.metrics.cost) == (4, 8, 0.75)
    again = agent.continue_run(first, regenerate=True)
    assert (again.metrics.cost, again.metrics.reused.cost) == (0.25, 0.5)


def test_usage_without_a_price_stops_a_run_that_has_max_cost(inline):
    def member(name):
        def work(brief, run_context):
            run_context.report_usage(input_tokens=5, output_tokens=5, model="our-own")
            return "Done."

        work.__name__ = name
        return work

    team = Team([member("a"), member("b")], protocol="sequential")
    assert team.run("Hi").status is RunStatus.completed
    run = team.run("Hi", limits={"max_cost": 1})
    assert (run.stop_reason, len(run.member_responses)) == ("max_cost", 1) and "without a price" in run.error


@pytest.mark.parametrize(
    "wrong",
    [{"input_tokens": -1}, {"calls": 1.5}, {"cached_tokens": 9}, {"cost": float("nan")}, {"output_tokens": None}],
)
def test_a_report_that_cannot_be_true_is_refused(wrong):
    with pytest.raises(ValueError, match="report_usage"):
        RunContext().report_usage(**{"input_tokens": 5, "output_tokens": 5} | wrong)


@pytest.mark.parametrize(("cost", "answered"), [(0.01, 3), (None, 0)])
def test_reports_count_against_an_evaluations_budget(inline, db, cost, answered):
    def search(run_context: RunContext) -> str:
        run_context.report_usage(input_tokens=1, output_tokens=1, cost=cost)
        return "Found."

    agent = Agent(
        model=ScriptedModel([call("search"), "Done."], prices={"input": 0, "output": 0}), tools=[search], db=db
    )
    done = evaluate(
        agent, [{"input": each} for each in "abc"], name="e", scorers=[], budget={"max_cost": 9}, concurrency=1
    )
    assert done.total - sum(done.failures.values()) == answered


def test_many_short_calls_are_not_priced_as_one_long_one(inline):
    def member(brief, run_context):
        run_context.report_usage(
            calls=brief.input, input_tokens=10_000 * brief.input, output_tokens=0, model="anthropic:claude-sonnet-4-5"
        )

    one, many = (Team([member], protocol="sequential").run(calls).metrics.cost for calls in (1, 30))
    assert many == pytest.approx(30 * one)


def test_a_tool_that_reports_after_its_timeout_is_counted(runtime, db, ledger):
    @tool(timeout=0.01)
    def search(run_context: RunContext) -> str:
        ledger.wait_at()
        run_context.report_usage(input_tokens=1, output_tokens=1, cost=1.0)
        return "Found."

    agent = Agent(model=ScriptedModel([call("search"), "Done."]), tools=[search], db=db)
    assert agent.run("Hi", run_id="r").is_paused
    ledger.open()
    wait_until(lambda: (run := db.get_run("r")).tools[0].done and run.metrics.cost)
    assert agent.continue_run(run_id="r").metrics.cost == 1.0
