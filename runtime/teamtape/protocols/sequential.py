from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from teamtape.protocols.context import check_members, feedback_in, member_name, rejection
from teamtape.protocols.failure import OnFailure, WithOnFailure
from teamtape.protocols.interface import Abort, Finish, Moves, Rejection, Roster, Route, View


@dataclass(frozen=True)
class Sequential(WithOnFailure):
    """Members work once each, in the order given, and the last work is the answer."""

    name = "sequential"

    on_failure: OnFailure = "abort"
    """`"abort"`, `"skip"` or a `Retry`, for all members or as a dict by member."""
    rework_to: str | None = None
    """The member that a rejection goes back to. Those after it work again too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rework_to is not None:
            self._keep(rework_to=member_name("Sequential: rework_to", self.rework_to))

    def decide(self, view: View) -> Moves:
        if not view.steps:
            return [self._ask(view, view.workers[0], reason="It is first in the order.")]
        last = view.steps[-1]
        failures = list(takewhile(lambda step: step.member == last.member and not step.ok, reversed(view.steps)))
        if failures and (move := self._after_failure(failures[::-1])):
            return move if isinstance(move, Abort) else [move]
        if (feedback := feedback_in(last)) is None:
            return self._next(view)
        if self.rework_to is None:
            return Finish(last.id, "The reviewer rejected the work, and there is no rework_to.")
        reason = "The reviewer rejected the work."
        return [self._ask(view, self.rework_to, feedback=feedback, new_round=True, reason=reason)]

    def _next(self, view: View) -> Moves:
        last, work, order = view.steps[-1], view.work, _order(view)
        after = f"{last.member} is done." if last.ok else f"{last.member} failed, and is skipped."
        worker = next(step.member for step in reversed(view.steps) if step.member != view.reviewer)
        for member in order[order.index(worker) + 1 + (last.member == view.reviewer) :]:
            if member != view.reviewer:
                return [self._ask(view, member, feedback=feedback_in(rejection(view)), reason=after)]
            if work and view.verdict is None:
                return [self._ask(view, member, reason=after)]
            if view.verdict and not view.verdict.approved:
                break  # The rework failed and was skipped, so the rejection stands.
        if work is None:
            return Abort(f"Every member failed. The last was {last.member}: {last.error}")
        return Finish(work.id, f"{after} Nobody is left.")

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, asks_reviewer=True)
        order = _order(roster)
        routes = [Route("at the start", order[0])]
        for member, following in pairwise([*order, "finish"]):
            routes.append(Route(f"{member} {'approves' if member == roster.reviewer else 'answers'}", following))
        if self.rework_to is not None:
            if roster.reviewer is None:
                raise self._error("rework_to needs a reviewer to reject work. Pass reviewer=.", "rework_to")
            what = "Sequential: rework_to takes a member before the reviewer, so it"
            check_members(what, [self.rework_to], order[: order.index(roster.reviewer)], "rework_to")
        if roster.reviewer is not None:
            then = f"{self.rework_to}, and those after it, in a new round" if self.rework_to else "end as rejected"
            routes.append(Rejection(f"{roster.reviewer} rejects", then))
        return (*routes, *self._failure_routes(roster, roster.members))


def _order(roster: Roster) -> tuple[str, ...]:
    """The reviewer has its place if there is work to judge by then, and in any case the last word."""
    order = roster.members[1:] if roster.members[0] == roster.reviewer else roster.members
    return order if roster.reviewer in (None, order[-1]) else (*order, roster.reviewer or "")
