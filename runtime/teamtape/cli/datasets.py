"""What `eval`, `blame` and `optimize` share: their options, their scorers, and their progress."""

from typing import TYPE_CHECKING, Annotated, Any

from teamtape.cli import options
from teamtape.cli.options import UsageError, Word, Words, argument, flag
from teamtape.cli.work import Work
from teamtape.team.config.imports import import_object, is_import_path
from teamtape.team.config.nodes import Node

if TYPE_CHECKING:
    from teamtape.evaluation.report import Watcher
    from teamtape.evaluation.results import Evaluation

IMPORTED = ("user", "environment")
_SCORERS = ("contains", "exact_match", "number", "regex")

DatasetArgument = Annotated[Words, argument("[TEAM] DATASET", "Rows in JSON Lines, JSON, CSV, TSV, Parquet or xlsx.")]
InputOption = Annotated[Word, flag("--input COLUMN", "The question's column. By default input.")]
TargetOption = Annotated[Word, flag("--target COLUMN", "The right answer's column. By default target.")]
IdOption = Annotated[Word, flag("--id COLUMN", "The rows' ids. By default a row is known by its content.")]
EncodingOption = Annotated[Word, flag("--encoding NAME", "The data set's, if it is not Unicode.")]
ScoreOption = Annotated[Word, flag("--score NAME", "Which score, if there are several.")]
ReuseOption = Annotated[Words, flag("--reuse EVAL", "Take its replies to identical requests. Repeatable.")]
ReuseAllOption = Annotated[bool, flag("--reuse-all", "Reuse every evaluation in the database.")]
PlayerOption = Annotated[Word, flag("--user MODULE:NAME", "An Agent or a function that plays the user.")]
MaxTurnsOption = Annotated[int | None, flag("--max-turns N", "The most turns of each conversation.", min=1)]
StopOnOption = Annotated[Word, flag("--stop-on TEXT", "End a conversation when the user writes this.")]
EnvironmentOption = Annotated[
    Word, flag("--environment MODULE:NAME", "A function of the row that makes what an item's tools share.")
]
RepeatsOption = Annotated[int | None, flag("--repeats N", "Runs for each row. By default 1.", min=1)]
ConcurrencyOption = Annotated[int | None, flag("--concurrency N", "Runs at once. By default 50.", min=1)]
BudgetOption = Annotated[Words, flag("--budget NAME=VALUE", "A limit on all runs together, as in max_cost=5.")]
RetryFailedOption = Annotated[bool, flag("--retry-failed", "Also run again the items that failed.")]
AcceptChangesOption = Annotated[bool, flag("--accept-changes", "Go on although the team changed.")]


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def batch_options(work: Work, budget: Words, concurrency: int | None, accept_changes: bool) -> dict[str, Any]:
    chosen = {"budget": options.limits("--budget", budget), "concurrency": concurrency}
    return given(chosen | {"accept_changes": accept_changes, "progress": _progress(work)})


def with_imports(work: Work, values: dict[str, Any]) -> dict[str, Any]:
    return values | {each: import_object(values[each], work.target.folder) for each in IMPORTED if each in values}


def reused(reuse: Words, reuse_all: bool) -> Words | bool:
    if reuse and reuse_all:
        raise UsageError("Pass --reuse or --reuse-all, and not both.")
    return reuse_all or reuse


def take_dataset(work: Work, words: Words, wanted: bool, usage: str) -> str:
    """A team that is named before it becomes the command's."""
    words = words or []
    if len(words) == wanted + 1 and options.is_team(words[0]):
        work.target.team_option, *words = words
    if len(words) != wanted:
        raise UsageError(usage)
    return "".join(words)


def missing_column(error: Exception) -> UsageError:
    return UsageError(f"{error} Choose among them with --input, --target and --id.")


def scorers_named(work: Work, names: Words) -> list[Any]:
    from teamtape import evaluation

    return [
        import_object(name, work.target.folder)
        if is_import_path(name)
        else getattr(evaluation, Node(name, "--scorer", 0, "unless it is module:name, it").choice(_SCORERS))()
        for name in names or ["contains"]
    ]


def stored_scorers(work: Work, source: "Evaluation", names: list[str]) -> list[Any]:
    from teamtape.evaluation.batches.fingerprints import stable_fingerprints

    if own := [name for name in names if name not in _SCORERS]:
        raise UsageError(f"{source.name} was scored by {own[0]}, whose code is not stored. Name it with --scorer.")
    scorers = scorers_named(work, names)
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
