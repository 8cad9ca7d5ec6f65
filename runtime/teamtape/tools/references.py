"""What the user's code refers to, as far as that can be told without running it."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from teamtape.tools.calling import Parameter, UserFunction, Wrapper, cached_by_function, declares, parameters_of
from teamtape.tools.fingerprint import Walk


def layers(function: Any) -> Iterator[Any]:
    """The function, and all that it says that it wraps, outermost first."""
    seen: list[Any] = []
    while function is not None and not any(function is other for other in seen) and len(seen) < 100:
        seen.append(function)
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType | staticmethod | classmethod):
            function = function.__func__
        elif isinstance(method := getattr(type(function), "__call__", None), Wrapper):  # noqa: B004
            function = method
        else:
            function = getattr(function, "__wrapped__", None) if callable(function) else None


class _Collector(Walk):
    def __init__(self, root: Any) -> None:
        super().__init__(root, identity=False)
        self.found: list[Any] = []

    def digest(self, value: Any) -> str:
        self.found.append(value)
        return super().digest(value)


def reachable(value: Any) -> list[Any]:
    """The objects and code that a fingerprint of it would cover."""
    collector = _Collector(value)
    collector.digest(value)
    return collector.found


def dependencies_named(value: Any) -> set[str]:
    """The texts in those of its functions that read `dependencies`."""
    codes = [each for each in reachable(value) if isinstance(each, types.CodeType)]
    reading = [code for code in codes if "dependencies" in code.co_names]
    return {text for code in reading for text in code.co_consts if isinstance(text, str)}


@cached_by_function
def uses_environment(function: UserFunction) -> bool:
    return any("environment" in each.co_names for each in reachable(function) if isinstance(each, types.CodeType))


@cached_by_function
def may_touch_state(hook: UserFunction) -> bool:
    """False only if it certainly cannot: it takes no `run_context`, or only reads its other fields."""
    if not declares(hook, "run_context"):
        return False
    function = getattr(hook, "__func__", hook)
    if not isinstance(function, types.FunctionType) or hasattr(function, "__wrapped__"):
        return True
    declared = parameters_of(hook).items()
    name = next(name for name, each in declared if name == "run_context" or each.kind is Parameter.VAR_KEYWORD)
    steps = list(dis.get_instructions(function))
    return name in function.__code__.co_cellvars or any(
        after.opname not in ("LOAD_ATTR", "LOAD_METHOD") or after.argval == "session_state" or name != "run_context"
        for step, after in itertools.pairwise(steps)
        if "FAST" in step.opname and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    )
