"""Dependencies that cannot be pickled, such as connection pools, and so are opened where they are used."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal

from teamtape.schema.errors import ConfigurationError, TeamtapeError, bad_value, logger
from teamtape.tools.calling import cached_by_function, call_user, name_of
from teamtape.tools.fingerprint import sharing_key

_CLOSE_SECONDS = 10
_MOST_UNUSED = 64
_GRACE_SECONDS = 1

# A function keeps its key even if, by running, it changes a variable that it refers to.
_key_of_function = cached_by_function(sharing_key)


_living: "weakref.WeakSet[Resource]" = weakref.WeakSet()
_made = 0


class Resource:
    """A dependency that is opened once in each actor that needs it, and closed once nobody holds it any more.

    `factory` takes no arguments and returns a context manager, sync or async, or is a generator function that
    yields once. It is called on the event loop; a sync manager is entered and left on a thread.
    With `scope="run"`, each run that needs it opens its own, and works as if inside a `with` block of it.
    """

    scope = "actor"

    def __init__(self, factory: Callable[[], Any], *, scope: Literal["actor", "run"] = "actor") -> None:
        global _made
        if not callable(factory) or is_manager(factory):
            raise ConfigurationError(
                f"Resource takes a function that returns a context manager, but this is a {type(factory).__name__}. "
                "Write Resource(open_pool), not Resource(open_pool())."
            )
        if scope not in ("actor", "run"):
            raise bad_value("scope", scope, "'actor' or 'run'")
        if scope != self.scope:  # Only then, since stored fingerprints cover its attributes.
            self.scope = scope
        self.factory = factory
        find_key = _key_of_function if isinstance(factory, types.FunctionType) else sharing_key
        self.key = find_key(factory)
        _made += 1
        _living.add(self)

    def describe(self) -> Any:
        """What identifies this resource in a fingerprint: its factory."""
        return {"resource": self.factory}

    def __repr__(self) -> str:
        return f"Resource({name_of(self.factory)})"


def living_resources() -> tuple[int, set[str]]:
    """How many this process has made, and the keys of those that it still holds."""
    while True:
        with contextlib.suppress(RuntimeError):  # Another thread has just made one.
            return _made, {each.key for each in _living}


class ResourcePool:
    """The resources that are open on one event loop, and shared by its runs."""

    def __init__(self, in_driver: bool = False) -> None:
        self._holders: dict[str, Holder] = {}
        self._users: Counter[str] = Counter()
        self._unused: dict[str, float] = {}
        """Since when, oldest first."""
        self._in_driver = in_driver
        self._held: dict[str, tuple[float, set[str]]] = {}
        """By driver: when it last said which it holds, and their keys."""
        self._sweeping: asyncio.Task[None] | None = None

    async def open(self, resource: Resource) -> Any:
        holder = self._holders.get(resource.key)
        if holder is None or holder.ended:
            holder = self._holders[resource.key] = Holder(resource.factory)
            if len(self._unused) > _MOST_UNUSED:
                await self._close_unwanted(list(self._unused)[:-_MOST_UNUSED])
        return await holder.value()

    def use(self, key: str) -> None:
        self._users[key] += 1
        self._unused.pop(key, None)

    def release(self, key: str) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._unused[key] = time.monotonic()
            if self._sweeping is None or self._sweeping.done():
                self._sweeping = asyncio.create_task(self._sweep(), context=contextvars.Context())

    def retain(self, driver: str, keys: set[str]) -> None:
        self._held[driver] = time.monotonic(), keys

    async def _sweep(self) -> None:
        """After a moment, since a factory that is wrapped anew for each request is still worth keeping open."""
        while self._unused:
            await asyncio.sleep(_GRACE_SECONDS)
            before = time.monotonic() - _GRACE_SECONDS
            await self._close_unwanted([key for key, since in self._unused.items() if since < before])

    async def _close_unwanted(self, keys: list[str]) -> None:
        held = [(math.inf, living_resources()[1])] if self._in_driver else list(self._held.values())
        closing = []
        for key in keys:
            # A driver's word from before the last use may not know of it yet.
            if any(at > self._unused[key] for at, _ in held) and not any(key in living for _, living in held):
                del self._unused[key]
                closing += [holder.close()] if (holder := self._holders.pop(key, None)) else []
        await asyncio.shield(asyncio.gather(*closing))

    async def close(self) -> None:
        """Close them all, the newest first. One that fails to close is logged, and holds up no other."""
        if self._sweeping:
            self._sweeping.cancel()
        while self._holders:
            await self._holders.popitem()[1].close()


class RunResources:
    """Those that one run uses."""

    def __init__(self, shared: ResourcePool) -> None:
        self._shared = shared
        self._own: dict[str, Holder] = {}
        self._used: set[str] = set()

    async def resolve(self, dependencies: Mapping[str, Any]) -> dict[str, Any]:
        """The dependencies, with what each `Resource` opened in its place."""
        resolved = dict(dependencies)
        for name, resource in dependencies.items():
            if not isinstance(resource, Resource):
                continue
            if resource.scope == "run":
                if name not in self._own or self._own[name].ended:
                    self._own[name] = Holder(resource.factory)
                resolved[name] = await self._own[name].value()
                continue
            if resource.key not in self._used:
                self._used.add(resource.key)
                self._shared.use(resource.key)
            resolved[name] = await self._shared.open(resource)
        return resolved

    async def close(self, error: Exception | None) -> str | None:
        """Leave its own, with the error that ended the run if any, as nested blocks would. Says if one failed."""
        while self._used:
            self._shared.release(self._used.pop())
        failure = None
        while self._own:
            name, holder = self._own.popitem()
            if problem := await holder.close(error):
                failure = failure or f"The resource {name!r} {problem}, so what was done through it may be lost."
                error = error or TeamtapeError(failure)
        return failure


class Holder:
    """Keeps one context manager open in a task of its own, since a cancel scope must be left where it was entered."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._value: Any = None
        self._failure: Exception | None = None
        self._thrown: Exception | None = None
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        # It outlives the run that happened to need it first, so it takes none of that run's context.
        self._task = asyncio.create_task(self._hold(), context=contextvars.Context())
        self._task.add_done_callback(lambda _: self._settled.set())
        self._is_open = False

    @property
    def ended(self) -> bool:
        return self._task.done() or self._closing.is_set()

    async def value(self) -> Any:
        await self._settled.wait()
        if not self._is_open:
            raise self._failure or TeamtapeError(f"The resource {name_of(self._factory)} closed before it was open.")
        return self._value

    async def close(self, error: Exception | None = None) -> str | None:
        """`error` is raised inside the manager. Returns what went wrong in leaving it, if anything."""
        self._thrown = error
        self._closing.set()
        if not self._is_open:
            self._task.cancel()
        await asyncio.wait([self._task], timeout=_CLOSE_SECONDS)
        if self._task.cancel():
            logger.warning("The resource %s did not close within %d s.", name_of(self._factory), _CLOSE_SECONDS)
            return f"did not close within {_CLOSE_SECONDS} s"
        return f"ended with {type(self._failure).__name__}" if self._is_open and self._failure else None

    async def _hold(self) -> None:
        try:
            await call_user(self._open_until_closed)
        except Exception as error:
            if error is self._thrown:
                return
            self._failure = error
            if self._is_open:
                # The error's text may hold a connection string.
                logger.warning("The resource %s ended with %s.", name_of(self._factory), type(error).__name__)

    async def _open_until_closed(self) -> None:
        manager = await _manager_from(self._factory)
        async with contextlib.AsyncExitStack() as stack:
            if hasattr(manager, "__aenter__"):
                self._value = await stack.enter_async_context(manager)
            else:
                # In a list, because `call_user` would await a value that happens to be awaitable.
                [self._value] = await call_user(lambda: [manager.__enter__()])
                stack.push_async_exit(functools.partial(call_user, manager.__exit__))
            self._is_open = True
            self._settled.set()
            await self._closing.wait()
            if self._thrown:
                raise self._thrown


def is_manager(value: Any) -> bool:
    return isinstance(value, contextlib.AbstractContextManager | contextlib.AbstractAsyncContextManager)


async def _manager_from(factory: Callable[[], Any]) -> Any:
    made = factory()
    # Some connections can be either awaited or entered, but not both.
    if inspect.isawaitable(made) and not is_manager(made):
        made = await made
    if inspect.isgenerator(made):
        return contextlib.contextmanager(lambda: made)()
    if inspect.isasyncgen(made):
        return contextlib.asynccontextmanager(lambda: made)()
    if not is_manager(made):
        raise ConfigurationError(
            f"Resource({name_of(factory)}) needs a context manager, but its factory returned a {type(made).__name__}. "
            "Yield the value instead of returning it."
        )
    return made
