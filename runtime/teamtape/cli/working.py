"""What the commands that run a team share: setting the stage, showing the run, and the exit code."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import NoReturn

import typer
from rich.text import Text

from teamtape.cli.exits import Exit
from teamtape.cli.finding import find_run
from teamtape.cli.output import Output, short
from teamtape.cli.target import Target
from teamtape.schema.events import RunStatus
from teamtape.schema.limits import Limits
from teamtape.schema.live import RunEvent
from teamtape.schema.outputs import RunOutput
from teamtape.team.connection import connect, disconnect
from teamtape.team.printing.progress import Progress
from teamtape.team.printing.summary import outcome_lines

_EXITS = {
    RunStatus.completed: Exit.finished,
    RunStatus.regenerated: Exit.finished,
    RunStatus.paused: Exit.paused,
    RunStatus.stopped: Exit.stopped,
    RunStatus.cancelled: Exit.cancelled,
}


def exit_code(run: RunOutput) -> Exit:
    return _EXITS.get(run.status, Exit.failed)


@dataclass
class Work:
    target: Target
    out: Output

    def find(self, start: str | None) -> RunOutput:
        return find_run(self.target.team.db, start, self.target.team.name)

    def finish(self, stream: Iterable[RunEvent | RunOutput]) -> NoReturn:
        run = self._watch(stream)
        if self.out.as_json:
            self.out.json(run)
        elif run.content is not None:
            self.out.text(run.content)
        if exit_code(run) or not self.out.quiet:
            self.tell(run)
        raise typer.Exit(exit_code(run))

    def _watch(self, stream: Iterable[RunEvent | RunOutput]) -> RunOutput:
        if self.out.quiet:
            return next(item for item in stream if isinstance(item, RunOutput))
        with Progress(self.out.notes) as progress:
            for item in stream:
                if isinstance(item, RunOutput):
                    break
                progress.hear(item)
        assert isinstance(item, RunOutput)
        return item

    def tell(self, run: RunOutput) -> None:
        for line in outcome_lines(run):
            self.out.note(line)
        following = " or ".join(self.target.command(*words) for words in _next_commands(run))
        self.out.note(Text(f"Run {short(run.run_id)}, session {short(run.session_id)}. Next: {following}", "dim"))


def _next_commands(run: RunOutput) -> list[list[str]]:
    id = short(run.run_id)
    if run.status is RunStatus.paused:
        return [["approve", id], ["reject", id]]
    if run.stop_reason == "timeout" or run.stop_reason in Limits.model_fields:
        return [
            ["resume", id, "--extend", f"{'timeout_seconds' if run.stop_reason == 'timeout' else run.stop_reason}=N"]
        ]
    return [["resume" if run.status is RunStatus.error else "show", id]]


@contextmanager
def working(target: Target, out: Output, inline: bool) -> Iterator[Work]:
    # What the library warns of, the command prints itself.
    logger = logging.getLogger("teamtape")
    logger.addFilter(_is_error)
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
        logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
