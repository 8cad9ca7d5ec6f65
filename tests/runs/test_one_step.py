"""`rerun=` and `outputs=` with a step's id, or a path into nested teams."""

import itertools

import pytest

from support import QUESTION, http_model, said, speaker, travel_team
from teamtape import Agent, Hierarchical, Team
from teamtape.protocols import Debate
from teamtape.testing import ScriptedModel, call


@pytest.fixture
def numbered(server):
    """Each reply names its speaker, and is unlike all others."""
    numbers = itertools.count()
    server.script = lambda request: f"{speaker(request)} says {next(numbers)}"
    return http_model(server)


def since(server, count):
    return sorted(map(speaker, server.requests[count:]))


def nested(model, db):
    research = Team(
        [Agent(name=name) for name in ("planner", "searcher", "editor")], name="research", protocol="sequential"
    )
    return Team([Agent(name="intake"), research, Agent(name="writer")], protocol="sequential", model=model, db=db)


@pytest.mark.parametrize("path", ["research/searcher", "1/1", "research/1", "1/searcher"])
def test_a_path_reruns_one_member_of_a_nested_team_and_what_saw_it(runtime, numbered, server, db, path):
    team = nested(numbered, db)
    fork = team.continue_run(team.run("Go."), rerun=path, additional_instructions="Dig deeper.")
    assert since(server, 5) == ["editor", "searcher", "writer"]
    assert [speaker(each) for each in server.requests if "Dig deeper." in said(each)] == ["searcher"]
    assert (fork.metrics.model_calls, fork.metrics.reused.model_calls) == (3, 2)
    assert [step.reused for step in fork.member_responses[1].steps[:3]] == [True, False, False]


def test_corrections_at_two_depths_hold_and_a_later_fork_keeps_them(runtime, numbered, server, db):
    team = nested(numbered, db)
    fork = team.continue_run(team.run("Go."), outputs={0: "New brief.", "research/searcher": "Found it."})
    assert since(server, 5) == ["editor", "planner", "writer"]
    again = team.continue_run(fork, rerun="research/editor")
    assert since(server, 8) == ["editor", "writer"]
    assert "Found it." in said(server.requests[-2])
    assert db.get_run(again.run_id).member_responses[1].member_responses[1].content == "Found it."


def test_round_one_of_a_debate_can_be_corrected(inline, numbered, server, db):
    team = Team([Agent(name="a"), Agent(name="b")], protocol=Debate(rounds=1), model=numbered, db=db)
    run = team.run("Go.")
    fork = team.continue_run(run, outputs={run.steps[0].id: "I changed my mind."})
    assert [step.reused for step in fork.steps[:4]] == [False, True, False, False]
    assert [("I changed my mind." in said(each)) for each in server.requests[4:]] == [True, True]
    team.continue_run(run, rerun=3)
    assert since(server, 6) == ["b"]


def test_a_leaders_decision_can_be_redone_steered_or_replaced(runtime, server, db):
    team = travel_team(http_model(server), db)
    run = team.run(QUESTION)
    team.continue_run(run, rerun=3, additional_instructions="Be terse.")
    assert (since(server, 6), "Be terse." in said(server.requests[-1])) == (["travel-team"], True)
    only = call("delegate_task_to_member", member_id="weather-agent", task="The weather in Lima?")
    fork = team.continue_run(run, outputs={0: [only]})
    assert ([member.name for member in fork.member_responses], fork.metrics.reused.model_calls) == (
        ["weather-agent"],
        0,
    )
    assert (since(server, 7), server.rejected) == (["travel-team", "weather-agent", "weather-agent"], [])
    said_so = team.continue_run(run, outputs={3: "All is well."})
    assert (said_so.content, said_so.messages[-1].content, said_so.metrics.model_calls) == (
        "All is well.",
        "All is well.",
        0,
    )
    assert team.continue_run(said_so, regenerate=True).metrics.model_calls == 1


