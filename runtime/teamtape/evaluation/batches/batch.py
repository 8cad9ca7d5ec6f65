"""One pass over an evaluation: store its rows, run each item that has no answer, and score it."""

import copy
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from teamtape.engine.spec import SpecTree
from teamtape.evaluation.batches import CONCURRENCY, BatchOptions, budget_of, chosen_limits
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.batches.resuming import create_or_resume, setup_of
from teamtape.evaluation.batches.workers import score_from_tape, score_item, work_through
from teamtape.evaluation.datasets.cases import Cases, mapping_in
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.report import Progress, caveats, shown
from teamtape.evaluation.scoring import Scorer
from teamtape.models.base import Model
from teamtape.schema.base import valid_text
from teamtape.schema.errors import (
    Advice,
    ConfigurationError,
    RunNotFoundError,
    bad_value,
    check_count,
    check_id,
    check_type,
    logger,
)
from teamtape.schema.events import ANSWERED, Resolution, RunStatus
from teamtape.schema.limits import looser
from teamtape.schema.messages import Command, Regenerate, Resume, Start
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import BUDGET, FATAL, NO_SOURCE, PAUSED, EvaluationInfo, Heading, Item
from teamtape.team import calls
from teamtape.team.connection import current_client
from teamtape.team.runnable import Runnable
from teamtape.team.specs import check_prices
from teamtape.tools import call_user, to_json

Earlier = tuple[str, str, str | None]
"""The same item in the evaluation that this one draws on: its run's id, its session's id, and why it failed."""
_RETRY = Resolution(decision="confirmed", note="The evaluation has on_unknown_outcome='retry'.")


