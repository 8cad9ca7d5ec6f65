"""Standard output and error, made so that writing to them never ends a run that has been paid for."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class _Forgiving(io.FileIO):
    """Drops what is written once its reader has gone, as after `| head`."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            with suppress(ValueError):
                if not stream.isatty():
                    raw = _Forgiving(stream.fileno(), "w", closefd=False)
                    stream = io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, line_buffering=True)
                    setattr(sys, name, stream)
                stream.reconfigure(errors="backslashreplace")
    if os.environ.get("NO_COLOR") or not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # Ray colours the prefix of what tools print.
