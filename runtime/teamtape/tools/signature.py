"""A function's parameters as a JSON Schema for the model, and the model's JSON as arguments for the function."""

import collections.abc
import contextlib
import copy
import enum
import functools
import inspect
import json
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from teamtape.schema.base import Json, valid_json
from teamtape.schema.errors import ConfigurationError, logger
from teamtape.tools import arguments as json_schema
from teamtape.tools.arguments import Problem, refusal, unknown_argument
from teamtape.tools.calling import (
    UserFunction,
    VarArgs,
    all_parameters_of,
    bound_names,
    cached_by_function,
    innermost,
    name_of,
    parameters_of,
)
from teamtape.tools.context import RunContext
from teamtape.tools.docstrings import read_docstring, read_opening

# The values of `**kwargs` are validated as one dict, under a name that no parameter can have.
_EXTRAS = "**"


@dataclass(frozen=True)
class _Input:
    """A parameter that the model fills."""

    name: str
    annotation: Any
    default: Any
    description: str | None = None
    is_var_args: bool = False

    def as_field(self) -> Any:
        # The real name is only an alias, since pydantic keeps names such as `copy` and `_id` for itself.
        named = Field(validation_alias=self.name)
        described = Field(description=self.description) if self.description else Field()
        annotation, extras = self.annotation, []
        if typing.get_origin(annotation) is Annotated:
            annotation, *extras = typing.get_args(annotation)
        extras = [Field(description=extra) if isinstance(extra, str) else extra for extra in extras]
        if isinstance(self.default, FieldInfo):
            extras.append(self.default)
        elif self.default is not Parameter.empty:
            # The function supplies its own default, so one that the schema cannot show need not be copied.
            is_plain = isinstance(self.default, str | int | float | list | tuple | dict | enum.Enum | None)
            extras.append(Field(default=self.default) if is_plain else Field(default_factory=lambda: None))
        return Annotated[_fillable(annotation), described, *extras, named]

    @property
    def has_own_default(self) -> bool:
        return self.default is not Parameter.empty and not isinstance(self.default, FieldInfo)

    @property
    def own_description(self) -> str | None:
        extras = typing.get_args(self.annotation)[1:] if typing.get_origin(self.annotation) is Annotated else ()
        texts = [extra if isinstance(extra, str) else getattr(extra, "description", None) for extra in extras]
        texts.append(self.default.description if isinstance(self.default, FieldInfo) else None)
        return next((text for text in reversed(texts) if isinstance(text, str)), None)


