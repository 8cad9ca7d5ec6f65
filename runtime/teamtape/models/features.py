"""The parts of a request that a server may lack, output schemas above all, and what each server has shown of them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from teamtape.models.faults import Complaint
from teamtape.schema.base import Json, digest, is_json
from teamtape.schema.chat import Message, ModelReply, Text

Feature = Literal["native output schemas", "usage in streams", "encrypted reasoning", "stored reasoning"]

_SIGNS: dict[Feature, str] = {
    "native output schemas": r"response_format|json_schema|text\.format|json mode|response.mime.type|grammar",
    "usage in streams": r"stream_options|include_usage",
    "encrypted reasoning": r"encrypted content is not supported|reasoning\.encrypted_content|\binclude\b(['\"`]| enc)",
    "stored reasoning": r"invalid_encrypted_content|item with id .{0,200} not found|without its required",
}
# Strict mode takes a part of JSON Schema. Anything not known to be in that part turns it off.
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_refused: set[tuple[str, Feature, str | None]] = set()
_ignoring_schemas: set[str] = set()


class Features:
    """The optional features of one request to one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._used: dict[Feature, Json] = {}

    def use(self, feature: Feature, subject: Json = None) -> bool:
        """Whether the request should use the feature. A refusal may concern only this `subject`."""
        if _refused and any((self._model, feature, scope) in _refused for scope in (None, digest(subject))):
            return False
        self._used[feature] = subject
        return True

    @property
    def ignores_schemas(self) -> bool:
        return self._model in _ignoring_schemas

    def learn_from_reply(self, reply: ModelReply) -> None:
        """A server that enforces a schema sends only JSON. Others take the field and never tell the model."""
        text = reply.message.content if reply.finish == "stop" and not reply.message.tool_calls else None
        if "native output schemas" in self._used and text and not is_json(text):
            _ignoring_schemas.add(self._model)

    def learn_from_complaint(self, complaint: Complaint) -> Feature | None:
        """The feature of this request that the server complains of, if any."""
        if complaint.status not in (400, 404, 422, 500, 501):
            return None
        for feature, subject in self._used.items():
            if re.search(_SIGNS[feature], complaint.gist):
                # A server that dislikes one schema, or one session's reasoning, may well take others.
                is_particular = feature == "stored reasoning" or "invalid schema" in complaint.gist
                _refused.add((self._model, feature, digest(subject) if is_particular else None))
                return feature
        return None


class _NotStrict(Exception):
    pass


def native_format(schema: dict[str, Json]) -> dict[str, Json]:
    """The name, schema and strictness that both APIs take."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "output")[:64]
    if schema.get("type") == "object":
        with suppress(_NotStrict):
            return {"name": name, "schema": _closed(schema), "strict": True}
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
