"""A function's parameters as a JSON Schema for the model, and the model's JSON as arguments for the function."""

import enum
import functools
import inspect
import json
import re
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from teamtape.schema.base import Json, valid_json, valid_text
from teamtape.schema.errors import ConfigurationError
from teamtape.tools.arguments import Problem, refusal, unknown_argument
from teamtape.tools.calling import Parameter, UserFunction, Wrapper, cached_by_function, name_of, parameters_of
from teamtape.tools.context import RunContext


@dataclass(frozen=True)
class _Input:
    """A parameter that the model fills."""

    name: str
    annotation: Any
    default: Any
    description: str | None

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
        return Annotated[annotation, described, *extras, named]

    @property
    def has_own_default(self) -> bool:
        return self.default is not Parameter.empty and not isinstance(self.default, FieldInfo)


class Signature:
    """Annotations are resolved once, where the function was defined: a pickled function loses the names in them."""

    def __init__(self, function: UserFunction) -> None:
        self.description, documented = _read_docstring(function)
        self.context_names: list[str] = []
        self._inputs: list[_Input] = []
        self._takes_extras = False
        for name, parameter in parameters_of(function).items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._takes_extras = True
            elif name == "run_context" or _is_context(annotation := _resolve(function, parameter)):
                self.context_names.append(name)
            else:
                self._inputs.append(_Input(name, annotation, parameter.default, documented.get(name)))
        try:
            schema = self._model.model_json_schema(schema_generator=_CompactSchema)
        except Exception as error:
            raise self._unusable(function, error) from None
        self.schema: dict[str, Json] = valid_json(schema)
        if self._takes_extras:
            self.schema["additionalProperties"] = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    @functools.cached_property
    def _model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {f"input {index}": item.as_field() for index, item in enumerate(self._inputs)}
        return create_model("Arguments", **fields)

    def convert(self, arguments: dict[str, Json]) -> dict[str, Any]:
        """The arguments as the annotated types, leaving out those for which the function has its own default."""
        known = [item.name for item in self._inputs]
        extras = {name: value for name, value in arguments.items() if name not in known}
        unknown = [name for name in extras if not self._takes_extras or name in self.context_names]
        problems: list[Problem] = [((name,), unknown_argument(known)) for name in unknown]
        try:
            # From text, so that a strict model accepts a date or an enum in its JSON form.
            values = vars(self._model.model_validate_json(json.dumps(arguments))).values()
        except ValidationError as error:
            problems += [(problem["loc"], problem["msg"]) for problem in error.errors()]
        except Exception as error:  # pydantic passes on a validator's other exceptions.
            problems.append(((), f"{type(error).__name__}: {error}"))
        if problems:
            raise refusal(problems)
        pairs = zip(self._inputs, values, strict=True)
        return extras | {
            item.name: value for item, value in pairs if item.name in arguments or not item.has_own_default
        }

    def check(self, arguments: dict[str, Json]) -> dict[str, Json]:
        """Valid arguments as they are to be recorded: as written, except that "3" for an int becomes 3.

        Dumping the converted values instead would apply a validator's changes twice, and mask secret fields.
        """
        converted = self.convert(arguments)
        plain = {item.name for item in self._inputs if item.annotation in (int, float, bool)}
        checked = {name: converted[name] if name in plain else value for name, value in arguments.items()}
        try:
            json.dumps(checked, allow_nan=False)
        except ValueError:
            raise refusal([((), "numbers must be finite")]) from None
        return checked

    def _unusable(self, function: UserFunction, error: Exception) -> ConfigurationError:
        for item in self._inputs:
            try:
                TypeAdapter(item.annotation).json_schema()
            except Exception as cause:
                advice = "Use JSON types, an enum, a dataclass or a pydantic model, and dependencies for anything else."
                if getattr(cause, "code", None) == "typed-dict-version":
                    advice = "Before Python 3.12, import TypedDict from typing_extensions."
                return ConfigurationError(
                    f"The tool {name_of(function)} has a parameter that a model cannot fill: "
                    f"{item.name}: {inspect.formatannotation(item.annotation)}. {advice}"
                )
        return ConfigurationError(f"The parameters of the tool {name_of(function)} have no JSON Schema: {error}")


signature_of = cached_by_function(Signature)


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


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial | Wrapper):
        function = function.func if isinstance(function, functools.partial) else function.function
    return function


def _resolve(function: UserFunction, parameter: Parameter) -> Any:
    """One annotation at a time, so that a return type imported only for type checkers does no harm."""
    if parameter.annotation is Parameter.empty:
        return Any
    if isinstance(parameter.annotation, str) and re.fullmatch(r"(\w+\.)*RunContext( \| None)?", parameter.annotation):
        return RunContext
    written = inspect.unwrap(_innermost(function))
    if not inspect.isroutine(written):
        kind: Any = written if isinstance(written, type) else type(written)
        written = inspect.unwrap(kind.__init__ if kind is written else kind.__call__)
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return typing.get_type_hints(holder, getattr(written, "__globals__", {}), include_extras=True)["it"]
    except Exception as error:
        raise ConfigurationError(
            f"The tool {name_of(function)} has an annotation that cannot be resolved, on {parameter.name!r}: {error}. "
            "Import or define that type at the top level of the tool's module."
        ) from None


def _is_context(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(annotation)))
    return annotation is RunContext


def _read_docstring(function: UserFunction) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's."""
    documented = _innermost(function)
    method = type(documented).__call__
    if isinstance(method, types.FunctionType) and method.__doc__:
        documented = method
    text = valid_text(inspect.cleandoc(documented.__doc__ or ""))
    if "\n" not in text and not text.startswith(":"):
        return text, {}

    import docstring_parser

    try:
        parsed = docstring_parser.parse(text)
    except (docstring_parser.ParseError, IndexError):
        return text, {}
    described = {item.arg_name: " ".join(item.description.split()) for item in parsed.params if item.description}
    return (parsed.description or "").strip(), described