class Signature:
    """Annotations are resolved once, where the function was defined: a pickled function loses the names in them."""

    def __init__(self, function: UserFunction, whole_docstring: bool = True) -> None:
        self.context_names: list[str] = []
        self._inputs: list[_Input] = []
        self._extras: _Input | None = None
        parameters = all_parameters_of(function)
        for name, parameter in parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._read_keywords(_resolve_or_any(function, parameter))
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                self._read_var_args(name, _resolve_or_any(function, parameter), parameters)
            elif name == "run_context" or _is_context(annotation := _resolve(function, parameter)):
                self.context_names.append(name)
            else:
                self._inputs.append(_Input(name, annotation, parameter.default))
        self._reserved = {*self.context_names, *bound_names(function)}
        if whole_docstring:
            self.description = self._read_docstring(function)
        else:
            self.description, documented = read_opening(function)
            self._inputs = [replace(item, description=documented.get(item.name)) for item in self._inputs]
        try:
            schema = self._model.model_json_schema(schema_generator=_CompactSchema)
        except Exception as error:
            raise self._unusable(function, error) from None
        self.schema: dict[str, Json] = valid_json(schema)
        if self._extras:
            self.schema["additionalProperties"] = self.schema["properties"].pop(_EXTRAS)["additionalProperties"]
        self._check_fillable(function)

    def _read_keywords(self, annotation: Any) -> None:
        if typing.get_origin(annotation) is typing.Unpack:
            [keys] = typing.get_args(annotation)
            with contextlib.suppress(NameError):
                hints = typing.get_type_hints(keys)
                if all(map(_has_schema, hints.values())):
                    for name, hint in hints.items():
                        default = Parameter.empty if name in keys.__required_keys__ else None
                        self._inputs.append(_Input(name, hint, default))
                    return
            annotation = Any
        values = annotation if _has_schema(annotation) else Any
        self._extras = _Input(_EXTRAS, types.GenericAlias(dict, (str, values)), None)

    def _read_var_args(self, name: str, annotation: Any, parameters: Mapping[str, Parameter]) -> None:
        item = annotation if _has_schema(annotation) else Any
        has_keywords = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
        # A bare `*args, **kwargs` only passes on or ignores what it gets.
        if not name.startswith("_") and not (name == "args" and item is Any and has_keywords):
            self._inputs.append(_Input(name, types.GenericAlias(list, (item,)), None, is_var_args=True))

    def _read_docstring(self, function: UserFunction) -> str:
        shown = {
            item.name: Parameter(
                "it",
                Parameter.KEYWORD_ONLY,
                default=item.default,
                annotation=Parameter.empty if item.annotation is Any else item.annotation,
            )
            for item in self._inputs
        }
        description, documented = read_docstring(function, shown, self._reserved - shown.keys())
        self._inputs = [replace(item, description=documented.get(item.name)) for item in self._inputs]
        # A description in an annotation takes the docstring's place in the schema.
        displaced = [
            f"{item.name}: {item.description}"
            for item in self._inputs
            if item.description and item.description not in (item.own_description or item.description)
        ]
        return "\n\n".join([description, *displaced]).strip() if displaced else description

    def _check_fillable(self, function: UserFunction) -> None:
        for item in self._inputs:
            origin, parts = typing.get_origin(item.annotation) or item.annotation, typing.get_args(item.annotation)
            if item.default is not Parameter.empty:  # The tool works without it.
                continue
            if origin is type:
                raise _cannot_fill(function, item, "JSON cannot hold a class. Take its name, as a Literal or an enum.")
            if origin in (set, frozenset) and parts and parts[0].__hash__ is None:
                raise _cannot_fill(function, item, "A set's items must be hashable. Take a list.")
        kinds = [parameter.kind for parameter in all_parameters_of(function).values()]
        if not self._inputs and kinds == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
            logger.warning(
                "The tool %s takes only *args and **kwargs, so a model is told of no parameter. If it is a decorator's "
                "wrapper, apply functools.wraps to it. Otherwise give tool(function, parameters=...) a JSON Schema.",
                name_of(function),
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    @functools.cached_property
    def _model(self) -> type[BaseModel]:
        inputs = [*self._inputs, self._extras] if self._extras else self._inputs
        fields: dict[str, Any] = {f"input {index}": item.as_field() for index, item in enumerate(inputs)}
        return create_model("Arguments", **fields)

    def convert(self, arguments: dict[str, Json]) -> dict[str, Any]:
        """The arguments as the annotated types, leaving out those for which the function has its own default."""
        known = [item.name for item in self._inputs]
        extras = {name: value for name, value in arguments.items() if name not in known}
        unknown = [name for name in extras if not self._extras or name in self._reserved]
        problems: list[Problem] = [((name,), unknown_argument(known)) for name in unknown]
        try:
            # From text, so that a strict model accepts a date or an enum in its JSON form.
            values = list(vars(self._model.model_validate_json(json.dumps({**arguments, _EXTRAS: extras}))).values())
        except ValidationError as error:
            problems += [([at for at in each["loc"] if at != _EXTRAS], each["msg"]) for each in error.errors()]
        except Exception as error:  # pydantic passes on a validator's other exceptions.
            problems.append(((), f"{type(error).__name__}: {error}"))
        if problems:
            raise refusal(problems)
        converted: dict[str, Any] = values.pop() if self._extras else {}
        for item, value in zip(self._inputs, values, strict=True):
            if item.name in arguments or not item.has_own_default:
                converted[item.name] = VarArgs(value) if item.is_var_args else value
        return converted

    def check(self, arguments: dict[str, Json]) -> dict[str, Json]:
        """Valid arguments as they are to be recorded: as written, except that "3" for an int becomes 3.

        Dumping the converted values instead would apply a validator's changes twice, and mask secret fields.
        """
        converted = self.convert(arguments)
        plain = {item.name for item in self._inputs if item.annotation in (int, float, bool)}
        checked = {name: converted[name] if name in plain else value for name, value in arguments.items()}
        if not _is_finite(checked):
            raise refusal([((), "numbers must be finite")])
        return checked

    def _unusable(self, function: UserFunction, error: Exception) -> ConfigurationError:
        for item in self._inputs:
            try:
                TypeAdapter(_fillable(item.annotation)).json_schema()
            except Exception as cause:
                advice = "Use JSON types, an enum, a dataclass or a pydantic model, and dependencies for anything else."
                if getattr(cause, "code", None) == "typed-dict-version":
                    advice = "Before Python 3.12, import TypedDict from typing_extensions."
                return _cannot_fill(function, item, advice)
        return ConfigurationError(f"The parameters of the tool {name_of(function)} have no JSON Schema: {error}")


signature_of = cached_by_function(Signature)


class SchemaSignature:
    """A JSON Schema in place of the annotations. The function gets the arguments as plain JSON values."""

    def __init__(self, function: UserFunction, parameters: Mapping[str, Json]) -> None:
        if flaw := json_schema.flaw_in(parameters):
            raise ConfigurationError(
                f"The parameters of the tool {name_of(function)} are no JSON Schema for it: {flaw}."
            )
        self.schema = json_schema.as_parameters(parameters)
        self._takes_extras = any(each.kind is each.VAR_KEYWORD for each in parameters_of(function).values())
        named = {name: each for name, each in parameters_of(function).items() if each.kind is not each.VAR_KEYWORD}
        hints = {name: _resolve_or_any(function, each) for name, each in named.items()}
        self.context_names = [name for name in named if name == "run_context" or _is_context(hints[name])]
        self._reserved = {*self.context_names, *(bound_names(function) - named.keys())}
        self._names = [name for name in named if name not in self._reserved]
        self.description, _ = read_docstring(function, {}, self._reserved)
        needed = [name for name in self._names if named[name].default is Parameter.empty]
        self._defaults = {name: value for name, value in json_schema.defaults_in(self.schema).items() if name in needed}
        if mismatch := next(self._mismatches(needed), None):
            raise ConfigurationError(f"The tool {name_of(function)} does not fit its schema: {mismatch}.")

    def _mismatches(self, needed: list[str]) -> Iterator[str]:
        for name in json_schema.property_names(self.schema):
            if name in self._reserved:
                yield f"{name!r} is filled already, and is not for a model to give"
            elif not self._takes(name):
                yield f"the function has no parameter {name!r}. Add it, or **kwargs"
        if json_schema.invites_other_names(self.schema) and not self._takes_extras:
            yield "the schema allows names besides its properties, so the function needs **kwargs"
        for name in needed:
            if name not in json_schema.required_names(self.schema) and name not in self._defaults:
                yield f'the function needs {name!r}. List it under "required", or give it a default'

    def _takes(self, name: str) -> bool:
        return name in self._names or (self._takes_extras and name not in self._reserved)

    def check(self, arguments: dict[str, Json]) -> dict[str, Json]:
        problems = json_schema.problems_with(arguments, self.schema) or [
            ((name,), unknown_argument(self._names)) for name in arguments if not self._takes(name)
        ]
        if problems:
            raise refusal(problems)
        return arguments

    def convert(self, arguments: dict[str, Json]) -> dict[str, Any]:
        return copy.deepcopy(self._defaults | self.check(arguments))


def _cannot_fill(function: UserFunction, item: _Input, advice: str) -> ConfigurationError:
    return ConfigurationError(
        f"The tool {name_of(function)} has a parameter that a model cannot fill: "
        f"{item.name}: {inspect.formatannotation(item.annotation)}. {advice}"
    )


def _has_schema(annotation: Any) -> bool:
    try:
        TypeAdapter(annotation).json_schema()
    except Exception:
        return False
    return True


def _fillable(annotation: Any) -> Any:
    """The annotation, with stand-ins for the parts that pydantic puts in a schema but cannot take whole from JSON."""
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Literal:
        members = [part for part in parts if isinstance(part, enum.Enum)]
        return Annotated[annotation, BeforeValidator(functools.partial(_member, members))] if members else annotation
    if origin is Annotated:
        inner = _fillable(parts[0])
        return annotation if inner is parts[0] else Annotated[inner, *parts[1:]]
    changed = tuple(map(_fillable, parts))
    if origin in (dict, collections.abc.Mapping) and parts and _is_written_as_json(parts[0]):
        changed = (Annotated[changed[0], BeforeValidator(json.loads)], *changed[1:])
    # pydantic checks these only as the tool reads them, and they can be read only once.
    if origin is collections.abc.Iterable:
        return types.GenericAlias(list, changed or (Any,))
    if origin is collections.abc.Generator or origin is collections.abc.Iterator:
        return Annotated[types.GenericAlias(list, changed[:1] or (Any,)), AfterValidator(_generate)]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return annotation
    return (typing.Union if origin is types.UnionType else origin)[changed]


def _is_written_as_json(key: Any) -> bool:
    """Whether pydantic cannot read a dict's key of this type from the text that a key is in JSON."""
    origin = typing.get_origin(key)
    return origin is tuple or (origin is typing.Literal and all(type(part) is int for part in typing.get_args(key)))


def _member(members: list[enum.Enum], value: Json) -> Any:
    return next((member for member in members if member.value == value), value)


def _generate(items: list[Any]) -> Iterator[Any]:
    yield from items


class _CompactSchema(GenerateJsonSchema):
    """Leaves out what costs tokens and tells a model nothing."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return _compact(value)


def _compact(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_compact(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    compact = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties", "$defs"):  # Their keys are names, and one may be "title".
            compact[keyword] = {name: _compact(item) for name, item in value.items()}
        elif keyword == "default":
            if value is not None and _is_finite(value):
                compact[keyword] = value
        elif keyword != "title":
            compact[keyword] = value if keyword in ("const", "enum", "examples", "discriminator") else _compact(value)
    return compact


def _is_finite(value: Json) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _resolve(function: UserFunction, parameter: Parameter) -> Any:
    """One annotation at a time, so that a return type imported only for type checkers does no harm."""
    if parameter.annotation is Parameter.empty:
        return Any
    if isinstance(parameter.annotation, str) and re.fullmatch(r"(\w+\.)*RunContext( \| None)?", parameter.annotation):
        return RunContext
    written = inspect.unwrap(innermost(function))
    # A generated constructor, such as a named tuple's, has no globals of its own.
    names = getattr(sys.modules.get(getattr(written, "__module__", "")), "__dict__", {})
    if not inspect.isroutine(written):
        kind: Any = written if isinstance(written, type) else type(written)
        written = inspect.unwrap(kind.__init__ if kind is written else kind.__call__)
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return typing.get_type_hints(holder, getattr(written, "__globals__", names), include_extras=True)["it"]
    except Exception as error:
        raise ConfigurationError(
            f"The tool {name_of(function)} has an annotation that cannot be resolved, on {parameter.name!r}: {error}. "
            "Import or define that type at the top level of the tool's module."
        ) from None


def _resolve_or_any(function: UserFunction, parameter: Parameter) -> Any:
    """For a parameter that can be filled without knowing its type."""
    try:
        return _resolve(function, parameter)
    except ConfigurationError:
        return Any


def _is_context(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(annotation)))
    return annotation is RunContext
