from collections.abc import Sequence
from dataclasses import dataclass

from teamtape.protocols.failure import OnFailure, WithOnFailure, too_few
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Roster, Route, View
from teamtape.schema.steps import SELF


@dataclass(frozen=True)
class Broadcast(WithOnFailure):
    """All members work in parallel, and the leader sums up. It is told which of them failed."""

    name = "broadcast"

    min_successes: int = 1
    """With fewer answers than this, the run aborts instead of summing up."""
    on_failure: OnFailure = "skip"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("min_successes", least=1)

    def decide(self, view: View) -> Moves:
        if not view.steps:
            return [self._ask(view, member, reason="Every member is asked.") for member in view.workers]
        if (last := view.steps[-1]).member == SELF:
            return Finish(last.id, "The leader summed up.") if last.ok else Abort(last.error or "", "error")
        attempts = {name: [step for step in view.steps if step.member == name] for name in view.workers}
        moves = [self._after_failure(steps) for steps in attempts.values() if steps and not steps[-1].ok]
        return (
            next((move for move in moves if isinstance(move, Abort)), None)
            or [move for move in moves if isinstance(move, Ask)]
            or too_few([steps[-1] for steps in attempts.values() if steps], self.min_successes)
            or [Ask(SELF, reason="The members are done.")]
        )

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, needs_leader=True)

        if self._has_context():
            self._warn("context has no effect, since all members work at once, before there is any output.")
        if self.min_successes > (most := len(roster.workers)):
            raise self._error(f"min_successes is {self.min_successes}, but only {most} can answer.", "min_successes")
        return (
            Route("at the start", f"in parallel: {', '.join(roster.workers)}"),
            *self._failure_routes(roster, roster.workers),
            Route(f"at least {self.min_successes} answered", "the leader sums up, then finish"),
            Route("fewer answered", "abort"),
        )

    def instructions(self, roster: Roster) -> str:
        return (
            "Every member is given the request. Answer the user from their results, and delegate nothing more. "
            "If a member failed, say so; do not guess."
        )
