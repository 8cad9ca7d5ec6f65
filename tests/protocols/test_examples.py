import pytest

from protocols.cases import Auction, Blackboard
from protocols.members import asked, member
from support import run_example
from teamtape import Limits, Team
from teamtape.protocols.registry import BUILT_IN

TOPIC = "多智能体团队如何协作"


def printed(*arguments, **options):
    done = run_example(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_sequential_ends_rejected_after_one_round():
    *head, draft = printed("protocols.py", TOPIC, PROTOCOL="sequential")
    assert head == ["protocol: sequential", "rounds: 1", "review: rejected. The draft states no stop condition."]
    assert draft.startswith(f"draft: {TOPIC}") and "Stop condition" not in draft


@pytest.mark.ray
@pytest.mark.slow
def test_hierarchical_ends_approved_in_round_two():
    *head, draft = printed("protocols.py", TOPIC, inline=False, PROTOCOL="HIERARCHICAL")
    assert head == ["protocol: hierarchical", "rounds: 2", "review: approved. The draft is complete."]
    assert draft.startswith(f"draft: {TOPIC}") and "Stop condition" in draft


def test_an_unknown_protocol_is_refused():
    done = run_example("protocols.py", PROTOCOL="民主")
    assert (done.returncode, done.stdout) == (1, "")
    assert "'民主'. Choose from: sequential, hierarchical" in done.stderr


def test_every_protocol_costs_what_the_docs_say():
    rows = {name: rest[:3] for name, *rest in map(str.split, printed("every_protocol.py")[1:])}
    n = 3
    calls = {"coordinate": n + 2, "sequential": n, "hierarchical": 2 * n + 1, "route": 2, "broadcast": n + 1}
    calls |= {"tasks": n + 2, "handoff": 2, "graph": n, "debate": 2 * n}
    assert rows == {name: [str(calls[name]), "2" if name == "debate" else "1", "finished"] for name in BUILT_IN}


def test_the_blackboard_example():
    lines = printed("blackboard.py")
    assert [line.partition(":")[0] for line in lines] == ["logs", "deploys", "diagnosis", "stop"]
    assert lines[-1] == "stop: The goal holds."


def test_a_blackboard_ends_when_nobody_can_add_anything(inline):
    protocol = Blackboard(dict.fromkeys("ab", lambda board: True), goal=lambda board: False)
    run = Team([member("a", "same"), member("b", "first", "second")], protocol=protocol).run("Go.")
    assert (asked(run), run.stop_reason) == ("a b a b a", "aborted")


def test_in_the_auction_example_the_runner_up_takes_over():
    *_, winner, runner_up, answer = printed("auction.py")
    assert (winner, runner_up) == ("student: The student is away.", "freelancer: Bonjour tout le monde")
    assert answer == "answer: Bonjour tout le monde (5 model calls)"


def test_the_award_rule_picks_among_real_bids_which_count_against_the_limits(inline):
    def market(protocol, **options):
        bids = {"sure": (1, 9), "cheap": (0.5, 1), "declines": (0, 0.1), "boasts": (7, 0.1)}
        members = [member(name, {"confidence": c, "price": p}, name) for name, (c, p) in bids.items()]
        return Team(members, protocol=protocol, **options).run("Go.")

    assert market(Auction()).content == "cheap"
    assert market(Auction(award=lambda bid: bid.confidence)).content == "sure"
    assert market(Auction(), limits=Limits(max_steps=4)).stop_reason == "max_steps"
