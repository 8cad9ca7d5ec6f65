"""The four actors, and the messages that they take."""

import pytest

import teamtape
from support import QUESTION, get_weather, travel_team
from teamtape import Agent, Hierarchical, Team
from teamtape.blocking import at_home, wait
from teamtape.mail.sender import Sender
from teamtape.schema.messages import RateLimited
from teamtape.team.connection import current_client
from teamtape.testing import ScriptedModel


def supervised():
    def boss(brief):
        return {"action": "finish"} if brief.outputs else {"action": "delegate", "assignee": "a", "task": "Go."}

    return Team([Agent(name="a")], model=ScriptedModel(), protocol=Hierarchical(supervisor=boss))


def test_ray_knows_each_actor_by_its_class(on_ray):
    import ray

    assert supervised().run("Go.").status.name == "completed"
    named = {each["name"]: each["namespace"] for each in ray.util.list_named_actors(all_namespaces=True)}
    handles = [ray.get_actor(name, named[name]) for name in teamtape.actor_processes()]
    classes = {repr(handle).removeprefix("Actor(").partition(",")[0] for handle in handles}
    assert classes >= {"SessionActor", "TeamActor", "MemberActor", "SupervisorActor"}


def test_a_regeneration_is_one_message_to_the_team_actor_and_none_to_a_member(inline, monkeypatch):
    team, sent, request = travel_team(ScriptedModel()), [], Sender.request
    first = team.run(QUESTION)

    def noted(sender, address, message, *others, **options):
        sent.append((address, type(message).__name__))
        return request(sender, address, message, *others, **options)

    monkeypatch.setattr(Sender, "request", noted)
    team.continue_run(first, regenerate=True)
    assert [each for each in dict.fromkeys(sent) if each[1] != "Renew"] == [
        ("team", "Regenerate"),
        ("session", "ForkRun"),
        ("session", "Append"),
    ]


def test_a_message_that_an_actor_does_not_take_is_an_error_and_the_actor_goes_on(runtime):
    team = travel_team(ScriptedModel())
    team.run(QUESTION)
    address = next(name for name in teamtape.actor_processes() if name.startswith("team"))

    async def send():
        await (await current_client()).sender.request(address, RateLimited(endpoint="x"))

    with pytest.raises(ValueError, match="TeamActor does not take the message RateLimited"):
        wait(at_home(send()))
    assert team.run(QUESTION).metrics.model_calls == 6


def test_an_agent_with_ray_options_has_one_actor_as_a_member_and_alone(runtime):
    agent = Agent(name="both", model=ScriptedModel(), tools=[get_weather], ray_options={"num_cpus": 0})
    assert Team([agent], protocol="sequential").run("Paris").content == agent.run("Paris").content
    assert sum("both" in name for name in teamtape.actor_processes()) == 1
