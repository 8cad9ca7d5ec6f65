import os

import pytest

from protocols.members import asked, leader, member, no, refusals
from support import said
from teamtape import Agent, Decision, Hierarchical, RunStatus, Team
from teamtape.testing import ScriptedModel

FINISH = Decision(action="finish")
REVISE = Decision(action="revise", assignee="writer", reason="Again.")


def to(assignee, task=None):
    return Decision(action="delegate", assignee=assignee, task=task, reason=f"{assignee} is next.")


def desk(boss, *verdicts, **options):
    members = [member("writer"), member("judge", *verdicts or [True])]
    return Team(members, reviewer="judge", protocol=Hierarchical(boss), **options)


def test_each_route_is_recorded_with_its_reason(inline):
    run = desk(member("boss", to("writer", "Write."), to("judge"), REVISE, to("judge"), FINISH), no(), True).run("Go.")
    assert (run.content, run.rounds, run.approved, len(run.supervisor_responses)) == ("writer 2", 2, True, 5)
    routes = [(s.member, s.reason, s.task, s.feedback) for s in run.steps if s.decided_by == "supervisor"]
    assert routes[:3] == [
        ("writer", "writer is next.", "Write.", None),
        ("judge", "judge is next.", "", None),
        ("writer", "Again.", "", "Try harder."),
    ]


@pytest.mark.parametrize(
    ("move", "why"),
    [
        (to("stranger"), "There is no member 'stranger'"),
        (to("supervisor"), "There is no member 'supervisor'"),
        (to(None), "names no assignee"),
        (to("judge"), "There is no work yet"),
        (FINISH, "no work to finish"),
        (REVISE, "no work to revise"),
        ("Let me think.", "A move is a JSON object"),
        (None, "A move is a JSON object"),
        ({"action": "dance"}, "malformed. action"),
        ({"action": "delegate", "assignee": ["writer"]}, "malformed. assignee"),
    ],
)
def test_a_bad_move_is_refused_and_the_supervisor_is_told_why(inline, move, why):
    boss = member("boss", move, to("writer"), FINISH)
    run = desk(boss).run("Go.")
    (refusal,) = refusals(run)
    assert why in refusal and refusal in boss.briefs[1].feedback
    assert (run.content, boss.briefs[2].feedback) == ("writer 1", None)


def test_a_fourth_revision_is_refused(inline):
    run = desk(member("boss", to("writer"), *[REVISE] * 4, FINISH)).run("Go.")
    assert (run.content, run.rounds) == ("writer 4", 4)
    assert refusals(run) == ["No revision is left: max_revisions is 3."]


def test_delegating_rejected_work_back_is_a_revision(inline):
    run = desk(member("boss", *[to("writer"), to("judge")] * 4, to("writer"), FINISH), no()).run("Go.")
    assert (run.content, run.rounds, run.stop_reason, len(refusals(run))) == ("writer 4", 4, "rejected", 1)


def test_finishing_needs_approval_of_the_latest_version(inline):
    moves = [to("writer"), FINISH, to("judge"), to("writer"), FINISH, to("judge"), FINISH]
    run = desk(member("boss", *moves), require_reviewer_approval=True).run("Go.")
    assert (run.content, asked(run)) == ("writer 2", "writer judge writer judge")
    assert ["needs the approval of judge" in refusal for refusal in refusals(run)] == [True, True]


def test_the_reviewer_cannot_be_asked_until_it_gives_in(inline):
    boss = member("boss", to("writer"), to("judge"), to("judge"), Decision(action="abort", reason="Hopeless."))
    run = desk(boss, no(), True).run("Go.")
    assert (asked(run), len(refusals(run))) == ("writer judge", 1)
    assert (run.status, run.stop_reason, run.error) == (RunStatus.stopped, "aborted", "Hopeless.")


def test_a_supervisor_that_fails_fails_the_run(inline):
    run = desk(member("boss", to("writer"), KeyError("oops"))).run("Go.")
    assert (run.status, run.content, run.partial) == (RunStatus.error, None, "writer 1")
    assert "supervisor failed" in run.error


def test_a_model_is_offered_only_the_legal_moves(inline):
    fenced = 'Here:\n```json\n{"action": "Delegate", "assignee": "writer", "reason": null}\n```'
    model, requests = leader("Hmm.", fenced, to("judge"), FINISH)
    run = desk(None, model=model, require_reviewer_approval=True, instructions="Be quick.").run("Go.")
    assert (run.content, run.metrics.model_calls) == ("writer 1", 4)
    fields = [request.output_schema["properties"] for request in requests[1:]]
    assert [(each["action"]["enum"], each["assignee"]["anyOf"][0]["enum"]) for each in fields] == [
        (["delegate", "abort"], ["writer"]),
        (["delegate", "revise", "abort"], ["writer", "judge"]),
        (["delegate", "revise", "finish", "abort"], ["writer"]),
    ]
    assert "Be quick." in said(requests[1]) and "Your last move was refused" in said(requests[1])


def test_an_agent_can_supervise_a_team_with_no_model(inline):
    model, _ = leader(to("writer"), FINISH)
    assert desk(Agent(name="boss", model=model)).run("Go.").content == "writer 1"


@pytest.mark.parametrize(("assignee", "refused"), [("writer", 0), ("stranger", 50)])
def test_a_supervisor_that_never_finishes_ends_at_a_default_limit(inline, assignee, refused):
    run = Team([member("writer")], protocol="hierarchical", model=ScriptedModel([to(assignee)])).run("Go.")
    assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, "max_steps", None)
    assert (run.metrics.model_calls, len(refusals(run))) == (50, refused)


def test_the_supervisor_has_an_actor_of_its_own(on_ray):
    def writer(brief):
        return os.getpid()

    def boss(brief):
        return Decision(action="finish" if brief.outputs else "delegate", assignee="writer", reason=str(os.getpid()))

    run = Team([writer], protocol=Hierarchical(boss)).run("Go.")
    assert len({run.content, int(run.steps[-1].reason), os.getpid()}) == 3
