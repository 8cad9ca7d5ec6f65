"""From a file's nodes to a team. Its keys are the keywords of `Team` and `Agent`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from teamtape.agent import Agent
from teamtape.engine.spec import Compaction
from teamtape.protocols.interface import Roster
from teamtape.protocols.registry import BUILT_IN, as_protocol
from teamtape.schema.limits import Limits, as_limits
from teamtape.schema.steps import SUPERVISOR
from teamtape.team.agno import ADVICE
from teamtape.team.config.database import database
from teamtape.team.config.imports import has_module, is_import_path
from teamtape.team.config.models import Models
from teamtape.team.config.nodes import Node, same_name
from teamtape.team.config.reading import read_file
from teamtape.team.config.values import Reader, parameters
from teamtape.team.options import TEAM_OPTIONS, Member, Options, check_member, member_name
from teamtape.tools import MCPTools, ToolSet, as_tools, tool
from teamtape.tools.function import ToolOptions, marked_methods

TeamClass = Callable[..., Any]
"""`Team` or a subclass. It is passed in, since `Team` imports this module."""

_APPROVAL = "require_reviewer_approval"
_AGENT_KEYS = [name for name in Options.__annotations__ if name != "db"]
_TEAM_KEYS = [
    *_AGENT_KEYS,
    "members",
    "protocol",
    "allowed_protocols",
    "reviewer",
    "completion",
    _APPROVAL,
    *TEAM_OPTIONS,
]
_KINDS = Options.__annotations__ | TEAM_OPTIONS
_MISPLACED = (
    ADVICE
    | dict.fromkeys(Limits.model_fields, "It belongs under 'limits'.")
    | {
        "models": "It belongs at the top of the file, beside 'team'.",
        "db": "Members' runs go into the db of the top team.",
        "mode": "Write 'protocol'.",
    }
)


def team_from_file(
    path: str | os.PathLike[str], kind: TeamClass, nested: TeamClass, overrides: Mapping[str, Any]
) -> Any:
    """The top team is a `kind`, and the teams among its members are `nested`."""
    return team_from_nodes(read_file(path), path, kind, nested, overrides)


def team_from_nodes(
    root: Node, path: str | os.PathLike[str], kind: TeamClass, nested: TeamClass, overrides: Mapping[str, Any]
) -> Any:
    """Imports and other files are looked up beside `path`."""
    top = root.fields(["team", "models"], dict.fromkeys([*_TEAM_KEYS, "db"], "It belongs under 'team'."))
    if "team" not in top:
        raise root.error("the file needs the key 'team'.")
    reader = Reader(Path(path).expanduser().resolve().parent)
    models = Models(top.get("models"), reader)
    models.build_all()
    try:
        return _Builder(reader, models, nested).team(top["team"], kind, overrides, [*_TEAM_KEYS, "db"])
    except RecursionError:
        raise root.error("its teams are nested too deeply to build.") from None


def limits_of(node: Node) -> dict[str, Any]:
    chosen = {}
    for name, each in node.fields(Limits.model_fields).items():
        if each.value is None and not each.says_none():
            raise each.mismatch("a number, or none to lift the limit")
        chosen[name] = Reader(Path()).value(each, Limits.model_fields[name].annotation, name)
        with each.blamed():
            Limits(**chosen)
    return chosen


@dataclasses.dataclass(frozen=True)
class _Builder:
    reader: Reader
    models: Models
    nested: TeamClass

    def team(self, node: Node, kind: TeamClass, overrides: Mapping[str, Any], keys: list[str]) -> Any:
        fields = _with_completion(node.fields(keys, _MISPLACED))
        # What a keyword replaces is not built, so its modules and variables need not exist.
        replaced = {"protocol" if name == "mode" else name for name in overrides} - {"limits"}
        fields = {name: each for name, each in fields.items() if name not in replaced and _is_given(name, each)}
        keywords = self._options(fields)
        if "members" in fields:
            keywords["members"] = [self._member(each) for each in fields["members"].items()]
        if "limits" in overrides:
            overrides = {**overrides, "limits": keywords.get("limits", {}) | as_limits(overrides["limits"]).chosen()}
        keywords |= overrides
        with node.blamed():
            keywords |= _review(fields, keywords.get("members"))
            return kind(**keywords, **self._protocols(fields, keywords))

    def _protocols(self, fields: Mapping[str, Node], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Each is checked against the roster here, where its line is known."""
        shape = {name: keywords[name] for name in ("name", "id", "members", "reviewer", _APPROVAL) if name in keywords}
        roster, protocols = self.nested(**shape).roster(has_model=True), dict[str, Any]()
        if protocol := fields.get("protocol"):
            protocols["protocol"] = self._protocol(protocol, roster)
        if allowed := fields.get("allowed_protocols"):
            named = allowed.value if isinstance(allowed.value, dict) else {n.word(): n for n in allowed.items()}
            protocols["allowed_protocols"] = {name: self._protocol(each, roster) for name, each in named.items()}
        return protocols

    def _options(self, fields: Mapping[str, Node]) -> dict[str, Any]:
        given = [name for name in fields if name in _KINDS and _is_given(name, fields[name])]
        return {name: self._option(name, fields[name]) for name in given}

    def _option(self, name: str, node: Node) -> Any:
        match name:
            case "name" | "id" | "session_id" | "user_id":
                return node.word()
            case "model":
                return self.models.model(node)
            case "db":
                return database(node, self.reader.folder)
            case "limits":
                return limits_of(node)
            case "tools":
                return [made for each in node.items() for made in _tools(each, self.reader)]
            case "input_schema" | "output_schema":
                return node.plain() if isinstance(node.value, dict) else self.reader.imported(node)
            case "instructions" if isinstance(node.value, str) and self._is_function(node):
                return self.reader.imported(node)
            case "instructions" if node.get("function"):
                return self.reader.imported(node.fields(["function"])["function"])
            case "instructions":
                return self.reader.value(node, str | Sequence[str], name)
            case "compaction" if isinstance(node.value, dict):
                fields = node.fields(parameters(Compaction))
                model = fields.pop("model", None)
                compaction = self.reader.instance(node, Compaction, fields)
                return dataclasses.replace(compaction, model=self.models.model(model)) if model else compaction
            case "compaction":
                with node.blamed():
                    return Compaction(node.coerced(int))
            case "pre_hooks" | "post_hooks" | "tool_hooks":
                return [self.reader.imported(each) for each in node.items()]
            case "dependencies":
                return {key: self._dependency(each) for key, each in node.entries().items()}
        return self.reader.value(node, _KINDS[name], name)

    def _is_function(self, node: Node) -> bool:
        """Text such as `Language:French` only looks like an import path, so its module must exist."""
        return is_import_path(node.word()) and has_module(node.word(), self.reader.folder)

    def _dependency(self, node: Node) -> Any:
        return self.reader.imported(node.fields(["import"])["import"]) if node.get("import") else node.plain()

    def _member(self, node: Node, default_name: str | None = None) -> Member:
        if not isinstance(node.value, dict) or node.get("function"):
            path = node.fields(["function"])["function"] if isinstance(node.value, dict) else node
            member: Member = self.reader.imported(path)
            with node.blamed():
                check_member(member)
            return member
        fields = node.fields([*_TEAM_KEYS, "function"], _import_path_advice(node) | _MISPLACED)
        named: dict[str, Any] = {} if fields.keys() & {"name", "id"} else {"name": default_name}
        if named and default_name is None:
            raise node.error("this member needs the key 'name'.")
        if fields.keys() - set(_AGENT_KEYS):
            team: Member = self.team(node, self.nested, named, _TEAM_KEYS)
            return team
        with node.blamed():
            return Agent(**self._options(fields) | named)

    def _protocol(self, node: Node, roster: Roster) -> Any:
        name = node.get("name") if isinstance(node.value, dict) else node
        if name is None:
            node.fields(["name", *(key for each in BUILT_IN.values() for key in parameters(each))])
            raise node.error(f"{node.key} needs the key 'name': one of {', '.join(BUILT_IN)}, or an import path.")
        name = dataclasses.replace(name, key="protocol")
        kind = self.reader.imported(name) if is_import_path(name.word()) else BUILT_IN[name.choice(BUILT_IN)]
        takes = parameters(kind) if isinstance(kind, type) else {}
        fields = node.fields(["name", *takes], _MISPLACED) if isinstance(node.value, dict) else {}
        fields.pop("name", None)
        # In the user's own protocol, there is no telling which text names a member.
        members = [*roster.members, SUPERVISOR] if kind in BUILT_IN.values() else []
        reader = dataclasses.replace(self.reader, members=members, special=self._protocol_option)
        with node.blamed():
            protocol = as_protocol(reader.instance(node, kind, fields) if isinstance(kind, type) else kind)
            if check := getattr(protocol, "check", None):
                check(roster)
        return protocol

    def _protocol_option(self, node: Node, name: str) -> Any:
        """Protocols know nothing of models and agents, so their annotations cannot ask for one."""
        if name == "model" or name.endswith("_model"):
            return self.models.model(node)
        if name == SUPERVISOR:
            return self._member(node, SUPERVISOR)
        is_path = isinstance(node.value, str) and is_import_path(node.value)
        return self.reader.imported(node) if is_path else node.plain()


