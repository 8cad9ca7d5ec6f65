"""A post-hook's changes to a structured answer.

The tape keeps an answer as the model wrote it, and it is validated each time that it is read. So a hook's changes are
patched into that JSON: dumping the instance would run the validators twice, and lose excluded and aliased fields.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel, Secret, SecretStr, TypeAdapter

from teamtape.schema.base import Json, as_text
from teamtape.schema.events import Edit


class Answer:
    """An answer before the hooks change it: `value`, which was read from `written`."""

    def __init__(self, written: Json, value: Any, convert: Callable[[Any], Json]) -> None:
        self._written, self._convert = written, convert
        self._copies: dict[int, Any] = {}
        self._before = copy.deepcopy(value, self._copies)

    def is_changed(self, after: Any) -> bool:
        return not _equal(self._before, after)

    def patched(self, after: Any) -> Json:
        return self._patch(self._written, self._before, after)

    def edits(self, read: Any, wanted: Any, path: tuple[str | int, ...] = ()) -> Iterator[Edit]:
        """Where validators turned what the hooks left into something else."""
        numbers = {type(read), type(wanted)} == {int, float}
        if _equal(read, wanted) or not (numbers or type(read) is type(wanted)):
            return
        theirs, ours = _parts(read), _parts(wanted)
        if theirs is not None and ours is not None and theirs.keys() == ours.keys():
            for name in ours:
                if isinstance(name, str | int):
                    yield from self.edits(theirs[name], ours[name], (*path, name))
        elif (path or ours is None) and (_equal(stored := self._as_input(wanted), wanted) or ours is None):
            yield path, stored

    def _patch(self, written: Json, before: Any, after: Any) -> Json:
        if _equal(before, after):
            return written
        if isinstance(before, RootModel):
            return self._patch(written, before.root, after.root if isinstance(after, RootModel) else after)
        if isinstance(before, BaseModel) and isinstance(after, dict):
            dumped = before.model_dump()
            if after.keys() == dumped.keys():  # The hook changed a dump of it.
                after = before.model_copy(update={name: new for name, new in after.items() if new != dumped[name]})
        if type(before) is type(after):
            if isinstance(after, list | tuple):
                if isinstance(written, list) and len(written) == len(before):
                    return self._patch_list(written, before, after)
            elif isinstance(written, dict) and _parts(after) is not None:
                return self._patch_object(written, before, after)
        return self._as_input(after)

    def _patch_list(self, written: list[Json], before: Sequence[Any], after: Sequence[Any]) -> list[Json]:
        """Items are followed by identity, so that sorting or filtering leaves each as it was written."""
        places, result = {id(item): index for index, item in enumerate(before)}, []
        for index, item in enumerate(after):
            origin = places.get(id(self._copies.get(id(item), item)), index if len(after) == len(before) else None)
            result.append(
                self._as_input(item) if origin is None else self._patch(written[origin], before[origin], item)
            )
        return result

    def _patch_object(self, written: dict[str, Json], before: Any, after: Any) -> dict[str, Json]:
        old, new, result = _parts(before) or {}, _parts(after) or {}, dict(written)
        for name in old.keys() - new.keys():
            result.pop(self._key(before, name, written), None)
        for name, value in new.items():
            if name not in old or not _equal(old[name], value):
                key = self._key(after, name, written)
                known = name in old and key in written
                result[key] = self._patch(written[key], old[name], value) if known else self._as_input(value)
        return result

    def _as_input(self, value: Any) -> Json:
        if isinstance(value, RootModel):
            return self._as_input(value.root)
        if isinstance(value, Secret | SecretStr):
            return self._as_input(value.get_secret_value())
        if isinstance(value, list | tuple):
            return [self._as_input(item) for item in value]
        if (parts := _parts(value)) is not None:
            return {self._key(value, name, {}): self._as_input(item) for name, item in parts.items()}
        return self._convert(value)

    def _key(self, owner: Any, name: Any, written: dict[str, Json]) -> str:
        """Under which key a field is read."""
        if not isinstance(owner, BaseModel) or name not in type(owner).model_fields:
            return as_text(self._convert(name))
        alias = type(owner).model_fields[name].validation_alias
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
        keys = [*(key for key in choices if key and not isinstance(key, AliasPath)), str(name)]
        return next((key for key in keys if key in written), keys[0])


def with_edits(instance: Any, edits: Iterable[Edit]) -> Any:
    for path, value in edits:
        instance = _replaced(instance, path, value)
    return instance


def _replaced(owner: Any, path: Sequence[Any], value: Json) -> Any:
    if not path:
        return value if type(value) is type(owner) else TypeAdapter(type(owner)).validate_python(value)
    parts = _parts(owner) or {}
    part = parts[path[0]] = _replaced(parts[path[0]], path[1:], value)
    if isinstance(owner, BaseModel):
        return owner.model_copy(update={path[0]: part})
    if isinstance(owner, list | dict):
        owner[path[0]] = part
    elif isinstance(owner, tuple):
        return getattr(type(owner), "_make", tuple)(parts.values())
    else:
        object.__setattr__(owner, path[0], part)
    return owner


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, BaseModel | dict):
        return dict(value.items() if isinstance(value, dict) else iter(value))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and bool(a == b))
