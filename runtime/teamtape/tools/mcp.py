"""The tools of an MCP server, as ordinary tools."""

import asyncio
import concurrent.futures
import contextlib
import functools
import importlib
import os
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from teamtape.schema.base import Json, digest
from teamtape.schema.chat import ToolSpec
from teamtape.schema.errors import ConfigurationError, MCPToolError
from teamtape.tools.arguments import parse_arguments, problems_with, refusal
from teamtape.tools.calling import call_user
from teamtape.tools.context import RunContext
from teamtape.tools.function import Tool, ToolOptions, ToolSet
from teamtape.tools.mcp_server import MCPServer
from teamtape.tools.resources import Resource

if TYPE_CHECKING:
    from teamtape.tools.mcp_connection import Connection

_Flag = bool | Collection[str] | Mapping[str, bool]


class MCPTools(ToolSet):
    """Put this in `tools=[...]` to use a server's tools: `MCPTools("uvx some-server")` or `MCPTools(url=...)`.

    A `command` is started once in each actor that calls it, with `env` and only a few basic variables besides.
    The tools are listed once in a process, when the first team that has them is built.

    Each rule is one value for all the tools, or goes by the server's names for them:
    `requires_confirmation=["delete"]`, `timeout={"search": 10}`. What a server claims about its own tools is not
    trusted: none is idempotent unless you say so. `tool_name_prefix` keeps two servers' names apart.

    A fingerprint covers a tool's schema, its rules and the server's program or host, but no argument or path.
    """

    def __init__(
        self,
        command: str | Sequence[str] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        include_tools: Collection[str] | None = None,
        exclude_tools: Collection[str] = (),
        tool_name_prefix: str | None = None,
        requires_confirmation: _Flag = False,
        idempotent: _Flag = False,
        permission: str | Mapping[str, str] | None = None,
        timeout: float | Mapping[str, float] | None = None,
        connect_timeout: float = 60,
    ) -> None:
        if command is not None and url is None and not headers:
            self._server = MCPServer.over_stdio(command, env or {}, cwd, connect_timeout)
        elif url is not None and command is None and not env and cwd is None:
            self._server = MCPServer.over_http(url, headers or {}, connect_timeout)
        else:
            raise ConfigurationError("MCPTools takes either a command (with env, cwd) or a url (with headers).")
        self._include = None if include_tools is None else _names(include_tools)
        self._exclude = _names(exclude_tools)
        self._prefix = f"{tool_name_prefix}_" if tool_name_prefix else ""
        self._rules: dict[str, Any] = {"permission": permission, "timeout": timeout}
        for option, flag in (("requires_confirmation", requires_confirmation), ("idempotent", idempotent)):
            self._rules[option] = flag if isinstance(flag, bool | Mapping) else dict.fromkeys(_names(flag), True)

    def tools(self) -> Sequence[Tool]:
        """List the server's tools, filtered and renamed, with their rules applied."""
        specs = _list_tools(self._server)
        self._check_names([spec.name for spec in specs])
        connection = Resource(functools.partial(_connected, self._server))
        chosen = {
            spec.name: spec
            for spec in specs
            if spec.name not in self._exclude and (self._include is None or spec.name in self._include)
        }
        names = _valid_names([self._prefix + name for name in chosen])
        return [
            _RemoteTool(self._server, spec, connection, **self._options_for(spec, name))
            for spec, name in zip(chosen.values(), names, strict=True)
        ]

    def _check_names(self, listed: list[str]) -> None:
        """A misspelt name would otherwise leave a tool without its gate."""
        by_name = {option: rule for option, rule in self._rules.items() if isinstance(rule, Mapping)}
        for option, names in {"include_tools": self._include or (), "exclude_tools": self._exclude, **by_name}.items():
            for name in names:
                if name not in listed:
                    raise ConfigurationError(
                        f"{option} names {name!r}, but the MCP server {self._server.label} has no such tool. "
                        f"It has: {', '.join(listed) or 'none'}.",
                        option=option,
                    )

    def _options_for(self, spec: ToolSpec, name: str) -> Any:
        options = {"name": name}
        for option, rule in self._rules.items():
            if not isinstance(rule, Mapping):
                options[option] = rule
            elif spec.name in rule:
                options[option] = rule[spec.name]
        return options

    def __repr__(self) -> str:
        return f"MCPTools({self._server.label})"


def _valid_names(names: list[str]) -> list[str]:
    """MCP allows dots, slashes and longer names, and model servers do not. Those that would collide get a suffix."""
    plain = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] for name in names]
    return [
        valid if valid == name or plain.count(valid) == 1 else f"{valid[:55]}_{digest(name)[:8]}"
        for name, valid in zip(names, plain, strict=True)
    ]


def _names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class _RemoteTool(Tool):
    def __init__(self, server: MCPServer, listed: ToolSpec, connection: Resource, **rules: Unpack[ToolOptions]) -> None:
        super().__init__(functools.partial(_call_once, server, listed.name), **rules)
        self._listed = listed
        self._dependency = f"mcp:{connection.key}"
        self.resources = {self._dependency: connection}

    @functools.cached_property
    def spec(self) -> ToolSpec:
        description = self._listed.description if self._description is None else self._description
        return ToolSpec(name=self.name, description=description, parameters=self._listed.parameters)

    @property
    def takes_context(self) -> bool:
        return False

    def check(self, arguments: str) -> dict[str, Json]:
        parsed = parse_arguments(arguments)
        if problems := problems_with(parsed, self._listed.parameters):
            raise refusal(problems)
        return parsed

    async def _run(self, arguments: dict[str, Json], context: RunContext) -> Any:
        connection = context.dependencies.get(self._dependency)
        if connection is None:
            return await self.function(**arguments)
        return await connection.call(self._listed.name, arguments)


@contextlib.asynccontextmanager
async def _connected(server: MCPServer) -> AsyncIterator["Connection"]:
    try:
        # The import takes about a second, for which the loop's other runs need not wait.
        module = await call_user(importlib.import_module, "teamtape.tools.mcp_connection")
    except ImportError as error:
        raise ConfigurationError(f"MCPTools needs an extra: pip install 'teamtape[mcp]' ({error}).") from None
    async with contextlib.aclosing(module.Connection(server)) as connection:
        yield connection


async def _call_once(server: MCPServer, name: str, /, **arguments: Json) -> Any:
    """A call outside any run, on a connection of its own."""
    async with _connected(server) as connection:
        return await connection.call(name, arguments)


@functools.lru_cache(maxsize=256)
def _list_tools(server: MCPServer) -> tuple[ToolSpec, ...]:
    async def ask() -> tuple[ToolSpec, ...]:
        async with _connected(server) as connection:
            return tuple(await connection.list_tools())

    # On a thread, since this one may be running a loop already.
    with concurrent.futures.ThreadPoolExecutor(max_workers=1) as thread:
        try:
            return thread.submit(lambda: asyncio.run(ask())).result()
        except MCPToolError as error:
            raise ConfigurationError(str(error)) from None
