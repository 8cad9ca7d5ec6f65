"""Pickling the user's objects so that each has one copy in an actor, whichever team or call brings it.

Each mutable object that a value reaches gets a serial number and a pickle of its own, in which the others appear
as their numbers. So do the functions and classes that travel by value, their cells, and their global variables.
An object's version rises when its pickle differs from the last. `copies.py` is the actor's side.

A pickle has two parts, an empty object and then its state, so that objects can refer to each other, and so that
a changed object can be filled again in place.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import io
import itertools
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from ray import cloudpickle

from teamtape.engine.spec import Payload, Spec
from teamtape.tools.fingerprint import is_own_class, wrapped_by
from teamtape.tools.identity import (
    COLLECTIONS,
    ChangeTracker,
    Identity,
    attributes_of,
    identity_of,
    in_cells,
    items_of,
    numbered_ids,
    values_at,
)
from teamtape_actors.on_ray import copies
from teamtape_actors.on_ray.copies import Pickled, Renewal
from teamtape_actors.on_ray.large import LARGE, Store

# Beyond these, objects travel inside whatever holds them, since a pickle each would make large data slow.
_MOST_NUMBERED = 1000
_MOST_NUMBERED_INSIDE = 100
# What is compared before each run. An object weighs as much as `_OBJECT_WEIGHT` of its items.
_MOST_COMPARED = 20_000
_OBJECT_WEIGHT = 20
_MOST_COMPARED_BYTES = 65_536

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = (list, dict, set)
_CODE = (type, types.FunctionType, types.CellType)
_VALUES = (
    *(str, bytes, int, float, tuple, frozenset, enum.Enum, types.ModuleType, types.CodeType, types.MethodType),
    *(types.BuiltinFunctionType, functools.partial, property, staticmethod, classmethod, types.GenericAlias),
)
_HEAP_TYPE = 1 << 9
_VALUE_PACKAGES = frozenset({"teamtape", "typing", "datetime", "decimal", "pathlib", "uuid", "re", "dataclasses"})
# Code tests for these with `is`, so a copy would count as a real default.
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}

_Reduced = tuple[Any, ...]


class Pickler(cloudpickle.CloudPickler):
    """Mends the classes that travel by value."""

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _SENTINELS:
            return getattr, (dataclasses, _SENTINELS[id(value)])
        if type(value) is typing.ForwardRef:
            return typing.ForwardRef, (value.__forward_arg__,)
        if isinstance(value, functools._lru_cache_wrapper) and _is_unimportable(value):
            return copies.cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)  # type: ignore[no-untyped-call]
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            _mend(value, reduced[2][0])
            if issubclass(value, BaseModel) and value.__pydantic_generic_metadata__["origin"]:
                return (*reduced[:2], (reduced[5], reduced[2]), None, None, copies.set_generic_model)
            names = [name for name in vars(value) if not name.startswith("__")]
            return (*reduced[:2], (reduced[5], reduced[2], names), None, None, copies.set_class)
        return reduced


def _is_unimportable(code: Any) -> bool:
    """Whether a function or class must travel by value. This is cloudpickle's own rule."""
    name = str(getattr(code, "__module__", None))
    by_value = cloudpickle.list_registry_pickle_by_value()
    if name == "__main__" or any(f"{name}.".startswith(f"{each}.") for each in by_value):
        return True
    found: Any = sys.modules.get(name)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is not code


def _mend(kind: type, members: dict[str, Any]) -> None:
    members.pop("__slotnames__", None)  # Pickling an instance adds it, and the class has not changed by that.
    if issubclass(kind, BaseModel):
        if not kind.__pydantic_complete__:
            kind.model_rebuild(raise_errors=False, _parent_namespace_depth=0)
            members |= {name: item for name, item in vars(kind).items() if name.startswith("__pydantic_")}
        # A model defined inside a function holds all of that function's variables, which it needs no more.
        if kind.__pydantic_complete__:
            members["__pydantic_parent_namespace__"] = None
    elif dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__") or hasattr(kind, "_fields"):
        # An annotation written as text names things in the script, which an actor does not have.
        hints = _resolved_annotations(kind)
        members["__annotations__"] = {name: hints.get(name, hint) for name, hint in _own_annotations(kind).items()}
        if fields := members.get("__dataclass_fields__"):
            members["__dataclass_fields__"] = {name: _typed(field, hints) for name, field in fields.items()}


