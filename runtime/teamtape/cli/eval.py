"""`eval`: running a team on a data set."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from teamtape.cli import datasets
from teamtape.cli.evaluations import facts_of
from teamtape.cli.options import (
    Exit,
    InstructionsOption,
    LimitOption,
    ModelOption,
    UsageError,
    Word,
    Words,
    flag,
    flag_of,
)
from teamtape.cli.work import Work, limit_behind
from teamtape.stores.evaluation_records import BUDGET, PAUSED

if TYPE_CHECKING:
    from teamtape.evaluation.results import Evaluation

_USAGE = "Give one data set, as in: teamtape eval questions.jsonl. Or give none, and --regenerate."


def evaluate(
    work: Work,
    words: datasets.DatasetArgument = None,
    name: Annotated[Word, flag("--name NAME", "What to store it as. By default the data set's name.")] = None,
    *,
    rows: datasets.RowOptions,
    scorer: Annotated[
        Words, flag("--scorer NAME", "contains (the default), exact_match, number, regex or module:name. Repeatable.")
    ] = None,
    regenerate: Annotated[
        Word, flag("--regenerate EVAL", "In place of a data set: only write that evaluation's answers again.")
    ] = None,
    instructions: InstructionsOption = None,
    model: ModelOption = None,
    force: Annotated[Words, flag("--force MEMBER", "Reuse nothing for this member. Repeatable.")] = None,
    trust: Annotated[Words, flag("--trust MEMBER", "Reuse this member whole, tools and all. Repeatable.")] = None,
    offline: Annotated[bool, flag("--offline", "Make no model call. An item that needs one fails.")] = False,
    protocol: Annotated[Word, flag("--protocol NAME", "Run the members under this protocol.")] = None,
    batch: datasets.BatchOptions,
    limit: LimitOption = None,
    retry_failed: datasets.RetryFailedOption = False,
    file: Annotated[Path | None, flag("--output -o FILE", "Write items to .jsonl or .csv.")] = None,
) -> None:
    """Run a team on each row of a data set, and score it.

    The same command again finishes what is missing, and repeats nothing.
    """
    own = datasets.given({"protocol": protocol, "force": force, "trust": trust, "offline": offline or None})
    dataset = datasets.take_dataset(work, words, regenerate is None, _USAGE)
    _check_choice(regenerate, name, asdict(rows) | own, bool(instructions or model), file)
    from teamtape import evaluation
    from teamtape.evaluation.datasets.rows import MissingColumnError

    shared = batch.keywords(work)
    shared |= {"limits": work.limits(limit), "retry_failed": retry_failed}
    shared |= {"name": name or Path(dataset).stem, "team": work.target.team}
    if regenerate is None:
        shared |= rows.keywords(work) | own
        try:
            done = evaluation.evaluate(dataset=dataset, scorers=datasets.scorers_named(work, scorer), **shared)
        except MissingColumnError as error:
            raise datasets.missing_column(error) from None
    else:
        source = evaluation.load_evaluation(regenerate, work.target.team.db)
        shared |= {"additional_instructions": instructions, "model": work.target.model(model)}
        scorers = (
            datasets.scorers_named(work, scorer)
            if scorer
            else datasets.stored_scorers(work, source, list(source.scores))
        )
        done = source.regenerate(scorers=scorers, **shared)
    _finish(work, done, file)


def _check_choice(
    source: str | None, name: str | None, for_rows: dict[str, Any], rewrites: bool, file: Path | None
) -> None:
    if source is None and rewrites:
        raise UsageError("--instructions and --model are for --regenerate, which names the evaluation to start from.")
    if source is not None and (unused := [each for each, value in for_rows.items() if value not in (None, False)]):
        raise UsageError(f"--regenerate takes its rows and runs from {source}. Drop {flag_of(min(unused))}.")
    if source is not None and name is None:
        raise UsageError("--regenerate makes a new evaluation. Give it a --name.")
    if file and (file.suffix.lower() not in (".jsonl", ".csv") or file.exists()):
        raise UsageError(f"--output takes a .jsonl or .csv file that does not exist yet, which {file} is not.")


def _finish(work: Work, done: "Evaluation", file: Path | None) -> None:
    work.out.result(facts_of(done.info), str(done))
    if file:
        done.export(file)
    if done.failed:
        for line in _next_steps(work, done):
            work.out.note(line)
    raise typer.Exit(Exit.stopped if not done.complete else Exit.failed if done.failed else Exit.finished)


def _next_steps(work: Work, done: "Evaluation") -> Iterator[str]:
    causes = done.info.failures
    yield f"For the runs that have no answer, see: {work.target.command('runs', '--evals')}"
    if PAUSED in causes:
        yield f"Settle each paused one with {work.target.command('approve', 'RUN')} or reject, and repeat this command."
    if BUDGET in causes:
        yield "Runs that the budget cut short go on from there: repeat this command with a larger --budget."
    if "offline" in causes:
        yield "To pay for the replies that were not recorded, repeat this command without --offline."
    for part in datasets.IMPORTED:
        if part in causes:
            yield f"The items whose --{part} failed go on when you repeat this command."
    if "error" in causes:
        yield "To run the failed ones again, repeat this command with --retry-failed."
    if limits := [cause for cause in causes if limit_behind(cause)]:
        yield f"To get past {limits[0]}, raise the team's limits, and evaluate under a new --name."
