"""The spans of one call: what the tape gained while that call's command owned the run."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from teamtape.core import transcript
from teamtape.core.activity import Activity, activities, model_of, output_schema_of, request_of, turns_sent
from teamtape.core.ids import parent_id
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.core.state import CallState, RunState
from teamtape.schema import events as ev
from teamtape.schema.base import Json, as_text, json_or
from teamtape.schema.chat import Message, Part, Text, ToolCall, Usage
from teamtape.schema.codec import json_text
from teamtape.schema.files import File

Attributes = dict[str, Json]

_PROVIDERS = {"OpenAIChat": "openai", "OpenAIResponses": "openai", "AzureOpenAI": "azure.ai.openai"}
_PROVIDERS |= {"Claude": "anthropic", "Gemini": "gcp.gemini"}
# Where the conventions' name for a provider is not Pydantic AI's.
_RENAMED = {"google": "gcp.gemini", "google-cloud": "gcp.vertex_ai", "bedrock": "aws.bedrock", "mistral": "mistral_ai"}
_RENAMED |= {"xai": "x_ai", "azure": "azure.ai.openai", "openai-chat": "openai", "openai-responses": "openai"}
_SETTINGS = {"temperature": "temperature", "top_p": "top_p", "seed": "seed", "max_output_tokens": "max_tokens"}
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
        about = _run_attributes(self._replay, run, ended)
        span = self._start(f"invoke_agent {run.name}", SpanKind.INTERNAL, about, stretches[0], parent)
        if span.is_recording():
            if self._capture:
                span.set_attributes(_run_content(run, ended))
            for activity in self._done[run_id]:
                if activity.kind == "model" and activity.made:
                    self._model_call(activity, span)
                elif isinstance(report := activity.opening, ev.UsageReported):
                    # An event, since the other framework's own instrumentation may have a span for each call.
                    about = {"gen_ai.request.model": report.model, "teamtape.model_calls": report.calls}
                    about |= _usage_attributes(report.usage, report.cost)
                    span.add_event("teamtape.usage.reported", _present(about), _nanoseconds(activity.start))
                elif activity.kind in ("tool", "wait"):
                    self._tool_call(activity, span)
            for member in self._members[run_id]:
                self.run(member, span)
        self._end(span, stretches[-1])

    def _model_call(self, call: Activity, parent: Span) -> None:
        run = self._replay.run(call.run_id)
        about = _model_call_attributes(self._replay, run, call)
        span = self._start(f"chat {model_of(run, call)}", SpanKind.CLIENT, about, call, parent)
        if self._capture:
            span.set_attributes(_model_call_content(self._replay, call))
        self._end(span, call)

    def _tool_call(self, activity: Activity, parent: Span) -> None:
        call = self._replay.run(activity.run_id).steps[activity.step].calls[activity.call]
        if activity.kind == "wait" or not activity.made:
            name = "teamtape.tool.held" if activity.kind == "wait" else "teamtape.tool.not_run"
            parent.add_event(name, {"gen_ai.tool.call.id": call.call.id}, _nanoseconds(activity.start))
            return
        about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.type": "function"}
        about |= {"gen_ai.tool.name": call.call.name, "gen_ai.tool.call.id": call.call.id}
        span = self._start(f"execute_tool {call.call.name}", SpanKind.INTERNAL, about, activity, parent)
        if self._capture:
            span.set_attributes(_tool_call_content(call, activity))
        self._end(span, activity)

    def _start(self, name: str, kind: SpanKind, about: Attributes, activity: Activity, parent: Span | None) -> Span:
        context = set_span_in_context(parent) if parent else None  # None is the caller's current span.
        return self._tracer.start_span(name, context, kind, _present(about), start_time=_nanoseconds(activity.start))

    def _end(self, span: Span, activity: Activity) -> None:
        if kind := _error_type(activity):
            span.set_attribute("error.type", kind)
            # An error's text may quote a prompt, a reply or a tool's arguments.
            span.set_status(StatusCode.ERROR, activity.error if self._capture else None)
        span.end(_nanoseconds(activity.end or self._tape_ends))


def _present(about: Attributes) -> Attributes:
    return {key: value for key, value in about.items() if isinstance(value, str | bool | int | float)}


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


# Attributes, after OpenTelemetry's GenAI conventions. None of these holds anything that was said.


def _run_attributes(replay: ReplayedRuns, run: RunState, ended: ev.Ended | None) -> Attributes:
    """Usage is on the model calls alone, so that a sum over a trace counts each token once."""
    outline, fork = run.definition.outline, run.fork
    reused = output_of(replay, run).metrics.reused if fork else None
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": run.name,
        "gen_ai.conversation.id": replay.snapshot.session_id,
        "gen_ai.provider.name": _provider(run) or "teamtape",
        "gen_ai.request.model": (run.definition.model or {}).get("id"),
        "teamtape.run.id": run.run_id,
        "teamtape.run.kind": outline.kind,
        "teamtape.run.status": ended and ended.status.name,
        "teamtape.run.stop_reason": ended and ended.stop_reason,
        "teamtape.protocol": outline.protocol or None,
        "teamtape.evaluation": run.started.turn and run.started.turn.batch,
        "teamtape.fork.mode": fork and fork.mode,
        "teamtape.fork.source": fork and (fork.source or fork.base),
        "teamtape.reused.model_calls": reused and reused.model_calls,
        "teamtape.reused.tool_calls": reused and reused.tool_calls,
        "teamtape.reused.tokens": reused and reused.total_tokens,
        "teamtape.reused.cost": reused and reused.cost,
    }


def _model_call_attributes(replay: ReplayedRuns, run: RunState, call: Activity) -> Attributes:
    model, own, replied = model_of(run, call), run.definition.model or {}, call.replied
    # Only the settings of the run's own model are on the tape, and not those of a fallback.
    settings = own if own.get("id") == model else {}
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": replay.snapshot.session_id,
        "gen_ai.provider.name": _provider(run) or "unknown",
        "gen_ai.request.model": model,
        **{f"gen_ai.request.{theirs}": settings.get(ours) for ours, theirs in _SETTINGS.items()},
        "gen_ai.request.stream": getattr(call.opening, "streamed", False) or None,
        "gen_ai.output.type": "json" if output_schema_of(replay, run, call) else "text",
        **(_usage_attributes(replied.usage, replied.cost) if replied else {}),
        "teamtape.history_turns": turns_sent(call) or None,
    }


def _usage_attributes(usage: Usage, cost: float | None) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "teamtape.usage.estimated": usage.estimated or None,
        "teamtape.usage.cost": cost,
    }


def _provider(run: RunState) -> str | None:
    kind: str = (run.definition.model or {}).get("type", "")
    if kind == "ProviderModel":
        name: str = (run.definition.model or {})["id"].partition(":")[0]
        return _RENAMED.get(name, name)
    return _PROVIDERS.get(kind, kind) or None


# What was said, in the JSON forms of those conventions. Spans carry it only when asked to.


def _run_content(run: RunState, ended: ev.Ended | None) -> Attributes:
    said = _input([transcript.question(run)])
    if ended and ended.status is ev.RunStatus.completed:
        said |= _output(Message.of("assistant", as_text(ended.output)), "stop")
    return said


def _model_call_content(replay: ReplayedRuns, call: Activity) -> Attributes:
    request = request_of(replay, call)
    said = _input(request.messages)
    if request.tools:
        said["gen_ai.tool.definitions"] = json_text([{"type": "function", **dict(spec)} for spec in request.tools])
    if replied := call.replied:
        finish = "error" if call.discarded else "tool_call" if replied.message.tool_calls else "stop"
        said |= _output(replied.message, finish)
    return said


def _tool_call_content(call: CallState, activity: Activity) -> Attributes:
    said = {"gen_ai.tool.call.arguments": call.call.arguments if call.edited is None else as_text(call.edited)}
    if isinstance(ended := activity.closing, ev.ToolEnded) and ended.error is None:
        said["gen_ai.tool.call.result"] = as_text(ended.output)
    return said


def _input(messages: Sequence[Message]) -> Attributes:
    return {"gen_ai.input.messages": json_text([_message(message) for message in messages])}


def _output(message: Message, finish: str) -> Attributes:
    return {"gen_ai.output.messages": json_text([_message(message) | {"finish_reason": finish}])}


def _message(message: Message) -> dict[str, Json]:
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}]
    else:
        thought: list[Json] = [{"type": "reasoning", "content": message.reasoning}] if message.reasoning else []
        parts = [*thought, *map(_part, message.parts), *map(_call, message.tool_calls)]
    return {"role": message.role, "parts": parts}


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "content": part.text}
    if isinstance(part, File):
        return {"type": "file", "modality": "document", "mime_type": part.media_type, "file_id": part.name}
    # An inline image would outgrow most exporters' limits, so only its type is given.
    url = part.url.partition(",")[0] if part.url.startswith("data:") else part.url
    return {"type": "uri", "modality": "image", "uri": url}


def _call(call: ToolCall) -> Json:
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": json_or(call.arguments, call.arguments)}
