"""From what the user built to the blueprints that actors are sent."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from teamtape.core.structured import Form
from teamtape.engine.blueprint import Blueprint, model_label, with_fallbacks
from teamtape.engine.client import Lineup
from teamtape.engine.platform import Wish
from teamtape.models.base import Model
from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.delegation import DELEGATE
from teamtape.protocols.interface import Roster
from teamtape.protocols.registry import as_protocol, protocol_name
from teamtape.schema.base import digest, valid_text
from teamtape.schema.chat import Window
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import Definition, Outline, read_definition
from teamtape.schema.sizes import MAX_NESTING
from teamtape.schema.steps import SUPERVISOR
from teamtape.team.changes import snapshot_of
from teamtape.team.options import Configured, Function, as_limits
from teamtape.team.roster import Member, Organised, check_member, kind_of, member_name
from teamtape.tools import Tool, as_tools, fingerprint, tool
from teamtape.tools.snapshot import Snapshot
from teamtape.tools.state import stored_state


@dataclass(frozen=True)
class Inherited:
    """What members take from the teams above them."""

    model: Model | None = None
    dependencies: Mapping[str, Any] = field(default_factory=dict)
    tool_hooks: tuple[Function, ...] = ()
    retry_unknown: bool = False
    teams: tuple[Configured, ...] = ()
    offline: bool = False
    """Only the shape is wanted, so a missing key is no error."""


class Lineups:
    """A team's lineups, each kept until the team changes."""

    def __init__(self) -> None:
        self._built: dict[object, tuple[Snapshot, Lineup]] = {}

    def current(self, top: Configured, name: str | None, protocol: Any, retry_unknown: bool) -> Lineup:
        built = self._built.get((name, retry_unknown))
        if built is None or built[0].changed():
            # Taken first, so that a change made meanwhile by another thread is seen by the next run.
            built = snapshot_of(top), lineup_of(top, Inherited(retry_unknown=retry_unknown), protocol)
            self._built[name, retry_unknown] = built
        return built[1]


def lineup_of(member: Member, above: Inherited, protocol: Any = None, name: str | None = None) -> Lineup:
    name = name or member_name(member)
    if not isinstance(member, Configured):
        outline = Outline(name=name, kind="function", fingerprint=fingerprint(member))
        definition = Definition(outline=outline).model_dump_json(exclude_defaults=True)
        secrets = above.model.secrets() if above.model else ()
        blueprint = Blueprint(
            name=name, definition=definition, function=member, dependencies=dict(above.dependencies), secrets=secrets
        )
        return Lineup(blueprint, Wish("member", name))
    below = _passed_down(member, above)
    members: dict[str, Lineup] = {}
    if isinstance(member, Organised):
        protocol, roster = as_protocol(protocol or member.protocol), member.roster(below.model is not None)
        if check := getattr(protocol, "check", None):
            check(roster)
        members = {member_name(each): lineup_of(each, below) for each in member.members}
        if getattr(protocol, "supervised", False):
            members[SUPERVISOR] = lineup_of(_supervisor(member, protocol), below, name=SUPERVISOR)
    elif below.model is None:
        raise ConfigurationError(f"{name} has no model. Pass model= to it, or to its team.")
    else:
        protocol, roster = Coordinate(), Roster(members=())
    if member.summary_instructions and below.model is None:
        raise ConfigurationError(f"{name} has summary_instructions, and no model to follow them. Pass model=.")
    blueprint = _blueprint(member, name, below, protocol, roster, members)
    options = _copied(member.ray_options) | ({"replicas": member.replicas} if member.replicas else {})
    is_team = isinstance(member, Organised) and name != SUPERVISOR
    lineup = Lineup(blueprint, Wish("team" if is_team else "member", name, options=options), members)
    if blueprint.limits.max_cost is not None:
        check_prices(lineup)
    return lineup


def _copied(options: Mapping[str, Any]) -> dict[str, Any]:
    """An actor that is started again must not get what was since written into its `runtime_env`."""
    return {name: _copied(value) if type(value) is dict else value for name, value in options.items()}


def _passed_down(member: Configured, above: Inherited) -> Inherited:
    if any(member is team for team in above.teams):
        raise ConfigurationError(
            f"{member.name} contains itself: {' > '.join(t.name for t in (*above.teams, member))}."
        )
    if len(above.teams) > MAX_NESTING:
        raise ConfigurationError(f"Teams are nested more than {MAX_NESTING} deep, which is the limit.")
    model = member.model if above.offline or member.model is None else member.model.resolved()
    return Inherited(
        model=model or above.model,
        dependencies={**above.dependencies, **member.dependencies},
        tool_hooks=(*above.tool_hooks, *member.tool_hooks),
        retry_unknown=above.retry_unknown
        if member.on_unknown_outcome is None
        else member.on_unknown_outcome == "retry",
        teams=(*above.teams, member),
        offline=above.offline,
    )


def _supervisor(team: Configured, protocol: Any) -> Member:
    if (supervisor := getattr(protocol, "supervisor", None)) is not None:
        check_member(supervisor)
        return supervisor  # type: ignore[no-any-return]
    return Configured(SUPERVISOR, description=team.description, instructions=team.instructions)


