"""What a launch review would ask of a team, and the options that can have no effect. It needs no key, call or Ray."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from teamtape.engine.spec import SpecTree, with_fallbacks
from teamtape.protocols.graph import Graph
from teamtape.protocols.handoff import Handoff
from teamtape.protocols.hierarchical import Hierarchical
from teamtape.protocols.interface import Rejection, Roster, Route
from teamtape.protocols.registry import BUILT_IN, protocol_name
from teamtape.protocols.sequential import Sequential
from teamtape.protocols.tasks import Tasks
from teamtape.schema.base import Record
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import RunKind, read_definition
from teamtape.schema.limits import Caps, looser, tightened
from teamtape.schema.messages import Command, ForkCommand, Resume
from teamtape.schema.outputs import RunOutput
from teamtape.schema.steps import SELF, SUPERVISOR
from teamtape.stores.db import location_of
from teamtape.team.options import Configured, Options, is_team, member_name
from teamtape.team.specs import Inherited, spec_tree_of
from teamtape.terminal import columns, counted, safe


class ToolReport(Record):
    member: str
    """The path from the top team, such as `desk/researcher`."""
    name: str
    idempotent: bool
    permission: str | None
    requires_confirmation: bool
    external_execution: bool
    retried_blindly: bool
    """It is not idempotent, and `on_unknown_outcome="retry"` runs it again after a crash all the same."""

    @property
    def lacks(self) -> list[str]:
        has = {
            "idempotency": self.idempotent,
            "a permission": self.permission is not None,
            "a confirmation": self.requires_confirmation or self.external_execution,
        }
        return [safeguard for safeguard, present in has.items() if not present]


class ProtocolReport(Record):
    name: str
    routes: list[Route]
    """Who acts next in each state. Empty if the protocol has no `check`."""
    rejections: str | None
    """Where rejected work goes, or None without a reviewer."""


class MemberReport(Record):
    name: str
    kind: RunKind
    model: str | None
    protocol: ProtocolReport | None
    reviewer: str | None
    require_reviewer_approval: bool
    limits: Caps
    """Those that bind it, its teams' included. A missing name means no limit."""
    worst_case_model_calls: int | None
    """With its members' calls and all retries. None if nothing bounds it."""
    worst_case_tool_calls: int | None
    members: list["MemberReport"]


class Report(MemberReport):
    """Print it, or assert on its fields in a test."""

    allowed_protocols: dict[str, ProtocolReport]
    durable: bool
    db: str | None
    tools: list[ToolReport]
    warnings: list[str]

    def __str__(self) -> str:
        lines = [*_member_lines(self, None)]
        for name, protocol in self.allowed_protocols.items():
            lines += ["", f"A request may choose {name!r}: {protocol.name}", *_indented(_protocol_lines(protocol))]
        tools = "Tools (one that only reads needs no safeguard):" if self.tools else "Tools: none"
        lines += ["", f"Log: durable, in {self.db}" if self.durable else "Log: temporary, not durable"]
        lines += ["", tools, *_indented(columns(map(_tool_row, self.tools)))]
        if self.warnings:
            lines += ["", "Warnings:", *_indented(f"- {warning}" for warning in self.warnings)]
        return safe("\n".join(lines))


def _member_lines(member: MemberReport, team: MemberReport | None) -> Iterator[str]:
    facts = [member.kind, member.protocol.name if member.protocol else None, member.model and f"model {member.model}"]
    if team and member.name == team.reviewer:
        facts.append("reviewer, whose approval is required" if team.require_reviewer_approval else "reviewer")
    yield f"{member.name}: {', '.join(filter(None, facts))}"
    if member.protocol:
        yield from _indented(_protocol_lines(member.protocol))
    if team is None or member.members or not member.limits.items() <= team.limits.items():
        limits = ", ".join(f"{name}={cap:.15g}" for name, cap in member.limits.items())
        yield f"  Limits: {limits or 'none'}"
        yield f"  Worst case: {_worst_case(member)}"
    if member.members:
        yield "  Members:"
        for each in member.members:
            yield from _indented(_indented(_member_lines(each, member)))


def _worst_case(member: MemberReport) -> str:
    bounds = {"model call": member.worst_case_model_calls, "tool call": member.worst_case_tool_calls}
    parts = [f"unlimited {noun}s" if most is None else counted(most, noun) for noun, most in bounds.items()]
    return f"{' and '.join(parts)}, members and retries included"


def _protocol_lines(protocol: ProtocolReport) -> Iterator[str]:
    yield "Routes:" if protocol.routes else "Routes: unknown, since the protocol has no check() that lists them"
    yield from _indented(columns((route.when, f"-> {route.then}") for route in protocol.routes))
    yield f"Rejections: {protocol.rejections or 'none, since there is no reviewer'}"


def _tool_row(tool: ToolReport) -> tuple[str, str, str]:
    gaps = f"lacks {', '.join(tool.lacks)}" if tool.lacks else "has every safeguard"
    return tool.member, tool.name, gaps + ("; a crash may run it twice" if tool.retried_blindly else "")


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


