"""Keywords of `evaluate` change the outcome, or get a warning."""

import pytest

from evaluation.quiz import echo, team_of, words
from teamtape import Agent, Sequential, evaluate, tool
from teamtape.testing import ScriptedModel


def test_permissions_reach_each_run(inline, db):
    @tool(permission="vault")
    def unlock() -> str:
        return "It is open."

    agent = Agent(model=ScriptedModel(), tools=[unlock], db=db)
    without = evaluate(agent, words("Go."), name="without")
    granted = evaluate(agent, words("Go."), name="granted", permissions=["vault"])
    assert ["It is open." in str(each.items[0].content) for each in (without, granted)] == [False, True]


def test_an_allowed_protocol_is_found_in_any_letter_case(inline, db):
    def broken(brief):
        raise RuntimeError("Out of order.")

    team = team_of(broken, echo, db=db, allowed_protocols={"sequential": Sequential(on_failure="skip")})
    assert evaluate(team, words("a"), name="lenient", protocol="Sequential").failed == 0


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"encoding": "cp1252"}, "encoding has no effect"),
        ({"limits": {"max_steps": 6}}, "max_steps stays at the team's 5"),
        ({"on_unknown_outcome": "pause"}, "has no effect on desk"),
        ({"limits": {"max_steps": 4}, "on_unknown_outcome": "retry"}, None),
    ],
)
def test_invariant_11_a_keyword_without_effect_gets_a_warning(inline, db, caplog, options, warning):
    team = team_of(echo, db=db, limits={"max_steps": 5}, on_unknown_outcome="retry")
    evaluate(team, words("a"), name="base", **options)
    assert any(warning in message for message in caplog.messages) if warning else not caplog.messages
