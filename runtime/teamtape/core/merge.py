"""Changes to the session's state: one after the other, and side by side.

Writers that work side by side start from the same state. Their writes to one key are merged if each only adds to a
list or dict. Anything else is a clash, in which one of them wins, and which is reported.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from teamtape.schema.base import Json, digest
from teamtape.schema.events import NO_CHANGE, Delta

MISSING: Any = object()
"""The value of a key that is not in the state."""


class Clash(Exception):
    pass


def applied(state: Mapping[str, Json], delta: Delta) -> dict[str, Json]:
    return {key: value for key, value in state.items() if key not in delta.drop} | delta.put


def combined(deltas: Iterable[Delta]) -> Delta:
    """Changes of which each saw the one before."""
    put: dict[str, Json] = {}
    drop: set[str] = set()
    defaults: dict[str, Json] = {}
    merge = False
    for delta in deltas:
        if delta.put or delta.drop:
            defaults |= {key: value for key, value in delta.defaults.items() if key not in put}
            put = applied(put, delta)
            drop = (drop - delta.put.keys()) | set(delta.drop)
            merge = merge or delta.merge
    return Delta(put=put, drop=tuple(sorted(drop)), merge=merge, defaults=defaults) if put or drop else NO_CHANGE


def merged(start: Mapping[str, Json], writes: Sequence[tuple[str, Delta]]) -> tuple[Delta, list[str]]:
    """The changes of members that all saw `start`, in the order asked, and a warning for each clash."""
    whole = combined(delta for _, delta in writes)
    if not whole.merge:
        return whole, []
    put, warnings = dict(whole.put), []
    for key in (*whole.put, *whole.drop):
        writers = [(name, delta) for name, delta in writes if key in delta.put or key in delta.drop]
        if len(writers) < 2:
            continue
        try:
            value = merge_values([(start.get(key, d.defaults.get(key, MISSING)), written(d, key)) for _, d in writers])
        except Clash:
            *others, last = [name for name, _ in writers]
            warnings.append(
                f"{', '.join(others)} and {last} changed session_state[{key!r}] in parallel. "
                f"Only the change of {last}, which was asked last, is kept."
            )
        else:
            put |= {} if value is MISSING else {key: value}
    return whole.model_copy(update={"put": put}), warnings


def written(delta: Delta, key: str) -> Json:
    return delta.put.get(key, MISSING)


def same(a: Json, b: Json) -> bool:
    """Compared as JSON, since Python holds 1, 1.0 and True equal."""
    return a is b or (a == b and digest(a) == digest(b))


def merge_values(changes: Sequence[tuple[Json, Json]]) -> Json:
    """One value that holds all these changes, each a value before and after. Raises `Clash` if there is none."""
    first = changes[0][1]
    if all(type(after) is type(first) and _only_adds(before, after) for before, after in changes):
        if isinstance(first, list):
            added = (after[0 if before is MISSING else len(before) :] for before, after in changes[1:])
            return [*first, *(item for items in added for item in items)]
        if isinstance(first, dict):
            return _merge_dicts([({} if before is MISSING else before, after) for before, after in changes])
    if all(same(after, first) and _is_overwrite(before, after) for before, after in changes):
        return first
    raise Clash


def _merge_dicts(changes: Sequence[tuple[dict[str, Json], dict[str, Json]]]) -> dict[str, Json]:
    result = {}
    for key in dict.fromkeys(key for _, after in changes for key in after):
        values = [(before.get(key, MISSING), after[key]) for before, after in changes if key in after]
        changed = [pair for pair in values if not same(*pair)] or values[:1]
        result[key] = changed[0][1] if len(changed) == 1 else merge_values(changed)
    return result


def _only_adds(before: Json, after: Json) -> bool:
    if before is MISSING or same(before, after):
        return True
    if isinstance(before, list) and isinstance(after, list):
        return same(before, after[: len(before)])
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and _only_adds(value, after[key]) for key, value in before.items())
    return False


def _is_overwrite(before: Json, after: Json) -> bool:
    """Whether doing it twice is the same as once. Equal numbers may be two increments, and equal texts two appends."""
    if same(before, after):
        return True
    if isinstance(after, str):
        return not (isinstance(before, str) and before in after)
    return after is MISSING or after is None or isinstance(after, bool)
