"""From what the user built to the specs that actors are sent."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from teamtape.core.clipping import READ_RESULT, READ_RESULT_TOOL
from teamtape.core.structured import OutputSchema
from teamtape.engine.platform import PlacementRequest
from teamtape.engine.spec import Compaction, Spec, SpecTree, model_label, with_fallbacks
from teamtape.models.base import Model
from teamtape.models.http_model import HttpModel
from teamtape.models.prices import cost_of
from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.delegation import DELEGATE
from teamtape.protocols.interface import Roster
from teamtape.protocols.registry import as_protocol, protocol_name
from teamtape.protocols.tasks import Tasks
from teamtape.schema.base import MAX_NESTING, digest, valid_text
from teamtape.schema.chat import Usage, Window
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.events import Definition, Outline, read_definition
from teamtape.schema.limits import Limits, as_limits
from teamtape.schema.messages import Role
from teamtape.schema.steps import SUPERVISOR
from teamtape.team.agno import CurrentTime
from teamtape.team.changes import tracker_of
from teamtape.team.options import (
    Configured,
    Function,
    Member,
    check_member,
    is_team,
    kind_of,
    member_name,
    names_by_id,
    roster_of,
    schema_of,
)
from teamtape.tools import Tool, as_tools, fingerprint, tool
from teamtape.tools.context import stored_state


@dataclass(frozen=True)
class Inherited:
    """What members take from the teams above them."""

    model: Model | None = None
    dependencies: Mapping[str, Any] = field(default_factory=dict)
    tool_hooks: tuple[Function, ...] = ()
    retry_unknown: bool = False
    input_schema: OutputSchema | None = None
    compaction: Compaction | None = None
    max_tool_result_chars: int | None = None
    teams: tuple[Configured, ...] = ()
    offline: bool = False
    """Only the shape is wanted, so a missing key is no error."""


def current_spec_tree(top: Configured, name: str | None, protocol: Any, retry_unknown: bool) -> SpecTree:
    """It is kept until the team changes."""
    built = top._spec_trees.get((name, retry_unknown))
    if built is None or built[0].changed():
        # Taken first, so that a change made meanwhile by another thread is seen by the next run.
        built = tracker_of(top), spec_tree_of(top, Inherited(retry_unknown=retry_unknown), protocol)
        top._spec_trees[name, retry_unknown] = built
    return built[1]


def spec_tree_of(member: Member, above: Inherited, protocol: Any = None, name: str | None = None) -> SpecTree:
    name = name or member_name(member)
    if not isinstance(member, Configured):
        schema = above.input_schema
        outline = Outline(
            name=name, kind="function", fingerprint=fingerprint((member, schema.text) if schema else member)
        )
        definition = Definition(outline=outline).model_dump_json(exclude_defaults=True)
        secrets, dependencies = above.model.secrets() if above.model else (), dict(above.dependencies)
        spec = Spec(
            name=name,
            definition=definition,
            function=member,
            dependencies=dependencies,
            secrets=secrets,
            input_schema=schema,
        )
        return SpecTree(spec, PlacementRequest("supervisor" if name == SUPERVISOR else "member", name))
    below = _passed_down(member, above)
    members: dict[str, SpecTree] = {}
    if is_team(member):
        protocol, roster = as_protocol(protocol or member.protocol), roster_of(member, below.model is not None)
        if check := getattr(protocol, "check", None):
            check(roster)
        members = {member_name(each): spec_tree_of(each, below) for each in member.members}
        if getattr(protocol, "supervised", False):
            members[SUPERVISOR] = spec_tree_of(_supervisor(member, protocol), below, name=SUPERVISOR)
    elif below.model is None:
        raise ConfigurationError(f"{name} has no model. Pass model= to it, or to its team.")
    else:
        protocol, roster = Coordinate(), Roster(members=())
    if member.summary_instructions and below.model is None:
        raise ConfigurationError(f"{name} has summary_instructions, and no model to follow them. Pass model=.")
    spec = _spec(member, name, below, protocol, roster, members)
    options = _copied(member.ray_options) | ({"replicas": member.replicas} if member.replicas else {})
    role: Role = "team" if is_team(member) else "agent" if options else "member"
    role = "supervisor" if name == SUPERVISOR else role
    request = PlacementRequest(role, name, options=options, uses_sdk=isinstance(spec.model, HttpModel))
    tree = SpecTree(spec, request, members)
    if spec.limits.max_cost is not None:
        check_prices(tree)
    return tree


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
    compaction = member.compaction
    if compaction and compaction.model and not above.offline:
        compaction = dataclasses.replace(compaction, model=compaction.model.resolved())
    return Inherited(
        compaction=compaction or above.compaction,
        max_tool_result_chars=member.max_tool_result_chars or above.max_tool_result_chars,
        model=model or above.model,
        dependencies={**above.dependencies, **member.dependencies},
        tool_hooks=(*above.tool_hooks, *member.tool_hooks),
        retry_unknown=member.on_unknown_outcome == "retry" if member.on_unknown_outcome else above.retry_unknown,
        input_schema=schema_of("input_schema", member.input_schema) or above.input_schema,
        teams=(*above.teams, member),
        offline=above.offline,
    )


def _supervisor(team: Configured, protocol: Any) -> Member:
    if (supervisor := getattr(protocol, "supervisor", None)) is not None:
        check_member(supervisor)
        return supervisor  # type: ignore[no-any-return]
    return Configured(name=SUPERVISOR, description=team.description, instructions=team.instructions)


def _spec(
    member: Configured, name: str, own: Inherited, protocol: Any, roster: Roster, members: dict[str, SpecTree]
) -> Spec:
    # A tool that was renamed by assignment still has the old name in its spec, and a copy of it does not.
    given = [tool(each) if isinstance(each, Tool) and each.spec.name != each.name else each for each in member.tools]
    tools = {each.name: each for each in as_tools(given)}
    if members and DELEGATE in tools:
        raise ConfigurationError(f"{DELEGATE} is the name of the team's own tool. Rename the one in {name}.")
    spare = [model if own.offline else model.resolved() for model in _models_in(protocol)]
    if own.max_tool_result_chars and READ_RESULT in tools:
        raise ConfigurationError(f"max_tool_result_chars adds a tool named {READ_RESULT}. Rename the one in {name}.")
    # With compaction nothing need be forgotten, so the default number of runs does not apply.
    is_default = member.num_history_runs == 3 and not member._has_window
    runs = None if own.compaction and is_default else member.num_history_runs
    window = Window(runs=runs, tokens=member.max_history_tokens, summaries=own.compaction is not None)
    functions: tuple[Function, ...] = (member.instructions,) if callable(member.instructions) else ()
    if member.add_datetime_to_context:
        functions += (CurrentTime(member.timezone_identifier, member.datetime_format),)
    below = (each.spec.model or each.spec.members_model for each in members.values() if not each.spec.pre_hooks)
    members_model = next(filter(None, below), None) if own.compaction and not own.model else None
    models = [own.model, *spare, own.compaction and own.compaction.model, members_model]
    spec = Spec(
        name=name,
        definition="",
        protocol=protocol,
        roster=roster,
        model=own.model,
        spare_models={model_label(given): model for given, model in zip(_models_in(protocol), spare, strict=True)},
        tools=tools,
        names_by_id=names_by_id(member),
        input_schema=schema_of("input_schema", member.input_schema),
        output_schema=schema_of("output_schema", member.output_schema),
        pre_hooks=tuple(member.pre_hooks),
        post_hooks=tuple(member.post_hooks),
        tool_hooks=own.tool_hooks,
        dependencies=dict(own.dependencies),
        session_state=stored_state(member.session_state, f"The session_state of {name}"),
        limits=_limits(member, protocol),
        window=window if member.add_history_to_context else None,
        compaction=own.compaction,
        members_model=members_model,
        instructions=functions,
        instructions_source=fingerprint(functions) if functions else "",
        summary_instructions=member.summary_instructions,
        retry_unknown=own.retry_unknown,
        secrets=tuple(secret for model in models if model for secret in model.secrets()),
    )
    spec.definition = _definition(member, spec, members, own.max_tool_result_chars).model_dump_json(
        exclude_defaults=True
    )
    return spec


def _limits(member: Configured, protocol: Any) -> Limits:
    """Under the tasks protocol, each new plan after a failure is a round."""
    limits = as_limits(member.limits)
    if member.max_iterations is None or not isinstance(protocol, Tasks):
        return limits
    rounds = min(member.max_iterations, limits.chosen().get("max_rounds") or member.max_iterations)
    return as_limits(limits.chosen() | {"max_rounds": rounds})


def _definition(member: Configured, spec: Spec, members: dict[str, SpecTree], max_result: int | None) -> Definition:
    system, roster = _system_prompt(member, spec), spec.roster
    model = spec.model.describe() if spec.model else None
    outlines = {name: read_definition(each.spec.definition).outline for name, each in members.items()}
    hooks = (spec.pre_hooks, spec.post_hooks, spec.tool_hooks)
    schema = spec.output_schema.text if spec.output_schema else None
    shape: tuple[object, ...] = (
        [system, model, spec.summary_instructions, spec.session_state],
        [tool.fingerprint() for tool in spec.tools.values()],
        [outline.fingerprint for outline in outlines.values()],
        [roster.reviewer, roster.require_approval, spec.limits.chosen()],
        schema,
        spec.window and spec.window.model_dump(include={"runs", "tokens"}),
        fingerprint((spec.protocol if members else None, hooks)),
    )
    max_result = max_result if spec.tools or members else None
    if spec.compaction or spec.instructions or max_result:  # Apart, so that stored fingerprints stay as they are.
        shape += (compaction_settings(spec), spec.instructions_source, max_result)
    outline = Outline(
        name=spec.name,
        kind=kind_of(member),
        fingerprint=digest(shape),
        protocol=protocol_name(spec.protocol) if members else "",
        tools=tuple(spec.tools),
        output_schema=schema,
        members=outlines,
        checks_input=bool(spec.pre_hooks),
        remembers=spec.window is not None or any(outline.remembers for outline in outlines.values()),
    )
    return Definition(
        outline=outline,
        system=system,
        tools=(*(tool.spec for tool in spec.tools.values()), *([READ_RESULT_TOOL] if max_result else [])),
        model=model,
        reviewer=roster.reviewer,
        window=spec.window,
        max_tool_result_chars=max_result,
    )


def compaction_settings(spec: Spec) -> list[Any] | None:
    if (options := spec.compaction) is None:
        return None
    return [options.max_tokens, options.model and options.model.describe(), options.instructions]


def _system_prompt(member: Configured, spec: Spec) -> str:
    """Members' instructions stay out of it, so that changing them leaves the leader's calls reusable."""
    roster, instructions = spec.roster, () if callable(member.instructions) else member.instructions or ()
    guidance = getattr(spec.protocol, "instructions", None)
    ids = {name: f" (id {id})" for id, name in spec.names_by_id.items()}
    listed = "\n".join(
        f"- {name}{ids.get(name, '')}: {roster.roles[name]}".removesuffix(": ") for name in roster.workers
    )
    parts = [
        f"You lead the team {spec.name}." if roster.members else f"You are {spec.name}.",
        member.description,
        member.role and f"Your role: {member.role}",
        listed and f"Its members are:\n{listed}",
        guidance(roster) if callable(guidance) else None,
        instructions if isinstance(instructions, str) else "\n".join(f"- {line}" for line in instructions),
        "Write your answer in Markdown." if member.markdown and spec.output_schema is None else None,
    ]
    return valid_text("\n\n".join(part for part in parts if part))


def _models_in(value: object, depth: int = 0) -> Iterator[Model]:
    """The models that a protocol holds, so that an ask which names one can be resumed in another process."""
    if isinstance(value, Model):
        yield value
    elif depth < 5 and not isinstance(value, Configured | type) and not callable(value):
        inner: Any
        if isinstance(value, Mapping | list | tuple):
            inner = value.values() if isinstance(value, Mapping) else value
        elif dataclasses.is_dataclass(value):
            inner = [getattr(value, each.name) for each in dataclasses.fields(value)]
        else:
            inner = getattr(value, "__dict__", {}).values()
        for item in inner:
            yield from _models_in(item, depth + 1)


def check_prices(tree: SpecTree, *extra: Model | None, wanted_by: str = "max_cost") -> None:
    specs = [each.spec for each in tree.walk()]
    models = [*extra, *(model for each in specs for model in (each.model, *each.spare_models.values()))]
    models += [each.compaction.model for each in specs if each.compaction]
    for model in (each for first in models if first for each in with_fallbacks(first)):
        if cost_of(model, Usage()) is None:
            forms = ("prices=Prices(input=..., output=...)", "prices: {input: ..., output: ...}")
            advice = Advice(*(f"Give it {form}, per million tokens." for form in forms))
            raise ConfigurationError(
                f"{wanted_by} needs prices, and the model {model.id} has none, given or listed.",
                advice=advice,
                option=wanted_by,
            )
