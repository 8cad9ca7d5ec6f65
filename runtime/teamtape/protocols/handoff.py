from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from teamtape.protocols.context import BuiltIn, check_members, member_name, member_names
from teamtape.protocols.delegation import task_for
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Refuse, Roster, Route, View
from teamtape.schema.base import as_text
from teamtape.schema.chat import ToolSpec
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import Step

TRANSFER = "transfer_to_member"


@dataclass(frozen=True)
class Handoff(BuiltIn):
    """The active member answers, or passes control on. The next turn starts with the member that answered."""

    name = "handoff"

    edges: Mapping[str, str | Sequence[str]] | None = None
    """Whom each member may pass to. Without it, anyone may pass to anyone else."""
    start: str | None = None
    """Who is active in a session's first turn. Without it, the first member."""
    max_repeats: int = 2
    """How often one member may pass to one other in a run, or be refused. Once more is ping-pong, and aborts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("max_repeats", least=1)
        if self.start is not None:
            self._keep(start=member_name("Handoff: start", self.start))
        if self.edges is not None:
            if not isinstance(self.edges, Mapping):
                raise ConfigurationError(f"Handoff: edges must be a dict of lists of members, and is {self.edges!r}.")
            what = "Each part of Handoff's edges"
            self._keep(edges={member_name(what, key): member_names(what, to) for key, to in self.edges.items()})

    def decide(self, view: View) -> Moves:
        if not view.steps:
            if view.previous is not None and view.previous in view.workers:
                return [self._activate(view, view.previous, reason="It answered the turn before.")]
            return [self._activate(view, self.start or view.workers[0], reason="It starts.")]
        last = view.steps[-1]
        if last.kind == "refuse":
            refused = view.steps[-2]
            feedback, reason = last.reason, "Its transfer was refused."
            return [self._activate(view, refused.member or "", refused.task, feedback=feedback, reason=reason)]
        if last.error is not None:
            return Abort(f"{last.member} failed: {last.error}")
        return self._transfer(view, last) if last.moves else Finish(last.id, f"{last.member} answered.")

    def _transfer(self, view: View, step: Step) -> Moves:
        source, target = step.member or "", _target(step)
        allowed = self._targets(view, source)
        tried = [_target(each) for each in view.steps if each.member == source and each.moves]
        if target not in allowed:
            if sum(name not in allowed for name in tried) > self.max_repeats:
                return Abort(f"{source} keeps passing to members that it may not, such as {target!r}.")
            return [Refuse(f"You cannot pass to {target!r}. Answer, or pass to one of: {', '.join(allowed)}.")]
        if tried.count(target) > self.max_repeats:
            path = " > ".join([*(each.member for each in view.steps if each.member), target])
            return Abort(f"Ping-pong: {source} passes to {target} more than {self.max_repeats} times ({path}).")
        task = as_text(step.moves[0].arguments.get("task") or "")
        return [self._activate(view, target, task, reason=f"{source} passed control.", decided_by=source)]

    def _activate(self, view: View, member: str, task: str = "", **ask: Any) -> Ask:
        targets = self._targets(view, member)
        return self._ask(view, member, task, offers=[_transfer_tool(view, targets)] if targets else (), **ask)

    def _targets(self, roster: Roster, member: str) -> tuple[str, ...]:
        if self.edges is None:
            return tuple(name for name in roster.workers if name != member)
        return tuple(self.edges.get(member, ()))

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster)
        start = self.start or roster.workers[0]
        check_members("Handoff: start", [start], roster.workers, "start")
        for source, targets in (self.edges or {}).items():
            check_members("Handoff: edges", [source, *targets], roster.workers, "edges")
            if source in targets:
                raise ConfigurationError(f"Handoff: {source} cannot pass to itself.", option="edges")
        reached = [start]
        for name in reached:
            reached += [target for target in self._targets(roster, name) if target not in reached]
        if unreached := [name for name in roster.workers if name not in reached]:
            self._warn(f"no edges lead from {start} to {', '.join(unreached)}, so a new session never gets there.")
        targets_of = {name: ", ".join(self._targets(roster, name)) for name in roster.workers}
        return (
            Route("at the start", f"the member that answered the turn before, or else {start}"),
            *(Route(f"{name} passes", f"the one named, of: {to}") for name, to in targets_of.items() if to),
            Route("the active member answers", "finish"),
            Route(f"it fails, or makes one transfer more than {self.max_repeats} times", "abort"),
        )


def _target(step: Step) -> str:
    """Control goes to one member, so of several transfers in one reply the first counts."""
    return as_text(step.moves[0].arguments.get("member_id"))


def _transfer_tool(roster: Roster, targets: Sequence[str]) -> ToolSpec:
    listed = "\n".join(f"- {name}: {roster.roles.get(name, '')}".removesuffix(": ") for name in targets)
    properties = task_for(targets, "What that member needs to know and do.")
    return ToolSpec(
        name=TRANSFER,
        description=f"Pass the conversation to a member better suited to it, instead of answering:\n{listed}",
        parameters={"type": "object", "properties": properties, "required": ["member_id"]},
    )
