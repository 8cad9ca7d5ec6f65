"""Running a data set's items: each a run or a conversation, perhaps in an environment of its own."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, Literal

from teamtape.core.differences import first_difference
from teamtape.engine.dispatch import CrashLoop
from teamtape.engine.environments import may_use_environment
from teamtape.evaluation.batches import BatchOptions
from teamtape.evaluation.batches.batch import Batch
from teamtape.evaluation.batches.items import Played, total_of, with_turns
from teamtape.evaluation.batches.runner import Player, Runner, broke, cause_of, copy_of
from teamtape.evaluation.batches.sources import Sources, names_in
from teamtape.evaluation.batches.users import User, UserFailed, remembering, user_session
from teamtape.evaluation.datasets.cases import Cases, Column, mapping_in
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.results import Evaluation, UserCode
from teamtape.evaluation.scoring import Scorers, by_name
from teamtape.protocols.registry import BUILT_IN, as_protocol
from teamtape.schema.base import digest
from teamtape.schema.errors import (
    ConfigurationError,
    EnvironmentFailed,
    EnvironmentLost,
    RunNotFoundError,
    bad_value,
    check_count,
    check_type,
    logger,
    refuse_unknown,
)
from teamtape.schema.events import RunStatus
from teamtape.schema.messages import Cancel, Reuse, Start
from teamtape.schema.outputs import Metrics, RunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db, location_of
from teamtape.stores.evaluation_records import ENVIRONMENT, HELD_UP, OFFLINE, Item, OtherRun
from teamtape.stores.evaluations import Earlier
from teamtape.stores.locks import holding
from teamtape.team.commands import checked_input
from teamtape.team.connection import ask_session_actor, current_client
from teamtape.team.options import check_policy
from teamtape.team.runnable import Runnable
from teamtape.team.specs import check_prices
from teamtape.team.team import Team
from teamtape_actors.client import Environment

_SHARED_LOSSES = 1
"""An item that has lost its environment more often than this gets an actor to itself, since it may be the cause."""
_MOST_LOSSES = 4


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
    reuse: Evaluation | str | Sequence[Evaluation | str] | bool | None
    force: Iterable[str] | str | None
    trust: Iterable[str] | str | None
    offline: bool
    user: Runnable[Any] | Callable[..., Any] | None
    max_turns: int | None
    stop_on: str | None
    environment: Callable[[Any], Any] | None


class DatasetBatch(Batch):
    _options: DatasetOptions

    def __init__(self, team: Runnable[Any], name: str, protocol: Any, options: DatasetOptions) -> None:
        refuse_unknown("evaluate", options, ["name", "protocol", *DatasetOptions.__annotations__])
        check_policy(policy := options.get("on_unknown_outcome"))
        check_type("offline", offline := options.get("offline", False), bool, "True or False")
        team, self._protocol = _variant(team, protocol, options.get("db"))
        self._user = None if options.get("user") is None else User(team.db, options)
        player = Player(remembering(team) if self._user else team, self._protocol, policy == "retry", offline)
        if policy == "pause" and (retrying := [each for each in player.tree.walk() if each.spec.retry_unknown]):
            message = "on_unknown_outcome='pause' has no effect on %s, whose own setting is 'retry'."
            logger.warning(message, retrying[0].spec.name)
        self._repeats = check_count("repeats", options.get("repeats", 1))
        self._permissions = names_in("permissions", options.get("permissions"))
        self._sources = Sources(name, team.db, player.tree, options)
        super().__init__(name, player, by_name(options.get("scorers", ())), options)
        self._environment: Callable[[Any], Any] | None = options.get("environment")
        self._check_user(options)
        self._check_environment()
        self.definition.others = {"user": self._user and self._user.code, "environment": self._environment}
        self.definition.terms |= {
            "permissions": self._permissions,
            "protocol": self._protocol,
            "reuse": self._sources.term,
            "force": self._sources.force,
            "trust": self._sources.trust or None,
            "max_turns": self._user and self._user.max_turns,
            "stop_on": self._user and self._user.stop_on,
        }

    def _check_user(self, options: Mapping[str, Any]) -> None:
        for keyword in () if self._user else ("max_turns", "stop_on"):
            if options.get(keyword) is not None:
                raise ConfigurationError(f"{keyword} is for conversations, and there is no user=.")
        if self._user and self._user.player and "max_cost" in self._budget:
            check_prices(self._user.player.tree)

    def _check_environment(self) -> None:
        if self._environment is None:
            return
        if not callable(self._environment):
            raise bad_value("environment", self._environment, "a function of the row, which makes one for each item")
        for member in itertools.islice(self.player.tree.walk(), 1, None):
            if member.placement_request.options and any(may_use_environment(each.spec) for each in member.walk()):
                raise ConfigurationError(
                    f"{member.spec.name} has ray_options or replicas, and so an actor of its own, where an item's "
                    "environment cannot be. Give those to the whole team, or take its hooks and run_context away."
                )

    def checked_input(self, given: Any) -> Any:
        return checked_input(self.player.tree.spec, given)

    async def evaluate(self, cases: Cases, whole: Cases | None = None) -> Evaluation:
        """`whole` is the data set as it was read, if `cases` are only some of its rows."""
        if column := self._options.get("dependencies"):
            self.dependencies = lambda item: mapping_in((whole or cases).original(item.id), "dependencies", column)
        await self._sources.check()
        self.reuse, by_id = self._sources.reuse, self._options.get("id") is not None
        self.reuse = self.reuse or (Reuse() if self.search else None)
        async with self.alone(self.name):
            info = await self.run(
                cases, by_id, repeats=self._repeats, reused_from=next(iter(self._sources.names), None)
            )
        code = UserCode(self.player.team, self.scorers, column if callable(column) else None)
        given = {
            name: value
            for name, value in self._options.items()
            if name in ("user", "environment", "on_unknown_outcome")
        }
        return Evaluation(self.db, info, code, given)

    def forbid_writes(self) -> None:
        for player in (self.player, self._user and self._user.player):
            if player:
                player.read_only = True

    def alone(self, name: str) -> AbstractAsyncContextManager[None]:
        """Two processes can share a run, but not the environment that it works in. So they take turns."""
        return holding(self.db, f"evaluation {digest(name)}") if self._environment else nullcontext()

    async def earlier(self, items: list[Item]) -> dict[tuple[str, int], Earlier]:
        return await self._sources.bases(items)

    async def play(self, runner: Runner, item: Item, earlier: Earlier | None, dependencies: Any) -> Played:
        # What makes a member's ask the same leaves out the turns before, so only the first turn trusts any.
        bases = enumerate(earlier.run_ids if earlier else ())
        basis = [{"base": run_id, "trust": () if number else self._sources.trust} for number, run_id in bases]
        played = await self.play_from(runner, item, runner.run_id(item), basis, dependencies)
        if played.item.cause == OFFLINE and played.turns and cause_of(played.turns[-1]) == OFFLINE:
            played.item.error = f"{played.item.error} {await self._difference(item, played)}"
        return played

    async def play_from(
        self, runner: Runner, item: Item, first_id: str, basis: Sequence[dict[str, Any]], dependencies: Any
    ) -> Played:
        """`basis` has further fields for the `Start` of the first turns. With an `input`, the user is not asked."""
        attempt = functools.partial(
            self._converse, runner, item, basis, dependencies, first_id.removeprefix(runner.run_id(item))
        )
        if self._environment:
            return await self._in_environment(runner, item, first_id, attempt)
        return await attempt(first_id, self.reuse, None)

    async def _converse(
        self,
        runner: Runner,
        item: Item,
        basis: Sequence[dict[str, Any]],
        dependencies: Any,
        variant: str,
        session_id: str,
        reuse: Reuse | None,
        environment: Environment | None,
    ) -> Played:
        turns: list[RunOutput] = []
        others: list[OtherRun] = []
        said, run_id = item.input, session_id
        while said is not None:
            number = len(turns) + 1
            fields, following = (basis[at] if at < len(basis) else {} for at in (number - 1, number))
            command = Start(
                run_id=run_id,
                session_id=session_id,
                input=said,
                state={} if turns else item.session_state,
                metadata=runner.metadata(item),
                protocol=self._protocol,
                permissions=self._permissions,
                limits=dict(self.limits),
                sample=runner.sample(item, number, *filter(None, [variant])),
                reuse=reuse,
                **{name: value for name, value in fields.items() if name != "input"},
            )
            turns.append(await runner.run(self.player, command, dependencies, environment))
            if self._user is None or cause_of(turns[-1]):
                break
            run_id = f"{session_id}-turn-{number + 1}"
            try:
                said = following.get("input") or await self._user.next_turn(
                    runner, item, turns, run_id, reuse, others, variant
                )
            except UserFailed as failure:
                stopped = {"status": RunStatus.stopped, "cause": failure.cause, "error": str(failure), "content": None}
                return Played(with_turns(item, turns).model_copy(update=stopped), turns, others)
        return Played(with_turns(item, turns), turns, others)

    async def _in_environment(self, runner: Runner, item: Item, first_id: str, attempt: Callable[..., Any]) -> Played:
        """An environment is not stored, so an item that did not end starts again, on the recorded replies."""
        if item.cause not in HELD_UP and not (self.player.retry_failed and await self._broke(item)):
            return Played(item)
        assert self._environment is not None
        losses = 0
        abandoned: list[RunOutput] = []
        users: list[RunOutput] = []
        for number in itertools.count(1):
            session_id = first_id + (f"-attempt-{number}" if number > 1 else "")
            if not (runner.resumed and (begun := await self.abandon(session_id))):
                reuse = self.reuse
                if abandoned:  # Its own replies come first.
                    others = reuse or Reuse()
                    reuse = others.model_copy(update={"evaluations": (runner.heading.batch, *others.evaluations)})
                played = Played(item)
                factory = functools.partial(self._environment, Row(copy.deepcopy(item.row), item.position))
                try:
                    async with (await current_client()).environment(
                        self.player.tree, factory, losses > _SHARED_LOSSES
                    ) as environment:
                        played = await attempt(session_id, reuse, environment)
                    played.item.outcome = environment.outcome
                    break
                except EnvironmentFailed as failure:
                    played = played._replace(item=_failed(played.item, ENVIRONMENT, str(failure)))
                    break
                except EnvironmentLost:
                    logger.warning(
                        "Item %s of %s lost its environment. It starts again, tools and all.", item.id, self.name
                    )
                    begun, losses = await self.abandon(session_id), losses + 1
            abandoned += begun
            users += await self.abandon(user_session(session_id))
            if losses >= _MOST_LOSSES:
                lost = with_turns(item, abandoned[-1:], abandoned[:-1]) if abandoned else item
                played = Played(_failed(lost, "error", str(CrashLoop())))
                break
        if played.turns and abandoned:
            whole = with_turns(item, played.turns, abandoned)
            played.item.metrics, played.item.reused_members = whole.metrics, whole.reused_members
        return played._replace(others=_with_abandoned(played.others, users))

    async def _broke(self, item: Item) -> bool:
        [run] = await evaluations.read_outputs(self.db, [item.run_id])
        return run is None or broke(run) or item.cause == "error"

    async def abandon(self, session_id: str) -> list[RunOutput]:
        """The runs of an earlier attempt. One that is still under way is cancelled."""
        runs = [turn.current for turn in await self.db.aget_turns(session_id)]
        if runs and runs[-1].status in (RunStatus.running, RunStatus.paused):
            with suppress(RunNotFoundError):
                await ask_session_actor(Cancel(db=location_of(self.db), session_id=session_id, run_id=runs[-1].run_id))
        return runs

    async def _difference(self, item: Item, played: Played) -> str:
        earlier, number = await self._sources.counterpart(item), len(played.turns)
        if earlier is None or len(earlier.run_ids) < number:
            return f"No evaluation that it reuses has run {f'turn {number} of ' if earlier else ''}this row."
        then, now = await evaluations.read_replays(self.db, [earlier.run_ids[number - 1], played.turns[-1].run_id])
        return first_difference(then, now) if then and now else "The recorded run has been deleted."


def _with_abandoned(runs: Sequence[OtherRun], abandoned: list[RunOutput]) -> Sequence[OtherRun]:
    """A user's runs over all attempts. Their spend makes sense only as a whole, so the last run holds it."""
    if not abandoned:
        return runs
    *earlier, last = [run.run_id for run in abandoned] + [run.run_id for run in runs]
    whole = total_of([run.metrics for run in runs], [run.metrics for run in abandoned])
    return [*(OtherRun(run_id, "user", Metrics()) for run_id in earlier), OtherRun(last, "user", whole)]


def _failed(item: Item, cause: str, error: str) -> Item:
    return item.model_copy(update={"status": RunStatus.error, "cause": cause, "error": error, "content": None})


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
