"""Tools: functions that a model may call, and the rules under which they run."""

import contextlib
import copy
import functools
import inspect
import math
import re
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

from teamtape.schema.base import MAX_RESULT_CHARS, Json, digest, valid_text
from teamtape.schema.chat import Image, ToolSpec
from teamtape.schema.errors import ConfigurationError, logger, nearest
from teamtape.schema.files import File
from teamtape.tools.arguments import parse_arguments
from teamtape.tools.calling import UserFunction, Wrapper, call_by_name, call_user, is_async, name_of
from teamtape.tools.context import RunContext
from teamtape.tools.conversion import check_length, take_all, to_json
from teamtape.tools.fingerprint import fingerprint
from teamtape.tools.gates import Caller, Gate, check_direct_call, inside_run
from teamtape.tools.hooks import HookedCall
from teamtape.tools.references import layers
from teamtape.tools.resources import Resource
from teamtape.tools.signature import SchemaSignature, Signature, signature_of

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_RULES = ("idempotent", "requires_confirmation", "external_execution", "permission", "timeout")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: dict[str, Json] | None
    """A JSON Schema for the arguments, in place of the signature."""
    idempotent: bool
    """It is safe to run again with the same `idempotency_key`, so a crash need not wait for a person."""
    requires_confirmation: bool
    external_execution: bool
    """The run pauses, and its caller provides the result."""
    permission: str | None
    """Only a run that was given this permission may call it."""
    timeout: float | None
    """In seconds."""


