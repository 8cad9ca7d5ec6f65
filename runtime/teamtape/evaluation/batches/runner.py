"""Sending an evaluation's runs: the team's, and those of its judges and simulated users.

A run's id follows from its item, and is the same in every process. So a later pass joins a run, and starts no other.
"""

import copy
from collections.abc import Mapping
from typing import Any

from teamtape.engine.spec import Payload, SpecTree
from teamtape.models.base import Model
from teamtape.schema.base import digest
from teamtape.schema.errors import ConfigurationError, check_type
from teamtape.schema.events import ANSWERED, Resolution
from teamtape.schema.limits import Caps
from teamtape.schema.messages import Command, Regenerate, Resume, Reuse, Start
from teamtape.schema.outputs import RunOutput
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import BUDGET, FATAL, OFFLINE, PAUSED, Heading, Item
from teamtape.team import calls
from teamtape.team.runnable import Runnable
from teamtape.team.specs import Inherited, spec_tree_of
from teamtape_actors.client import Environment

_RETRY = Resolution(decision="confirmed", note="The evaluation has on_unknown_outcome='retry'.")


class Player:
    """A team or an agent, as an evaluation runs it."""

    def __init__(
        self, team: Runnable[Any], protocol: str | None = None, retry_unknown: bool = False, offline: bool = False
    ) -> None:
        self.team, self.retry_unknown = team, retry_unknown
        self.model: Model | None = None
        self.step_model: Payload | None = None
        self.retry_failed = self.read_only = False
        self.tree: SpecTree
        try:
            self.tree = calls.spec_tree(team, protocol, retry_unknown)
        except ConfigurationError:
            if not offline:
                raise
            # No model is called, so none needs its key. Any other fault is raised again.
            keyless = Inherited(retry_unknown=retry_unknown, offline=True)
            self.tree = spec_tree_of(team, keyless, calls.allowed_protocol(team, protocol))


class Runner:
    """One pass's."""

    def __init__(self, db: Db, heading: Heading, budget: Caps, reuse: Reuse | None, duplicates: dict[int, int]) -> None:
        self.db, self.heading, self.budget, self.reuse = db, heading, budget, reuse
        self._duplicates = duplicates
        self.resumed = True
        """Whether an earlier pass may have left runs."""
        self.halted: str | None = None
        self.judges: dict[Runnable[Any], Player] = {}

    @classmethod
    async def of(cls, db: Db, heading: Heading, budget: Caps, reuse: Reuse | None) -> "Runner":
        duplicates = {} if heading.setup.get("by_id", True) else await evaluations.read_duplicates(db, heading.key)
        return cls(db, heading, budget, reuse, duplicates)

    def run_id(self, item: Item) -> str:
        return f"eval-{self.heading.key}-{item.position:06}-{item.repeat}"

    def sample(self, item: Item, *part: object) -> str:
        """Items with one sample share replies. No two of one evaluation do, so they stay independent."""
        if self.heading.setup.get("by_id", True):
            return digest(item.id, item.repeat, part)
        return digest(item.input, item.session_state, self._duplicates.get(item.position, 0), item.repeat, part)

    def metadata(self, item: Item) -> dict[str, Any]:
        return {"evaluation": self.heading.name, "item": item.id, "repeat": item.repeat}

    async def run(
        self,
        player: Player,
        command: Start | Regenerate,
        dependencies: Mapping[str, Any] | None = None,
        environment: Environment | None = None,
    ) -> RunOutput:
        async def send(command: Command) -> RunOutput:
            call = calls.prepare(player.team, command, player.tree, dependencies, player.model)
            shared = {"batch": self.heading.batch, "batch_limits": self.budget, "read_only": player.read_only}
            call.command = call.command.model_copy(update=shared | {"environment": environment and environment.key})
            call.cancel_if_left, call.environment, call.step_model = False, environment, player.step_model
            output: RunOutput = await calls.carry_out(player.team, call, warn=False)
            return output

        run = await send(command)
        if self.resumed and not (self.halted or environment) and (again := _going_on(player, command, run)):
            run = await send(again)
        if cause_of(run) in (BUDGET, FATAL):
            self.halted = self.halted or run.error
        return run


def _going_on(player: Player, command: Start | Regenerate, run: RunOutput) -> Resume | None:
    """A repeated command returns an ended run as it is. This restarts those that should not stay ended."""
    unknown = [each for each in run.requirements if each.kind == "unknown_outcome" and player.retry_unknown]
    settled = run.is_paused and not run.requirements
    if not (cause_of(run) in (BUDGET, FATAL, OFFLINE) or unknown or settled or (player.retry_failed and broke(run))):
        return None
    same = {name: getattr(command, name) for name in ("run_id", "session_id", "limits", "model", "reuse")}
    return Resume(**same, resolutions={each.id: _RETRY for each in unknown})


def broke(run: RunOutput) -> bool:
    """Whether a fault ended it. A team that chose to give up gets no second try, which would raise its score."""
    answers = [step for step in run.steps if step.kind in ("ask", "refuse")]
    return run.stop_reason == "error" or (run.stop_reason == "aborted" and bool(answers and answers[-1].error))


def cause_of(run: RunOutput) -> str | None:
    if run.status in ANSWERED:
        return None
    if run.fatal:
        return FATAL
    if run.batch_budget_spent:
        return BUDGET
    return PAUSED if run.is_paused else run.stop_reason or "error"


def copy_of(team: Runnable[Any], db: Db | None) -> Runnable[Any]:
    """Its definition is worked out afresh, and its attributes can be set."""
    if not isinstance(team, Runnable):
        raise ConfigurationError(f"An evaluation needs a Team or an Agent, and this is a {type(team).__name__}.")
    check_type("db", db, Db, "a database, such as SqliteDb(db_file=...)")
    own = copy.copy(team)
    own.db = db or team.db
    return own
