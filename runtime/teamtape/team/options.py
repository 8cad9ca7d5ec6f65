"""What teams and agents are made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypedDict, Unpack

from pydantic import BaseModel

from teamtape.engine.hooks import HOOK_PARAMETERS
from teamtape.engine.spec import SpecTree
from teamtape.models.base import Model
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.limits import Limits, as_limits
from teamtape.schema.names import check_count, check_id, check_type
from teamtape.stores.db import Db
from teamtape.team.connection import temporary_db
from teamtape.tools import ToolSet, as_tools, check_parameters, check_tool_hook
from teamtape.tools.change_tracking import ChangeTracker

Function = Callable[..., Any]


class Options(TypedDict, total=False):
    """The keywords of both `Agent` and `Team`. docs/api.md explains each."""

    name: str
    role: str | None
    description: str | None
    instructions: str | Sequence[str] | None
    model: Model | None
    db: Db | None
    tools: Iterable[Function | ToolSet | object] | None
    output_schema: type[BaseModel] | None
    session_state: Mapping[str, Any] | None
    dependencies: Mapping[str, Any] | None
    pre_hooks: Sequence[Function] | None
    post_hooks: Sequence[Function] | None
    tool_hooks: Sequence[Function] | None
    add_history_to_context: bool
    num_history_runs: int | None
    max_history_tokens: int | None
    summary_instructions: str | None
    limits: Limits | Mapping[str, Any] | None
    on_unknown_outcome: Literal["pause", "retry"] | None
    ray_options: Mapping[str, Any] | None
    replicas: int | None


_TYPES: dict[str, tuple[Any, str]] = {
    "role": (str, "text"),
    "description": (str, "text"),
    "instructions": (str | list | tuple, "text, or a list of texts"),
    "model": (Model, "a model, such as OpenAIChat(id=...)"),
    "db": (Db, "a database, such as SqliteDb(db_file=...)"),
    "session_state": (Mapping, "a dict"),
    "dependencies": (Mapping, "a dict"),
    "pre_hooks": (list | tuple, "a list of functions"),
    "post_hooks": (list | tuple, "a list of functions"),
    "tool_hooks": (list | tuple, "a list of functions"),
    "add_history_to_context": (bool, "True or False"),
    "summary_instructions": (str, "text"),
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

    def __init__(self, **options: Unpack[Options]) -> None:
        _check(options)
        self.name = options.get("name") or self._kind
        self.role = options.get("role")
        self.description = options.get("description")
        self.instructions = options.get("instructions")
        self.model = options.get("model")
        self._db = options.get("db")
        self.tools: list[Function | ToolSet] = list(as_tools(options.get("tools")))
        self.output_schema = options.get("output_schema")
        self.session_state = dict(options.get("session_state") or {})
        self.dependencies = dict(options.get("dependencies") or {})
        self.pre_hooks = list(options.get("pre_hooks") or ())
        self.post_hooks = list(options.get("post_hooks") or ())
        self.tool_hooks = list(options.get("tool_hooks") or ())
        self.add_history_to_context = options.get("add_history_to_context", False)
        self.max_history_tokens = options.get("max_history_tokens")
        self.num_history_runs = options.get("num_history_runs", None if self.max_history_tokens else 3)
        self.summary_instructions = options.get("summary_instructions")
        self.limits = as_limits(options.get("limits"))
        self.on_unknown_outcome = options.get("on_unknown_outcome")
        self.ray_options = dict(options.get("ray_options") or {})
        self.replicas = options.get("replicas")
        self._has_window = options.get("num_history_runs") is not None
        self._spec_trees: dict[object, tuple[ChangeTracker, SpecTree]] = {}

    @property
    def db(self) -> Db:
        """Without one of its own, a temporary one that lasts until the process ends."""
        return self._db or temporary_db()

    @db.setter
    def db(self, db: Db | None) -> None:
        self._db = db

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec_trees": {}}

    def __fingerprint_state__(self) -> dict[str, Any]:
        """The attributes that stored fingerprints cover, where a protocol or a tool holds an agent."""
        added = ("_has_window", "_spec_trees")
        return {name: value for name, value in vars(self).items() if name not in added} | {"_lineups": {}}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"


def own_db(member: Configured) -> Db | None:
    return member._db


def check_policy(policy: object) -> None:
    if policy not in (None, "pause", "retry"):
        raise ConfigurationError(
            f"on_unknown_outcome={policy!r} must be 'pause' or 'retry'.", option="on_unknown_outcome"
        )


def _check(options: Options) -> None:
    given: Mapping[str, Any] = options
    check_id(name=options.get("name"))
    for name, (kind, wanted) in _TYPES.items():
        check_type(name, given.get(name), kind, wanted)
    for name in ("num_history_runs", "max_history_tokens", "replicas"):
        if given.get(name) is not None:
            check_count(name, given[name])
    schema = given.get("output_schema")
    if schema is not None and not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise ConfigurationError(
            f"output_schema must be a subclass of pydantic's BaseModel, and is {schema!r}.", option="output_schema"
        )
    check_policy(given.get("on_unknown_outcome"))
    for hook in options.get("pre_hooks") or ():
        check_parameters(hook, ["run_input", *HOOK_PARAMETERS], "pre-hook")
    for hook in options.get("post_hooks") or ():
        check_parameters(hook, ["run_output", *HOOK_PARAMETERS], "post-hook")
    for hook in options.get("tool_hooks") or ():
        check_tool_hook(hook)
