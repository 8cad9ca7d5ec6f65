import asyncio

import pytest
from pydantic import BaseModel

from support import POPULATION, QUESTION, WEATHER, await_until, get_weather, http_model, said, speaker, travel_team
from teamtape import (
    Agent,
    ConfigurationError,
    Limits,
    ModelError,
    RunNotContinuableError,
    RunNotFoundError,
    RunStatus,
    Sequential,
    Team,
)
from teamtape.testing import ScriptedModel, call


@pytest.fixture
def team(runtime, server, db):
    return travel_team(http_model(server), db, add_history_to_context=True)


def test_the_summary_request_keeps_the_prefix_and_the_tools(team, server):
    first = team.run(QUESTION)
    team.continue_run(first, regenerate=True, additional_instructions="Shorter.")
    original, again = server.bodies[5:]
    assert again["messages"] == [*original["messages"], {"role": "user", "content": "Shorter."}]
    assert (again["tools"], again["tool_choice"]) == (original["tools"], "none")


def test_member_responses_are_equal_and_independent(team):
    first = team.run(QUESTION)
    again = team.continue_run(first, regenerate=True)
    assert again.member_responses == first.member_responses
    again.member_responses[0].content = "changed"
    again.member_responses[1].tools[0].tool_args["city"] = "changed"
    assert first.member_responses[0].content == WEATHER
    assert first.member_responses[1].tools[0].tool_args == {"city": "Paris"}


def test_steering_does_not_pile_up_or_enter_history(team, server):
    run = team.run(QUESTION, session_id="s")
    for steer in ("One.", "Two.", "Three."):
        source, run = run, team.continue_run(run, regenerate=True, input=steer)
        assert (run.regenerated_from, run.forked_from_message_index) == (source.run_id, 5)
        assert [message.content for message in server.requests[-1].messages[5:]] == [steer]
        assert [message.content for message in run.messages[5:6]] == [steer]
    team.continue_run(run, regenerate=True)
    assert len(server.requests[-1].messages) == 5
    team.run("And Tokyo?", session_id="s")
    assert [message.role for message in server.requests[-1].messages[1:7]] == [
        *("user", "assistant", "tool", "tool", "assistant", "user")
    ]


def test_another_model_writes_the_answer(team, server):
    first = team.run(QUESTION)
    again = team.continue_run(first, regenerate=True, model=ScriptedModel(["By another hand."]))
    assert (again.content, len(server.requests)) == ("By another hand.", 6)


def test_summary_instructions_send_what_a_regeneration_would(runtime, server, db):
    plain = travel_team(http_model(server), db)
    plain.continue_run(plain.run(QUESTION), regenerate=True, additional_instructions="Be terse.")
    tuned = server.requests[-1]
    shipped = travel_team(http_model(server), db, summary_instructions="Be terse.")
    run = shipped.run(QUESTION)

    def without_ids(request):
        return [(m.role, m.content, [c.arguments for c in m.tool_calls]) for m in request.messages], request.tools

    assert without_ids(server.requests[-1]) == without_ids(tuned)
    assert (server.requests[-1].tool_choice, run.metrics.model_calls) == ("none", 7)
    assert "Be terse." in run.content
    other = shipped.continue_run(run, regenerate=True, additional_instructions="Be florid.")
    assert "Be terse." not in said(server.requests[-1])
    assert (other.metrics.model_calls, other.forked_from_message_index) == (1, 5)
    assert "Be terse." in shipped.continue_run(other, regenerate=True).content


def test_invariant_7_a_failed_regeneration_replaces_nothing(team, server):
    first = team.run(QUESTION, session_id="s")
    server.script = [ModelError("down", "invalid")]
    failed = team.continue_run(first, regenerate=True, additional_instructions="Shorter.")
    assert (failed.status, failed.content) == (RunStatus.error, None)
    assert team.get_run_output(first.run_id).status is RunStatus.completed
    server.script = None
    team.run("And Tokyo?", session_id="s")
    assert first.content in said(server.requests[-1])

    assert "Shorter." in team.continue_run(failed).content
    assert team.get_run_output(first.run_id).status is RunStatus.regenerated