def _own_annotations(kind: type) -> dict[str, Any]:
    return dict(vars(kind).get("__annotations__") or getattr(kind, "__annotations__", {}))


def _resolved_annotations(kind: type) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, hint in _own_annotations(base).items():
            holder = type("Holder", (), {"__annotations__": {name: hint}})
            with suppress(Exception):  # It may name something that only type checkers import.
                hints |= typing.get_type_hints(holder, namespace, {base.__name__: base}, include_extras=True)
    return hints


def _typed(field: "dataclasses.Field[Any]", hints: dict[str, Any]) -> "dataclasses.Field[Any]":
    typed = object.__new__(type(field))
    for name, item in (attributes_of(field) | {"type": hints.get(field.name, field.type)}).items():
        setattr(typed, name, item)
    return typed


@dataclasses.dataclass
class _Call:
    """Pickles as the reduction that it holds."""

    reduced: _Reduced

    def __reduce__(self) -> _Reduced:
        return self.reduced


class Graph:
    """A value's own pickle, and those of the numbered objects that it reaches."""

    def __init__(self, value: object, reloaded: Collection[str], store: Store | None) -> None:
        self._reloaded, self.store = reloaded, store
        self.originals: list[object] = []
        """Their serial numbers last as long as these are held."""
        while self._pickle_all(value):
            pass

    def _pickle_all(self, value: object) -> bool:
        """True if it must be done again, since an object inside two pickles would have become two objects."""
        self.tracker, self._room = ChangeTracker(), _MOST_COMPARED
        self._waiting: deque[tuple[Identity, Callable[[Identity], _Writer]]] = deque()
        self._queued: set[int] = set()
        root = _Writer(self, _held_by(value), tracks=False)
        self.root = root.write(value).file.getvalue()
        written = []
        while self._waiting:
            identity, write = self._waiting.popleft()
            written.append((identity, write(identity)))
        inside: dict[int, object] = {}
        shared: list[object] = []
        for _, writer in written:
            shared += [writer.inside[key] for key in sorted(inside.keys() & writer.inside.keys())]
            inside |= writer.inside
        if shared:
            for each in shared:
                self.refer_to(each)
            return True
        for inner in inside.values():
            if self._room <= 0:
                break
            self._watch(inner)
        self.objects = {identity.serial: writer.finish(identity) for identity, writer in written}
        return False

    def stored(self, value: str | bytes, is_users: bool = False) -> Any:
        """Its name in the object store if it is large, or else None."""
        if self.store is None or len(value) < LARGE:
            return None
        self.originals.append(stored := self.store.put(value, is_users))
        return stored.name

    def refer_to(self, value: object) -> int:
        identity = identity_of(value)
        if identity.serial not in self._queued:
            self.originals.append(value)
            self._queue(identity, functools.partial(self._write_object, value))
        return identity.serial

    def _queue(self, identity: Identity, write: Callable[[Identity], "_Writer"]) -> Identity:
        if identity.serial not in self._queued:
            self._queued.add(identity.serial)
            self._waiting.append((identity, write))
        return identity

    def _write_object(self, value: Any, identity: Identity) -> "_Writer":
        self._watch(value)
        held = _held_by(value)
        if identity.numbers_contents is None:
            identity.numbers_contents = len(held) <= _MOST_NUMBERED_INSIDE and len(self._queued) < _MOST_NUMBERED
        is_code = isinstance(value, type | types.FunctionType)
        writer = _Writer(self, held if identity.numbers_contents or is_code else {}, tracks=not is_code)
        if isinstance(reduced := self._reduce(value, writer), str):
            writer.itself = value
            return writer.write(value, None)
        padded: _Reduced = (*reduced, None, None, None, None)
        make, arguments, state, *rest = padded[:6]
        writer.state = state
        empty: object = _Call((make, arguments))
        if make is copyreg.__newobj__ and len(arguments) == 1 and rest == [None] * 3:  # type: ignore[attr-defined]
            writer.renewal, empty = Renewal.INSTANCE, arguments[0]
            state, rest[2] = (state,), copies.set_state
        elif make in (copyreg.__newobj__, copyreg.__newobj_ex__):  # type: ignore[attr-defined]
            empty = _Call((functools.partial(make), arguments))  # Or pickle would expect an instance of `_Call`.
        elif is_code or type(value) in (*_PLAIN, types.CellType):
            writer.renewal = Renewal.IN_PLACE
        return writer.write(empty, _Call((copies.itself, (identity,), state, *rest)))

    def _reduce(self, value: Any, writer: "_Writer") -> _Reduced | str:
        if (kind := type(value)) in _PLAIN:
            return kind, (), list(value) if kind is set else value.copy(), None, None, copies.set_items
        if kind is types.CellType:
            with suppress(ValueError):
                return copies.new_cell, (), (value.cell_contents,), None, None, copies.set_cell
            return copies.new_cell, ()
        if (reduced := writer.reducer_override(value)) is not NotImplemented:
            return self._reduce_function(value, reduced) if kind is types.FunctionType else reduced
        if _is_code(value):  # Pickling a `Tool` has since made its function importable.
            return str(value.__qualname__)
        reduce = writer.dispatch_table.get(kind)
        return reduce(value) if reduce else value.__reduce_ex__(writer.proto)

    def _reduce_function(self, function: types.FunctionType, reduced: _Reduced) -> _Reduced:
        """cloudpickle gives it cells and globals of its own. These are shared, as they are in the driver."""
        make, (code, names, *_), (attributes, slots), _, _, set_state = reduced
        namespace, module = function.__globals__, function.__globals__.get("__name__")
        used, slots["__globals__"], slots["__closure__"], slots["__code__"] = slots["__globals__"], {}, None, code
        is_current = module in self._reloaded and getattr(sys.modules.get(module or ""), "__dict__", None) is namespace
        shared: object
        if is_current and "<locals>" not in code.co_qualname:
            # A reload has given its name to another function. Its globals are still the module's.
            shared, variables = _Call((copies.globals_of, (module,))), []
        else:
            whole = identity_of(namespace)
            shared = self._queue(whole.part(""), functools.partial(self._write_namespace, names))
            write = functools.partial(self._write_variable, shared, namespace)
            variables = [self._queue(whole.part(name), functools.partial(write, name)) for name in used]
        state = (set_state, (attributes, slots), variables)
        return make, (code, shared, None, None, function.__closure__), state, None, None, copies.set_function

    def _write_namespace(self, names: dict[str, Any], identity: Identity) -> "_Writer":
        writer = _Writer(self, {}, tracks=False, renewal=Renewal.IN_PLACE)
        return writer.write(names, None)

    def _write_variable(self, shared: object, namespace: dict[str, Any], name: str, identity: Identity) -> "_Writer":
        [value] = self.tracker.take(values_at, namespace, [name])
        writer = _Writer(self, _numbered_among([value]), tracks=True, renewal=Renewal.IN_PLACE)
        return writer.write(None, _Call((copies.set_variable, (shared, name, value))))

    def _watch(self, value: Any) -> None:
        size = len(value) if isinstance(value, COLLECTIONS) else 0
        if size > _MOST_COMPARED // 2 or (size and size > self._room):
            self.tracker.take(_length, value)
        elif self._room > 0:
            self._room -= _OBJECT_WEIGHT + size
            self.tracker.take(items_of if type(value) in _PLAIN else _contents, value)
            with suppress(TypeError, ValueError), memoryview(value) as array:
                if array.nbytes <= _MOST_COMPARED_BYTES:
                    self._room -= array.nbytes // 100
                    self.tracker.take(_bytes, value)


