"""What a team's definition is built from, so that the next run can tell whether to build it again.

That is every setting, and all the code that fingerprints cover. It leaves out what the user's code may change by
running: the variables and attributes that it assigns, and the items of its collections. Inline, those would give the
team a new fingerprint after each run. Tools see them all the same: inline they are shared, and Ray sends them again.
"""

import dis
import functools
import os
import types
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from teamtape.models.base import Model
from teamtape.schema.errors import ConfigurationError
from teamtape.team.options import Configured
from teamtape.tools import Tool
from teamtape.tools.fingerprint import cached_properties, is_own_class, is_own_file, is_own_module, names_in, wrapped_by
from teamtape.tools.identity import COLLECTIONS, ChangeTracker, attributes_of, in_cells, items_of, values_at

_MOST_USER_OBJECTS = 1000
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"})
_NESTED = ("members", "instructions", "session_state", "ray_options", "limits", "allowed_protocols")
_CODE = ("tools", "pre_hooks", "post_hooks", "tool_hooks")
_VARIABLES = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


def tracker_of(top: Configured) -> ChangeTracker:
    walk = _Walk()
    walk.tracker.take(values_at, os.environ, _VARIABLES)
    walk.visit(top)
    return walk.tracker


class _Walk:
    def __init__(self) -> None:
        self.tracker = ChangeTracker()
        self._seen: dict[int, object] = {}
        self._waiting: deque[object] = deque()
        self._assigned: set[str] = set()
        self._named: set[str] = set()
        self._functions: list[types.FunctionType] = []
        self._objects: list[object] = []

    def visit(self, top: Configured) -> None:
        self._waiting.append(top)
        while self._waiting:
            value = self._waiting.popleft()
            if type(value) not in _SCALARS and self._is_new(value):
                with suppress(Exception):  # Proxies and half-built objects can raise on any access.
                    self._look_at(value)
        # Only now is it known what the code assigns.
        for function in self._functions:
            self._take_variables(function)
        for value in self._objects:
            self._take_attributes(value)

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _look_at(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Configured):
            self._member(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif (wrapped := wrapped_by(value)) is not None:
            self._waiting += wrapped
        elif isinstance(value, COLLECTIONS):
            if len(value) <= 100:  # It may be a table of functions or of models.
                self._waiting += [each for each in items_of(value) if callable(each) or isinstance(each, Model)]
        elif kind.__module__.startswith("teamtape."):
            self._settings(self.tracker.take(_attributes, value, cached_properties(value.__class__)))
        elif isinstance(value, Model | Tool) or (
            len(self._objects) < _MOST_USER_OBJECTS and is_own_class(value if isinstance(value, type) else kind)
        ):
            self._objects.append(value)
            if isinstance(value, type):
                self._waiting += [*value.__bases__, *_members(value, frozenset())]
            else:
                self._waiting += [kind, *attributes_of(value).values()]

    def _member(self, member: Configured) -> None:
        self.tracker.take(items_of, vars(member))
        for name, value in vars(member).items():
            if name in (*_NESTED, *_CODE, "model", "protocol", "input_schema", "output_schema", "compaction"):
                self._settings([value])
            elif isinstance(value, dict | list) and name != "_spec_trees":
                self.tracker.take(items_of, value)

    def _settings(self, values: Iterable[Any]) -> None:
        """Collections that no tool changes, to any depth."""
        pending = list(values)
        while pending:
            if not isinstance(value := pending.pop(), COLLECTIONS):
                self._waiting.append(value)
            elif isinstance(value, tuple | frozenset):
                pending += value
            elif self._is_new(value):
                pending += self.tracker.take(items_of, value)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._waiting += in_cells(*function.__closure__ or ())
        if is_own_file(code.co_filename):
            self._functions.append(function)
            self._named.update(names_in(code)[1])
            if code.co_name not in ("__init__", "__post_init__"):
                self._assigned |= _assigned_by(code)
            for namespace, names in _namespaces(function):
                self._waiting += values_at(namespace, names)

    def _take_variables(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.tracker.take(_code_and_cells, function, *(cell for name, cell in cells if name not in self._assigned))
        for namespace, names in _namespaces(function):
            if kept := [name for name in names if name not in self._assigned]:
                self.tracker.take(values_at, namespace, kept)

    def _take_attributes(self, value: Any) -> None:
        skipped = frozenset() if _runs_as_copy(value) else frozenset(self._assigned)
        if isinstance(value, type):
            self.tracker.take(_members, value, skipped)
            return
        self.tracker.take(_attributes, value, skipped | cached_properties(value.__class__))
        for name, item in attributes_of(value).items() if isinstance(value, Model) else ():
            if isinstance(item, dict | list) and (name == "fallbacks" or name not in self._named):
                self.tracker.take(items_of, item)


def _runs_as_copy(value: object) -> bool:
    """Such a model is not changed by running, so each change is the user's."""
    with suppress(ConfigurationError):
        return isinstance(value, Model) and value.resolved() is not value
    return True


def _namespaces(function: types.FunctionType) -> list[tuple[Mapping[str, Any], list[str]]]:
    """The globals that it reads, and what `helpers.clean` may refer to in the user's modules."""
    global_names, all_names = names_in(function.__code__)
    found: list[tuple[Mapping[str, Any], list[str]]] = [(function.__globals__, list(global_names))]
    for namespace, names in found:
        for value in values_at(namespace, names):
            is_new = type(value) is types.ModuleType and not any(vars(value) is each for each, _ in found)
            if is_new and is_own_module(value):
                found.append((vars(value), [name for name in all_names if name in vars(value)]))
    return found


def _code_and_cells(function: types.FunctionType, *cells: types.CellType) -> Iterable[Any]:
    return (function.__code__, function.__defaults__, *in_cells(*cells))


def _attributes(value: object, skipped: frozenset[str]) -> Iterable[Any]:
    found = attributes_of(value)
    return [item for name, item in found.items() if name not in skipped] if skipped else items_of(found)


def _members(kind: type, skipped: frozenset[str]) -> Iterable[Any]:
    members = (item for item in vars(kind).items() if item[0] not in skipped)
    return [member for name, member in members if not name.startswith("__") or type(member) is types.FunctionType]


@functools.lru_cache(maxsize=4096)
def _assigned_by(code: types.CodeType) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in _STORES)
    return own.union(*(_assigned_by(each) for each in code.co_consts if isinstance(each, types.CodeType)))
