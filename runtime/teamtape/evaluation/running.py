"""`evaluate` and `evaluate_protocols`: from their arguments to finished evaluations."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Unpack

from teamtape.blocking import at_home, wait
from teamtape.evaluation.batches.batch import sharing_state
from teamtape.evaluation.batches.dataset import DatasetBatch, DatasetOptions
from teamtape.evaluation.comparison import ProtocolComparison, compare_protocols
from teamtape.evaluation.datasets import Dataset
from teamtape.evaluation.datasets.cases import Cases
from teamtape.evaluation.results import Evaluation
from teamtape.protocols.registry import as_protocol, protocol_name
from teamtape.schema.errors import ConfigurationError, check_id, refuse_unknown
from teamtape.team.runnable import Runnable
from teamtape.team.team import Team

Protocols = Mapping[str, Any] | Sequence[Any]


def evaluate(
    team: Runnable[Any], dataset: Dataset, *, name: str, protocol: Any = None, **options: Unpack[DatasetOptions]
) -> Evaluation:
    """Run a team or agent on each row, and score the answers. The same call again finishes what is missing.

    `dataset` is a file, a data frame or an iterable of dicts. `input`, `target`, `id`, `session_state` and
    `dependencies` each take a column's name or a function of the row.
    Ctrl-C interrupts the runs, and does not cancel them.
    """
    return _run({name: DatasetBatch(team, name, protocol, options)}, dataset, options)[name]


async def aevaluate(
    team: Runnable[Any], dataset: Dataset, *, name: str, protocol: Any = None, **options: Unpack[DatasetOptions]
) -> Evaluation:
    """The async form of `evaluate`. Cancelling it interrupts the runs, and does not cancel them."""
    batch = DatasetBatch(team, name, protocol, options)
    return (await _arun({name: batch}, dataset, options))[name]


def evaluate_protocols(
    team: Team, dataset: Dataset, *, name: str, protocols: Protocols, **options: Unpack[DatasetOptions]
) -> ProtocolComparison:
    """Evaluate the team under each protocol in turn, as `name/protocol`. The keywords are those of `evaluate`."""
    return wait(compare_protocols(_run(_batches(team, name, protocols, options), dataset, options)))


async def aevaluate_protocols(
    team: Team, dataset: Dataset, *, name: str, protocols: Protocols, **options: Unpack[DatasetOptions]
) -> ProtocolComparison:
    """The async form of `evaluate_protocols`."""
    return await at_home(compare_protocols(await _arun(_batches(team, name, protocols, options), dataset, options)))


def _run(batches: dict[str, DatasetBatch], dataset: Dataset, options: DatasetOptions) -> dict[str, Evaluation]:
    """The rows are read on the caller's thread, since an iterable may be tied to it, as a database's cursor is."""
    with closing(Cases(next(iter(batches.values())).checked_input)) as cases:
        for _ in cases.read(dataset, options):
            pass
        return wait(_in_turn(batches, cases))


async def _arun(batches: dict[str, DatasetBatch], dataset: Dataset, options: DatasetOptions) -> dict[str, Evaluation]:
    with closing(Cases(next(iter(batches.values())).checked_input)) as cases:
        for _ in cases.read(dataset, options):
            await asyncio.sleep(0)
        return await at_home(_in_turn(batches, cases))


async def _in_turn(batches: dict[str, DatasetBatch], cases: Cases) -> dict[str, Evaluation]:
    async with sharing_state(list(batches.values())):
        return {label: await batch.evaluate(cases) for label, batch in batches.items()}


def _batches(team: Team, name: str, protocols: Protocols, options: DatasetOptions) -> dict[str, DatasetBatch]:
    """All are checked before any is paid for."""
    refuse_unknown("evaluate_protocols", options, ["name", "protocols", *DatasetOptions.__annotations__])
    check_id(name="" if name is None else name)
    if not isinstance(protocols, Mapping | list | tuple) or not protocols:
        raise ConfigurationError("protocols must be a list of protocols or their names, or a dict that labels them.")
    if isinstance(labelled := protocols, list | tuple):
        labelled = {each if isinstance(each, str) else protocol_name(as_protocol(each)): each for each in protocols}
    if len(labelled) < len(protocols):
        raise ConfigurationError("Two of the protocols have the same name. Label them: protocols={'a': ..., 'b': ...}.")
    return {label: DatasetBatch(team, f"{name}/{label}", each, options) for label, each in labelled.items()}