class _Writer(Pickler):
    """Writes one object's pickle."""

    def __init__(self, graph: Graph, held: dict[int, object], tracks: bool, renewal: Renewal = Renewal.REPLACE) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)  # type: ignore[no-untyped-call]
        self._graph, self._held, self._tracks, self.renewal = graph, held, tracks, renewal
        self._refers_to: dict[int, None] = {}
        self._numbered = numbered_ids()
        self._has_contents: dict[type, bool] = {}
        self.inside: dict[int, object] = {}
        """The mutable objects that travel inside this pickle."""
        self.itself: object = None
        self.state: object = None

    def write(self, *values: object) -> "_Writer":
        for value in values:
            self.dump(value)  # type: ignore[no-untyped-call]
        self.clear_memo()
        return self

    def persistent_id(self, value: Any) -> int | str | None:
        """Called for every object of every pickle, so the usual cases come first."""
        if (kind := type(value)) in _SCALARS:
            is_large = (kind is str or kind is bytes) and len(value) >= LARGE
            return self._graph.stored(value, is_users=True) if is_large else None
        key = id(value)
        if value is self.itself or value is self.state:
            return None
        if kind is Identity:
            serial: int = value.serial
        elif (key in self._held or key in self._numbered or issubclass(kind, _CODE)) and _is_mutable(value):
            serial = self._graph.refer_to(value)
        else:
            if (has_contents := self._has_contents.get(kind)) is None:
                is_data = kind in _PLAIN or (not issubclass(kind, _CODE) and _is_mutable(value) and is_own_class(kind))
                has_contents = self._has_contents[kind] = self._tracks and is_data
            if has_contents:
                self.inside[key] = value
            return None
        self._refers_to[serial] = None
        return serial

    def finish(self, identity: Identity) -> Pickled:
        data = self.file.getvalue()
        if (digest := hashlib.blake2b(data, digest_size=16).digest()) != identity.digest:
            identity.digest, identity.version = digest, identity.version + 1
        return Pickled(identity.version, self.renewal, tuple(self._refers_to), self._graph.stored(data) or data)


