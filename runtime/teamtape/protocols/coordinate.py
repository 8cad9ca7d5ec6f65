from collections.abc import Sequence
from dataclasses import dataclass

from teamtape.protocols.context import BuiltIn
from teamtape.protocols.delegation import DELEGATE, delegate_tool, delegation
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Roster, Route, View
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import SELF


@dataclass(frozen=True)
class Coordinate(BuiltIn):
    """The leader delegates as often as it likes, and its first reply without calls is the answer."""

    name = "coordinate"

    def decide(self, view: View) -> Moves:
        last = view.steps[-1] if view.steps else None
        if last is None or last.member != SELF:
            return [Ask(SELF, offers=[delegate_tool(view.workers)] if view.workers else ())]
        if last.error is not None:
            return Abort(last.error, "error")
        if last.moves:
            moves = [delegation(move, view.workers) for move in last.moves]
            return [self._in_context(view, move) if isinstance(move, Ask) else move for move in moves]
        return Finish(last.id)

    def check(self, roster: Roster) -> Sequence[Route]:
        if not roster.has_model:
            raise ConfigurationError("The coordinate protocol needs a leader. Pass model=, or choose another protocol.")
        self._check_context(roster)
        return (
            Route("at the start, and after members answer or fail", "the leader"),
            Route("the leader delegates", f"those named, in parallel, of: {', '.join(roster.workers)}"),
            Route("the leader replies without calls", "finish"),
        )

    def instructions(self, roster: Roster) -> str:
        if not roster.workers:
            return ""
        return (
            f"Use {DELEGATE} to give members the work that suits them. Calls in one reply run in parallel. "
            "Once you have what you need, answer the user yourself. If a member failed, say so; do not guess."
        )
