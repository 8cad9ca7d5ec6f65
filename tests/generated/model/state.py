"""The rules of session state."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any

from generated.program import State

Writes = dict[str, Any]
"""The new value of each key that was written."""
Warnings = list[tuple[str, str]]
"""Each is a kind, and the key or member that it is about."""

ABSENT = "<absent>"
"""The value of a key that is not in the state."""


class Clash(Exception):
    pass


class KeysCollide(Exception):
    pass


class _Watched(dict):
    """Setting a key is a write, even if the value stays the same."""

    def __init__(self, state: State) -> None:
        super().__init__(copy.deepcopy(state))
        self.assigned: set[str] = set()

    def update(self, **values: Any) -> None:
        super().update(values)
        self.assigned |= values.keys()


def applied(state: State, writes: Writes) -> State:
    return {key: value for key, value in (state | writes).items() if value != ABSENT}


def attempt(state: State, code: Callable[[State], Any]) -> tuple[Any, Writes, Warnings]:
    """Run the user's code on a copy of the state. What it leaves there is stored as JSON."""
    after = _Watched(state)
    result = code(after)
    stored = json.loads(json.dumps(after, default=str))
    if any(isinstance(value, dict) and len(value) != len(stored[key]) for key, value in after.items()):
        raise KeysCollide
    writes = {key: value for key, value in stored.items() if key in after.assigned or value != state.get(key)}
    writes |= dict.fromkeys(state.keys() - stored.keys(), ABSENT)
    return result, writes, [("converted", key) for key in after if after[key] != stored[key]]


def merged(start: State, parallel: Sequence[Writes]) -> tuple[Writes, Warnings]:
    """Writes that were all made to the same state, in the order asked."""
    writes: Writes = {}
    warnings: Warnings = []
    for key in {key for each in parallel for key in each}:
        values = [each[key] for each in parallel if key in each]
        try:
            writes[key] = merge(start.get(key, ABSENT), values)
        except Clash:
            writes[key] = values[-1]
            warnings.append(("clash", key))
    return writes, warnings


def merge(start: Any, values: Sequence[Any]) -> Any:
    """The value that has every writer's change."""
    if len(values) == 1:
        return values[0]
    if all(isinstance(value, list) for value in values):
        old = [] if start == ABSENT else start
        if all(value[: len(old)] == old for value in values):
            return old + [item for value in values for item in value[len(old) :]]
    if all(isinstance(value, dict) for value in values):
        old = {} if start == ABSENT else start
        union = {key: item for value in values for key, item in value.items()}
        if all(old.items() <= value.items() <= union.items() for value in values):
            return union
    # Equal numbers may be two increments, and equal texts two appends.
    is_plain_setting = isinstance(values[0], str) and start not in values[0]
    if all(value == values[0] for value in values) and (values[0] == start or is_plain_setting):
        return values[0]
    raise Clash
