"""One pass over an evaluation: store its rows, score its answers again, and run each item that has none."""

import copy
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

from teamtape.evaluation.batches import CONCURRENCY, BatchOptions, budget_of, chosen_limits
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.batches.items import Played
from teamtape.evaluation.batches.resuming import Definition, create_or_resume, note_state
from teamtape.evaluation.batches.runner import Player, Runner
from teamtape.evaluation.batches.scores import score_from_tape, score_item
from teamtape.evaluation.batches.sources import endpoints_of
from teamtape.evaluation.batches.workers import Pace, work_through
from teamtape.evaluation.datasets.cases import Cases
from teamtape.evaluation.report import Progress, caveats, shown
from teamtape.evaluation.scorers.judge import agent_of
from teamtape.evaluation.scoring import Scorer
from teamtape.schema.errors import ConfigurationError, RunNotFoundError, bad_value, check_count, check_id, logger
from teamtape.schema.events import RunStatus
from teamtape.schema.limits import looser
from teamtape.schema.messages import Reuse
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import EvaluationInfo, Heading, Item, Result
from teamtape.stores.evaluations import Earlier
from teamtape.team import calls
from teamtape.team.connection import current_client
from teamtape.team.specs import check_prices
from teamtape.tools import call_user


class Batch(ABC):
    """Making one checks its arguments, and stores nothing. A subclass says how an item is run."""

    dependencies: Callable[[Item], Mapping[str, Any]] | None = None
    reuse: Reuse | None = None
    search: str | None = None
    """The search that it is a trial of."""

    def __init__(self, name: str, player: Player, scorers: dict[str, Scorer], options: BatchOptions) -> None:
        check_id(name="" if name is None else name)
        self.name, self.player, self.db, self.scorers = name, player, player.team.db, scorers
        self._options, player.retry_failed = options, options.get("retry_failed", False)
        self.concurrency = check_count("concurrency", options.get("concurrency", CONCURRENCY))
        self._budget, self.limits = budget_of(options), chosen_limits("limits", options.get("limits"))
        if not (isinstance(show := options.get("progress"), bool | None) or callable(show)):
            raise bad_value("progress", show, "True, False or a function")
        if "max_cost" in self._budget | self.limits:
            check_prices(player.tree, player.model)
        for each in looser(caps := player.tree.spec.limits.caps(), self.limits):
            message = "limits= only tightens, so %s stays at the team's %g."
            logger.warning(message, each, caps[each], extra=calls.IN_OUTPUT)
        self.accepts_changes, self._passes = options.get("accept_changes", False), 0
        self.definition = Definition(player.tree, {"limits": self.limits})

    def renamed(self, name: str) -> Self:
        """The same team and arguments, for other rows."""
        twin = copy.copy(self)
        twin.name, twin._passes = name, 0
        return twin

    @abstractmethod
    async def earlier(self, items: list[Item]) -> dict[tuple[str, int], Earlier]:
        """By id and repeat, the items of other evaluations that these draw on."""

    @abstractmethod
    async def play(self, runner: Runner, item: Item, earlier: Earlier | None, dependencies: Any) -> Played:
        """Run one item to an end."""

    async def run(self, cases: Cases, by_id: bool, **fields: Any) -> EvaluationInfo:
        """`fields` are those of its `Heading` that depend on the kind of batch."""
        judges = {name: agent for name, scorer in self.scorers.items() if (agent := agent_of(scorer))}
        for name, agent in judges.items():
            self._check_judge(name, Player(agent, offline=bool(self.reuse and self.reuse.offline)))
        sources = self.reuse and self.reuse.model_dump(include={"evaluations", "anywhere"}, mode="json")
        setup, now = (
            self.definition.setup()
            | {"by_id": by_id, "sources": sources, "batch": self.search, "endpoints": endpoints_of(self.player.tree)},
            time.time(),
        )
        fields |= {
            "key": secrets.token_hex(6),
            "created_at": now,
            "updated_at": now,
            "setup": setup,
            "part_of": self.search,
        }
        heading = Heading(
            name=self.name, team=self.player.team.name, scorers=stable_fingerprints(self.scorers), **fields
        )
        resumed = await create_or_resume(self.db, heading, cases, self.definition, self.accepts_changes, list(judges))
        self._passes += 1
        info = await self._read()
        runner = await Runner.of(self.db, info, self._budget, self.reuse)
        runner.resumed = resumed
        if info.halted:
            await evaluations.set_halted(self.db, info.key, None)
        if resumed and self.scorers and self._passes == 1:
            await score_from_tape(runner, self.scorers, partial(calls.typed, self.player.team), self.concurrency)
        if info.failed:
            await self._run_unanswered(runner, info)
        if runner.halted:
            await evaluations.set_halted(self.db, info.key, runner.halted)
        info = await self._read()
        if not self.search:
            _warn_about(info)
        return info

    async def note_state(self) -> None:
        """Call it once nothing more is to run."""
        if self._passes:
            await note_state(self.db, self.name, self.definition)

    def _check_judge(self, name: str, judge: Player) -> None:
        if "max_cost" in self._budget:
            try:
                check_prices(judge.tree)
            except ConfigurationError as error:
                logger.warning("The budget cannot count what %s costs. %s", name, error)

    async def _read(self) -> EvaluationInfo:
        info = await evaluations.read_evaluation(self.db, self.name)
        assert info is not None
        return info

    async def _run_unanswered(self, runner: Runner, info: EvaluationInfo) -> None:
        async def jobs() -> AsyncIterator[tuple[Item, Earlier | None]]:
            async for page in evaluations.pages_of(self.db, info.key, "failed"):
                earlier = await self.earlier(page)
                for item in page:
                    if runner.halted:
                        return
                    yield item, earlier.get((item.id, item.repeat))

        async def work(before: Item, earlier: Earlier | None) -> Result:
            result = await self._result(runner, before, earlier)
            pace.note(before, result)
            progress.replace(before, result.item)
            watcher(progress)
            return result

        pace = Pace(self.concurrency, self._budget, info)
        await current_client()  # Starting Ray is no part of the rate.
        with shown(progress := Progress.of(info), self._options.get("progress")) as watcher:
            await work_through(self.db, info.key, jobs(), work, pace)

    async def _result(self, runner: Runner, before: Item, earlier: Earlier | None) -> Result:
        dependencies = await call_user(self.dependencies, before) if self.dependencies else None
        try:
            item, turns, others = await self.play(runner, before, earlier, dependencies)
        except ConfigurationError:
            raise
        except (RunNotFoundError, ValueError) as refusal:  # Only this item is at fault, as when its run was deleted.
            failed = {"status": RunStatus.error, "cause": "error", "error": str(refusal)}
            return Result(before.model_copy(update=failed), {}, [])
        result = await score_item(runner, item, turns, self.scorers) if item.cause is None else Result(item, {}, [])
        result.others.extend(others)
        return result


@asynccontextmanager
async def sharing_state(batches: Sequence[Batch]) -> AsyncIterator[None]:
    """Around the passes of batches, whose tools may fill each other's caches."""
    for batch in batches:
        _ = batch.definition.found
    try:
        yield
    finally:
        for batch in batches:
            await batch.note_state()


def _warn_about(info: EvaluationInfo) -> None:
    failed = info.failed - info.unfinished
    unanswered = [f"In {info.name}, {failed} of {info.total} items have no answer: {info.failures}"] if failed else []
    for warning in (*unanswered, *caveats(info)):
        logger.warning("%s", warning, extra=calls.IN_OUTPUT)
