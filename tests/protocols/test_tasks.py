import pytest

from protocols.members import asked, leader, meeting, member, refusals
from support import said
from teamtape import RunStatus, Team
from teamtape.testing import call

pytestmark = pytest.mark.usefixtures("inline")
BOOM = RuntimeError("boom")


def task(id, who, *depends_on):
    return {"id": id, "member_id": who, "task": f"Do {id}.", "depends_on": depends_on}


def plan(*tasks):
    return call("plan_tasks", tasks=tasks)


def test_ready_tasks_run_together_and_each_sees_what_it_depends_on():
    model, requests = leader(plan(task(3, "c", 1), task(1, "a"), task(2, "b")), "Done.")
    run = Team([*map(meeting(2), "ab"), c := member("c")], mode="tasks", model=model).run("Go.")
    assert (run.content, asked(run), len(requests), run.rounds) == ("Done.", "a b c", 2, 1)
    assert (c.briefs[0].task, c.briefs[0].outputs) == ("Do 3.", {"a": "a"})


def test_the_leader_replans_after_a_failure_and_what_waited_goes_on():
    first = plan(task("find", "a"), task("write", "c", "find"), task("other", "b"))
    model, requests = leader(first, plan(task("find", "b")), "Done.")
    run = Team([member("a", BOOM), member("b"), c := member("c")], mode="tasks", model=model).run("Go.")
    assert "Task 'find' failed: RuntimeError: boom\nTask 'write' waits for 'find'." in said(requests[1])
    assert (run.content, asked(run), run.rounds, c.briefs[0].outputs) == ("Done.", "a b b c", 2, {"b": "b 2"})
    assert requests[2].messages[: len(requests[1].messages)] == requests[1].messages


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (plan(task("x", "a", "y"), task("y", "a", "x"), task("z", "a")), "cycle: x > y > x"),
        (plan(task("x", "a", "x")), "cycle: x > x"),
        (plan(task("x", "a", "ghost")), "'ghost', which is no task"),
        (plan(task("x", "stranger")), "no member 'stranger'"),
        (plan(task("x", "a"), task("x", "a")), "same id"),
        (plan(task("done", "a")), "'done' is done"),
        (plan(task("x", "a", "failed")), "could start"),
        (plan(), "malformed at tasks"),
        (plan({"id": "x"}), "malformed at tasks.0.member_id"),
    ],
)
def test_a_bad_plan_is_refused_whole(bad, why):
    model, requests = leader(plan(task("done", "a"), task("failed", "b")), bad, "Done.")
    run = Team([member("a"), member("b", BOOM)], mode="tasks", model=model).run("Go.")
    (refusal,) = refusals(run)
    assert why in refusal and refusal in said(requests[2])
    assert asked(run) == "a b"
    assert "Task 'failed' failed" in run.steps[-1].reason


@pytest.mark.parametrize(("stuck", "why"), [(task("x", "a"), "boom"), (task("x", "a", "x"), "cycle")])
def test_a_board_that_stops_moving_ends_the_run(stuck, why):
    model, requests = leader(plan(stuck))
    run = Team([member("a", BOOM)], mode="tasks", model=model).run("Go.")
    assert (run.status, run.stop_reason, len(requests)) == (RunStatus.stopped, "aborted", 3)
    assert "stopped moving" in run.error and why in run.error


def test_a_board_that_moves_may_be_planned_often():
    model, _ = leader(*[plan(task(number, "a")) for number in range(5)], "Done.")
    assert Team([member("a")], mode="tasks", model=model).run("Go.").content == "Done."
