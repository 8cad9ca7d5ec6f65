"""The keywords and attributes that scripts written for agno use."""

import io
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from rich.console import Console

from support import QUESTION, WEATHER, get_weather, said, travel_team
from teamtape import Agent, ConfigurationError, RunStatus, Team, TeamMode, tool
from teamtape.events import TextDelta
from teamtape.testing import ScriptedModel, call


def echo(request):
    return said(request)


def test_markdown_is_asked_for_unless_there_is_a_schema(inline):
    assert "Markdown" in Agent(model=ScriptedModel(echo), markdown=True).run("Hi").content
    assert "Markdown" not in Agent(model=ScriptedModel(echo), markdown=True, output_schema=str).run("Hi").content


def test_a_terminal_lays_markdown_out_and_loses_no_text(inline):
    answer = "**bold** <b>tag</b> &#x202e; <http://a.example/%1b[2J> [x](http://b.example)\n\n<div>block</div>"
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=False, width=200, _environ={})
    Agent(model=ScriptedModel([answer])).print_response("Hi", markdown=True, console=console)
    shown = console.file.getvalue()
    assert "\x1b[1mbold\x1b[0m" in shown
    assert all(part in shown for part in answer.split()[1:])


@pytest.mark.parametrize("stream", [True, False])
def test_members_responses_are_shown_whole(inline, capsys, stream):
    long = "word " * 100 + "\nthe end"
    members = [Agent(name="writer", model=ScriptedModel([long])), Agent(name="cutter", model=ScriptedModel(["Cut."]))]
    team = Team(members, protocol="sequential", show_members_responses=True)
    team.print_response("Hi", stream=stream)
    assert f"writer answers:\n\n{long}\n" in capsys.readouterr().out
    team.print_response("Hi", stream=stream, show_member_responses=False)
    assert "the end" not in capsys.readouterr().out


@pytest.mark.parametrize("mode", TeamMode)
def test_each_mode_is_a_protocol(mode):
    assert travel_team(ScriptedModel(), mode=mode).protocol.name == mode.value


def test_a_leader_may_ask_a_member_by_its_id(inline):
    def leader(request):
        assert "- Web Agent (id web): Searches." in request.messages[0].content
        results = [message.content for message in request.messages if message.role == "tool"]
        return " ".join(results) or [
            call("delegate_task_to_member", member_id=id, task="Go.") for id in ("web", "bare")
        ]

    members = [
        Agent(name="Web Agent", id="web", role="Searches.", model=ScriptedModel(["Found."])),
        Agent(id="bare", model=ScriptedModel(["Too."])),
    ]
    run = Team(members, model=ScriptedModel(leader)).run("Hi")
    assert (run.content, [each.name for each in run.member_responses]) == ("Found. Too.", ["Web Agent", "bare"])
    with pytest.raises(ConfigurationError, match="'web'"):
        Team([*members, Agent(name="web")])


def test_a_default_session_and_user(inline, db):
    agent = Agent(model=ScriptedModel(echo), db=db, session_id="s", user_id="u", add_history_to_context=True)
    agent.run("I am Ada.")
    second = agent.wait_run(agent.submit("Who am I?").run_id)
    assert (second.session_id, second.user_id, second.turn) == ("s", "u", 2) and "Ada" in second.content
    other = agent.run("Hi", session_id="t", user_id="v")
    assert (other.session_id, other.user_id) == ("t", "v")
    assert agent.continue_run(other, regenerate=True).user_id == "v"
    assert agent.get_session().session_data == {"session_state": {}}
    assert agent.get_session(agent.fork_session()).session_data["forked_from_session_id"] == "s"
    with pytest.raises(ValueError, match="session_id"):
        Agent(db=db).get_session()


def test_max_iterations_bounds_the_plans_of_a_task_team(inline):
    def broken(brief):
        raise OSError("No luck.")

    plan = call("plan_tasks", tasks=[{"id": "a", "member_id": "broken", "task": "Try."}])
    run = Team([broken], model=ScriptedModel([plan]), mode=TeamMode.tasks, max_iterations=2).run("Hi")
    assert (run.stop_reason, len(run.member_responses)) == ("max_rounds", 2)


def test_the_time_is_that_of_the_run_and_a_fork_keeps_it(runtime):
    zone = "Asia/Tokyo"
    agent = Agent(model=ScriptedModel(echo), add_datetime_to_context=True, timezone_identifier=zone)
    before, run, after = datetime.now(ZoneInfo(zone)), agent.run("When?"), datetime.now(ZoneInfo(zone))
    told = re.search(r"\d{4}-\S+ \S+\+09:00", run.content)[0]
    assert before.replace(microsecond=0) <= datetime.fromisoformat(told) <= after
    agent.datetime_format = "%Y, at %f"
    run = agent.run("When?")
    told = re.search(r"\d{4}, at \d+", run.content)[0]
    assert told in agent.continue_run(run, regenerate=True).content
    assert told not in agent.run("When?").content


