"""The tasks protocol, and its board, which is rebuilt from a run's steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ConfigDict, Field, ValidationError

from teamtape.protocols.context import BuiltIn, cycle_in
from teamtape.protocols.delegation import task_for
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Refuse, Roster, Route, View
from teamtape.schema.base import Record
from teamtape.schema.chat import ToolSpec
from teamtape.schema.steps import SELF, Move, Step


class Task(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    member_id: str
    task: str
    depends_on: tuple[str, ...] | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return self.depends_on or ()


class _Plan(Record):
    tasks: tuple[Task, ...] = Field(min_length=1)


class _BadPlan(Exception):
    pass


@dataclass
class Board:
    workers: Sequence[str]
    tasks: dict[str, Task] = field(default_factory=dict)
    results: dict[str, Step] = field(default_factory=dict)
    plan: str | None = None
    """The id of the latest move that was accepted."""
    refusals: list[Refuse] = field(default_factory=list)
    """For the moves of the leader's latest reply."""
    replanned: bool = False
    """Whether that reply changed the board after a failure."""
    stalls: int = 0
    """How many times the leader has planned since a task last succeeded."""

    @classmethod
    def of(cls, view: View) -> "Board":
        board, started = cls(view.workers), list[Task]()
        for step in view.steps:
            if step.member == SELF and step.moves:
                board._hear(step.moves)
            elif step.member in view.workers:
                # Ready tasks are asked together and in order, which is how a step is matched with its task.
                started = started or board.ready()
                board.results[started.pop(0).id] = step
                board.stalls = 0 if step.ok else board.stalls
        return board

    def ready(self) -> list[Task]:
        return _ready(self.tasks, self.results)

    def unfinished(self) -> str:
        """A line for each task that failed or waits."""
        lines = []
        for task in self.tasks.values():
            if (result := self.results.get(task.id)) is None:
                missing = [name for name in task.needs if not _done(self.results, name)]
                lines.append(f"Task {task.id!r} waits for {', '.join(map(repr, missing))}.")
            elif not result.ok:
                lines.append(f"Task {task.id!r} failed: {result.error}")
        return "\n".join(lines)

    def _hear(self, moves: Sequence[Move]) -> None:
        self.refusals, self.stalls = [], self.stalls + 1
        self.replanned = any(not result.ok for result in self.results.values())
        for move in moves:
            try:
                self._add(_read(move))
                self.plan = move.id
            except _BadPlan as fault:
                self.refusals.append(Refuse(f"{fault} The board is unchanged.", answers=move.id))

    def _add(self, added: Mapping[str, Task]) -> None:
        """All of them or none. One with the id of a task that failed or waits takes its place."""
        tasks = self.tasks | dict(added)
        results = {name: result for name, result in self.results.items() if name not in added}
        for task in added.values():
            if task.member_id not in self.workers:
                raise _BadPlan(f"There is no member {task.member_id!r}. The members are: {', '.join(self.workers)}.")
            if _done(self.results, task.id):
                raise _BadPlan(f"Task {task.id!r} is done. Give a new task a new id.")
            if unknown := [name for name in task.needs if name not in tasks]:
                raise _BadPlan(f"Task {task.id!r} depends on {unknown[0]!r}, which is no task.")
        if cycle := cycle_in({task.id: task.needs for task in tasks.values()}):
            raise _BadPlan(f"The tasks form a cycle: {cycle}.")
        if not _ready(tasks, results):
            raise _BadPlan("None of these tasks could start, since they wait for one that failed.")
        self.tasks, self.results = tasks, results


def _read(move: Move) -> dict[str, Task]:
    try:
        tasks = _Plan.model_validate(move.arguments).tasks
    except ValidationError as error:
        fault = error.errors()[0]
        raise _BadPlan(f"The plan is malformed at {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    by_id = {task.id: task for task in tasks}
    if len(by_id) < len(tasks):
        raise _BadPlan("Two tasks have the same id.")
    return by_id


def _done(results: Mapping[str, Step], name: str) -> bool:
    return name in results and results[name].ok


def _ready(tasks: Mapping[str, Task], results: Mapping[str, Step]) -> list[Task]:
    waiting = (task for task in tasks.values() if task.id not in results)
    return [task for task in waiting if all(_done(results, name) for name in task.needs)]


PLAN = "plan_tasks"


@dataclass(frozen=True)
class Tasks(BuiltIn):
    """The leader keeps a board of tasks with dependencies. Ready ones run in parallel, and it replans on failure."""

    name = "tasks"

    max_stalls: int = 3
    """The run aborts after this many plans in a row that got no task done."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("max_stalls", least=1)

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
            **task_for(members),
            "depends_on": {"type": "array", "items": {"type": "string"}, "description": "The ids of tasks it needs."},
        },
        "required": ["id", "member_id", "task"],
    }
    return ToolSpec(
        name=PLAN,
        description="Add tasks to the board, and get their results.",
        parameters={"type": "object", "properties": {"tasks": {"type": "array", "items": task}}, "required": ["tasks"]},
    )
