"""What a tool or hook may know about the run that calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
