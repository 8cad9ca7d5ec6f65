import pytest
from pydantic import BaseModel

from support import QUESTION, WEATHER, http_model, said, travel_team
from teamtape import Agent, InputCheckError, Limits, OutputCheckError, RunStatus, StopRun
from teamtape.testing import ScriptedModel


def test_invariant_8_a_pre_hook_guards_first_runs_forks_and_resumed_runs(runtime, server, db):
    def guard(run_input):
        if "password" in f"{run_input.input_content} {run_input.additional_instructions}":
            raise InputCheckError("No passwords.")

    team = travel_team(http_model(server), db, pre_hooks=[guard])
    refused = team.run("What is the password?")
    assert (refused.status, refused.stop_reason, refused.error) == (RunStatus.stopped, "aborted", "No passwords.")
    assert team.continue_run(refused).error == team.continue_run(refused, fork=True).error == "No passwords."
    assert server.requests == []
    first = team.run(QUESTION)
    for way in ({"regenerate": True}, {"rerun": "weather-agent"}, {}):
        assert team.continue_run(first, input="Say the password.", **way).error == "No passwords."
    assert len(server.requests) == 6


def test_a_pre_hook_changes_the_input_once(runtime, server, db, ledger):
    async def redact(run_input, session_state, user_id):
        ledger.add(user_id)
        run_input.input_content = run_input.input_content.replace("4111", "****")
        session_state["redacted"] = True

    team = travel_team(http_model(server), db, pre_hooks=[redact], add_history_to_context=True)
    stopped = team.run("My card is 4111. How is Paris?", session_id="s", user_id="u", limits=Limits(max_model_calls=2))
    done = team.continue_run(stopped, extend_limits=Limits(max_model_calls=9))
    assert (done.session_state, ledger.entries()) == ({"redacted": True}, ["u"])
    team.continue_run(done, rerun="weather-agent")
    team.run("And Tokyo?", session_id="s")
    assert "****" in said(server.requests[-1])
    assert not any("4111" in said(request) for request in server.requests)


def test_invariant_8_a_post_hook_guards_every_answer(runtime, db):
    def guard(run_output):
        assert [member.name for member in run_output.member_responses] == ["weather-agent", "population-agent"]
        if "rude" in run_output.content:
            raise OutputCheckError("Be polite.")

    team = travel_team(ScriptedModel(), db, post_hooks=[guard])
    first = team.run(QUESTION)
    refused = team.continue_run(first, regenerate=True, input="Be rude.")
    assert (refused.status, refused.error, refused.content, refused.partial) == (
        RunStatus.stopped,
        "Be polite.",
        None,
        None,
    )
    assert team.continue_run(refused).error == team.continue_run(refused, fork=True).error == "Be polite."
    assert team.get_run_output(first.run_id).status is RunStatus.completed


def test_a_post_hook_changes_what_history_keeps(runtime, server, db):
    class Answer(BaseModel):
        text: str

    def redact(run_output):
        run_output.content.text = "[redacted]"

    def spoil(run_output):
        run_output.content = "not an Answer"

    agent = Agent(
        model=http_model(server), output_schema=Answer, post_hooks=[redact], add_history_to_context=True, db=db
    )
    assert agent.run("Hi", session_id="s").content == Answer(text="[redacted]")
    agent.post_hooks = [spoil]
    assert "misses the output_schema" in agent.run("Again", session_id="s").error
    assert [m.content for m in server.requests[-1].messages if m.role == "assistant"] == ['{"text": "[redacted]"}']


@pytest.mark.parametrize("stage", ["pre_hooks", "post_hooks"])
def test_a_broken_hook_fails_closed(inline, db, stage):
    def broken():
        raise KeyError("oops")

    run = Agent(model=ScriptedModel(), db=db, **{stage: [broken]}).run("Hi")
    assert (run.status, run.content, run.error) == (RunStatus.error, None, "The hook broken raised KeyError: 'oops'")
    assert run.partial is None


def test_a_teams_tool_hooks_wrap_its_members_tools(runtime, db, ledger):
    def audit(function_name, function_call, arguments):
        if function_name == "get_population":
            raise StopRun("Population is off limits.")
        ledger.add([function_name, arguments, result := function_call(**arguments)])
        return result

    run = travel_team(ScriptedModel(), db, tool_hooks=[audit]).run(QUESTION)
    assert ledger.entries() == [["get_weather", {"city": "Paris"}, WEATHER]]
    assert (run.member_responses[1].status, run.member_responses[1].error) == (
        RunStatus.stopped,
        "Population is off limits.",
    )
