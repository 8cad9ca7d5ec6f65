"""The tools of a file: import paths, with or without rules, and MCP servers."""

import os
from typing import Any

from teamtape.team.config import credentials
from teamtape.team.config.nodes import Node
from teamtape.team.config.values import Reader, parameters
from teamtape.tools import MCPTools, ToolSet, tool
from teamtape.tools.function import ToolOptions, marked_methods


def tool_of(node: Node, reader: Reader) -> Any:
    if not isinstance(node.value, dict):
        return _function(node, reader)
    if node.get("mcp"):
        return _server(node.fields(["mcp"])["mcp"], reader)
    fields = node.fields(["function", "mcp", *ToolOptions.__annotations__], import_path_advice(node))
    if "function" not in fields:
        raise node.error("a tool needs the key 'function', with its import path, or 'mcp'.")
    function = _function(fields.pop("function"), reader)
    with node.blamed():
        return tool(function, **reader.keywords(fields, ToolOptions.__annotations__))


def import_path_advice(node: Node) -> dict[str, str]:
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
            credentials.refuse_secret_entries(fields[name], instead)
    if "url" in fields:
        credentials.refuse_secret_url(fields["url"], "headers_env")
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
    if (name := credentials.variable_name(node)) not in os.environ:
        raise node.error(f"the MCP server needs the environment variable {name}, which is not set.")
    return os.environ[name]
