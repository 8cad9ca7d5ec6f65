"""The graph protocol: a run goes along the edges, one wave of parallel members at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from teamtape.protocols.context import (
    Settings,
    check_members,
    cycle_in,
    feedback_in,
    member_names,
    one_of,
    rejection,
    standing,
)
from teamtape.protocols.failure import OnFailure, WithOnFailure
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Rejection, Roster, Route, View
from teamtape.schema.base import as_text
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.steps import Step

END = "end"
"""The target of an edge that leads to the answer."""

_CONDITIONS = {
    "approved": "approves",
    "rejected": "rejects",
    "failed": "fails",
    "otherwise": "answers, and no other edge is taken",
}


@dataclass(frozen=True)
class Edge(Settings):
    """After `source` comes `target`. Several targets run in parallel, and several sources are a join."""

    source: str | Sequence[str]
    target: str | Sequence[str]
    when: str | Callable[[Step], bool] | None = None
    """`"approved"`, `"rejected"`, `"failed"`, `"otherwise"`, or a pure function of the source's answered step."""
    contains: str | None = None
    """Text that the source's output must hold, in any letter case."""
    max_times: int | None = None
    """How often a run may take it. Every loop needs an edge with this bound, and taking one opens a round."""

    def __post_init__(self) -> None:
        self._keep(source=member_names("Edge: source", self.source))
        targets = member_names("Edge: target", self.target)
        self._keep(target=tuple(END if name.lower() == END else name for name in targets))
        if not (self.source and self.target):
            raise ConfigurationError("An edge needs a source and a target.")
        if self.when is not None and not callable(self.when):
            self._keep(when=one_of("Edge: when, unless it is a function,", self.when, list(_CONDITIONS), "when"))
        if not isinstance(self.contains, str | None):
            raise ConfigurationError(f"Edge: contains must be text, and is {self.contains!r}.")
        if self.max_times is not None:
            self._count("max_times", least=1)
        if self.is_join and (self.when or self.contains):
            raise ConfigurationError(f"The join of {', '.join(self.source)} cannot have a condition.")
        if self.when == "failed" and END in self.target:
            raise self._error("A failure is no answer, so an edge with when='failed' cannot lead to END.", "when")
        if self.when == "failed" and self.contains:
            self._warn("an edge with when='failed' and contains= is never taken, since a failure has no output.")

    @property
    def is_join(self) -> bool:
        """Whether it has several sources."""
        return len(self.source) > 1

    def holds(self, step: Step) -> bool:
        """Whether the source's step meets the condition. A failed step meets no condition on its output."""
        if self.contains and not (step.ok and self.contains.casefold() in as_text(step.output).casefold()):
            return False
        if callable(self.when):
            return step.ok and bool(self.when(step))
        if self.when in ("approved", "rejected"):
            return step.verdict is not None and step.verdict.approved == (self.when == "approved")
        return self.when != "failed" or not step.ok

    def describe(self) -> str:
        """When this edge is taken, in words."""
        if self.is_join:
            return f"{' and '.join(self.source)} are done"
        if callable(self.when):
            happens = f"answers, and {getattr(self.when, '__name__', 'its condition')} holds"
        else:
            happens = _CONDITIONS.get(self.when or "", "answers")
        return f"{self.source[0]} {happens}" + (f" with {self.contains!r}" if self.contains else "")


def as_edge(given: object) -> Edge:
    if isinstance(given, Edge):
        return given
    if isinstance(given, Mapping):
        named = {{"from": "source", "to": "target"}.get(key, str(key)): value for key, value in given.items()}
        return Edge(**{"source": (), "target": (), **named})
    if isinstance(given, list | tuple) and len(given) == 2:
        return Edge(*given)
    raise ConfigurationError(f"An edge is an Edge, a dict of its keywords or a (source, target) pair, not {given!r}.")


def reachable(edges: Sequence[Edge], starts: Iterable[str], avoiding: Collection[str] = ()) -> set[str]:
    """The starts, and whatever can follow them."""
    found: set[str] = set()
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) not in found and name not in avoiding:
            found.add(name)
            waiting += [target for edge in edges if name in edge.source for target in edge.target]
    return found


def upstream(edges: Sequence[Edge], member: str) -> set[str]:
    """The members that it can follow. In a loop, that includes itself."""
    found = [member]
    for name in found:
        found += {source for edge in edges if name in edge.target for source in edge.source}.difference(found[1:])
    return set(found[1:])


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


