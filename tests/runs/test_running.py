import asyncio
import contextlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

import teamtape
from support import POPULATION, QUESTION, WEATHER, get_weather, http_model, said, speaker, travel_team
from teamtape import (
    Agent,
    ConfigurationError,
    ModelError,
    OpenAIChat,
    Prices,
    Resource,
    RunContext,
    RunFailedError,
    RunNotFoundError,
    RunStatus,
    Sequential,
    SessionNotFoundError,
    Team,
)
from teamtape.schema.chat import Message, ModelReply, Usage
from teamtape.testing import ModelServer, ScriptedModel, call


def test_members_work_in_parallel_and_answer_in_the_order_asked(runtime, db, ledger):
    def weather(city: str) -> str:
        ledger.wait_at("population ran")
        return WEATHER

    def population(city: str) -> str:
        ledger.open("population ran")
        return POPULATION

    run = travel_team(ScriptedModel(), db, weather, population).run(QUESTION)
    assert [member.content for member in run.member_responses] == [WEATHER, POPULATION]
    assert [message.content for message in run.messages[3:5]] == [WEATHER, POPULATION]
    assert [(step.kind, step.member) for step in run.steps] == [
        *(("ask", "self"), ("ask", "weather-agent"), ("ask", "population-agent"), ("ask", "self"), ("stop", None))
    ]


def test_invariant_1_everything_is_written_before_it_is_acted_on(runtime, db, ledger):
    def weather(city: str, run_context: RunContext) -> str:
        [intent] = db.get_run(run_context.run_id).tools
        ledger.add(["tool", intent.tool_args, intent.attempts, intent.done])
        return WEATHER

    def script(request):
        stored = db.get_run("r")
        if speaker(request) == "travel-team":
            results = [m.content for m in stored.messages if m.role == "tool"]
            ledger.add(["leader", stored.metrics.model_calls, results])
            return "Done." if results else call("delegate_task_to_member", member_id="weather-agent", task="Go.")
        results = [tool.result for tool in stored.member_responses[0].tools]
        ledger.add(["member", stored.metrics.model_calls, results])
        return results[0] if results else call("weather", city="Paris")

    assert travel_team(ScriptedModel(script), db, weather).run(QUESTION, run_id="r").content == "Done."
    assert ledger.entries() == [
        ["leader", 1, []],
        ["member", 2, []],
        ["tool", {"city": "Paris"}, 1, False],
        ["member", 3, [WEATHER]],
        ["leader", 4, [WEATHER]],
    ]


def test_invariant_9_a_failed_member_is_named(runtime, db, caplog):
    team = travel_team(ScriptedModel(), db)
    team.members[1].model = ScriptedModel([ModelError("no such model", "fatal")])
    with caplog.at_level(logging.WARNING, "teamtape"):
        run = team.run(QUESTION)
    failed = run.member_responses[1]
    assert (failed.status, failed.content, failed.error) == (RunStatus.error, None, "no such model")
    assert run.messages[4].content == "Error: population-agent failed: no such model"
    assert (run.steps[2].error, run.steps[2].output) == ("no such model", None)
    assert "population-agent failed" in caplog.text


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (ModelReply(message=Message.of("assistant", "Half an ans"), finish="length"), "cut off"),
        (ModelReply(message=Message.of("assistant", "Half an ans"), finish="content_filter"), "content filter"),
        (ModelReply(message=Message.of("assistant", "I cannot."), finish="refusal"), "refused to answer. It said: I"),
        (ModelReply(message=Message(role="assistant")), "empty"),
    ],
)
def test_invariant_9_an_unfinished_reply_is_no_answer(runtime, db, reply, cause, caplog):
    with caplog.at_level(logging.WARNING, "teamtape"):
        run = Agent(model=ScriptedModel([reply]), db=db).run("Hello?")
    assert (run.status, run.stop_reason, run.content) == (RunStatus.error, "error", None)
    assert run.partial == reply.message.content
    assert cause in run.error and cause in caplog.text
    with pytest.raises(RunFailedError, match=cause):
        run.raise_for_status()


def test_a_failed_run_goes_on_where_it_failed(runtime, server, db):
    team = travel_team(http_model(server, retries=0), db)
    default = ScriptedModel()

    async def no_summary(request):
        if speaker(request) == "travel-team" and WEATHER in said(request):
            raise ModelError("overloaded", "transient")
        return await default.respond(request)

    server.script = no_summary
    failed = team.run(QUESTION)
    assert (failed.status, failed.partial) == (RunStatus.error, POPULATION)
    server.script = None
    done = team.continue_run(run_id=failed.run_id)
    assert (done.run_id, done.content, len(server.requests)) == (failed.run_id, f"{WEATHER} {POPULATION}", 7)
    assert team.continue_run(done) == done
    assert len(server.requests) == 7


