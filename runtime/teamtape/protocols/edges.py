"""The edges of the graph protocol."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from teamtape.protocols.settings import Settings, member_names, one_of, whole_number
from teamtape.schema.base import as_text
from teamtape.schema.errors import ConfigurationError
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
            self._keep(max_times=whole_number("Edge", "max_times", self.max_times, least=1))
        if self.is_join and (self.when or self.contains):
            raise ConfigurationError(f"The join of {', '.join(self.source)} cannot have a condition.")
        if self.when == "failed" and END in self.target:
            raise ConfigurationError(
                "A failure is no answer, so an edge with when='failed' cannot lead to END.", option="when"
            )
        if self.when == "failed" and self.contains:
            self._warn("an edge with when='failed' and contains= is never taken, since a failure has no output.")

    @property
    def is_join(self) -> bool:
        return len(self.source) > 1

    def holds(self, step: Step) -> bool:
        """A step that failed and is skipped passes only along edges that ask nothing of its output."""
        if self.contains and not (step.ok and self.contains.casefold() in as_text(step.output).casefold()):
            return False
        if callable(self.when):
            return step.ok and bool(self.when(step))
        if self.when in ("approved", "rejected"):
            return step.verdict is not None and step.verdict.approved == (self.when == "approved")
        return self.when != "failed" or not step.ok

    def describe(self) -> str:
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
    found: set[str] = set()
    waiting = [member]
    while waiting:
        name = waiting.pop()
        new = {source for edge in edges if name in edge.target for source in edge.source} - found
        found |= new
        waiting += new
    return found