class Tool(Wrapper):
    """A function with its schema and its rules. Outside a run, calling a `Tool` just calls the function."""

    __caches__ = ("_signature", "spec")

    def __init__(self, function: UserFunction, **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            raise ConfigurationError(f"A tool must be a function, but this is a {type(function).__name__}.")
        _check_options(options)
        self._wrap(function)
        options = _wrapped_options(function) | options
        self.name = options.get("name") or name_of(function)
        self.idempotent = options.get("idempotent", False)
        self.requires_confirmation = options.get("requires_confirmation", False)
        self.external_execution = options.get("external_execution", False)
        self.permission = options.get("permission")
        self.timeout = options.get("timeout")
        self.blocking = not is_async(function)
        """It runs on a thread, and so cannot be cancelled."""
        self.resources: Mapping[str, Resource] = {}
        """What must be opened, and added to the context's dependencies, before `call`."""
        self._description = options.get("description")
        self._parameters = copy.deepcopy(options.get("parameters"))
        self.__name__ = name_of(function)
        self.__doc__ = function.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.requires_confirmation or self.external_execution or self.permission:
            check_direct_call(self.name, self._gate(), [*args, *kwargs.values()])
        return self.function(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """A tool that is given another function offers that function's parameters."""
        if name == "function" and vars(self).get(name, value) is not value:
            for cached in self.__caches__:
                vars(self).pop(cached, None)
            self.blocking, self.__wrapped__ = not is_async(value), value
        super().__setattr__(name, value)

    def _gate(self) -> Gate:
        function = getattr(self.function, "__func__", self.function)
        return Gate(function, self.requires_confirmation, self.external_execution, self.permission)

    # Not read at once, since an annotation may name a class that is defined further down.
    @functools.cached_property
    def _signature(self) -> Signature | SchemaSignature:
        if self._parameters is not None:
            return SchemaSignature(self.function, self._parameters)
        return signature_of(self.function)

    @functools.cached_property
    def spec(self) -> ToolSpec:
        description = self._signature.description if self._description is None else valid_text(self._description)
        return ToolSpec(name=self.name, description=description, parameters=self._signature.schema)

    @property
    def description(self) -> str:
        return self.spec.description

    @property
    def takes_context(self) -> bool:
        return bool(self._signature.context_names)

    def describe(self) -> dict[str, Any]:
        return {**self._rules(), "function": self.function}

    def as_in_format_1(self) -> Self:
        """The same tool, with only the part of its docstring that was sent then."""
        earlier = copy.copy(self)
        if type(self) is Tool and self._parameters is None:
            vars(earlier).pop("spec", None)
            earlier._signature = Signature(self.function, whole_docstring=False)
        return earlier

    def fingerprint(self) -> str:
        """Changes with the tool's schema, rules or code. It is computed afresh each time."""
        return digest(self._rules(), fingerprint(self.function))

    def _rules(self) -> dict[str, Json]:
        return {"spec": self.spec.model_dump(), **{name: getattr(self, name) for name in _RULES}}

    def check(self, arguments: str) -> dict[str, Json]:
        """The model's text as valid arguments, in JSON form. Raises `ArgumentError`."""
        return self._signature.check(parse_arguments(arguments))

    async def call(
        self,
        arguments: dict[str, Json],
        context: RunContext,
        hooks: Sequence[UserFunction] = (),
        attached: list[Image | File] | None = None,
    ) -> Json:
        """Run the tool inside the hooks, of which the first is outermost. Its rules are for the caller to apply.

        The images and files in its result move to `attached`.
        """
        confirmed = copy.deepcopy(arguments) if self.requires_confirmation else None
        passed = [each._gate() for each in layers(self) if isinstance(each, Tool)]

        async def run(arguments: dict[str, Json]) -> Any:
            state = context.session_state
            before = copy.deepcopy(dict(state)) if hooks and self.takes_context else None
            try:
                with inside_run(Caller(self.function, context.permissions, passed, confirmed)):
                    return await self._run(arguments, context)
            except Exception:
                if before is not None:  # A hook may catch this, and its own changes are then kept.
                    state.clear()
                    dict.update(state, before)
                    context.session_state = state
                raise

        if hooks:
            result = await HookedCall(self.name, run, hooks, context, self.idempotent, confirmed).run(arguments)
        else:
            result = await run(arguments)
        try:
            return to_json(result, attached=attached, limit=MAX_RESULT_CHARS)
        except ValueError as error:
            raise ValueError(f"The tool ran, but its result cannot be used. {error}") from None

    async def _run(self, arguments: dict[str, Json], context: RunContext) -> Any:
        offered = self._signature.convert(arguments) | dict.fromkeys(self._signature.context_names, context)
        result = await call_by_name(self.function, offered)
        # A generator's body is the tool's work, so it must run inside the hooks, and off the loop if it blocks.
        if inspect.isasyncgen(result):
            return await call_user(_collect, result)
        return await call_user(take_all, result) if inspect.isgenerator(result) else result

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """A decorated method becomes a tool of its instance."""
        if instance is None or not isinstance(self.function, types.FunctionType):
            return self
        bound = object.__new__(type(self))
        vars(bound).update({name: value for name, value in vars(self).items() if name not in self.__caches__})
        bound._wrap(types.MethodType(self.function, instance))
        return bound

    def __getstate__(self) -> dict[str, Any]:
        with contextlib.suppress(ConfigurationError):  # It is raised again wherever the schema is needed.
            _ = self.spec
        _make_importable(getattr(self.function, "__func__", self.function))
        return vars(self)

    def __repr__(self) -> str:
        return f"Tool({self.name})"


def _wrapped_options(function: UserFunction) -> ToolOptions:
    """The rules of the tool under a partial or a decorator. A name or docstring of the wrapper's own wins."""
    inner = next((each for each in layers(function) if isinstance(each, Tool)), None)
    if inner is None:
        return {}
    options: Any = {name: getattr(inner, name) for name in _RULES}
    if name_of(function) == inner.__name__:
        options["name"] = inner.name
    if isinstance(function, functools.partial) or function.__doc__ == inner.__doc__:
        options["description"] = inner._description
    if inner._parameters is not None:
        fixed = {name for each in layers(function) if isinstance(each, functools.partial) for name in each.keywords}
        options["parameters"] = _without(inner._parameters, fixed)
    return options  # type: ignore[no-any-return]


def _without(schema: Mapping[str, Json], names: set[str]) -> dict[str, Json]:
    changed = dict(schema)
    if isinstance(schema.get("properties"), dict):
        changed["properties"] = {name: each for name, each in schema["properties"].items() if name not in names}
    if isinstance(schema.get("required"), list):
        changed["required"] = [name for name in schema["required"] if name not in names]
    return changed


async def _collect(generator: types.AsyncGeneratorType[Any, Any]) -> list[Any]:
    items = []
    async with contextlib.aclosing(generator):
        async for item in generator:
            items.append(item)
            check_length(items)
    return items


def _make_importable(function: Any) -> None:
    """Tell pickle where a decorated function is, now that its name belongs to the `Tool`.

    Otherwise it would be sent by value, with a private copy of each global it uses, locks and clients included.
    """
    if isinstance(function, types.FunctionType):
        found: Any = sys.modules.get(function.__module__)
        for name in function.__qualname__.split("."):
            found = getattr(found, name, None)
        if isinstance(found, Tool) and found.function is function:
            function.__qualname__ += ".function"


def _check_options(options: Mapping[str, Any]) -> None:
    known = list(ToolOptions.__annotations__)
    for option, value in options.items():
        if option not in known:
            raise ConfigurationError(f"A tool has no option {option!r}. {nearest(option, known)}")
        if option == "timeout":
            wanted = "a positive number of seconds"
            fits = value is None or (type(value) in (int, float) and 0 < value < math.inf)
        elif option == "parameters":
            wanted, fits = "a JSON Schema, as a dict", value is None or isinstance(value, Mapping)
        elif option in ("name", "description", "permission"):
            wanted = "text"
            fits = value is None or (isinstance(value, str) and (value != "" or option == "description"))
        else:
            wanted, fits = "True or False", isinstance(value, bool)
        if not fits:
            raise ConfigurationError(f"A tool's {option} must be {wanted}, not {value!r}.", option=option)


@overload
def tool(function: UserFunction, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[UserFunction], Tool]: ...
def tool(function: UserFunction | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool with rules: `@tool(requires_confirmation=True)`. See `ToolOptions`.

    Given a tool, it returns a copy in which only these options differ.
    """
    _check_options(options)
    if function is None:
        return lambda decorated: tool(decorated, **options)
    if not isinstance(function, Tool):
        return Tool(function, **options)
    changed = copy.copy(function)
    for key, value in copy.deepcopy(options).items():
        setattr(changed, f"_{key}" if key in ("description", "parameters") else key, value)
    if "parameters" in options:
        vars(changed).pop("_signature", None)
    changed.name = changed.name or function.name
    vars(changed).pop("spec", None)
    return changed


class ToolSet(ABC):
    """Several tools that come from one place, such as a server."""

    @abstractmethod
    def tools(self) -> Sequence[Tool]:
        """Called whenever a team is built, so whatever is slow should be remembered."""


def marked_methods(toolkit: object) -> list[str]:
    members = {name: member for kind in reversed(type(toolkit).__mro__) for name, member in vars(kind).items()}
    return [name for name, member in members.items() if _is_marked(member)]


def _is_marked(member: object) -> bool:
    return any(isinstance(each, Tool) for each in layers(member))


def _tools_of(item: Any) -> Sequence[Tool]:
    if isinstance(item, ToolSet):
        return item.tools()
    if isinstance(item, type) and any(_is_marked(each) for kind in item.__mro__ for each in vars(kind).values()):
        logger.warning("The class %s is one tool. To offer its methods, pass an instance of it.", item.__name__)
    if callable(item):
        if not inspect.isroutine(item) and not isinstance(item, Tool | functools.partial) and marked_methods(item):
            logger.warning(
                "A %s can be called, so it is one tool. To offer its methods, list them.", type(item).__name__
            )
        return [item if isinstance(item, Tool) else Tool(item)]
    if not (marked := marked_methods(item)):
        raise ConfigurationError(
            f"A tool must be a function, or an object with methods marked @tool, but this is a {type(item).__name__}."
        )
    inherited = {name for kind in type(item).__mro__ for name, each in vars(kind).items() if _is_marked(each)}
    for name in sorted(inherited.difference(marked)):
        if callable(getattr(item, name)):
            logger.warning(
                "%s.%s overrides a tool, and is not marked @tool, so it is not offered.", type(item).__name__, name
            )
    return [each for name in marked for each in _tools_of(getattr(item, name))]


def as_tools(items: Iterable[UserFunction | ToolSet | object] | None) -> tuple[Tool, ...]:
    """What a user gave as `tools=`, checked. Raises `ConfigurationError`."""
    if items is None:
        return ()
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigurationError("`tools` must be a list, such as tools=[get_weather].")
    by_name: dict[str, Tool] = {}
    for item in items:
        for each in _tools_of(item):
            if not _VALID_NAME.fullmatch(each.name):
                raise ConfigurationError(
                    f"{each.name!r} cannot be a tool's name, which is up to 64 ASCII letters, digits, '_' and '-'. "
                    'Name it with tool(function, name="...").'
                )
            if each.name in by_name:
                raise ConfigurationError(
                    f'Two tools are named {each.name!r}. Rename one with tool(..., name="...").', option="tools"
                )
            by_name[each.spec.name] = each  # Reading the spec checks the annotations.
    return tuple(by_name.values())
