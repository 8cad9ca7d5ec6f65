"""The pure core, with no I/O, over random teams, failures and verdicts: every run ends, within its limits."""

import json
import random
from collections import Counter

import pytest

from protocols.cases import Auction, Blackboard, RoundRobin
from teamtape import ConfigurationError, Limits, Retry, RunStatus
from teamtape.core import fold
from teamtape.core.advance import Rules, advance
from teamtape.core.budget import Account, needs_grant
from teamtape.core.state import unfinished
from teamtape.protocols import (
    END,
    SELF,
    SUPERVISOR,
    Broadcast,
    Coordinate,
    Debate,
    Edge,
    Graph,
    Handoff,
    Hierarchical,
    Move,
    Roster,
    Router,
    Sequential,
    Tasks,
)
from teamtape.schema.codec import decode_specs
from teamtape.schema.events import Answered, Definition, Ended, Granted, Outline, Started, Terms

SEEDS = range(120)


def some(rng, names, least=0):
    return rng.sample(list(names), rng.randint(least, min(2, len(names))))


def on_failure(rng):
    return rng.choice(["abort", "skip", Retry(2), Retry(1, with_error=True, then="skip")])


def graph(rng, roster):
    chain = [*roster.workers, *[roster.reviewer] * (roster.reviewer is not None and rng.random() < 0.7), END]
    edges = [
        Edge(name, chain[number + 1], contains=rng.choice([None] * 5 + ["x"])) for number, name in enumerate(chain[:-1])
    ]
    for _ in range(rng.randint(0, 4)):
        sources = some(rng, chain[:-1], least=1)
        when = rng.choice([None, "failed", "otherwise", "rejected"]) if len(sources) == 1 else None
        edges.append(Edge(sources, some(rng, chain, least=1), when, max_times=rng.choice([None, 1, 3])))
    return Graph(edges, on_failure=on_failure(rng))


PROTOCOLS = {
    "coordinate": lambda rng, roster: Coordinate(),
    "sequential": lambda rng, roster: Sequential(on_failure(rng), rng.choice([None, *roster.workers])),
    "hierarchical": lambda rng, roster: Hierarchical(max_revisions=rng.randint(0, 3)),
    "route": lambda rng, roster: Router(on_failure(rng), must_route=rng.random() < 0.5),
    "broadcast": lambda rng, roster: Broadcast(rng.randint(1, 3), on_failure(rng)),
    "tasks": lambda rng, roster: Tasks(rng.randint(1, 3)),
    "handoff": lambda rng, roster: Handoff(
        rng.choice([None, {name: some(rng, roster.workers) for name in roster.workers}])
    ),
    "graph": graph,
    "debate": lambda rng, roster: Debate(rng.randint(0, 3), rng.choice(["first", "leader", "abort"])),
    "blackboard": lambda rng, roster: Blackboard(
        dict.fromkeys(roster.workers, lambda board: True), lambda board: "x" in board.values()
    ),
    "auction": lambda rng, roster: Auction(),
    "round_robin": lambda rng, roster: RoundRobin(rng.randint(1, 3)),
}


def random_team(rng, name):
    """Draws until the protocol accepts the team, so whatever `check` lets through has to run."""
    while True:
        members = [f"m{number}" for number in range(rng.randint(2, 5))]
        reviewer = rng.choice([None, rng.choice(members)])
        roster = Roster(
            members=tuple(members), reviewer=reviewer, require_approval=bool(reviewer) and rng.random() < 0.5
        )
        try:
            protocol = PROTOCOLS[name](rng, roster)
            getattr(protocol, "check", lambda roster: ())(roster)
        except ConfigurationError:
            continue
        return Rules(protocol.decide, roster, supervised=getattr(protocol, "supervised", False))


