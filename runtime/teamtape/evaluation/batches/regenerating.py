"""A new evaluation from another's runs, in which only the summaries are written again."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from teamtape.evaluation.batches import BatchOptions
from teamtape.evaluation.batches.batch import Batch, sharing_state
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.batches.items import Played, summed, with_turns
from teamtape.evaluation.batches.runner import Player, Runner, copy_of
from teamtape.evaluation.datasets.cases import Cases, mapping_in
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.scoring import Scorer
from teamtape.models.base import Model
from teamtape.schema.base import valid_text
from teamtape.schema.errors import Advice, ConfigurationError, check_type
from teamtape.schema.messages import Regenerate, Reuse
from teamtape.schema.outputs import Metrics, Spend
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import NO_SOURCE, EvaluationInfo, Item
from teamtape.stores.evaluations import Earlier
from teamtape.team import calls
from teamtape.team.runnable import Runnable


class RegenerationBatch(Batch):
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
        if scorers is None and source.scorers:
            raise ConfigurationError(f"Scorers are not stored. Pass scorers= again: {', '.join(source.scorers)}.")
        if (team := copy_of(team, db)).name != source.team:
            raise ConfigurationError(f"{source.name!r} is an evaluation of {source.team!r}, not of {team.name!r}.")
        player = Player(team, protocol := source.setup["terms"]["protocol"])
        if not (model or player.tree.spec.model):
            advice = Advice("Pass model=.", "Pass --model.")
            raise ConfigurationError(f"{team.name} has no model to write the answers again.", advice=advice)
        if dependencies and not callable(dependencies):
            raise ConfigurationError("Dependencies are never stored, so regenerate takes a function of the row.")
        self._source, self._instructions, player.model = source, instructions, model
        super().__init__(name, player, scorers or {}, options)
        self.reuse = Reuse(evaluations=(source.name,))  # For judges: an answer that is the same keeps its verdict.
        if dependencies:
            self.dependencies = lambda item: mapping_in(Row(item.row, item.position), "dependencies", dependencies)
        writer = model and f"{model.id} ({stable_fingerprints({0: model})[0][:6]})"
        self.definition.terms |= {"protocol": protocol, "additional_instructions": instructions, "model": writer}

    async def earlier(self, items: list[Item]) -> dict[tuple[str, int], Earlier]:
        return await evaluations.read_runs_of(self.db, self._source.key, (item.id for item in items))

    async def play(self, runner: Runner, item: Item, earlier: Earlier | None, dependencies: Any) -> Played:
        if earlier is None or earlier.cause is not None:
            return Played(item.model_copy(update={"cause": NO_SOURCE, "error": "Its source has no answer."}))
        command = Regenerate(
            run_id=runner.run_id(item),
            source=earlier.run_ids[-1],
            session_id=earlier.session_id,
            steering=valid_text(self._instructions or "") or None,
            model=self.player.model.id if self.player.model else None,
            replace=False,
            limits=dict(self.limits),
        )
        run = await runner.run(self.player, command, dependencies)
        before = await evaluations.read_outputs(self.db, earlier.run_ids[:-1]) if earlier.run_ids[:-1] else []
        kept = [calls.typed(self.player.team, turn) for turn in before if turn]
        for turn in kept:  # The source paid for the conversation up to its last answer.
            turn.metrics = Metrics(reused=Spend(**summed([turn.metrics, turn.metrics.reused])))
        fields = {"outcome": earlier.outcome, "reused_members": with_turns(item, [run]).reused_members}
        return Played(with_turns(item, [*kept, run]).model_copy(update=fields), [*kept, run])

    async def regenerate(self, ids: Iterable[Any] | None) -> EvaluationInfo:
        if isinstance(ids, str) or not isinstance(ids or (), Iterable):
            raise ConfigurationError(f"ids must be a list of items' ids, and is a {type(ids).__name__}.")
        wanted, source = None if ids is None else set(map(str, ids)), self._source
        with closing(Cases()) as cases:
            async for case in evaluations.stored_cases(self.db, source.key):
                if wanted is None or case.id in wanted:
                    cases.add(case)
            if missing := sorted(id for id in wanted or () if cases.find(id) is None):
                raise ConfigurationError(f"{source.name!r} has no item with the id {missing[0]!r}.")
            if not cases.count:
                raise ConfigurationError("There is nothing to regenerate: ids is empty.")
            by_id = source.setup.get("by_id", True)
            async with sharing_state([self]):
                return await self.run(cases, by_id, repeats=source.repeats, regenerated_from=source.name)
