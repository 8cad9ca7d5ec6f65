"""Evaluations paired by item: two, several against a baseline, and one team's under several protocols."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from teamtape.blocking import blocking, wait
from teamtape.evaluation.report import caveats
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.statistics import AdjustedDifference, Difference, estimate, holm, paired_difference
from teamtape.schema.errors import Advice, ConfigurationError, check_id, check_type, nearest
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo
from teamtape.terminal import columns, counted, mean_text, one_line, safe

Names = Iterable[str] | str | None
PRICES = ("model_calls", "total_tokens", "cost", "duration")
_LABELS = ("model calls", "tokens", "cost", "seconds")


@dataclass(frozen=True)
class Change:
    """The mean for one item, spent and reused together, on each side."""

    first: float
    second: float

    @property
    def difference(self) -> float:
        return self.second - self.first


@dataclass(frozen=True, eq=False)
class Comparison(Mapping[str, Difference]):
    """By scorer, the second evaluation minus the first. Print it for a report."""

    first: str
    second: str
    differences: dict[str, Difference]
    spend: dict[str, Change]
    """`model_calls`, `total_tokens`, `duration`, and `cost` if both sides have prices."""
    notes: list[str]
    """What weakens the comparison."""

    def __getitem__(self, scorer: str) -> Difference:
        if scorer not in self.differences:
            raise KeyError(f"The two have no scores of {scorer!r} in common. {nearest(scorer, self.differences)}")
        return self.differences[scorer]

    def __iter__(self) -> Iterator[str]:
        return iter(self.differences)

    def __len__(self) -> int:
        return len(self.differences)

    def __str__(self) -> str:
        verdicts = [f"{name}: {change.sentence(self.first, self.second)}" for name, change in self.items()]
        rows = [["an item, reused included", self.first, self.second, "change"]]
        for name, label in zip(PRICES, _LABELS, strict=True):
            if change := self.spend.get(name):
                share = f"{change.difference / change.first:+.0%}" if change.first else ""
                rows.append([label, _amount(change.first), _amount(change.second), share])
        return safe("\n".join([*verdicts, *columns(rows if self.spend else []), *self.notes]))


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


@dataclass(frozen=True)
class _Side:
    """One evaluation's figures by row, over the items that have run."""

    label: str
    db: Db
    info: EvaluationInfo
    scores: dict[str, list[tuple[str, float]]]
    prices: Mapping[str, Sequence[float | None]]

    @classmethod
    async def read(cls, label: str, evaluation: Evaluation, scorers: Sequence[str] | None) -> Self:
        db = evaluation.db
        info = await info_or_raise(db, evaluation.name)
        wanted = [name for name in info.scores if scorers is None or name in scorers]
        scores = {name: await evaluations.read_row_scores(db, info.key, name) for name in wanted}
        return cls(label, db, info, scores, await evaluations.read_row_prices(db, info.key))

    def notes(self) -> Iterator[str]:
        if (info := self.info).unfinished:
            why = f" It halted: {info.halted!r}" if info.halted else ""
            share = f"{info.unfinished:,} of {counted(info.total, 'item')}"
            yield f"{info.name} is incomplete: {share} did not run, which these scores and prices leave out.{why}"
            info = info.model_copy(update={"failures": {}, "halted": None})  # Its own report counts them as wrong.
        yield from caveats(info)

    def score_text(self, scorer: str) -> str:
        found = estimate(self.scores.get(scorer, ()))
        return mean_text(found.mean, found.stderr) if found.items else "-"

    def failures_and_price(self) -> list[str]:
        prices = [_amount(self.info.item_price.get(measure)) for measure in PRICES]
        return [f"{self.info.failed - self.info.unfinished:,}", *prices]


async def acompare(first: Evaluation, second: Evaluation, *, scorers: Names = None) -> Comparison:
    """The second minus the first, on the rows that both have run. A row counts once, by the mean of its repeats."""
    for given in (first, second):
        if not isinstance(given, Evaluation):
            raise ConfigurationError(f"compare takes two evaluations, and not {given!r:.60}. See load_evaluation.")
    return await _pair(*await _read_sides([(first.name, first), (second.name, second)], scorers))