async def test_invariant_7_racing_regenerations_leave_one_answer(team, server, ledger):
    first = await team.arun(QUESTION, session_id="s")

    async def held(request):
        await ledger.await_at()
        return request.messages[-1].content

    server.script = held
    racing = asyncio.gather(*(team.acontinue_run(first, regenerate=True, input=f"answer {n}") for n in range(4)))
    await await_until(lambda: server.open_requests == 4)
    ledger.open()
    forks = await racing
    assert [fork.content for fork in forks] == [f"answer {n}" for n in range(4)]
    [turn] = await team.db.aget_turns("s")
    assert turn.current.status is RunStatus.completed
    assert [run.status for run in turn.alternatives] == [RunStatus.regenerated] * 4
    await team.arun("Next?", session_id="s")
    assert [m.content for m in server.requests[-1].messages if m.role == "assistant"] == [None, turn.current.content]


def test_both_answers_stay_if_asked(team, server):
    first = team.run(QUESTION, session_id="s")
    again = team.continue_run(first, regenerate=True, input="Shorter.", replace_original=False)
    assert {run.status for run in team.get_session("s").runs} == {RunStatus.completed}
    team.run("Next?", session_id="s")
    answers = [m.content for m in server.requests[-1].messages if m.role == "assistant" and m.content]
    assert answers == [first.content, again.content]


def test_invariant_5_an_old_turn_sees_nothing_later_and_stays_first(team, server):
    runs = [team.run(f"How is {city}?", session_id="s") for city in ("Paris", "Tokyo", "Lagos")]
    again = team.continue_run(runs[0], regenerate=True, input="Shorter.")
    assert "Tokyo" not in said(server.requests[-1]) and "Lagos" not in said(server.requests[-1])
    assert [turn.current.run_id for turn in team.db.get_turns("s")] == [again.run_id, runs[1].run_id, runs[2].run_id]

    # Turn 2 saw the first answer to turn 1, so its fork does too.
    team.continue_run(runs[1], regenerate=True)
    assert runs[0].content in said(server.requests[-1]) and again.content not in said(server.requests[-1])
    team.run("How is Oslo?", session_id="s")
    asked = [m.content for m in server.requests[-1].messages if m.role == "user"]
    assert asked == [f"How is {city}?" for city in ("Paris", "Tokyo", "Lagos", "Oslo")]
    assert again.content in said(server.requests[-1])


def test_a_model_that_delegates_while_regenerating_runs_no_member(team, server):
    first = team.run(QUESTION)
    delegate = call("delegate_task_to_member", member_id="weather-agent", task="Again.")
    server.script = lambda request: delegate if request.tools else "Plain facts."
    again = team.continue_run(first, regenerate=True)
    assert (again.content, again.metrics.model_calls, server.rejected) == ("Plain facts.", 2, [])
    assert {speaker(request) for request in server.requests[6:]} == {"travel-team"}
    assert WEATHER in said(server.requests[-1]) and POPULATION in said(server.requests[-1])
    assert [message.role for message in again.messages[4:]] == ["tool", "assistant"]

    server.script = lambda request: delegate
    stubborn = team.continue_run(first, regenerate=True)
    assert (stubborn.status, stubborn.content, stubborn.metrics.model_calls) == (RunStatus.error, None, 2)


def test_an_agent_regenerates_without_calling_its_tools_again(runtime, server, db):
    agent = Agent(model=http_model(server), tools=[get_weather], db=db)
    first = agent.run("How is Paris?")
    again = agent.continue_run(first, regenerate=True, input="Shorter.")
    assert (again.metrics.model_calls, again.metrics.tool_calls, again.forked_from_message_index) == (1, 0, 4)
    assert again.tools == first.tools
    assert not hasattr(again, "member_responses")


def test_a_stopped_run_can_be_summed_up_as_far_as_it_got(runtime, server, db):
    team = travel_team(http_model(server), db)
    stopped = team.run(QUESTION, limits=Limits(max_model_calls=5))
    assert team.continue_run(stopped, regenerate=True).content == f"{WEATHER} {POPULATION}"
    earlier = team.run(QUESTION, limits=Limits(max_model_calls=1))
    with pytest.raises(ValueError, match="nothing to regenerate from"):
        team.continue_run(earlier, regenerate=True)


