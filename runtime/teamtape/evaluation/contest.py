"""One team under several protocols: quality against cost."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Unpack

from teamtape.blocking import at_home, wait
from teamtape.evaluation.cases import Cases
from teamtape.evaluation.comparison import LABELS, Comparison, amount, paired
from teamtape.evaluation.datasets import Dataset
from teamtape.evaluation.results import Evaluation
from teamtape.evaluation.running import DatasetOptions, Plan, aread_cases, read_cases
from teamtape.evaluation.wording import caveats, table
from teamtape.protocols.registry import as_protocol, protocol_name
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.names import check_id, refuse_unknown
from teamtape.team.team import Team

Protocols = Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True, eq=False)
class Contest(Mapping[str, Evaluation]):
    """Each protocol's evaluation. Print it for the table."""

    evaluations: dict[str, Evaluation]
    comparisons: dict[str, Comparison]
    """Each later protocol against the first."""

    def __getitem__(self, protocol: str) -> Evaluation:
        return self.evaluations[protocol]

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    def __str__(self) -> str:
        baseline, first = next(iter(self.items()))
        rows = [["protocol", *first.scores, "failed", *LABELS]]
        for name, evaluation in self.items():
            scores = [str(evaluation.scores.get(scorer, "-")) for scorer in first.scores]
            rows.append([name, *scores, f"{evaluation.failed:,}", *_price_of_one_item(evaluation)])
        verdicts = [
            f"{scorer}: {difference.sentence(baseline, name)}"
            for name, comparison in self.comparisons.items()
            for scorer, difference in comparison.items()
        ]
        notes = [caveat for evaluation in self.values() for caveat in caveats(evaluation.info)]
        return "\n".join([table(rows), "Calls, tokens, cost and seconds are means for one item.", *verdicts, *notes])


def _price_of_one_item(evaluation: Evaluation) -> Iterator[str]:
    metrics = evaluation.metrics
    for name in ("model_calls", "total_tokens", "cost", "duration"):
        parts = [part for spend in (metrics, metrics.reused) if (part := getattr(spend, name)) is not None]
        yield amount(sum(parts) / evaluation.total) if parts else "-"


def evaluate_protocols(
    team: Team, dataset: Dataset, *, name: str, protocols: Protocols, **options: Unpack[DatasetOptions]
) -> Contest:
    """Evaluate the team under each protocol in turn, as `name/protocol`. The keywords are those of `evaluate`."""
    plans = _plans(team, name, protocols, options)
    with closing(Cases()) as cases:
        read_cases(cases, dataset, options)
        return wait(_hold(plans, cases))


async def aevaluate_protocols(
    team: Team, dataset: Dataset, *, name: str, protocols: Protocols, **options: Unpack[DatasetOptions]
) -> Contest:
    """The async form of `evaluate_protocols`."""
    plans = _plans(team, name, protocols, options)
    with closing(Cases()) as cases:
        await aread_cases(cases, dataset, options)
        return await at_home(_hold(plans, cases))


def _plans(team: Team, name: str, protocols: Protocols, options: DatasetOptions) -> dict[str, Plan]:
    """All are checked before any is paid for."""
    refuse_unknown("evaluate_protocols", options, ["name", "protocols", *DatasetOptions.__annotations__])
    check_id(name="" if name is None else name)
    return {label: Plan(team, f"{name}/{label}", each, options) for label, each in _labelled(protocols).items()}


async def _hold(plans: dict[str, Plan], cases: Cases) -> Contest:
    done = {label: await plan.carry_out(cases) for label, plan in plans.items()}
    (_, first), *others = done.items()
    return Contest(done, {label: await paired(first, other) for label, other in others})


def _labelled(protocols: Protocols) -> Mapping[str, Any]:
    if not isinstance(protocols, Mapping | list | tuple) or not protocols:
        raise ConfigurationError("protocols must be a list of protocols or their names, or a dict that labels them.")
    if isinstance(protocols, Mapping):
        return protocols
    labelled = {each if isinstance(each, str) else protocol_name(as_protocol(each)): each for each in protocols}
    if len(labelled) < len(protocols):
        raise ConfigurationError("Two of the protocols have the same name. Label them: protocols={'a': ..., 'b': ...}.")
    return labelled
