"""The user's session state as the JSON that is stored, and what that conversion changes."""

import logging
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from teamtape.schema.base import Json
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
