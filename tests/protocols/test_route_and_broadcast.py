import pytest

from protocols.members import asked, leader, meeting, member, refusals
from support import said
from teamtape import Retry, RunStatus, Team
from teamtape.protocols import Broadcast, Router
from teamtape.testing import call

pytestmark = pytest.mark.usefixtures("inline")
BOOM = RuntimeError("boom")


def pick(name):
    return call("delegate_task_to_member", member_id=name, task="Answer.")


def test_the_routed_answer_is_word_for_word_and_regenerate_does_not_route_again():
    model, requests = leader(pick("french"), pick("english"), "Salut.")
    team = Team([english := member("english"), french := member("french", " Bonjour !\n")], mode="route", model=model)
    first = team.run("Hello?")
    assert (first.content, len(requests)) == (" Bonjour !\n", 1)
    again = team.continue_run(first, regenerate=True)  # The model tries to route even so.
    assert (again.content, len(french.briefs), english.briefs) == ("Salut.", 1, [])
    assert requests[1].tool_choice == "none" and "Bonjour" in said(requests[1])


def test_only_the_first_good_pick_counts():
    model, _ = leader(pick("nobody"), [pick("nobody"), pick("b"), pick("a")])
    run = Team([member("a"), member("b")], mode="route", model=model).run("Go.")
    assert (run.content, asked(run), len(refusals(run))) == ("b 1", "b", 3)


@pytest.mark.parametrize(("must_route", "content"), [(False, "Hello."), (True, None)])
def test_a_leader_that_picks_nobody(must_route, content):
    run = Team([member("a")], protocol=Router(must_route=must_route), model=leader("Hello.")[0]).run("Hi.")
    assert run.content == content


@pytest.mark.parametrize(
    ("on_failure", "then", "content"),
    [
        ("abort", pick("b"), None),
        (Retry(), pick("b"), "mended"),
        ("skip", pick("b"), "b 1"),
        ("skip", "A guess.", None),
    ],
)
def test_a_routed_member_fails(on_failure, then, content):
    model, _ = leader(pick("a"), then)
    run = Team([member("a", BOOM, "mended"), member("b")], protocol=Router(on_failure), model=model).run("Go.")
    assert run.content == content
    assert content or "a failed: RuntimeError: boom" in run.error


def test_broadcast_members_work_at_the_same_time():
    model, requests = leader("Summary.")
    run = Team(list(map(meeting(3), "abc")), mode="broadcast", model=model).run("Go.")
    assert run.content == "Summary."
    assert [message.content for message in requests[0].messages if message.role == "tool"] == ["a", "b", "c"]


def test_a_failed_member_is_named_in_the_input_of_the_summary():
    model, requests = leader("Summary.")
    Team([member("a"), member("b", BOOM)], mode="broadcast", model=model).run("Go.")
    assert "b failed: RuntimeError: boom" in said(requests[0])


def test_too_few_successes_pay_for_no_summary_and_the_run_can_go_on():
    model, requests = leader("Summary.")
    team = Team([a := member("a"), member("b", BOOM, "mended")], protocol=Broadcast(min_successes=2), model=model)
    run = team.run("Go.")
    assert (run.status, run.stop_reason, requests) == (RunStatus.stopped, "aborted", [])
    assert run.error == "1 of 2 members answered, and min_successes is 2. b failed: RuntimeError: boom"
    assert (team.continue_run(run).content, len(a.briefs)) == ("Summary.", 1)


def test_broadcast_retries_only_those_that_failed():
    members = [member("a"), member("b", BOOM, "mended")]
    run = Team(members, protocol=Broadcast(2, on_failure="retry"), model=leader("Summary.")[0]).run("Go.")
    assert (run.content, asked(run)) == ("Summary.", "a b b")
