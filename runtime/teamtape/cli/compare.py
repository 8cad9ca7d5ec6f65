"""`compare`, and the rule by which it gates a build."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from teamtape.blocking import wait
from teamtape.cli.options import Exit, UsageError, Words, argument, flag
from teamtape.cli.output import Output
from teamtape.cli.target import Target
from teamtape.evaluation.statistics import fewest_items
from teamtape.stores.evaluation_records import EvaluationInfo
from teamtape.stores.evaluations import read_names
from teamtape.terminal import counted, one_line

if TYPE_CHECKING:
    from teamtape.evaluation.comparison import Comparison

_GATE = "Exit with 1 if a score is significantly lower than BASE's, and with 4 if that cannot be judged."


def compare(
    target: Target,
    out: Output,
    names: Annotated[Words, argument("BASE OTHER...", "Two or more evaluations. By default the latest two.")] = None,
    scorer: Annotated[Words, flag("--scorer NAME", "Compare only this score. Repeatable.")] = None,
    fail_if_worse: Annotated[bool, flag("--fail-if-worse", _GATE)] = False,
    margin: Annotated[float | None, flag("--margin DROP", "Let a drop of up to this much pass, as in 0.02.")] = None,
) -> None:
    """Tell whether evaluations differ from the first, item by item."""
    from teamtape.evaluation import comparison, load_evaluation

    _check_gate(names, fail_if_worse, margin)
    stored = wait(read_names(target.db))
    if len(chosen := names or stored[:2][::-1]) < 2:
        there = f"Stored: {', '.join(stored)}." if stored else "None is stored yet."
        make = "Make one with: teamtape eval DATASET --name NAME"
        raise UsageError(f"compare takes two evaluations, or more. {there} {make}")
    base, *others = sides = [load_evaluation(name, target.db) for name in chosen]
    if len(others) == 1 and not fail_if_worse:
        pair = comparison.compare(base, others[0], scorers=scorer or None)
        return out.result(vars(pair), str(pair))
    found = comparison.compare_many(base, others, scorers=scorer or None)
    if len(others) == 1:
        out.result(vars(pair := found[others[0].name]), str(pair))
    else:
        comparisons = {name: vars(each) for name, each in found.items()}
        out.result({"baseline": found.baseline, "comparisons": comparisons, "notes": found.notes}, str(found))
    if not fail_if_worse:
        return None
    scores = list(dict.fromkeys(scorer or base.scores))
    raise typer.Exit(_gate(out, found, [each.info for each in sides], scores, margin or 0))


def _check_gate(names: list[str] | None, gated: bool, margin: float | None) -> None:
    if margin is not None and not gated:
        raise UsageError("--margin is for --fail-if-worse.")
    if margin is not None and not 0 <= margin < math.inf:
        raise UsageError(f"--margin takes a drop in score, 0 or more, and was given {margin}.")
    if gated and not names:
        raise UsageError("--fail-if-worse needs the evaluations' names, the baseline first.")
    if gated and names and names[0] in names[1:]:
        raise UsageError(f"{names[0]} cannot be worse than itself. Name another evaluation after it.")


def _gate(
    out: Output, found: Mapping[str, "Comparison"], sides: list[EvaluationInfo], scores: list[str], margin: float
) -> Exit:
    worse, doubtful = [], []
    for name, comparison in found.items():
        for score, change in comparison.items():
            if (drop := -change.difference) > margin and not math.isclose(drop, margin):
                fact = f"{name} scores {drop:.3g} lower than {comparison.first} on {score}"
                if change.significant:
                    worse.append(f"Failed: {fact}, which is significant and beyond the margin of {margin:g}.")
                else:
                    doubtful.append(f"Warning: {fact}, but with {counted(change.items, 'row')} that may be chance.")
    gaps = [f"Cannot judge: {gap}" for gap in _gaps(found, sides, scores)]
    passed = f"Passed: no score is significantly lower{f' by more than {margin:g}' if margin else ''}."
    for line in [*doubtful, *([*gaps, *worse] or [passed])]:
        out.note(one_line(line))
    return Exit.failed if worse else Exit.stopped if gaps else Exit.finished


def _gaps(found: Mapping[str, "Comparison"], sides: list[EvaluationInfo], scores: list[str]) -> Iterator[str]:
    """Whatever could hide a drop."""
    if not scores:
        yield f"{sides[0].name} has no scores."
    for info in sides:
        if info.unfinished:
            yield f"{info.name} has yet to run {counted(info.unfinished, 'item')}."
        for name in scores:
            if (score := info.scores.get(name)) and (lacking := score.errors + score.unscored):
                yield f"{info.name} lacks the score {name} for {counted(lacking, 'item')}."
    fewest = fewest_items(sum(map(len, found.values())))
    for other, comparison in found.items():
        for name in scores:
            if name not in comparison:
                yield f"{comparison.first} and {other} have no row with the score {name} on both sides."
            elif (rows := comparison[name].items) < fewest:
                both = f"{comparison.first} and {other} share {counted(rows, 'row')}"
                yield f"{both} with the score {name}, and the gate needs {fewest}."
