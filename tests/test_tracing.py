"""Spans, as the real OpenTelemetry SDK exports them."""

import asyncio
import json
import os
import signal
import time
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from pydantic import BaseModel

from support import QUESTION, WEATHER, await_until, http_model, run_script, travel_team
from teamtape import Agent, ConfigurationError, Limits, Message, ModelError, Prices, evaluate, tool
from teamtape.models import ModelReply, Usage
from teamtape.testing import ScriptedModel, call
from teamtape.tracing import instrument, uninstrument


class Traces:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def take(self):
        spans = sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)
        self._exporter.clear()
        return spans


@pytest.fixture
def traces():
    traces = Traces()
    instrument(traces.provider)
    yield traces
    uninstrument()


def named(spans, start):
    return [span for span in spans if span.name.startswith(start)]


def edges(spans):
    names = {span.context.span_id: span.name for span in spans}
    return Counter((names[span.parent.span_id], span.name) for span in spans if span.parent)


def total(spans, attribute):
    return sum(span.attributes.get(attribute, 0) for span in spans)


def test_one_trace_across_actors_under_the_callers_span(runtime, traces, server, db):
    team = travel_team(http_model(server, temperature=0.5, prices=Prices(input=2, output=8)), db)
    with traces.span("request"):
        run = team.run(QUESTION, session_id="s1")
    spans = traces.take()
    assert len({span.context.trace_id for span in spans}) == 1
    assert edges(spans) == {
        ("request", "invoke_agent travel-team"): 1,
        ("invoke_agent travel-team", "chat m"): 2,
        ("invoke_agent travel-team", "invoke_agent weather-agent"): 1,
        ("invoke_agent travel-team", "invoke_agent population-agent"): 1,
        ("invoke_agent weather-agent", "chat m"): 2,
        ("invoke_agent weather-agent", "execute_tool get_weather"): 1,
        ("invoke_agent population-agent", "chat m"): 2,
        ("invoke_agent population-agent", "execute_tool get_population"): 1,
    }
    by_id = {span.context.span_id: span for span in spans}
    for span in (span for span in spans if span.parent):
        parent = by_id[span.parent.span_id]
        assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time
    assert total(spans, "gen_ai.usage.input_tokens") == run.metrics.input_tokens > 0
    assert total(spans, "gen_ai.usage.output_tokens") == run.metrics.output_tokens
    assert total(spans, "teamtape.usage.cost") == pytest.approx(run.metrics.cost)
    chat = named(spans, "chat")[0]
    assert chat.kind is SpanKind.CLIENT
    assert chat.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "openai"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.conversation.id", "s1"),
    }
    assert all(span.status.status_code is StatusCode.UNSET for span in spans)
    assert not any("Paris" in span.to_json() for span in spans)


def test_spans_enclose_the_moments_at_which_the_work_was_done(inline, traces):
    moments = []

    def script(request):
        moments.append(time.time_ns())
        return call("clock") if len(moments) == 1 else "Done."

    def clock() -> str:
        moments.append(time.time_ns())
        return "noon"

    Agent(model=ScriptedModel(script), tools=[clock]).run("What time is it?")
    spans = [span for span in traces.take() if span.parent]
    assert [span.name for span in spans] == ["chat scripted", "execute_tool clock", "chat scripted"]
    assert all(span.start_time <= moment <= span.end_time for span, moment in zip(spans, moments, strict=True))


def test_reused_steps_are_not_shown_as_calls(runtime, traces, db):
    team = travel_team(ScriptedModel(), db)
    first = team.run(QUESTION)
    traces.take()
    team.continue_run(first, regenerate=True)
    top, chat = traces.take()
    assert (top.name, chat.name) == ("invoke_agent travel-team", "chat scripted")
    assert (top.attributes["teamtape.reused.model_calls"], top.attributes["teamtape.reused.tool_calls"]) == (5, 2)
    assert top.attributes["teamtape.fork.source"] == first.run_id

    team.continue_run(first, rerun="weather-agent")
    spans = traces.take()
    assert len(named(spans, "chat")) == 3
    assert not any("population" in span.name for span in spans)


def test_an_evaluation_traces_only_what_it_pays_for(inline, traces, db):
    options = {"input": "q", "scorers": {"any": lambda run, target: True}}
    base = evaluate(travel_team(ScriptedModel(), db), [{"q": QUESTION}], name="base", **options)
    traces.take()
    changed = travel_team(ScriptedModel(), db)
    changed.members[0].instructions = "Be brief."
    other = evaluate(changed, [{"q": QUESTION}], name="other", reuse=base, **options)
    spans = traces.take()
    assert len(named(spans, "chat")) == other.metrics.model_calls == 2
    assert spans[0].attributes["teamtape.evaluation"] == "other"


async def test_concurrent_and_streamed_calls_keep_their_own_parents(inline, traces):
    async def request(name, stream):
        agent = Agent(name=name, model=ScriptedModel())
        with traces.span(f"request {name}"):
            return [event async for event in agent.arun("Hi", stream=True)] if stream else await agent.arun("Hi")

    await asyncio.gather(request("a", stream=False), request("b", stream=True))
    with traces.span("request c"):
        list(Agent(name="c", model=ScriptedModel()).run("Hi", stream=True))
    assert edges(traces.take()).keys() >= {(f"request {name}", f"invoke_agent {name}") for name in "abc"}