def compare(first: Evaluation, second: Evaluation, *, scorers: Names = None) -> Comparison:
    """The second minus the first, on the rows that both have run. `scorers` names the scores, if not all."""
    return wait(acompare(first, second, scorers=scorers))


async def _read_sides(labelled: Iterable[tuple[str, Evaluation]], scorers: Names) -> list[_Side]:
    check_type("scorers", scorers, Iterable, "a list of scores' names")
    names = None if scorers is None else [scorers] if isinstance(scorers, str) else list(scorers)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise ConfigurationError(f"scorers must be the names of one or more scores, and is {names!r:.60}.")
    sides = [await _Side.read(label, evaluation, names) for label, evaluation in labelled]
    known = dict.fromkeys(name for side in sides for name in side.info.scores)
    for name in names or ():
        if name not in known:
            raise ConfigurationError(f"None of the evaluations has a score named {name!r}. {nearest(name, known)}")
    return sides


async def _pair(first: _Side, second: _Side) -> Comparison:
    before, after = first.info, second.info
    notes, differences = [*first.notes(), *second.notes()], {}
    for name in first.scores | second.scores:
        old, new = first.scores.get(name, []), second.scores.get(name, [])
        if dict(old).keys() & dict(new).keys():
            differences[name] = paired_difference(old, new)
        else:
            notes.append(f"No item has a score of {name} on both sides, so it is left out.")
    for scorer, code in before.scorers.items():
        if after.scorers.get(scorer, code) != code:
            notes.append(f"The scorer {scorer} is not the same code on both sides. rescore() would make it so.")
    if not (spend := _spend(first.prices, second.prices)) and not differences:
        if not (before.unfinished or after.unfinished):
            why = "Items are paired by id, and without {}, a row is known by all of its content."
            advice = Advice(why.format("id="), why.format("--id"))
            raise ConfigurationError(f"{before.name!r} and {after.name!r} have no item in common.", advice=advice)
        notes.append("No row has run on both sides, so there is nothing to compare yet.")
    together = evaluations.same_place(first.db, second.db)
    if together and (others := await evaluations.count_other_targets(first.db, before.key, after.key)):
        notes.append(f"The two sides have different targets for {counted(others, 'row')}.")
    return Comparison(before.name, after.name, differences, spend, notes)


def _spend(old: Mapping[str, Sequence[float | None]], new: Mapping[str, Sequence[float | None]]) -> dict[str, Change]:
    shared, spend = old.keys() & new.keys(), {}
    for index, name in enumerate(PRICES):
        sides = [[side[id][index] for id in shared] for side in (old, new)]
        if all(any(value is not None for value in column) for column in sides):
            spend[name] = Change(*(math.fsum(value or 0 for value in column) / len(shared) for column in sides))
    return spend


@dataclass(frozen=True, eq=False)
class MultipleComparison(Mapping[str, Comparison]):
    """By label, each evaluation minus the baseline, with Holm's correction over all of them. Print it for a table."""

    baseline: str
    comparisons: dict[str, Comparison]
    """Their differences also have `adjusted_p_value`, which `significant` follows."""
    notes: list[str]
    _sides: list[_Side] = field(repr=False)

    def __getitem__(self, label: str) -> Comparison:
        if label not in self.comparisons:
            raise KeyError(f"{label!r} was not compared with {self.baseline!r}. {nearest(str(label), self)}")
        return self.comparisons[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.comparisons)

    def __len__(self) -> int:
        return len(self.comparisons)

    def __str__(self) -> str:
        legend = f"A change is from {self.baseline}, on the rows that both have. * marks an adjusted p below 0.05."
        return safe("\n".join([*self._table("evaluation", changes=True), legend, *self.notes]))

    def _table(self, heading: str, changes: bool) -> list[str]:
        rows = [[heading], *([side.label] for side in self._sides)]
        for scorer in dict.fromkeys(name for side in self._sides for name in side.scores):
            rows[0] += [scorer, "change", "adjusted p"] if changes else [scorer]
            for row, side, comparison in zip(rows[1:], self._sides, [None, *self.values()], strict=True):
                row.append(side.score_text(scorer))
                row += _change_cells(comparison.get(scorer) if comparison else None) if changes else []
        rows[0] += ["failed", *_LABELS]
        for row, side in zip(rows[1:], self._sides, strict=True):
            row += side.failures_and_price()
        lines = columns([[one_line(cell) for cell in row] for row in rows])
        lines.append("Calls, tokens, cost and seconds are means for one item.")
        if (tests := sum(map(len, self.values()))) > 1:
            lines.append(f"The p-values are adjusted for {tests} tests, by Holm's method.")
        return lines


