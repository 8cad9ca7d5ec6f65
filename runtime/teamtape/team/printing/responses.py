"""`print_response`, for teams and agents."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from teamtape.schema.live import RunEvent
from teamtape.team.orders import RunOptions
from teamtape.team.runnable import Out, Runnable
from teamtape.terminal import safe

if TYPE_CHECKING:
    from rich.console import Console

    from teamtape.team.printing.progress import Progress


class Printable(Runnable[Out]):
    # The two differ in their loop alone. Printing stays on the caller's thread, so a slow terminal holds up no run.

    def print_response(
        self, input: Any, *, stream: bool = True, console: "Console | None" = None, **options: Unpack[RunOptions]
    ) -> Out:
        """Run, show each member's work as it happens, and print the answer. `stream=False` prints only the end."""
        with _watching(console) as progress:
            for item in self.run(input, stream=True, **options):
                if not isinstance(item, RunEvent):
                    run = item
                elif stream:
                    progress.hear(item)
        return _ended(run, progress)

    async def aprint_response(
        self, input: Any, *, stream: bool = True, console: "Console | None" = None, **options: Unpack[RunOptions]
    ) -> Out:
        """Run, show each member's work as it happens, and print the answer. `stream=False` prints only the end."""
        with _watching(console) as progress:
            async for item in self.arun(input, stream=True, **options):
                if not isinstance(item, RunEvent):
                    run = item
                elif stream:
                    progress.hear(item)
        return _ended(run, progress)


@contextmanager
def _watching(console: "Console | None") -> Iterator["Progress"]:
    # Rich is imported here, so that a program which prints nothing does not load it.
    from rich.console import Console

    from teamtape.team.printing.progress import Progress

    with Progress(console or Console()) as progress:
        yield progress


def _ended(run: Out, progress: "Progress") -> Out:
    from rich.text import Text

    from teamtape.team.printing.summary import outcome_lines

    if run.content is not None:
        progress.say(Text(f"\n{safe(run.content)}\n"))
    progress.say(Text("\n").join(outcome_lines(run)))
    return run
