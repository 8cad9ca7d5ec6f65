"""The session's state as the user's code holds it."""

import copy
from collections.abc import Mapping
from typing import Any

from teamtape.schema.base import Json, as_text, digest
from teamtape.schema.events import NO_CHANGE, Delta
from teamtape.schema.sizes import MAX_RESULT_CHARS
from teamtape.tools import to_json


class Draft(dict[str, Any]):
    """A private copy that knows what was done to it.

    Assigning counts as a write even if the value is the same, since it must still win over an earlier sibling's.
    """

    def __init__(self, state: Mapping[str, Json]) -> None:
        super().__init__(copy.deepcopy(state) if state else {})
        self._before = state
        self._assigned: set[str] = set()

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._assigned.add(key)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def changes(self) -> Delta:
        """Raises `ValueError` if they are too large or too deep to store."""
        if not (self or self._before):
            return NO_CHANGE
        before, after = self._before, to_json(self)
        # Compared as JSON, since Python holds 1, 1.0 and True equal.
        put = {
            key: value
            for key, value in after.items()
            if key in self._assigned or key not in before or digest(before[key]) != digest(value)
        }
        if (size := len(as_text(put))) > MAX_RESULT_CHARS:
            raise ValueError(f"The new session_state has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}.")
        return Delta(put=put, drop=tuple(key for key in before if key not in after))
