"""What a tool or hook is given of the run that calls it: its dependencies, and a tracked copy of the state."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any

from teamtape.core.merge import same
from teamtape.schema.base import MAX_RESULT_CHARS, Json, as_text
from teamtape.schema.chat import Usage
from teamtape.schema.errors import ForgottenDependency, check_type, logger
from teamtape.schema.events import NO_CHANGE, Delta, UsageReported
from teamtape.tools.conversion import to_json


class Dependencies(dict[str, Any]):
    """Any look that a forgotten one would have changed raises, since doing without it would be a wrong answer."""

    def __init__(self, given: Mapping[str, Any], forgotten: Collection[str]) -> None:
        super().__init__(given)
        self._forgotten = set(forgotten).difference(given)

    def __missing__(self, name: str) -> Any:
        raise ForgottenDependency(name) if name in self._forgotten else KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or (name in self._forgotten and self[name])

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _whole(self) -> dict[str, Any]:
        if self._forgotten:
            raise ForgottenDependency(min(self._forgotten))
        return dict(super().items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def keys(self) -> Any:
        return self._whole().keys()

    def values(self) -> Any:
        return self._whole().values()

    def items(self) -> Any:
        return self._whole().items()


@dataclass
class RunContext:
    """Given to a tool that declares `run_context`. Every field has a default, so a unit test can build one."""

    run_id: str = ""
    session_id: str = ""
    user_id: str | None = None
    idempotency_key: str = ""
    """Names this call. It stays the same across retries and restarts, so pass it to whatever the tool writes to."""
    session_state: dict[str, Any] = field(default_factory=dict)
    """Change it in place. The changes are stored with the tool's result."""
    dependencies: Mapping[str, Any] = field(default_factory=dict, repr=False)  # They may hold secrets.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    permissions: frozenset[str] = frozenset()
    environment: Any = field(default=None, repr=False)
    """In an evaluation with `environment=`, the item's own. Every member gets the same object."""

    def __post_init__(self) -> None:
        self.on_usage: Callable[[UsageReported], None] | None = None

    def report_usage(
        self,
        *,
        input_tokens: int,
        output_tokens: int,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        reasoning_tokens: int = 0,
        calls: int = 1,
        model: str | None = None,
        cost: float | None = None,
    ) -> None:
        """Count model calls that this code made itself, such as through another framework, in metrics and budgets.

        Without `cost`, a `model` such as "anthropic:claude-sonnet-5-5" is looked up in the price table.
        """
        counts = {"input_tokens": input_tokens, "output_tokens": output_tokens, "cached_tokens": cached_tokens}
        counts |= {"cache_write_tokens": cache_write_tokens, "reasoning_tokens": reasoning_tokens}
        for name, count in (counts | {"calls": calls}).items():
            if not isinstance(count, Integral) or count < 0:
                raise ValueError(f"report_usage: {name} must be a whole number, 0 or more, and is {count!r}.")
        if cached_tokens + cache_write_tokens > input_tokens or reasoning_tokens > output_tokens:
            raise ValueError("report_usage: input_tokens includes the cache's tokens, and output_tokens the reasoning.")
        if cost is not None and not 0 <= float(cost) < math.inf:
            raise ValueError(f"report_usage: cost must be a number, 0 or more, and is {cost!r}.")
        check_type("model", model, str, "a model's id")
        usage = Usage.model_validate({name: int(count) for name, count in counts.items()})
        if self.on_usage:
            self.on_usage(UsageReported(usage=usage, calls=int(calls), model=model, cost=cost))


_MAX_WARNINGS = 5
_KINDS = {str: "text", int: "a number", float: "a number", bool: "a bool", list: "a list", dict: "a dict"}


def convert_state(state: Mapping[str, Any], limit: int = MAX_RESULT_CHARS) -> tuple[dict[str, Json], list[str]]:
    """The state as JSON, and a warning for each of the first few values that come back as another type."""
    try:
        converted = to_json(state, lenient=True, limit=limit)
    except ValueError as error:
        raise ValueError(f"session_state cannot be stored. {error}") from None
    return converted, list(islice(_type_changes(dict(state), converted, "session_state"), _MAX_WARNINGS))


def stored_state(state: Mapping[str, Any], whose: str) -> dict[str, Json]:
    """For state that the driver gives, where a warning can be logged at once."""
    converted, warnings = convert_state(state)
    for warning in warnings:
        logger.warning("%s: %s", whose, warning)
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
        before = self._before
        after, self.warnings = convert_state(self, MAX_RESULT_CHARS + (len(as_text(before)) if before else 0))
        put = {
            key: value
            for key, value in after.items()
            if key in self._assigned or key not in before or not same(before[key], value)
        }
        if (size := len(as_text(put))) > MAX_RESULT_CHARS:
            raise ValueError(f"The new session_state has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}.")
        drop = tuple(key for key in before if key not in after)
        return Delta(put=put, drop=drop, merge=True) if put or drop else NO_CHANGE
