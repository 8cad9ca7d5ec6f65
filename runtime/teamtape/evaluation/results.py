"""An evaluation as its caller holds it. Reading one needs neither the engine nor Ray."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from teamtape.blocking import at_home, blocking, each, wait
from teamtape.evaluation.batches import CONCURRENCY, BatchOptions, budget_of
from teamtape.evaluation.report import report
from teamtape.schema.base import as_text
from teamtape.schema.chat import Message
from teamtape.schema.errors import ConfigurationError, TeamtapeError, check_count, check_id, nearest, refuse_unknown
from teamtape.schema.outputs import Metrics, RunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item, ScoreSummary

if TYPE_CHECKING:
    import pandas

    from teamtape.evaluation.scoring import Scorer, Scorers
    from teamtape.models.base import Model
    from teamtape.schema.limits import Limits
    from teamtape.team.runnable import Runnable


class EvaluationNotFoundError(TeamtapeError, LookupError):
    """The database has no evaluation of that name."""


@dataclass(frozen=True)
class UserCode:
    """The code behind an evaluation. It is never stored, so a loaded evaluation has none."""

    team: "Runnable[Any] | None" = None
    scorers: "dict[str, Scorer] | None" = None
    dependencies: Callable[[Any], Any] | None = None


class Items(Sequence[Item]):
    """An evaluation's items, in the order of its rows. They are read from the database as they are needed."""

    def __init__(self, db: Db, info: EvaluationInfo) -> None:
        self._db, self._info = db, info

    def __len__(self) -> int:
        return self._info.total

    def __iter__(self) -> Iterator[Item]:
        return (item for page in each(evaluations.pages_of(self._db, self._info.key)) for item in page)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if not isinstance(index, slice):
            if not -len(self) <= index < len(self):
                raise IndexError(f"{self._info.name} has {len(self):,} items, so there is none at {index}.")
            return self[index : index + 1 or None][0]
        if not (wanted := range(len(self))[index]):
            return []
        first, last = sorted((wanted[0], wanted[-1]))
        found = wait(evaluations.read_items(self._db, self._info.key, offset=first, limit=last - first + 1))
        return found[:: wanted.step]

    def __repr__(self) -> str:
        return f"<{len(self):,} items of {self._info.name!r}>"


