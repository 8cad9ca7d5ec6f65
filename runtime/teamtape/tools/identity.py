"""Whether one of the user's objects is still the same: serial numbers, and noticing changes before every run.

Unlike `id()`, a serial number is never given to another object.
"""

import functools
import gc
import itertools
import operator
import os
import secrets
import sys
import threading
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

# A search for garbage does not enter a larger collection. What that holds counts as alive until it has gone.
_MOST_ITEMS = 1000
_LEAST_SWEPT = 256

_serials = itertools.count(1)
_lock = threading.RLock()
_identities: dict[int, "Identity"] = {}
_held: dict[int, Any] = {}
"""Lists, dicts and cells take no weak references. They are held, so that their ids stay theirs, until a sweep."""
_next_sweep = _LEAST_SWEPT


@dataclass(eq=False, slots=True)
class Identity:
    serial: int = field(default_factory=lambda: next(_serials))
    reference: object = None
    parts: dict[str, "Identity"] = field(default_factory=dict)
    """What lives as long as the object and is no object itself, such as the variables of a namespace."""
    digest: bytes = b""
    """Of the object as it was last pickled."""
    version: int = 0
    numbers_contents: bool | None = None
    """Whether what it holds gets serial numbers too. Decided once, so that it pickles the same way each time."""

    def part(self, name: str) -> "Identity":
        with _lock:
            return self.parts.get(name) or self.parts.setdefault(name, Identity())


def process_name() -> str:
    """Tells this process's serial numbers from those of any other."""
    return _name_of_process(os.getpid())


@functools.cache
def _name_of_process(pid: int) -> str:
    return secrets.token_hex(8)


def numbered_ids() -> Container[int]:
    """The ids of the objects that have a serial number, now and later."""
    return _identities.keys()


def identity_of(value: object) -> Identity:
    key = id(value)
    with _lock:
        if (identity := _identities.get(key)) is None:
            if len(_held) >= _next_sweep:
                sweep()
            identity = _identities[key] = Identity()
            try:
                identity.reference = weakref.ref(value, lambda _, forget=_identities.pop: forget(key, None))  # type: ignore[misc]
            except TypeError:
                _held[key] = value
        return identity


def living() -> tuple[int, set[int]]:
    """A bound on the serial numbers given so far, and those below it whose objects are alive."""
    with _lock:
        sweep()
        identities = _identities.copy().values()
        return next(_serials), {each.serial for whole in identities for each in (whole, *whole.parts.values())}


def sweep() -> None:
    """Let go of the held objects that nothing else can reach."""
    global _next_sweep
    with _lock:
        # Twice, since another thread may move a reference while they are being counted.
        for key in _unreachable(_unreachable(list(_held))):
            if key in _held:
                del _identities[key], _held[key]
        _next_sweep = max(_LEAST_SWEPT, 2 * len(_held))


def _unreachable(keys: list[int]) -> list[int]:
    """As Python's collector does it: an object is alive if it has more references than the graph accounts for."""
    if not keys:
        return []
    objects, edges = _graph(keys)
    objects[0] = object()  # Shows how many references the counting itself makes.
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    inner = Counter(itertools.chain(_held, *edges.values()))
    alive = {key for key, count in counts.items() if count - counts[0] > inner[key]}
    waiting = list(alive)
    while waiting:
        found = set(edges.get(waiting.pop(), ())) - alive
        alive |= found
        waiting += found
    return [key for key in keys if key not in alive]


def _graph(keys: list[int]) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """What the held objects reach, short of modules and their classes, through which everything is reached."""
    modules = {id(vars(each)) for each in list(sys.modules.values()) if type(each) is types.ModuleType}
    objects, edges, waiting = {key: _held[key] for key in keys}, {}, list(keys)
    while waiting:
        value = objects[key := waiting.pop()]
        kind = type(value)
        if key in modules or (kind in (list, dict, set, tuple) and len(value) > _MOST_ITEMS):
            continue
        if issubclass(kind, type) and "<locals>" not in value.__qualname__:
            continue
        inside = [each for each in gc.get_referents(value) if gc.is_tracked(each) or id(each) in _held]
        edges[key] = [id(each) for each in inside]
        new = {id(each): each for each in inside if id(each) not in objects}
        objects |= new
        waiting += new
    return objects, edges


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


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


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
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found | (found.get("__pydantic_private__") or {})