@dataclass(frozen=True)
class Graph(WithOnFailure):
    """Members run along the edges given, and the last output to reach END is the answer."""

    name = "graph"

    edges: Sequence[Edge | Any] = ()
    """Each is an `Edge`, a dict of its keywords, or a `(source, target)` pair."""
    start: str | Sequence[str] | None = None
    """Who runs first. Without it, the source of the first edge."""
    on_failure: OnFailure = "abort"
    """As for `Sequential`. After any retries, an edge with `when="failed"` comes before aborting or skipping."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.edges, list | tuple) or not self.edges:
            advice = Advice('Graph([("a", "b"), ("b", END)]).', "protocol: {name: graph, edges: [[a, b], [b, end]]}.")
            raise ConfigurationError("The graph protocol needs a list of edges, as in", advice=advice)
        self._keep(edges=tuple(map(as_edge, self.edges)))
        self._keep(start=member_names("Graph: start", self.start or self.edges[0].source))

    def decide(self, view: View) -> Moves:
        walk, wave, done = Walk(self.edges), Wave(dict.fromkeys(self.start or (), "It starts.")), 0
        while wave.reasons:
            if done == len(view.steps):
                return self._begin(view, wave)
            attempts: dict[str, list[Step]] = {name: [] for name in wave.reasons}
            asked = list(attempts)
            while asked:
                batch, done = view.steps[done : done + len(asked)], done + len(asked)
                if [step.member for step in batch] != asked:
                    return Abort("The steps do not fit the graph. It changed, or a condition is not pure.", "error")
                for name, step in zip(asked, batch, strict=True):
                    attempts[name].append(step)
                retries = self._retries(walk, [attempts[name] for name in asked])
                if isinstance(retries, Abort) or (retries and done == len(view.steps)):
                    return retries
                asked = [retry.who for retry in retries]
            wave = walk.after([steps[-1] for steps in attempts.values()])
        return _outcome(view, walk.answer)

    def _begin(self, view: View, wave: Wave) -> Moves:
        if view.reviewer in wave.reasons and view.work is None:
            return Abort(f"There is no work for {view.reviewer} to review, since every member before it failed.")
        return [
            self._ask(
                view,
                name,
                sees=standing(view.steps, upstream(self.edges, name)),
                feedback=None if name == view.reviewer else feedback_in(rejection(view)),
                new_round=wave.new_round,
                reason=reason,
            )
            for name, reason in wave.reasons.items()
        ]

    def _retries(self, walk: Walk, attempts: Sequence[Sequence[Step]]) -> list[Ask] | Abort:
        retries = []
        for steps in attempts:
            if not (last := steps[-1]).ok:
                move = self._after_failure(steps)
                if isinstance(move, Ask):
                    retries.append(move)
                elif move and not walk.catches(last):
                    return move
        return retries

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, asks_reviewer=True)
        self._check_names(roster)
        self._check_shape(roster)
        reached = reachable(self.edges, self.start or ())

        routes = [Route("at the start", ", ".join(self.start or ()))]
        for edge in self.edges:
            then = ", ".join("finish" if name == END else name for name in edge.target)
            bound = f", in a new round, at most {edge.max_times} times" if edge.max_times else ""
            routes.append((Rejection if edge.when == "rejected" else Route)(edge.describe(), then + bound))
        return (*routes, *self._failure_routes(roster, [name for name in roster.members if name in reached]))

    def _check_names(self, roster: Roster) -> None:
        if any(name.lower() == END for name in roster.members):
            raise ConfigurationError(f"In a graph, {END!r} is where the edges end. Give that member another name.")
        check_members("Graph: start", self.start or (), roster.workers, "start")
        for edge in self.edges:
            check_members("An edge's source", edge.source, roster.members, "edges")
            check_members("An edge's target", edge.target, (*roster.members, END), "edges")
            if edge.when in ("approved", "rejected") and edge.source[0] != roster.reviewer:
                raise ConfigurationError(f"when={edge.when!r} needs the team's reviewer, and {edge.source[0]} is not.")

    def _check_shape(self, roster: Roster) -> None:
        # A reviewer may be left out, since the engine asks it about unreviewed work.
        named = {name for edge in self.edges for name in (*edge.source, *edge.target)}
        members = [name for name in roster.members if name != roster.reviewer or name in named]
        reached, ending = reachable(self.edges, self.start or ()), upstream(self.edges, END)
        refusal, start = partial(ConfigurationError, option="edges"), ", ".join(self.start or ())
        if unreachable := [name for name in members if name not in reached]:
            raise refusal(f"The graph cannot reach {', '.join(unreachable)} from {start}. Add an edge.")
        if stuck := [name for name in members if name not in ending]:
            raise refusal(f"The graph has a dead end: no edges lead from {', '.join(stuck)} to END.")
        unbounded = [edge for edge in self.edges if edge.max_times is None]
        before = {name: [each for edge in unbounded if name in edge.target for each in edge.source] for name in members}
        if cycle := cycle_in(before):
            raise refusal(f"The loop {cycle} has no bound. Give one of its edges max_times=.")


def _outcome(view: View, answer: Step | None) -> Moves:
    """Nobody is left to run."""
    last = view.steps[-1]
    if feedback_in(last):
        return Finish(last.id, "The reviewer rejected the work, and no edge leads back.")
    if answer is None:
        failure = "" if last.ok else f" It failed: {last.error}"
        return Abort(f"The run stopped short of END: no edge out of {last.member} holds.{failure}")
    if answer.ok:
        return Finish(answer.id, f"{answer.member} reached the end.")
    if view.work is None:
        return Abort(f"Every member failed. The last was {answer.member}: {answer.error}")
    return Finish(view.work.id, f"{answer.member} failed, and is skipped.")
