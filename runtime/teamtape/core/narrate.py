"""What a listener is told of an event. Call it with the state that the event has been applied to."""

from collections.abc import Iterator

from teamtape.core.state import RunState
from teamtape.core.transcript import NEW_MESSAGE
from teamtape.schema import events as ev, live
from teamtape.schema.base import Json
from teamtape.schema.steps import SELF


def narrate(run: RunState, event: ev.Event) -> Iterator[live.LiveEvent]:
    who: dict[str, Json] = {"run_id": run.run_id, "member": run.name}
    match event:
        case ev.AttemptFailed() | ev.Replied() | ev.Answered() if event.step < 0:
            pass  # A compaction's text is not streamed.
        case ev.Reopened() if not run.steps[event.step].is_member:
            yield live.TextDiscarded(**who, reason=NEW_MESSAGE)
        case ev.Started() | ev.Resumed():
            if run.definition.outline.kind == "function" and run.stops and run.stops[-1][1].status in ev.ANSWERED:
                yield live.TextDiscarded(**who, reason=NEW_MESSAGE)
            yield live.RunStarted(**who)
        case ev.Decided():
            for plan in event.plans:
                if plan.summary and any(step.exchanges and step.origin.run_id == run.run_id for step in run.steps):
                    yield live.TextDiscarded(**who, reason=plan.reason)
                elif plan.member != SELF:
                    yield live.Routed(**who, to=plan.member, task=plan.task, reason=plan.reason, round=plan.round)
        case ev.Replied(reused=True):
            if event.message.reasoning:
                yield live.ReasoningDelta(**who, content=event.message.reasoning)
            if event.message.content:
                yield live.TextDelta(**who, content=event.message.content)
        case ev.AttemptFailed():
            yield live.TextDiscarded(**who, reason=event.error)
        case ev.Discarded():
            yield live.TextDiscarded(**who, reason=event.reason)
        case ev.ToolStarted():
            call = run.steps[event.step].calls[event.call]
            yield live.ToolCallStarted(**who, tool_name=call.call.name, tool_args=call.arguments or {})
        case ev.ToolEnded():
            name = run.steps[event.step].calls[event.call].call.name
            yield live.ToolCallCompleted(**who, tool_name=name, result=event.output, error=event.error)
        case ev.ToolHeld():
            name = run.steps[event.step].calls[event.call].call.name
            yield live.Paused(**who, kind=event.kind, tool_name=name, tool_args=event.arguments)
        case ev.Answered() | ev.Reused():
            step = run.steps[event.step].public(run.run_id)
            if isinstance(event, ev.Reused) and step.member and step.member != SELF:
                yield live.StepReused(**who, of=step.member, content=step.output)
            if step.verdict and step.member:
                yield live.Reviewed(**who, reviewer=step.member, verdict=step.verdict)
        case ev.Ended():
            yield live.RunEnded(**who, status=event.status, content=event.output, error=event.error)
