"""OpenTelemetry spans for runs, model calls and tool calls.

They are derived in the driver, from the tape that a call returns. So actors need no exporter, and nothing is paid
while tracing is off.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from teamtape.core.replay import ReplayedRuns
from teamtape.schema.errors import ConfigurationError, bad_value
from teamtape.team.calls import OBSERVERS

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["instrument", "uninstrument"]

_installed: list[Callable[[ReplayedRuns, str], None]] = []


def instrument(tracer_provider: "TracerProvider | None" = None, capture_content: bool = False) -> None:
    """Trace every run that this process makes from now on. Calling it again replaces the settings.

    Without a `tracer_provider`, the global one is used. Prompts, replies, tools' arguments and results, and the
    text of errors are left out unless `capture_content` is true.
    """
    try:
        from opentelemetry import trace
    except ImportError:
        raise ConfigurationError("Tracing needs OpenTelemetry: pip install 'teamtape[otel]'.") from None
    from teamtape.tracing.spans import emit_spans

    if not (tracer_provider is None or isinstance(tracer_provider, trace.TracerProvider)):
        raise ConfigurationError(f"tracer_provider must be a TracerProvider, not a {type(tracer_provider).__name__}.")
    # The text "false", straight from the environment, must not turn it on.
    if not isinstance(capture_content, bool):
        raise bad_value("capture_content", capture_content, "True or False")
    uninstrument()
    _installed.append(partial(emit_spans, trace.get_tracer("teamtape", None, tracer_provider), capture_content))
    OBSERVERS.extend(_installed)


def uninstrument() -> None:
    """Stop tracing. It does nothing if tracing is off."""
    while _installed:
        OBSERVERS.remove(_installed.pop())