def test_invariant_10_secrets_stay_off_the_tape(runtime, db, caplog):
    key, password = "sk-0123456789abcdefSECRET", "dependency-password"

    def weather(city: str) -> str:
        raise RuntimeError(f"upstream refused {key}")

    def population(city: str, run_context: RunContext) -> str:
        return f"{len(run_context.dependencies['password'])} {key}"

    with ModelServer(api_key=key) as server, caplog.at_level(logging.DEBUG):
        model = OpenAIChat(id="m", base_url=server.url, api_key=key)
        team = travel_team(model, db, weather, population, dependencies={"password": password})
        run = team.run(QUESTION)
        refused = team.continue_run(run, regenerate=True, model=OpenAIChat("m", base_url=server.url, api_key=key + "x"))
    assert "upstream refused [secret]" in run.content and "19 [secret]" in run.content
    assert refused.status is RunStatus.error
    stored = b"".join(path.read_bytes() for path in db.db_file.parent.glob("tape.db*")).decode("latin-1")
    assert "upstream refused" in stored
    for text in (stored, caplog.text, repr(run), repr(refused), repr(team), repr(model), str(server.bodies)):
        assert key not in text and password not in text


def test_bad_tool_calls_are_explained_to_the_model(runtime, server, db):
    broken = call("get_weather").model_copy(update={"arguments": '{"city": "Par'})
    server.script = [
        [broken, call("get_weather", city=["Paris"]), call("get_wether", city="Paris")],
        call("get_weather", city="Paris"),
        "Cloudy.",
    ]
    run = Agent(model=http_model(server), tools=[get_weather], db=db).run("Paris?")
    told = [message.content for message in run.messages if message.role == "tool"]
    assert [text.startswith("Error: ") for text in told] == [True, True, True, False]
    assert "The tools are: get_weather" in told[2]
    assert (run.content, run.metrics.tool_calls, server.rejected) == ("Cloudy.", 1, [])


def test_an_unknown_member_is_refused_and_a_useless_task_still_shows_the_question(runtime, server, db):
    def script(request):
        if speaker(request) != "travel-team":
            return "Cloudy."
        calls = [call("delegate_task_to_member", member_id=name, task="do it") for name in ("bob", "weather-agent")]
        return "Done." if len(request.messages) > 2 else calls

    server.script = script
    run = travel_team(http_model(server), db).run(QUESTION)
    assert "The members are: weather-agent, population-agent" in run.messages[3].content
    assert (run.steps[1].kind, len(run.member_responses), run.content) == ("refuse", 1, "Done.")
    assert QUESTION in said(server.requests[1]) and "do it" in said(server.requests[1])


def test_metrics_add_up_over_members(runtime, db):
    default = ScriptedModel()

    async def script(request):
        return (await default.respond(request)).model_copy(update={"usage": Usage(input_tokens=100, output_tokens=10)})

    run = travel_team(ScriptedModel(script, prices=Prices(input=2, output=10)), db).run(QUESTION)
    metrics = run.metrics
    assert (metrics.input_tokens, metrics.output_tokens, metrics.total_tokens) == (600, 60, 660)
    assert metrics.cost == pytest.approx(0.0018)
    assert metrics.duration > 0 and not metrics.estimated
    assert [member.metrics.total_tokens for member in run.member_responses] == [220, 220]


def test_resources_open_once_per_actor_and_dependencies_reach_members(runtime, db, ledger):
    @contextlib.asynccontextmanager
    async def open_pool():
        ledger.add(os.getpid())
        yield threading.Lock()

    def weather(city: str, run_context: RunContext) -> str:
        with run_context.dependencies["pool"]:
            return f"{run_context.dependencies['unit']} for {run_context.user_id} in {run_context.metadata['app']}"

    for unit in ("C", "F"):
        team = travel_team(ScriptedModel(), db, weather, dependencies={"pool": Resource(open_pool), "unit": "K"})
        run = team.run(QUESTION, dependencies={"unit": unit}, user_id="u1", metadata={"app": "web"})
        assert run.member_responses[0].content == f"{unit} for u1 in web"
    assert len(ledger.entries()) == 1


def test_building_a_team_per_request_starts_no_process(runtime, db):
    travel_team(ScriptedModel(), db).run(QUESTION)
    before = teamtape.actor_processes()
    for number in range(5):
        assert travel_team(ScriptedModel(), db, instructions=f"Request {number}.").run(QUESTION).content
    assert teamtape.actor_processes() == before


