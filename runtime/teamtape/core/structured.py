"""Finding and checking the structured value in a reply."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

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
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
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
    """A JSON Schema, and the validator of the type behind it where that is known."""

    text: str
    validate_json: Callable[[str], Any] | None = None
    enforce: bool = True

    @classmethod
    def of(cls, schema: Any) -> "OutputSchema":
        """Of a JSON Schema, or of any type that pydantic validates."""
        if isinstance(schema, Mapping):
            return cls(json_text(dict(schema)))
        try:
            hash(schema)
        except TypeError:
            return _schema_of_type.__wrapped__(schema, "")
        # Unions that differ only in their order are equal, and their schemas are not.
        return _schema_of_type(schema, repr(schema))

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

    def read_again(self, value: Json) -> Json:
        """For what has been read before: text that fits is the value itself, and no JSON to look into."""
        if isinstance(value, str) and self._takes_text():
            with suppress(Mismatch):
                return self._check(value)
        return self.read(value)

    def read_input(self, given: Json) -> Json:
        """As `read_again`, but text must be the value or all JSON, so that none of a user's words are dropped."""
        if isinstance(given, str) and not self._takes_text():
            try:
                given = _DECODER.decode(given.strip())
            except (ValueError, RecursionError):
                raise Mismatch("it is text, and not JSON") from None
        return self._check(given)

    def instance(self, value: Json) -> Any:
        """A value that was read, as its type if that is known."""
        return (self.validate_json or json.loads)(json.dumps(value))

    def _takes_text(self) -> bool:
        root = self.schema
        waiting, seen = [root], set()
        while waiting:
            if not isinstance(each := waiting.pop(), dict):
                continue
            kinds = each["type"] if isinstance(each.get("type"), list) else [each.get("type")]
            if "string" in kinds or any(isinstance(word, str) for word in (each.get("const"), *each.get("enum", ()))):
                return True
            waiting += [*each.get("anyOf", ()), *each.get("oneOf", ())]
            if (reference := each.get("$ref")) and reference not in seen:
                seen.add(reference)
                waiting.append(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        return False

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
        if self._takes_text():
            with suppress(Mismatch):
                return self._check(text)
            if not fault or self.schema.get("type") == "string":
                return self._check(text.strip())
        raise fault or Mismatch("it holds no JSON value")

    def _check(self, value: Json) -> Json:
        if too_deep(value):
            raise Mismatch("it is nested too deep")
        if self.validate_json is None:
            if fault := next(_validator(self.text).iter_errors(value), None):
                raise Mismatch(f"{'.'.join(map(str, fault.path)) or 'the value'}: {fault.message[:300]}")
            return value
        try:
            checked = self.validate_json(json.dumps(value))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])) or 'the value'}: {fault['msg']}" for fault in error.errors())
            raise Mismatch("; ".join(faults)[:1000]) from None
        except Exception as error:
            raise Mismatch(f"a validator raised {type(error).__name__}: {error}"[:1000]) from None
        # The value is kept as written, since a model's validators and aliases need not accept their own output.
        return checked.model_dump() if isinstance(checked, Verdict) else value


@lru_cache(maxsize=256)
def _schema_of_type(kind: Any, _spelling: str) -> OutputSchema:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return OutputSchema(json_text(kind.model_json_schema()), kind.model_validate_json)
    adapter = TypeAdapter(kind)
    return OutputSchema(json_text(adapter.json_schema()), adapter.validator.validate_json)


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
        yield _DECODER.decode(fenced[1] if (fenced := _FENCED.fullmatch(text.strip())) else text.strip())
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
        elif not _is_punctuation(value, text[text.rfind("\n", 0, begin) + 1 : begin]):
            yield value


def _is_punctuation(value: Json, before: str) -> bool:
    """A checkbox or a citation, such as [ ] or [1], unless it begins its line or follows a colon."""
    is_like_one = isinstance(value, list) and len(value) <= 1 and all(type(item) is int for item in value)
    return is_like_one and before.strip()[-1:] not in ("", ":", "`", ">")


def _end_of_broken(text: str, begin: int) -> int:
    """Where its brackets close, or else where its code fence or the text ends."""
    depth = 0
    for token in _TOKEN.finditer(text, begin):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0 or token[0] == "\n```":
            return token.end()
    return len(text)
