"""Reading the arguments that a model wrote, checking them against a JSON Schema, and saying what is wrong."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from teamtape.schema.base import Json, too_deep, valid_json
from teamtape.schema.errors import ArgumentError

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300

Problem = tuple[Sequence[str | int], str]
"""Where in the arguments, and what."""


def parse_arguments(text: str) -> dict[str, Json]:
    try:
        # Models write line breaks inside strings unescaped, and their meaning is plain.
        arguments = valid_json(json.loads(text, strict=False)) if text.strip() else {}
        json.dumps(arguments, allow_nan=False)
        if too_deep(arguments):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise ArgumentError(f"The arguments are not valid JSON: {error}. Send one JSON object.") from None
    except ValueError:
        raise ArgumentError("The arguments hold a number that is too large or not finite.") from None
    except RecursionError:
        raise ArgumentError("The arguments are nested too deeply.") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise ArgumentError("The arguments must be one JSON object that maps parameters' names to values.")
    return arguments


def unknown_argument(known: Iterable[str]) -> str:
    return f"no such parameter (this tool takes {', '.join(known) or 'none'})"


def refusal(problems: Sequence[Problem]) -> ArgumentError:
    lines = [f"{'.'.join(map(str, place))}: {what}" if place else what for place, what in problems[:_MAX_PROBLEMS]]
    lines = [line if len(line) <= _MAX_PROBLEM_CHARS else line[:_MAX_PROBLEM_CHARS] + "…" for line in lines]
    if len(problems) > _MAX_PROBLEMS:
        lines.append(f"and {len(problems) - _MAX_PROBLEMS} more")
    return ArgumentError(f"Invalid arguments. {'; '.join(lines)}.")


Schema = dict[str, Json]

# With any of these, `properties` may not be the whole list of names.
_OPENING_KEYWORDS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas", "dependentRequired"),
)


def as_parameters(schema: Mapping[str, Json]) -> Schema:
    """With the two keywords that model servers insist on."""
    complete = {"type": "object", "properties": {}, **valid_json(dict(schema))}
    return complete | {"properties": complete["properties"] or {}}


def problems_with(arguments: dict[str, Json], schema: Schema) -> list[Problem]:
    """Where a schema lists its properties and says nothing of others, another name is taken for a mistake."""
    problems: list[Problem] = []
    # With a flawed schema, an MCP server is left to judge.
    with contextlib.suppress(Exception):
        if schema["properties"] and schema.keys().isdisjoint(_OPENING_KEYWORDS):
            known = property_names(schema)
            problems += [((name,), unknown_argument(known)) for name in arguments if name not in known]
        problems += [(tuple(error.absolute_path), error.message) for error in _validator(schema).iter_errors(arguments)]
    return problems


def flaw_in(schema: Any) -> str | None:
    """Why it cannot describe a tool's arguments, if it cannot."""
    import jsonschema
    from referencing.exceptions import Unresolvable

    if not isinstance(schema, Mapping):
        return f"it must be a dict, not {type(schema).__name__}"
    if schema.get("type", "object") != "object":
        return 'its "type" must be "object"'
    if schema and schema.keys().isdisjoint(("type", "properties", "required", *_OPENING_KEYWORDS)):
        return 'the parameters belong under "properties"'
    try:
        schema = json.loads(json.dumps(dict(schema), allow_nan=False))
        jsonschema.validators.validator_for(schema).check_schema(schema)
        _check_references(*_resolver(schema))
    except jsonschema.SchemaError as error:
        return f"at {error.json_path}, {error.message}"
    except Unresolvable as error:
        return f"the $ref {error.ref!r} leads to nothing inside it"
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def property_names(schema: Schema) -> list[str]:
    """Every name that it mentions for the arguments."""
    parts = list(_parts(schema))
    required = [name for part in parts if isinstance(names := part.get("required"), list) for name in names]
    return list(dict.fromkeys([*(name for part in parts for name in part.get("properties", ())), *required]))


def invites_other_names(schema: Schema) -> bool:
    keywords = ("additionalProperties", "unevaluatedProperties", "patternProperties")
    return any(part.get(keyword, False) is not False for part in _parts(schema) for keyword in keywords)


def defaults_in(schema: Schema) -> dict[str, Json]:
    properties = [item for part in _parts(schema) for item in part.get("properties", {}).items()]
    return {name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each}


def required_names(schema: Schema) -> set[str]:
    """The names that all valid arguments hold."""
    resolver, _ = _resolver(schema)

    def required(part: Json, parents: tuple[int, ...]) -> set[str]:
        if not isinstance(part, dict) or id(part) in parents:
            return set()
        parents = (*parents, id(part))
        always = [*part.get("allOf", ()), resolver.lookup(part["$ref"]).contents if "$ref" in part else None]
        names = set(part.get("required", ())).union(*(required(each, parents) for each in always))
        for choices in filter(None, (part.get("anyOf"), part.get("oneOf"))):
            names |= set.intersection(*(required(each, parents) for each in choices))
        return names

    return required(schema, ())


def _parts(schema: Schema) -> Iterator[Schema]:
    """The schemas that apply to the arguments as a whole."""
    pending, seen = [schema], set()
    for part in pending:
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [each for keyword in ("allOf", "anyOf", "oneOf") for each in part.get(keyword, ())]
            pending += [part[keyword] for keyword in ("then", "else") if keyword in part]
            pending += part.get("dependentSchemas", {}).values()
            if "$ref" in part:
                pending.append(_resolver(schema)[0].lookup(part["$ref"]).contents)


def _validator(schema: Schema) -> Any:
    import jsonschema
    import referencing

    # The empty registry keeps a `$ref` from being fetched.
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


def _resolver(schema: Schema) -> tuple[Any, Any]:
    import referencing
    from referencing.jsonschema import DRAFT202012, specification_with

    resource = specification_with(schema.get("$schema", ""), default=DRAFT202012).create_resource(schema)
    return referencing.Registry().resolver_with_root(resource), resource


def _check_references(resolver: Any, resource: Any) -> None:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for inner in resource.subresources():
        _check_references(resolver.in_subresource(inner), inner)
