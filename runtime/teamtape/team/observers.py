"""Whoever wants to see each run's tape when a call returns, such as the tracer."""

import logging
from collections.abc import Callable

from teamtape.core.library import Library

OBSERVERS: list[Callable[[Library, str], None]] = []
"""Each is given the tape and the call's command id, in the caller's context."""


def notify(library: Library, command: str) -> None:
    for observer in OBSERVERS:
        try:
            observer(library, command)
        except Exception:
            logging.getLogger("teamtape").exception("An observer failed. The run is not affected.")
