"""Whatever a user's function returns, as data that JSON can hold."""

import base64
import dataclasses
import datetime
import enum
import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Set
from typing import Any

from pydantic import BaseModel

from teamtape.schema.base import Json, as_text, valid_json
from teamtape.schema.chat import Image
from teamtape.schema.sizes import MAX_DEPTH, MAX_RESULT_CHARS

# Python refuses to write an integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 14_000
# Each item takes a character and a comma, so more could never be stored.
MAX_ITEMS = MAX_RESULT_CHARS // 2


def to_json(value: Any, *, lenient: bool = False, images: list[Image] | None = None) -> Json:
    """Valid JSON data. NaN and the infinities become their names.

    Raises `ValueError` for a generator that does not end, a value that is nested too deep, keys that collide, and,
    unless `lenient`, an object that has no data to show. Given `images`, each `Image` moves there and leaves a mark.
    """
    return valid_json(_Conversion(lenient, images).convert(value, ()))


def take_all(items: Iterator[Any]) -> list[Any]:
    taken = list(itertools.islice(items, MAX_ITEMS + 1))
    check_length(taken)
    return taken


def check_length(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise ValueError(f"The result has more than {MAX_ITEMS:,} items, which is the limit.")


@dataclasses.dataclass
class _Conversion:
    lenient: bool
    images: list[Image] | None

    def convert(self, value: Any, parents: tuple[int, ...]) -> Json:
        if value is None or type(value) in (str, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.convert(value.value, parents)
        if isinstance(value, int):
            return int(value) if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else json.dumps(value)
        if isinstance(value, Image) and self.images is not None:
            self.images.append(value)
            return f"[image {len(self.images)}]"
        if id(value) in parents:
            return "<circular reference>"
        if len(parents) > MAX_DEPTH:
            raise ValueError(f"The value is nested more than {MAX_DEPTH} deep, which is the limit.")
        parents = (*parents, id(value))
        if isinstance(value, Mapping):
            return self._mapping(value, parents)
        if isinstance(value, list | tuple | deque | MappingView):
            return [self.convert(item, parents) for item in value]  # type: ignore[union-attr]
        if isinstance(value, Set):
            return _in_order([self.convert(item, parents) for item in value])
        if not self.lenient and type(value) is object:
            raise ValueError("An object has no data to show.")
        return self.convert(_simpler(value), parents)

    def _mapping(self, value: Mapping[Any, Any], parents: tuple[int, ...]) -> Json:
        converted: dict[str, Json] = {}
        for key, item in value.items():
            if (name := as_text(self.convert(key, parents))) in converted:
                raise ValueError(f"Two keys of one dict both become {name!r} in JSON, whose keys are text.")
            converted[name] = self.convert(item, parents)
        return converted


def _in_order(items: list[Json]) -> list[Json]:
    """A set's own order differs between processes, and would make equal results look different."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=json.dumps)


def _simpler(value: Any) -> Any:
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", by_alias=True, fallback=_simpler)
        except ValueError:  # It holds a cycle, or bytes that are not text.
            return {name: item for name, item in value if not _is_excluded(value, name)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, Iterator | range):
        return take_all(iter(value))
    if hasattr(type(value), "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    return "".join(str(value))  # Unlike `str`, this never gives a subclass back.


def _is_excluded(model: BaseModel, name: str) -> bool:
    field = type(model).model_fields.get(name)
    return field is not None and bool(field.exclude)
