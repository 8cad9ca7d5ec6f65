"""Teams with one planted fault in each recorded run, for the tests of `blame` and for its benchmark.

An error spreads: whoever is shown BAD says BAD. Every reply is worded differently, as a real model's are.
"""

import random
from collections import Counter

from teamtape import Agent, Hierarchical, Team
from teamtape.protocols import Debate
from teamtape.testing import call

# For each kind of team, its steps in order: who does it, that one's turn, and the step as `blame` names it.
STEPS = {
    "sequential": [("a", 0, 0), ("b", 0, 1), ("c", 0, 2), ("d", 0, 3)],
    "coordinate": [("top", 0, 0), ("a", 0, 1), ("b", 0, 2), ("top", 1, 3)],
    "hierarchical": [("supervisor", 0, 0), ("a", 0, 1), ("supervisor", 1, 2), ("b", 0, 3)],
    "debate": [("a", 0, 0), ("b", 0, 1), ("c", 0, 2), ("a", 1, 3), ("b", 1, 4), ("c", 1, 5)],
    "nested": [("a", 0, 0), ("inner/b", 0, "1/0"), ("inner/c", 0, "1/1"), ("d", 0, 2)],
}


class LastWord(Debate):
    """One bad vote of three would be outvoted, and so be no fault. Here it wins, as a persuasive one can."""

    def _tally(self, camps, voters):
        votes = [step for camp in camps for step in camp]
        return super()._tally([[next((step for step in votes if "BAD" in step.output), votes[0])]], voters)


def team_of(kind, model, db):
    a, b, c, d = (Agent(name=name) for name in "abcd")
    members, protocol = {
        "sequential": ([a, b, c, d], "sequential"),
        "coordinate": ([a, b], "coordinate"),
        "hierarchical": ([a, b], Hierarchical(context="everything")),
        "debate": ([a, b, c], LastWord(rounds=1)),
        "nested": ([a, Team([b, c], name="inner", protocol="sequential"), d], "sequential"),
    }[kind]
    return Team(members, name="top", protocol=protocol, model=model, db=db)


def rows_of(kind, count):
    steps = STEPS[kind]
    return [
        {"id": str(number), "input": f"Case {number} {member.split('/')[-1]} {turn} .", "member": member, "step": step}
        for number in range(count)
        for member, turn, step in [steps[number % len(steps)]]
    ]


def is_good(run, target):
    return "BAD" not in run.content


class Script:
    """While `planting`, the step that the question names errs. Any other step errs at the rate of `noise`."""

    def __init__(self, seed=0):
        self.seed, self.planting, self.noise, self.asked = seed, True, 0, Counter()
        self.recorded_errors = set()

    async def __call__(self, request):
        text = "\n".join(message.content or "" for message in request.messages)
        who = request.messages[0].content.partition("\n")[0].removesuffix(".").split()[-1]
        number, culprit, turn = text.partition("Case ")[2].split()[:3]
        later = sum(message.role == "tool" for message in request.messages) > 0 or "Weigh the others" in text
        own_turn = text.count(" said ") if who == "supervisor" else int(later)
        self.asked[key := (number, who, own_turn)] += 1
        dice = random.Random(f"{self.seed} {key} {self.asked[key]}")
        errs = (self.planting and (who, own_turn) == (culprit, int(turn))) or dice.random() < self.noise
        if errs and self.planting:
            self.recorded_errors.add(key)
        word = f"{'BAD' if errs or 'BAD' in text else 'good'} {dice.randrange(10**9)}"
        if who == "supervisor":
            move = ["delegate", "delegate", "finish"][min(2, own_turn)]
            return {"reason": "", "action": move, "assignee": "ab"[own_turn % 2], "task": word}
        if who == "top" and not later:
            return [call("delegate_task_to_member", member_id=name, task=word) for name in "ab"]
        return f"{who} said {word}"
