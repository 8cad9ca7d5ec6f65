"""One pass over an evaluation: run each item that has no answer, and score it."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from teamtape.engine.spec import SpecTree
from teamtape.evaluation.options import CONCURRENCY, BatchOptions, budget_of, chosen_limits, whole_number
from teamtape.evaluation.progress import Progress, Watcher, shown
from teamtape.evaluation.scorers import Scorer
from teamtape.evaluation.scoring import score_from_tape, score_item
from teamtape.evaluation.wording import caveats
from teamtape.evaluation.workers import pages_of, work_through
from teamtape.models.base import Model
from teamtape.schema.errors import ConfigurationError, RunNotFoundError
from teamtape.schema.events import Resolution, RunStatus
from teamtape.schema.limits import Caps
from teamtape.schema.messages import Command, Regenerate, Resume, Start
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import BUDGET, FATAL, NO_SOURCE, PAUSED, EvaluationInfo, Item
from teamtape.team import calls
from teamtape.team.connection import current_client
from teamtape.team.runnable import Runnable
from teamtape.team.specs import check_prices
from teamtape.tools import call_user, to_json

logger = logging.getLogger("teamtape")

Earlier = tuple[str, str, str | None]
"""The same item in the evaluation that this one draws on: its run's id, its session's id, and why it failed."""
_RETRY = Resolution(decision="confirmed", note="The evaluation has on_unknown_outcome='retry'.")


@dataclass(kw_only=True)
class Task:
    """What a pass does for each item."""

    team: Runnable[Any]
    tree: SpecTree
    scorers: Mapping[str, Scorer]
    command: Callable[[Item, Earlier | None, dict[str, Any]], Start | Regenerate | None]
    """Given the fields that all commands share. None if there is nothing to do it from."""
    dependencies: Callable[[Item], Mapping[str, Any]] | None = None
    earlier_key: str | None = None
    model: Model | None = None
    retry_unknown: bool = False


class Batch:
    def __init__(self, task: Task, options: BatchOptions) -> None:
        self._task, self._db = task, task.team.db
        self._concurrency = whole_number("concurrency", options.get("concurrency", CONCURRENCY))
        self._budget, self.limits = budget_of(options), chosen_limits("limits", options.get("limits"))
        self._retry_failed, self._show = options.get("retry_failed", False), options.get("progress")
        if not (self._show is None or isinstance(self._show, bool) or callable(self._show)):
            raise ConfigurationError(f"progress={self._show!r} must be True, False or a function.")
        if "max_cost" in self._budget | self.limits:
            check_prices(task.tree, task.model)
        _warn_of_loose_limits(self.limits, task.tree)
        self._halted: str | None = None

    async def run(self, name: str, resumed: bool) -> EvaluationInfo:
        info = await self._read(name)
        if resumed:
            await score_from_tape(
                self._db, info.key, self._task.scorers, partial(calls.typed, self._task.team), self._concurrency
            )
        if info.halted:
            await evaluations.set_halted(self._db, info.key, None)
        if info.failed:
            await current_client()  # Starting Ray is no part of the rate.
            with shown(progress := Progress.of(info), self._show) as watcher:
                await self._work_through(info, resumed, progress, watcher)
        if self._halted:
            await evaluations.set_halted(self._db, info.key, self._halted)
        info = await self._read(name)
        warn_about(info)
        return info

    async def _read(self, name: str) -> EvaluationInfo:
        info = await evaluations.read_evaluation(self._db, name)
        assert info is not None
        return info

    async def _work_through(self, info: EvaluationInfo, resumed: bool, progress: Progress, watcher: Watcher) -> None:
        async def work(job: tuple[Item, Start | Regenerate | None]) -> Item:
            before, command = job
            if command is None:
                item = before.model_copy(update={"cause": NO_SOURCE, "error": "Its source has no answer."})
            else:
                item = await self._outcome(before, command, resumed)
            progress.replace(before, item)
            watcher(progress)
            return item

        await work_through(self._db, info.key, self._jobs(info), work, self._concurrency)

    async def _jobs(self, info: EvaluationInfo) -> AsyncIterator[tuple[Item, Start | Regenerate | None]]:
        task = self._task
        shared = {"batch": info.name, "batch_limits": self._budget, "limits": self.limits}
        async for page in pages_of(self._db, info.key, "failed"):
            earlier = {}
            if task.earlier_key:
                earlier = await evaluations.read_runs_of(self._db, task.earlier_key, (item.id for item in page))
            for item in page:
                if self._halted:
                    return
                # The same in every process, so that a later pass joins this run and does not start another.
                run_id = f"eval-{info.key}-{item.position:06}-{item.repeat}"
                yield item, task.command(item, earlier.get((item.id, item.repeat)), shared | {"run_id": run_id})

    async def _outcome(self, before: Item, command: Start | Regenerate, resumed: bool) -> Item:
        task = self._task
        dependencies = await call_user(task.dependencies, before) if task.dependencies else None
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
        return item if item.cause else await score_item(item, run, task.scorers)

    async def _send(self, command: Command, dependencies: Mapping[str, Any] | None) -> RunOutput:
        task = self._task
        call = calls.prepare(task.team, command, task.tree, dependencies, task.model)
        call.cancel_if_left = False
        run: RunOutput = await calls.carry_out(task.team, call, warn=False)
        return run

    def _going_on(self, command: Start | Regenerate, run: RunOutput) -> Resume | None:
        """A repeated command returns an ended run as it is. This restarts those that should not stay ended."""
        cause = _cause_of(run)
        unknown = [each for each in run.requirements if each.kind == "unknown_outcome" and self._task.retry_unknown]
        settled = run.is_paused and not run.requirements
        if not (cause in (BUDGET, FATAL) or unknown or settled or (self._retry_failed and _broke(run))):
            return None
        return Resume(
            **command.model_dump(include={"run_id", "session_id", "limits", "batch", "batch_limits", "model"}),
            resolutions={each.id: _RETRY for each in unknown},
        )


def _warn_of_loose_limits(limits: Caps, tree: SpecTree) -> None:
    caps = tree.spec.limits.caps()
    for name, value in limits.items():
        if (cap := caps.get(name)) is not None and value > cap:
            logger.warning("limits= only tightens, so %s stays at the team's %g.", name, cap, extra=calls.IN_OUTPUT)


def _cause_of(run: RunOutput) -> str | None:
    if run.status in (RunStatus.completed, RunStatus.regenerated):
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
    answers = [step for step in run.steps if step.kind != "stop"]
    return run.stop_reason == "error" or (run.stop_reason == "aborted" and bool(answers and answers[-1].error))


def _members(run: RunOutput) -> list[RunOutput]:
    return [*run.member_responses, *run.supervisor_responses] if isinstance(run, TeamRunOutput) else []


def _failed_in(run: RunOutput) -> set[str]:
    members = _members(run)
    return {member.name for member in members if member.error is not None}.union(*map(_failed_in, members))


def warn_about(info: EvaluationInfo) -> None:
    if failed := info.failed - info.unfinished:
        logger.warning(
            "In %s, %d of %d items have no answer: %s",
            info.name,
            failed,
            info.total,
            info.failures,
            extra=calls.IN_OUTPUT,
        )
    for caveat in caveats(info):
        logger.warning("%s", caveat, extra=calls.IN_OUTPUT)
