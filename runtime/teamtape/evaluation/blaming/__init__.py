"""`blame`: which member's step made each wrong item wrong, found by changing one step at a time."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, Unpack

from teamtape.blocking import at_home, blocking
from teamtape.engine.spec import Payload
from teamtape.evaluation.batches import budget_of
from teamtape.evaluation.batches.dataset import DatasetBatch
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.batches.items import total_of
from teamtape.evaluation.batches.resuming import team_changes
from teamtape.evaluation.batches.runner import Runner
from teamtape.evaluation.batches.workers import together
from teamtape.evaluation.blaming.probing import Prober
from teamtape.evaluation.blaming.report import Blame, BlamedItem, shares
from teamtape.evaluation.report import Progress, Watcher, shown
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.evaluation.scoring import Scorer, by_name
from teamtape.models.base import Model
from teamtape.schema.base import digest
from teamtape.schema.errors import (
    Advice,
    ConfigurationError,
    bad_value,
    check_count,
    check_type,
    logger,
    nearest,
    refuse_unknown,
)
from teamtape.schema.limits import Limits
from teamtape.schema.outputs import Spend
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import HELD_UP, NO_SOURCE, PAUSED, EvaluationInfo, Heading, Item
from teamtape.stores.reports import Report, save_report
from teamtape.team import calls
from teamtape.team.runnable import Runnable
from teamtape.team.specs import check_prices

_NOT_ENDED = (*HELD_UP, PAUSED, NO_SOURCE)
_CODE = ("user", "environment", "on_unknown_outcome")


class BlameOptions(TypedDict, total=False):
    """docs/improving.md explains each."""

    scorer: str | Scorer | Mapping[str, Scorer] | None
    threshold: float
    samples: int
    model: Model | None
    fix: Callable[..., Any] | None
    ids: Iterable[Any] | None
    allow_writes: bool
    seed: int
    budget: Limits | Mapping[str, Any] | None
    concurrency: int
    progress: bool | Watcher | None
    accept_changes: bool
    team: Runnable[Any] | None
    user: Runnable[Any] | Callable[..., Any] | None
    environment: Callable[[Any], Any] | None
    dependencies: Callable[[Any], Any] | None
    on_unknown_outcome: Literal["pause", "retry"] | None


async def ablame(evaluation: Evaluation, **options: Unpack[BlameOptions]) -> Blame:
    """Find the step at fault in each wrong item: change one step, run what depends on it again, and score that.

    A step is sampled again, or done by `model`, or replaced by what `fix(step, row)` returns. The evaluation is not
    changed. The same call again pays for nothing twice.
    """
    refuse_unknown("blame", options, BlameOptions.__annotations__)
    if not isinstance(evaluation, Evaluation):
        raise bad_value("evaluation", evaluation, "what evaluate() or load_evaluation() returns")
    return await at_home(_blame(evaluation, options))


blame = blocking(ablame)


async def _blame(evaluation: Evaluation, options: BlameOptions) -> Blame:
    db, info = evaluation.db, await info_or_raise(evaluation.db, evaluation.name)
    score, scorers = _scorer_of(evaluation, info, options.get("scorer"))
    batch, threshold = _batch_like(evaluation, info, scorers, options), options.get("threshold", 1)
    check_type("threshold", threshold, int | float, "a number")
    samples = check_count("samples", options.get("samples", 3))
    wrong = await _wrong_items(evaluation, info, score, threshold, options.get("ids"))
    model, parts = options.get("model"), batch.definition.parts()
    # Probes are shared by all calls with the same team, model and seed. So is the budget.
    variant = parts, model and stable_fingerprints({0: model}), options.get("seed", 0), batch.player.read_only
    name = f"{info.name}/blame-{digest(variant)[:8]}"
    setup, now = {"terms": {}, "by_id": info.setup.get("by_id", True)}, time.time()
    heading = Heading(
        name=name,
        key=secrets.token_hex(6),
        team=info.team,
        created_at=now,
        updated_at=now,
        repeats=1,
        part_of=info.name,
        setup=setup,
        scorers={},
    )
    runner = await Runner.of(db, info, budget_of({"budget": options.get("budget")}), None)
    runner.heading = await evaluations.create(db, heading)
    dependencies = options.get("dependencies") or evaluation._code.dependencies
    prober = Prober(
        batch, runner, score, threshold, samples, options.get("fix"), dependencies, "the environment" in parts
    )
    found = [BlamedItem(item.id, item.repeat, item.run_id) for item in wrong]

    async def examine(item: Item, each: BlamedItem) -> None:
        await prober.examine(item, each)
        progress.done += each.finished
        progress.spent = prober.spent
        watcher(progress)

    with shown(
        progress := Progress(f"blame {info.name}", len(wrong), 0, 0, Spend()), options.get("progress")
    ) as watcher:
        async with batch.alone(name):
            await together(map(examine, wrong, found), batch.concurrency)
    report = Blame(
        info.name,
        score,
        found,
        shares(found, prober.members),
        prober.spent,
        total_of([*prober.others.values()]),
        runner.halted,
        0 if options.get("ids") else sum(info.failures.get(cause, 0) for cause in _NOT_ENDED),
    )
    await save_report(db, Report(f"{name}/{score}", "blame", info.name, report.to_dict()))
    for note in report.notes:
        logger.warning("%s", note, extra=calls.IN_OUTPUT)
    return report


def _scorer_of(evaluation: Evaluation, info: EvaluationInfo, given: Any) -> tuple[str, dict[str, Scorer]]:
    """The name of the score, and the one scorer that gives it."""
    passed = {} if isinstance(given, str | None) else by_name(given)
    if len(passed) > 1 or (given is None and len(info.scores) != 1):
        raise ConfigurationError(
            f"Say which one score tells right from wrong: {', '.join(info.scores) or 'it has none'}.",
            advice=Advice("Pass scorer=.", "Pass --scorer."),
        )
    score = given if isinstance(given, str) else next(iter(passed or info.scores))
    if score not in info.scores:
        raise ConfigurationError(f"{info.name!r} has no score {score!r}. {nearest(score, info.scores)}")
    name = info.scores[score].scorer
    if (scorer := passed.get(score) or (evaluation._code.scorers or {}).get(name)) is None:
        raise ConfigurationError(f"Scorers are not stored. Pass the function: scorer={{{score!r}: ...}}.")
    return score, {name: scorer}


def _batch_like(
    evaluation: Evaluation, info: EvaluationInfo, scorers: dict[str, Scorer], options: BlameOptions
) -> DatasetBatch:
    """One that runs an item as the evaluation did."""
    if info.regenerated_from:
        raise ConfigurationError(
            f"{info.name!r} only wrote answers again. Blame its source, {info.regenerated_from!r}."
        )
    if (team := options.get("team") or evaluation._code.team) is None:
        raise ConfigurationError(f"{info.name!r} was loaded without its team. Pass team=.")
    check_type("model", model := options.get("model"), Model, "a model, such as OpenAIChat(id=...)")
    if (fix := options.get("fix")) is not None and (model or not callable(fix)):
        raise ConfigurationError("fix is a function of the step and the row. Pass it or model, not both.")
    terms = info.setup["terms"]
    same: Any = {name: terms[name] for name in ("limits", "permissions") if terms.get(name)} | evaluation._options
    same |= {
        name: value
        for name, value in options.items()
        if name in (*_CODE, "budget", "concurrency", "progress") and value is not None
    }
    same |= {name: terms.get(name) for name in ("max_turns", "stop_on") if same.get("user") is not None}
    batch = DatasetBatch(team, info.name, terms["protocol"], same | {"db": evaluation.db, "scorers": scorers})
    then, now = info.setup["parts"], batch.definition.parts()
    for role in ("user", "environment"):
        if same.get(role) is None and any(path.startswith(f"the {role}") for path in then):
            raise ConfigurationError(f"Code is not stored, so pass {role}= again.")
    changes = list(team_changes(then, now)) if any(team_changes(then, batch.definition.parts(format_1=True))) else []
    if changes and not options.get("accept_changes"):
        advice = Advice(
            "Evaluate it again, or pass accept_changes=True.", "Evaluate it again, or pass --accept-changes."
        )
        raise ConfigurationError(f"The team has changed since {info.name!r}: {'; '.join(changes)}.", advice=advice)
    if model and "max_cost" in budget_of({"budget": options.get("budget")}):
        check_prices(batch.player.tree, model)
    batch.player.step_model = Payload(model.resolved()) if model else None
    if not options.get("allow_writes"):
        batch.forbid_writes()
    return batch


async def _wrong_items(
    evaluation: Evaluation, info: EvaluationInfo, score: str, threshold: float, ids: Iterable[Any] | None
) -> list[Item]:
    if isinstance(ids, str) or not isinstance(ids or (), Iterable):
        raise bad_value("ids", ids, "a list of items' ids")
    wanted, seen, wrong = None if ids is None else set(map(str, ids)), set(), []
    async for page in evaluations.pages_of(evaluation.db, info.key):
        for item in page if wanted is None else [each for each in page if each.id in wanted]:
            seen.add(item.id)
            has_failed = item.run_id and item.cause not in (None, *_NOT_ENDED)
            if has_failed or item.scores.get(score, threshold) < threshold:
                wrong.append(item)
    if missing := sorted((wanted or set()) - seen):
        raise ConfigurationError(f"{info.name!r} has no item with the id {missing[0]!r}.")
    return wrong
