"""The events of a stream. Each has `event`, `run_id` and `member`. The last item of a stream is the run's output."""

from teamtape.schema.live import (
    Paused as Paused,
    ReasoningDelta as ReasoningDelta,
    Reviewed as Reviewed,
    Routed as Routed,
    RunEnded as RunEnded,
    RunEvent as RunEvent,
    RunStarted as RunStarted,
    StepReused as StepReused,
    TextDelta as TextDelta,
    TextDiscarded as TextDiscarded,
    ToolCallCompleted as ToolCallCompleted,
    ToolCallStarted as ToolCallStarted,
)

__all__ = [name for name in dir() if name[0].isupper()]
