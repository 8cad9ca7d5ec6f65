"""JSON Schemas in the forms that servers take."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from teamtape.schema.base import Json, json_bytes
from teamtape.schema.chat import Message, Text, ToolSpec

Schema = dict[str, Json]

# Strict mode takes a part of JSON Schema. Anything not known to be in that part turns it off.
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "format"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalProperties", "unevaluatedProperties", "propertyNames", "contains"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_MOST_INLINED = 2000
SCHEMA_INSTRUCTION = "Give your final answer as one JSON value, and nothing else, that follows this JSON Schema:\n"


class _Unfit(Exception):
    pass


def _within(schema: Schema, change: Callable[[Json], Json]) -> Schema:
    """The schema with each of its own subschemas changed. Defaults and examples are data, whatever they look like."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: change(each) for name, each in value.items()}
        elif key in _NESTED:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


def _referent(root: Schema, reference: Json) -> Schema:
    match = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", reference) if isinstance(reference, str) else None
    if not isinstance(found := match and root.get(match[1], {}).get(match[2]), dict):
        raise _Unfit
    return found


def sendable_tool(tool: ToolSpec) -> dict[str, Json]:
    """Ollama drops a `$ref`, and OpenAI refuses an array without `items`."""
    text = json_bytes(tool.parameters)
    parameters = _plain_parameters(text) if b'"$ref"' in text or b'"array"' in text else tool.parameters
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


@lru_cache(maxsize=256)
def _plain_parameters(text: bytes) -> Schema:
    schema = json.loads(text)
    with suppress(_Unfit):  # One that is recursive, or that would grow too much, keeps its references.
        schema = _inlined(schema)
    plain: Schema = _with_items(schema)
    return plain


def _inlined(root: Schema) -> Json:
    room = _MOST_INLINED

    def inline(schema: Json, inside: tuple[str, ...] = ()) -> Json:
        nonlocal room
        if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
            return _within(schema, lambda each: inline(each, inside)) if isinstance(schema, dict) else schema
        if reference in inside or (room := room - 1) < 0:
            raise _Unfit
        beside = {key: value for key, value in schema.items() if key != "$ref"}
        return inline(_referent(root, reference), (*inside, reference)) | inline(beside, inside)

    return inline({key: value for key, value in root.items() if key not in ("$defs", "definitions")})


def _with_items(schema: Json) -> Json:
    if not isinstance(schema, dict):
        return schema
    schema = _within(schema, _with_items)
    if "array" in _kinds(schema) and not isinstance(schema.get("items"), dict):
        if isinstance(schema.get("items"), list):  # A tuple, as drafts before 2020 wrote it.
            schema["prefixItems"] = schema["items"]
        kinds = list({json.dumps(each): each for each in schema.get("prefixItems", ())}.values())
        schema["items"] = kinds[0] if len(kinds) == 1 else {"anyOf": kinds} if kinds else {}
    return schema


def _kinds(schema: Schema) -> list[Json]:
    return kind if isinstance(kind := schema.get("type"), list) else [kind]


def native_format(schema: Schema) -> dict[str, Json]:
    """The name, schema and strictness that both of OpenAI's APIs take."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "output")[:64]
    if schema.get("type") == "object":
        with suppress(_Unfit, RecursionError):
            return {"name": name, "schema": _closed(schema, schema), "strict": True}
    return {"name": name, "schema": _with_items(schema), "strict": False}


def _closed(schema: Json, root: Schema) -> Json:
    """The schema with every field required, and no other allowed. Whatever fits the result fits the original."""
    if not isinstance(schema, dict):
        raise _Unfit
    closed = {key: value for key, value in schema.items() if key != "default"}
    if "$ref" in closed and len(closed) > 1:
        return _closed(_referent(root, closed.pop("$ref")) | closed, root)
    if closed.keys() - _STRICT_KEYWORDS or not closed.keys() & {"type", "anyOf", "$ref"}:
        raise _Unfit
    if closed.get("format") not in _STRICT_FORMATS or ("array" in _kinds(closed) and "items" not in closed):
        raise _Unfit
    is_open, fields = closed.pop("additionalProperties", False), closed.get("properties") or {}
    closed = _within(closed, lambda each: _closed(each, root))
    if "object" in _kinds(closed):
        if is_open or not fields or set(closed.get("required", ())) - fields.keys():
            raise _Unfit
        closed |= {"required": list(fields), "additionalProperties": False}
    return closed


def with_instruction(messages: Sequence[Message], schema: Schema) -> Sequence[Message]:
    """Adds to the first system message, since many chat templates allow no second one."""
    text = SCHEMA_INSTRUCTION + json.dumps(schema, ensure_ascii=False)
    if not messages or messages[0].role != "system":
        return [Message.of("system", text), *messages]
    return [messages[0].model_copy(update={"parts": (*messages[0].parts, Text(text=f"\n\n{text}"))}), *messages[1:]]
