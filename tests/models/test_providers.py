"""Claude, Gemini and ProviderModel, against strict imitations of their APIs."""

import itertools
import json
import pickle
import re
import sys

import pytest
from pydantic import BaseModel

from models.imitations import KEY, THOUGHT, Anthropic, Google, without
from models.wire import QUESTION as ASKED, Caller, chunk, stream
from support import (
    PDF,
    POPULATION,
    QUESTION,
    WEATHER,
    get_weather,
    http_model,
    list_price,
    run_script,
    said,
    speaker,
    travel_team,
)
from teamtape import (
    Agent,
    Claude,
    ConfigurationError,
    Decision,
    File,
    Gemini,
    Image,
    Message,
    ModelError,
    ProviderModel,
    RunStatus,
    Team,
    protocols,
    tool,
)
from teamtape.events import ReasoningDelta, TextDelta
from teamtape.models import ModelReply
from teamtape.testing import call
from teamtape.testing.scripted_model import checked, play

STEER = "This time, only mention weather."
PIXEL = Image(url="data:image/png;base64,iVBORw0KGgo=")


@pytest.fixture(params=[Anthropic, Google])
def provider(request):
    with request.param() as server:
        yield server


@pytest.fixture
def anthropic():
    with Anthropic() as server:
        yield server


class Forecast(BaseModel):
    sky: str
    note: str | None = None


@pytest.mark.slow
def test_six_calls_and_then_one(runtime, provider, db):
    team = travel_team(provider.model(reasoning_effort="low"), db)
    *events, first = team.run(QUESTION, stream=True)
    assert (first.content, first.metrics.model_calls, first.metrics.tool_calls) == (f"{WEATHER} {POPULATION}", 6, 2)
    own = [event for event in events if event.member == team.name]
    assert "".join(event.content for event in own if isinstance(event, TextDelta)) == first.content
    assert "".join(event.content for event in own if isinstance(event, ReasoningDelta)) == THOUGHT * 2
    assert first.messages[-1].reasoning == THOUGHT

    again = team.continue_run(first, regenerate=True, additional_instructions=STEER)
    assert STEER in again.content
    assert (again.metrics.model_calls, len(provider.requests), provider.rejected) == (1, 7, [])
    assert provider.requests[-1].tool_choice == "none"
    assert KEY.encode() not in b"".join(path.read_bytes() for path in db.db_file.parent.glob("tape.db*"))


def _supervise(brief):
    if any(step.member == "weather-agent" for step in brief.steps):
        return Decision(action="finish", reason="Done.")
    return Decision(action="delegate", reason="First.", assignee="weather-agent", task="Weather in Paris?")


async def _one_handoff(request):
    """The usual script, in which members would otherwise pass the question back and forth."""
    kept = [tool for tool in request.tools if tool.name != "transfer_to_member" or speaker(request) == "weather-agent"]
    return await play(checked(None), request.model_copy(update={"tools": tuple(kept)}))


PROTOCOLS = {
    **{name: name for name in ("coordinate", "sequential", "route", "broadcast", "tasks", "handoff", "debate")},
    "hierarchical": protocols.Hierarchical(supervisor=_supervise),
    "graph": protocols.Graph(
        [("weather-agent", "population-agent"), ("population-agent", protocols.END)], start="weather-agent"
    ),
}