def _is_given(name: str, node: Node) -> bool:
    """Null is the same as leaving a key out, but for the one keyword whose default is not None and may be lifted."""
    return node.value is not None or (name == "num_history_runs" and node.says_none())


def _with_completion(fields: dict[str, Node]) -> dict[str, Node]:
    inner = fields.pop("completion").fields([_APPROVAL]) if "completion" in fields else {}
    if _APPROVAL in inner and _APPROVAL in fields:
        raise inner[_APPROVAL].error(f"{_APPROVAL} is also on line {fields[_APPROVAL].line}. Keep one of them.")
    fields |= inner
    if _APPROVAL in fields:
        fields[_APPROVAL].coerced(bool)  # A gate that is left blank must not pass for one that is off.
    return fields


def _review(fields: Mapping[str, Node], members: object) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if reviewer := fields.get("reviewer"):
        names = [member_name(each) for each in members] if isinstance(members, list | tuple) else []
        keywords["reviewer"] = same_name(reviewer.word(), names) or reviewer.word()
    if approval := fields.get(_APPROVAL):
        keywords[_APPROVAL] = approval.coerced(bool)
    return keywords


def _tools(node: Node, reader: Reader) -> list[Any]:
    if not isinstance(node.value, dict):
        return [_function(node, reader)]
    if node.get("mcp"):
        return [_server(node.fields(["mcp"])["mcp"], reader)]
    fields = node.fields(["function", "mcp", *ToolOptions.__annotations__], _import_path_advice(node))
    if "function" not in fields:
        raise node.error("a tool needs the key 'function', with its import path, or 'mcp'.")
    function = _function(fields.pop("function"), reader)
    with node.blamed():
        # The options are for each of a toolkit's tools.
        functions = [function] if callable(function) else as_tools([function])
        return [tool(each, **reader.keywords(fields, ToolOptions.__annotations__)) for each in functions]


