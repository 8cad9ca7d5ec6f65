"""`evaluate` and `evaluate_protocols`: from their arguments to finished evaluations."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Unpack

from teamtape.blocking import at_home, wait
from teamtape.engine.spec import SpecTree
from teamtape.evaluation.batches import BatchOptions
from teamtape.evaluation.batches.batch import Batch, Earlier, copy_of
from teamtape.evaluation.comparison import ProtocolComparison, compare_protocols
from teamtape.evaluation.datasets import Dataset
from teamtape.evaluation.datasets.cases import Cases, Column, mapping_in
from teamtape.evaluation.results import Evaluation, UserCode, info_or_raise
from teamtape.evaluation.scoring import Scorers, by_name
from teamtape.protocols.registry import BUILT_IN, as_protocol, protocol_name
from teamtape.schema.errors import (
    ConfigurationError,
    check_count,
    check_id,
    check_type,
    logger,
    nearest,
    refuse_unknown,
)
from teamtape.schema.messages import Start
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item
from teamtape.team import calls
from teamtape.team.commands import checked_input
from teamtape.team.options import check_policy
from teamtape.team.runnable import Runnable
from teamtape.team.team import Team

Protocols = Mapping[str, Any] | Sequence[Any]


class DatasetOptions(BatchOptions, total=False):
    """The keywords of `evaluate` that hold for any protocol. docs/evaluation.md explains each."""

    input: Column
    target: Column | None
    id: Column | None
    session_state: Column | None
    dependencies: Column | None
    encoding: str | None
    scorers: Scorers
    repeats: int
    db: Db | None
    permissions: Iterable[str] | None
    on_unknown_outcome: Literal["pause", "retry"] | None
    reuse: Evaluation | str | None
    force: Iterable[str] | str | None


def evaluate(
    team: Runnable[Any], dataset: Dataset, *, name: str, protocol: Any = None, **options: Unpack[DatasetOptions]
) -> Evaluation:
    """Run a team or agent on each row, and score the answers. The same call again finishes what is missing.

    `dataset` is a path or an iterable of dicts. `input`, `target`, `id`, `session_state` and `dependencies` each
    take a column's name or a function of the row. Ctrl-C interrupts the runs, and does not cancel them.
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


def _run(batches: "dict[str, DatasetBatch]", dataset: Dataset, options: DatasetOptions) -> dict[str, Evaluation]:
    """The rows are read on the caller's thread, since an iterable may be tied to it, as a database's cursor is."""
    with closing(Cases(next(iter(batches.values())).checked_input)) as cases:
        for _ in cases.read(dataset, options):
            pass
        return {label: wait(batch.evaluate(cases)) for label, batch in batches.items()}


async def _arun(batches: "dict[str, DatasetBatch]", dataset: Dataset, options: DatasetOptions) -> dict[str, Evaluation]:
    with closing(Cases(next(iter(batches.values())).checked_input)) as cases:
        for _ in cases.read(dataset, options):
            await asyncio.sleep(0)
        return {label: await at_home(batch.evaluate(cases)) for label, batch in batches.items()}


def _batches(team: Team, name: str, protocols: Protocols, options: DatasetOptions) -> "dict[str, DatasetBatch]":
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


