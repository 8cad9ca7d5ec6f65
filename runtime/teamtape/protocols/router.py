from collections.abc import Sequence
from dataclasses import dataclass

from teamtape.protocols.delegation import DELEGATE, delegate_tool, delegation
from teamtape.protocols.failure import OnFailure, WithOnFailure
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Refuse, Roster, Route, View
from teamtape.schema.steps import SELF, Step


@dataclass(frozen=True)
class Router(WithOnFailure):
    """The leader picks one member, whose answer is the team's, word for word."""

    name = "route"

    on_failure: OnFailure = "abort"
    """As for `Sequential`. After a skip, the leader picks among the others."""
    must_route: bool = False
    """Whether the run aborts if the leader picks nobody. Otherwise its own reply, to a greeting say, is the answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flag("must_route")

    def decide(self, view: View) -> Moves:
        choice = next((step for step in reversed(view.steps) if step.member == SELF), None)
        if choice is None:
            return self._choose(view)
        if choice is view.steps[-1]:
            return self._follow(view, choice)
        attempts = [step for step in view.steps[choice.id + 1 :] if step.kind == "ask"]
        if not attempts:
            return self._choose(view)
        if attempts[-1].ok:
            return Finish(attempts[-1].id, f"The leader routed to {attempts[-1].member}.")
        move = self._after_failure(attempts)
        return [move] if isinstance(move, Ask) else move or self._choose(view)

    def _choose(self, view: View) -> Moves:
        if candidates := _untried(view):
            return [Ask(SELF, offers=[delegate_tool(candidates)], reason="The leader picks a member.")]
        return Abort(f"Every member failed. {_failures(view)}")

    def _follow(self, view: View, choice: Step) -> Moves:
        if choice.error is not None:
            return Abort(choice.error, "error")
        if not choice.moves:
            if self.must_route or _failures(view):
                return Abort(f"The leader picked no member. {_failures(view)}".strip())
            return Finish(choice.id, "The leader answered without routing.")
        moves: list[Ask | Refuse] = []
        for call in choice.moves:
            move = delegation(call, _untried(view))
            if isinstance(move, Refuse):
                moves.append(move)
            elif any(isinstance(earlier, Ask) for earlier in moves):
                moves.append(Refuse("Only one member may be picked.", answers=call.id))
            else:
                moves.append(self._in_context(view, move))
        return moves

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, needs_leader=True)
        return (
            Route("at the start, and after a member is skipped", "the leader"),
            Route("the leader delegates", f"the first named, of: {', '.join(roster.workers)}"),
            Route("the leader replies without calls", "abort" if self.must_route else "finish"),
            Route("the member answers", "finish"),
            *self._failure_routes(roster, roster.workers),
        )

    def instructions(self, roster: Roster) -> str:
        return f"Call {DELEGATE} once, for the one member best suited to the request. Its answer goes to the user."


def _untried(view: View) -> tuple[str, ...]:
    tried = {step.member for step in view.steps}
    return tuple(name for name in view.workers if name not in tried)


def _failures(view: View) -> str:
    errors = {step.member: step.error for step in view.steps if step.error is not None}
    return " ".join(f"{member} failed: {error}" for member, error in errors.items())
