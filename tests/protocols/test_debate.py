import pytest

from protocols.members import asked, leader, member
from support import said
from teamtape import Team
from teamtape.protocols import Debate

pytestmark = pytest.mark.usefixtures("inline")
BOOM = RuntimeError("boom")


def vote(*answers, model=None, **settings):
    members = [member(f"m{number}", answer) for number, answer in enumerate(answers)]
    return Team(members, protocol=Debate(**{"rounds": 0, **settings}), model=model).run("Which?")


def test_members_answer_alone_then_see_each_other_and_stop_on_agreement():
    a, b = member("a", "Red."), member("b", "blue", "red")
    run = Team([a, b], protocol=Debate(rounds=5)).run("Which?")
    assert (run.content, run.rounds, asked(run)) == ("Red.", 2, "a b a b")
    assert [brief.outputs for brief in b.briefs] == [{}, {"a": "Red.", "b": "blue"}]


def test_without_agreement_the_majority_wins_after_the_rounds():
    run = vote("x", "y", "y", rounds=2)
    assert (run.content, run.rounds, run.steps[-1].reason) == ("y", 3, "The answer of m1 has 2 of 3 votes.")


@pytest.mark.parametrize(
    "answers",
    [
        ("Answer: 41", "Six sevens.\nAnswer: 42", "My first answer: 40. No.\n**Answer:** 42."),
        ("-5", "5", "5."),
        (".5", "5", " 5"),
        ({"a": 1}, {"a": 2, "b": 0}, {"b": 0, "a": 2}),
    ],
)
def test_no_rounds_is_a_plain_vote_on_conclusions(answers):
    run = vote(*answers)
    assert (run.content, asked(run)) == (answers[1], "m0 m1 m2")


def test_a_key_says_which_answers_are_the_same():
    assert vote(1.4, 2.1, 1.9, key=round).content == 2.1


def test_ties_are_settled_by_the_stated_rule():
    tied = ("lone", "x", "y", "y", "x")
    first = vote(*tied)
    assert (first.content, "earliest" in first.steps[-1].reason) == ("x", True)
    assert vote(*tied, ties="abort").error == "The answers of m1, m2 are tied at 2 of 5 votes."
    model, requests = leader("y, on balance")
    assert vote(*tied, ties="leader", model=model).content == "y, on balance"
    assert "m1, m2 are tied" in said(requests[0])


def test_a_member_that_fails_leaves_and_its_earlier_answer_does_not_vote():
    members = [member("a", "x", BOOM), member("b", "y"), member("c", "x")]
    run = Team(members, protocol="debate").run("Which?")
    assert (run.content, asked(run)) == ("y", "a b c a b c b c")
    assert vote("x", BOOM, min_successes=2).stop_reason == "aborted"
