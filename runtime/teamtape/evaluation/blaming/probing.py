"""Running the probes of an evaluation's wrong items. Each is a fork of the item's run, in a session of its own."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns, family
from teamtape.core.reuse import corrected
from teamtape.core.state import RunState, StepState
from teamtape.core.structured import Mismatch
from teamtape.core.targets import steps_below
from teamtape.evaluation.batches.dataset import DatasetBatch
from teamtape.evaluation.batches.items import total_of
from teamtape.evaluation.batches.runner import Runner
from teamtape.evaluation.batches.scores import score_item
from teamtape.evaluation.blaming.evidence import Evidence
from teamtape.evaluation.blaming.report import BlamedItem
from teamtape.evaluation.datasets.cases import mapping_in
from teamtape.evaluation.datasets.rows import Row
from teamtape.schema.base import digest
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import Change
from teamtape.schema.outputs import Metrics
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import BUDGET, FATAL, HELD_UP, PAUSED, UNFINISHED, Item
from teamtape.tools import call_user, to_json

_ADVICE = "Mark a tool that only reads as idempotent, or allow writes."


class _Halted(Exception):
    pass


class _Skipped(Exception):
    pass


@dataclass
class Prober:
    batch: DatasetBatch
    runner: Runner
    score: str
    threshold: float
    samples: int
    fix: Callable[..., Any] | None
    dependencies: Callable[[Any], Any] | None
    has_environment: bool

    def __post_init__(self) -> None:
        self._began = time.time()
        self.spent = Metrics()
        self.others: dict[str, Metrics] = {}
        self.members: dict[str, None] = {}

    async def examine(self, item: Item, found: BlamedItem) -> None:
        """The earliest step at fault is the cause. A later one may only be able to make up for it."""
        turns = await evaluations.read_replays(self.runner.db, [*item.earlier_run_ids, item.run_id])
        if None in turns:
            found.evidence.append(Evidence("", "", 1, finding="skipped", note="Its run has been deleted."))
        replays = [] if None in turns else [each for each in turns if each]
        if replays and replays[0].top.terms.dependencies and self.dependencies is None:
            raise ConfigurationError(
                "Dependencies are never stored, so pass dependencies= again, as a function of the row."
            )
        steps = list(_steps_of(replays))
        self.members |= dict.fromkeys(evidence.member for evidence, *_ in steps)
        for evidence, path, run, step in steps:
            found.evidence.append(evidence)
            try:
                await self._try(item, replays, evidence, path, run, step)
            except _Skipped as skipped:
                evidence.finding, evidence.note = "skipped", str(skipped)
            except _Halted:
                return
            if evidence.finding == "at fault":
                found.member, found.step, found.turn, found.run_id = (
                    evidence.member,
                    evidence.step,
                    evidence.turn,
                    evidence.run_id,
                )
                break
        found.finished = True

    async def _try(
        self,
        item: Item,
        replays: list[ReplayedRuns],
        evidence: Evidence,
        path: tuple[int, ...],
        run: RunState,
        step: StepState,
    ) -> None:
        change = Change(steps=path, other_model=self.batch.player.step_model is not None, name=f"step {evidence.step}")
        if self.fix:
            output = to_json(await call_user(self.fix, step.public(run.run_id), Row(item.row, item.position)))
            if output is None or (step.result and output == step.result.output):
                evidence.finding, evidence.note = "not tried", "fix had nothing to correct"
                return
            try:
                corrected(run, step.plan, output)
            except Mismatch as mismatch:
                raise ValueError(
                    f"The correction of {evidence.member} does not have the form asked of it: {mismatch}."
                ) from None
            change = change.model_copy(update={"kind": "correct", "output": output})
        probe = functools.partial(self._probe, item, replays[: evidence.turn])
        while (move := evidence.next_move(self.samples)) in ("probe", "control"):
            if move == "probe":
                cure = await probe(change, evidence.probes)
                evidence.probes, evidence.cures = evidence.probes + 1, evidence.cures + (cure is not None)
                evidence.run_id = evidence.run_id or cure
            else:
                cure = await probe(Change(steps=path, kind="keep"), evidence.controls)
                evidence.controls, evidence.control_cures = (
                    evidence.controls + 1,
                    evidence.control_cures + (cure is not None),
                )
        evidence.finding = move

    async def _probe(self, item: Item, turns: list[ReplayedRuns], change: Change, number: int) -> str | None:
        """The id of its run, if that is right. The same probe has the same id, so a later call joins it."""
        if self.runner.halted:
            raise _Halted
        basis: list[dict[str, Any]] = [{"base": turn.top.run_id, "keeps_failures": True} for turn in turns]
        for fields, turn in zip(basis[1:], turns[1:], strict=True):
            fields["input"] = turn.top.started.input
        # An environment has to be brought to where it was, so there every tool runs again.
        basis[-1] |= {"probe": change, "keeps_results": not self.has_environment and len(turns) == 1}
        row = Row(item.row, item.position)
        dependencies = (
            await call_user(mapping_in, row, "dependencies", self.dependencies) if self.dependencies else None
        )
        blank = item.model_copy(update={"cause": UNFINISHED, "judge_run_ids": []})
        for attempt in itertools.count():
            first_id = f"{self.runner.run_id(item)}-{digest(len(turns), change.model_dump(), number, attempt)[:10]}"
            played, runs, users = await self.batch.play_from(self.runner, blank, first_id, basis, dependencies)
            self.spent = total_of([self.spent, played.metrics]) if runs else self.spent
            self.others |= {each.run_id: each.metrics for each in users}
            if (failure := await self._model_failure(played)) is None:
                break
            # That says nothing about the step. Each call of `blame` tries once more.
            if (runs[0].created_at or 0) >= self._began:
                raise _Skipped(f"A model failed: {failure}")
        if played.cause in (BUDGET, FATAL):
            raise _Halted
        if played.cause in ("blocked", PAUSED, *HELD_UP):
            await self.batch.abandon(played.session_id or first_id)
            raise _Skipped(f"{played.error} {_ADVICE}" if (played.error or "").endswith("may write.") else played.error)
        if played.cause:
            return None
        # Even an answer that is the same is judged afresh, or one slip of a judge's would never cure in a control.
        _, scores, judges = await score_item(self.runner, played, runs, self.batch.scorers, first_id)
        self.others |= {each.run_id: each.metrics for each in judges}
        [given] = scores.values()
        if not given:
            raise _Halted
        if given[0].error:
            raise _Skipped(f"The scorer failed: {given[0].error}")
        value = next((each.value for each in given if each.scorer == self.score), None)
        return runs[len(turns) - 1].run_id if value is not None and value >= self.threshold else None

    async def _model_failure(self, played: Item) -> str | None:
        """Of a call that the probe made itself, and not one that it kept from its source."""
        if played.cause in HELD_UP or not (played.run_id and (played.cause or played.failed_members)):
            return None
        for replay in filter(None, await evaluations.read_replays(self.runner.db, [played.run_id])):
            own = (run for run in family(replay, replay.top) if split_id(run.run_id)[0] == played.run_id)
            failed = (step.result.error for run in own for step in run.steps if step.attempts and step.result)
            return next(filter(None, failed), None)
        return None


def _steps_of(turns: list[ReplayedRuns]) -> Iterator[tuple[Evidence, tuple[int, ...], RunState, StepState]]:
    for number, replay in enumerate(turns, 1):
        for path, run, step, member in steps_below(replay, replay.top):
            name = path[0] if len(path) == 1 else "/".join(map(str, path))
            yield Evidence(member, name, number), path, run, step
