import pytest

from protocols.cases import CASES, QUESTION
from protocols.members import leader, member, no
from support import said
from teamtape import Agent, Hierarchical, Limits, Sequential, Team
from teamtape.protocols import END, Context, Coordinate, Debate, Edge, Graph
from teamtape.testing import call

pytestmark = pytest.mark.usefixtures("inline")


def second_briefs(context):
    """What the editor and the writer are shown in round 2."""
    members = [member("a"), writer := member("writer"), editor := member("editor"), member("judge", no(), True)]
    Team(members, reviewer="judge", protocol=Sequential(rework_to="writer", context=context)).run("Go.")
    return [[step.member for step in each.briefs[1].steps] for each in (editor, writer)]


@pytest.mark.parametrize(
    ("context", "shown"),
    [
        (None, ["a", "editor", "judge", "writer"]),
        ("Latest", ["a", "editor", "judge", "writer"]),
        ("everything", ["a", "writer", "editor", "judge", "writer"]),
        ("nothing", []),
        (["writer"], ["writer"]),
        ({"sees": ["a"], "max_chars": "100"}, ["a"]),
    ],
)
def test_what_a_member_sees(context, shown):
    assert second_briefs(context)[0] == shown


def test_context_by_member():
    assert second_briefs({"editor": ["writer"], "*": "nothing"}) == [["writer"], []]
    assert second_briefs({"editor": Context(max_chars=50), "*": ["a"]}) == [["a"], ["a"]]


def test_the_cap_spares_short_outputs_and_the_work_under_review():
    members = [member("a", "x" * 5000), member("b", "short"), c := member("c", "y" * 5000), j := member("judge", True)]
    Team(members, reviewer="judge", protocol=Sequential(context=Context(max_chars=200))).run("Go.")
    outputs = c.briefs[0].outputs
    assert (len(outputs["a"]), outputs["b"], "cut" in outputs["a"]) == (195, "short", True)
    assert j.briefs[0].work == "y" * 5000


def test_a_leaders_members_see_nothing_unless_told_to():
    for context, outputs in [(None, {}), ("latest", {"a": "a 1"})]:
        model, _ = leader(*[call("delegate_task_to_member", member_id=name, task="Go.") for name in "ab"], "Done.")
        Team([member("a"), b := member("b")], protocol=Coordinate(context=context), model=model).run("Go.")
        assert b.briefs[0].outputs == outputs


@pytest.mark.parametrize("name", ["sequential", "hierarchical", "tasks", "handoff", "graph", "debate"])
def test_every_protocol_that_shows_outputs_obeys_the_context(name):
    team = CASES[name].build()
    assert any(step.sees for step in team.run(QUESTION).steps if step.member == "writer")
    team.protocol = type(team.protocol)(**vars(team.protocol) | {"context": {"writer": "nothing"}})
    assert not any(step.sees for step in team.run(QUESTION).steps if step.member == "writer")


def supervising():
    moves = [{"action": "delegate", "assignee": name} for name in ("writer", "judge")]
    model, requests = leader(*moves * 9)
    return Hierarchical(Agent(name="boss", model=model), max_revisions=9), requests


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Sequential(rework_to="writer"), []),
        lambda: (Graph([("writer", "judge"), Edge("judge", "writer", max_times=9), ("judge", END)]), []),
        lambda: (Debate(rounds=9), []),
        supervising,
    ],
)
def test_context_does_not_grow_with_each_rework(make):
    (protocol, supervisors), (model, requests) = make(), leader("A draft.")
    members = [Agent(name="writer", model=model), member("judge", no())]
    reviewer = None if isinstance(protocol, Debate) else "judge"
    Team(members, reviewer=reviewer, protocol=protocol, limits=Limits(max_rounds=6)).run("Go.")
    assert len(requests) == 6
    assert len(said(requests[1])) == len(said(requests[5]))
    assert [len(said(each)) for each in supervisors[4:5]] == [len(said(each)) for each in supervisors[10:11]]
