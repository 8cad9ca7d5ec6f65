"""Dependencies that cannot be pickled, such as connection pools, and so are opened where they are used."""

import asyncio
import contextlib
import contextvars
import inspect
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from teamtape.schema.errors import ConfigurationError, TeamtapeError, logger
from teamtape.tools.calling import cached_by_function, call_user, name_of
from teamtape.tools.fingerprint import sharing_key

_CLOSE_SECONDS = 10
_MOST_UNUSED = 64

# A function keeps its key even if, by running, it changes a variable that it refers to.
_key_of_function = cached_by_function(sharing_key)


class Resource:
    """A dependency that is opened once in each actor that needs it, and closed with that actor.

    `factory` takes no arguments and returns a context manager, sync or async, or is a generator function that
    yields once. It is called on the event loop; a sync manager is entered and left on a thread.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        if not callable(factory) or _is_manager(factory):
            raise ConfigurationError(
                f"Resource takes a function that returns a context manager, but this is a {type(factory).__name__}. "
                "Write Resource(open_pool), not Resource(open_pool())."
            )
        self.factory = factory
        find_key = _key_of_function if isinstance(factory, types.FunctionType) else sharing_key
        self.key, self._bound_to = find_key(factory)

    def describe(self) -> Any:
        return {"resource": self.factory}

    def __repr__(self) -> str:
        return f"Resource({name_of(self.factory)})"


class ResourcePool:
    """The resources that are open on one event loop."""

    def __init__(self) -> None:
        self._holders: dict[str, Holder] = {}
        self._bound: dict[str, tuple[frozenset[str], weakref.WeakSet[Resource]]] = {}
        """For a factory that is bound to mutable objects: those, and who uses it. The last to be used comes last."""

    async def resolve(self, dependencies: Mapping[str, Any]) -> dict[str, Any]:
        """The dependencies, with what each `Resource` opened in its place."""
        resolved = dict(dependencies)
        for name, resource in dependencies.items():
            if isinstance(resource, Resource):
                holder = self._holders.get(resource.key)
                if holder is None or holder.ended:
                    holder = self._holders[resource.key] = Holder(resource.factory)
                if resource._bound_to:
                    await self._note_use(resource)
                resolved[name] = await holder.value()
        return resolved

    async def _note_use(self, resource: Resource) -> None:
        """Factories that are made for each request each open their own, so only so many stay open unused."""
        entry = self._bound.pop(resource.key, None)
        _, users = self._bound[resource.key] = entry or (resource._bound_to, weakref.WeakSet())
        users.add(resource)
        if entry is None:
            await self._close_each([key for key, (_, users) in self._bound.items() if not users][:-_MOST_UNUSED])

    async def release(self, is_gone: Callable[[str], bool]) -> None:
        """Close what was opened for objects that have gone, given by serial name, since nobody can ask for it again."""
        await self._close_each([key for key, (names, _) in self._bound.items() if any(map(is_gone, names))])

    async def _close_each(self, keys: list[str]) -> None:
        for key in keys:
            if key in self._bound and not self._bound[key][1]:
                del self._bound[key]
                if holder := self._holders.pop(key, None):
                    await asyncio.shield(holder.close())

    async def close(self) -> None:
        """Close them all, the newest first. One that fails to close is logged, and holds up no other."""
        while self._holders:
            await self._holders.popitem()[1].close()


class Holder:
    """Keeps one context manager open in a task of its own, since a cancel scope must be left where it was entered."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._value: Any = None
        self._failure: Exception | None = None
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

    async def close(self) -> None:
        self._closing.set()
        if not self._is_open:
            self._task.cancel()
        await asyncio.wait([self._task], timeout=_CLOSE_SECONDS)
        if self._task.cancel():
            logger.warning("The resource %s did not close within %d s.", name_of(self._factory), _CLOSE_SECONDS)

    async def _hold(self) -> None:
        try:
            await call_user(self._open_until_closed)
        except Exception as error:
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
                stack.push_async_callback(call_user, manager.__exit__, None, None, None)
            self._is_open = True
            self._settled.set()
            await self._closing.wait()


def _is_manager(value: Any) -> bool:
    return isinstance(value, contextlib.AbstractContextManager | contextlib.AbstractAsyncContextManager)


async def _manager_from(factory: Callable[[], Any]) -> Any:
    made = factory()
    # Some connections can be either awaited or entered, but not both.
    if inspect.isawaitable(made) and not _is_manager(made):
        made = await made
    if inspect.isgenerator(made):
        return contextlib.contextmanager(lambda: made)()
    if inspect.isasyncgen(made):
        return contextlib.asynccontextmanager(lambda: made)()
    if not _is_manager(made):
        raise ConfigurationError(
            f"Resource({name_of(factory)}) needs a context manager, but its factory returned a {type(made).__name__}. "
            "Yield the value instead of returning it."
        )
    return made
