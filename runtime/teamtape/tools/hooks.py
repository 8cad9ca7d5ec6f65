"""Middleware around one tool call."""

import asyncio
import concurrent.futures
import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from teamtape.blocking import is_running_here
from teamtape.schema.base import Json
from teamtape.schema.errors import ToolHookError
from teamtape.tools.calling import UserFunction, call_by_name, check_parameters, is_async, parameters_of
from teamtape.tools.context import RunContext
from teamtape.tools.conversion import to_json

_NAMES = ("function_name", "function_call", "arguments", "run_context")
_ALIASES = {"name": "function_name", "func": "function_call", "function": "function_call", "args": "arguments"}


def check_tool_hook(hook: UserFunction) -> None:
    """Raise `ConfigurationError` if the hook requires something that tool hooks are not given."""
    check_parameters(hook, [*_NAMES, *_ALIASES], "tool hook")


@dataclass
class HookedCall:
    """Runs a tool inside its hooks, and holds them to the rules that the engine has promised for the tool."""

    name: str
    run_tool: Callable[[dict[str, Json]], Awaitable[Any]]
    hooks: Sequence[UserFunction]
    context: RunContext
    may_repeat: bool
    confirmed: dict[str, Json] | None
    """The only arguments that the tool may be given, if a person confirmed it."""
    _has_run: bool = False
    _is_over: bool = False
    _started_by_threads: set[concurrent.futures.Future[Any]] = field(default_factory=set)

    async def run(self, arguments: dict[str, Json]) -> Any:
        try:
            return await self._enter(0, **copy.deepcopy(arguments))
        finally:
            # A blocking hook lives on after a cancellation, but must start nothing.
            self._is_over = True
            for future in list(self._started_by_threads):
                future.cancel()

    async def _enter(self, depth: int, /, **arguments: Any) -> Any:
        if self._is_over:
            raise ToolHookError(f"A hook called {self.name} after the call had ended.")
        if depth == len(self.hooks):
            return await self._run_guarded(to_json(arguments, lenient=True))
        hook = self.hooks[depth]
        proceed: UserFunction = functools.partial(self._enter, depth + 1)
        if not is_async(hook):
            proceed = functools.partial(self._enter_from_thread, asyncio.get_running_loop(), depth + 1)
        offered = dict(zip(_NAMES, (self.name, proceed, arguments, self.context), strict=True))
        aliased = {alias: offered[name] for alias, name in _ALIASES.items() if alias in parameters_of(hook)}
        return await call_by_name(hook, offered | aliased)

    def _enter_from_thread(self, loop: asyncio.AbstractEventLoop, depth: int, /, **arguments: Any) -> Any:
        inner = self._enter(depth, **arguments)
        if is_running_here(loop):  # An async hook behind a sync decorator, which will await this.
            return inner
        future = asyncio.run_coroutine_threadsafe(inner, loop)
        self._started_by_threads.add(future)
        if self._is_over:
            future.cancel()
        return future.result()

    async def _run_guarded(self, arguments: dict[str, Json]) -> Any:
        if self.confirmed is not None and arguments != self.confirmed:
            raise ToolHookError(f"A hook changed the arguments of {self.name}, which a person had confirmed.")
        if self._has_run and not self.may_repeat:
            raise ToolHookError(f"A hook called {self.name} twice. Mark the tool idempotent=True if that is safe.")
        self._has_run = True
        return await self.run_tool(arguments if self.confirmed is None else self.confirmed)
