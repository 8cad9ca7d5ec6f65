"""Simulated users: an agent or a function that writes each turn of a conversation after the first."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from teamtape.core.conversation import opening_of
from teamtape.engine.run import describe
from teamtape.engine.spec import SpecTree
from teamtape.evaluation.batches.runner import Player, Runner, cause_of, copy_of
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.results import conversation_of
from teamtape.evaluation.scorers import text_of
from teamtape.schema.base import valid_text
from teamtape.schema.errors import ConfigurationError, bad_value, check_count
from teamtape.schema.messages import Reuse, Start
from teamtape.schema.outputs import RunOutput
from teamtape.stores.db import Db, replay_run
from teamtape.stores.evaluation_records import BUDGET, FATAL, OFFLINE, USER, Item, OtherRun
from teamtape.team.runnable import Runnable
from teamtape.tools import call_by_name
from teamtape.tools.calling import parameters_of

MAX_TURNS = 50
STOP_ON = "###STOP###"
_OPENING = "You play the user in a conversation with an assistant, and you speak first. Once it is over, reply with {}"


class UserFailed(Exception):
    def __init__(self, cause: str, error: str | None) -> None:
        super().__init__(f"The simulated user failed. {error}")
        self.cause = cause


class User:
    def __init__(self, db: Db, options: Mapping[str, Any]) -> None:
        self._given = given = options["user"]
        self.max_turns = check_count(
            "max_turns", MAX_TURNS if options.get("max_turns") is None else options["max_turns"]
        )
        self.stop_on = STOP_ON if options.get("stop_on") is None else options["stop_on"]
        if not (isinstance(self.stop_on, str) and self.stop_on.strip()):
            raise bad_value("stop_on", self.stop_on, "text that is not empty")
        self.player: Player | None = None
        if isinstance(given, Runnable):
            self.player = Player(remembering(copy_of(given, db)), offline=options.get("offline", False))
            self.player.retry_failed = True
        else:
            self._check_function(given)

    @staticmethod
    def _check_function(given: Any) -> None:
        if not callable(given):
            raise bad_value("user", given, "an Agent, or a function of row and messages")
        needed = {
            name
            for name, each in parameters_of(given).items()
            if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        if others := sorted(needed - {"row", "messages"}):
            raise ConfigurationError(f"The function for user= may take row and messages, and not {others[0]}.")

    @property
    def code(self) -> SpecTree | Any:
        return self.player.tree if self.player else self._given

    async def next_turn(
        self,
        runner: Runner,
        item: Item,
        turns: Sequence[RunOutput],
        next_id: str,
        reuse: Reuse | None,
        runs: list[OtherRun],
        variant: str,
    ) -> str | None:
        """What the user says next, or None once the conversation is over. An agent's run is added to `runs`."""
        if len(turns) >= self.max_turns:
            return None
        if self.player:
            run = await runner.run(self.player, self._command(runner, item, turns, reuse, variant, is_first=not runs))
            runs.append(OtherRun(run.run_id, "user", run.metrics))
            if cause := cause_of(run):
                raise UserFailed(cause if cause in (BUDGET, FATAL, OFFLINE, "blocked") else USER, run.error or cause)
            said = text_of(run.content)
        elif runner.resumed and (begun := await replay_run(runner.db, next_id, None, None)):
            return str(begun.top.started.input)  # The function might not say the same again.
        else:
            try:
                said = await call_by_name(
                    self._given,
                    {"row": Row(copy.deepcopy(item.row), item.position), "messages": conversation_of(turns)},
                )
            except Exception as error:
                raise UserFailed(USER, describe(error)) from None
        if said is not None and not (isinstance(said, str) and said.strip()):
            raise UserFailed(USER, f"It must return text that is not empty, or None, and returned {said!r:.80}.")
        return None if said is None or self.stop_on in said else valid_text(said)

    def _command(
        self, runner: Runner, item: Item, turns: Sequence[RunOutput], reuse: Reuse | None, variant: str, is_first: bool
    ) -> Start:
        """The agent has a session of its own, in which the roles are swapped."""
        session_id, heard = user_session(turns[0].session_id), text_of(turns[-1].content).strip() or "(No answer.)"
        asked: Any = heard
        if is_first:
            swapped = {"user": "assistant", "assistant": "user"}
            asked = [
                {"role": "user", "content": _OPENING.format(self.stop_on)},
                *({"role": swapped[role], "content": text} for role, text in _said_before(item, turns)),
                {"role": "user", "content": heard},
            ]
        return Start(
            run_id=f"{session_id}-{len(turns)}",
            session_id=session_id,
            input=asked,
            metadata=runner.metadata(item) | {"row": item.row},
            sample=runner.sample(item, "user", len(turns), *filter(None, [variant])),
            reuse=reuse and reuse.model_copy(update={"force": ()}),
        )


def _said_before(item: Item, turns: Sequence[RunOutput]) -> list[tuple[str, str]]:
    """All up to the latest answer."""
    opening = opening_of(item.input)
    given = [each for each in opening["messages"] if each.role in ("user", "assistant") and each.content]
    later = [
        said
        for done, turn in pairwise(turns)
        for said in (("assistant", text_of(done.content)), ("user", text_of(turn.input)))
    ]
    return [*((each.role, each.content) for each in given), ("user", text_of(opening["input"])), *later]


def user_session(session_id: str) -> str:
    return f"{session_id}-user"


def remembering(team: Runnable[Any]) -> Runnable[Any]:
    """Turn history on in a copy of a team. It gets the whole conversation, unless it has a window of its own."""
    if not team._has_window and team.num_history_runs == 3:
        team.num_history_runs = None
    team.add_history_to_context = True
    return team
