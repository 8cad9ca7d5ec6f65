"""`team.check()`."""

import pytest

from support import get_weather, run_script
from teamtape import Agent, ConfigurationError, Hierarchical, Limits, OpenAIChat, Sequential, Team, tool
from teamtape.protocols import Finish
from teamtape.testing import ScriptedModel, call


def writer(brief):
    return "A draft."


def reviewer(brief):
    return True


def send(to: str) -> str:
    return "Sent."


def desk(**options):
    refund = tool(send, name="refund", idempotent=True, permission="pay", requires_confirmation=True)
    clerk = Agent(name="clerk", tools=[send, refund, get_weather])
    office = Team(name="office", members=[clerk], limits=Limits(max_model_calls=5))
    given = {"protocol": Sequential(rework_to="writer"), "model": OpenAIChat("m"), "limits": {"max_model_calls": 12}}
    return Team(name="desk", members=[office, writer, reviewer], reviewer="reviewer", **given | options)


def test_routes_and_rejections():
    report = desk(require_reviewer_approval=True, allowed_protocols={"careful": Hierarchical()}).check()
    assert ("office answers", "writer") in report.protocol.routes
    assert report.protocol.rejections.startswith("writer, and those after it")
    assert report.protocol.rejections.endswith("stops the run.")
    assert report.allowed_protocols["careful"].rejections.startswith("the supervisor")
    assert report.members[0].protocol.name == "coordinate"
    for route in (*report.protocol.routes, *report.members[0].protocol.routes):
        assert route.when in str(report) and route.then in str(report)


def test_a_members_name_is_not_taken_for_a_rejection():
    members = [Agent(name="rejected-claims"), writer, reviewer]
    report = Team(members, model=ScriptedModel(), protocol=Sequential(rework_to="writer"), reviewer="reviewer").check()
    assert report.protocol.rejections.startswith("writer, and those after it, in a new round. ")


def test_tools_of_nested_teams_and_what_they_lack():
    report = desk(on_unknown_outcome="retry").check()
    assert [(each.member, each.name, each.lacks, each.retried_blindly) for each in report.tools] == [
        ("desk/office/clerk", "send", ["idempotency", "a permission", "a confirmation"], True),
        ("desk/office/clerk", "refund", [], False),
        ("desk/office/clerk", "get_weather", ["a permission", "a confirmation"], False),
    ]
    assert "lacks idempotency, a permission, a confirmation; a crash may run it twice" in str(report)


def test_the_worst_case():
    report = desk().check()
    assert [each.worst_case_model_calls for each in (report, *report.members)] == [12, 5, 0, 0]
    assert Team([writer], protocol="sequential").check().worst_case_model_calls == 0
    lifted = desk(limits={"max_model_calls": None}).check()
    assert lifted.worst_case_model_calls is None
    assert "unlimited model calls" in str(lifted) and "Nothing limits model calls" in str(lifted)


def test_a_model_that_never_stops_reaches_the_worst_case(inline):
    model = ScriptedModel([call("get_weather", city="Paris")])
    agent = Agent(model=model, tools=[get_weather], limits={"max_model_calls": 7})
    assert agent.run("Go on.").metrics.model_calls == agent.check().worst_case_model_calls == 7


def test_whether_the_log_is_durable(db):
    assert (desk().check().durable, desk(db=db).check().durable) == (False, True)
    assert str(db.db_file) in str(desk(db=db).check())
    assert not db.db_file.exists()


def test_a_protocol_without_routes_is_said_to_have_none():
    class Bare:
        def decide(self, view):
            return Finish(0)

    assert "Routes: unknown" in str(desk(protocol=Bare()).check())


def test_what_a_run_would_refuse_is_raised():
    with pytest.raises(ConfigurationError, match="needs a leader"):
        desk(model=None).check()
    team = desk()
    team.members[0].members.append(team)
    with pytest.raises(ConfigurationError, match="contains itself"):
        team.check()


def test_it_needs_no_key_and_no_ray(tmp_path):
    source = """
        import sys
        from teamtape import Agent, OpenAIResponses, Team
        print(Team([Agent(name="a")], model=OpenAIResponses("m")).check())
        assert "ray" not in sys.modules
    """
    assert "Set OPENAI_API_KEY" in run_script(tmp_path, source)[0]
