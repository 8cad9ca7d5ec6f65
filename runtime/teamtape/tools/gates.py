"""A tool's rules, when the user's code calls it directly inside a run.

The engine applies the rules of the tool that the model called, which include those of any tool that it visibly wraps.
No other direct call can pause the run, so one that needs a person is refused.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from teamtape.schema.base import Json
from teamtape.schema.errors import ToolRefusedError
from teamtape.tools.conversion import to_json
from teamtape.tools.references import reachable


class Gate(NamedTuple):
    """The rules of a tool that stand between a call and its function."""

    function: Any
    requires_confirmation: bool
    external_execution: bool
    permission: str | None


@dataclass(eq=False)
class Caller:
    """User code that a run is executing."""

    code: Any
    permissions: frozenset[str]
    passed: Sequence[Gate] = ()
    """The gates that the engine has taken this call through."""
    confirmed: dict[str, Json] | None = None
    made: list[tuple[Gate, list[Any]]] = field(default_factory=list)
    """The direct calls that this confirmation has covered."""


_current: ContextVar[Caller | None] = ContextVar("teamtape_caller", default=None)
_active: set[Caller] = set()


@contextmanager
def inside_run(caller: Caller) -> Iterator[None]:
    token = _current.set(caller)
    _active.add(caller)
    try:
        yield
    finally:
        _active.discard(caller)
        _current.reset(token)


def check_direct_call(name: str, gate: Gate, arguments: Sequence[Any]) -> None:
    """Raises `ToolRefusedError`. Outside any run, every call is allowed."""
    for caller in _callers(gate):
        if gate in caller.passed:
            continue
        if gate.permission and gate.permission not in caller.permissions:
            raise ToolRefusedError(f"{name} was not called: this run does not have the permission {gate.permission!r}.")
        if gate.external_execution:
            raise ToolRefusedError(f"{name} was not called: it is for the caller to execute. {_ADVICE}")
        if gate.requires_confirmation and not _is_confirmed(caller, gate, arguments):
            raise ToolRefusedError(f"{name} was not called: it requires a person's confirmation. {_ADVICE}")


_ADVICE = "A direct call cannot pause the run. Let the model call it, or wrap it with functools.wraps or partial."


def _callers(gate: Gate) -> list[Caller]:
    if (caller := _current.get()) in _active:
        return [caller]
    if caller is None and threading.current_thread() is threading.main_thread():
        return []
    # A thread that a tool starts has none of its context, and a task that outlives its tool may serve other runs.
    # Either is taken for any running code that knows this tool.
    others = [each for each in _active.copy() if any(found is gate.function for found in reachable(each.code))]
    return [caller, *others] if caller else others


def _is_confirmed(caller: Caller, gate: Gate, arguments: Sequence[Any]) -> bool:
    """A confirmation of the calling tool covers, once, a call that passes on values which that person saw."""
    if caller.confirmed is None:
        return False
    seen, passed = list(_values(caller.confirmed)), list(_values(list(arguments)))
    if (gate, passed) in caller.made or (seen and not passed) or not all(value in seen for value in passed):
        return False
    caller.made.append((gate, passed))
    return True


def _values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif isinstance(value, BaseModel):
        yield from _values(value.model_dump(mode="json", exclude_unset=True))
    elif isinstance(data := to_json(value, lenient=True), str | int | float) and not hasattr(value, "__dict__"):
        yield data
