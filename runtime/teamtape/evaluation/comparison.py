"""Two evaluations, paired by item, and one team's evaluations under several protocols."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from teamtape.blocking import wait
from teamtape.evaluation.report import caveats
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.statistics import Difference, paired_difference
from teamtape.schema.errors import Advice, ConfigurationError, nearest
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import NO_SOURCE, UNFINISHED, EvaluationInfo
from teamtape.terminal import columns, counted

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
        return "\n".join([*verdicts, *columns(rows), *self.notes])


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def compare(first: Evaluation, second: Evaluation) -> Comparison:
    """The second minus the first, on the rows that both have. A row counts once, by the mean of its repeats."""
    for given in (first, second):
        if not isinstance(given, Evaluation):
            raise ConfigurationError(f"compare takes two evaluations, and not {given!r:.60}. See load_evaluation.")
    return wait(paired(first, second))


async def paired(first: Evaluation, second: Evaluation) -> Comparison:
    sides = [(each.db, await info_or_raise(each.db, each.name)) for each in (first, second)]
    (_, before), (_, after) = sides
    notes = [*caveats(before), *caveats(after)]
    differences = {}
    for scorer in before.scorers | after.scorers:
        old, new = [await evaluations.read_row_scores(db, info.key, scorer) for db, info in sides]
        if scorer in before.scorers and scorer in after.scorers and dict(old).keys() & dict(new).keys():
            differences[scorer] = paired_difference(old, new)
            if before.scorers[scorer] != after.scorers[scorer]:
                notes.append(f"The scorer {scorer} is not the same code on both sides. rescore() would make it so.")
        else:
            notes.append(f"No item has a score of {scorer} on both sides, so it is left out.")
    spend = _spend(*[await evaluations.read_row_prices(db, info.key) for db, info in sides])
    if not spend and not differences:
        why = "Items are paired by id, and without {}, a row is known by all of its content."
        advice = Advice(why.format("id="), why.format("--id"))
        raise ConfigurationError(f"{first.name!r} and {second.name!r} have no item in common.", advice=advice)
    together = evaluations.same_place(first.db, second.db)
    if together and (others := await evaluations.count_other_targets(first.db, before.key, after.key)):
        notes.append(f"The two sides have different targets for {counted(others, 'row')}.")
    return Comparison(first.name, second.name, differences, spend, notes)


def _spend(old: Mapping[str, Sequence[float | None]], new: Mapping[str, Sequence[float | None]]) -> dict[str, Change]:
    shared, spend = old.keys() & new.keys(), {}
    for index, name in enumerate(PRICES):
        sides = [[side[id][index] for id in shared] for side in (old, new)]
        if all(any(value is not None for value in column) for column in sides):
            spend[name] = Change(*(math.fsum(value or 0 for value in column) / len(shared) for column in sides))
    return spend


@dataclass(frozen=True, eq=False)
class ProtocolComparison(Mapping[str, Evaluation]):
    """Each protocol's evaluation. Print it for a table of quality against cost."""

    evaluations: dict[str, Evaluation]
    comparisons: dict[str, Comparison]
    """Each later protocol against the first."""

    def __getitem__(self, protocol: str) -> Evaluation:
        return self.evaluations[protocol]

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    def __str__(self) -> str:
        baseline, first = next(iter(self.items()))
        rows = [["protocol", *first.scores, "failed", *_LABELS]]
        for name, evaluation in self.items():
            scores = [str(evaluation.scores.get(scorer, "-")) for scorer in first.scores]
            prices = [_amount(price_of_one_item(evaluation.info, measure)) for measure in PRICES]
            rows.append([name, *scores, f"{evaluation.failed:,}", *prices])
        verdicts = [
            f"{scorer}: {difference.sentence(baseline, name)}"
            for name, comparison in self.comparisons.items()
            for scorer, difference in comparison.items()
        ]
        notes = [caveat for evaluation in self.values() for caveat in caveats(evaluation.info)]
        return "\n".join([*columns(rows), "Calls, tokens, cost and seconds are means for one item.", *verdicts, *notes])


def price_of_one_item(info: EvaluationInfo, measure: str) -> float | None:
    """Spent and reused together, since that is what the team would cost if it were shipped."""
    parts = [part for spend in (info.metrics, info.metrics.reused) if (part := getattr(spend, measure)) is not None]
    ran = info.total - info.failures.get(UNFINISHED, 0) - info.failures.get(NO_SOURCE, 0)
    return sum(parts) / ran if parts and ran else None


async def compare_protocols(by_protocol: dict[str, Evaluation]) -> ProtocolComparison:
    (_, first), *others = by_protocol.items()
    return ProtocolComparison(by_protocol, {label: await paired(first, other) for label, other in others})