def _is_code(value: object) -> bool:
    return issubclass(type(value), _CODE)


def _is_mutable(value: Any) -> bool:
    """Whether it matters which object it is. Code that an actor imports has one copy there anyway."""
    if (kind := type(value)) in _PLAIN:
        return True
    if issubclass(kind, type):
        return bool(value.__flags__ & _HEAP_TYPE) and _is_unimportable(value)
    if kind is types.FunctionType:
        return _is_unimportable(value)
    is_value = kind in _SCALARS or issubclass(kind, _VALUES) or kind in (_Call, types.UnionType)
    return not is_value and str(kind.__module__).partition(".")[0] not in _VALUE_PACKAGES


def _is_ours(value: object) -> bool:
    return str(type(value).__module__).startswith("teamtape.")


def _contents(value: Any) -> Iterable[Any]:
    if (kind := type(value)) is types.CellType:
        return in_cells(value)
    if kind is types.FunctionType:
        return value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *vars(value).values()
    if issubclass(kind, type):
        members = vars(value).items()
        return [
            each for name, each in members if type(each) is types.FunctionType or not name.startswith(("__", "_abc"))
        ]
    if kind is types.MappingProxyType:
        return items_of(dict(value))
    items = items_of(value) if issubclass(kind, COLLECTIONS) else ()
    return *items, *items_of(attributes_of(value))


def _length(value: Any) -> Iterable[int]:
    return (len(value),)


def _bytes(value: Any) -> Iterable[bytes]:
    with memoryview(value) as array:
        return (array.tobytes(),)


def _held_by(value: Any) -> dict[int, object]:
    """The mutable objects that it holds, by id. A library's object is not looked into."""
    if isinstance(value, Payload):
        return _numbered_among(value.value.values() if type(value.value) is dict else [value.value])
    if isinstance(value, Spec):
        return _numbered_among([value]) | _numbered_among(value.dependencies.values())
    if _is_code(value) or isinstance(value, (*COLLECTIONS, types.SimpleNamespace)) or is_own_class(type(value)):
        return _numbered_among(_contents(value), most=None if _is_code(value) else _MOST_NUMBERED_INSIDE + 1)
    return {}


def _numbered_among(values: Iterable[Any], most: int | None = None) -> dict[int, object]:
    return {id(each): each for each in itertools.islice(_mutable_among(values, False, {}), most)}


def _mutable_among(values: Iterable[Any], in_ours: bool, seen: dict[int, object]) -> Iterator[object]:
    """Looks through tuples, methods and teamtape's own objects, which are made anew for each team."""
    for value in values:
        if (kind := type(value)) in _SCALARS or id(value) in seen:
            continue
        if (in_ours and kind in _PLAIN) or issubclass(kind, tuple | frozenset):
            inner, ours = items_of(value), in_ours
        elif _is_ours(value):
            caches = getattr(kind, "__caches__", ())
            inner, ours = [each for name, each in attributes_of(value).items() if name not in caches], True
        elif kind is functools.partial:
            inner, ours = (value.func, *value.args, *value.keywords.values()), False
        elif _is_mutable(value):
            yield value
            continue
        else:
            inner, ours = wrapped_by(value) or (), False
        seen[id(value)] = value
        yield from _mutable_among(inner, ours, seen)
