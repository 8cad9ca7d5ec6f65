"""Options that can have no effect where they are given."""

import difflib
from collections.abc import Iterator
from typing import Any

from teamtape.engine.spec import SpecTree
from teamtape.protocols.graph import Graph
from teamtape.protocols.handoff import Handoff
from teamtape.protocols.hierarchical import Hierarchical
from teamtape.protocols.registry import protocol_name
from teamtape.protocols.sequential import Sequential
from teamtape.schema.limits import Caps, looser
from teamtape.schema.messages import Branch, Command, ForkCommand, Resume
from teamtape.schema.outputs import RunOutput
from teamtape.schema.steps import SELF, SUPERVISOR
from teamtape.stores.db import location_of
from teamtape.team.options import Configured, Options
from teamtape.team.roster import is_team, member_name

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
                    if each.output_schema.__name__ != kind:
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
    for tool in spec.tools.values():
        if tool.external_execution and tool.timeout:
            yield f"The timeout of {tool.name}", "the caller executes that tool, and may take any time"
    if not is_team(member):
        return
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
        if team.add_history_to_context:
            yield "add_history_to_context", why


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
    if isinstance(command, ForkCommand) and output.content is not None:
        if command.model and not any(step.member == SELF and not step.reused for step in output.steps):
            yield "model= had no effect: it stands in for the team's own model, which was not asked."
        members = getattr(output, "member_responses", ())
        for name in (command.outputs if isinstance(command, Branch) else {}).keys() - {
            each.name for each in members if each.metadata.get("corrected")
        }:
            if name != SUPERVISOR:
                yield f"The correction of {name} had no effect: the fork did not come to its last step."
