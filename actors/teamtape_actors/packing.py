"""The user's code, on its way to an actor."""

import base64
import contextlib
import functools
import inspect
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from ray import cloudpickle

from teamtape.engine.blueprint import Blueprint, Parcel
from teamtape.schema.errors import ConfigurationError
from teamtape.tools import Tool, name_of
from teamtape_actors.importing import MailedModules
from teamtape_actors.sources import Gatherer, is_own, is_unimportable

_ADVICE = (
    "It runs in another process, so create that inside the function, or pass it as "
    "dependencies={'name': Resource(factory)}."
)


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)  # type: ignore[no-untyped-call]
        # A model defined inside a function holds all of that function's variables, which it needs no more.
        is_model = isinstance(value, type) and issubclass(value, BaseModel)
        if is_model and reduced is not NotImplemented and value.__pydantic_complete__:
            reduced[2][0]["__pydantic_parent_namespace__"] = None
        return reduced


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


def pack(value: object, gatherer: Gatherer | None) -> str:
    """With the driver's import path, and with a gatherer its modules too, so that they are found as they are there."""
    try:
        with _unimportable_by_value():
            pickled = _dumps(value)
    except Exception as error:
        raise ConfigurationError(_diagnosis(value, error)) from None
    path, modules = sys.path, ""
    if gatherer:
        path = [os.path.abspath(entry) for entry in path if is_own(entry)]
        # A parcel is packed for each call, and is always opened after its team's blueprint.
        modules = (gatherer.additions() if isinstance(value, Parcel) else gatherer.whole()).text
    return f"{modules}.{base64.b64encode(pickle.dumps((path, pickled))).decode()}"


def unpack(text: str, mailed: MailedModules) -> Any:
    modules, _, packed = text.partition(".")
    path, pickled = pickle.loads(base64.b64decode(packed))
    sys.path += [entry for entry in path if entry not in sys.path]
    if modules:
        mailed.receive(modules)
    return pickle.loads(pickled)


@contextlib.contextmanager
def _unimportable_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in already and isinstance(module, types.ModuleType) and is_unimportable(name)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _fails(value: object) -> bool:
    try:
        _dumps(value)
    except Exception:
        return True
    return False


def _diagnosis(value: object, error: Exception) -> str:
    for what, part in _parts(value):
        if _fails(part):
            name, culprit = next(((name, held) for name, held in _variables(part) if _fails(held)), (None, part))
            uses = f"it uses {name!r}, a {type(culprit).__name__}, which" if name else "it"
            return f"{what} cannot be sent to its actor: {uses} cannot be pickled. {_ADVICE}"
    return f"The team cannot be sent to its actors: {error}."


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Parcel) and isinstance(value.value, dict):
        yield from ((f"The dependency {name!r}", held) for name, held in value.value.items())
    if not isinstance(value, Blueprint):
        return
    yield from ((f"The tool {name} of {value.name}", tool) for name, tool in value.tools.items())
    for hook in (*value.pre_hooks, *value.post_hooks, *value.tool_hooks):
        yield f"The hook {name_of(hook)} of {value.name}", hook
    yield from ((f"The dependency {name!r} of {value.name}", held) for name, held in value.dependencies.items())
    yield f"The member {value.name}", value.function
    yield f"The output_schema of {value.name}", value.output_schema
    yield f"The model of {value.name}", value.model
    yield f"The protocol of {value.name}", value.protocol


def _variables(value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    """What a function or an object holds, innermost first, so that the first to fail is the cause."""
    held: dict[str, Any] = {}
    if isinstance(value, Tool):
        yield from _variables(value.function, depth)
    elif isinstance(value, functools.partial):
        yield from _variables(value.func, depth)
        held = {f"argument {number + 1}": item for number, item in enumerate(value.args)} | value.keywords
    elif isinstance(value, types.MethodType):
        yield from ((f"self.{name}", item) for name, item in getattr(value.__self__, "__dict__", {}).items())
    elif isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):
            variables = inspect.getclosurevars(value)
            defaults = {name: each.default for name, each in inspect.signature(value).parameters.items()}
            held = {**variables.nonlocals, **variables.globals, **defaults}
    else:
        held = getattr(value, "__dict__", {})
    for name, item in held.items():
        if depth < 3 and isinstance(item, types.FunctionType):
            yield from _variables(item, depth + 1)
        yield name, item
