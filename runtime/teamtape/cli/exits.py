"""Exit codes, and errors as a person at a terminal should see them."""

import os
import re
import sys
import traceback
from enum import IntEnum


class Exit(IntEnum):
    finished = 0
    failed = 1
    usage = 2
    paused = 3
    stopped = 4
    cancelled = 5
    interrupted = 130


class UsageError(ValueError):
    """The command cannot be carried out as it was given."""


# The library's advice names Python's keywords.
_FLAGS = {
    "fork=True": "--fork",
    "accept_changes=True": "--accept-changes",
    "rerun=": "--member",
    "again. Pass model=": "again. Pass --model",
    "continue_run(run_id=..., model=...)": "teamtape resume --model MODEL",
    "reuse=": "--reuse",
    "limits=": "--limit",
    'encoding="cp1252"': "--encoding cp1252",
    "continue_run() or recover()": "teamtape resume",
}
_KEYWORDS = re.compile(rf"\b({'|'.join(map(re.escape, _FLAGS))})(')?")


def report(error: Exception) -> Exit:
    """Print the error. One that nobody raised on purpose keeps its traceback."""
    from teamtape.schema.errors import TeamtapeError
    from teamtape.terminal import safe

    expected = isinstance(error, TeamtapeError | ValueError | OSError)
    if not expected or os.environ.get("TEAMTAPE_DEBUG"):
        print(safe("".join(traceback.format_exception(error))), file=sys.stderr)
    message = _KEYWORDS.sub(lambda found: _FLAGS[found[1]] + (" '" if found[2] else ""), str(error))
    print(f"Error: {safe(message)}", file=sys.stderr)
    return Exit.usage if expected and isinstance(error, ValueError | LookupError) else Exit.failed
