"""Values that fit a JSON Schema, taken from a piece of text where it offers one."""

import math
import re

from teamtape.schema.base import Json
from teamtape.schema.sizes import MAX_NESTING

# Capitalised words in mid-sentence, which do not label what follows: "Paris", "New York", "City7".
_PROPER_NAME = re.compile(r"(?<=[\w,] )(?!I\b)[A-Z]\w*+(?: [A-Z]\w*+)*+(?!:)")
_NUMBER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?")
_TAKES_PROSE = re.compile("task|question|query|prompt|input|text|message|request|content")
_FORMATS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "PT1S",
    "email": "someone@example.com",
    "time": "00:00:00Z",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def guess_arguments(parameters: dict[str, Json], question: str) -> dict[str, Json]:
    """Arguments for a tool. A text parameter gets the question's subject, unless its name asks for prose."""
    names = _PROPER_NAME.findall(question) or re.findall(r"\w+", question)[-1:] or [question]
    return dict(_Guesser(parameters, question, names[0]).value(parameters | {"type": "object"}))


def guess_value(schema: dict[str, Json], text: str) -> Json:
    """A value for an output schema, with the text in each of its strings."""
    return _Guesser(schema, text, text).value(schema)


class _Guesser:
    def __init__(self, root: dict[str, Json], text: str, subject: str) -> None:
        self.root, self.text, self.subject = root, text, subject
        self.numbers = (float(number) for number in _NUMBER.findall(text))

    def value(self, schema: Json, name: str = "", depth: int = 0) -> Json:
        if not isinstance(schema, dict):
            return self.subject
        if depth > MAX_NESTING:
            return None
        if "$ref" in schema:
            return self.value(self._referent(schema["$ref"]), name, depth + 1)
        if "const" in schema:
            return schema["const"]
        if options := schema.get("enum"):
            return next((option for option in options if str(option).lower() in self.text.lower()), options[0])
        if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            # Deep down, null is how a recursive schema ends.
            ends_here = depth > MAX_NESTING // 2 and {"type": "null"} in branches
            return None if ends_here else self.value(branches[0], name, depth + 1)
        return self._typed(schema, name, depth)

    def _typed(self, schema: dict[str, Json], name: str, depth: int) -> Json:
        kind = schema.get("type", "object" if "properties" in schema else "string")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                fields = schema.get("properties", {})
                return {key: self.value(fields.get(key), key, depth + 1) for key in schema.get("required", [])}
            case "array":
                length = max(schema.get("minItems", 0), min(schema.get("maxItems", 1), int(depth < MAX_NESTING // 2)))
                items = schema.get("prefixItems") or [schema.get("items")] * length
                return [self.value(item, name, depth + 1) for item in items]
            case "integer":
                return math.ceil(self._number(schema))
            case "number":
                return self._number(schema)
            case "boolean":
                return True
            case "null":
                return None
        text = self.text if _TAKES_PROSE.search(name) else self.subject
        text = text.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
        return _FORMATS.get(schema.get("format", ""), text)

    def _number(self, schema: dict[str, Json]) -> float:
        low: Json = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high: Json = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        candidates = (next(self.numbers, 1.0), (low + high) / 2, low + 1, high - 1)
        return float(next((number for number in candidates if low < number < high), low))

    def _referent(self, reference: str) -> Json:
        schema: Json = self.root
        for key in reference.split("/")[1:]:
            schema = schema[key]
        return schema
