"""What `eval`, `blame` and `optimize` share: their options, their scorers, and their progress."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from teamtape.cli import options
from teamtape.cli.options import OptionGroup, PermissionOption, UsageError, Word, Words, argument, flag
from teamtape.cli.work import Work
from teamtape.team.config.imports import import_object, is_import_path
from teamtape.team.config.nodes import Node

if TYPE_CHECKING:
    from teamtape.evaluation.report import Watcher
    from teamtape.evaluation.results import Evaluation

IMPORTED = ("user", "environment")
_SCORERS = ("contains", "exact_match", "number", "regex")

DatasetArgument = Annotated[Words, argument("[TEAM] DATASET", "Rows in JSON Lines, JSON, CSV, TSV, Parquet or xlsx.")]
ScoreOption = Annotated[Word, flag("--score NAME", "Which score, if there are several.")]
PlayerOption = Annotated[Word, flag("--user MODULE:NAME", "An Agent or a function that plays the user.")]
EnvironmentOption = Annotated[
    Word, flag("--environment MODULE:NAME", "A function of the row that makes what an item's tools share.")
]
RetryFailedOption = Annotated[bool, flag("--retry-failed", "Also run again the items that failed.")]


@dataclass
class RowOptions(OptionGroup):
    """How a data set's rows are read and run."""

    input: Annotated[Word, flag("--input COLUMN", "The question's column. By default input.")] = None
    target: Annotated[Word, flag("--target COLUMN", "The right answer's column. By default target.")] = None
    id: Annotated[Word, flag("--id COLUMN", "The rows' ids. By default a row is known by its content.")] = None
    encoding: Annotated[Word, flag("--encoding NAME", "The data set's, if it is not Unicode.")] = None
    repeats: Annotated[int | None, flag("--repeats N", "Runs for each row. By default 1.", min=1)] = None
    reuse: Annotated[Words, flag("--reuse EVAL", "Take its replies to identical requests. Repeatable.")] = None
    reuse_all: Annotated[bool, flag("--reuse-all", "Reuse every evaluation in the database.")] = False
    user: PlayerOption = None
    max_turns: Annotated[int | None, flag("--max-turns N", "The most turns of each conversation.", min=1)] = None
    stop_on: Annotated[Word, flag("--stop-on TEXT", "End a conversation when the user writes this.")] = None
    environment: EnvironmentOption = None
    permission: PermissionOption = None

    def keywords(self, work: Work) -> dict[str, Any]:
        if self.reuse and self.reuse_all:
            raise UsageError("Pass --reuse or --reuse-all, and not both.")
        values = asdict(self)
        values["permissions"] = values.pop("permission")
        values["reuse"] = values.pop("reuse_all") or self.reuse
        return with_imports(work, {"target": "target"} | given(values))


@dataclass
class BatchOptions(OptionGroup):
    concurrency: Annotated[int | None, flag("--concurrency N", "Runs at once. By default 50.", min=1)] = None
    budget: Annotated[Words, flag("--budget NAME=VALUE", "A limit on all runs together, as in max_cost=5.")] = None
    accept_changes: Annotated[bool, flag("--accept-changes", "Go on although the team changed.")] = False

    def keywords(self, work: Work) -> dict[str, Any]:
        return given(asdict(self) | {"budget": options.limits("--budget", self.budget), "progress": _progress(work)})


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def with_imports(work: Work, values: dict[str, Any]) -> dict[str, Any]:
    return values | {each: import_object(values[each], work.target.folder) for each in IMPORTED if each in values}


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
