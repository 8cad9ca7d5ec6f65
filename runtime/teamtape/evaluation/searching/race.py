"""Racing a search's candidates. Each is an evaluation that grows, and all share one budget and one index of replies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from teamtape.evaluation.batches.batch import sharing_state
from teamtape.evaluation.batches.dataset import DatasetBatch
from teamtape.evaluation.batches.items import summed, total_of
from teamtape.evaluation.batches.workers import together
from teamtape.evaluation.comparison import acompare
from teamtape.evaluation.datasets.cases import Cases
from teamtape.evaluation.report import Progress, Watcher, caveats
from teamtape.evaluation.results import Evaluation
from teamtape.evaluation.searching import halving
from teamtape.evaluation.searching.halving import Mark
from teamtape.evaluation.searching.report import Search, Trial
from teamtape.evaluation.statistics import Difference, coin_tails, paired_difference
from teamtape.schema.base import digest
from teamtape.schema.errors import Advice, ConfigurationError, nearest
from teamtape.schema.outputs import Metrics, Spend
from teamtape.stores import evaluations

_SHOWN_NOTES = 5
_TRIALS_AT_ONCE = 8
"""They divide `concurrency`. More would only contend for the database."""


@dataclass(eq=False)
class Entrant:
    """A candidate on the rows that choose, or on those that confirm."""

    settings: dict[str, Any]
    batch: DatasetBatch
    evaluation: Evaluation | None = None
    rows: int = 0
    raced: int = 0
    """How many of its rows the rounds so far have needed."""
    marks: dict[str, Mark] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)


def questions_of(cases: Cases, by_id: bool, seed: int) -> dict[str, str]:
    """By id, a random key that rows share if they ask the same. Those are no independent evidence."""
    rows = (case for page in cases.pages(evaluations.PAGE) for case in page)
    return {case.id: digest(seed, case.id) if by_id else digest(seed, case.input, case.state) for case in rows}


def split(questions: dict[str, str], holdout: float) -> tuple[list[str], list[str]]:
    """The ids that choose and those that confirm, shuffled. Rows that ask the same stay on one side."""
    places = sorted((question, id) for id, question in questions.items())
    cut = len(places) - round(holdout * len(places))
    while 0 < cut < len(places) and places[cut][0] == places[cut - 1][0]:
        cut += 1
    if not cut or (holdout and len(places) - cut < 2):
        raise ConfigurationError(
            f"holdout={holdout:g} leaves {cut} rows to choose on and {len(places) - cut} to confirm on. "
            "Give more rows, or another holdout.",
            option="holdout",
        )
    return [id for _, id in places[:cut]], [id for _, id in places[cut:]]


@dataclass
class Race:
    name: str
    entrants: list[Entrant]
    baseline: int
    score: str | None
    cost_weight: float
    concurrency: int
    cases: Cases
    questions: dict[str, str]
    watcher: Watcher
    progress: Progress
    halted: str | None = None
    finalists: list[Entrant] = field(default_factory=list)

    async def run(self, choosing: list[str], confirming: list[str]) -> Search:
        plan = halving.rounds(len(self.entrants), len(choosing))
        grown = zip(plan, [0, *(each.rows for each in plan)], strict=False)
        self.progress.total = sum(each.candidates * (each.rows - before) for each, before in grown) + 2 * len(
            confirming
        )
        order, decided = list(range(len(self.entrants))), False
        async with sharing_state([each.batch for each in self.entrants]):
            for rows, count in plan:
                await self._grow([self.entrants[number] for number in order[:count]], choosing, rows)
                if self.halted:
                    break
                marks = {number: self.entrants[number].marks for number in order[:count]}
                order[:count], decided = halving.ranked(marks, choosing[:rows], self.cost_weight), True
            if confirming and not self.halted and order[0] != self.baseline:
                pair = [self.entrants[self.baseline], self.entrants[order[0]]]
                self.finalists = [
                    Entrant(each.settings, each.batch.renamed(f"{each.batch.name}/holdout")) for each in pair
                ]
                await self._grow(self.finalists, confirming, len(confirming))
        self.progress.total = self.progress.total if self.halted else self.progress.done
        self.watcher(self.progress)
        return await self._report(order, decided, choosing, len(choosing) + len(confirming))

    async def _grow(self, entrants: Sequence[Entrant], ids: list[str], rows: int) -> None:
        at_once = min(len(entrants), self.concurrency, _TRIALS_AT_ONCE)

        async def grow(entrant: Entrant) -> None:
            if self.halted:
                return
            batch = entrant.batch
            # An earlier call may have taken it further.
            stored = None if entrant.evaluation else await evaluations.read_evaluation(batch.db, batch.name)
            wanted = max(rows, stored.total // stored.repeats if stored else 0)
            if wanted > entrant.rows:
                batch.concurrency = max(1, self.concurrency // at_once)
                with closing(Cases()) as some:
                    for id in ids[:wanted]:
                        case = self.cases.find(id)
                        assert case is not None
                        some.add(case)
                    entrant.evaluation = await batch.evaluate(some, self.cases)
                batch.accepts_changes = True  # It has been checked, and other trials may fill its tools' caches.
                await self._mark(entrant, entrant.evaluation, wanted)
            self.progress.done, entrant.raced = self.progress.done + rows - entrant.raced, rows
            self.progress.spent = self._spent()
            self.watcher(self.progress)

        await together(map(grow, entrants), at_once)
        # An answer that the scorer could not mark must be no way to skip a row that others were marked on.
        for id in () if self.halted else ids[:rows]:
            if scores := [each.marks[id].score for each in entrants if id in each.marks]:
                for each in entrants:
                    each.marks.setdefault(id, Mark(min(0, *scores), each.costs.get(id, 0)))

    async def _mark(self, entrant: Entrant, evaluation: Evaluation, rows: int) -> None:
        info = evaluation.info
        if not evaluation.complete:
            self.halted = self.halted or info.halted or next(caveats(info))
        if self.score is None and len(info.scores) != 1:
            raise ConfigurationError(
                f"Say which score to maximise: {', '.join(info.scores)}.",
                advice=Advice("Pass scorer=.", "Pass --score."),
            )
        self.score = self.score or next(iter(info.scores))
        if self.score not in info.scores and any(each.rows for each in info.scores.values()) and not info.failed:
            raise ConfigurationError(f"There is no score {self.score!r}. {nearest(self.score, info.scores)}")
        prices = await evaluations.read_row_prices(evaluation.db, info.key)
        scores = await evaluations.read_row_scores(evaluation.db, info.key, self.score)
        # Without prices, calls stand for the cost, which then only breaks ties and draws the frontier.
        measure = 0 if info.item_price.get("cost") is None and not self.cost_weight else 2
        entrant.costs = {id: price[measure] or 0 for id, price in prices.items()}
        entrant.marks |= {id: Mark(score, entrant.costs.get(id, 0)) for id, score in scores}
        entrant.rows = rows

    def _evaluations(self) -> Iterator[Evaluation]:
        return (each.evaluation for each in (*self.entrants, *self.finalists) if each.evaluation)

    def _spent(self) -> Metrics:
        roles = [(each.metrics, each.judge_metrics, each.user_metrics) for each in self._evaluations()]
        return total_of([spend for spends in roles for spend in spends])

    def _gain(self) -> Difference | None:
        old, new = (
            [(self.questions[id], mark.score - self.cost_weight * mark.cost) for id, mark in each.marks.items()]
            for each in self.finalists
        )
        if not old:
            return None
        gain = paired_difference(old, new)
        # Costs that hardly vary make the t-test sure of a few rows. Losing them all by chance is no rarer than this.
        return replace(gain, p_value=max(gain.p_value, coin_tails(gain.items, 0)))

    async def _report(self, order: list[int], decided: bool, choosing: list[str], all_rows: int) -> Search:
        on_frontier = set(halving.frontier({number: each.marks for number, each in enumerate(self.entrants)}))
        trials, grid = [], Counter[str]()
        for number in order:
            entrant = self.entrants[number]
            mean, price = (
                halving.mean_of(entrant.marks, choosing),
                entrant.evaluation.info.item_price if entrant.evaluation else {},
            )
            objective = mean and mean.score - self.cost_weight * mean.cost
            trials.append(
                Trial(
                    entrant.settings,
                    entrant.batch.name,
                    len(entrant.marks),
                    mean and mean.score,
                    price.get("cost"),
                    price.get("model_calls"),
                    objective,
                    number in on_frontier,
                )
            )
            if entrant.evaluation:
                grid.update(_from_scratch(entrant.evaluation, all_rows / entrant.rows))
        if not self.halted and trials[0].score is None:
            why = next((note for each in self._evaluations() for note in caveats(each.info)), "")
            raise ConfigurationError(f"No candidate has a score of {self.score!r}. {why}".strip())
        confirmation = gain = None
        first, second = [each.evaluation for each in self.finalists] or [None, None]
        if first and second and not self.halted:
            confirmation = await acompare(first, second)
            gain = self._gain()
        notes = [note for each in self._evaluations() if each.complete for note in caveats(each.info)]
        return Search(
            name=self.name,
            scorer=self.score or "",
            cost_weight=self.cost_weight,
            best=trials[0].settings if decided else None,
            baseline=self.entrants[self.baseline].settings,
            trials=trials,
            confirmation=confirmation,
            gain=gain,
            metrics=self._spent(),
            grid=Spend(
                model_calls=round(grid["model_calls"]), total_tokens=round(grid["total_tokens"]), cost=grid.get("cost")
            ),
            halted=self.halted,
            notes=notes[:_SHOWN_NOTES]
            + [f"There are {len(notes) - _SHOWN_NOTES} more such notes."] * (len(notes) > _SHOWN_NOTES),
        )


def _from_scratch(evaluation: Evaluation, times: float) -> dict[str, Any]:
    roles = (evaluation.metrics, evaluation.judge_metrics, evaluation.user_metrics)
    whole = summed([spend for each in roles for spend in (each, each.reused)])
    return {name: whole[name] * times for name in ("model_calls", "total_tokens", "cost") if whole[name]}
