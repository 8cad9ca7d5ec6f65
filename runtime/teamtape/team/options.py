"""What teams and agents are made of: their settings, and members that can work together."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, TypedDict, TypeGuard, Unpack

from pydantic import BaseModel

from teamtape.core.structured import OutputSchema
from teamtape.engine.functions import brief_parameter
from teamtape.engine.hooks import HOOK_PARAMETERS
from teamtape.engine.spec import Compaction, SpecTree
from teamtape.models.base import Model
from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.interface import Roster
from teamtape.schema.errors import ConfigurationError, bad_value, check_count, check_id, check_type, nearest
from teamtape.schema.events import RunKind
from teamtape.schema.limits import Limits, as_limits
from teamtape.schema.steps import SELF, SUPERVISOR
from teamtape.stores.db import Db
from teamtape.team.agno import CurrentTime
from teamtape.team.connection import temporary_db
from teamtape.tools import ToolSet, as_tools, check_parameters, check_tool_hook, name_of
from teamtape.tools.identity import ChangeTracker

Function = Callable[..., Any]


class Options(TypedDict, total=False):
    """The keywords of both `Agent` and `Team`. docs/api.md explains each."""

    name: str
    role: str | None
    description: str | None
    instructions: str | Sequence[str] | Function | None
    model: Model | None
    db: Db | None
    tools: Iterable[Function | ToolSet | object] | None
    input_schema: Any
    output_schema: Any
    session_state: Mapping[str, Any] | None
    dependencies: Mapping[str, Any] | None
    pre_hooks: Sequence[Function] | None
    post_hooks: Sequence[Function] | None
    tool_hooks: Sequence[Function] | None
    add_history_to_context: bool
    num_history_runs: int | None
    max_history_tokens: int | None
    compaction: Compaction | None
    max_tool_result_chars: int | None
    summary_instructions: str | None
    limits: Limits | Mapping[str, Any] | None
    on_unknown_outcome: Literal["pause", "retry"] | None
    ray_options: Mapping[str, Any] | None
    replicas: int | None
    id: str | None
    session_id: str | None
    user_id: str | None
    markdown: bool
    add_datetime_to_context: bool
    timezone_identifier: str | None
    datetime_format: str | None
    stream_events: bool | None
    checkpoint: Literal["runs", "tool-batch", "tools"] | None
    telemetry: bool


TEAM_OPTIONS = {"max_iterations": int, "show_members_responses": bool, "store_member_responses": bool}
"""The plain keywords that only a team has."""
# Newer than stored fingerprints, so each counts only when it differs from this default.
_NEWER = {
    **dict.fromkeys(("compaction", "max_tool_result_chars")),
    **dict.fromkeys(("input_schema", "id", "timezone_identifier", "datetime_format", "max_iterations")),
    **dict.fromkeys(("markdown", "add_datetime_to_context"), False),
}
_NO_PART_OF_AN_ANSWER = (
    "session_id",
    "user_id",
    "stream_events",
    "checkpoint",
    "telemetry",
    "show_members_responses",
    "store_member_responses",
)


_TYPES: dict[str, tuple[Any, str]] = {
    "role": (str, "text"),
    "description": (str, "text"),
    "instructions": (str | list | tuple | Callable, "text, a list of texts, or a function"),
    "model": (Model, "a model, such as OpenAIChat(id=...)"),
    "db": (Db, "a database, such as SqliteDb(db_file=...)"),
    "session_state": (Mapping, "a dict"),
    "dependencies": (Mapping, "a dict"),
    "pre_hooks": (list | tuple, "a list of functions"),
    "post_hooks": (list | tuple, "a list of functions"),
    "tool_hooks": (list | tuple, "a list of functions"),
    "add_history_to_context": (bool, "True or False"),
    "compaction": (Compaction, "Compaction(max_tokens=...)"),
    "summary_instructions": (str, "text"),
    "markdown": (bool, "True or False"),
    "add_datetime_to_context": (bool, "True or False"),
    "timezone_identifier": (str, "text"),
    "datetime_format": (str, "text"),
    "stream_events": (bool, "True or False"),
    "telemetry": (bool, "True or False"),
    "ray_options": (Mapping, "a dict of Ray's actor options"),
}


class Configured:
    """The settings of an agent or a team, as attributes. The next run sees any change to them."""

    _kind: ClassVar[Literal["agent", "team"]] = "agent"
    __caches__ = ("_spec_trees",)
    # Only a team has these.
    members: "list[Configured | Function]"
    protocol: Any
    allowed_protocols: Mapping[str, Any]
    reviewer: str | None
    require_reviewer_approval: bool
    max_iterations: int | None = None
    show_members_responses = False
    store_member_responses = True

    def __init__(self, **options: Unpack[Options]) -> None:
        _check(options)
        self.name = options.get("name") or options.get("id") or self._kind
        self.role = options.get("role")
        self.description = options.get("description")
        self.instructions = options.get("instructions")
        self.model = options.get("model")
        self._db = options.get("db")
        self.tools: list[Function | ToolSet] = list(as_tools(options.get("tools")))
        self.input_schema = options.get("input_schema")
        self.output_schema = options.get("output_schema")
        self.session_state = dict(options.get("session_state") or {})
        self.dependencies = dict(options.get("dependencies") or {})
        self.pre_hooks = list(options.get("pre_hooks") or ())
        self.post_hooks = list(options.get("post_hooks") or ())
        self.tool_hooks = list(options.get("tool_hooks") or ())
        self.add_history_to_context = options.get("add_history_to_context", False)
        self.max_history_tokens = options.get("max_history_tokens")
        self.num_history_runs = options.get("num_history_runs", None if self.max_history_tokens else 3)
        self.compaction = options.get("compaction")
        self.max_tool_result_chars = options.get("max_tool_result_chars")
        self.summary_instructions = options.get("summary_instructions")
        self.limits = as_limits(options.get("limits"))
        self.on_unknown_outcome = options.get("on_unknown_outcome")
        self.ray_options = dict(options.get("ray_options") or {})
        self.replicas = options.get("replicas")
        self.id = options.get("id")
        self.session_id = options.get("session_id")
        self.user_id = options.get("user_id")
        self.markdown = options.get("markdown", False)
        self.add_datetime_to_context = options.get("add_datetime_to_context", False)
        self.timezone_identifier = options.get("timezone_identifier")
        self.datetime_format = options.get("datetime_format")
        self.stream_events = options.get("stream_events")
        self.checkpoint = options.get("checkpoint")
        self.telemetry = options.get("telemetry", False)
        self._has_window = options.get("num_history_runs") is not None
        self._spec_trees: dict[object, tuple[ChangeTracker, SpecTree]] = {}

    @property
    def db(self) -> Db:
        """Without one of its own, a temporary one that lasts until the process ends."""
        return self._db or temporary_db()

    @db.setter
    def db(self, db: Db | None) -> None:
        """The database that stores its runs. If none was given, a temporary one that lasts until the process ends."""
        self._db = db

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec_trees": {}}

    def __fingerprint_state__(self) -> dict[str, Any]:
        """The attributes that stored fingerprints cover, where a protocol or a tool holds an agent."""
        unset = [name for name, default in _NEWER.items() if getattr(self, name) is default]
        added = ("_has_window", "_spec_trees", *_NO_PART_OF_AN_ANSWER, *unset)
        return {name: value for name, value in vars(self).items() if name not in added} | {"_lineups": {}}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"


def own_db(member: Configured) -> Db | None:
    return member._db


def check_policy(policy: object) -> None:
    if policy not in (None, "pause", "retry"):
        raise bad_value("on_unknown_outcome", policy, "'pause' or 'retry'")


def schema_of(option: str, given: Any) -> OutputSchema | None:
    if given is None:
        return None
    try:
        if isinstance(given, Mapping):
            from jsonschema import Draft202012Validator

            Draft202012Validator.check_schema(given)
        elif not (isinstance(given, type) or type(given).__module__ in ("types", "typing", "typing_extensions")):
            raise TypeError(f"It is a {type(given).__name__}.")
        return OutputSchema.of(given)
    except Exception as error:
        why = str(error).partition("\n")[0].partition(" Set `arbitrary")[0]
        wanted = "a type that pydantic validates, such as a BaseModel or list[int], or a JSON Schema"
        raise ConfigurationError(f"{option} must be {wanted}. {why}", option=option) from None


def _check(options: Options) -> None:
    given: Mapping[str, Any] = options
    check_id(**{name: given.get(name) for name in ("name", "id", "session_id", "user_id")})
    for name, (kind, wanted) in _TYPES.items():
        check_type(name, given.get(name), kind, wanted)
    for name in ("num_history_runs", "max_history_tokens", "max_tool_result_chars", "replicas"):
        if given.get(name) is not None:
            check_count(name, given[name])
    for name in ("input_schema", "output_schema"):
        # A model may name a class that is defined further down, so it is read at the first run.
        if not (isinstance(schema := given.get(name), type) and issubclass(schema, BaseModel)):
            schema_of(name, schema)
    if (checkpoint := given.get("checkpoint")) not in (None, "runs", "tool-batch", "tools"):
        raise bad_value("checkpoint", checkpoint, "'runs', 'tool-batch' or 'tools'. Every step is stored in any case")
    CurrentTime(given.get("timezone_identifier"), None)
    check_policy(given.get("on_unknown_outcome"))
    if callable(instructions := options.get("instructions")):
        check_parameters(instructions, HOOK_PARAMETERS, "instructions function")
    for hook in options.get("pre_hooks") or ():
        check_parameters(hook, ["run_input", *HOOK_PARAMETERS], "pre-hook")
    for hook in options.get("post_hooks") or ():
        check_parameters(hook, ["run_output", *HOOK_PARAMETERS], "post-hook")
    for hook in options.get("tool_hooks") or ():
        check_tool_hook(hook)


Member = Configured | Function


def is_team(member: object) -> TypeGuard[Configured]:
    return isinstance(member, Configured) and member._kind == "team"


def roster_of(team: Configured, has_model: bool) -> Roster:
    """Raises `ConfigurationError` if the members cannot be a team."""
    # Its own model can answer alone, as an agent's does.
    if not team.members and not (team.model and type(team.protocol) is Coordinate):
        raise no_members(team.name)
    members = _by_name(team.name, team.members)
    if team.reviewer is not None and team.reviewer not in members:
        raise ConfigurationError(
            f"The reviewer {team.reviewer!r} is not a member of {team.name}. {nearest(team.reviewer, members)}",
            option="reviewer",
        )
    if team.require_reviewer_approval and team.reviewer is None:
        raise ConfigurationError(f"{team.name} requires a reviewer's approval, but has none. Pass reviewer=.")
    return Roster(
        members=tuple(members),
        reviewer=team.reviewer,
        require_approval=team.require_reviewer_approval,
        has_model=has_model,
        roles={name: role_of(member) for name, member in members.items()},
        kinds={name: kind_of(member) for name, member in members.items()},
    )


def no_members(team: str) -> ConfigurationError:
    return ConfigurationError(f"{team} has no members. Pass members=[...], or use an Agent.", option="members")


def names_by_id(team: Configured) -> dict[str, str]:
    """Of the members that have both."""
    members = [each for each in team.members if isinstance(each, Configured)] if is_team(team) else []
    return {each.id: each.name for each in members if each.id and each.id != each.name}


def member_name(member: Member) -> str:
    return member.name if isinstance(member, Configured) else name_of(member)


def kind_of(member: Member) -> RunKind:
    return member._kind if isinstance(member, Configured) else "function"


def role_of(member: Member) -> str:
    if isinstance(member, Configured):
        return member.role or member.description or ""
    documented = inspect.isroutine(member) and inspect.getdoc(member)
    return documented.partition("\n")[0] if documented else ""


def check_member(member: object) -> None:
    if isinstance(member, Configured):
        return
    if not callable(member) or isinstance(member, type):
        raise ConfigurationError(f"A member is an Agent, a Team or a function, and not {member!r}.")
    check_parameters(member, [brief_parameter(member), "run_context"], "member")


def _by_name(team: str, members: Sequence[Member]) -> dict[str, Member]:
    refusal = partial(ConfigurationError, option="members")
    named: dict[str, Member] = {}
    for member in members:
        check_member(member)
        check_id(name=(name := member_name(member)))
        if name == "<lambda>":
            raise refusal("A function member is named after itself, and a lambda has no name. Use def.")
        if name in (SELF, SUPERVISOR):
            advice = "A supervisor goes in Hierarchical(supervisor=...)."
            raise refusal(f"{name!r} is reserved, and cannot name a member. {advice}")
        if name in named:
            raise refusal(f"Two members of {team} are named {name!r}. Give each a name of its own.")
        named[name] = member
    ids = [each.id for each in members if isinstance(each, Configured) and each.id not in (None, each.name)]
    if taken := next((id for id in ids if id in named or ids.count(id) > 1), None):
        raise refusal(f"{taken!r} is the id of a member of {team}, and the id or name of another.")
    return named