def _change_cells(change: Difference | None) -> list[str]:
    if not isinstance(change, AdjustedDifference):
        return ["-", "-"]
    return [f"{change.difference:+.3f}", f"{change.adjusted_p_value:.2g}{'*' * change.significant}"]


async def acompare_many(
    baseline: Evaluation, others: Iterable[Evaluation] | Mapping[str, Evaluation], *, scorers: Names = None
) -> MultipleComparison:
    """Compare each of `others`, a list or a dict that labels them, with the baseline.

    Holm's correction covers every variant on every score, or on those that `scorers` names.
    """
    check_type("others", others, Iterable, "a list of evaluations, or a dict that labels them")
    listed = list(others.values() if isinstance(others, Mapping) else others or ())
    for given in (baseline, *listed):
        if not isinstance(given, Evaluation):
            raise ConfigurationError(f"compare_many takes evaluations, and not {given!r:.60}. See load_evaluation.")
    if not listed:
        raise ConfigurationError(f"There is nothing to compare with {baseline.name!r}: others is empty.")
    labels = list(others) if isinstance(others, Mapping) else [each.name for each in listed]
    for label in labels:
        check_id(**{"Each label in others": "" if label is None else label})
        if labels.count(label) > 1:
            advice = Advice("Label them: others={'a': ..., 'b': ...}.", "Give each once.")
            raise ConfigurationError(f"Two of the evaluations are named {label!r}.", advice=advice)
    return await _corrected(await _read_sides([(baseline.name, baseline), *zip(labels, listed, strict=True)], scorers))


compare_many = blocking(acompare_many)


async def _corrected(sides: list[_Side]) -> MultipleComparison:
    baseline, *others = sides
    plain = {side.label: await _pair(baseline, side) for side in others}
    adjusted = iter(holm([change for comparison in plain.values() for change in comparison.values()]))
    comparisons = {
        label: replace(comparison, differences={scorer: next(adjusted) for scorer in comparison})
        for label, comparison in plain.items()
    }
    own = dict.fromkeys(note for side in sides for note in side.notes())
    notes = list(own)
    for label, comparison in plain.items():
        notes += [f"{label}: {note}" for note in comparison.notes if note not in own]
        if unpaired := max((change.unpaired for change in comparison.values()), default=0):
            notes.append(f"{label}: The change leaves out {counted(unpaired, 'row')} that only one side has scored.")
    return MultipleComparison(baseline.label, comparisons, notes, sides)


@dataclass(frozen=True, eq=False)
class ProtocolComparison(Mapping[str, Evaluation]):
    """Each protocol's evaluation. Print it for a table of quality against cost."""

    evaluations: dict[str, Evaluation]
    comparisons: dict[str, Comparison]
    """Each later protocol against the first, corrected as in `compare_many`."""
    _all: MultipleComparison = field(repr=False)

    def __getitem__(self, protocol: str) -> Evaluation:
        return self.evaluations[protocol]

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    def __str__(self) -> str:
        verdicts = [
            f"{scorer}: {difference.sentence(self._all.baseline, name)}"
            for name, comparison in self.comparisons.items()
            for scorer, difference in comparison.items()
        ]
        return safe("\n".join([*self._all._table("protocol", changes=False), *verdicts, *self._all.notes]))


async def compare_protocols(by_protocol: dict[str, Evaluation]) -> ProtocolComparison:
    found = await _corrected(await _read_sides(by_protocol.items(), None))
    return ProtocolComparison(by_protocol, found.comparisons, found)