_WORST = ("worst_case_model_calls", "worst_case_tool_calls")
_LIFTED = {"max_model_calls": "model calls", "max_steps": "steps", "timeout_seconds": "time"}


def review(top: Configured) -> Report:
    """Raises `ConfigurationError` for whatever a run would refuse, a missing key aside."""
    offline = Inherited(offline=True)
    tree = spec_tree_of(top, offline)
    allowed = top.allowed_protocols if is_team(top) else {}
    others = {name: spec_tree_of(top, offline, protocol) for name, protocol in allowed.items()}
    caps = tree.spec.limits.caps()
    report = _member(tree, caps)
    # Another protocol may bring a supervisor, with a model and tools of its own.
    variants = [report, *(_member(other, caps) for other in others.values())]
    tools = {(tool.member, tool.name): tool for each in (tree, *others.values()) for tool in _tools(each)}
    worst: dict[str, Any] = {name: _largest([getattr(each, name) for each in variants]) for name in _WORST}
    return Report(
        **dict(report) | worst,
        allowed_protocols={name: _protocol(other) for name, other in others.items()},
        durable=top._db is not None,
        db=None if top._db is None else repr(top._db),
        tools=list(tools.values()),
        warnings=list(dict.fromkeys([*_run_warnings(top, caps), *_model_warnings(tree), *unused_options(top, tree)])),
    )


def _largest(bounds: list[int | None]) -> int | None:
    return None if None in bounds else max(bound or 0 for bound in bounds)


def _member(tree: SpecTree, caps: Caps) -> MemberReport:
    spec = tree.spec
    family = [each.spec for each in tree.walk()]
    calls_models = any(each.model or each.spare_models for each in family)
    return MemberReport(
        name=spec.name,
        kind=read_definition(spec.definition).outline.kind,
        model=spec.model.id if spec.model else None,
        protocol=_protocol(tree) if tree.members else None,
        reviewer=spec.roster.reviewer,
        require_reviewer_approval=spec.roster.require_approval,
        limits=caps,
        worst_case_model_calls=_bound(caps, "max_model_calls") if calls_models else 0,
        worst_case_tool_calls=_bound(caps, "max_tool_calls") if any(each.tools for each in family) else 0,
        members=[_member(member, _caps_under(caps, member)) for member in tree.members.values()],
    )


def _caps_under(caps: Caps, member: SpecTree) -> Caps:
    return tightened({name: cap for name, cap in caps.items() if name != "max_rounds"}, member.spec.member_limits())


def _bound(caps: Caps, name: str) -> int | None:
    """A model may always ask for one more call, so nothing short of the limit is a bound."""
    return int(caps[name]) if name in caps else None


def _protocol(tree: SpecTree) -> ProtocolReport:
    protocol, roster = tree.spec.protocol, tree.spec.roster
    check: Any = getattr(protocol, "check", lambda _: ())
    listed = list(check(roster) or ())
    routes = [Route(*route) for route in listed]
    # The user's own protocol has only its words to say so.
    is_ours = type(protocol) in BUILT_IN.values()
    rejections = [each[1] for each in listed if (isinstance(each, Rejection) if is_ours else "reject" in each[0])]
    if routes and roster.reviewer:
        routes.append(Route("it finishes with unreviewed work", roster.reviewer))
    going = _rejections(roster, rejections, known=bool(routes))
    return ProtocolReport(name=protocol_name(protocol), routes=routes, rejections=going)


def _rejections(roster: Roster, destinations: list[str], known: bool) -> str | None:
    if roster.reviewer is None:
        return None
    first = "; ".join(destinations) or ("nobody reworks it" if known else "the protocol does not say")
    end = "stops the run" if roster.require_approval else "still completes the run, with approved=False"
    return f"{first}. A rejection that stands {end}."


def _tools(tree: SpecTree, above: str = "") -> Iterator[ToolReport]:
    path = above + tree.spec.name
    for tool in tree.spec.tools.values():
        blindly = tree.spec.retry_unknown and not (tool.idempotent or tool.external_execution)
        yield ToolReport(**tool.describe(), member=path, name=tool.name, retried_blindly=blindly)
    for member in tree.members.values():
        yield from _tools(member, f"{path}/")


def _run_warnings(top: Configured, caps: Mapping[str, float]) -> Iterator[str]:
    if top._db is None:
        yield "The log is temporary: nothing can be recovered or regenerated after the process ends. Give it a db."
    yield from (f"Nothing limits {what}: {name} is lifted." for name, what in _LIFTED.items() if name not in caps)


def _model_warnings(tree: SpecTree) -> Iterator[str]:
    for spec in (each.spec for each in tree.walk()):
        for first in filter(None, (spec.model, *spec.spare_models.values())):
            for model in with_fallbacks(first):
                try:
                    model.resolved()
                except ConfigurationError as error:
                    yield f"It cannot run here yet. {error}"


_LEADERLESS = (Sequential, Graph, Handoff, Hierarchical)