def test_stream_events_false_leaves_only_text_and_the_output(inline):
    team = travel_team(ScriptedModel(), stream_events=False)
    *events, run = team.run(QUESTION, stream=True)
    assert {type(event) for event in events} == {TextDelta} and WEATHER in run.content
    *events, _ = team.continue_run(run, regenerate=True, stream=True, stream_events=True)
    assert {"run_started", "text_delta", "run_ended"} <= {event.event for event in events}


def test_requirements_say_what_they_still_need(inline):
    @tool(requires_confirmation=True)
    def book(city: str) -> str:
        return f"Booked {city}."

    @tool(external_execution=True)
    def mail(city: str) -> str: ...

    team = Team([Agent(name="clerk", tools=[book, mail])], model=ScriptedModel())
    run = team.run("Go to Rome")
    booking, mailing = run.active_requirements
    assert (booking.needs_confirmation, mailing.needs_confirmation) == (True, False)
    assert (booking.needs_external_execution, mailing.needs_external_execution) == (False, True)
    assert (booking.member_agent_name, booking.tool_execution.tool_name) == ("clerk", "book")
    booking.tool_execution.tool_args["city"] = "Oslo"
    booking.confirm()
    assert not booking.needs_confirmation and run.active_requirements == [mailing]
    mailing.set_external_execution_result("Sent.")
    assert not run.active_requirements and team.continue_run(run).content.endswith("Booked Oslo. Sent.")


def test_the_last_checkpoint_is_the_last_place_to_fork(inline):
    for weather in (get_weather, tool(get_weather, requires_confirmation=True)):
        run = (team := travel_team(ScriptedModel(), weather=weather)).run(QUESTION)
        assert run.last_checkpoint_at_message_index == team.checkpoints(run.run_id)[-1].message_index
    assert run.is_paused and run.last_checkpoint_at_message_index < len(run.messages)


def test_continue_from_1_replaces_the_question(inline):
    agent = Agent(model=ScriptedModel(echo))
    run = agent.run("Paris?")
    fork = agent.continue_run(run, continue_from=1, input="Lagos?")
    assert (fork.input, fork.forked_from_run_id, fork.forked_from_message_index) == ("Lagos?", run.run_id, 1)
    assert "Paris" not in fork.content
    with pytest.raises(ValueError, match="edit="):
        agent.continue_run(run, continue_from=1)


def test_an_unfinished_team_goes_on_from_the_last_run_of_its_session(inline, db):
    team = travel_team(ScriptedModel(), db, limits={"max_model_calls": 2})
    run = team.run(QUESTION)
    last = db.get_session(run.session_id).runs[-1]
    assert last.parent_run_id == run.run_id
    done = team.continue_run(run_id=last.run_id, extend_limits={"max_model_calls": 20})
    assert (done.run_id, done.status) == (run.run_id, RunStatus.completed)
    with pytest.raises(ConfigurationError, match="is a member's run"):
        team.continue_run(run_id=last.run_id)


def test_a_team_with_a_model_may_have_no_members(inline):
    team = Team(members=[], model=ScriptedModel(), tools=[get_weather])
    run = team.run("How is Paris?")
    assert team.continue_run(run, regenerate=True).metrics.model_calls == 1
    assert (run.content, run.member_responses) == (WEATHER, [])
    with pytest.raises(ConfigurationError, match="has no members"):
        Team(model=ScriptedModel())


def test_what_always_holds_is_accepted_in_silence(inline, caplog):
    team = travel_team(ScriptedModel(), checkpoint="tool-batch", store_member_responses=True, telemetry=False)
    assert len(team.run(QUESTION).member_responses) == 2 and not caplog.text


@pytest.mark.parametrize(
    ("own", "members"),
    [
        ({"telemetry": True}, {}),
        ({"store_member_responses": False}, {}),
        ({"max_iterations": 3}, {}),
        ({"timezone_identifier": "UTC"}, {}),
        ({"markdown": True, "protocol": "sequential"}, {}),
        ({"add_datetime_to_context": True, "protocol": "sequential"}, {}),
        ({}, {"session_id": "s"}),
        ({}, {"user_id": "u"}),
        ({}, {"input_schema": int}),
    ],
)
def test_an_option_without_effect_is_warned_of(own, members):
    warnings = Team([Agent(**members)], model=ScriptedModel(), **own).check().warnings
    assert any(each.startswith(f"{next(iter(own or members))} has no effect") for each in warnings)


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"knowledge": object()}, "no keyword 'knowledge'. Give it a tool"),
        ({"respond_directly": True}, 'mode="route"'),
        ({"tool_call_limit": 3}, "max_tool_calls"),
        ({"enable_session_summaries": True}, "Compaction"),
        ({"checkpoint": "often"}, "checkpoint='often'"),
        ({"timezone_identifier": "Mars/Olympus"}, "timezone_identifier"),
        ({"max_iterations": 0}, "max_iterations"),
    ],
)
def test_a_keyword_that_cannot_be_used_says_why(keywords, says):
    with pytest.raises(ConfigurationError, match=re.escape(says)):
        Team([Agent()], **keywords)
