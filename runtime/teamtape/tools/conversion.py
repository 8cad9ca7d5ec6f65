"""Whatever a user's function returns, as data that JSON can hold."""

import base64
import contextlib
import dataclasses
import datetime
import enum
import inspect
import io
import itertools
import json
import math
import re
import sys
from collections import UserList, UserString, deque
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

from pydantic import BaseModel, RootModel

from teamtape.schema.base import MAX_DEPTH, MAX_RESULT_CHARS, Json, as_text, valid_json
from teamtape.schema.chat import Image
from teamtape.schema.files import File
from teamtape.tools import tables
from teamtape.tools.tables import has, is_instance

# Python refuses to write an integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 14_000
# Each item takes a character and a comma, so more could never be stored.
MAX_ITEMS = MAX_RESULT_CHARS // 2
# Objects that all refer to each other have more paths between them than could ever be walked.
_MAX_OBJECTS = 100_000
_PLAIN = (list, dict, tuple)


def to_json(
    value: Any, *, lenient: bool = False, attached: list[Image | File] | None = None, limit: int | None = None
) -> Json:
    """Valid JSON data. NaN and the infinities become their names.

    Raises `ValueError` for a generator that does not end, a value that is nested too deep, keys that collide, and
    an object that has no data to show. Given `attached`, each image or file moves there and leaves a mark.

    With a `limit`, it raises `TooLarge` early on for what is far past that many characters. Shared references can make
    a small object stand for gigabytes. The exact check is the caller's.

    `lenient` is for what is stored and compared by digest. An odd object becomes its text, and rows and arrays are
    lists without their labels, as in tapes that exist already.
    """
    if limit and type(value) in _PLAIN and _least_chars(value, {}, 0) > 2 * limit:
        raise _too_large(limit)
    return valid_json(_Conversion(lenient, attached, limit).convert(value, ()))


def _least_chars(value: Any, known: dict[int, int], depth: int) -> int:
    """It goes through each list and dict once, however often it is referred to."""
    if id(value) not in known:
        known[id(value)] = total = 2
        for item in value.values() if type(value) is dict else value:
            if (kind := type(item)) in _PLAIN and depth < MAX_DEPTH:
                total += _least_chars(item, known, depth + 1)
            else:
                total += len(item) if kind is str else 1
        known[id(value)] = total
    return known[id(value)]


def _too_large(limit: int) -> "TooLarge":
    return TooLarge(f"It has more than {limit:,} characters, which is the limit.")


VALIDATED_TWICE = (
    "its model's validators change it again each time it is read from the tape as that model. "
    "Give the unvalidated data as a dict, or make them leave valid values alone."
)


def changed_by_validators(value: Any) -> bool:
    if not isinstance(value, BaseModel):
        return False
    try:
        stored = value.model_dump_json(by_alias=True)
        return type(value).model_validate_json(stored).model_dump_json(by_alias=True) != stored
    except Exception:  # Whoever reads it as this model reports that.
        return False


def take_all(items: Iterator[Any]) -> list[Any]:
    taken = list(itertools.islice(items, MAX_ITEMS + 1))
    check_length(taken)
    return taken