def test_a_double_click_pays_once(team, server):
    first = team.run(QUESTION)
    one, two = (team.continue_run(first, regenerate=True, new_run_id="click") for _ in range(2))
    assert one == two and len(server.requests) == 7
    with pytest.raises(ValueError, match="already used"):
        team.continue_run(first, regenerate=True, input="Other.", new_run_id="click")


def test_the_output_schema_holds_on_regenerate_and_reading_back(runtime, server, db):
    class Report(BaseModel):
        summary: str

    team = travel_team(http_model(server), db, output_schema=Report)
    first = team.run(QUESTION)
    server.script = lambda request: (
        '```json\n{"summary": "Cloudy."}\n```' if "cannot be used" in said(request) else "No."
    )
    again = team.continue_run(first, regenerate=True)
    assert isinstance(first.content, Report)
    assert (again.content, again.metrics.model_calls) == (Report(summary="Cloudy."), 2)
    assert team.get_run_output(again.run_id).content == again.content
    assert db.get_run(again.run_id).content == {"summary": "Cloudy."}
    assert "No." not in [message.content for message in again.messages]


def test_a_team_without_a_model_says_to_pass_one(runtime, db):
    def writer(brief):
        return "A draft."

    team = Team(members=[writer], protocol=Sequential(), db=db)
    first = team.run("Write.")
    with pytest.raises(ConfigurationError, match="Pass model="):
        team.continue_run(first, regenerate=True)
    assert team.continue_run(first, regenerate=True, model=ScriptedModel()).content == "A draft."


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"replace_original": False}, "replace_original is for calls that redo"),
        ({"replace_original": True, "input": "More?"}, "replace_original is for calls that redo"),
        ({"regenerate": True, "fork": True}, "chooses its own checkpoint"),
        ({"regenerate": True, "rerun": "weather-agent"}, "chooses its own checkpoint"),
        ({"regenerate": True, "continue_from": "last_user"}, "chooses its own checkpoint"),
        ({"regenerate": True, "continue_from": 0}, "chooses its own checkpoint"),
        ({"regenerate": True, "input": "a", "additional_instructions": "b"}, "not both"),
        ({"continue_from": 7}, "out of range: this run allows 2 to 6"),
        ({"continue_from": 1}, "out of range"),
        ({"continue_from": -1}, "out of range"),
        ({"continue_from": True}, "is not 'end'"),
        ({"continue_from": "last-user"}, "Did you mean 'last_user'"),
        ({"rerun": "wether-agent"}, "Did you mean 'weather-agent'"),
        ({"rerun": []}, "at least one member"),
        ({"outputs": {"nobody": "x"}}, "did not ask a member named 'nobody'"),
        ({"rerun": "weather-agent", "outputs": {"weather-agent": "x"}}, "both rerun and outputs"),
        ({"additional_instructions": "Shorter."}, "Add regenerate=True"),
        ({"regenerat": True}, "Did you mean 'regenerate'"),
    ],
)
def test_wrong_arguments_raise_and_store_nothing(inline, db, arguments, complaint):
    team = travel_team(ScriptedModel(), db)
    first = team.run(QUESTION, session_id="s")
    before = db.get_session("s")
    with pytest.raises(ValueError, match=complaint):
        team.continue_run(first, **arguments)
    assert db.get_session("s") == before


async def test_unknown_runs_and_runs_under_way(team, server, ledger):
    with pytest.raises(RunNotFoundError):
        await team.acontinue_run(run_id="nope", regenerate=True)
    with pytest.raises(RunNotFoundError):
        await team.acontinue_run(run_id="nope", session_id="s", regenerate=True)

    async def held(request):
        await ledger.await_at()
        return "Done."

    server.script = held
    running = await team.asubmit(QUESTION)
    assert running.status is RunStatus.running
    for arguments in ({"regenerate": True}, {"fork": True}):
        with pytest.raises(RunNotContinuableError, match="still running"):
            await team.acontinue_run(running, **arguments)
    ledger.open()
    assert (await team.await_run(running.run_id)).content == "Done."
