"""The board of the tasks protocol, rebuilt from a run's steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ConfigDict, Field, ValidationError

from teamtape.protocols.cycles import cycle_in
from teamtape.protocols.interface import Refuse, View
from teamtape.schema.base import Record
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