def check_length(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise ValueError(f"The result has more than {MAX_ITEMS:,} items, which is the limit.")


class _NoData(ValueError):
    def __init__(self, value: Any, advice: str) -> None:
        super().__init__(f"A value of type {type(value).__qualname__} cannot be shown as data. {advice}")


class TooLarge(ValueError):
    pass


@dataclasses.dataclass
class _Conversion:
    lenient: bool
    attached: list[Image | File] | None
    limit: int | None = None
    chars: int = 0
    objects_read: int = 0

    def convert(self, value: Any, parents: tuple[int, ...]) -> Json:
        if self.limit:
            self.chars += len(value) if type(value) is str else 1
            if self.chars > 2 * self.limit:  # Twice, since a model's fields are gone through twice.
                raise _too_large(self.limit)
        if value is None or type(value) in (str, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.convert(value.value, parents)
        if isinstance(value, int):
            return int(value) if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else json.dumps(value)
        if id(value) in parents:
            return "<circular reference>"
        if len(parents) > MAX_DEPTH:
            raise ValueError(f"The value is nested more than {MAX_DEPTH} deep, which is the limit.")
        if _is_named_row(value) and not self.lenient:
            return self.convert(tables.row(value._fields, value), (*parents, id(value)))
        parents = (*parents, id(value))
        if isinstance(value, Mapping):
            return self._mapping(value, parents)
        if isinstance(value, list | tuple | deque | MappingView):
            return [self.convert(item, parents) for item in value]  # type: ignore[union-attr]
        if isinstance(value, Set):
            return _in_order([self.convert(item, parents) for item in value])
        if self.attached is not None and (image := as_image(value)):
            self.attached.append(image)
            return f"[image {sum(isinstance(each, Image) for each in self.attached)}]"
        if isinstance(value, File) and not self.lenient:
            if self.attached is None:
                raise ValueError("Only a tool can return a File. A run takes its files in files=.")
            self.attached.append(value)
            return f"[file {value.name}]"
        if isinstance(value, BaseModel):
            return self._model(value, parents)
        if (simpler := self._simpler(value)) is not NotImplemented:
            return self.convert(simpler, parents)
        return self._stored_object(value, parents) if self.lenient else self._object(value, parents)

    def _mapping(self, value: Mapping[Any, Any], parents: tuple[int, ...]) -> Json:
        converted: dict[str, Json] = {}
        for key, item in value.items():
            if (name := as_text(self.convert(tuple(key) if isinstance(key, tuple) else key, parents))) in converted:
                raise ValueError(f"Two keys of one dict both become {name!r} in JSON, whose keys are text.")
            converted[name] = self.convert(item, parents)
        return converted

    def _model(self, model: BaseModel, parents: tuple[int, ...]) -> Json:
        before = len(self.attached or ())
        try:
            dumped = model.model_dump(mode="json", by_alias=True, fallback=lambda item: self.convert(item, parents))
        except (TypeError, ValueError):  # It holds a cycle, bytes that are not text, or an object without data.
            del (self.attached or [])[before:]
            return self.convert({name: item for name, item in model if not _is_excluded(model, name)}, parents)
        return self.convert(dumped if self.lenient else self._restored(model, dumped), parents)

    def _restored(self, value: Any, dumped: Json) -> Any:
        """pydantic's dump, which obeys a model's serializers, with its images and the names in its rows put back."""
        if isinstance(value, Image | File):
            return value if self.attached is not None and isinstance(dumped, dict) and "url" in dumped else dumped
        if isinstance(value, RootModel):
            return self._restored(value.root, dumped)
        if isinstance(dumped, dict) and (fields := _fields_by_key(value)):
            return {key: self._restored(fields.get(key), item) for key, item in dumped.items()}
        if isinstance(dumped, dict) and isinstance(value, Mapping) and len(value) == len(dumped):
            return dict(zip(dumped, map(self._restored, value.values(), dumped.values()), strict=True))
        if isinstance(dumped, list) and isinstance(value, list | tuple | deque) and len(value) == len(dumped):
            items = list(map(self._restored, value, dumped))
            return tables.row(value._fields, items) if _is_named_row(value) else items  # type: ignore[union-attr]
        return dumped

    def _simpler(self, value: Any) -> Any:
        """A value of a known kind as one that is nearer to JSON, or `NotImplemented`."""
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if tables.is_missing(value):
            return str(value) if self.lenient else None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, bytes | bytearray | memoryview):
            try:
                return bytes(value).decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
        if isinstance(value, str | UserString):
            return plain_text(value)
        if not self.lenient and (labelled := _with_labels(value)) is not NotImplemented:
            return labelled
        if isinstance(value, io.IOBase):
            return self._file(value)
        if isinstance(value, Iterator | range):
            return take_all(iter(value))
        return self._array(value) if has(value, "tolist") else NotImplemented

    def _array(self, value: Any) -> Any:
        """An array, a tensor, or one of their numbers."""
        try:
            plain = value.tolist() if self.lenient else tables.from_array(value)
        except Exception as error:
            if self.lenient:
                return NotImplemented
            raise _NoData(value, f"Its tolist() raised {error!r}.") from None
        return str(value) if type(plain) is type(value) else plain  # Python has no long double.

    def _file(self, file: Any) -> Any:
        if file.closed or not file.readable():
            return NotImplemented
        # A buffer that was just written is at its end, and has no line left to read.
        return file.getvalue() if has(file, "getvalue") and file.tell() else take_all(file)

    def _object(self, value: Any, parents: tuple[int, ...]) -> Json:
        if has(value, "columns") and (has(value, "collect") or has(value, "compute")):
            raise _NoData(value, "It is a query that has not run: return what its collect() or compute() gives.")
        if has(value, "__iter__", "filter"):  # An ORM's query, or a data frame's groups.
            raise _NoData(value, "It has not been evaluated: return its rows, such as list(query), or an aggregate.")
        if self.attached is None and as_image(value):
            raise _NoData(value, "Only a tool can return an image.")
        if has(value, "__array__"):
            return self.convert(value.__array__(), parents)
        if (text := whole_text(value, or_repr=False)) is not None:
            return text
        self.objects_read += 1
        if self.objects_read > _MAX_OBJECTS:
            raise ValueError(f"The value holds more than {_MAX_OBJECTS:,} objects, which is the limit.")
        try:
            return self.convert(_contents(value), parents)
        except _NoData:
            if (text := whole_text(value, or_repr=True)) is None:
                raise
            return text

    def _stored_object(self, value: Any, parents: tuple[int, ...]) -> Json:
        """Its text, unless that is a table's or an address and the data can be had."""
        text = f"<{type(value).__qualname__}>"
        with contextlib.suppress(Exception):
            text = plain_text(value)
            if (table := tables.from_table(value)) is not NotImplemented:
                return self.convert(table, parents)
            if _ADDRESS.search(text):
                return _Conversion(False, None).convert(value, parents[:-1])
        return text


def _is_named_row(value: Any) -> bool:
    """A named tuple, or a row of SQLAlchemy's."""
    return has(value, "_fields") and isinstance(value, Sequence)


def _with_labels(value: Any) -> Any:
    """A table, a cursor or a row as plain containers, or `NotImplemented`."""
    if has(value, "fetchone", "fetchall") and not inspect.iscoroutinefunction(value.fetchone):
        names = value.keys() if has(value, "keys") else [column[0] for column in value.description or ()]
        rows = take_all(iter(value.fetchone, None))
        # A cursor's row factory may have labelled the rows already.
        is_bare = all(isinstance(row, Sequence) for row in rows)
        return tables.table(list(names), rows) if names and is_bare else rows
    if is_instance(value, "sqlite3", "Row"):
        return tables.row(value.keys(), value)
    if is_instance(value, "xml.etree.ElementTree", "Element"):
        return sys.modules["xml.etree.ElementTree"].tostring(value, encoding="unicode")
    return tables.from_table(value)


def _contents(value: Any) -> Any:
    """What an object without a text of its own holds."""
    if has(value, "keys", "__getitem__"):  # A row, such as asyncpg's.
        names = list(value.keys())
        return tables.row(names, value.values() if has(value, "values") else [value[name] for name in names])
    attributes = public_attributes(value)
    if isinstance(value, UserList):
        return value.data
    if has(value, "__iter__", "__len__") or isinstance(value, Sequence):
        items = take_all(iter(value))
        if not attributes:
            return items
        if not any(isinstance(item, list | tuple | deque | Mapping | Set) for item in attributes.values()):
            attributes.setdefault("items", items)
    if not attributes:
        raise _NoData(value, "Return the data in it instead, such as a dict, a list or text.")
    return attributes


def _fields_by_key(value: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass, under the keys that pydantic writes."""
    if isinstance(value, BaseModel):
        aliases = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
        return {aliases.get(name) or name: item for name, item in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _in_order(items: list[Json]) -> list[Json]:
    """A set's own order differs between processes, and would make equal results look different."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=json.dumps)


def _is_excluded(model: BaseModel, name: str) -> bool:
    field = type(model).model_fields.get(name)
    return field is not None and bool(field.exclude)


_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6}")
_ELLIPSIS = re.compile(r"\.\.\.|…")
_SECRET_NAME = re.compile(
    r"(^|[_-])(pass(word|wd|phrase)|secret|credentials?|authorization|cookies?|(api|access|private|secret)[_-]?key)$"
    r"|^(token|auth)$|(access|api|auth|bearer|bot|refresh|session)[_-]?token$",
    re.IGNORECASE,
)
_MASK = "***"


def plain_text(value: Any) -> str:
    return "".join(str(value))  # Unlike `str`, this never gives a subclass back.


def whole_text(value: Any, *, or_repr: bool) -> str | None:
    """Its own `__str__`, or else its own `__repr__`, unless that holds an address or is shortened."""
    has_str = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    if not has_str and not or_repr:
        return None
    text = plain_text(value)
    if isinstance(value, BaseException | type):
        return text
    if _ADDRESS.search(text) or (_ELLIPSIS.search(text) and (not has_str or has(value, "shape"))):
        return None
    # By convention, a repr in angle brackets only names its object.
    return text if has_str or not text.startswith("<") else None


def public_attributes(value: Any) -> dict[str, Any]:
    """With credentials masked. A property counts only if it has a private attribute of its name: others may do work."""
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, io.IOBase):
        return {}
    kind = type(value)
    slots = [
        name
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member) and "__slots__" in vars(base)
    ]
    stored = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    unshown = {field.name for field in getattr(kind, "__attrs_attrs__", ()) if field.repr is False}
    public = {}
    for name, item in stored.items():
        if not name.startswith("_"):
            public[name] = _MASK if name in unshown else item
        elif (bare := name.rpartition("__")[2].lstrip("_")) and isinstance(getattr(kind, bare, None), property):
            public[bare] = getattr(value, bare)
    return {name: _masked(item) if isinstance(item, Mapping) else item for name, item in _masked(public).items()}


def _masked(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        name: _MASK if isinstance(name, str) and _SECRET_NAME.search(name) and item is not None else item
        for name, item in values.items()
    }


def as_image(value: Any) -> Image | None:
    """An `Image`, a PIL image or a Matplotlib figure, as the first."""
    if isinstance(value, Image):
        return value
    file, kind = io.BytesIO(), "png"
    if is_instance(value, "PIL.Image", "Image"):
        kind = "jpeg" if value.format == "JPEG" and value.mode in ("L", "RGB") else "png"
        is_storable = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if is_storable else value.convert("RGBA")).save(file, kind, quality=95)
    elif is_instance(value, "matplotlib.figure", "Figure"):
        value.savefig(file, format=kind)
    else:
        return None
    return Image(url=f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")
