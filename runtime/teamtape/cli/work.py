"""What the commands that run a team share: setting the stage, showing the run, and the exit code."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, NoReturn

import typer
from rich.text import Text

from teamtape.cli import options
from teamtape.cli.options import Exit
from teamtape.cli.output import Output, short
from teamtape.cli.target import Target, find_run
from teamtape.schema.errors import logger
from teamtape.schema.events import RunStatus
from teamtape.schema.limits import Limits, as_limits, looser
from teamtape.schema.live import RunEvent
from teamtape.schema.outputs import RunOutput
from teamtape.team.connection import connect, disconnect
from teamtape.team.printing import Progress, outcome_lines
from teamtape.terminal import safe

_EXITS = {
    RunStatus.completed: Exit.finished,
    RunStatus.regenerated: Exit.finished,
    RunStatus.paused: Exit.paused,
    RunStatus.stopped: Exit.stopped,
    RunStatus.cancelled: Exit.cancelled,
}


def exit_code(run: RunOutput) -> Exit:
    return _EXITS.get(run.status, Exit.failed)


def limit_behind(stop_reason: str | None) -> str | None:
    name = "timeout_seconds" if stop_reason == "timeout" else stop_reason
    return name if name in Limits.model_fields else None


@dataclass
class Work:
    target: Target
    out: Output

    def find(self, start: str | None) -> RunOutput:
        return find_run(self.target.team.db, start, self.target.team.name)

    def limits(self, given: Sequence[str] | None) -> dict[str, Any]:
        wanted, caps = options.limits("--limit", given), as_limits(self.target.team.limits).caps()
        for name in looser(caps, wanted):
            self.out.note(f"--limit only tightens, so {name} stays at the team's {caps[name]:g}.")
            del wanted[name]
        return wanted

    def go_on(self, run: RunOutput, model: str | None = None, **options: Any) -> NoReturn:
        self.finish(self.target.team.continue_run(run, stream=True, model=self.target.model(model), **options), model)

    def finish(self, stream: Iterable[RunEvent | RunOutput], model: str | None = None) -> NoReturn:
        run = self.watch(stream)
        if self.out.as_json:
            self.out.json(run)
        elif run.content is not None:
            self.out.text(run.content)
        if exit_code(run) or not self.out.quiet:
            self.tell(run, model)
        raise typer.Exit(exit_code(run))

    def watch(self, stream: Iterable[RunEvent | RunOutput]) -> RunOutput:
        if self.out.quiet:
            return next(item for item in stream if isinstance(item, RunOutput))
        with Progress(self.out.notes) as progress:
            for item in stream:
                progress.hear(item)
        assert isinstance(item, RunOutput)
        return item

    def tell(self, run: RunOutput, model: str | None = None) -> None:
        for line in outcome_lines(run):
            self.out.note(line)
        following = " or ".join(self.target.command(*words) for words in _next_commands(run, model))
        self.out.note(Text(f"Run {short(run.run_id)}, session {short(run.session_id)}. Next: {following}", "dim"))


def _next_commands(run: RunOutput, model: str | None) -> list[list[str]]:
    id = short(run.run_id)
    resume = ["resume", id, *(["--model", model] if model else [])]
    if run.status is RunStatus.paused:
        external = next((each for each in run.requirements if each.kind == "external_execution"), None)
        only = ["--only", external.id[:8]] if external and len(run.requirements) > 1 else []
        return [["approve", id, *only, *(["--result", "TEXT"] if external else [])], ["reject", id]]
    if limit := limit_behind(run.stop_reason):
        return [[*resume, "--extend", f"{limit}=N"]]
    return [resume if run.status is RunStatus.error else ["show", id]]


@contextmanager
def working(target: Target, out: Output, inline: bool) -> Iterator[Work]:
    def is_left_to_logging(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and not getattr(record, "in_output", False):
            out.note(safe(record.getMessage()))
        return record.levelno >= logging.ERROR

    logger.addFilter(is_left_to_logging)
    try:
        # The user's modules and tools may print, and that is no part of the result.
        with redirect_stdout(sys.stderr):
            try:
                if inline:
                    connect(inline=True)
                yield Work(target, out)
            finally:
                disconnect()
    except KeyboardInterrupt:
        out.note("Interrupted. What had been done is on the tape.")
        raise typer.Exit(Exit.interrupted) from None
    finally:
        logger.removeFilter(is_left_to_logging)
