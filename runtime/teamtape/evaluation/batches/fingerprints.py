"""The fingerprints that an evaluation stores.

Stable ones leave out the variables that the code seems to write to, so they outlast a run. They name scorers, and are
all that format 1 has. Exact ones guess nothing, and look inside libraries' objects too.
"""

import contextlib
import dis
import hashlib
import pickle
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from teamtape.testing.scripted_model import ScriptedModel
from teamtape.tools.fingerprint import Walk, is_own_class, is_own_file
from teamtape.tools.identity import cell_contents

K = TypeVar("K")

_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")
_MUTATOR = re.compile("add|(append|extend|pop)(left)?|clear|discard|insert|popitem|remove|setdefault|update")


def stable_fingerprints(values: Mapping[K, Any]) -> dict[K, str]:
    written = _Written()
    # One function may write what another only reads, so all are looked through first.
    _StableWalk(None, written).digest(list(values.values()))
    return {key: _StableWalk(value, written).digest(value) for key, value in values.items()}


def exact_fingerprints(values: Mapping[K, Any]) -> dict[K, str]:
    pickled: dict[int, tuple[Any, str]] = {}
    return {key: _ExactWalk(value, pickled).digest(value) for key, value in values.items()}


class _ExactWalk(Walk):
    def __init__(self, root: Any, pickled: dict[int, tuple[Any, str]]) -> None:
        super().__init__(root, identity=False)
        self._pickled = pickled

    def of_data(self, value: Any) -> list[str]:
        order = self.digests(*value) if isinstance(value, dict) else []
        return [*super().of_data(value), *order]

    def of_opaque(self, value: Any) -> list[str]:
        """Such as a data frame. A client or a lock cannot be pickled, and counts by its type alone."""
        if id(value) not in self._pickled:
            hashed, found = hashlib.blake2b(), ""
            pickler = pickle.Pickler(types.SimpleNamespace(write=hashed.update), protocol=5)
            pickler.fast = True  # Or else equal objects differ by which of their parts are shared.
            with contextlib.suppress(Exception):
                pickler.dump(value)
                found = hashed.hexdigest()
            self._pickled[id(value)] = value, found
        return [*super().of_opaque(value), self._pickled[id(value)][1]]


@dataclass
class _Written:
    objects: set[int] = field(default_factory=set)
    variables: set[tuple[int, str]] = field(default_factory=set)
    """The globals or the cell that holds each, with its name."""
    attributes: set[str] = field(default_factory=set)

    def note(self, function: types.FunctionType) -> None:
        cells = _cells(function)
        for scope, name, *path in _writes(function.__code__):
            holder = function.__globals__ if scope == "global" else cells.get(name)
            if name == "self" and function.__name__ not in ("__init__", "__post_init__"):
                self.attributes.update(path[:1])
            elif holder is not None and not path:
                self.variables.add((id(holder), name))
            elif holder is not None:
                value = holder.get(name) if isinstance(holder, dict) else cell_contents(holder)
                while path and isinstance(value, types.ModuleType | type):
                    value = vars(value).get(path.pop(0))
                self.objects.add(id(value))


class _StableWalk(Walk):
    def __init__(self, root: Any, written: _Written) -> None:
        super().__init__(root, identity=False)
        self._written = written

    def of_data(self, value: Any) -> list[str]:
        if id(value) in self._written.objects:
            return self.digests(type(value))
        if isinstance(value, ScriptedModel):
            return self.digests(value.describe() | {"script": value.script})
        attributes = getattr(value, "__dict__", {}) if is_own_class(type(value)) else {}
        if self._written.attributes.intersection(attributes):
            kept = {name: item for name, item in attributes.items() if name not in self._written.attributes}
            return self.digests(type(value), kept)
        return super().of_data(value)

    def of_function(self, function: types.FunctionType) -> list[str]:
        if not is_own_file(function.__code__.co_filename):
            return super().of_function(function)
        self._written.note(function)
        assigned, scope = self._written.variables, function.__globals__
        names = {name: value for name, value in scope.items() if (id(scope), name) not in assigned}
        cells = [types.CellType() if (id(cell), name) in assigned else cell for name, cell in _cells(function).items()]
        twin = types.FunctionType(function.__code__, names, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        return super().of_function(twin)


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _writes(code: types.CodeType) -> Iterator[tuple[str, ...]]:
    """For each write: whether its variable is global, its name, and the attributes on the way to the write.

    The steps of `cache.items[key] = 1` all start at one place in the source, which is how they are put together.
    """
    chains: dict[object, tuple[str, ...]] = {}
    for step in dis.get_instructions(code):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        scope = "global" if step.opname.endswith("GLOBAL") else "local"
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield scope, step.argval
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")) and isinstance(step.argval, str):
            chains[start] = (scope, step.argval)
        elif start in chains and step.opname in ("LOAD_ATTR", "LOAD_METHOD", *_STORES):
            chains[start] += (step.argval or "",)
            if step.opname in _STORES or _MUTATOR.fullmatch(step.argval):
                yield chains[start]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _writes(constant)
