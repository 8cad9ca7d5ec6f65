"""Two evaluations, paired by item."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from teamtape.blocking import wait
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.statistics import Difference, paired_difference
from teamtape.evaluation.wording import caveats, counted, table
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.names import nearest
from teamtape.stores import evaluations

PRICES = ("model_calls", "total_tokens", "cost", "duration")
LABELS = ("model calls", "tokens", "cost", "seconds")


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
        for name, label in zip(PRICES, LABELS, strict=True):
            if change := self.spend.get(name):
                share = f"{change.difference / change.first:+.0%}" if change.first else ""
                rows.append([label, amount(change.first), amount(change.second), share])
        return "\n".join([*verdicts, table(rows), *self.notes])


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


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


def _spend(
    old: Mapping[str, tuple[float | None, ...]], new: Mapping[str, tuple[float | None, ...]]
) -> dict[str, Change]:
    shared, spend = old.keys() & new.keys(), {}
    for index, name in enumerate(PRICES):
        columns = [[side[id][index] for id in shared] for side in (old, new)]
        if all(any(value is not None for value in column) for column in columns):
            spend[name] = Change(*(math.fsum(value or 0 for value in column) / len(shared) for column in columns))
    return spend