def _import_path_advice(node: Node) -> dict[str, str]:
    """YAML reads `tools: search`, with its space, as a mapping."""
    entries = node.entries()
    return {
        key: f"If this is an import path, write it with no space: {key}:{each.value}"
        for key, each in entries.items()
        if len(entries) == 1 and isinstance(each.value, str) and each.value.isidentifier()
    }


def _function(node: Node, reader: Reader) -> Any:
    found = reader.imported(node)
    if not (callable(found) or isinstance(found, ToolSet) or marked_methods(found)):
        raise node.error(f"{node.word()} is not a function, but a {type(found).__name__}.")
    return found


def _server(node: Node, reader: Reader) -> MCPTools:
    kinds = parameters(MCPTools)
    fields = node.fields([*kinds, "pass_env", "headers_env"])
    for name, instead in (("env", "pass_env"), ("headers", "headers_env")):
        if name in fields:
            fields[name].refuse_secret_entries(instead)
    if "url" in fields:
        fields["url"].refuse_secret_url("headers_env")
    keywords = reader.keywords({name: each for name, each in fields.items() if name in kinds}, kinds)
    for each in fields["pass_env"].items() if "pass_env" in fields else ():
        keywords["env"] = {**(keywords.get("env") or {}), each.word(): _variable(each)}
    for header, each in fields["headers_env"].entries().items() if "headers_env" in fields else ():
        keywords["headers"] = {**(keywords.get("headers") or {}), header: _variable(each)}
    if "command" in keywords:
        keywords.setdefault("cwd", reader.folder)
    with node.blamed():
        return MCPTools(**keywords)


def _variable(node: Node) -> str:
    """Read at once, since building the team already asks the server for its tools."""
    if (name := node.variable_name()) not in os.environ:
        raise node.error(f"the MCP server needs the environment variable {name}, which is not set.")
    return os.environ[name]
