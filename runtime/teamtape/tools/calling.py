"""Calling the user's functions, whatever their kind, without letting them block or end the event loop."""

import asyncio
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from teamtape.schema.errors import ConfigurationError
from teamtape.tools.conversion import to_json
from teamtape.tools.threads import run_on_thread

__all__ = ["call_by_name", "call_user", "check_parameters", "declares", "is_async", "name_of", "to_json"]

UserFunction = Callable[..., Any]
Parameter = inspect.Parameter
_T = TypeVar("_T")


async def call_user(function: UserFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a blocking one on a thread. Only cancellation is not an `Exception`."""
    try:
        if is_async(function):
            result = function(*args, **kwargs)
        else:
            result, failure = await run_on_thread(functools.partial(function, *args, **kwargs))
            if isinstance(failure, Exception) and not isinstance(failure, StopIteration):
                raise failure
            if failure is not None:
                raise _as_ordinary(function, failure) from failure
        while inspect.isawaitable(result):
            result = await result
    except BaseException as error:
        if isinstance(error, Exception) or _comes_from_outside(error):
            raise
        raise _as_ordinary(function, error) from error
    return result


def _comes_from_outside(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    return isinstance(error, GeneratorExit)


def _as_ordinary(function: UserFunction, error: BaseException) -> RuntimeError:
    return RuntimeError(f"{name_of(function)} raised {error!r}")


def is_async(function: UserFunction) -> bool:
    """Whether calling it returns at once, with something to await or to iterate asynchronously."""
    while not isinstance(function, types.FunctionType | types.MethodType):
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.iscoroutinefunction(function):  # Compiled functions, and mocks.
            return True
        elif isinstance(function, Wrapper):
            function = function.function
        elif callable(function) and isinstance(type(function).__call__, types.FunctionType):
            function = type(function).__call__
        else:
            return False
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


class Wrapper:
    """An object that, when called, only calls its function."""

    def _wrap(self, function: UserFunction) -> None:
        self.function = function
        self.__wrapped__ = function  # Where `inspect.signature` looks.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def name_of(function: UserFunction) -> str:
    while not hasattr(function, "__name__") and isinstance(function, functools.partial | Wrapper):
        function = function.func if isinstance(function, functools.partial) else function.function
    return getattr(function, "__name__", type(function).__name__)


def cached_by_function(compute: Callable[[UserFunction], _T]) -> Callable[[UserFunction], _T]:
    """Remember a result for as long as its function lives. The methods of all instances share one."""
    results: weakref.WeakKeyDictionary[Any, dict[bool, _T]] = weakref.WeakKeyDictionary()

    def cached(function: UserFunction) -> _T:
        is_bound = isinstance(function, types.MethodType)
        try:
            known = results.setdefault(getattr(function, "__func__", function), {})
        except TypeError:  # It cannot be hashed, or weakly referred to.
            return compute(function)
        if is_bound not in known:
            known[is_bound] = compute(function)
        return known[is_bound]

    return cached


@cached_by_function
def parameters_of(function: UserFunction) -> dict[str, Parameter]:
    """The parameters left to the caller: not `*args`, and not the keywords that a partial has fixed."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise ConfigurationError(f"The parameters of {name_of(function)} cannot be read. Wrap it in a def.") from None
    inner = function.function if isinstance(function, Wrapper) else function
    fixed = inner.keywords if isinstance(inner, functools.partial) else {}
    return {
        name: parameter
        for name, parameter in parameters.items()
        if name not in fixed and parameter.kind is not Parameter.VAR_POSITIONAL
    }


def declares(function: UserFunction, name: str) -> bool:
    """Whether `call_by_name` would pass it this name: it has such a parameter, or `**kwargs`."""
    parameters = parameters_of(function)
    return name in parameters or _takes_any_keyword(parameters)


def _takes_any_keyword(parameters: dict[str, Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())


async def call_by_name(function: UserFunction, offered: Mapping[str, Any]) -> Any:
    """Call it with those of the offered values that it declares."""
    parameters = parameters_of(function)
    takes_all = _takes_any_keyword(parameters)
    keywords = {name: value for name, value in offered.items() if takes_all or name in parameters}
    positional = [
        keywords.pop(name, parameter.default)
        for name, parameter in parameters.items()
        if parameter.kind is Parameter.POSITIONAL_ONLY
    ]
    return await call_user(function, *positional, **keywords)


def check_parameters(function: UserFunction, offered_names: Iterable[str], what: str) -> None:
    """Raise unless `call_by_name` can call it. `what` is its role, such as "tool hook"."""
    if not callable(function):
        raise ConfigurationError(f"A {what} must be a function, but this is a {type(function).__name__}.")
    offered = list(offered_names)
    for name, parameter in parameters_of(function).items():
        if name not in offered and parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_KEYWORD:
            raise ConfigurationError(
                f"The {what} {name_of(function)} requires {name!r}, which is not on offer. "
                f"It may declare any of: {', '.join(offered)}."
            )
