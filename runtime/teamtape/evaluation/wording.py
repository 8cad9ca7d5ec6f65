"""Evaluations in words."""

from collections.abc import Iterator, Sequence

from teamtape.schema.outputs import Spend
from teamtape.stores.evaluation_records import EvaluationInfo


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spend_text(spend: Spend) -> str:
    cost = "" if spend.cost is None else f", cost {spend.cost:,.4f}"
    return f"{counted(spend.model_calls, 'model call')}, {counted(spend.total_tokens, 'token')}{cost}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def report(info: EvaluationInfo) -> str:
    repeats = f" ({counted(info.total // info.repeats, 'row')}, {info.repeats} repeats)" if info.repeats > 1 else ""
    lines = [(name, str(score)) for name, score in info.scores.items()]
    if info.failures:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in info.failures.items())
        lines.append(("failed", f"{info.failed:,}, counted as wrong: {causes}"))
    lines.append(("spent", spend_text(info.metrics)))
    if source := info.regenerated_from or info.reused_from:
        lines.append(("reused", f"{spend_text(info.metrics.reused)}, from {source}"))
        lines += [("", f"{name} in {counted(count, 'item')}") for name, count in info.reused_members.items()]
    body = ["  " + line for line in table(lines).split("\n")]
    return "\n".join([f"{info.name}: {info.team} on {counted(info.total, 'item')}{repeats}", *body, *caveats(info)])


def caveats(info: EvaluationInfo) -> Iterator[str]:
    """Why its scores may not be the team's."""
    if info.unfinished:
        why = f" It halted: {info.halted!r}" if info.halted else ""
        yield (
            f"{info.name} is incomplete: {info.unfinished:,} of {counted(info.total, 'item')} did not finish, and "
            f"count as wrong until the same call is made again.{why}"
        )
    for name, count in info.failed_members.items():
        yield f"In {info.name}, {name} failed in {counted(count, 'item')} that the team answered all the same."
    for name, score in info.scores.items():
        if score.errors:
            items = counted(score.errors, "item")
            yield f"In {info.name}, the scorer {name} failed on {items}, which its mean leaves out: {score.error!r}"
        if score.unscored:
            yield f"In {info.name}, the scorer {name} has yet to score {counted(score.unscored, 'item')}."
