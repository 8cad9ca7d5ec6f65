"""A new evaluation from another's runs, in which only the summaries are written again."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from teamtape.evaluation.batch import Batch, Earlier, Task
from teamtape.evaluation.cases import Cases, mapping_in
from teamtape.evaluation.definition import parts_of
from teamtape.evaluation.enrolment import Proposal, enrol
from teamtape.evaluation.options import BatchOptions
from teamtape.evaluation.results import Evaluation, Makings, info_or_raise
from teamtape.evaluation.rows import Row
from teamtape.evaluation.running import digests_of
from teamtape.evaluation.stable_fingerprint import stable_fingerprints
from teamtape.evaluation.workers import PAGE
from teamtape.models.base import Model
from teamtape.schema.base import valid_text
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.schema.messages import Regenerate
from teamtape.schema.names import check_id
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import Item
from teamtape.team import calls
from teamtape.team.options import check_type


@dataclass(frozen=True)
class Rewrite:
    """How the summaries are to differ."""

    steering: str | None
    model: Model | None

    def command(self, item: Item, earlier: Earlier | None, shared: dict[str, Any]) -> Regenerate | None:
        if earlier is None or earlier[2] is not None:
            return None
        return Regenerate(
            source=earlier[0],
            session_id=earlier[1],
            steering=valid_text(self.steering or "") or None,
            model=self.model.id if self.model else None,
            replace=False,
            **shared,
        )


async def regenerate(
    source: Evaluation, name: str, rewrite: Rewrite, ids: Iterable[Any] | None, makings: Makings, options: BatchOptions
) -> Evaluation:
    check_id(name="" if name is None else name)
    check_type("additional_instructions", rewrite.steering, str, "text")
    check_type("model", rewrite.model, Model, "a model, such as OpenAIChat(id=...)")
    db, info = source.db, await info_or_raise(source.db, source.name)
    protocol = info.setup["terms"]["protocol"]
    task = _task(source, rewrite, makings, protocol)
    batch = Batch(task, options)
    model = rewrite.model and f"{rewrite.model.id} ({stable_fingerprints({0: rewrite.model})[0][:6]})"
    proposal = Proposal(
        name=name,
        team=info.team,
        tree=task.tree,
        parts=parts_of(task.tree),
        terms={
            "limits": batch.limits,
            "protocol": protocol,
            "additional_instructions": rewrite.steering,
            "model": model,
        },
        repeats=info.repeats,
        scorers=stable_fingerprints(task.scorers),
        regenerated_from=info.name,
        accept_changes=options.get("accept_changes", False),
    )
    with closing(Cases()) as cases:
        await _copy_rows(source, ids, cases)
        resumed = await enrol(db, proposal, cases)
    return Evaluation(db, await batch.run(name, resumed), makings)


def _task(source: Evaluation, rewrite: Rewrite, makings: Makings, protocol: str | None) -> Task:
    if makings.team is None:
        raise ConfigurationError(f"{source.name!r} was loaded without its team. Pass team= to regenerate.")
    if makings.scorers is None and source.scores:
        raise ConfigurationError(f"Scorers are not stored. Pass scorers= again: {', '.join(source.scores)}.")
    team = digests_of(makings.team, source.db)
    if team.name != source.info.team:
        raise ConfigurationError(f"{source.name!r} is an evaluation of {source.info.team!r}, not of {team.name!r}.")
    tree = calls.spec_tree(team, protocol)
    if not (rewrite.model or tree.spec.model):
        advice = Advice("Pass model=.", "Pass --model.")
        raise ConfigurationError(f"{team.name} has no model to write the answers again.", advice=advice)
    task = Task(
        team=team,
        tree=tree,
        scorers=makings.scorers or {},
        command=rewrite.command,
        earlier_key=source.info.key,
        model=rewrite.model,
    )
    if function := makings.dependencies:
        if not callable(function):
            raise ConfigurationError("Dependencies are never stored, so regenerate takes a function of the row.")
        task.dependencies = lambda item: mapping_in(Row(item.row, item.position), "dependencies", function)
    return task


async def _copy_rows(source: Evaluation, ids: Iterable[Any] | None, cases: Cases) -> None:
    if isinstance(ids, str) or not isinstance(ids or (), Iterable):
        raise ConfigurationError(f"ids must be a list of items' ids, and is a {type(ids).__name__}.")
    wanted, position = None if ids is None else set(map(str, ids)), 0
    while page := await evaluations.read_cases(source.db, source.info.key, after=position, limit=PAGE):
        position = page[-1][0]
        for _, case in page:
            if wanted is None or case.id in wanted:
                cases.add(case)
    if missing := sorted(id for id in wanted or () if cases.find(id) is None):
        raise ConfigurationError(f"{source.name!r} has no item with the id {missing[0]!r}.")
    if not cases.count:
        raise ConfigurationError("There is nothing to regenerate: ids is empty.")
