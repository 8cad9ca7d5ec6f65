"""The actors: `session.py`, `team.py`, `member.py` and `supervisor.py`. None of this is public.

The same classes run as Ray actors (`on_ray/`) and in one process (`inline.py`). `client.py` is the driver's side.
"""

import pkgutil
from typing import Any

_CLASSES = {
    "session": "session:SessionActor",
    "team": "team:TeamActor",
    "agent": "team:AgentActor",
    "member": "member:MemberActor",
    "supervisor": "supervisor:SupervisorActor",
}


def actor_class(role: str) -> Any:
    """Imported on first use, so that each actor's process loads only its own code."""
    return pkgutil.resolve_name(f"{__name__}.{_CLASSES[role]}")
