"""Evaluations as people see them: the report at the end, and the progress on the way."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from teamtape.schema.outputs import Spend
from teamtape.stores.evaluation_records import HELD_UP, EvaluationInfo, Item
from teamtape.terminal import columns, counted


def spend_text(spend: Spend) -> str:
    cost = "" if spend.cost is None else f", cost {spend.cost:,.4f}"
    return f"{counted(spend.model_calls, 'model call')}, {counted(spend.total_tokens, 'token')}{cost}"


def report(info: EvaluationInfo) -> str:
    repeats = f" ({counted(info.total // info.repeats, 'row')}, {info.repeats} repeats)" if info.repeats > 1 else ""
    lines = [
        (
            name,
            f"{score}, not applicable to {counted(score.not_applicable, 'item')}"
            if score.not_applicable
            else str(score),
        )
        for name, score in info.scores.items()
    ]
    if info.failures:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in info.failures.items())
        lines.append(("failed", f"{info.failed:,}, counted as wrong: {causes}"))
    lines.append(("spent", spend_text(info.metrics)))
    if source := _sources_of(info):
        lines.append(("reused", f"{spend_text(info.metrics.reused)}, from {source}"))
        lines += [("", f"{name} in {counted(count, 'item')}") for name, count in info.reused_members.items()]
    for role, spend in (("judges", info.judge_metrics), ("users", info.user_metrics)):
        if spend.model_calls or spend.reused.model_calls:
            saved = f"; reused {spend_text(spend.reused)}" if spend.reused.model_calls else ""
            lines.append((role, spend_text(spend) + saved))
    body = ["  " + line for line in columns(lines)]
    return "\n".join([f"{info.name}: {info.team} on {counted(info.total, 'item')}{repeats}", *body, *caveats(info)])


def _sources_of(info: EvaluationInfo) -> str | None:
    sources = info.setup.get("sources") or {}
    named = ", ".join(sources.get("evaluations", ())) or info.regenerated_from or info.reused_from
    return "the whole database" if sources.get("anywhere") else named


def caveats(info: EvaluationInfo) -> Iterator[str]:
    """Why its scores may not be the team's."""
    if info.unfinished:
        why = f" It halted: {info.halted!r}" if info.halted else ""
        yield (
            f"{info.name} is incomplete: {info.unfinished:,} of {counted(info.total, 'item')} did not finish, and "
            f"count as wrong until the same call is made again.{why}"
        )
    elif info.halted:
        yield f"{info.name} halted before its judges had finished: {info.halted!r}"
    if info.cut_off:
        yield f"In {info.name}, max_turns ended {counted(info.cut_off, 'conversation')}, and not the user."
    for name, count in info.failed_members.items():
        yield f"In {info.name}, {name} failed in {counted(count, 'item')} that the team answered all the same."
    for name, score in info.scores.items():
        if score.errors:
            items = counted(score.errors, "item")
            yield f"In {info.name}, the scorer {name} failed on {items}, which its mean leaves out: {score.error!r}"
        if score.unscored:
            yield f"In {info.name}, the scorer {name} has yet to score {counted(score.unscored, 'item')}."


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
            for name in (
                "model_calls",
                "tool_calls",
                "input_tokens",
                "output_tokens",
                "total_tokens",
                "cached_tokens",
                "reasoning_tokens",
                "cost",
            ):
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
    if how is None and not (console.is_terminal or console.is_jupyter):
        yield lambda _: None
        return
    parts = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.TextColumn("{task.fields[progress]}", markup=False),
    )
    with bars.Progress(*parts, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(progress.name, total=progress.total, completed=progress.done, progress=progress)
        yield lambda now: bar.update(task, completed=now.done)
