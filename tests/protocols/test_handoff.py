import pytest

from protocols.members import asked, leader, member, refusals
from teamtape import RunStatus, Team
from teamtape.protocols import Handoff, Move
from teamtape.testing import call

pytestmark = pytest.mark.usefixtures("inline")


def to(name, **arguments):
    return Move(name="transfer_to_member", arguments={"member_id": name, **arguments})


def test_control_passes_with_a_task_and_the_next_turn_starts_there():
    team = Team([member("triage", to("billing", task="Order 7.")), billing := member("billing")], protocol="handoff")
    first = team.run("Refund.", session_id="s")
    assert (first.content, billing.briefs[0].task, first.steps[1].decided_by) == ("billing 1", "Order 7.", "triage")
    assert asked(team.run("Thanks.", session_id="s")) == "billing"
    assert asked(team.continue_run(first, input="One more thing.")) == "billing"
    assert asked(team.run("Refund.", session_id="another")) == "triage billing"


@pytest.mark.parametrize("regenerate", [True, False])
def test_the_active_member_outlasts_a_summary(regenerate):
    members = [member("triage", to("billing")), member("billing")]
    summary = None if regenerate else "Be brief."
    team = Team(members, protocol="handoff", model=leader("Summary.")[0], summary_instructions=summary)
    first = team.run("Refund.", session_id="s")
    assert team.continue_run(first, regenerate=regenerate).content == "Summary."
    assert asked(team.run("Thanks.", session_id="s")) == "billing"


def test_a_transfer_along_no_edge_is_refused():
    a, b, c = member("a", to("c"), to("b")), member("b"), member("c")
    run = Team([c, b, a], protocol=Handoff({"a": "b"}, start="a")).run("Go.")
    assert (asked(run), refusals(run)) == ("a a b", [a.briefs[1].feedback])
    assert (a.briefs[0].offers, b.briefs[0].offers) == (("transfer_to_member",), ())


def test_ping_pong_is_detected():
    run = Team([member("a", to("b")), member("b", to("a"))], protocol="handoff").run("Go.")
    assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, "aborted", None)
    assert run.error == "Ping-pong: a passes to b more than 2 times (a > b > a > b > a > b)."


def test_a_longer_circle_is_detected_and_a_hub_is_not():
    circle = [member("a", to("b")), member("b", to("c")), member("c", to("a"))]
    assert "Ping-pong" in Team(circle, protocol=Handoff(max_repeats=1)).run("Go.").error
    hub = [member("hub", to("b"), to("c"), "Done."), member("b", to("hub")), member("c", to("hub"))]
    assert Team(hub, protocol=Handoff(max_repeats=1)).run("Go.").content == "Done."


def test_a_member_that_only_names_strangers_ends_the_run():
    run = Team([member("a", to("x"), to("y"), to(None)), member("b")], protocol="handoff").run("Go.")
    assert (run.stop_reason, asked(run)) == ("aborted", "a a a")


def test_the_leader_of_a_nested_team_can_pass_control():
    inner = Team([member("clerk")], name="sales", model=leader(call("transfer_to_member", member_id="billing"))[0])
    assert Team([inner, member("billing")], protocol="handoff").run("Refund.").content == "billing 1"
