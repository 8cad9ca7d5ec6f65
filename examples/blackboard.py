"""A protocol of your own: members add to a shared board when their condition holds. It needs no key.

It ends when the goal holds, or when nobody can add anything. Budgets, recovery, review, regenerate and
rerun come from the engine.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from teamtape import Brief, ConfigurationError, Team
from teamtape.protocols import Abort, Ask, Finish, Moves, Roster, Route, View

Board = Mapping[str, Any]
"""Each member's latest entry, by its name."""


@dataclass(frozen=True)
class Blackboard:
    conditions: Mapping[str, Callable[[Board], bool]]
    goal: Callable[[Board], bool]

    def decide(self, view: View) -> Moves:
        entries = view.latest(*view.workers)
        board = _board(view, entries)
        if view.work and self.goal(board):
            return Finish(view.work, "The goal holds.")
        asks = [
            Ask(name, "Add what you can to the board.", sees=entries, reason="Its condition holds.")
            for name, condition in self.conditions.items()
            if condition(board) and _has_news(view, name, board)
        ]
        failures = "".join(f" {step.member} failed: {step.error}" for step in view.steps if step.error)
        return asks or Abort(f"The goal does not hold, and nobody can add anything.{failures}")

    def check(self, roster: Roster) -> list[Route]:
        if set(self.conditions) != set(roster.workers):
            raise ConfigurationError(f"A blackboard needs one condition for each of: {', '.join(roster.workers)}.")
        return [
            Route("the goal holds", "finish"),
            Route("members' conditions hold, and the board has changed for them", "those members, in parallel"),
            Route("nobody can add anything", "abort"),
        ]


def _board(view: View, entries: tuple[int, ...]) -> Board:
    return {view.steps[number].member: view.steps[number].output for number in entries}


def _has_news(view: View, name: str, board: Board) -> bool:
    """A member is asked again only once someone else's entry has changed."""
    asked = [step for step in view.steps if step.member == name]
    if not asked:
        return True
    seen = _board(view, asked[-1].sees)
    return any(seen.get(author) != entry for author, entry in board.items() if author != name)


def logs(brief: Brief) -> str:
    return "errors began at 14:02"


def deploys(brief: Brief) -> str:
    return "version 7 went out at 14:01"


def diagnosis(brief: Brief) -> str:
    return f"Roll back: {brief.outputs['deploys']}, and {brief.outputs['logs']}."


def main() -> None:
    protocol = Blackboard(
        conditions={
            "logs": lambda board: "logs" not in board,
            "deploys": lambda board: "deploys" not in board,
            "diagnosis": lambda board: "logs" in board and "deploys" in board,
        },
        goal=lambda board: "diagnosis" in board,
    )
    run = Team(name="on-call", members=[diagnosis, logs, deploys], protocol=protocol).run("Why is the shop down?")
    for step in run.steps:
        print(f"{step.member or 'stop'}: {step.output if step.member else step.reason}")


if __name__ == "__main__":
    main()
