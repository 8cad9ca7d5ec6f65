"""A setting that can have no effect gets one warning, and its nearest useful neighbour gets none."""

import pytest

from protocols.members import member
from teamtape import Agent, Team
from teamtape.protocols import (
    END,
    Broadcast,
    Context,
    Coordinate,
    Debate,
    Edge,
    Graph,
    Handoff,
    Retry,
    Router,
    Sequential,
)
from teamtape.testing import ScriptedModel

MODEL = ScriptedModel()
LINE = [("agent", "function"), ("function", END)]


@pytest.mark.parametrize(
    ("build", "useful", "idle", "words"),
    [
        (lambda x: Sequential(Retry(times=x, with_error=True)), 1, 0, "with_error has no effect"),
        (lambda x: Sequential(Retry(times=x, model=MODEL)), 1, 0, "model has no effect"),
        (lambda x: Sequential({x: Retry(model=MODEL)}), "agent", "function", "no effect on function"),
        (lambda x: Router({x: "skip"}), "agent", "reviewer", "no effect on reviewer"),
        (lambda x: Broadcast(on_failure={x: "skip"}), "agent", "reviewer", "no effect on reviewer"),
        (lambda x: Graph(LINE, on_failure={x: "skip"}), "agent", "reviewer", "no effect on reviewer"),
        (lambda x: Broadcast(context=x), "nothing", "latest", "context has no effect"),
        (lambda x: Debate(rounds=x, context="everything"), 1, 0, "context has no effect"),
        (lambda x: Coordinate(context=Context(x, max_chars=9)), "latest", None, "max_chars has no effect"),
        (lambda x: Sequential(context=Context(x, max_chars=9)), None, "nothing", "max_chars has no effect"),
        (lambda x: Graph([*LINE, Edge("agent", "function", x, "a")]), None, "failed", "never taken"),
        (lambda x: Handoff({"agent": "function"}, start=x), "agent", "function", "never gets there"),
    ],
)
def test_invariant_11_a_setting_without_effect_gets_a_warning(caplog, build, useful, idle, words):
    members = [Agent(name="agent"), member("function"), member("reviewer")]
    Team(members, reviewer="reviewer", model=MODEL, protocol=build(useful)).check()
    assert not caplog.messages
    Team(members, reviewer="reviewer", model=MODEL, protocol=build(idle)).check()
    [message] = caplog.messages
    assert words in message
