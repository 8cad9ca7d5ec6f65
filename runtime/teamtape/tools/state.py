"""The session's state as the user's code holds it, as the JSON that is stored, and what that conversion changes."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from teamtape.core.merge import same
from teamtape.schema.base import Json, as_text
from teamtape.schema.events import NO_CHANGE, Delta
from teamtape.schema.sizes import MAX_RESULT_CHARS
from teamtape.tools.context import RunContext
from teamtape.tools.conversion import to_json

_MAX_WARNINGS = 5
_KINDS = {str: "text", int: "a number", float: "a number", bool: "a bool", list: "a list", dict: "a dict"}


def convert_state(state: Mapping[str, Any]) -> tuple[dict[str, Json], list[str]]:
    """The state as JSON, and a warning for each of the first few values that come back as another type."""
    try:
        converted = to_json(state, lenient=True)
    except ValueError as error:
        raise ValueError(f"session_state cannot be stored. {error}") from None
    return converted, list(islice(_type_changes(dict(state), converted, "session_state"), _MAX_WARNINGS))


def stored_state(state: Mapping[str, Any], whose: str) -> dict[str, Json]:
    """For state that the driver gives, where a warning can be logged at once."""
    converted, warnings = convert_state(state)
    for warning in warnings:
        logging.getLogger("teamtape").warning("%s: %s", whose, warning)
    return converted


def _type_changes(value: Any, stored: Json, path: str) -> Iterator[str]:
    if type(value) is not type(stored):
        was = repr(value) if isinstance(value, float) and not math.isfinite(value) else f"a {type(value).__name__}"
        yield f"{path} is {was}, and is stored and read back as {_KINDS.get(type(stored), 'None')}."
    elif isinstance(value, dict):
        for (key, item), (name, kept) in zip(value.items(), stored.items(), strict=False):
            if type(key) is not str:
                yield f"The key of {path}[{key!r}] is stored and read back as the text {name!r}."
            yield from _type_changes(item, kept, f"{path}[{key!r}]")
    elif isinstance(value, list):
        for index, (item, kept) in enumerate(zip(value, stored, strict=True)):
            yield from _type_changes(item, kept, f"{path}[{index}]")


class TrackedState(dict[str, Any]):
    """A private copy that knows what was done to it.

    Assigning counts as a write even if the value is the same, since it must still win over an earlier sibling's.
    """

    def __init__(self, state: Mapping[str, Json]) -> None:
        super().__init__(copy.deepcopy(state) if state else {})
        self._before = state
        self._assigned: set[str] = set()
        self.warnings: list[str] = []
        """What `changes` had to convert."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._assigned.add(key)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def adopt(self, context: RunContext) -> None:
        """The code may have put a new dict in this one's place."""
        if context.session_state is not self:
            replacement = dict(context.session_state)
            self.clear()
            dict.update(self, replacement)
            context.session_state = self

    def changes(self) -> Delta:
        """Raises `ValueError` if they cannot be stored."""
        if not (self or self._before):
            return NO_CHANGE
        before, (after, self.warnings) = self._before, convert_state(self)
        put = {
            key: value
            for key, value in after.items()
            if key in self._assigned or key not in before or not same(before[key], value)
        }
        if (size := len(as_text(put))) > MAX_RESULT_CHARS:
            raise ValueError(f"The new session_state has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}.")
        drop = tuple(key for key in before if key not in after)
        return Delta(put=put, drop=drop, merge=True) if put or drop else NO_CHANGE