class Batch(ABC):
    """Making one checks its arguments, and stores nothing. A subclass says which command each item is sent."""

    source: EvaluationInfo | None = None
    """The evaluation that it reuses or regenerates."""
    dependencies: Callable[[Item], Mapping[str, Any]] | None = None
    retry_unknown = False
    model: Model | None = None

    def __init__(
        self, name: str, team: Runnable[Any], tree: SpecTree, scorers: dict[str, Scorer], options: BatchOptions
    ) -> None:
        check_id(name="" if name is None else name)
        self.name, self.team, self.db, self.scorers = name, team, team.db, scorers
        self._tree, self._options = tree, options
        self._concurrency = check_count("concurrency", options.get("concurrency", CONCURRENCY))
        self._budget, self._limits = budget_of(options), chosen_limits("limits", options.get("limits"))
        if not (isinstance(show := options.get("progress"), bool | None) or callable(show)):
            raise bad_value("progress", show, "True, False or a function")
        if "max_cost" in self._budget | self._limits:
            check_prices(tree, self.model)
        for each in looser(caps := tree.spec.limits.caps(), self._limits):
            message = "limits= only tightens, so %s stays at the team's %g."
            logger.warning(message, each, caps[each], extra=calls.IN_OUTPUT)
        self.terms: dict[str, Any] = {"limits": self._limits}
        """The arguments that shape the answers, and so must stay the same for the evaluation to go on."""
        self._halted: str | None = None

    @abstractmethod
    def command(self, item: Item, earlier: Earlier | None, shared: dict[str, Any]) -> Start | Regenerate | None:
        """`shared` holds the fields that all commands have. None if there is nothing to do it from."""

    async def run(self, cases: Cases, **fields: Any) -> EvaluationInfo:
        """`fields` are those of its `Heading` that depend on the kind of batch."""
        setup, scorers, now = setup_of(self._tree, self.terms), stable_fingerprints(self.scorers), time.time()
        fields |= {"key": secrets.token_hex(6), "created_at": now, "updated_at": now}
        heading = Heading(name=self.name, team=self.team.name, setup=setup, scorers=scorers, **fields)
        accept_changes = self._options.get("accept_changes", False)
        resumed = await create_or_resume(self.db, heading, cases, self._tree, accept_changes)
        info = await self._read()
        if resumed:
            await score_from_tape(self.db, info.key, self.scorers, partial(calls.typed, self.team), self._concurrency)
        if info.halted:
            await evaluations.set_halted(self.db, info.key, None)
        if info.failed:
            await self._run_unanswered(info, resumed)
        if self._halted:
            await evaluations.set_halted(self.db, info.key, self._halted)
        _warn_about(info := await self._read())
        return info

    async def _read(self) -> EvaluationInfo:
        info = await evaluations.read_evaluation(self.db, self.name)
        assert info is not None
        return info

    async def _run_unanswered(self, info: EvaluationInfo, resumed: bool) -> None:
        async def work(before: Item, command: Start | Regenerate | None) -> Item:
            if command is None:
                item = before.model_copy(update={"cause": NO_SOURCE, "error": "Its source has no answer."})
            else:
                item = await self._outcome(before, command, resumed)
            progress.replace(before, item)
            watcher(progress)
            return item

        await current_client()  # Starting Ray is no part of the rate.
        with shown(progress := Progress.of(info), self._options.get("progress")) as watcher:
            await work_through(self.db, info.key, self._jobs(info.key), work, self._concurrency)

    async def _jobs(self, key: str) -> AsyncIterator[tuple[Item, Start | Regenerate | None]]:
        shared = {"batch": self.name, "batch_limits": self._budget, "limits": self._limits}
        async for page in evaluations.pages_of(self.db, key, "failed"):
            ids = (item.id for item in page)
            earlier = await evaluations.read_runs_of(self.db, self.source.key, ids) if self.source else {}
            for item in page:
                if self._halted:
                    return
                # The same in every process, so that a later pass joins this run and does not start another.
                run_id = f"eval-{key}-{item.position:06}-{item.repeat}"
                yield item, self.command(item, earlier.get((item.id, item.repeat)), shared | {"run_id": run_id})

    async def _outcome(self, before: Item, command: Start | Regenerate, resumed: bool) -> Item:
        dependencies = await call_user(self.dependencies, before) if self.dependencies else None
        try:
            run = await self._send(command, dependencies)
            if resumed and not self._halted and (again := self._going_on(command, run)):
                run = await self._send(again, dependencies)
        except ConfigurationError:
            raise
        except (RunNotFoundError, ValueError) as refusal:  # Only this item is at fault, as when its run was deleted.
            return before.model_copy(update={"status": RunStatus.error, "cause": "error", "error": str(refusal)})
        item = before.model_copy(update=_outcome_of(run))
        if item.cause in (BUDGET, FATAL):
            self._halted = self._halted or run.error
        return item if item.cause else await score_item(item, run, self.scorers)

    async def _send(self, command: Command, dependencies: Mapping[str, Any] | None) -> RunOutput:
        call = calls.prepare(self.team, command, self._tree, dependencies, self.model)
        call.cancel_if_left = False
        run: RunOutput = await calls.carry_out(self.team, call, warn=False)
        return run

    def _going_on(self, command: Start | Regenerate, run: RunOutput) -> Resume | None:
        """A repeated command returns an ended run as it is. This restarts those that should not stay ended."""
        unknown = [each for each in run.requirements if each.kind == "unknown_outcome" and self.retry_unknown]
        settled = run.is_paused and not run.requirements
        retried = self._options.get("retry_failed") and _broke(run)
        if not (_cause_of(run) in (BUDGET, FATAL) or unknown or settled or retried):
            return None
        return Resume(
            **command.model_dump(include={"run_id", "session_id", "limits", "batch", "batch_limits", "model"}),
            resolutions={each.id: _RETRY for each in unknown},
        )


def copy_of(team: Runnable[Any], db: Db | None) -> Runnable[Any]:
    """Its definition is worked out afresh, and its attributes can be set."""
    if not isinstance(team, Runnable):
        raise ConfigurationError(f"An evaluation needs a Team or an Agent, and this is a {type(team).__name__}.")
    check_type("db", db, Db, "a database, such as SqliteDb(db_file=...)")
    own = copy.copy(team)
    own.db = db or team.db
    return own


def _cause_of(run: RunOutput) -> str | None:
    if run.status in ANSWERED:
        return None
    if run.fatal:
        return FATAL
    if run.batch_budget_spent:
        return BUDGET
    return PAUSED if run.is_paused else run.stop_reason or "error"


def _outcome_of(run: RunOutput) -> dict[str, Any]:
    waits = "; ".join(f"{each.tool_name} waits for a person ({each.kind})" for each in run.requirements)
    return {
        "run_id": run.run_id,
        "session_id": run.session_id,
        "status": RunStatus.completed if run.status is RunStatus.regenerated else run.status,
        "cause": _cause_of(run),
        "error": run.error or waits or None,
        "content": to_json(run.content, lenient=True),
        "metrics": run.metrics,
        "reused_members": sorted({member.name for member in _members(run) if member.parent_run_id != run.run_id}),
        "failed_members": sorted(_failed_in(run)),
    }


