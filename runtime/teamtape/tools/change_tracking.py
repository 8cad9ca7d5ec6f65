"""Noticing that objects have changed, cheaply enough to do before every run."""

import operator
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from teamtape.tools.fingerprint import cell_contents

COLLECTIONS = (dict, list, tuple, set, frozenset, deque)
_COMPARED_BY_VALUE = (str, bytes, int, float)


class ChangeTracker:
    """What was read from some objects. It holds on to what it read, and compares by identity."""

    def __init__(self) -> None:
        self._taken: list[tuple[Callable[..., Iterable[Any]], tuple[Any, ...], tuple[Any, ...]]] = []

    def take(self, read: Callable[..., Iterable[Any]], *arguments: Any) -> tuple[Any, ...]:
        self._taken.append((read, arguments, found := tuple(read(*arguments))))
        return found

    def changed(self) -> bool:
        try:
            for read, arguments, then in self._taken:
                now = tuple(read(*arguments))
                if len(now) != len(then) or not (all(map(operator.is_, now, then)) or all(map(_same, now, then))):
                    return True
        except RuntimeError:  # Another thread is changing a collection just now.
            return True
        return False


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _COMPARED_BY_VALUE and a == b)


def items_of(collection: Any) -> Iterable[Any]:
    return (*collection, *collection.values()) if isinstance(collection, dict) else collection


def values_at(namespace: Mapping[str, Any], names: Iterable[str]) -> Iterable[Any]:
    return map(namespace.get, names)


def in_cells(*cells: types.CellType) -> Iterable[Any]:
    return map(cell_contents, cells)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots. None of the object's own code runs."""
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        found = {}
    if not hasattr(type(value), "__slots__"):
        return found
    found = dict(found)
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if vars(kind).get("__slots__") else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return found | (found.get("__pydantic_private__") or {})
