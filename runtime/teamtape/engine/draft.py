"""The session's state as the user's code holds it."""

import copy
from collections.abc import Mapping
from typing import Any

from teamtape.core.merge import same
from teamtape.schema.base import Json, as_text
from teamtape.schema.events import NO_CHANGE, Delta
from teamtape.schema.sizes import MAX_RESULT_CHARS
from teamtape.tools import RunContext
from teamtape.tools.state import convert_state


class Draft(dict[str, Any]):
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
