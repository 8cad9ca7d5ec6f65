import pytest

from protocols.members import asked, meeting, member, no
from teamtape import ConfigurationError, Team
from teamtape.protocols import END, Edge, Graph

pytestmark = pytest.mark.usefixtures("inline")
BOOM = RuntimeError("boom")


def run(members, edges, reviewer=None, **settings):
    members = [member(each) if isinstance(each, str) else each for each in members]
    return Team(members, reviewer=reviewer, protocol=Graph(edges, **settings)).run("Go.")


def test_branches_run_together_and_a_join_waits_for_the_longer():
    long, join = member("long"), member("join")
    edges = [("a", ["b", "c"]), ("c", "long"), (["b", "long"], "join"), ("join", END)]
    assert asked(run(["a", *map(meeting(2), "bc"), long, join], edges)) == "a b c long join"
    assert (list(long.briefs[0].outputs), list(join.briefs[0].outputs)) == (["a", "c"], ["a", "b", "c", "long"])


@pytest.mark.parametrize(("said", "path"), [("A BUG!", "a dev z"), ({"n": 7}, "a sales z"), ("Hello", "a desk z")])
def test_conditions_choose_and_a_join_does_not_wait_for_a_branch_not_taken(said, path):
    edges = [
        {"from": "a", "to": "dev", "contains": "bug"},
        Edge("a", "sales", when=lambda step: step.output == {"n": 7}),
        Edge("a", "desk", when="otherwise"),
        (["dev", "sales", "desk"], "z"),
        ("z", END),
    ]
    assert asked(run([member("a", said), "dev", "sales", "desk", "z"], edges)) == path


def test_a_loop_is_bounded_and_its_join_waits_each_time():
    edges = [("a", ["b", "c"]), ("c", "d"), (["b", "d"], "z"), Edge("z", "a", max_times=2), Edge("z", END, "otherwise")]
    result = run("abcdz", edges)
    assert (asked(result), result.rounds, result.content) == (" ".join(["a b c d z"] * 3), 3, "z 3")


def test_a_join_waits_for_a_source_that_loops():
    edges = [Edge("b", "b", max_times=2), (["a", "b"], "z"), ("z", END)]
    assert asked(run("abz", edges, start=["a", "b"])) == "a b b b z"


def test_a_rejection_with_no_way_back_ends_as_rejected():
    edges = [("w", "judge"), Edge("judge", "w", "rejected", max_times=1), Edge("judge", END, "approved")]
    result = run([writer := member("w"), member("judge", no())], edges, "judge")
    assert (result.content, result.stop_reason, writer.briefs[1].feedback) == ("w 2", "rejected", "Try harder.")


def test_a_failure_edge_follows_the_retries_in_place_of_the_others():
    edges = [("a", "b"), Edge("a", "rescue", when="failed"), ("b", END), ("rescue", END)]
    assert asked(run([member("a", BOOM), "b", "rescue"], edges, on_failure="retry")) == "a a rescue"
    assert asked(run([member("a", BOOM, "fine"), "b", "rescue"], edges, on_failure="retry")) == "a a b"


def test_a_failed_branch_aborts_unless_it_is_skipped():
    edges = [("a", ["b", "c"]), (["b", "c"], "z"), ("z", END)]
    assert run(["a", member("b", BOOM), "c", "z"], edges).error == "b failed: RuntimeError: boom"
    assert run(["a", member("b", BOOM), "c", "z"], edges, on_failure="skip").content == "z 1"


def test_a_run_that_no_condition_lets_through_has_no_answer():
    result = run("a", [Edge("a", END, contains="never")])
    assert (result.content, result.stop_reason, result.partial) == (None, "aborted", "a 1")


def test_a_condition_that_raises_fails_only_its_run():
    assert "ZeroDivisionError" in run("a", [Edge("a", END, when=lambda step: 1 / 0)]).error


@pytest.mark.parametrize(
    ("edges", "why"),
    [
        ([("a", END)], "cannot reach b from a"),
        ([("a", END), ("b", END)], "cannot reach b from a"),
        ([("a", ["b", END])], "dead end: no edges lead from b to END"),
        ([("a", ["b", END]), Edge("b", "b", max_times=1)], "dead end"),
        ([("a", "b"), ("b", ["a", END])], "loop a > b > a has no bound"),
        ([("a", "bb"), ("b", END)], "cannot name 'bb'. Did you mean 'b'"),
        ([Edge("a", "b", when="approved"), ("b", END)], "needs the team's reviewer"),
    ],
)
def test_a_bad_graph_is_refused_when_the_team_is_built(edges, why):
    with pytest.raises(ConfigurationError, match=why):
        Team([member("a"), member("b")], protocol=Graph(edges))
