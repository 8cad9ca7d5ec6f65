"""Providers enforce only a schema whose root is an object. Any other goes inside one, and the reply is taken out."""

import json
import re

from teamtape.models.base import Listener, OnText
from teamtape.schema.base import Json
from teamtape.schema.chat import ModelReply, Text

_AT_ROOT = ("$schema", "$defs", "definitions")
_REFERENCE_BY_PLACE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAY_BE_THE_END = " \t\r\n}"


def wrapper_key(schema: dict[str, Json]) -> str | None:
    """A name that the schema does not use, or None if it needs no wrapper or its references would not survive one."""
    if schema.get("type") == "object" or _REFERENCE_BY_PLACE.search(text := json.dumps(schema)):
        return None
    key = "value"
    while f'"{key}"' in text:
        key += "_"
    return key


def wrapped(schema: dict[str, Json]) -> dict[str, Json]:
    if (key := wrapper_key(schema)) is None:
        return schema
    inner = {name: value for name, value in schema.items() if name not in _AT_ROOT}
    outer = {name: value for name, value in schema.items() if name in (*_AT_ROOT, "title")}
    return outer | {"type": "object", "properties": {key: inner}, "required": [key], "additionalProperties": False}


class Unwrapper:
    """Takes the wrapper off one reply and off its stream, so that both have the same text."""

    def __init__(self, on_text: OnText | None) -> None:
        self._on_text, self._opening = on_text, ""
        self._held, self._sent = "", 0
        reasoning = getattr(on_text, "reasoning", None)
        self.listener: OnText | None = Listener(self._hear, reasoning) if reasoning else on_text and self._hear

    def wrap(self, schema: dict[str, Json]) -> dict[str, Json]:
        if key := wrapper_key(schema):
            self._opening = rf'\s*\{{\s*"{key}"\s*:\s*(?=\S)'
        return wrapped(schema)

    def _hear(self, piece: str) -> None:
        assert self._on_text is not None
        if not self._opening:
            return self._on_text(piece)
        self._held += piece
        opening = None if self._sent else re.match(self._opening, self._held)
        if self._sent or opening:
            rest = self._held[opening.end() if opening else 0 :]
            if certain := rest.rstrip(_MAY_BE_THE_END):
                self._held, self._sent = rest[len(certain) :], self._sent + len(certain)
                self._on_text(certain)
        return None

    def unwrap(self, reply: ModelReply) -> ModelReply:
        if not self._opening or not (text := reply.message.content):
            return reply
        if found := re.match(self._opening, text) or re.search(rf"(?<=</think>){self._opening}", text):
            value = text[found.end() :].rstrip()
            text = text[: found.start()] + (value.removesuffix("}").rstrip() if reply.finish == "stop" else value)
            parts = (Text(text=text), *(part for part in reply.message.parts if not isinstance(part, Text)))
            reply = reply.model_copy(update={"message": reply.message.model_copy(update={"parts": parts})})
        if self._on_text and (unsent := text[self._sent :]):
            self._on_text(unsent)
        return reply