def test_changing_an_attribute_takes_effect(inline, server):
    team = travel_team(http_model(server))
    team.run(QUESTION)
    team.instructions = "Rhyme."
    team.members[0].tools.clear()
    team.run(QUESTION)
    assert "Rhyme." in said(server.requests[6])
    assert [request.tools for request in server.requests[6:] if speaker(request) == "weather-agent"] == [()]


def test_another_users_session_is_not_found(runtime, db):
    team = travel_team(ScriptedModel(), db)
    run = team.run(QUESTION, session_id="s", user_id="u1")
    for attempt in (
        lambda: team.continue_run(run, regenerate=True, user_id="u2"),
        lambda: team.continue_run(run_id=run.run_id, user_id="u2"),
        lambda: team.cancel_run(run.run_id, user_id="u2"),
        lambda: team.select_run(run.run_id, session_id="s", user_id="u2"),
        lambda: team.checkpoints(run.run_id, user_id="u2"),
        lambda: team.wait_run(run.run_id, user_id="u2"),
    ):
        with pytest.raises(RunNotFoundError):
            attempt()
    for attempt in (
        lambda: team.run(QUESTION, session_id="s", user_id="u2"),
        lambda: team.fork_session("s", user_id="u2"),
    ):
        with pytest.raises(SessionNotFoundError):
            attempt()
    with pytest.raises(ValueError, match="already used"):
        team.run(QUESTION, session_id="s", run_id=run.run_id, user_id="u2")
    assert team.get_session("s", user_id="u2") is team.get_run_output(run.run_id, user_id="u2") is None
    assert db.get_turns("s", user_id="u2") == db.get_runs(user_id="u2") == db.get_sessions(user_id="u2") == []
    assert [found.run_id for found in db.get_runs(user_id="u1")] == [run.run_id]


async def test_a_run_id_is_an_idempotency_key(runtime, server, db):
    team = travel_team(http_model(server), db)
    runs = await asyncio.gather(*(team.arun(QUESTION, run_id="once") for _ in range(5)))
    assert all(run == runs[0] for run in [*runs, await team.arun(QUESTION, run_id="once")])
    assert len(server.requests) == 6
    with pytest.raises(ValueError, match="already used for another request"):
        await team.arun("Something else?", run_id="once")


async def test_blocking_calls_work_in_a_running_loop_and_from_threads(runtime, db):
    team = travel_team(ScriptedModel(), db)
    assert team.run(QUESTION, session_id="s").content
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda number: team.run(f"How is City{number}?", session_id="s"), range(24)))
    assert all(f"City{number} is cloudy" in run.content for number, run in enumerate(runs))
    assert [turn.number for turn in db.get_turns("s")] == list(range(1, 26))


def test_a_team_without_a_db_keeps_a_temporary_tape(runtime):
    team = travel_team(ScriptedModel())
    first = team.run(QUESTION)
    assert team.continue_run(first, regenerate=True).metrics.model_calls == 1
    assert len(team.db.get_session(first.session_id).runs) == 4


def test_nul_and_lone_surrogates_poison_nothing(runtime, server, db):
    dirty, clean = "a\0b\ud800c", "a\ufffdb\ufffdc"

    def weather(city: str, run_context: RunContext) -> dict:
        run_context.session_state[dirty] = dirty
        return {dirty: dirty}

    def population(city: str) -> str:
        raise ValueError(dirty)

    team = travel_team(http_model(server), db, weather, population, add_history_to_context=True, instructions=dirty)
    run = team.run(dirty, session_id="s", metadata={dirty: dirty})
    assert (run.input, run.session_state, run.metadata) == (clean, {clean: clean}, {clean: clean})
    assert run.member_responses[0].tools[0].result == {clean: clean}
    model = ScriptedModel([ModelReply(message=Message.of("assistant", dirty))])
    assert team.continue_run(run, regenerate=True, input=dirty, model=model).content == clean
    assert team.run("And now?", session_id="s").status is RunStatus.completed
    assert db.get_session("s").model_dump_json()


def test_text_that_looks_like_a_stored_reference_stays_text(inline, db):
    text = '"\\u0000' + "0" * 24 + '" ' + "long " * 100
    agent = Agent(model=ScriptedModel([text]), db=db)
    run = agent.run("\\u0000" + "0" * 24)
    assert (db.get_run(run.run_id).content, db.get_run(run.run_id).input) == (text, "\\u0000" + "0" * 24)


