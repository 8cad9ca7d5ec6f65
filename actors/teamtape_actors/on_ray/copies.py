"""An actor's copies of one driver's objects, by serial number. `pickling.py` is the driver's side."""

import enum
import functools
import importlib
import io
import pickle
import time
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple


class Renewal(enum.IntEnum):
    """What becomes of a copy whose original has changed."""

    REPLACE = 0
    IN_PLACE = 1
    INSTANCE = 2
    """In place, unless its class is now another."""


class Pickled(NamedTuple):
    version: int
    renewal: Renewal
    refers_to: tuple[int, ...]
    data: bytes | str
    """The pickle, or its name in the object store."""


Fetch = Callable[[str, bool], Any]
"""Reads from the object store by name. With True, its callers share one copy."""


@dataclass(slots=True)
class _Copy:
    value: Any
    version: int = 0
    """0 until it has been filled."""
    holds: tuple[Any, ...] = ()


class Copies:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self.last_heard = time.monotonic()

    def load(self, root: bytes | str, objects: Mapping[int, Pickled], fetch: Fetch) -> Any:
        self.last_heard = time.monotonic()
        return _Loading(self._copies, objects, fetch).reader(root).load()

    def release(self, is_gone: Callable[[int], bool]) -> bool:
        """Whether there was any to let go of."""
        gone = list(filter(is_gone, self._copies))
        for serial in gone:
            del self._copies[serial]
        return bool(gone)


class _Reader(pickle.Unpickler):
    loading: "_Loading"

    def persistent_load(self, name: int | str) -> Any:
        return self.loading.get(name) if isinstance(name, int) else self.loading.fetch(name, True)


class _Loading:
    def __init__(self, copies: dict[int, _Copy], objects: Mapping[int, Pickled], fetch: Fetch) -> None:
        self._copies, self._objects, self.fetch = copies, objects, fetch
        self._visited: set[int] = set()

    def reader(self, data: bytes | str) -> _Reader:
        reader = _Reader(io.BytesIO(data if isinstance(data, bytes) else self.fetch(data, False)))
        reader.loading = self
        return reader

    def get(self, serial: int) -> Any:
        if serial in self._visited:
            return self._copies[serial].value
        pickled, copy = self._objects[serial], self._copies.get(serial)
        if copy and copy.version >= pickled.version:
            self._visited.add(serial)
            # What it holds may have changed though it has not. A team that was pickled earlier undoes no change.
            holds = list(map(self.get, pickled.refers_to))
            if copy.version > pickled.version or all(a is b for a, b in zip(holds, copy.holds, strict=True)):
                return copy.value
            self._visited.remove(serial)
        reader = self.reader(pickled.data)
        value = reader.load()
        if serial in self._visited:  # Making it led back to it, as a function's closure can.
            return self._copies[serial].value
        if pickled.renewal == Renewal.INSTANCE:
            value = copy.value if copy and type(copy.value) is value else value.__new__(value)
        elif copy and pickled.renewal == Renewal.IN_PLACE:
            value = copy.value
        copy = self._copies[serial] = _Copy(value)
        self._visited.add(serial)
        reader.load()
        copy.version, copy.holds = pickled.version, tuple(map(self.get, pickled.refers_to))
        return value


# Pickles call these. A tool may be using the object on another thread, so they avoid emptying it first.


def itself(value: Any) -> Any:
    return value


def set_items(collection: Any, items: Any) -> None:
    if isinstance(collection, list):
        collection[:] = items
    elif isinstance(collection, set):
        collection.intersection_update(items)
        collection.update(items)
    else:
        for key in collection.keys() - items.keys():
            del collection[key]
        collection.update(items)
        if list(collection) != list(items):
            collection.clear()
            collection.update(items)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def set_class(kind: type, state: tuple[Any, Any, list[str]]) -> None:
    """As cloudpickle does, but an attribute that the original has lost goes."""
    fill, members, names = state
    fill(kind, members)
    for name in [name for name in vars(kind) if not name.startswith(("__", "_abc")) and name not in names]:
        with suppress(AttributeError):
            delattr(kind, name)


def set_state(value: Any, wrapped: tuple[Any]) -> None:
    """As pickle does, but an attribute that the original lacks goes, such as a value cached from the old ones."""
    [state], attributes = wrapped, vars(value) if type(value).__dictoffset__ else {}
    if state is not None and hasattr(type(value), "__setstate__"):
        attributes.clear()
        value.__setstate__(state)
        return
    state, slots = state if isinstance(state, tuple) else (state, None)
    set_items(attributes, state or {})
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)


def new_cell() -> types.CellType:
    return types.CellType()


def set_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    [cell.cell_contents] = contents


def set_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    set_rest, rest, _variables = state
    set_rest(function, rest)


def set_generic_model(kind: Any, state: tuple[Any, ...]) -> None:
    """Or else `Box[int]` in a tool would make a second class, of which its arguments are no instances."""
    set_rest, rest = state
    set_rest(kind, rest)
    origin, arguments = (kind.__pydantic_generic_metadata__[name] for name in ("origin", "args"))
    with suppress(ImportError, TypeError):  # It is private to pydantic.
        from pydantic._internal._generics import set_cached_generic_type

        set_cached_generic_type(origin, arguments, kind, origin, arguments)


def set_variable(namespace: dict[str, Any], name: str, value: Any) -> None:
    namespace[name] = value


def globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))
