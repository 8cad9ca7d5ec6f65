"""`show` and `runs`: a run as a tree or a transcript, and runs as a list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from teamtape.cli.options import EvaluationsOption, MostOption, RunArgument, UserOption, Word, flag
from teamtape.cli.output import Output, local_time, short
from teamtape.cli.target import Target, find_run, find_session, list_runs, place_of
from teamtape.schema.events import RunStatus
from teamtape.schema.files import File
from teamtape.schema.outputs import RunOutput, TeamRunOutput, ToolExecution
from teamtape.schema.steps import SELF, SUPERVISOR, Step
from teamtape.team.config.nodes import Node
from teamtape.team.printing import call_text, metrics_text, spend_text, status_text, verdict_text, waiting_lines
from teamtape.terminal import one_line, safe

RUN_HEADER = ("run", "session", "started", "status", "calls", "fork of", "question")
_LINE_CHARS = 200
_REUSED = ("  reused", "italic blue")


def runs(
    target: Target,
    out: Output,
    session: Annotated[Word, flag("--session -s ID", "Only this session's: its id, or the start of it.")] = None,
    status: Annotated[Word, flag("--status STATUS", "Only those that are paused, running, error, ...")] = None,
    most: MostOption = 20,
    user: UserOption = None,
    evaluations: EvaluationsOption = False,
) -> None:
    """List runs, newest first."""
    status = "error" if status and status.lower() == "failed" else status
    wanted = RunStatus[Node(status, "--status", 0, "it").choice(RunStatus.__members__)] if status else None
    session_id = find_session(target.db, session) if session else None
    everything = evaluations or session is not None
    listed = list_runs(target.db, most, status=wanted, session_id=session_id, user_id=user, evaluations=everything)
    if out.as_json:
        out.json(listed)
    elif listed:
        out.table(RUN_HEADER, map(run_row, listed))
    else:
        out.note(f"No {'such ' if wanted or user else ''}runs in {place_of(target.db)}.")


def show(
    target: Target,
    out: Output,
    run: RunArgument = None,
    full: Annotated[bool, flag("--full", "Cut no text short.")] = False,
    messages: Annotated[bool, flag("--messages", "Show its numbered messages, as for rerun --from.")] = False,
) -> None:
    """Show a run as a tree: steps, routes, verdicts, stop reason and spend."""
    found = find_run(target.db, run)
    if out.as_json:
        out.json(found.messages if messages else found)
    else:
        drawing = Drawing(full)
        out.styled(*(drawing.transcript(found) if messages else drawing.page(found)))


def run_row(run: RunOutput) -> list[str | Text]:
    return [
        *(short(run.run_id), short(run.session_id), local_time(run.created_at), status_text(run.status)),
        *(str(run.metrics.model_calls), short(run.forked_from_run_id or ""), one_line(run.input, 80)),
    ]


@dataclass(frozen=True)
class Drawing:
    full: bool

    def page(self, run: RunOutput) -> Iterator[RenderableType]:
        yield Text.assemble(("Run ", "dim"), one_line(run.run_id), (f", {local_time(run.created_at)}", "dim"))
        turn = f", turn {run.turn}" if run.turn else ""
        yield Text.assemble(("Session ", "dim"), one_line(run.session_id), (turn, "dim"))
        if source := run.forked_from_run_id:
            yield Text.assemble(("Regenerated from " if run.regenerated_from else "Forked from ", "dim"), short(source))
        yield Text.assemble(self._fact("Question", run.input), "\n")
        tree = Tree(Text.assemble((one_line(run.name), "bold"), " ", status_text(run.status, run.stop_reason)))
        self._grow(tree, run)
        yield tree
        yield Text.assemble(("\nSpent: ", "dim"), metrics_text(run.metrics))
        yield from waiting_lines(run)
        if run.content is not None:
            yield Text.assemble(("Answer:\n", "dim"), safe(run.content))
        elif run.partial is not None:
            yield Text.assemble(("Unfinished work:\n", "dim"), safe(run.partial))

    def transcript(self, run: RunOutput) -> Iterator[Text]:
        for number, message in enumerate(run.messages):
            calls = [f"{each.name}({each.arguments})" for each in message.tool_calls]
            files = [f"[file {part.name}]" for part in message.parts if isinstance(part, File)]
            shown = files if message.role == "user" else calls  # A tool's result names its own.
            yield self._fact(f"{number} {message.role}", " ".join(filter(None, [message.content, *shown])))

    def _grow(self, tree: Tree, run: RunOutput, above: str = "") -> None:
        for tool in run.tools:
            tree.add(self._tool(tool, run))
        for step, response in _with_responses(run):
            if step.kind == "stop" and (run.kind == "team" or step.error):
                tree.add(self._stop(step))
            elif step.kind == "refuse":
                tree.add(self._fact("refused", step.reason, "yellow"))
            elif step.kind == "ask" and run.kind == "team":
                self._ask(tree, step, response, run.rounds > 1, f"{above}{step.id}")

    def _stop(self, step: Step) -> Text:
        name = "stop" if step.reason == step.output else f"stop ({step.output})"
        return self._fact(name, step.reason, "yellow" if step.error else "dim")

    def _ask(self, tree: Tree, step: Step, response: RunOutput | None, with_round: bool, path: str) -> None:
        label = Text.assemble(("leader" if step.member == SELF else one_line(step.member), "bold"))
        label.append(f"  round {step.round}" * with_round, "dim")
        label.append(f"  step {path}", "dim")
        if response and (response.metrics.model_calls or response.metrics.tool_calls):
            label.append(f"  {spend_text(response.metrics)}", "dim")
        branch = tree.add(Text.assemble(label, _REUSED if step.reused else ""))
        for name, value in (("why", step.reason), ("task", step.task), ("feedback", step.feedback)):
            # A supervisor's task is the protocol's rules, which are the same each time.
            if value and (self.full or name != "task" or step.member != SUPERVISOR):
                branch.add(self._fact(name, value))
        if response:
            self._grow(branch, response, f"{path}/")
        for line in self._outcome(step):
            branch.add(line)

    def _outcome(self, step: Step) -> Iterator[Text]:
        if not step.done:
            yield Text("no answer yet", "yellow")
        elif step.error is not None:
            yield self._fact("failed", step.error, "red")
        elif step.verdict:
            yield verdict_text(step.verdict, None if self.full else _LINE_CHARS)
        elif step.output not in (None, ""):
            yield self._fact("output", step.output)
        for move in step.moves:
            yield self._fact("move", call_text(move.name, move.arguments))

    def _tool(self, tool: ToolExecution, run: RunOutput) -> Text:
        line = self._fact("tool", call_text(tool.tool_name, tool.tool_args))
        if decided := tool.resolution:
            line.append(f" [{decided.decision}{f' by {one_line(decided.by)}' if decided.by else ''}]")
        if tool.done:
            line.append(f" -> {self._cut(tool.error or tool.result)}", "red" if tool.error else "")
        return Text.assemble(line, _REUSED if tool.run_id != run.run_id else "")

    def _fact(self, name: str, value: object, style: str = "dim") -> Text:
        return Text.assemble((f"{name}: ", style), self._cut(value))

    def _cut(self, value: object) -> str:
        return safe(value) if self.full else one_line(value, _LINE_CHARS)


def _with_responses(run: RunOutput) -> Iterator[tuple[Step, RunOutput | None]]:
    """A reused response has the id that it got in another run, so they are paired by name and order."""
    left = [*run.member_responses, *run.supervisor_responses] if isinstance(run, TeamRunOutput) else []
    for step in run.steps:
        index = next((n for n, each in enumerate(left) if step.kind == "ask" and each.name == step.member), None)
        yield step, None if index is None else left.pop(index)