def _blueprint(
    member: Configured, name: str, own: Inherited, protocol: Any, roster: Roster, members: dict[str, Lineup]
) -> Blueprint:
    # A tool that was renamed by assignment still has the old name in its spec, and a copy of it does not.
    given = [tool(each) if isinstance(each, Tool) and each.spec.name != each.name else each for each in member.tools]
    tools = {each.name: each for each in as_tools(given)}
    if members and DELEGATE in tools:
        raise ConfigurationError(f"{DELEGATE} is the name of the team's own tool. Rename the one in {name}.")
    spare = [model if own.offline else model.resolved() for model in _models_in(protocol)]
    window = Window(runs=member.num_history_runs, tokens=member.max_history_tokens)
    blueprint = Blueprint(
        name=name,
        definition="",
        protocol=protocol,
        roster=roster,
        model=own.model,
        spare_models={model_label(given): model for given, model in zip(_models_in(protocol), spare, strict=True)},
        tools=tools,
        output_schema=member.output_schema,
        pre_hooks=tuple(member.pre_hooks),
        post_hooks=tuple(member.post_hooks),
        tool_hooks=own.tool_hooks,
        dependencies=dict(own.dependencies),
        session_state=stored_state(member.session_state, f"The session_state of {name}"),
        limits=as_limits(member.limits),
        window=window if member.add_history_to_context else None,
        summary_instructions=member.summary_instructions,
        retry_unknown=own.retry_unknown,
        secrets=tuple(secret for model in [own.model, *spare] if model for secret in model.secrets()),
    )
    blueprint.definition = _definition(member, blueprint, members).model_dump_json(exclude_defaults=True)
    return blueprint


def _definition(member: Configured, blueprint: Blueprint, members: dict[str, Lineup]) -> Definition:
    system, roster = _system_prompt(member, blueprint), blueprint.roster
    model = blueprint.model.describe() if blueprint.model else None
    outlines = {name: read_definition(each.blueprint.definition).outline for name, each in members.items()}
    hooks = (blueprint.pre_hooks, blueprint.post_hooks, blueprint.tool_hooks)
    schema = Form.of(blueprint.output_schema).text if blueprint.output_schema else None
    shape = (
        [system, model, blueprint.summary_instructions, blueprint.session_state],
        [tool.fingerprint() for tool in blueprint.tools.values()],
        [outline.fingerprint for outline in outlines.values()],
        [roster.reviewer, roster.require_approval, blueprint.limits.chosen()],
        schema,
        blueprint.window and blueprint.window.model_dump(),
        fingerprint((blueprint.protocol if members else None, hooks)),
    )
    outline = Outline(
        name=blueprint.name,
        kind=kind_of(member),
        fingerprint=digest(shape),
        protocol=protocol_name(blueprint.protocol) if members else "",
        tools=tuple(blueprint.tools),
        output_schema=schema,
        members=outlines,
    )
    specs = tuple(tool.spec for tool in blueprint.tools.values())
    return Definition(outline=outline, system=system, tools=specs, model=model, reviewer=roster.reviewer)


def _system_prompt(member: Configured, blueprint: Blueprint) -> str:
    """Members' instructions stay out of it, so that changing them leaves the leader's calls reusable."""
    roster, instructions = blueprint.roster, member.instructions or ()
    guidance = getattr(blueprint.protocol, "instructions", None)
    listed = "\n".join(f"- {name}: {roster.roles[name]}".removesuffix(": ") for name in roster.workers)
    parts = [
        f"You lead the team {blueprint.name}." if roster.members else f"You are {blueprint.name}.",
        member.description,
        member.role and f"Your role: {member.role}",
        listed and f"Its members are:\n{listed}",
        guidance(roster) if callable(guidance) else None,
        instructions if isinstance(instructions, str) else "\n".join(f"- {line}" for line in instructions),
    ]
    return valid_text("\n\n".join(part for part in parts if part))


def _models_in(value: object, depth: int = 0) -> Iterator[Model]:
    """The models that a protocol holds, so that an ask which names one can be resumed in another process."""
    if isinstance(value, Model):
        yield value
    elif depth < 5 and not isinstance(value, Configured | type) and not callable(value):
        inner: Any = ()
        if isinstance(value, Mapping):
            inner = value.values()
        elif isinstance(value, list | tuple):
            inner = value
        elif dataclasses.is_dataclass(value):
            inner = [getattr(value, each.name) for each in dataclasses.fields(value)]
        else:
            inner = getattr(value, "__dict__", {}).values()
        for item in inner:
            yield from _models_in(item, depth + 1)


def everyone(lineup: Lineup) -> Iterator[Lineup]:
    yield lineup
    for member in lineup.members.values():
        yield from everyone(member)


def check_prices(lineup: Lineup, *extra: Model | None) -> None:
    blueprints = [each.blueprint for each in everyone(lineup)]
    models = [*extra, *(model for each in blueprints for model in (each.model, *each.spare_models.values()))]
    for model in (each for first in models if first for each in with_fallbacks(first)):
        if model.prices is None:
            raise ConfigurationError(
                f"max_cost needs prices, and the model {model.id} has none. "
                "Give it prices=Prices(input=..., output=...), per million tokens."
            )
