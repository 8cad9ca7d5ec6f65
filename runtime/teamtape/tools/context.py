"""What a tool or hook may know about the run that calls it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from teamtape.tools.errors import ForgottenDependency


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
