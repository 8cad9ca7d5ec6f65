"""How far an evaluation has got, as a bar or for a function of the caller's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from teamtape.evaluation.wording import spend_text
from teamtape.schema.outputs import Spend
from teamtape.stores.evaluation_records import HELD_UP, EvaluationInfo, Item


@dataclass
class Progress:
    """`done`, `failed` and `spent` include earlier passes. The rate is this pass's."""

    name: str
    total: int
    done: int
    failed: int
    spent: Spend
    _done_before: int = field(default=0, repr=False)
    _began: float = field(default_factory=time.monotonic, repr=False)

    @classmethod
    def of(cls, info: EvaluationInfo) -> "Progress":
        done = info.total - info.unfinished
        spent = Spend(**info.metrics.model_dump(exclude={"reused"}))
        return cls(info.name, info.total, done, info.failed - info.unfinished, spent, done)

    @property
    def rate(self) -> float:
        """Items a second."""
        return max(0, self.done - self._done_before) / max(time.monotonic() - self._began, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / rate if (rate := self.rate) else None

    def replace(self, before: Item, after: Item) -> None:
        for item, sign in ((before, -1), (after, 1)):
            self.done += sign * (item.cause not in HELD_UP)
            self.failed += sign * (item.cause not in (None, *HELD_UP))
            for name in ("model_calls", "tool_calls", "input_tokens", "output_tokens", "total_tokens", "cost"):
                if amount := getattr(item.metrics, name):
                    setattr(self.spent, name, (getattr(self.spent, name) or 0) + sign * amount)

    def __str__(self) -> str:
        left = "?" if (seconds := self.seconds_left) is None else f"{int(seconds // 60)}:{int(seconds % 60):02}"
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{self.done:,}/{self.total:,}{failed}, {self.rate:.1f}/s, {left} left, {spend_text(self.spent)}"


Watcher = Callable[[Progress], object]


@contextmanager
def shown(progress: Progress, how: bool | Watcher | None) -> Iterator[Watcher]:
    """What to call after each item. By default there is a bar only if standard error is a terminal or a notebook."""
    if callable(how) or how is False:
        yield how or (lambda _: None)
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.TextColumn("{task.fields[progress]}", markup=False),
    )
    hidden = how is None and not (console.is_terminal or console.is_jupyter)
    if hidden:
        yield lambda _: None
        return
    with bars.Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(progress.name, total=progress.total, completed=progress.done, progress=progress)
        yield lambda now: bar.update(task, completed=now.done)
