"""The user's code, on its way to an actor."""

import base64
import contextlib
import functools
import gc
import inspect
import io
import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from ray import cloudpickle

from teamtape.engine.platform import Packed
from teamtape.engine.spec import Payload, Spec
from teamtape.schema.errors import ConfigurationError
from teamtape.tools import Tool, name_of
from teamtape.tools.identity import ChangeTracker, process_name
from teamtape_actors.on_ray.copies import Copies
from teamtape_actors.on_ray.large import Fetcher, Store
from teamtape_actors.on_ray.pickling import Graph, Pickler
from teamtape_actors.on_ray.sources import Gatherer, MailedModules, Reloads, is_own, is_unimportable

_ADVICE = (
    "It runs in another process, so create that inside the function, or pass it as "
    "dependencies={'name': Resource(factory)}."
)


def pack(value: object, gatherer: Gatherer | None, reloads: Reloads, store: Store | None) -> Packed:
    """With the driver's import path, and with a gatherer its modules too, so that they are found as they are there."""
    count = reloads.count()
    try:
        with _unimportable_by_value():
            graph = Graph(value, reloads.modules, store)
    except Exception as error:
        raise ConfigurationError(_diagnosis(value, error)) from None
    path, modules = sys.path, ""
    if gatherer:
        path = [os.path.abspath(entry) for entry in path if is_own(entry)]
        # A call's payload is packed each time, and is always opened after its team's spec.
        modules = (gatherer.additions() if isinstance(value, Payload) else gatherer.whole()).text
    root, holder = graph.stored(graph.root) or graph.root, store and store.holder
    if store:
        store.publish()
    body = base64.b64encode(pickle.dumps((path, reloads.modules, root, graph.objects, holder))).decode()
    packed = Packed(f"{process_name()}:{','.join(map(str, graph.objects))}.{modules}.{body}")
    packed.is_stale = functools.partial(_is_stale, graph.tracker, graph.originals, reloads, count)
    return packed


def _is_stale(tracker: ChangeTracker, originals: list[object], reloads: Reloads, count: int) -> bool:
    """It is given the originals so that they, and with them the actors' copies, last as long as the packed text."""
    return reloads.count() != count or tracker.changed()


def origin_of(text: str) -> tuple[str, Iterator[int]]:
    """The driver that packed it, and the serial numbers of the objects in it."""
    driver, _, serials = text[: text.index(".")].partition(":")
    return driver, map(int, filter(None, serials.split(",")))


class Unpacker:
    """An actor's side: the modules and the copies that it has of each driver's."""

    def __init__(self, shared: bool, namespace: str) -> None:
        self._mailed, self.fetcher = MailedModules(shared), Fetcher(namespace)
        self._copies: dict[str, Copies] = {}
        self._lock = threading.RLock()
        self._has_garbage, self._next_collection = False, 0.0

    def unpack(self, text: str) -> Any:
        _, modules, body = text.split(".")
        path, reloads, root, objects, holder = pickle.loads(base64.b64decode(body))

        def fetch(name: str, is_shared: bool) -> Any:
            return (self.fetcher.shared if is_shared else self.fetcher.fetch)(holder, name)

        with self._lock:
            sys.path += [entry for entry in path if entry not in sys.path]
            self._mailed.receive(modules, reloads)
            return self._copies.setdefault(origin_of(text)[0], Copies()).load(root, objects, fetch)

    def release(self, driver: str, is_gone: Callable[[int], bool]) -> None:
        with self._lock:
            if copies := self._copies.get(driver):
                copies.last_heard = time.monotonic()
                self._has_garbage |= copies.release(is_gone)
        # Copies may refer to each other, and an idle actor would never collect them. At most 2% of the time.
        if self._has_garbage and (began := time.monotonic()) >= self._next_collection:
            worked = time.thread_time()
            gc.collect()
            self._has_garbage, self._next_collection = False, began + 50 * (time.thread_time() - worked)

    def forget_silent(self, seconds: float) -> list[str]:
        """Drop the copies of the drivers that have not been heard from for this long, and name those."""
        with self._lock:
            silent = [name for name, each in self._copies.items() if time.monotonic() - each.last_heard > seconds]
            for name in silent:
                del self._copies[name]
        return silent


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
        Pickler(io.BytesIO()).dump(value)  # type: ignore[no-untyped-call]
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
    if isinstance(value, Payload) and isinstance(value.value, dict):
        yield from ((f"The dependency {name!r}", held) for name, held in value.value.items())
    if not isinstance(value, Spec):
        return
    yield from ((f"The tool {name} of {value.name}", tool) for name, tool in value.tools.items())
    for hook in (*value.pre_hooks, *value.post_hooks, *value.tool_hooks):
        yield f"The hook {name_of(hook)} of {value.name}", hook
    yield from ((f"The dependency {name!r} of {value.name}", held) for name, held in value.dependencies.items())
    yield f"The member {value.name}", value.function
    yield f"The input_schema of {value.name}", value.input_schema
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
