import pytest

from protocols.members import asked, leader, member, no
from support import said
from teamtape import Agent, ModelError, Retry, RunStatus, Sequential, Team
from teamtape.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("inline")
BOOM = RuntimeError("boom")


def run(members, reviewer=None, **settings):
    return Team(members, reviewer=reviewer, protocol=Sequential(**settings)).run("Go.")


def test_outputs_keep_their_type_on_the_way():
    result = run([member("a", {"n": [1]}), member("b", lambda brief: brief.outputs["a"]["n"][0] + 1)])
    assert result.content == 2


def test_a_failure_aborts_and_going_on_asks_only_that_member():
    team = Team([member("a"), member("b", BOOM, "mended"), member("c")], protocol="sequential")
    stopped = team.run("Go.")
    assert (stopped.status, stopped.stop_reason, stopped.partial) == (RunStatus.stopped, "aborted", "a 1")
    assert stopped.error == "b failed: RuntimeError: boom"
    assert [each.content for each in team.continue_run(stopped).member_responses] == ["a 1", "mended", "c 1"]


def test_the_next_member_is_told_of_a_skipped_one():
    last = member("c")
    assert run([member("a"), member("b", BOOM), last], on_failure="skip").content == "c 1"
    assert last.briefs[0].outputs == {"a": "a 1"}
    assert [step.error for step in last.briefs[0].steps] == [None, "RuntimeError: boom"]


def test_skipping_everyone_is_no_answer():
    result = run([member("a", BOOM), member("judge", True)], "judge", on_failure="skip")
    assert (result.stop_reason, asked(result)) == ("aborted", "a")


def test_a_retry_has_the_same_input():
    flaky = member("b", BOOM, BOOM, "at last")
    assert run([member("a"), flaky], on_failure=Retry(times=2)).content == "at last"
    assert flaky.briefs[0] == flaky.briefs[1] == flaky.briefs[2]


def test_a_retry_with_the_error_keeps_the_rejection_and_only_the_latest_error():
    writer = member("writer", "draft", ValueError("first"), ValueError("second"), "better")
    run([writer, member("judge", no(), True)], "judge", rework_to="writer", on_failure=Retry(2, with_error=True))
    assert writer.briefs[-1].feedback == "Try harder.\n\nYour last attempt failed: ValueError: second"


def test_the_policy_can_differ_by_member():
    policies = {"a": {"times": 2, "then": "skip"}, "b": "skip", "*": "retry"}
    result = run([member("a", BOOM), member("b", BOOM), member("c", BOOM)], on_failure=policies)
    assert (asked(result), result.error) == ("a a a b c c", "c failed 2 times: RuntimeError: boom")


@pytest.mark.parametrize("with_error", [False, True])
def test_a_retry_on_another_model_does_not_call_the_tools_again(with_error):
    charges = []

    async def charge() -> str:
        charges.append(1)
        return "charged"

    clerk = Agent(name="clerk", tools=[charge], model=ScriptedModel([call("charge"), ModelError("overwhelmed")]))
    stronger, requests = leader("Paid.")
    result = run([clerk], on_failure=Retry(model=stronger, with_error=with_error))
    assert (result.content, charges, result.metrics.model_calls) == ("Paid.", [1], 3)
    assert "charged" in said(requests[0])
    assert ("overwhelmed" in said(requests[0])) == with_error


def test_a_rejection_goes_back_and_the_steps_after_it_run_again():
    members = [member("a"), writer := member("writer"), member("editor"), member("judge", no(), True)]
    result = run(members, "judge", rework_to="writer")
    assert asked(result) == "a writer editor judge writer editor judge"
    assert (result.content, result.rounds, result.approved) == ("editor 2", 2, True)
    assert [brief.feedback for brief in writer.briefs] == [None, "Try harder."]


def test_a_bare_false_still_gives_feedback():
    writer = member("writer")
    run([writer, member("judge", False, True)], "judge", rework_to="writer")
    assert writer.briefs[1].feedback


def test_a_reviewer_in_the_middle_guards_what_follows_and_has_the_last_word():
    rejected = run([member("writer"), member("judge", no()), member("printer")], "judge")
    assert (asked(rejected), rejected.content, rejected.stop_reason) == ("writer judge", "writer 1", "rejected")
    members = [member("writer"), member("judge", True, no(), True), member("printer")]
    reworked = run(members, "judge", rework_to="writer")
    assert (asked(reworked), reworked.content) == (" ".join(["writer judge printer judge"] * 2), "printer 2")


def test_a_reviewer_listed_first_judges_last():
    assert asked(run([member("judge", True), member("writer")], "judge")) == "writer judge"


def test_a_rejection_stands_if_the_rework_is_skipped():
    members = [member("writer", "draft", BOOM), member("judge", no(), True)]
    result = run(members, "judge", rework_to="writer", on_failure="skip")
    assert (asked(result), result.stop_reason, result.approved) == ("writer judge writer", "rejected", False)


def test_regenerating_without_a_model_says_to_pass_one():
    team = Team([member("a")], protocol="sequential")
    first = team.run("Go.")
    with pytest.raises(ValueError, match="model="):
        team.continue_run(first, regenerate=True)
    assert team.continue_run(first, regenerate=True, model=ScriptedModel(["Anew."])).content == "Anew."
