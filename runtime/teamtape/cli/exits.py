"""Exit codes, and errors as a person at a terminal should see them."""

import os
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


def report(error: Exception) -> Exit:
    """Print the error. One that nobody raised on purpose keeps its traceback."""
    from teamtape.schema.errors import TeamtapeError
    from teamtape.terminal import safe

    expected = isinstance(error, TeamtapeError | ValueError | OSError)
    if not expected or os.environ.get("TEAMTAPE_DEBUG"):
        print(safe("".join(traceback.format_exception(error))), file=sys.stderr)
    text = str(error)
    if isinstance(error, TeamtapeError) and error.advice:
        text = f"{error.problem} {error.advice.at_terminal}".strip()
    print(f"Error: {safe(text)}", file=sys.stderr)
    return Exit.usage if expected and isinstance(error, ValueError | LookupError) else Exit.failed
