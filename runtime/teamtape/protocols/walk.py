"""A run's way through a graph, one wave of parallel members at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from teamtape.protocols.edges import END, Edge, reachable
from teamtape.schema.steps import Step


class Wave(NamedTuple):
    reasons: dict[str, str]
    """Who runs, and why."""
    new_round: bool = False


class Walk:
    def __init__(self, edges: Sequence[Edge]) -> None:
        self.edges = edges
        self.answer: Step | None = None
        """The latest step to reach END."""
        self._taken: Counter[int] = Counter()
        self._waiting: dict[int, Step] = {}
        """The joins that a source has reached, each with the latest step to do so."""

    def catches(self, failed: Step) -> bool:
        """Whether an edge takes this failure on."""
        return any(self.edges[number].when == "failed" for number in self._open_to(failed))

    def after(self, steps: Sequence[Step]) -> Wave:
        """Follow the edges out of one wave's steps."""
        taken: dict[int, Step] = {}
        for step in steps:
            for number in self._chosen(step):
                (self._waiting if self.edges[number].is_join else taken)[number] = step
        running = [name for number in taken for name in self.edges[number].target]
        for number in self._complete_joins(running):
            taken[number] = self._waiting.pop(number)
        reasons: dict[str, str] = {}
        for number, step in taken.items():
            self._taken[number] += 1
            edge = self.edges[number]
            reasons |= {name: f"{edge.describe()}." for name in edge.target if name != END}
            if END in edge.target:
                self.answer = step
        if not reasons and self._waiting:
            return self.after(())
        return Wave(reasons, new_round=any(self.edges[number].max_times for number in taken))

    def _open_to(self, step: Step) -> list[int]:
        return [
            number
            for number, edge in enumerate(self.edges)
            if step.member in edge.source and self._taken[number] != edge.max_times and edge.holds(step)
        ]

    def _chosen(self, step: Step) -> list[int]:
        numbers = self._open_to(step)
        catching = [number for number in numbers if self.edges[number].when == "failed"]
        return catching or [number for number in numbers if self.edges[number].when != "otherwise"] or numbers

    def _complete_joins(self, running: Sequence[str]) -> list[int]:
        """A join waits for the sources that can still run, and not for a branch that was never taken."""
        complete = []
        for number in self._waiting:
            join = self.edges[number]
            later = [name for other in self._waiting if other != number for name in self.edges[other].target]
            avoiding = set(join.target) - set(join.source)
            if reachable(self.edges, [*running, *later], avoiding).isdisjoint(join.source):
                complete.append(number)
        # Joins in one loop can each wait for the other. Then the one reached first goes on.
        return complete if complete or any(name != END for name in running) else list(self._waiting)[:1]
