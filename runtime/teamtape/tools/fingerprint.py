"""Digests of code and data, which tell whether a definition has changed."""

import contextlib
import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import sysconfig
import types
import typing
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from teamtape.tools.identity import cell_contents, identity_of, process_name

# Each level takes up to four frames, which must stay well within Python's recursion limit.
_MAX_DEPTH = 100

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(...)})
_KNOWN_BY_REPR = (
    *(str, bytes, bytearray, numbers.Number, range, PurePath, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)
_MUTABLE = (list, dict, set, deque, bytearray)
_UNCHANGING = (*_KNOWN_BY_REPR, re.Pattern, Secret, SecretStr, SecretBytes)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen ")
_TEAMTAPE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Stored fingerprints hold the names that these were released under.
_RELEASED_NAMES = {
    "teamtape.evaluation.comparison.ProtocolComparison": "teamtape.evaluation.contest.Contest",
    "teamtape.evaluation.results.UserCode": "teamtape.evaluation.results.Makings",
    "teamtape.evaluation.running.aevaluate_protocols": "teamtape.evaluation.contest.aevaluate_protocols",
    "teamtape.evaluation.running.evaluate_protocols": "teamtape.evaluation.contest.evaluate_protocols",
    "teamtape.evaluation.scorers.judge.judge": "teamtape.evaluation.judging.judge",
    "teamtape.protocols.graph.Edge": "teamtape.protocols.edges.Edge",
    "teamtape.schema.codec.Location": "teamtape.schema.location.Location",
    "teamtape.schema.errors.OutcomeUnknown": "teamtape.tools.errors.OutcomeUnknown",
    "teamtape.testing.scripted_model.call": "teamtape.testing.script.call",
}


def fingerprint(value: Any, *, identity: bool = False) -> str:
    """A digest that is the same in every process, wherever the code's file is and whichever line it starts on.

    A function counts by its code, defaults and closure, and by the globals it names, so the user's own functions
    and classes are followed in turn. An object counts by what its `describe()` returns, or else by its type
    and attributes. Data counts as it is now: a function that appends to a global list changes its own digest.

    It cannot see files, environment variables, databases or the network; the code of installed libraries (unless
    `value` itself is such a function); modules imported inside a function; names looked up with `getattr`; the
    inside of a library's objects, such as clients and locks; or data nested more than 100 deep. Another minor
    version of Python compiles to other code, and so gives other digests.

    With `identity`, each object that it cannot look into is unlike any other, within this process.
    """
    return Walk(value, identity).digest(value)


def sharing_key(factory: Any) -> str:
    """Equal for two factories only if what one of them opened can stand in for what the other would.

    Unlike a fingerprint, it tells apart objects that differ only in a secret, and ignores changes inside a
    global list or object, which is where a factory keeps count of what it opened. It also tells apart mutable
    objects that the factory is bound to, however alike they are.
    """
    bound = [serial_name(each) for each in _bound_to(factory, {})]
    return _hash([_SharingWalk(factory, identity=True).digest(factory), *bound])


def _bound_to(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The mutable objects in a closure, in defaults, in a partial or behind a method."""
    if type(value) in _ATOMS or id(value) in seen or isinstance(value, type | types.ModuleType | enum.Enum):
        return
    seen[id(value)] = value
    inner: Iterable[Any] = ()
    if isinstance(value, types.FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        inner = (*map(cell_contents, value.__closure__ or ()), *defaults)
    elif isinstance(value, functools.partial):
        inner = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, tuple | frozenset):
        inner = value
    elif (wrapped := wrapped_by(value)) is not None:
        inner = wrapped
    elif _is_frozen(value):
        inner = _attributes(value).values()
    elif isinstance(value, _MUTABLE) or not (isinstance(value, _UNCHANGING) or typing.get_origin(value)):
        yield value
    for item in inner:
        yield from _bound_to(item, seen)


def _is_frozen(value: Any) -> bool:
    if isinstance(value, BaseModel):
        return bool(value.model_config.get("frozen"))
    return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


class Walk:
    """Digests a value and all that it refers to. A subclass leaves parts out through the `of_` methods."""

    def __init__(self, root: Any, identity: bool) -> None:
        self._root = root
        self._identity = identity
        self._depth = 0
        # Holding each value keeps its id from being given to another during the walk.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return _hash([_atom(value)])
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if self._depth >= _MAX_DEPTH:
            return _hash(self.of_opaque(value))
        self._seen[id(value)] = (value, f"cycle at {self._depth}")
        self._depth += 1
        try:
            parts = self._parts(value)
        except Exception:  # Proxies and half-built objects can raise on any access.
            parts = self.of_opaque(value)
        self._depth -= 1
        self._seen[id(value)] = (value, _hash(parts))
        return self._seen[id(value)][1]

    def digests(self, *values: Any) -> list[str]:
        return [_atom(value) if type(value) in _ATOMS else self.digest(value) for value in values]

    def _parts(self, value: Any) -> list[str]:
        if typing.get_origin(value) is not None:
            return ["generic", *self.digests(typing.get_origin(value), *typing.get_args(value))]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self.of_function(value)
        if isinstance(value, types.CodeType):
            layout = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags)
            names = (value.co_name, value.co_names, value.co_varnames, value.co_freevars)
            return self.digests(value.co_code, value.co_exceptiontable, value.co_consts, layout, names)
        if isinstance(value, types.ModuleType):
            return ["module", "" if is_own_module(value) else value.__name__]
        if (wrapped := wrapped_by(value)) is not None:
            return [type(value).__name__, *self.digests(*wrapped)]
        return self.of_data(value)

    def of_data(self, value: Any) -> list[str]:
        if isinstance(value, enum.Enum):
            return self.digests(type(value), value.name, value.value)
        if isinstance(value, _KNOWN_BY_REPR):
            return [type(value).__name__, repr(value)]
        if isinstance(value, re.Pattern):
            return ["pattern", *self.digests(value.pattern, value.flags)]
        if isinstance(value, list | tuple | deque):
            return self.digests(type(value), *value)
        if isinstance(value, set | frozenset):
            return ["set", *sorted(self.digests(*value))]
        if isinstance(value, dict | types.MappingProxyType):
            return ["dict", *sorted(map(str.__add__, self.digests(*value), self.digests(*value.values())))]
        if isinstance(value, Secret | SecretStr | SecretBytes):
            return ["secret", *self.digests(value.get_secret_value() if self._identity else None)]
        return self._object(value)

    def _object(self, value: Any) -> list[str]:
        kind = type(value)
        # A library's `describe` may be anything: pandas computes statistics.
        if is_own_class(kind) or kind.__module__.startswith("teamtape."):
            return self._described(value) or self.digests(kind, _attributes(value))
        if isinstance(value, BaseModel | types.SimpleNamespace) or dataclasses.is_dataclass(value):
            return self.digests(kind, _attributes(value))
        with contextlib.suppress(TypeError, ValueError), memoryview(value) as array:
            if "O" not in array.format:  # An array of objects holds their addresses.
                return ["array", array.format, str(array.shape), hashlib.blake2b(array.tobytes()).hexdigest()]
        return self.of_opaque(value)

    def _described(self, value: Any) -> list[str]:
        try:
            return ["described", self.digest(value.describe())]
        except Exception:  # It has none, or one that means something else.
            return []

    def of_opaque(self, value: Any) -> list[str]:
        return [_full_name(type(value)), serial_name(value) if self._identity else ""]

    def of_function(self, function: types.FunctionType) -> list[str]:
        code = function.__code__
        closure = self.digests(*map(cell_contents, function.__closure__ or ()))
        if not is_own_file(code.co_filename):
            # Its closure holds what a library's decorator or factory was given.
            name = _released_name(function.__module__, code.co_qualname)
            return [name, *closure, *self.digests(code if function is self._root else None)]
        parts = [*self.digests(code, function.__defaults__, function.__kwdefaults__), *closure]
        global_names, all_names = names_in(code)
        used = [function.__globals__[name] for name in global_names if name in function.__globals__]
        reachable = [*used, *map(cell_contents, function.__closure__ or ())]
        return [*parts, *map(self._global, [*used, *_module_members(reachable, all_names)])]

    def _global(self, value: Any) -> str:
        return self.digest(value)

    def _class(self, kind: type) -> list[str]:
        if not is_own_class(kind):
            return [_full_name(kind)]
        members = {name: member for name, member in sorted(vars(kind).items()) if _is_written(name, member)}
        parts = self.digests(kind.__name__, kind.__doc__, kind.__bases__, members)
        if issubclass(kind, enum.Enum):
            parts += self.digests({name: member.value for name, member in kind.__members__.items()})
        if issubclass(kind, BaseModel):
            parts += self.digests([(name, field.annotation) for name, field in kind.model_fields.items()])
            with contextlib.suppress(Exception):  # Not every model has a JSON Schema.
                parts += self.digests(kind.model_json_schema())
            return parts
        return [*parts, *self.digests(getattr(kind, "__annotations__", None))]


class _SharingWalk(Walk):
    def _described(self, value: Any) -> list[str]:
        return []

    def _global(self, value: Any) -> str:
        has_state = isinstance(value, _MUTABLE) or (is_own_class(type(value)) and not isinstance(value, type))
        return serial_name(value) if has_state else self.digest(value)


def _hash(parts: Iterable[str]) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=10).hexdigest()


def _atom(value: Any) -> str:
    # Python refuses to write a very large integer in decimal.
    return f"{value:#x};" if type(value) is int else repr(value)


def _full_name(kind: type) -> str:
    return _released_name(kind.__module__, kind.__qualname__)


def _released_name(module: str, qualname: str) -> str:
    outer, dot, inner = qualname.partition(".")
    return _RELEASED_NAMES.get(name := f"{module}.{outer}", name) + dot + inner


def wrapped_by(value: Any) -> tuple[Any, ...] | None:
    """What a method, partial or similar wrapper is made of."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinFunctionType):
        return value.__qualname__, value.__self__
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return (value.__wrapped__,)
    return None


def _attributes(value: Any) -> dict[str, Any]:
    # A class of ours that gains an attribute must keep the digests that evaluations have stored.
    if hasattr(type(value), "__fingerprint_state__"):
        return value.__fingerprint_state__()  # type: ignore[no-any-return]
    if isinstance(value, BaseModel):
        return {**dict(value), **(value.__pydantic_private__ or {})}
    members = [(name, member) for kind in type(value).__mro__ for name, member in vars(kind).items()]
    slots = {name: getattr(value, name, None) for name, slot in members if isinstance(slot, types.MemberDescriptorType)}
    cached = cached_properties(value.__class__)
    return {name: item for name, item in {**slots, **getattr(value, "__dict__", {})}.items() if name not in cached}


@functools.lru_cache(maxsize=256)
def cached_properties(kind: type) -> frozenset[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is its author's, and not the bookkeeping of Python, pydantic or pickle."""
    if isinstance(member, types.FunctionType | staticmethod | classmethod | property):
        return True
    is_bookkeeping = name.startswith(("__", "_abc_")) or (name.startswith("_") and name.endswith("_"))
    return not is_bookkeeping and not isinstance(member, types.MemberDescriptorType | enum.Enum)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code reads, and all its names, attributes included."""
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_names = names_in(constant)
            global_names.update(inner_globals)
            all_names.update(inner_names)
    return tuple(sorted(global_names)), tuple(sorted(all_names))


def _module_members(values: list[Any], names: tuple[str, ...]) -> list[Any]:
    """What `helpers.clean` or `app.helpers.clean` may refer to, in those of the values that are the user's modules."""
    found: list[Any] = []
    visited: set[int] = set()
    pending = list(values)
    while pending:
        module = pending.pop()
        if isinstance(module, types.ModuleType) and id(module) not in visited and is_own_module(module):
            visited.add(id(module))
            members = [vars(module)[name] for name in names if name in vars(module)]
            found += members
            pending += members
    return found


def is_own_file(path: str) -> bool:
    return not (path.startswith((_STANDARD_LIBRARY, _TEAMTAPE)) or _INSTALLED.search(path))


def is_own_module(module: types.ModuleType) -> bool:
    path = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return path is not None and is_own_file(path)


def is_own_class(kind: type) -> bool:
    # In an actor, `__main__` is Ray's, and the module of a class that was pickled by value may be missing.
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or module is None or is_own_module(module)


def serial_name(value: Any) -> str:
    """Like `id()`, but never given to another object, after this one's death or in another process."""
    return f"{process_name()}:{identity_of(value).serial}"
