"""An option that can have no effect gets a warning."""

import pytest
from pydantic import BaseModel

from support import QUESTION, get_weather, travel_team
from teamtape import Agent, Hierarchical, SqliteDb, Team, tool
from teamtape.testing import ScriptedModel


class Note(BaseModel):
    text: str


def team_of(member=None, **options):
    return Team([member or Agent(name="a")], model=ScriptedModel(), **options)


def hook(function_call, arguments):
    return function_call(**arguments)


UNUSED = {
    "num_history_runs has no effect on team": lambda: team_of(num_history_runs=3),
    "max_history_tokens has no effect on a": lambda: team_of(Agent(name="a", max_history_tokens=100)),
    "db has no effect on a": lambda: team_of(Agent(name="a", db=SqliteDb("unused.db"))),
    "tool_hooks has no effect on team": lambda: team_of(tool_hooks=[hook]),
    "The timeout of get_weather": lambda: team_of(tools=[tool(get_weather, external_execution=True, timeout=1)]),
    "allowed_protocols has no effect on in": lambda: team_of(team_of(name="in", allowed_protocols=["route"])),
    "tools has no effect on team": lambda: team_of(protocol="sequential", tools=[get_weather]),
    "instructions has no effect on team": lambda: team_of(protocol="handoff", instructions="Be brief."),
    "max_tool_result_chars has no effect": lambda: Agent(model=ScriptedModel(), max_tool_result_chars=500),
    "it answers with a Verdict": lambda: Team(
        [Agent(name="a"), Agent(name="b", output_schema=Note)], reviewer="b", model=ScriptedModel()
    ),
    "it answers with a Decision": lambda: team_of(
        protocol=Hierarchical(supervisor=Agent(output_schema=Note)), limits={"max_steps": 2}
    ),
}


@pytest.mark.parametrize("warning", UNUSED)
def test_invariant_11_an_unused_option_is_logged_once_and_checked(inline, caplog, warning):
    team = UNUSED[warning]()
    team.run("One.")
    team.run("Two.")
    assert caplog.text.count(warning) == sum(warning in each for each in team.check().warnings) == 1


def test_options_that_have_an_effect_get_no_warning(inline, caplog, db):
    options = {"add_history_to_context": True, "num_history_runs": 2, "instructions": "Be brief.", "db": db}
    travel_team(ScriptedModel(), tool_hooks=[hook], **options).run(QUESTION, limits={"max_steps": 5}, permissions=["a"])
    team_of(Agent(name="a", db=db), protocol="sequential", summary_instructions="Sum up.", **options).run("Go.")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"limits": {"max_model_calls": 101}}, "max_model_calls stays at 100"),
        ({"limits": {"max_steps": None}}, "max_steps stays at 100"),
        ({"permissions": ["payments"]}, "it was not given payments"),
        ({"model": ScriptedModel(id="strong")}, "model= had no effect"),
    ],
)
def test_invariant_11_an_unused_argument_is_logged(inline, caplog, arguments, warning):
    team = team_of(protocol="sequential")
    team.continue_run(team.run("Go."), rerun="a", **arguments)
    assert caplog.text.count(warning) == 1


def test_ray_options_are_warned_of_once_and_only_inline(runtime, caplog):
    team = team_of(Agent(name="a", ray_options={"num_cpus": 0}, replicas=1))
    team.run("One.")
    team.run("Two.")
    assert caplog.text.count("no effect on a with inline=True: num_cpus, replicas") == (runtime == "inline")


def test_a_tool_that_is_given_another_function_offers_its_parameters(runtime):
    async def get_time(zone: str) -> str:
        """The time in a zone."""
        return f"Noon in {zone}."

    changed = tool(get_weather, name="ask")
    agent = Agent(tools=[changed], model=ScriptedModel())
    agent.run("Paris")
    changed.function = get_time
    assert [(list(each.tool_args), each.result[:4]) for each in agent.run("Paris").tools] == [(["zone"], "Noon")]
