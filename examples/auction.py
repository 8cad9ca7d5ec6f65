"""A protocol of your own: members bid for the job, and an award rule picks one. It needs no key.

Bids are real asks, so they count against the run's limits. If the winner fails, the runner-up takes over.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel, Field

from teamtape import Agent, ModelError, Team
from teamtape.protocols import Abort, Ask, Finish, Moves, Roster, Route, View
from teamtape.testing import ScriptedModel

CALL_FOR_BIDS = "Do not do the job yet. Bid for it: how sure are you that you can do it, and at what price?"


class Bid(BaseModel):
    confidence: float = Field(ge=0, le=1, description="0 declines the job.")
    price: float = Field(gt=0)


def value_for_money(bid: Bid) -> float:
    return bid.confidence / bid.price


@dataclass(frozen=True)
class Auction:
    award: Callable[[Bid], float] = value_for_money
    """The highest score wins, and of equal ones the member listed first."""

    def decide(self, view: View) -> Moves:
        if not view.steps:
            return [Ask(name, CALL_FOR_BIDS, schema=Bid, reason="Everyone may bid.") for name in view.workers]
        bidding, attempts = view.steps[: len(view.workers)], view.steps[len(view.workers) :]
        if attempts and attempts[-1].ok:
            return Finish(attempts[-1], f"{attempts[-1].member} did the job.")
        bids = {step.member: Bid.model_validate(step.output) for step in bidding if step.ok}
        ranking = sorted((name for name in bids if bids[name].confidence), key=lambda name: -self.award(bids[name]))
        if len(attempts) == len(ranking):
            failures = "".join(f" {step.member} failed: {step.error}" for step in view.steps if step.error)
            return Abort(f"No bidder is left.{failures}")
        winner = ranking[len(attempts)]
        return [Ask(winner, reason=f"It has the best bid left: {bids[winner]}.")]

    def check(self, roster: Roster) -> list[Route]:
        return [
            Route("at the start", f"bids, in parallel, from: {', '.join(roster.workers)}"),
            Route("the bids are in, or the winner fails", "the best bidder left; abort if there is none"),
            Route("the winner answers", "finish"),
        ]


def translator(name: str, bid: Bid, work: str | ModelError) -> Agent:
    return Agent(name=name, model=ScriptedModel(lambda request: bid if request.output_schema else work))


def main() -> None:
    members = [
        translator("agency", Bid(confidence=0.99, price=9), "Bonjour à toutes et à tous"),
        translator("student", Bid(confidence=0.6, price=1), ModelError("The student is away.")),
        translator("freelancer", Bid(confidence=0.9, price=3), "Bonjour tout le monde"),
    ]
    run = Team(name="market", members=members, protocol=Auction()).run("Put 'Hello, everyone' into French.")
    for step in run.steps[:-1]:
        print(f"{step.member}: {step.error or step.output}")
    print(f"answer: {run.content} ({run.metrics.model_calls} model calls)")


if __name__ == "__main__":
    main()
