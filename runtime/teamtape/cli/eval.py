"""`eval`: running a team on a data set."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from teamtape.cli import options
from teamtape.cli.evaluations import facts_of
from teamtape.cli.options import (
    Exit,
    InstructionsOption,
    LimitOption,
    ModelOption,
    PermissionOption,
    UsageError,
    Word,
    Words,
    argument,
    flag,
)
from teamtape.cli.work import Work, limit_behind
from teamtape.stores.evaluation_records import BUDGET, PAUSED
from teamtape.team.config.imports import import_object, is_import_path
from teamtape.team.config.nodes import Node

if TYPE_CHECKING:
    from teamtape.evaluation.report import Watcher
    from teamtape.evaluation.results import Evaluation

_IMPORTED = ("user", "environment")
_SCORERS = ("contains", "exact_match", "number", "regex")


def evaluate(
    work: Work,
    words: Annotated[Words, argument("[TEAM] DATASET", "Rows in JSON Lines, JSON, CSV, TSV, Parquet or xlsx.")] = None,
    name: Annotated[Word, flag("--name NAME", "What to store it as. By default the data set's name.")] = None,
    input: Annotated[Word, flag("--input COLUMN", "The question's column. By default input.")] = None,
    target: Annotated[Word, flag("--target COLUMN", "The right answer's column. By default target.")] = None,
    id: Annotated[Word, flag("--id COLUMN", "The rows' ids. By default a row is known by its content.")] = None,
    scorer: Annotated[
        Words, flag("--scorer NAME", "contains (the default), exact_match, number, regex or module:name. Repeatable.")
    ] = None,
    regenerate: Annotated[
        Word, flag("--regenerate EVAL", "In place of a data set: only write that evaluation's answers again.")
    ] = None,
    instructions: InstructionsOption = None,
    model: ModelOption = None,
    reuse: Annotated[Words, flag("--reuse EVAL", "Take its replies to identical requests. Repeatable.")] = None,
    reuse_all: Annotated[bool, flag("--reuse-all", "Reuse every evaluation in the database.")] = False,
    force: Annotated[Words, flag("--force MEMBER", "Reuse nothing for this member. Repeatable.")] = None,
    trust: Annotated[Words, flag("--trust MEMBER", "Reuse this member whole, tools and all. Repeatable.")] = None,
    offline: Annotated[bool, flag("--offline", "Make no model call. An item that needs one fails.")] = False,
    user: Annotated[Word, flag("--user MODULE:NAME", "An Agent or a function that plays the user.")] = None,
    max_turns: Annotated[int | None, flag("--max-turns N", "The most turns of each conversation.", min=1)] = None,
    stop_on: Annotated[Word, flag("--stop-on TEXT", "End a conversation when the user writes this.")] = None,
    environment: Annotated[
        Word, flag("--environment MODULE:NAME", "A function of the row that makes what an item's tools share.")
    ] = None,
    protocol: Annotated[Word, flag("--protocol NAME", "Run the members under this protocol.")] = None,
    repeats: Annotated[int | None, flag("--repeats N", "Runs for each row. By default 1.", min=1)] = None,
    concurrency: Annotated[int | None, flag("--concurrency N", "Runs at once. By default 50.", min=1)] = None,
    budget: Annotated[Words, flag("--budget NAME=VALUE", "A limit on all runs together, as in max_cost=5.")] = None,
    limit: LimitOption = None,
    permission: PermissionOption = None,
    retry_failed: Annotated[bool, flag("--retry-failed", "Also run again the items that failed.")] = False,
    accept_changes: Annotated[bool, flag("--accept-changes", "Go on although the team changed.")] = False,
    encoding: Annotated[Word, flag("--encoding NAME", "The data set's, if it is not Unicode.")] = None,
    file: Annotated[Path | None, flag("--output -o FILE", "Write items to .jsonl or .csv.")] = None,
) -> None:
    """Run a team on each row of a data set, and score it.

    The same command again finishes what is missing, and repeats nothing.
    """
    if reuse and reuse_all:
        raise UsageError("Pass --reuse or --reuse-all, and not both.")
    for_rows: dict[str, Any] = {"input": input, "target": target, "id": id, "protocol": protocol, "repeats": repeats}
    for_rows |= {"reuse": reuse_all or reuse, "force": force, "trust": trust, "offline": offline or None}
    for_rows |= {"user": user, "max_turns": max_turns, "stop_on": stop_on, "environment": environment}
    for_rows = _given(for_rows | {"encoding": encoding, "permissions": permission})
    work.target.team_option, dataset = _team_and_dataset(words or [], work.target.team_option, regenerate is not None)
    _check_choice(regenerate, name, for_rows, bool(instructions or model), file)
    from teamtape import evaluation
    from teamtape.evaluation.datasets.rows import MissingColumnError

    shared = _given({"concurrency": concurrency, "retry_failed": retry_failed, "accept_changes": accept_changes})
    shared |= {"budget": options.limits("--budget", budget), "limits": work.limits(limit)}
    shared |= {"name": name or Path(dataset).stem, "progress": _progress(work), "team": work.target.team}
    if regenerate is None:
        rows: dict[str, Any] = {"target": "target", **for_rows}
        rows |= {each: import_object(rows[each], work.target.folder) for each in _IMPORTED if each in rows}
        try:
            done = evaluation.evaluate(dataset=dataset, scorers=_scorers(work, scorer), **rows, **shared)
        except MissingColumnError as error:
            raise UsageError(f"{error} Choose among them with --input, --target and --id.") from None
    else:
        source = evaluation.load_evaluation(regenerate, work.target.team.db)
        shared |= {"additional_instructions": instructions, "model": work.target.model(model)}
        scorers = _scorers(work, scorer) if scorer else _stored_scorers(work, source)
        done = source.regenerate(scorers=scorers, **shared)
    _finish(work, done, file)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _team_and_dataset(words: list[str], team: str | None, regenerating: bool) -> tuple[str | None, str]:
    wanted = 0 if regenerating else 1
    if len(words) == wanted + 1 and options.is_team(words[0]):
        team, *words = words
    if len(words) != wanted:
        raise UsageError("Give one data set, as in: teamtape eval questions.jsonl. Or give none, and --regenerate.")
    return team, "".join(words)


def _check_choice(
    source: str | None, name: str | None, for_rows: dict[str, Any], rewrites: bool, file: Path | None
) -> None:
    if source is None and rewrites:
        raise UsageError("--instructions and --model are for --regenerate, which names the evaluation to start from.")
    if source is not None and for_rows:
        first = min(for_rows)
        flag = first.replace("permissions", "permission").replace("_", "-")
        flag += "-all" if first == "reuse" and for_rows[first] is True else ""
        raise UsageError(f"--regenerate takes its rows and runs from {source}. Drop --{flag}.")
    if source is not None and name is None:
        raise UsageError("--regenerate makes a new evaluation. Give it a --name.")
    if file and (file.suffix.lower() not in (".jsonl", ".csv") or file.exists()):
        raise UsageError(f"--output takes a .jsonl or .csv file that does not exist yet, which {file} is not.")


def _scorers(work: Work, names: list[str] | None) -> list[Any]:
    from teamtape import evaluation

    return [
        import_object(name, work.target.folder)
        if is_import_path(name)
        else getattr(evaluation, Node(name, "--scorer", 0, "unless it is module:name, it").choice(_SCORERS))()
        for name in names or ["contains"]
    ]


def _stored_scorers(work: Work, source: "Evaluation") -> list[Any]:
    from teamtape.evaluation.batches.fingerprints import stable_fingerprints

    if own := [name for name in source.scores if name not in _SCORERS]:
        raise UsageError(f"{source.name} was scored by {own[0]}, whose code is not stored. Name it with --scorer.")
    scorers = _scorers(work, list(source.scores))
    for name, digest in stable_fingerprints({each.__name__: each for each in scorers}).items():
        if source.info.scorers.get(name, digest) != digest:
            work.out.note(
                f"{source.name} may have used other settings for {name}. This uses the defaults: see --scorer."
            )
    return scorers


def _progress(work: Work) -> "bool | Watcher":
    """A bar in a terminal, and in a log, a line for each tenth."""
    if work.out.quiet or work.out.notes.is_interactive:
        return not work.out.quiet
    tenths = {0}

    def tell(progress: Any) -> None:
        if (tenth := 10 * progress.done // max(1, progress.total)) not in tenths:
            tenths.add(tenth)
            work.out.note(str(progress))

    return tell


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
    for part in _IMPORTED:
        if part in causes:
            yield f"The items whose --{part} failed go on when you repeat this command."
    if "error" in causes:
        yield "To run the failed ones again, repeat this command with --retry-failed."
    if limits := [cause for cause in causes if limit_behind(cause)]:
        yield f"To get past {limits[0]}, raise the team's limits, and evaluate under a new --name."