def random_answer(seed, roster, step):
    """It depends on the seed and the step alone, and not on the order of the answers."""
    rng, plan = random.Random(f"{seed} {step.id}"), step.plan

    def anyone():
        return rng.choice([*roster.members * 3, "stranger", None])

    if rng.random() < seed % 3 * 0.15:
        return Answered(step=step.id, error="boom")
    if plan.reviews is not None:
        return Answered(step=step.id, output={"approved": rng.random() < 0.5})
    if plan.member == SUPERVISOR:
        action = rng.choice(["delegate"] * 6 + ["revise", "finish"] * 3 + ["abort", "dance"])
        return Answered(step=step.id, output={"action": action, "assignee": anyone()})
    if plan.output_schema and json.loads(plan.output_schema)["title"] == "Bid":
        return Answered(step=step.id, output={"confidence": rng.choice([0, 0.5, 1]), "price": rng.randint(1, 3)})
    moves = []
    for number in range(rng.choice([0, 1, 1, 2]) if plan.offers else 0):
        tasks = [
            {"id": name, "member_id": anyone(), "task": "Work.", "depends_on": some(rng, "pqrs")[: rng.randint(0, 1)]}
            for name in some(rng, "pqrs")
        ]
        arguments = {"member_id": anyone(), "tasks": tasks}
        moves.append(Move(name=decode_specs(plan.offers)[0].name, id=f"{step.id}.{number}", arguments=arguments))
    return Answered(step=step.id, output=rng.choice("xyz"), moves=tuple(moves))


def play(rules, limits, seed, shuffle):
    """The engine's loop, with a die for every member. Each ask costs one model call."""
    outline = Outline(name="team", kind="team", fingerprint="")
    definition = Definition(outline=outline, reviewer=rules.roster.reviewer).model_dump_json()
    run = fold.begin("run", Started(definition=definition, terms=Terms(limits=limits.caps())), 0, None)
    account = Account(limits.caps())

    def record(event):
        if needs_grant(event) and (denial := account.refusal(event, "")):
            event = unfinished(denial.reason, denial.message)
        account.add(account.charge(event))
        fold.apply(run, event, 0)
        return not isinstance(event, Ended)

    for _ in range(1000):
        if not record(advance(run, rules, "Go.")):
            return run
        shuffle(outstanding := run.outstanding())
        for step in outstanding:
            if not (record(Granted(step=step.id)) and record(random_answer(seed, rules.roster, step))):
                return run
    raise AssertionError("The run never ended.")


def check(run, roster, limits):
    ended, steps = run.ended, run.public_steps()
    assert ended.stop_reason is not None
    assert not (ended.error or "").startswith(("The protocol", "The steps do not fit")), ended.error
    assert run.round <= limits.max_rounds
    assert sum(step.member != SELF for step in steps) <= limits.max_steps
    assert sum(step.attempts for step in run.steps) <= limits.max_model_calls
    if ended.status is not RunStatus.completed:
        assert ended.output is None and ended.error
        return
    answer = steps[run.finishing.step]
    assert answer.ok and not answer.moves and answer.member not in (roster.reviewer, SUPERVISOR)
    assert ended.output == answer.output
    if roster.reviewer:
        verdict = [step.verdict for step in steps if step.reviews == answer.id and step.verdict][-1]
        assert verdict.approved == (ended.stop_reason == "finished")
        assert verdict.approved or not roster.require_approval


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_run_ends_within_its_limits_whatever_the_order_of_the_mail(name):
    reasons = Counter()
    for seed in SEEDS:
        rng = random.Random(f"{name} {seed}")
        rules = random_team(rng, name)
        tight = Limits(max_rounds=rng.randint(1, 3), max_steps=rng.randint(0, 12), max_model_calls=rng.randint(0, 12))
        limits = tight if seed % 2 else Limits()
        run, shuffled = play(rules, limits, seed, lambda steps: None), play(rules, limits, seed, rng.shuffle)
        try:
            check(run, rules.roster, limits)
            assert [step.plan for step in run.steps] == [step.plan for step in shuffled.steps]
            assert run.ended == shuffled.ended
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
        reasons[run.ended.stop_reason] += 1
    assert {"finished", "rejected", "max_steps", "max_model_calls"} <= set(reasons), "The draws miss an outcome."
