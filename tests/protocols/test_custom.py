"""What the engine makes of a protocol's own mistakes."""

from dataclasses import dataclass

import pytest

from protocols.members import member
from teamtape import RunStatus, Team
from teamtape.protocols import SELF, SUPERVISOR, Abort, Ask, Context, Finish, Refuse

pytestmark = pytest.mark.usefixtures("inline")


@dataclass
class Scripted:
    moves: list

    def decide(self, view):
        move = self.moves[len(view.steps)]
        return move(view) if callable(move) else move


def run(*moves):
    members = [member("a"), member("broken", RuntimeError("boom")), member("judge", True)]
    return Team(members, reviewer="judge", protocol=Scripted(list(moves))).run("Go.")


@pytest.mark.parametrize(
    ("moves", "why"),
    [
        ([lambda view: 1 / 0], "ZeroDivisionError"),
        ([None], "must return"),
        ([[]], "must return"),
        ([[Ask("stranger")]], "'stranger' is not one of the members"),
        ([[Ask(SUPERVISOR)]], "not one of the members"),
        ([[Ask(SELF)]], "model="),
        ([[Ask("a", sees=[3])]], "no step 3"),
        ([Finish(0)], "no step 0"),
        ([Abort("Done.", "finished")], "no reason to abort"),
        ([[Ask("broken")], Finish(0)], "broken failed"),
        ([[Refuse("No.")], Finish(0)], "refusal is no answer"),
        ([[Ask("judge")], Finish(0)], "no work"),
    ],
)
def test_a_bad_move_fails_the_run_and_says_why(moves, why):
    result = run(*moves)
    assert (result.status, result.content) == (RunStatus.error, None)
    assert why in result.error


def test_finishing_on_a_review_answers_with_the_work():
    assert run([Ask("a")], [Ask("judge")], Finish(1)).content == "a 1"


def test_a_context_gives_the_steps_to_show():
    result = run([Ask("a")], [Ask("a")], lambda view: [Ask("a", sees=Context("latest").steps(view))], Finish(2))
    assert result.steps[2].sees == (1,)
