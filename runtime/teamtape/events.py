"""The events of a stream. Each has `event`, `run_id` and `member`. The last item of a stream is the run's output."""

from teamtape.schema.live import (
    Paused,
    Reviewed,
    Routed,
    RunEnded,
    RunEvent,
    RunStarted,
    StepReused,
    TextDelta,
    TextDiscarded,
    ToolCallCompleted,
    ToolCallStarted,
)

__all__ = [
    "Paused",
    "Reviewed",
    "Routed",
    "RunEnded",
    "RunEvent",
    "RunStarted",
    "StepReused",
    "TextDelta",
    "TextDiscarded",
    "ToolCallCompleted",
    "ToolCallStarted",
]
