"""`blame`: finding the step at fault in an evaluation's wrong items."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from teamtape.blocking import wait
from teamtape.cli import datasets
from teamtape.cli.options import Exit, UsageError, Word, argument, flag
from teamtape.cli.target import place_of
from teamtape.cli.work import Work
from teamtape.protocols.registry import BUILT_IN
from teamtape.schema.errors import nearest
from teamtape.stores.evaluations import read_names
from teamtape.team.config.imports import import_object
from teamtape.team.team import Team

if TYPE_CHECKING:
    from teamtape.evaluation.results import Evaluation


def blame(
    work: Work,
    name: Annotated[Word, argument("EVAL", "An evaluation's name. By default the latest.")] = None,
    scorer: Annotated[
        Word, flag("--scorer NAME", "The evaluation's scorer, if it has several or one of yours: module:name.")
    ] = None,
    score: datasets.ScoreOption = None,
    threshold: Annotated[float, flag("--threshold X", "A lower score is wrong.")] = 1,
    samples: Annotated[int, flag("--samples N", "Probes without a cure before a step is cleared.", min=1)] = 3,
    model: Annotated[
        Word, flag("--model NAME", "Do each step with this model: from the team's file, or module:name.")
    ] = None,
    fix: Annotated[
        Word, flag("--fix MODULE:NAME", "A function of the step and the row that gives its right output.")
    ] = None,
    allow_writes: Annotated[bool, flag("--allow-writes", "Let probes call tools that may write.")] = False,
    seed: Annotated[int, flag("--seed N", "Another one makes new probes.")] = 0,
    user: datasets.PlayerOption = None,
    environment: datasets.EnvironmentOption = None,
    *,
    batch: datasets.BatchOptions,
) -> None:
    """Find the member at fault in an evaluation's wrong items.

    It changes one step at a time, runs what depends on it again, and scores that. A step is sampled again, which finds
    slips. For a member that is always wrong about an item, give --model or --fix. The same command again pays for
    nothing twice.
    """
    if model and fix:
        raise UsageError("Pass --model or --fix, and not both.")
    if not math.isfinite(threshold):
        raise UsageError(f"--threshold must be a number, and is {threshold}.")
    from teamtape import evaluation

    team = work.target.team
    if name is None and not (name := next(iter(wait(read_names(team.db))), None)):
        raise UsageError(f"{place_of(team.db)} has no evaluation yet. Make one with: teamtape eval DATASET")
    source = evaluation.load_evaluation(name, team.db, team=team)
    how = datasets.with_imports(work, datasets.given({"user": user, "environment": environment}))
    for role in datasets.IMPORTED:
        if role not in how and any(path.startswith(f"the {role}") for path in source.info.setup["parts"]):
            raise UsageError(f"{name} was made with --{role}, whose code is not stored. Pass --{role} again.")
    how |= {"fix": _fix(work, fix), "model": work.target.model(model), "scorer": _scorer(work, source, scorer, score)}
    how |= batch.keywords(work)
    _restore_protocol(work, source)
    report = evaluation.blame(source, threshold=threshold, samples=samples, seed=seed, allow_writes=allow_writes, **how)
    work.out.result(report.to_dict(), str(report))
    findings = {each.finding for item in report.items if item.member is None for each in item.evidence}
    if "skipped" in findings and not allow_writes:
        work.out.note("To let probes call tools that may write, add --allow-writes.")
    elif "no cure" in findings and not (model or fix):
        work.out.note("Sampling again finds only slips. For a member that is always wrong, add --model or --fix.")
    if not report.complete:
        work.out.note("To go on, repeat this command, with a larger --budget if that was spent.")
    raise typer.Exit(Exit.finished if report.complete else Exit.stopped)


def _fix(work: Work, path: str | None) -> Any:
    if path is None or callable(found := import_object(path, work.target.folder)):
        return path and found
    raise UsageError(f"--fix takes a function of the step and the row, and {path} is a {type(found).__name__}.")


def _scorer(work: Work, source: "Evaluation", scorer: str | None, score: str | None) -> dict[str, Any]:
    """The one score that tells right from wrong, with the function that gives it."""
    from teamtape.evaluation.scoring import by_name

    named = by_name(datasets.scorers_named(work, [scorer])) if scorer else {}
    if not source.scores:
        raise UsageError(f"{source.name} has no scores, so no item is known to be wrong.")
    if score is None:
        fitting = [name for name, each in source.scores.items() if not named or each.scorer in named]
        if len(fitting) != 1:
            problem = "has several scores" if fitting else f"was not scored by {scorer}"
            raise UsageError(
                f"{source.name} {problem}. Choose one with --score: {', '.join(fitting or source.scores)}."
            )
        [score] = fitting
    if score not in source.scores:
        raise UsageError(f"{source.name} has no score {score!r}. {nearest(score, source.scores)}")
    [function] = named.values() or datasets.stored_scorers(work, source, [source.scores[score].scorer])
    return {score: function}


def _restore_protocol(work: Work, source: "Evaluation") -> None:
    """`eval --protocol` stores only a fingerprint of a built-in protocol, unless the team allows it by name."""
    from teamtape.evaluation.batches.fingerprints import stable_fingerprints

    team, setup = work.target.team, source.info.setup
    if not isinstance(team, Team) or setup["terms"].get("protocol"):
        return
    stored = setup["parts"].get(team.name, {}).get("protocol")
    for name, kind in BUILT_IN.items():
        if name != "graph" and stable_fingerprints({0: [kind()]})[0] == stored and team.protocol != kind():
            work.out.note(f"{source.name} ran under the protocol {name}, so the probes do too.")
            team.protocol = kind()
