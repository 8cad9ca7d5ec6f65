"""Finding and checking the structured value in a reply."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from teamtape.schema.base import Json, digest, too_deep
from teamtape.schema.codec import json_text
from teamtape.schema.steps import Verdict

_OPENING = re.compile(r"[\[{]|<(think|thinking)>")
_MEANT_AS_JSON = re.compile(
    r"""\{\s*(["'“]|/[/*]|#|\.\.\.|\w+"?\s*:)|\[\s*(["'“{\[]|/[/*]|(-?[\d.]+|true|false|null|None)\s*,)"""
)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|[\[\]{}]|\n```""", re.DOTALL)
_KEY_BEFORE = re.compile(r'"[^"\n]*" *: *\Z')
_KEY_AFTER = re.compile(r'\s*,\s*"[^"\n]*"\s*:')
_MAX_KEY_CHARS = 200
_MAX_FALSE_STARTS = 1000
_DECODER = json.JSONDecoder(parse_constant=str)


class Mismatch(ValueError):
    """The value does not fit the schema. The message says how, in words meant for a model."""


@dataclass(frozen=True)
class _Broken:
    """Something that was meant as JSON, and is not. No value inside it is the answer."""

    bracket: str
    problem: str


@dataclass(frozen=True)
class OutputSchema:
    """A JSON Schema, and the pydantic model behind it where that is known."""

    text: str
    model: type[BaseModel] | None = None
    enforce: bool = True

    @classmethod
    def of(cls, schema: type[BaseModel] | Mapping[str, Json]) -> "OutputSchema":
        return _schema_of_model(schema) if isinstance(schema, type) else cls(json_text(dict(schema)))

    @property
    def schema(self) -> dict[str, Json]:
        return json.loads(self.text)  # type: ignore[no-any-return]

    def read(self, output: Json) -> Json:
        """The output as a value that fits. Text may hold it inside a code fence or prose."""
        try:
            return self._find(output) if isinstance(output, str) else self._check(output)
        except Mismatch:
            if self.enforce:
                raise
        if not isinstance(output, str):
            return output
        return next((each for each in _values_in(output) if not (isinstance(each, _Broken) or too_deep(each))), output)

    def instance(self, value: Json) -> Any:
        """A value that was read, as its model if that is known."""
        return self.model.model_validate_json(json.dumps(value)) if self.model else json.loads(json.dumps(value))

    def _find(self, text: str) -> Json:
        fitting: dict[str, Json] = {}
        fault = None
        for value in _values_in(text):
            if isinstance(value, _Broken):
                fault = Mismatch(f"its JSON is broken ({value.problem})")
                # A whole value before it may be a draft that this was meant to replace.
                if any(isinstance(each, dict) == (value.bracket == "{") for each in fitting.values()):
                    raise fault
                continue
            try:
                fitting[digest(value)] = self._check(value)
            except Mismatch as mismatch:
                fault = fault or mismatch
        if len(fitting) > 1:
            raise Mismatch("it holds several different JSON values")
        if fitting:
            return fitting.popitem()[1]
        if self.schema.get("type") == "string":
            return self._check(text)
        raise fault or Mismatch("it holds no JSON value")

    def _check(self, value: Json) -> Json:
        if too_deep(value):
            raise Mismatch("it is nested too deep")
        if self.model is None:
            if fault := next(_validator(self.text).iter_errors(value), None):
                raise Mismatch(f"{'.'.join(map(str, fault.path)) or 'the value'}: {fault.message[:300]}")
            return value
        try:
            checked = self.model.model_validate_json(json.dumps(value))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])) or 'the value'}: {fault['msg']}" for fault in error.errors())
            raise Mismatch("; ".join(faults)[:1000]) from None
        except Exception as error:
            raise Mismatch(f"a validator raised {type(error).__name__}: {error}"[:1000]) from None
        # The value is kept as written, since a model's validators and aliases need not accept their own output.
        return checked.model_dump() if isinstance(checked, Verdict) else value


@lru_cache(maxsize=256)
def _schema_of_model(model: type[BaseModel]) -> OutputSchema:
    return OutputSchema(json_text(model.model_json_schema()), model)


@lru_cache(maxsize=256)
def _validator(schema: str) -> Any:
    # Slow to import, and most teams never need it.
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # An empty registry, so that a `$ref` to an address is never fetched.
    return Draft202012Validator(json.loads(schema), registry=Registry())


def _values_in(text: str) -> Iterator[Json]:
    """The whole text as JSON, or else each outermost object and array in it, and a `_Broken` for each broken one."""
    try:
        yield _DECODER.decode(text.strip())
        return
    except (ValueError, RecursionError):
        start = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (opening := _OPENING.search(text, start)):
        begin, start = opening.start(), opening.end()
        if opening[1]:
            end = text.find(f"</{opening[1]}>", start)
            start, false_starts = max(start, end), false_starts + (end < 0)
            continue
        try:
            value, start = _DECODER.raw_decode(text, begin)
        except (ValueError, RecursionError) as error:
            false_starts += 1
            if _MEANT_AS_JSON.match(text, begin):
                start = _end_of_broken(text, begin)
                yield _Broken(opening[0], getattr(error, "msg", "nested too deep"))
            continue
        if _KEY_BEFORE.search(text, max(0, begin - _MAX_KEY_CHARS), begin) or _KEY_AFTER.match(text, start):
            yield _Broken("{", "its braces do not match")
        else:
            yield value


def _end_of_broken(text: str, begin: int) -> int:
    """Where its brackets close, or else where its code fence or the text ends."""
    depth = 0
    for token in _TOKEN.finditer(text, begin):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0 or token[0] == "\n```":
            return token.end()
    return len(text)
