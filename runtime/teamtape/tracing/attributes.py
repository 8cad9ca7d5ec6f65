"""Spans' attributes, after OpenTelemetry's GenAI conventions. None of these holds anything that was said."""

from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.core.state import CallState, RunState
from teamtape.schema.events import Ended
from teamtape.tracing.activity import Activity
from teamtape.tracing.requests import model_of, turns_sent

Attributes = dict[str, str | bool | int | float]

_PROVIDERS = {"OpenAIChat": "openai", "OpenAIResponses": "openai", "AzureOpenAI": "azure.ai.openai"}
_SETTINGS = {"temperature": "temperature", "top_p": "top_p", "seed": "seed", "max_output_tokens": "max_tokens"}


def of_run(replay: ReplayedRuns, run: RunState, ended: Ended | None) -> Attributes:
    """Usage is on the model calls alone, so that a sum over a trace counts each token once."""
    outline, fork = run.definition.outline, run.fork
    reused = output_of(replay, run).metrics.reused if fork else None
    return _present(
        {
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
    )


def of_model_call(replay: ReplayedRuns, run: RunState, call: Activity) -> Attributes:
    model, own, replied = model_of(run, call), run.definition.model or {}, call.replied
    # Only the settings of the run's own model are on the tape, and not those of a fallback.
    settings = own if own.get("id") == model else {}
    return _present(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.conversation.id": replay.snapshot.session_id,
            "gen_ai.provider.name": _provider(run) or "unknown",
            "gen_ai.request.model": model,
            **{f"gen_ai.request.{theirs}": settings.get(ours) for ours, theirs in _SETTINGS.items()},
            "gen_ai.usage.input_tokens": replied and replied.usage.input_tokens,
            "gen_ai.usage.output_tokens": replied and replied.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": replied and (replied.usage.cached_tokens or None),
            "teamtape.usage.estimated": replied and (replied.usage.estimated or None),
            "teamtape.usage.cost": replied and replied.cost,
            "teamtape.history_turns": turns_sent(call) or None,
        }
    )


def of_tool_call(call: CallState) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.call.name,
        "gen_ai.tool.call.id": call.call.id,
        "gen_ai.tool.type": "function",
    }


def _provider(run: RunState) -> str | None:
    kind: str = (run.definition.model or {}).get("type", "")
    return _PROVIDERS.get(kind, kind) or None


def _present(given: dict[str, object]) -> Attributes:
    return {name: value for name, value in given.items() if isinstance(value, str | bool | int | float)}
