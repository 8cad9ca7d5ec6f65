"""Two evaluations, on the rows that both have finished, and the items on which they disagree."""

import math
from collections import defaultdict
from dataclasses import asdict

from teamtape.evaluation.comparison import acompare
from teamtape.evaluation.report import caveats
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.statistics import estimate
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError
from teamtape.stores import evaluations as stored
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import HELD_UP, EvaluationInfo, Item
from teamtape.viewer.evaluations import ITEMS_A_PAGE, about, brief, interval
from teamtape.viewer.query import Query

Paired = list[tuple[str, float, float]]
"""Each row's id, with its score on either side."""


async def comparison_view(db: Db, query: Query) -> Json:
    first, second = infos = [await info_or_raise(db, query.text(side)) for side in ("first", "second")]
    live = await stored.read_live_batches(db)
    sides = [await about(db, info, live) for info in infos]
    paired = {name: await _paired(db, first, second, name) for name in first.scores if name in second.scores}
    # The choice may come from a page of other evaluations.
    chosen = query.optional("scorer")
    scorer = chosen if chosen in paired else next(iter(paired), None)
    page, changes = query.page(ITEMS_A_PAGE), _changes(paired[scorer]) if scorer else []
    some = changes[page.offset : page.offset + page.size]
    before, after = [await _repeats(db, info, [row for row, _, _ in some]) for info in infos]
    statistics = await _statistics(db, first, second, paired, all(side["state"] == "complete" for side in sides))
    notes = [note for side in sides for note in side["notes"]] + statistics["notes"]
    if chosen and chosen != scorer:
        notes.append(f"The two have no scorer {chosen!r} in common.")
    return statistics | {
        "notes": list(dict.fromkeys(notes)),
        "sides": sides,
        "scorers": list(paired),
        "scorer": scorer,
        "page": page.of(len(changes)),
        "rows": [_row(row, old, new, before[row], after[row], scorer or "") for row, old, new in some],
    }


async def _paired(db: Db, first: EvaluationInfo, second: EvaluationInfo, scorer: str) -> Paired:
    old, new = [dict(await stored.read_row_scores(db, info.key, scorer)) for info in (first, second)]
    return [(row, old[row], new[row]) for row in old if row in new]


async def _statistics(
    db: Db, first: EvaluationInfo, second: EvaluationInfo, paired: dict[str, Paired], final: bool
) -> dict[str, Json]:
    """Until both are `final`, there is a difference so far, but no interval and no verdict."""
    try:
        comparison = await acompare(Evaluation(db, first), Evaluation(db, second))
    except ConfigurationError as error:  # The two share no item.
        return {"differences": [], "spend": {}, "notes": [str(error)]}
    differences = []
    for name, change in comparison.items():
        verdict = {"sentence": change.sentence(first.name, second.name)}
        withheld = dict.fromkeys(("sentence", "low", "high", "p_value"))
        means = [_mean([(row, scores[side]) for row, *scores in paired.get(name, [])], final) for side in (0, 1)]
        differences.append(asdict(change) | {"scorer": name, "means": means} | (verdict if final else withheld))
    # Each side's own notes say these, and can tell whether it still runs.
    own = tuple(text for info in (first, second) for text in (f"{info.name} is incomplete:", *caveats(info)))
    return {
        "differences": differences,
        "spend": {name: [change.first, change.second] for name, change in comparison.spend.items()},
        "notes": [note for note in comparison.notes if not note.startswith(own)],
    }


def _mean(scores: list[tuple[str, float]], final: bool) -> Json:
    found = estimate(scores)
    return {"mean": found.mean, "interval": interval(found.mean, found.stderr, found.items) if final else None}


def _changes(paired: Paired) -> Paired:
    """The rows that scored differently, from the greatest loss to the greatest gain."""
    changes = [(row, old, new) for row, old, new in paired if not math.isclose(old, new, rel_tol=1e-12)]
    return sorted(changes, key=lambda change: (change[2] - change[1], len(change[0]), change[0]))


async def _repeats(db: Db, info: EvaluationInfo, ids: list[str]) -> dict[str, list[Item]]:
    repeats: defaultdict[str, list[Item]] = defaultdict(list)
    for item in await stored.read_items_of(db, info.key, ids):
        repeats[item.id].append(item)
    return repeats


def _row(id: str, old: float, new: float, before: list[Item], after: list[Item], scorer: str) -> Json:
    def score(item: Item) -> float | None:
        return None if item.cause in HELD_UP else 0 if item.cause else item.scores.get(scorer)

    def furthest(items: list[Item], sign: int) -> str | None:
        scored = [(sign * value, item.run_id) for item in items if item.run_id and (value := score(item)) is not None]
        return min(scored)[1] if scored else None

    # The lowest repeat of the lower side and the highest of the other are sure to disagree.
    sign = 1 if new > old else -1
    return {
        "id": id,
        "scores": [old, new],
        "answers": [[brief(item) | {"score": score(item)} for item in items] for items in (before, after)],
        "pair": [furthest(before, sign), furthest(after, -sign)],
    }