def test_each_call_traces_its_own_part_of_a_run(runtime, traces, db):
    @tool(requires_confirmation=True)
    def get_weather(city: str) -> str:
        return WEATHER

    team = travel_team(ScriptedModel(), db, weather=get_weather)
    paused = team.run(QUESTION, run_id="r1")
    before = traces.take()
    assert (before[0].attributes["teamtape.run.status"], before[0].status.is_ok) == ("paused", True)
    assert [event.name for span in before for event in span.events] == ["teamtape.tool.held"]

    paused.requirements[0].confirm()
    done = team.continue_run(paused)
    after = traces.take()
    assert [span.name for span in named(after, "execute_tool")] == ["execute_tool get_weather"]
    assert len(named(before + after, "chat")) == done.metrics.model_calls == 6

    team.run(QUESTION, run_id="r1", session_id=done.session_id)
    assert traces.take() == []


async def test_a_call_lost_with_its_actor_is_shown_as_cut_off(on_ray, traces, server, db, ledger):
    async def script(request):
        await ledger.await_at()
        return "Hello."

    server.script = script
    hooks = [lambda run_input: ledger.add(os.getpid())]
    running = asyncio.create_task(Agent(name="greeter", model=http_model(server), pre_hooks=hooks, db=db).arun("Hi"))
    await await_until(lambda: server.requests)
    os.kill(ledger.entries()[0], signal.SIGKILL)
    await await_until(lambda: len(server.requests) == 2)
    ledger.open()
    await running
    outcomes = [(span.name, span.attributes.get("error.type")) for span in traces.take()]
    assert outcomes == [("invoke_agent greeter", None), ("chat m", "cut_off"), ("chat m", None)]


@pytest.mark.parametrize("capture", [False, True])
def test_errors_are_marked_and_their_text_counts_as_content(inline, traces, capture):
    def look_up(name: str) -> str:
        raise KeyError(name)

    spare = ScriptedModel([call("look_up", name="private")], id="spare")
    model = ScriptedModel([ModelError("Cannot take: private")], id="main", fallbacks=[spare])
    instrument(traces.provider, capture_content=capture)
    Agent(name="a", model=model, tools=[look_up], limits=Limits(max_model_calls=2)).run("private")
    spans = traces.take()
    assert [(span.name, span.attributes.get("error.type"), span.status.is_ok) for span in spans] == [
        ("invoke_agent a", "max_model_calls", False),
        ("chat main", "model_error", False),
        ("chat spare", None, True),
        ("execute_tool look_up", "KeyError", False),
    ]
    assert ["private" in span.to_json() for span in spans] == [capture] * 4
    assert spans[1].status.description == ("Cannot take: private" if capture else None)


def test_content_follows_the_conventions_forms(inline, traces):
    def get_weather(city: str) -> str:
        return "多云"

    instrument(traces.provider, capture_content=True)
    model = ScriptedModel([call("get_weather", city="北京"), "Cloudy."])
    Agent(name="a", model=model, tools=[get_weather]).run("Weather?")
    top, _, used, last = (span.attributes for span in traces.take())
    call_id = used["gen_ai.tool.call.id"]
    asked = {"type": "tool_call", "id": call_id, "name": "get_weather", "arguments": {"city": "北京"}}
    assert json.loads(last["gen_ai.input.messages"]) == [
        {"role": "system", "parts": [{"type": "text", "content": "You are a."}]},
        {"role": "user", "parts": [{"type": "text", "content": "Weather?"}]},
        {"role": "assistant", "parts": [asked]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": "多云"}]},
    ]
    answer = [{"role": "assistant", "parts": [{"type": "text", "content": "Cloudy."}], "finish_reason": "stop"}]
    assert json.loads(last["gen_ai.output.messages"]) == json.loads(top["gen_ai.output.messages"]) == answer
    assert (json.loads(used["gen_ai.tool.call.arguments"]), used["gen_ai.tool.call.result"]) == (
        {"city": "北京"},
        "多云",
    )


def test_uninstrument_stops_it(inline, traces):
    uninstrument()
    uninstrument()
    Agent(model=ScriptedModel()).run("Hi")
    assert traces.take() == []


@pytest.mark.parametrize("wrong", [{"tracer_provider": "otlp"}, {"capture_content": "false"}])
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(ConfigurationError, match=next(iter(wrong))):
        instrument(**wrong)


def test_without_opentelemetry_the_error_names_the_extra(tmp_path):
    source = """
        import sys
        sys.modules["opentelemetry"] = None
        import teamtape.tracing, teamtape.viewer
        try:
            teamtape.tracing.instrument()
        except teamtape.ConfigurationError as error:
            print(error)
    """
    assert "teamtape[otel]" in run_script(tmp_path, source)[0]


def test_a_call_says_how_it_asked_and_what_kinds_of_token_it_used(inline, traces):
    class Forecast(BaseModel):
        sky: str

    def moderate(run_context):
        run_context.report_usage(input_tokens=7, output_tokens=1, model="guard", cost=0.5)

    usage = Usage(input_tokens=9, output_tokens=5, cached_tokens=4, cache_write_tokens=3, reasoning_tokens=2)
    model = ScriptedModel([ModelReply(message=Message.of("assistant", '{"sky": "grey"}'), usage=usage)])
    list(Agent(model=model, output_schema=Forecast, post_hooks=[moderate]).run("Hi", stream=True))
    Agent(model=model).run("Hi")
    spans = traces.take()
    streamed, plain = (span.attributes for span in named(spans, "chat"))
    assert [(each["gen_ai.output.type"], each.get("gen_ai.request.stream")) for each in (streamed, plain)] == [
        ("json", True),
        ("text", None),
    ]
    kinds = ("cache_read.input_tokens", "cache_write.input_tokens", "reasoning.output_tokens")
    assert [plain[f"gen_ai.usage.{kind}"] for kind in kinds] == [4, 3, 2]
    [event] = named(spans, "invoke_agent")[0].events
    assert (event.name, event.attributes["gen_ai.usage.input_tokens"], event.attributes["teamtape.usage.cost"]) == (
        "teamtape.usage.reported",
        7,
        0.5,
    )
