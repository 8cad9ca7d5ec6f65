"""The spans of one call: what the tape gained while that call's command owned the run."""

import re
from bisect import bisect_right
from collections import defaultdict

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from teamtape.core.ids import parent_id
from teamtape.core.replay import ReplayedRuns
from teamtape.schema import events as ev
from teamtape.tracing import attributes, content
from teamtape.tracing.activity import Activity, activities
from teamtape.tracing.attributes import Attributes
from teamtape.tracing.requests import model_of

_EXCEPTION_NAME = re.compile(r"[A-Za-z_]\w*(?=: |$)")


def emit_spans(tracer: Tracer, capture_content: bool, replay: ReplayedRuns, command: str) -> None:
    if done := _done_by(replay, command):
        _Trace(tracer, capture_content, replay, done).run(replay.top.run_id, None)


def _done_by(replay: ReplayedRuns, command: str) -> list[Activity]:
    """Other calls trace their own parts of the run, so that nothing is counted twice."""
    top = replay.top.run_id
    everything = activities(top, replay.rows[top])
    owners = {
        each.position: each.opening.terms.command
        for each in everything
        if each.run_id == top and isinstance(each.opening, ev.Started | ev.Resumed)
    }
    handovers = list(owners)
    return [each for each in everything if owners[handovers[bisect_right(handovers, each.position) - 1]] == command]


class _Trace:
    def __init__(self, tracer: Tracer, capture_content: bool, replay: ReplayedRuns, done: list[Activity]) -> None:
        self._tracer, self._capture, self._replay = tracer, capture_content, replay
        self._tape_ends = replay.rows[replay.top.run_id][-1].at
        self._done: defaultdict[str, list[Activity]] = defaultdict(list)
        self._members: defaultdict[str | None, list[str]] = defaultdict(list)
        for activity in done:
            if activity.kind == "run" and not self._stretches(activity.run_id):
                self._members[parent_id(activity.run_id)].append(activity.run_id)
            self._done[activity.run_id].append(activity)

    def _stretches(self, run_id: str) -> list[Activity]:
        """More than one if the run was taken up again after its actor died."""
        return [activity for activity in self._done[run_id] if activity.kind == "run"]

    def run(self, run_id: str, parent: Span | None) -> None:
        run, stretches = self._replay.run(run_id), self._stretches(run_id)
        ended = stretches[-1].closing if isinstance(stretches[-1].closing, ev.Ended) else None
        about = attributes.of_run(self._replay, run, ended)
        span = self._start(f"invoke_agent {run.name}", SpanKind.INTERNAL, about, stretches[0], parent)
        if span.is_recording():
            if self._capture:
                span.set_attributes(content.of_run(run, ended))
            for activity in self._done[run_id]:
                if activity.kind == "model" and activity.made:
                    self._model_call(activity, span)
                elif activity.kind in ("tool", "wait"):
                    self._tool_call(activity, span)
            for member in self._members[run_id]:
                self.run(member, span)
        self._end(span, stretches[-1])

    def _model_call(self, call: Activity, parent: Span) -> None:
        run = self._replay.run(call.run_id)
        about = attributes.of_model_call(self._replay, run, call)
        span = self._start(f"chat {model_of(run, call)}", SpanKind.CLIENT, about, call, parent)
        if self._capture:
            span.set_attributes(content.of_model_call(self._replay, call))
        self._end(span, call)

    def _tool_call(self, activity: Activity, parent: Span) -> None:
        call = self._replay.run(activity.run_id).steps[activity.step].calls[activity.call]
        about = attributes.of_tool_call(call)
        if activity.kind == "wait" or not activity.made:
            name = "teamtape.tool.held" if activity.kind == "wait" else "teamtape.tool.not_run"
            parent.add_event(name, {"gen_ai.tool.call.id": call.call.id}, _nanoseconds(activity.start))
            return
        span = self._start(f"execute_tool {call.call.name}", SpanKind.INTERNAL, about, activity, parent)
        if self._capture:
            span.set_attributes(content.of_tool_call(call, activity))
        self._end(span, activity)

    def _start(self, name: str, kind: SpanKind, about: Attributes, activity: Activity, parent: Span | None) -> Span:
        context = set_span_in_context(parent) if parent else None  # None is the caller's current span.
        return self._tracer.start_span(name, context, kind, about, start_time=_nanoseconds(activity.start))

    def _end(self, span: Span, activity: Activity) -> None:
        if kind := _error_type(activity):
            span.set_attribute("error.type", kind)
            # An error's text may quote a prompt, a reply or a tool's arguments.
            span.set_status(StatusCode.ERROR, activity.error if self._capture else None)
        span.end(_nanoseconds(activity.end or self._tape_ends))


def _error_type(activity: Activity) -> str | None:
    match activity.closing:
        case None:
            return "cut_off"
        case ev.Ended(status=ev.RunStatus.error | ev.RunStatus.stopped) as ended:
            return ended.stop_reason
        case ev.AttemptFailed():
            return "model_error"
        case ev.Replied() if activity.discarded:
            return "unusable_reply"
        case ev.ToolEnded(error=str(error)):
            return named[0] if (named := _EXCEPTION_NAME.match(error)) else "_OTHER"
    return None


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
