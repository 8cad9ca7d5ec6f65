"""A member's run is named after its parent and the step that asked for it: `top~2~0`."""

SEPARATOR = "~"


def child_id(run_id: str, step: int) -> str:
    return f"{run_id}{SEPARATOR}{step}"


def split_id(run_id: str) -> tuple[str, str]:
    """The top run's id, and the path from there, which is empty for the top run itself."""
    top = run_id.partition(SEPARATOR)[0]
    return top, run_id[len(top) :]


def parent_id(run_id: str) -> str | None:
    return run_id.rpartition(SEPARATOR)[0] if SEPARATOR in run_id else None


def path_and_ancestors(path: str) -> list[str]:
    parts = path.split(SEPARATOR)
    return [SEPARATOR.join(parts[:length]) for length in range(1, len(parts) + 1)]
