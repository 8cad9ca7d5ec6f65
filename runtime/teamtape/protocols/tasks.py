from collections.abc import Sequence
from dataclasses import dataclass

from teamtape.protocols.board import Board, Task
from teamtape.protocols.context import BuiltIn
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Roster, Route, View
from teamtape.protocols.settings import whole_number
from teamtape.schema.chat import ToolSpec
from teamtape.schema.steps import SELF

PLAN = "plan_tasks"


@dataclass(frozen=True)
class Tasks(BuiltIn):
    """The leader keeps a board of tasks with dependencies. Ready ones run in parallel, and it replans on failure."""

    name = "tasks"

    max_stalls: int = 3
    """The run aborts after this many plans in a row that got no task done."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(max_stalls=whole_number("Tasks", "max_stalls", self.max_stalls, least=1))

    def decide(self, view: View) -> Moves:
        board, last = Board.of(view), view.steps[-1] if view.steps else None
        if last and last.member == SELF:
            if last.error is not None:
                return Abort(last.error, "error")
            if not last.moves:
                return Finish(last.id, f"The leader answered. {board.unfinished()}".strip())
            return [*board.refusals, *(self._start(view, board, task, board.replanned) for task in board.ready())]
        if ready := board.ready():
            return [self._start(view, board, task, new_round=False) for task in ready]
        trouble = board.unfinished()
        if board.stalls >= self.max_stalls:
            cause = "\n".join(filter(None, [trouble, *(refusal.reason for refusal in board.refusals)]))
            return Abort(f"The board has stopped moving: {board.stalls} plans in a row got no task done.\n{cause}")
        advice = f"{trouble}\nReplace what failed with {PLAN}, or answer and say what could not be done."
        reason = "No task is ready."
        return [Ask(SELF, feedback=advice if trouble else None, offers=[_plan_tool(view.workers)], reason=reason)]

    def _start(self, view: View, board: Board, task: Task, new_round: bool) -> Ask:
        return self._ask(
            view,
            task.member_id,
            task.task,
            sees=[board.results[name].id for name in task.needs],
            answers=board.plan,
            new_round=new_round,
            reason=f"Task {task.id!r} is ready.",
            decided_by=SELF,
        )

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, needs_leader=True)
        return (
            Route("at the start, and when no task is ready", "the leader"),
            Route("tasks are ready", f"their members, in parallel, of: {', '.join(roster.workers)}"),
            Route("a task fails", "the tasks that do not need it, then the leader"),
            Route("a plan has a cycle, or names an unknown member or task", "the leader, which is told why"),
            Route(f"{self.max_stalls} plans in a row get no task done", "abort"),
            Route("the leader replies without calls", "finish"),
        )

    def instructions(self, roster: Roster) -> str:
        return (
            f"Break the request into tasks for the members, and put them on the board with {PLAN}. A task starts "
            "once those it depends on are done, and is shown their results. To replace a task that failed, plan it "
            "again under the same id. Once you have what you need, answer the user yourself. If a task could not be "
            "done, say so; do not guess."
        )


def _plan_tool(members: Sequence[str]) -> ToolSpec:
    task = {
        "type": "object",
        "properties": {
            "id": {"type": "string", "description": "A short name for the task."},
            "member_id": {"type": "string", "enum": list(members)},
            "task": {"type": "string", "description": "What the member should do."},
            "depends_on": {"type": "array", "items": {"type": "string"}, "description": "The ids of tasks it needs."},
        },
        "required": ["id", "member_id", "task"],
    }
    return ToolSpec(
        name=PLAN,
        description="Add tasks to the board, and get their results.",
        parameters={"type": "object", "properties": {"tasks": {"type": "array", "items": task}}, "required": ["tasks"]},
    )