@pytest.mark.parametrize("nested", [False, True])
def test_a_leaders_steering_stays_through_later_reruns_until_its_own_step_is_redone(runtime, server, db, nested):
    team, path = travel_team(http_model(server), db), "0/" * nested
    team = Team([team], protocol="sequential", db=db) if nested else team
    steered = team.continue_run(team.run(QUESTION), rerun=f"{path}0", additional_instructions="Be formal.")
    for _ in range(2):
        before, steered = len(server.requests), team.continue_run(steered, rerun=f"{path}2")
        assert since(server, before) == ["population-agent", "population-agent", "travel-team"]
        assert "Be formal." in said(server.requests[-1])
    team.continue_run(steered, rerun=f"{path}0")
    assert "Be formal." not in said(server.requests[-1])


def test_a_supervisors_decision_is_a_step(inline, db):
    def boss(brief):
        return {"action": "finish" if brief.steps else "delegate", "assignee": "a"}

    team = Team(
        [Agent(name="a"), Agent(name="b")], protocol=Hierarchical(supervisor=boss), model=ScriptedModel(), db=db
    )
    fork = team.continue_run(team.run("Go."), outputs={0: {"action": "delegate", "assignee": "b"}})
    assert [member.name for member in fork.member_responses] == ["b"]


@pytest.mark.parametrize("protocol", ["coordinate", "sequential", "broadcast", "route", "tasks", "handoff", "debate"])
def test_under_every_protocol_each_step_can_be_rerun_and_keeps_all_before_it(inline, db, protocol):
    inner = Team([Agent(name="a"), Agent(name="b")], name="inner", protocol=protocol)
    team = Team([inner], protocol="sequential", model=ScriptedModel(), db=db)
    run = team.run("Go.")
    asks = [step for step in run.member_responses[0].steps if step.kind == "ask"]
    assert asks
    for step in asks:
        fork = team.continue_run(run, rerun=f"inner/{step.id}")
        kept = {each.id: each.reused for each in fork.member_responses[0].steps if each.kind == "ask"}
        assert (fork.status, kept[step.id]) == (run.status if run.content is None else "COMPLETED", False)
        assert all(kept[each.id] for each in asks if each.id < step.id)


def test_a_correction_that_the_fork_never_reaches_is_reported(inline, db, caplog):
    team = travel_team(ScriptedModel(), db)
    fork = team.continue_run(team.run(QUESTION), outputs={0: "No need to ask.", 1: "Sunny."})
    assert "The correction of step 1 had no effect" in caplog.text
    assert "had no effect" in fork.warnings[0]


def test_a_corrected_step_that_is_asked_something_else_loses_its_state_with_a_warning(inline, db):
    def noter(brief):
        brief.session_state["seen"] = brief.work
        return "Noted."

    team = Team([Agent(name="source"), noter], protocol="sequential", model=ScriptedModel(["old"]), db=db)
    run = team.run("Go.")
    kept, lost = (team.continue_run(run, outputs=each) for each in ({1: "x"}, {0: "new", 1: "x"}))
    assert (kept.session_state, kept.warnings, lost.session_state) == ({"seen": "old"}, [], {})
    assert "changes to ['seen'] are not kept" in lost.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rerun": 7}, "has no step 7"),
        ({"rerun": -1}, "is no step to go back to"),
        ({"rerun": "research/sercher"}, "Did you mean 'research/searcher'"),
        ({"rerun": [True]}, "a member's name or a step's id"),
        ({"rerun": "writer", "outputs": {2: "x"}}, "name the same step"),
        ({"outputs": {"research": "x", "research/editor": "y"}}, "name the same step"),
    ],
)
def test_what_names_no_step_or_one_step_twice_is_refused(inline, db, options, message):
    team = nested(ScriptedModel(), db)
    with pytest.raises(ValueError, match=message):
        team.continue_run(team.run("Go."), **options)