class DatasetBatch(Batch):
    """Starts a run for each item."""

    _options: DatasetOptions

    def __init__(self, team: Runnable[Any], name: str, protocol: Any, options: DatasetOptions) -> None:
        refuse_unknown("evaluate", options, ["name", "protocol", *DatasetOptions.__annotations__])
        team, self._protocol = _variant(team, protocol, options.get("db"))
        check_policy(policy := options.get("on_unknown_outcome"))
        self.retry_unknown = policy == "retry"
        tree = calls.spec_tree(team, self._protocol, self.retry_unknown)
        if policy == "pause" and (retrying := [each for each in tree.walk() if each.spec.retry_unknown]):
            message = "on_unknown_outcome='pause' has no effect on %s, whose own setting is 'retry'."
            logger.warning(message, retrying[0].spec.name)
        self._repeats = check_count("repeats", options.get("repeats", 1))
        self._permissions = _names("permissions", options.get("permissions"))
        self._force = _names("force", options.get("force"))
        _check_force(self._force, tree, options)
        super().__init__(name, team, tree, by_name(options.get("scorers", ())), options)
        self.terms |= {"permissions": self._permissions, "protocol": self._protocol}

    def checked_input(self, given: Any) -> Any:
        return checked_input(self._tree.spec, given)

    def command(self, item: Item, earlier: Earlier | None, shared: dict[str, Any]) -> Start:
        return Start(
            session_id=shared["run_id"],
            input=item.input,
            state=item.session_state,
            metadata={"evaluation": self.name, "item": item.id, "repeat": item.repeat},
            protocol=self._protocol,
            permissions=self._permissions,
            reuse=earlier[0] if earlier else None,
            force=self._force,
            **shared,
        )

    async def evaluate(self, cases: Cases) -> Evaluation:
        if column := self._options.get("dependencies"):
            self.dependencies = lambda item: mapping_in(cases.original(item.id), "dependencies", column)
        self.source = await self._source()
        reused = self.source and self.source.name
        self.terms |= {"reuse": reused, "force": self._force}
        info = await self.run(cases, repeats=self._repeats, reused_from=reused)
        return Evaluation(self.db, info, UserCode(self.team, self.scorers, column if callable(column) else None))

    async def _source(self) -> EvaluationInfo | None:
        if (reuse := self._options.get("reuse")) is None:
            return None
        check_type("reuse", reuse, Evaluation | str, "an evaluation, or its name")
        if isinstance(reuse, Evaluation) and not evaluations.same_place(reuse.db, self.db):
            raise ConfigurationError(
                f"The evaluation {reuse.name!r} is in another database than this one would be. Pass db=reuse.db."
            )
        name = reuse if isinstance(reuse, str) else reuse.name
        if name == self.name:
            raise ConfigurationError(f"{name!r} cannot reuse itself. Give this evaluation a new name.")
        return await info_or_raise(self.db, name)


def _variant(team: Runnable[Any], protocol: Any, db: Db | None) -> tuple[Runnable[Any], str | None]:
    """The team to run, and the name of the allowed protocol that its runs choose."""
    own = copy_of(team, db)
    if protocol is None:
        return own, None
    if not isinstance(own, Team):
        raise ConfigurationError(f"{own.name} is an agent, and only a team has a protocol.")
    if isinstance(protocol, str) and protocol in own.allowed_protocols:
        return own, protocol
    for name, allowed in own.allowed_protocols.items():
        # As in run(), letter case makes no difference. A stored evaluation of a default protocol names none.
        if isinstance(protocol, str) and name.lower() == protocol.lower() and not _is_default(name, allowed):
            return own, name
    own.protocol = as_protocol(protocol)
    return own, None


def _is_default(name: str, protocol: Any) -> bool:
    kind = BUILT_IN.get(name.lower())
    return kind is not None and kind.name != "graph" and as_protocol(protocol) == kind()


def _names(keyword: str, given: Iterable[str] | str | None) -> tuple[str, ...]:
    check_type(keyword, given, Iterable, "a list of names")
    names = [given] if isinstance(given, str) else list(given or ())
    for name in names:
        check_id(**{f"Each of {keyword}": "" if name is None else name})
    return tuple(sorted(set(names)))


def _check_force(force: tuple[str, ...], tree: SpecTree, options: DatasetOptions) -> None:
    if force and options.get("reuse") is None:
        raise ConfigurationError("force names the members that reuse= must run again, and there is no reuse=.")
    known = [each.spec.name for each in tree.walk()]
    for name in force:
        if name not in known:
            raise ConfigurationError(f"force names {name!r}, which is not in {known[0]}. {nearest(name, known)}")
