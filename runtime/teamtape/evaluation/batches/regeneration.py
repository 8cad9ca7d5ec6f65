"""A new evaluation from another's runs, in which only the summaries are written again."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from teamtape.evaluation.batches import BatchOptions
from teamtape.evaluation.batches.batch import Batch, Earlier, copy_of
from teamtape.evaluation.batches.fingerprints import stable_fingerprints
from teamtape.evaluation.batches.resuming import stored_cases
from teamtape.evaluation.datasets.cases import Cases, mapping_in
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.scorers import Scorer
from teamtape.models.base import Model
from teamtape.schema.base import valid_text
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.messages import Regenerate
from teamtape.schema.names import check_type
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item
from teamtape.team import calls
from teamtape.team.runnable import Runnable


class RegenerationBatch(Batch):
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
        super().__init__(name, team, tree, scorers or {}, options, model)
        self.source, self._instructions = source, instructions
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
            async for case in stored_cases(self.db, self.source.key):
                if wanted is None or case.id in wanted:
                    cases.add(case)
            if missing := sorted(id for id in wanted or () if cases.find(id) is None):
                raise ConfigurationError(f"{self.source.name!r} has no item with the id {missing[0]!r}.")
            if not cases.count:
                raise ConfigurationError("There is nothing to regenerate: ids is empty.")
            return await self.run(cases, repeats=self.source.repeats, regenerated_from=self.source.name)
