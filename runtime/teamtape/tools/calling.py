"""Calling the user's functions, whatever their kind, without letting them block or end the event loop."""

import asyncio
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from teamtape.schema.errors import ConfigurationError
from teamtape.threads import run_on_thread
from teamtape.tools.conversion import to_json

UserFunction = Callable[..., Any]
Parameter = inspect.Parameter
_T = TypeVar("_T")
_SIGNATURE_HINTS = {"__wrapped__", "__signature__"}


async def call_user(function: UserFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a blocking one on a thread. Only cancellation is not an `Exception`."""
    try:
        if is_async(function):
            result = function(*args, **kwargs)
        else:
            result, failure = await run_on_thread(lambda: _fetched(function(*args, **kwargs)))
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


def _fetched(result: Any) -> Any:
    """A SQLite cursor can be read only on the thread that made it."""
    return to_json(result) if (type(result).__module__, type(result).__name__) == ("sqlite3", "Cursor") else result


def _comes_from_outside(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    return isinstance(error, GeneratorExit)


def _as_ordinary(function: UserFunction, error: BaseException) -> RuntimeError:
    why = ", since it ran out of values" if isinstance(error, StopIteration) else ""
    return RuntimeError(f"{name_of(function)} raised {error!r}{why}")


def is_async(function: UserFunction) -> bool:
    """Whether calling it returns at once, with something to await or to iterate asynchronously."""
    function = innermost(function)
    # Compiled functions and mocks pass the first test.
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return True
    return callable(function) and isinstance(method := type(function).__call__, types.FunctionType) and is_async(method)


class Wrapper:
    """An object that, when called, only calls its function."""

    def _wrap(self, function: UserFunction) -> None:
        self.function = function
        self.__wrapped__ = function  # Where `inspect.signature` looks.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def innermost(function: Any, stop_at: Callable[[Any], object] = lambda each: False) -> Any:
    """What is called in the end, through partials and wrappers."""
    while isinstance(function, functools.partial | Wrapper) and not stop_at(function):
        function = function.func if isinstance(function, functools.partial) else function.function
    return function


def name_of(function: UserFunction) -> str:
    function = innermost(function, stop_at=lambda each: hasattr(each, "__name__"))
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


class VarArgs(tuple[Any, ...]):
    """Offered to `call_by_name` under the name of a function's `*args`, these are passed as them."""


def _read_signature(function: Any) -> inspect.Signature:
    """As `inspect.signature`, which takes for granted that a decorator accepts whatever its function does."""
    if isinstance(function, Wrapper):
        return _read_signature(function.function)
    if isinstance(function, functools.partial) and "__signature__" not in vars(function):
        return inspect.signature(functools.partial(_stand_in(function.func), *function.args, **function.keywords))
    if isinstance(function, types.MethodType):
        return inspect.signature(types.MethodType(_stand_in(function.__func__), function.__self__))
    if not isinstance(function, types.FunctionType) or vars(function).keys() & _SIGNATURE_HINTS != {"__wrapped__"}:
        return inspect.signature(function)
    inner, outer = _read_signature(vars(function)["__wrapped__"]), inspect.signature(function, follow_wrapped=False)
    by_position = [
        each.replace(kind=Parameter.POSITIONAL_ONLY) if each.kind is Parameter.POSITIONAL_OR_KEYWORD else each
        for each in inner.parameters.values()
    ]
    if _accepts(outer, inner):
        return inner
    # A decorator that shares names with its function, but not all of them, supplies or consumes the others.
    has_rest = any(each.kind is Parameter.VAR_POSITIONAL for each in outer.parameters.values())
    if has_rest or outer.parameters.keys().isdisjoint(inner.parameters):
        return positional if _accepts(outer, positional := inner.replace(parameters=by_position)) else outer
    return outer


def _stand_in(function: UserFunction) -> UserFunction:
    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = _read_signature(function)
    return stand_in


def _accepts(outer: inspect.Signature, inner: inspect.Signature) -> bool:
    """Whether `outer` takes all of `inner`'s parameters, passed as `call_by_name` passes them."""
    kinds = {name: parameter.kind for name, parameter in inner.parameters.items()}
    named = [name for name in kinds if kinds[name] in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]
    try:
        outer.bind(*(name for name in kinds if kinds[name] is Parameter.POSITIONAL_ONLY), **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def bound_names(function: Any) -> set[str]:
    """The parameters that a partial or a method has filled already, and no caller may fill again."""
    if isinstance(function, Wrapper):
        return bound_names(function.function)
    if not isinstance(function, functools.partial | types.MethodType):
        return bound_names(function.__wrapped__) if hasattr(function, "__wrapped__") else set()
    inner = function.func if isinstance(function, functools.partial) else function.__func__
    by_position = _read_signature(inner).parameters.keys() - _read_signature(function).parameters.keys()
    return {*by_position, *getattr(function, "keywords", ()), *bound_names(inner)}


@cached_by_function
def all_parameters_of(function: UserFunction) -> dict[str, Parameter]:
    """The parameters left to the caller, which the keywords that a partial has fixed are not."""
    try:
        parameters, fixed = _read_signature(function).parameters, bound_names(function)
    except ValueError:
        raise ConfigurationError(f"The parameters of {name_of(function)} cannot be read. Wrap it in a def.") from None
    aliases = _aliases(function, parameters)
    left = [name for name, each in parameters.items() if name not in fixed or each.kind is not each.KEYWORD_ONLY]
    return {aliases.get(name, name): parameters[name] for name in left}


def _aliases(function: Any, parameters: Mapping[str, Parameter]) -> dict[str, str]:
    """The keywords by which pydantic takes the fields of a model, or the parameters under `validate_call`."""
    function = innermost(function)
    fields: list[tuple[str, Any]] = []
    if isinstance(function, type) and issubclass(function, BaseModel):
        if not any(map(function.model_config.get, ("validate_by_name", "populate_by_name"))):
            fields += function.model_fields.items()
    elif hasattr(function, "raw_function"):
        for name, parameter in parameters.items():
            fields += [(name, each) for each in (*getattr(parameter.annotation, "__metadata__", ()), parameter.default)]
    aliases = ((name, field.validation_alias) for name, field in fields if isinstance(field, FieldInfo))
    return {name: alias for name, alias in aliases if isinstance(alias, str)}


@cached_by_function
def parameters_of(function: UserFunction) -> dict[str, Parameter]:
    """Those of `all_parameters_of` that are not `*args`."""
    return {name: each for name, each in all_parameters_of(function).items() if each.kind is not each.VAR_POSITIONAL}


def declares(function: UserFunction, name: str) -> bool:
    """Whether `call_by_name` would pass it this name: it has such a parameter, or `**kwargs`."""
    parameters = parameters_of(function)
    return name in parameters or _takes_any_keyword(parameters)


def _takes_any_keyword(parameters: dict[str, Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())


async def call_by_name(function: UserFunction, offered: Mapping[str, Any]) -> Any:
    """Call it with those of the offered values that it declares."""
    parameters = parameters_of(function)
    rest = next((value for value in offered.values() if isinstance(value, VarArgs)), ())
    wanted = offered if _takes_any_keyword(parameters) else parameters
    keywords = {name: value for name, value in offered.items() if name in wanted and not isinstance(value, VarArgs)}
    positional = [
        keywords.pop(name, parameter.default)
        for name, parameter in parameters.items()
        if parameter.kind is Parameter.POSITIONAL_ONLY or (rest and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD)
    ]
    return await call_user(function, *positional, *rest, **keywords)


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
