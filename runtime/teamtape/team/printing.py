"""Runs in the terminal: what happens as it happens, and then how the run ended and what it spent.

Whatever a model or a user wrote passes through `teamtape.terminal.safe`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.text import Text

from teamtape.core.ids import SEPARATOR
from teamtape.schema import live
from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Metrics, RunOutput, Spend
from teamtape.schema.steps import SUPERVISOR, Verdict
from teamtape.terminal import counted, one_line, safe

_LINE_CHARS = 300
_TAIL_CHARS = 4000
_COLOURS = ("cyan", "magenta", "blue", "green", "bright_cyan", "bright_magenta", "bright_blue", "bright_green")


@dataclass
class _Lane:
    label: Text
    depth: int
    writing: str = ""


class Progress:
    def __init__(
        self, console: Console | None, quiet: bool = False, markdown: bool = False, members: bool = False
    ) -> None:
        """With `members`, their answers are shown whole, even if it is `quiet`."""
        self.console, self._quiet, self._members = console or Console(), quiet, members
        self._markdown = markdown and self.console.is_terminal and self.console.encoding.startswith("utf")
        self._lanes: dict[str, _Lane] = {}
        self._colours: dict[str, str] = {}
        self._spinner = Spinner("dots" if self.console.encoding.startswith("utf") else "line")
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if self.console.is_interactive or self.console.is_jupyter:
            # Output that is redirected elsewhere must stay there, and not follow the display to its stream.
            self._live = Live(
                console=self.console,
                get_renderable=self._under_way,
                transient=True,
                refresh_per_second=12,
                redirect_stdout=not self.console.stderr,
            )
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def hear(self, event: live.RunEvent | RunOutput) -> None:
        if self._members and isinstance(event, live.RunEnded) and _is_a_members_answer(event):
            self._lanes.pop(event.run_id, None)
            self.say(Text.assemble("  " * event.run_id.count(SEPARATOR), self._name(event.member), " answers:"))
            self._answer(event.content)
            return
        if self._quiet or isinstance(event, RunOutput):
            return
        if (lane := self._lanes.get(event.run_id)) is None:
            lane = self._lanes[event.run_id] = _Lane(self._name(event.member), event.run_id.count(SEPARATOR))
        if isinstance(event, live.TextDelta | live.ReasoningDelta):
            lane.writing = (lane.writing + event.content)[-_TAIL_CHARS:]
            return
        lane.writing = ""
        if isinstance(event, live.RunEnded):
            del self._lanes[event.run_id]
        if line := self._told(event, lane):
            self.say(Text.assemble("  " * lane.depth, lane.label, line))

    def end_with(self, run: RunOutput) -> None:
        if run.content is not None:
            self._answer(run.content)
        self.say(Text("\n").join(outcome_lines(run)))

    def _answer(self, content: Json) -> None:
        if self._markdown and isinstance(content, str):
            self.console.print(Padding(_as_markdown(content), (1, 0)))
        else:
            self.say(Text(f"\n{safe(content)}\n"))

    def say(self, line: Text) -> None:
        self.console.print(self._encodable(line), soft_wrap=True)

    def _encodable(self, text: Text) -> Text:
        """A run that has been paid for must not end in an error because the terminal lacks a character."""
        text.plain = text.plain.encode(self.console.encoding, "replace").decode(self.console.encoding)
        return text

    def _name(self, member: str) -> Text:
        colour = self._colours.setdefault(member, _COLOURS[len(self._colours) % len(_COLOURS)])
        return Text(one_line(member), f"bold {colour}")

    def _told(self, event: live.RunEvent, lane: _Lane) -> Text | None:
        match event:
            case live.Routed(to=str(member)):
                why = _cut(event.reason if member == SUPERVISOR else event.task or event.reason)
                later = f" (round {event.round})" if event.round > 1 else ""
                return Text.assemble(" asks ", self._name(member), later, (why and f": {why}", "dim"))
            case live.Routed():
                return Text(f" refuses a move: {_cut(event.reason)}", "yellow")
            case live.StepReused():
                return Text.assemble(" reuses what ", self._name(event.of), " answered", style="dim")
            case live.ToolCallStarted():
                return Text(f" calls {call_text(event.tool_name, event.tool_args, _LINE_CHARS)}")
            case live.ToolCallCompleted(error=None):
                return Text(f" gets from {_cut(event.tool_name)}: {_cut(event.result)}", "dim")
            case live.ToolCallCompleted():
                return Text(f" gets an error from {_cut(event.tool_name)}: {_cut(event.error)}", "red")
            case live.TextDiscarded():
                return Text(f" drops a reply: {_cut(event.reason)}", "yellow")
            case live.Reviewed():
                verdict = verdict_text(event.verdict, _LINE_CHARS)
                return Text.assemble(" hears from ", self._name(event.reviewer), ": ", verdict)
            case live.Paused():
                return Text(f" pauses at {call_text(event.tool_name, event.tool_args, _LINE_CHARS)}", "yellow")
            case live.RunEnded(content=dict(content)) if content.keys() == Verdict.model_fields.keys():
                return None  # Its team tells of the verdict.
            case live.RunEnded(status=RunStatus.completed) if lane.depth:
                return Text(f" answers: {_cut(event.content)}")
            case live.RunEnded() if lane.depth and event.status is not RunStatus.paused:
                return Text.assemble(" ends as ", status_text(event.status), f": {_cut(event.error or '')}")
        return None

    def _under_way(self) -> RenderableType:
        """Rich calls this from a thread of its own."""
        lanes, height = list(self._lanes.values()), max(2, self.console.height - 2)
        if not lanes:
            return Text.assemble(self._spin(), (" starting", "dim"))
        shown = lanes[: height - 1]
        rows = (height - len(shown)) // max(1, sum(bool(lane.writing) for lane in shown))
        more = [Text(f"and {len(lanes) - len(shown)} more", "dim")] if len(lanes) > len(shown) else []
        return Group(*(part for lane in shown for part in self._drawn(lane, min(rows, 12))), *more)

    def _drawn(self, lane: _Lane, rows: int) -> Iterator[RenderableType]:
        yield self._encodable(Text.assemble("  " * lane.depth, self._spin(), " ", lane.label, no_wrap=True))
        if lane.writing and rows:
            indent = 2 * lane.depth + 2
            text = self._encodable(Text(safe(lane.writing).strip()))
            wrapped = text.wrap(self.console, max(1, self.console.width - indent))
            yield Padding(Group(*wrapped[-rows:]), (0, 0, 0, indent), expand=False)

    def _spin(self) -> Text:
        frame = self._spinner.render(self.console.get_time())
        assert isinstance(frame, Text)
        return frame


def _is_a_members_answer(event: live.RunEnded) -> bool:
    return SEPARATOR in event.run_id and event.member != SUPERVISOR and event.content is not None


def _as_markdown(text: str) -> RenderableType:
    """Only its layout is read. HTML would be dropped, and entities and links could spell a control character."""
    from markdown_it import MarkdownIt
    from rich.markdown import Markdown

    parser = MarkdownIt().enable("table").disable(["html_block", "html_inline", "entity"])
    shown = Markdown("")
    shown.parsed = parser.disable(["autolink", "image", "link", "reference"]).parse(safe(text))
    return shown


def _cut(value: object) -> str:
    return one_line(value, _LINE_CHARS)


_STATUS_COLOURS = {
    RunStatus.completed: "green",
    RunStatus.regenerated: "dim",
    RunStatus.running: "cyan",
    RunStatus.paused: "yellow",
    RunStatus.stopped: "yellow",
}


def status_text(status: RunStatus, stop_reason: str | None = None) -> Text:
    said = status.name if stop_reason in (None, "finished", status.name) else f"{status.name} ({stop_reason})"
    return Text(said, "yellow" if stop_reason == "rejected" else _STATUS_COLOURS.get(status, "red"))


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
