"""`evaluate`: from its arguments to a finished evaluation."""

import asyncio
import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, Literal, Unpack

from teamtape.blocking import at_home, wait
from teamtape.engine.spec import SpecTree
from teamtape.evaluation.batch import Batch, Earlier, Task
from teamtape.evaluation.cases import Cases, Column, Columns, mapping_in
from teamtape.evaluation.datasets import Dataset, read_rows
from teamtape.evaluation.definition import parts_of
from teamtape.evaluation.enrolment import Proposal, enrol
from teamtape.evaluation.options import BatchOptions, whole_number
from teamtape.evaluation.results import Evaluation, Makings, info_or_raise
from teamtape.evaluation.scoring import Scorers, by_name
from teamtape.evaluation.stable_fingerprint import stable_fingerprints
from teamtape.protocols.registry import BUILT_IN, as_protocol
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.messages import Start
from teamtape.schema.names import check_id, nearest, refuse_unknown
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import EvaluationInfo, Item
from teamtape.team import calls
from teamtape.team.options import check_type
from teamtape.team.runnable import Runnable
from teamtape.team.team import Team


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
    plan = Plan(team, name, protocol, options)
    with closing(Cases()) as cases:
        read_cases(cases, dataset, options)
        return wait(plan.carry_out(cases))


async def aevaluate(
    team: Runnable[Any], dataset: Dataset, *, name: str, protocol: Any = None, **options: Unpack[DatasetOptions]
) -> Evaluation:
    """The async form of `evaluate`. Cancelling it interrupts the runs, and does not cancel them."""
    plan = Plan(team, name, protocol, options)
    with closing(Cases()) as cases:
        await aread_cases(cases, dataset, options)
        return await at_home(plan.carry_out(cases))


def read_cases(cases: Cases, dataset: Dataset, options: DatasetOptions) -> None:
    """On the caller's thread, since an iterable may be tied to it, as a database's cursor is."""
    for _ in _reading(cases, dataset, options):
        pass


async def aread_cases(cases: Cases, dataset: Dataset, options: DatasetOptions) -> None:
    for _ in _reading(cases, dataset, options):
        await asyncio.sleep(0)


def _reading(cases: Cases, dataset: Dataset, options: DatasetOptions) -> Iterator[None]:
    columns = Columns(
        input=options.get("input", "input"),
        target=options.get("target", lambda row: row.get("target")),
        id=options.get("id"),
        session_state=options.get("session_state"),
        dependencies=options.get("dependencies"),
    )
    for row in read_rows(dataset, columns=columns.named(), encoding=options.get("encoding")):
        cases.add_row(row, columns)
        yield


class Plan:
    """Checked arguments. Making one stores nothing."""

    def __init__(self, team: Runnable[Any], name: str, protocol: Any, options: DatasetOptions) -> None:
        refuse_unknown("evaluate", options, ["name", "protocol", *DatasetOptions.__annotations__])
        check_id(name="" if name is None else name)
        self._name, self._options = name, options
        self._team, self._protocol = _variant(team, protocol, options.get("db"))
        if (policy := options.get("on_unknown_outcome")) not in (None, "pause", "retry"):
            raise ConfigurationError(f"on_unknown_outcome={policy!r} must be 'pause' or 'retry'.")
        tree = calls.spec_tree(self._team, self._protocol, policy == "retry")
        if policy == "pause" and (retrying := [each for each in tree.walk() if each.spec.retry_unknown]):
            message = "on_unknown_outcome='pause' has no effect on %s, whose own setting is 'retry'."
            logging.getLogger("teamtape").warning(message, retrying[0].spec.name)
        self._repeats = whole_number("repeats", options.get("repeats", 1))
        self._permissions = _names("permissions", options.get("permissions"))
        self._force = _names("force", options.get("force"))
        _check_force(self._force, tree, options)
        scorers = by_name(options.get("scorers", ()))
        self._task = Task(
            team=self._team, tree=tree, scorers=scorers, command=self._command, retry_unknown=policy == "retry"
        )
        self._batch = Batch(self._task, options)

    def _command(self, item: Item, earlier: Earlier | None, shared: dict[str, Any]) -> Start:
        return Start(
            session_id=shared["run_id"],
            input=item.input,
            state=item.session_state,
            metadata={"evaluation": self._name, "item": item.id, "repeat": item.repeat},
            protocol=self._protocol,
            permissions=self._permissions,
            reuse=earlier[0] if earlier else None,
            force=self._force,
            **shared,
        )

    async def carry_out(self, cases: Cases) -> Evaluation:
        task, db, column = self._task, self._team.db, self._options.get("dependencies")
        if column:
            task.dependencies = lambda item: mapping_in(cases.original(item.id), "dependencies", column)
        source = await self._source()
        task.earlier_key = source.key if source else None
        terms = {"limits": self._batch.limits, "permissions": self._permissions, "protocol": self._protocol}
        proposal = Proposal(
            name=self._name,
            team=self._team.name,
            tree=task.tree,
            parts=parts_of(task.tree),
            terms=terms | {"reuse": source and source.name, "force": self._force},
            repeats=self._repeats,
            scorers=stable_fingerprints(task.scorers),
            reused_from=source.name if source else None,
            accept_changes=self._options.get("accept_changes", False),
        )
        resumed = await enrol(db, proposal, cases)
        info = await self._batch.run(self._name, resumed)
        return Evaluation(db, info, Makings(self._team, dict(task.scorers), column if callable(column) else None))

    async def _source(self) -> EvaluationInfo | None:
        if (reuse := self._options.get("reuse")) is None:
            return None
        check_type("reuse", reuse, Evaluation | str, "an evaluation, or its name")
        if isinstance(reuse, Evaluation) and not evaluations.same_place(reuse.db, self._team.db):
            raise ConfigurationError(
                f"The evaluation {reuse.name!r} is in another database than this one would be. Pass db=reuse.db."
            )
        name = reuse if isinstance(reuse, str) else reuse.name
        if name == self._name:
            raise ConfigurationError(f"{name!r} cannot reuse itself. Give this evaluation a new name.")
        return await info_or_raise(self._team.db, name)


def digests_of(team: Runnable[Any], db: Db | None) -> Runnable[Any]:
    """A copy, whose definition is worked out afresh, and whose attributes can be set."""
    if not isinstance(team, Runnable):
        raise ConfigurationError(f"An evaluation needs a Team or an Agent, and this is a {type(team).__name__}.")
    check_type("db", db, Db, "a database, such as SqliteDb(db_file=...)")
    own = copy.copy(team)
    own.db = db or team.db
    return own


def _variant(team: Runnable[Any], protocol: Any, db: Db | None) -> tuple[Runnable[Any], str | None]:
    """The team to run, and the name of the allowed protocol that its runs choose."""
    own = digests_of(team, db)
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
