"""Two ways to ask for a reply that follows a JSON Schema: the server's own, and plain words."""

import json
import re
from collections.abc import Sequence

from teamtape.schema.base import Json
from teamtape.schema.chat import Message, Text

# Strict mode takes a part of JSON Schema. Anything not known to be in that part turns it off.
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class _NotStrict(Exception):
    pass


def native_format(schema: dict[str, Json]) -> dict[str, Json]:
    """The name, schema and strictness that both APIs take."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "output")[:64]
    if schema.get("type") == "object":
        try:
            return {"name": name, "schema": _closed(schema), "strict": True}
        except _NotStrict:
            pass
    return {"name": name, "schema": schema, "strict": False}


def with_instruction(messages: Sequence[Message], schema: dict[str, Json]) -> Sequence[Message]:
    """Adds to the first system message, since many chat templates allow no second one."""
    text = "Give your final answer as one JSON value, and nothing else, that follows this JSON Schema:\n"
    text += json.dumps(schema, ensure_ascii=False)
    if not messages or messages[0].role != "system":
        return [Message.of("system", text), *messages]
    return [messages[0].model_copy(update={"parts": (*messages[0].parts, Text(text=f"\n\n{text}"))}), *messages[1:]]


def _closed(schema: Json) -> Json:
    """The schema with its objects closed to other keys. Whatever fits the result fits the original."""
    if not isinstance(schema, dict) or schema.keys() - _STRICT_KEYWORDS:
        raise _NotStrict
    if not schema.keys() & {"type", "anyOf", "$ref"} or ("$ref" in schema and len(schema) > 1):
        raise _NotStrict
    closed = dict(schema)
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "object" in kinds:
        fields = schema.get("properties")
        if not fields or schema.get("additionalProperties", False) or set(schema.get("required", ())) != set(fields):
            raise _NotStrict
        closed["additionalProperties"] = False
    if "array" in kinds:
        closed["items"] = _closed(schema.get("items"))
    for key in schema.keys() & {"properties", "$defs"}:
        closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    if "anyOf" in schema:
        closed["anyOf"] = [_closed(each) for each in schema["anyOf"]]
    return closed