def _broke(run: RunOutput) -> bool:
    """Whether a fault ended it. A team that chose to give up gets no second try, which would raise its score."""
    answers = [step for step in run.steps if step.kind in ("ask", "refuse")]
    return run.stop_reason == "error" or (run.stop_reason == "aborted" and bool(answers and answers[-1].error))


def _members(run: RunOutput) -> list[RunOutput]:
    return [*run.member_responses, *run.supervisor_responses] if isinstance(run, TeamRunOutput) else []


def _failed_in(run: RunOutput) -> set[str]:
    members = _members(run)
    return {member.name for member in members if member.error is not None}.union(*map(_failed_in, members))


def _warn_about(info: EvaluationInfo) -> None:
    failed = info.failed - info.unfinished
    unanswered = [f"In {info.name}, {failed} of {info.total} items have no answer: {info.failures}"] if failed else []
    for warning in (*unanswered, *caveats(info)):
        logger.warning("%s", warning, extra=calls.IN_OUTPUT)


class RegenerationBatch(Batch):
    """A new evaluation from another's runs, in which only the summaries are written again."""

    source: EvaluationInfo

    def __init__(
        self,
        db: Db,
        source: EvaluationInfo,
        name: str,
        instructions: str | None,
        model: Model | None,
        options: BatchOptions,
        team: Runnable[Any] | None,
        scorers: dict[str, Scorer] | None,
        dependencies: Callable[[Any], Any] | None,
    ) -> None:
        check_type("additional_instructions", instructions, str, "text")
        check_type("model", model, Model, "a model, such as OpenAIChat(id=...)")
        if team is None:
            raise ConfigurationError(f"{source.name!r} was loaded without its team. Pass team= to regenerate.")
        if scorers is None and source.scores:
            raise ConfigurationError(f"Scorers are not stored. Pass scorers= again: {', '.join(source.scores)}.")
        if (team := copy_of(team, db)).name != source.team:
            raise ConfigurationError(f"{source.name!r} is an evaluation of {source.team!r}, not of {team.name!r}.")
        tree = calls.spec_tree(team, protocol := source.setup["terms"]["protocol"])
        if not (model or tree.spec.model):
            advice = Advice("Pass model=.", "Pass --model.")
            raise ConfigurationError(f"{team.name} has no model to write the answers again.", advice=advice)
        if dependencies and not callable(dependencies):
            raise ConfigurationError("Dependencies are never stored, so regenerate takes a function of the row.")
        self.source, self._instructions, self.model = source, instructions, model
        super().__init__(name, team, tree, scorers or {}, options)
        if dependencies:
            self.dependencies = lambda item: mapping_in(Row(item.row, item.position), "dependencies", dependencies)
        writer = model and f"{model.id} ({stable_fingerprints({0: model})[0][:6]})"
        self.terms |= {"protocol": protocol, "additional_instructions": instructions, "model": writer}

    def command(self, item: Item, earlier: Earlier | None, shared: dict[str, Any]) -> Regenerate | None:
        if earlier is None or earlier[2] is not None:
            return None
        return Regenerate(
            source=earlier[0],
            session_id=earlier[1],
            steering=valid_text(self._instructions or "") or None,
            model=self.model.id if self.model else None,
            replace=False,
            **shared,
        )

    async def regenerate(self, ids: Iterable[Any] | None) -> EvaluationInfo:
        if isinstance(ids, str) or not isinstance(ids or (), Iterable):
            raise ConfigurationError(f"ids must be a list of items' ids, and is a {type(ids).__name__}.")
        wanted = None if ids is None else set(map(str, ids))
        with closing(Cases()) as cases:
            async for case in evaluations.stored_cases(self.db, self.source.key):
                if wanted is None or case.id in wanted:
                    cases.add(case)
            if missing := sorted(id for id in wanted or () if cases.find(id) is None):
                raise ConfigurationError(f"{self.source.name!r} has no item with the id {missing[0]!r}.")
            if not cases.count:
                raise ConfigurationError("There is nothing to regenerate: ids is empty.")
            return await self.run(cases, repeats=self.source.repeats, regenerated_from=self.source.name)