def unused_options(member: Configured, tree: SpecTree, top: Configured | None = None) -> Iterator[str]:
    """Of a team and all below it."""
    for option, why in _unused(member, tree, top):
        yield f"{option} has no effect on {member.name}: {why}."
    if is_team(member):
        below = {member_name(each): each for each in member.members}
        below[SUPERVISOR] = getattr(tree.spec.protocol, "supervisor", None)  # type: ignore[assignment]
        for name, each in below.items():
            if isinstance(each, Configured) and name in tree.members:
                if each.output_schema and name in (SUPERVISOR, member.reviewer):
                    kind = "Decision" if name == SUPERVISOR else "Verdict"
                    if getattr(each.output_schema, "__name__", None) != kind:
                        yield f"output_schema has no effect on {each.name}: in {member.name} it answers with a {kind}."
                yield from unused_options(each, tree.members[name], top or member)


def _unused(member: Configured, tree: SpecTree, top: Configured | None) -> Iterator[tuple[str, str]]:
    spec = tree.spec
    for name in vars(member).keys() - Options.__annotations__:
        if name[0] != "_" and (meant := difflib.get_close_matches(name, Options.__annotations__, 1, 0.85)):
            yield f"The attribute {name}", f"the option is {meant[0]}"
    if not member.add_history_to_context:
        if member.max_history_tokens:
            yield "max_history_tokens", "it needs add_history_to_context=True"
        if member._has_window or member.num_history_runs not in (None, 3):
            yield "num_history_runs", "it needs add_history_to_context=True"
    if top and member._db is not None and (top._db is None or location_of(member._db) != location_of(top._db)):
        yield "db", f"as a member, its runs go into the db of {top.name}"
    if member.tool_hooks and not any(each.spec.tools for each in tree.walk()):
        yield "tool_hooks", "there are no tools, and hooks do not wrap a delegation"
    if member.max_tool_result_chars and not (spec.tools or tree.members):
        yield "max_tool_result_chars", "there are no tools"
    if member.compaction and not (spec.model or spec.members_model or member.compaction.model):
        yield "compaction", "there is no model to write a summary. Give the Compaction one"
    for tool in spec.tools.values():
        if tool.external_execution and tool.timeout:
            yield f"The timeout of {tool.name}", "the caller executes that tool, and may take any time"
    if member.telemetry:
        yield "telemetry", "teamtape sends none"
    for option in () if member.add_datetime_to_context else ("timezone_identifier", "datetime_format"):
        if getattr(member, option):
            yield option, "it needs add_datetime_to_context=True"
    for option in ("session_id", "user_id") if top else ():
        if getattr(member, option) not in (None, getattr(top, option)):
            yield option, "as a member, its runs have that of its team's run"
    if top and spec.input_schema and not any(each.spec.function for each in tree.walk()):
        yield "input_schema", "as a member it is given a task in words. Give it to the team that is called"
    if not is_team(member):
        return
    if not member.store_member_responses:
        yield "store_member_responses", "members' runs are always stored"
    if member.max_iterations and not any(
        isinstance(each, Tasks) for each in (spec.protocol, *member.allowed_protocols.values())
    ):
        yield "max_iterations", "it is for the tasks protocol. Use limits={'max_rounds': ...}"
    if top and member.allowed_protocols:
        yield "allowed_protocols", "only the team that is called can be given protocol="
    if type(spec.protocol) in _LEADERLESS and not member.allowed_protocols:
        yield from _without_leader(member, spec.protocol)


def _without_leader(team: Configured, protocol: Any) -> Iterator[tuple[str, str]]:
    under = f"under {protocol_name(protocol)} the team's own model"
    if team.tools:
        yield "tools", f"{under} calls none. Give them to a member"
    if not (team.summary_instructions or team.output_schema):
        why = f"{under} is asked only to regenerate. Give it to the members"
        if team.instructions and not (isinstance(protocol, Hierarchical) and protocol.supervisor is None):
            yield "instructions", why
        yield from ((option, why) for option in ("markdown", "add_datetime_to_context") if getattr(team, option))


def unused_inline(tree: SpecTree) -> Iterator[str]:
    for each in tree.walk():
        if options := ", ".join(each.placement_request.options):
            yield f"Ray's options have no effect on {each.spec.name} with inline=True: {options}."


def unused_arguments(command: Command, own_limits: Caps, output: RunOutput, granted: tuple[str, ...]) -> Iterator[str]:
    """Of one call, once it has returned. `granted` are the permissions that its run had."""
    for name in () if isinstance(command, Resume) else looser(own_limits, command.limits):
        yield f"limits= can only tighten, so {name} stays at {own_limits[name]:g}."
    if wider := sorted(set(command.permissions or ()).difference(granted)):
        yield f"permissions= can only narrow those of a run, so it was not given {', '.join(wider)}."
    has_other_model = isinstance(command, ForkCommand) and command.model and output.content is not None
    if has_other_model and not any(step.member == SELF and not step.reused for step in output.steps):
        yield "model= had no effect: it stands in for the team's own model, which was not asked."
