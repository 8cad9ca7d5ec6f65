"""`optimize`: the best of many teams, for a small part of what trying each in full would cost."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Unpack

from teamtape.blocking import at_home, wait
from teamtape.evaluation.batches import CONCURRENCY
from teamtape.evaluation.batches.dataset import DatasetBatch, DatasetOptions
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.datasets import Dataset
from teamtape.evaluation.datasets.cases import Cases
from teamtape.evaluation.report import Progress, shown
from teamtape.evaluation.scoring import Scorer, by_name
from teamtape.evaluation.searching.race import Entrant, Race, questions_of, split
from teamtape.evaluation.searching.report import Search
from teamtape.schema.errors import (
    ConfigurationError,
    bad_value,
    check_count,
    check_id,
    check_type,
    logger,
    refuse_unknown,
)
from teamtape.schema.outputs import Spend
from teamtape.stores import evaluations
from teamtape.stores.reports import Report, save_report
from teamtape.team import calls
from teamtape.team.runnable import Runnable
from teamtape.team.specs import check_prices

Settings = Mapping[str, Any]
Space = Mapping[str, Sequence[Any]] | Sequence[Settings]
Build = Callable[..., Runnable[Any]]

_MOST_CANDIDATES = 1000
_OWN = ("scorer", "cost_weight", "baseline", "holdout", "seed")


class SearchOptions(DatasetOptions, total=False):
    """docs/improving.md explains those that `evaluate` lacks."""

    scorer: Scorer | str
    cost_weight: float
    baseline: Settings | None
    holdout: float
    seed: int


def optimize(build: Build, dataset: Dataset, *, name: str, space: Space, **options: Unpack[SearchOptions]) -> Search:
    """Find the settings for which `build(**settings)` has the best mean score, less `cost_weight` times its cost.

    Candidates race on growing samples of rows, and share each reply to an identical request. The winner is then
    compared with the baseline on rows that did not choose it. It takes the keywords of `evaluate`, and resumes like it.
    """
    search = _Search(build, name, space, options)
    with closing(search.cases()) as cases:
        for _ in cases.read(dataset, options):
            pass
        return wait(search.run(cases))


async def aoptimize(
    build: Build, dataset: Dataset, *, name: str, space: Space, **options: Unpack[SearchOptions]
) -> Search:
    """The async form of `optimize`."""
    search = _Search(build, name, space, options)
    with closing(search.cases()) as cases:
        for _ in cases.read(dataset, options):
            await asyncio.sleep(0)
        return await at_home(search.run(cases))


class _Search:
    """Making one builds and checks every candidate, and spends nothing."""

    def __init__(self, build: Build, name: str, space: Space, options: SearchOptions) -> None:
        refuse_unknown("optimize", options, ["name", "space", *SearchOptions.__annotations__])
        check_id(name="" if name is None else name)
        if not callable(build):
            raise bad_value("build", build, "a function that makes a team from settings")
        self._name, self._options = name, options
        self._cost_weight, self._holdout = options.get("cost_weight", 0), options.get("holdout", 0.25)
        if not (isinstance(self._cost_weight, int | float) and 0 <= self._cost_weight < math.inf):
            raise bad_value("cost_weight", self._cost_weight, "a number, 0 or more")
        if not (isinstance(self._holdout, int | float) and 0 <= self._holdout < 1):
            raise bad_value("holdout", self._holdout, "a share of the rows, from 0 to below 1")
        check_type("seed", options.get("seed"), int, "a whole number")
        self._concurrency = check_count("concurrency", options.get("concurrency", CONCURRENCY))
        self._score, scorers = _scorers_of(options)
        self._shared: Any = {key: value for key, value in options.items() if key not in _OWN}
        self._shared |= {"scorers": scorers, "progress": False}
        candidates, self._baseline = _candidates(space, options.get("baseline"))
        self._entrants: list[Entrant] = []
        seen: Counter[str] = Counter()
        for settings in candidates:
            seen[label := stable_fingerprints({0: settings})[0][:8]] += 1
            label += f"-{seen[label]}" * (seen[label] > 1)
            self._entrants.append(self._enter(settings, build(**settings), f"{name}/{label}"))
        if any(each.batch.definition.found != each.batch.definition.state() for each in self._entrants):
            raise ConfigurationError(
                "A later call of build changed what an earlier candidate uses, such as a global that its tools read. "
                "Candidates run side by side, so each needs its own objects."
            )

    def _enter(self, settings: dict[str, Any], team: Runnable[Any], name: str) -> Entrant:
        batch = DatasetBatch(team, name, None, self._shared)
        if self._entrants and not evaluations.same_place(batch.db, self._entrants[0].batch.db):
            raise ConfigurationError("The candidates have different databases, and must share one. Pass db=.")
        if self._cost_weight:
            check_prices(batch.player.tree, wanted_by="cost_weight")
        batch.search = self._name
        batch.definition.terms |= {"seed": self._options.get("seed", 0), "holdout": self._holdout}
        _ = batch.definition.found
        return Entrant(settings, batch)

    def cases(self) -> Cases:
        return Cases(self._entrants[0].batch.checked_input)

    async def run(self, cases: Cases) -> Search:
        db, name = self._entrants[0].batch.db, self._name
        if await evaluations.read_headings(db, [name]):
            raise ConfigurationError(f"The name {name!r} is taken by an evaluation. Give the search another.")
        questions = questions_of(cases, self._options.get("id") is not None, self._options.get("seed", 0))
        choosing, confirming = split(questions, self._holdout)
        with shown(progress := Progress(name, 0, 0, 0, Spend()), self._options.get("progress")) as watcher:
            race = Race(
                name,
                self._entrants,
                self._baseline,
                self._score,
                self._cost_weight,
                self._concurrency,
                cases,
                questions,
                watcher,
                progress,
            )
            found = await race.run(choosing, confirming)
        await save_report(db, Report(name, "optimize", name, found.to_dict()))
        for warning in [found.verdict] * (not found.complete) + found.notes:
            logger.warning("%s", warning, extra=calls.IN_OUTPUT)
        return found


def _scorers_of(options: SearchOptions) -> tuple[str | None, dict[str, Scorer]]:
    """The score to maximise, if it is named, and all the scorers."""
    scorers, given = by_name(options.get("scorers", ())), options.get("scorer")
    if given is None or isinstance(given, str):
        if not scorers or (given is None and len(scorers) > 1):
            raise ConfigurationError(
                "Say what to maximise: scorer= takes a function, or the name of a score of scorers=."
            )
        return given, scorers
    own = by_name([given])
    return next(iter(own)), scorers | own


def _candidates(space: Space, baseline: Settings | None) -> tuple[list[dict[str, Any]], int]:
    """With the baseline's place. That is the first unless it is given, and joins them if it is none of them."""
    if isinstance(space, Mapping):
        for name, values in space.items():
            if not isinstance(values, list | tuple | range) or not values:
                raise bad_value(f"space[{name!r}]", values, "a list of one or more values")
        count, listed = (
            math.prod(map(len, space.values())),
            (dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())),
        )
    elif isinstance(space, list | tuple) and all(isinstance(each, Mapping) for each in space):
        count, listed = len(space), (dict(each) for each in space)
    else:
        raise bad_value("space", space, "a dict of lists of values, or a list of settings")
    if not space or count > _MOST_CANDIDATES:
        raise ConfigurationError(
            f"The space has {count if space else 0:,} candidates, and must have from 1 to {_MOST_CANDIDATES:,}."
        )
    check_type("baseline", baseline, Mapping, "a dict of settings")
    candidates = list(listed)
    if baseline is not None and dict(baseline) not in candidates:
        candidates.append(dict(baseline))
    return candidates, 0 if baseline is None else candidates.index(dict(baseline))