@pytest.mark.parametrize("effort", [None, "low"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.slow
def test_steered_regeneration_under_every_protocol(inline, provider, protocol, effort):
    provider.script = _one_handoff
    team = travel_team(
        provider.model(reasoning_effort=effort), protocol=PROTOCOLS[protocol], add_history_to_context=True
    )
    first = team.run(QUESTION, session_id="s")
    again = team.continue_run(first, regenerate=True, additional_instructions=STEER)
    assert (first.error, again.error, again.metrics.model_calls) == (None, None, 1)
    assert STEER in again.content and first.member_responses[-1].content in said(provider.requests[-1])
    plain = team.continue_run(again, regenerate=True)
    later = team.run("And in Rome?", session_id="s")
    assert (plain.error, plain.metrics.model_calls, later.error, provider.rejected) == (None, 1, None, [])


def test_a_run_of_one_provider_is_regenerated_by_another(inline, server):
    with Anthropic() as anthropic, Google() as google:
        models = [anthropic.model(reasoning_effort="low"), google.model(reasoning_effort="low"), http_model(server)]
        for maker, other in itertools.permutations(models, 2):
            team = travel_team(maker)
            again = team.continue_run(team.run(QUESTION), regenerate=True, model=other)
            assert (again.content, again.metrics.model_calls) == (f"{WEATHER} {POPULATION}", 1)
        assert anthropic.rejected == google.rejected == server.rejected == []
        assert not any(THOUGHT in said(request) for each in (anthropic, google, server) for request in each.requests)


@pytest.mark.slow
def test_signed_reasoning_survives_a_restart_and_a_fork(inline, provider, db, tmp_path):
    source = """
        import sys, teamtape
        from support import get_weather
        teamtape.connect(inline=True)
        kind, id, url, key = sys.argv[1:]
        model = getattr(teamtape, kind)(id, base_url=url, api_key=key, reasoning_effort="low")
        tools = [teamtape.tool(get_weather, requires_confirmation=True)]
        agent = teamtape.Agent(model=model, tools=tools, db=teamtape.SqliteDb("tape.db"))
        assert agent.run("Paris?", run_id="r").is_paused
    """
    model = provider.model(reasoning_effort="low")
    run_script(tmp_path, source, type(model).__name__, model.id, model.base_url, KEY)
    agent = Agent(model=model, tools=[tool(get_weather, requires_confirmation=True)], db=db)
    paused = agent.get_run_output("r")
    paused.requirements[0].confirm()
    done = agent.continue_run(paused)
    assert done.content == agent.continue_run(done, regenerate=True).content == WEATHER
    signed = provider.sign(
        THOUGHT if isinstance(provider, Anthropic) else {"name": "get_weather", "args": {"city": "Paris"}}
    )
    for body in provider.bodies[1:]:
        assert signed in json.dumps(body).replace("-", "+").replace("_", "/")
    assert (len(provider.bodies), provider.rejected) == (3, [])


def test_reasoning_signed_for_another_account_is_left_out_after_one_refusal(inline, provider):
    agent = Agent(model=provider.model(reasoning_effort="low"), tools=[get_weather])
    first = agent.run("Paris?")
    provider.account = "second"
    again = agent.continue_run(first, regenerate=True, additional_instructions=STEER)
    assert (again.error, again.metrics.model_calls, len(provider.rejected)) == (None, 2, 1)


def test_a_regeneration_reads_the_prefix_that_its_source_cached(inline, anthropic):
    team = travel_team(anthropic.model())
    first = team.run(QUESTION)
    last = without("cache_control", anthropic.bodies[-1])
    usage = anthropic._usage(None, anthropic.bodies[-1])
    again = team.continue_run(first, regenerate=True, additional_instructions=STEER)
    body = without("cache_control", anthropic.bodies[-1])
    assert (body["tools"], body["system"], body["messages"][:2]) == (
        last["tools"],
        last["system"],
        last["messages"][:2],
    )
    assert again.metrics.cached_tokens == usage["cache_read_input_tokens"] > 0.9 * again.metrics.input_tokens
    written = again.metrics.input_tokens - again.metrics.cached_tokens - 3
    assert again.metrics.cost == pytest.approx(
        list_price(anthropic.id, "anthropic", 3, again.metrics.cached_tokens, written, 20)
    )


def test_geminis_thinking_is_counted_and_priced(inline):
    with Google(["Hello."]) as google:
        metrics = Agent(model=google.model()).run("Hi", limits={"max_cost": 1}).metrics
    assert (metrics.total_tokens, metrics.cached_tokens, metrics.reasoning_tokens) == (150, 40, 30)
    assert metrics.cost == pytest.approx(list_price(google.id, "google", fresh=60, cached=40, output=50))


@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_and_then_structured_output(inline, provider, stream):
    provider.script = [[call("get_weather", city="Paris"), call("get_weather", city="Rome")], {"sky": "grey"}]
    agent = Agent(model=provider.model(), tools=[get_weather], output_schema=Forecast)
    run = [*agent.run("Hi", stream=True)][-1] if stream else agent.run("Hi")
    assert (run.content, [each.result for each in run.tools]) == (Forecast(sky="grey"), [WEATHER, "Rome is cloudy."])
    assert all(request.output_schema or "JSON Schema" in said(request) for request in provider.requests)
    assert agent.continue_run(run, regenerate=True).content == run.content
    assert provider.requests[-1].output_schema["properties"].keys() == {"sky", "note"}
    assert provider.rejected == []


def test_a_schema_with_a_free_dict_is_not_closed(inline, provider):
    class Counts(BaseModel):
        by_city: dict[str, int]

    provider.script = [{"by_city": {"Paris": 2}}]
    assert Agent(model=provider.model(), output_schema=Counts).run("Hi").content.by_city == {"Paris": 2}
    assert provider.requests[0].output_schema is None and "by_city" in said(provider.requests[0])


def test_images_and_files_arrive_from_the_user_and_from_a_tool(inline, provider):
    def scan() -> list:
        return ["Scanned.", PIXEL, File(content=PDF + b"2", name="scan.pdf")]

    provider.script = [call("scan"), "Read."]
    files = [File(content=PDF, name="a.pdf"), File(content="Dear Ann", name="b.txt")]
    assert Agent(model=provider.model(), tools=[scan]).run("Read.", images=[PIXEL], files=files).content == "Read."
    parts = [part for message in provider.requests[-1].messages for part in message.parts]
    assert [part.content for part in parts if isinstance(part, File)] == [PDF, PDF + b"2"]
    assert parts.count(PIXEL) == 2 and "Dear Ann" in said(provider.requests[-1])


@pytest.mark.parametrize("fault", ["transient", "rate_limit", "invalid", "fatal", "context"])
async def test_one_attempt_is_one_request(provider, ask, fault):
    provider.script = [ModelError("No.", fault)]
    error = await ask.error(provider.model())
    assert (error.fault, len(provider.requests)) == (fault, 1)
    assert '"No."' in str(error)


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_a_reply_that_was_stopped_says_so_and_holds_no_call(provider, ask, finish):
    message = Message.of("assistant", "So far").model_copy(
        update={"tool_calls": (call("get_weather", city="P").model_copy(update={"id": "c1"}),)}
    )
    provider.script = [ModelReply(message=message, finish=finish)]
    reply = await ask(provider.model())
    assert (reply.finish, reply.message.tool_calls) == ("length" if finish == "length" else "content_filter", ())


async def test_a_stream_that_ends_early_is_no_answer(provider, ask):
    provider.script, events = ["One two three."], provider.events
    provider.events = lambda *arguments: list(events(*arguments))[: -3 if isinstance(provider, Anthropic) else -1]
    ask.streamed |= isinstance(provider, Google)  # Claude's replies are always streamed.
    assert (await ask.error(provider.model())).fault == "transient"


async def test_a_wrong_key_or_address_is_fatal_and_the_key_is_not_shown(provider, ask):
    error = await ask.error(provider.model(api_key=lambda: "sk-wrong-0123456789"))
    assert error.fault == "fatal" and "_API_KEY" in str(error) and "sk-wrong" not in str(error)
    error = await ask.error(provider.model(base_url="http://127.0.0.1:1"))
    assert error.fault == "fatal" and "connection refused" in str(error)


async def test_settings_and_headers_are_sent(provider):
    provider.id = provider.id.replace("sonnet-5-5", "haiku-4-5")  # The newest take no temperature.
    model = provider.model(
        temperature=0.5,
        max_output_tokens=77,
        extra_headers={"X-Team": "a", "anthropic-version": "2023-06-01"},
        model_settings={"stop_sequences": ["END"]},
    )
    await pickle.loads(pickle.dumps(model)).respond(ASKED)
    sent = provider.bodies[0].get("generationConfig", provider.bodies[0])
    assert (sent["temperature"], sent.get("max_tokens") or sent["maxOutputTokens"]) == (0.5, 77)
    assert provider.headers[0]["X-Team"] == "a" and '"END"' in json.dumps(sent)
    assert model.describe() != provider.model(temperature=0.5, max_output_tokens=77).describe()


def test_variables_are_read_in_the_driver(runtime, provider, server, monkeypatch):
    names = (
        ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
        if isinstance(provider, Anthropic)
        else ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL")
    )
    with pytest.raises(ConfigurationError, match="_API_KEY"):
        Agent(model=provider.kind(provider.id)).run("Hi")
    monkeypatch.setenv(names[0], KEY)
    monkeypatch.setenv(names[1], provider.model().base_url)
    provider.script = ["Hello."]
    assert Agent(model=provider.kind(provider.id)).run("Hi").content == "Hello."


@pytest.mark.parametrize("name", ["groq:llama-3.3-70b-versatile", "deepseek:deepseek-chat"])
def test_any_other_provider(runtime, server, monkeypatch, name):
    monkeypatch.setenv(f"{name.partition(':')[0].upper()}_API_KEY", KEY)
    server.api_key = KEY
    team = travel_team(ProviderModel(name, base_url=server.url, retry_delay=0))
    first = team.run(QUESTION)
    assert (first.content, len(server.requests)) == (f"{WEATHER} {POPULATION}", 6)
    assert first.metrics.cost > 0
    server.script = [ModelError("Down.", "transient")]
    failed = team.continue_run(first, regenerate=True)
    assert (failed.status, failed.metrics.model_calls, len(server.requests)) == (RunStatus.error, 4, 10)


def test_a_bad_provider_is_refused_before_anything_runs(inline, monkeypatch):
    with pytest.raises(ConfigurationError, match="provider:model"):
        ProviderModel("llama")
    for name, words in {"nobody:m": "cannot be used", "cohere:m": "not installed", "groq:m": "GROQ_API_KEY"}.items():
        with pytest.raises(ConfigurationError, match=words):
            Agent(model=ProviderModel(name)).run("Hi")
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(ConfigurationError, match=r"teamtape\[providers\]"):
        Claude("claude-sonnet-5-5", api_key=KEY).resolved()


def test_an_option_that_the_api_lacks_gets_a_warning(caplog):
    Claude("claude-sonnet-5-5", seed=1, temperature=0)
    Gemini("gemini-3-flash-preview").extra_body = {"a": 1}
    assert re.findall(r"(\w+) has no effect", caplog.text) == ["seed", "temperature", "extra_body"]


def test_team_files_declare_them(inline, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_KEY", KEY)
    model = {
        "type": provider.kind.__name__.lower(),
        "id": provider.id,
        "base_url": provider.model().base_url,
        "api_key_env": "OUR_KEY",
    }
    (tmp_path / "team.json").write_text(
        json.dumps({"team": {"model": model, "members": [{"name": "a"}], "limits": {"max_cost": 1}}})
    )
    run = Team.from_config(tmp_path / "team.json").run("Hi")
    assert run.error is None and run.metrics.cost > 0


@pytest.mark.parametrize("finish", [None, "error", "insufficient_system_resource"])
async def test_half_an_answer_is_a_fault_on_an_openai_style_provider_too(raw, finish):
    chunks = [
        {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", **each}
        for each in (chunk(content="Half of"), chunk(finish))
    ]
    raw.handler, raw.expects_vendor_fields = stream(*chunks), True
    model = ProviderModel("deepseek:deepseek-chat", base_url=raw.url, api_key=KEY)
    assert (await Caller(streamed=True).error(model)).fault == "transient"


@pytest.mark.parametrize("name", ["groq:llama-3.3-70b-versatile", "deepseek:deepseek-chat"])
def test_think_tags_count_only_where_they_do_on_any_model(inline, server, name):
    server.script = ["<think>Hm.</think>Wrap it in <think>this</think>."]
    run = Agent(model=ProviderModel(name, base_url=server.url, api_key=KEY)).run("Hi")
    assert (run.content, run.messages[-1].reasoning) == ("Wrap it in <think>this</think>.", "Hm.")


async def test_what_the_library_would_drop_or_garble_is_refused(provider, ask):
    for url in ("http://127.0.0.1:1/?token=abc", "http://u:pw@127.0.0.1:1"):
        with pytest.raises(ConfigurationError, match="no query string or login"):
            provider.model(base_url=url)
    assert "no setting 'stop_sequence'" in str(await ask.error(provider.model(model_settings={"stop_sequence": ["x"]})))
