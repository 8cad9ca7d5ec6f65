"""Checks JSON against the openai SDK's types. pydantic would skip unknown keys, and check iterables only lazily."""

import functools
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

REQUEST_TYPES = {
    ("chat", False): chat.CompletionCreateParamsNonStreaming,
    ("chat", True): chat.CompletionCreateParamsStreaming,
    ("responses", False): responses.ResponseCreateParamsNonStreaming,
    ("responses", True): responses.ResponseCreateParamsStreaming,
}


def is_valid_request(body: dict[str, Any]) -> bool:
    return fits(body, REQUEST_TYPES["chat" if "messages" in body else "responses", bool(body.get("stream"))])


def fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Required):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and all(fits(each, arguments[1]) for each in value.values())
    if origin is not None and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    if is_typeddict(kind):
        fields = _fields(kind)
        required = {name for name, each in fields.items() if get_origin(each) is Required}
        has_right_keys = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return has_right_keys and all(fits(each, fields[name]) for name, each in value.items())
    return isinstance(value, {float: (int, float), None: NoneType}.get(kind, kind))


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)