def test_sizes_past_the_stated_limits_are_refused(inline, db):
    def huge(city: str) -> str:
        return "x" * 4_000_001

    with pytest.raises(ValueError, match="4,000,001 characters, and the limit is 4,000,000"):
        Agent(model=ScriptedModel(), db=db).run("x" * 4_000_001)
    assert "limit is 4,000,000" in Agent(model=ScriptedModel(), tools=[huge], db=db).run("Paris?").tools[0].error
    run = Agent(model=ScriptedModel(["x" * 4_000_001]), db=db).run("Paris?")
    assert run.status is RunStatus.error and "limit is 4,000,000" in run.error

    def leaf(brief):
        return "leaf"

    team = leaf
    for depth in range(17):
        team = Team(name=f"level{depth}", members=[team], protocol=Sequential(), db=db)
    assert team.run("Down.").content == "leaf"
    with pytest.raises(ConfigurationError, match="nested more than 16 deep"):
        Team(members=[team], protocol=Sequential(), db=db).run("Down.")


def test_values_nested_too_deep_fail_only_their_own_call(runtime, db):
    deep = []
    for _ in range(300):
        deep = [deep]

    def nested(city: str) -> list:
        return deep

    def member(brief):
        return deep

    arguments = '{"member_id": "member", "task": ' + "[" * 300 + "]" * 300 + "}"
    delegate = call("delegate_task_to_member").model_copy(update={"arguments": arguments})
    agent = Agent(model=ScriptedModel(), tools=[nested], db=db)
    assert "deep" in agent.run("Paris?", session_id="s").tools[0].error
    assert "deep" in Team(members=[member], protocol=Sequential(), db=db).run("Go.", session_id="s").error
    assert Team(members=[member], model=ScriptedModel([delegate, "Done."]), db=db).run("Go.", session_id="s").content
    with pytest.raises(ValueError, match="deep"):
        agent.run(deep, session_id="s")
    assert len(db.get_turns("s")) == 3


def test_structured_input_and_images_reach_members(runtime, server, db, tmp_path):
    class Trip(BaseModel):
        city: str

    picture = tmp_path / "sky.png"
    picture.write_bytes(b"\x89PNG\r\n\x1a\n")
    run = travel_team(http_model(server), db).run(Trip(city="Paris"), images=[picture])
    assert run.input == {"city": "Paris"}
    for request in server.requests:
        assert '"city": "Paris"' in said(request)
        assert request.messages[1].parts[-1].url.startswith("data:image/png;base64,")


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: Agent(instruction="x"), "Did you mean 'instructions'"),
        (lambda: Team(members=[Agent()], reviewers="x"), "Did you mean 'reviewer'"),
        (lambda: Team(members=[Agent(name="a"), Agent(name="a")]), "Two members of team are named 'a'. Give each"),
        (lambda: Team(members=[]), "has no members"),
        (lambda: Team(members=[lambda brief: 1]), "a lambda has no name"),
        (lambda: Team(members=["writer"]), "A member is an Agent, a Team or a function"),
        (lambda: Team(members=[Agent()], reviewer="critic"), "'critic' is not a member"),
        (lambda: Team(members=[Agent()], require_reviewer_approval=True), "has none. Pass reviewer="),
        (lambda: Team(members=[Agent()], protocol="cordinate"), "Did you mean 'coordinate'"),
        (lambda: Agent(model="gpt-5.4"), "model must be a model"),
        (lambda: Agent(limits={"max_call": 3}), "Did you mean"),
        (lambda: Agent(limits={"max_rounds": 0}), "max_rounds=0 is not allowed"),
        (lambda: Agent().run("Hi"), "has no model"),
        (lambda: Team(members=[Agent()]).run("Hi"), "Pass model="),
        (lambda: Agent(model=OpenAIChat("m")).run("Hi"), "OPENAI_API_KEY"),
        (lambda: Agent(model=ScriptedModel()).run(" "), "input is empty"),
        (lambda: Agent(model=ScriptedModel()).run("Hi", session_id=7), "session_id must be a string"),
        (lambda: Agent(model=ScriptedModel()).run("Hi", permissions="all"), "must be a list or a set"),
    ],
)
def test_mistakes_get_one_short_message(inline, build, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        build()
    assert len(str(caught.value)) < 300


def test_a_team_that_contains_itself_is_refused(inline):
    inner = Team(name="inner", members=[Agent()])
    outer = Team(name="outer", members=[inner], model=ScriptedModel())
    inner.members.append(outer)
    with pytest.raises(ConfigurationError, match="outer contains itself: outer > inner > outer"):
        outer.run("Hi")


def test_a_tool_that_cannot_be_pickled_is_named_with_its_variable(on_ray, db):
    guard = threading.Lock()

    def weather(city: str) -> str:
        with guard:
            return WEATHER

    with pytest.raises(ConfigurationError, match=r"tool weather of weather-agent.*'guard', a lock.*Resource"):
        travel_team(ScriptedModel(), db, weather).run(QUESTION)
    with pytest.raises(ConfigurationError, match="The dependency 'guard'"):
        travel_team(ScriptedModel(), db).run(QUESTION, dependencies={"guard": guard})
    assert db.get_sessions() == []
