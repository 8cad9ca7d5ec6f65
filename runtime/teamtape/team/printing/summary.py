"""How a run ended and what it spent, in a line each."""

from rich.text import Text

from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, RunOutput, Spend
from teamtape.schema.steps import Verdict
from teamtape.terminal import counted, one_line, safe

_COLOURS = {
    RunStatus.completed: "green",
    RunStatus.regenerated: "dim",
    RunStatus.running: "cyan",
    RunStatus.paused: "yellow",
    RunStatus.stopped: "yellow",
}


def status_text(status: RunStatus, stop_reason: str | None = None) -> Text:
    said = status.name if stop_reason in (None, "finished", status.name) else f"{status.name} ({stop_reason})"
    return Text(said, "yellow" if stop_reason == "rejected" else _COLOURS.get(status, "red"))


def verdict_text(verdict: Verdict, most_chars: int | None = None) -> Text:
    word = Text("approved", "green") if verdict.approved else Text("rejected", "yellow")
    return Text.assemble(word, f": {one_line(verdict.feedback, most_chars)}" if verdict.feedback else "")


def call_text(tool_name: str, arguments: dict[str, Json], most_chars: int | None = None) -> str:
    """Without a limit, the arguments are exact, down to their spaces."""
    listed = ", ".join(f"{one_line(name)}={value!r}" for name, value in arguments.items())
    text = safe(f"{one_line(tool_name)}({listed})")
    return text if most_chars is None else one_line(text, most_chars)


def spend_text(spend: Spend) -> str:
    parts = [counted(spend.model_calls, "model call")]
    if spend.tool_calls:
        parts.append(counted(spend.tool_calls, "tool call"))
    if spend.total_tokens:
        parts.append("~" * spend.estimated + counted(spend.total_tokens, "token"))
    if spend.cost is not None:
        parts.append(f"cost {cost_text(spend.cost)}")
    return ", ".join(parts)


def cost_text(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 or not cost else f"{cost:.6f}".rstrip("0").ljust(4, "0")


def metrics_text(metrics: Metrics) -> str:
    reused = metrics.reused
    saved = f"; reused {spend_text(reused)}" if reused.model_calls or reused.tool_calls else ""
    return f"{spend_text(metrics)}, {metrics.duration:.1f} s{saved}"


def outcome_lines(run: RunOutput) -> list[Text]:
    lines = [Text.assemble(status_text(run.status, run.stop_reason), (f": {metrics_text(run.metrics)}", "dim"))]
    if run.error:
        lines.append(Text(one_line(run.error)))
    elif run.verdict and not run.verdict.approved:
        lines.append(verdict_text(run.verdict))
    if run.partial is not None:
        lines.append(Text.assemble(("Unfinished work: ", "dim"), one_line(run.partial, 500)))
    return lines + waiting_lines(run)


def waiting_lines(run: RunOutput) -> list[Text]:
    """A person approves what these lines say, so nothing in them is cut short."""
    lines = []
    for each in run.requirements:
        waits = {
            "confirmation": "waits for approval of",
            "unknown_outcome": "was interrupted, with an unknown outcome, in",
            "external_execution": "waits for the result of",
        }[each.kind]
        call = call_text(each.tool_name, each.tool_args)
        lines.append(Text.assemble((f"[{each.id[:8]}] ", "dim"), f"{one_line(each.member)} {waits} ", (call, "bold")))
        lines += [Text(f"  Already done: {call_text(done.tool_name, done.tool_args)}") for done in each.earlier]
    return lines