class Evaluation:
    """A team's scores and spend on a data set, as they stood when it was returned or loaded. Print it for a report."""

    def __init__(
        self, db: Db, info: EvaluationInfo, makings: UserCode | None = None, options: dict[str, Any] | None = None
    ) -> None:
        self.db, self.info = db, info
        self._code, self._options = makings or UserCode(), options or {}

    def __fingerprint_state__(self) -> dict[str, Any]:
        """The attributes as stored fingerprints know them, where a tool or a scorer holds an evaluation."""
        return {"db": self.db, "info": self.info, "_makings": self._code}

    @property
    def name(self) -> str:
        """Its name in its database."""
        return self.info.name

    @property
    def scores(self) -> dict[str, ScoreSummary]:
        """By the score's name: the mean over rows, its standard error, pass@k and pass^k."""
        return self.info.scores

    @property
    def total(self) -> int:
        """The number of items: rows times repeats."""
        return self.info.total

    @property
    def failed(self) -> int:
        """The number of items without an answer. Each counts as wrong."""
        return self.info.failed

    @property
    def failures(self) -> dict[str, int]:
        """The number of items without an answer, for each cause."""
        return self.info.failures

    @property
    def complete(self) -> bool:
        """Whether every item has ended and been judged. If not, the same call again goes on."""
        return not (self.info.unfinished or self.info.halted)

    @property
    def halted(self) -> str | None:
        """Why it gave up early: its budget, or a model that needs a person, as after a spent quota."""
        return self.info.halted

    @property
    def metrics(self) -> Metrics:
        """What the team's runs spent. `metrics.reused` is what they saved."""
        return self.info.metrics

    @property
    def judge_metrics(self) -> Metrics:
        """What its judges spent."""
        return self.info.judge_metrics

    @property
    def user_metrics(self) -> Metrics:
        """What the agent that played the user spent."""
        return self.info.user_metrics

    @property
    def items(self) -> Items:
        """One for each repeat of each row, read from the database as they are needed."""
        return Items(self.db, self.info)

    def __str__(self) -> str:
        return report(self.info)

    def __repr__(self) -> str:
        scores = "".join(f", {name} {score}" for name, score in self.scores.items())
        return f"<Evaluation {self.name!r}: {self.total:,} items, {self.failed:,} failed{scores}>"

    def get_run(self, item: Item) -> RunOutput | None:
        """The item's run with its transcript and its members' runs, or None if it has none."""
        [run] = wait(evaluations.read_outputs(self.db, [item.run_id]))
        return self._typed(run) if run else None

    def get_messages(self, item: Item) -> list[Message]:
        """The item's whole conversation, with the team's own calls and their results."""
        runs = wait(evaluations.read_outputs(self.db, [*item.earlier_run_ids, item.run_id]))
        return conversation_of([run for run in runs if run])

    def by(self, column: str) -> dict[Any, dict[str, ScoreSummary]]:
        """The scores of the rows with each value of a column. Rows that lack the column are under None."""
        from teamtape.evaluation.datasets.rows import Row

        seen: dict[str, None] = {}
        has_column = False

        def value_of(data: dict[str, Any]) -> Any:
            nonlocal has_column
            row = Row(data, 0)
            seen.update(dict.fromkeys(data))
            has_column |= column in row
            return as_text(value) if isinstance(value := row.get(column), list | dict) else value

        groups = wait(evaluations.read_scores_by(self.db, self.info, value_of))
        if not has_column:
            raise ConfigurationError(f"No row of {self.name!r} has a column {column!r}. {nearest(column, seen)}")
        return groups

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each item, with the columns of the CSV export, and the data set's own. Needs `teamtape[data]`."""
        from teamtape.evaluation.export import to_frame

        return to_frame(self.items, list(self.scores))

    def _typed(self, run: RunOutput) -> RunOutput:
        if self._code.team:
            from teamtape.team.calls import typed

            typed(self._code.team, run)
        return run

    async def arescore(
        self, scorers: "Scorers", *, concurrency: int = CONCURRENCY, budget: "Limits | Mapping[str, Any] | None" = None
    ) -> Self:
        """Score the recorded answers again, with no team call. Scores under other names stay.

        `budget` holds judges back. As in `evaluate`, it counts all that the evaluation has spent.
        """
        from teamtape.evaluation.batches.fingerprints import stable_fingerprints
        from teamtape.evaluation.batches.runner import Runner
        from teamtape.evaluation.batches.scores import score_from_tape
        from teamtape.evaluation.scoring import by_name
        from teamtape.schema.messages import Reuse

        named, caps = by_name(scorers), budget_of({"budget": budget})
        check_count("concurrency", concurrency)
        await evaluations.revise(self.db, self.info.key, scorers=stable_fingerprints(named))
        info = await info_or_raise(self.db, self.name)
        runner = await Runner.of(
            self.db, info, caps, Reuse(**sources) if (sources := info.setup.get("sources")) else None
        )
        await at_home(score_from_tape(runner, named, self._typed, concurrency))
        if runner.halted or not info.unfinished:
            await evaluations.set_halted(self.db, info.key, runner.halted)
        self.info = await info_or_raise(self.db, self.name)
        self._code = replace(self._code, scorers=(self._code.scorers or {}) | named)
        return self

    async def aregenerate(
        self,
        *,
        name: str,
        additional_instructions: str | None = None,
        model: "Model | None" = None,
        ids: Iterable[Any] | None = None,
        team: "Runnable[Any] | None" = None,
        scorers: "Scorers | None" = None,
        dependencies: Callable[[Any], Any] | None = None,
        **options: Unpack[BatchOptions],
    ) -> "Evaluation":
        """A new evaluation in which only the summaries are redone: one model call an item. This one is unchanged.

        `team`, `scorers` and `dependencies` default to those that made this one, in the process that did.
        """
        from teamtape.evaluation.batches.regenerating import RegenerationBatch
        from teamtape.evaluation.scoring import by_name

        own = ["name", "additional_instructions", "model", "ids", "team", "scorers", "dependencies"]
        refuse_unknown("regenerate", options, [*own, *BatchOptions.__annotations__])
        named = self._code.scorers if scorers is None else by_name(scorers)
        code = UserCode(team or self._code.team, named, dependencies or self._code.dependencies)
        source = await info_or_raise(self.db, self.name)
        batch = RegenerationBatch(self.db, source, name, additional_instructions, model, options, **vars(code))
        return Evaluation(self.db, await at_home(batch.regenerate(ids)), code)

    rescore = blocking(arescore)
    regenerate = blocking(aregenerate)

    def export(self, path: str | os.PathLike[str]) -> int:
        """Write a line for each item, to a `.jsonl` or a `.csv` file. Returns how many."""
        from teamtape.evaluation.export import export

        return export(path, self.items, list(self.scores))


def conversation_of(turns: Sequence[RunOutput]) -> list[Message]:
    return [message for turn in turns for message in turn.messages if message.role != "system"]


async def info_or_raise(db: Db, name: str) -> EvaluationInfo:
    if info := await evaluations.read_evaluation(db, name):
        return info
    advice = nearest(name, await evaluations.read_names(db))
    raise EvaluationNotFoundError(f"There is no evaluation {name!r} in {db!r}. {advice}")


def load_evaluation(name: str, db: Db, *, team: "Runnable[Any] | None" = None) -> Evaluation:
    """Open a stored evaluation, finished or not. With `team`, scorers get structured answers as instances."""
    check_id(name="" if name is None else name)
    if not isinstance(db, Db):
        raise ConfigurationError(f"db must be a database, such as SqliteDb(db_file=...), and is {db!r}.")
    return Evaluation(db, wait(info_or_raise(db, name)), UserCode(team))
