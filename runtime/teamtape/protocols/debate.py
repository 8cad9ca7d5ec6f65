import json
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from teamtape.protocols.context import BuiltIn, one_of
from teamtape.protocols.failure import too_few
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Roster, Route, View
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import SELF, Step

_CLOSING = 'End with one line that holds only your conclusion, in as few words as you can: "Answer: ...".'
_OPENING = f"Answer the request on your own. {_CLOSING}"
_REBUTTAL = f"Weigh the others' answers against yours, and answer again. Change your mind only for cause. {_CLOSING}"
_CONCLUSION = re.compile(r"\banswer[*_ ]*[:：][*_\s]*(.+)", re.IGNORECASE)
_TIES = {"first": "the answer of the earliest member", "leader": "the leader decides", "abort": "abort"}


@dataclass(frozen=True)
class Debate(BuiltIn):
    """Members answer alone, then see each other's answers for some rounds. Each one's last answer is its vote."""

    name = "debate"

    rounds: int = 2
    """How often members answer again, unless they agree. With 0 it is a plain vote."""
    ties: str = "first"
    """`"first"` takes the tied answer of the member listed earliest; `"leader"` asks the team's model; `"abort"`."""
    key: Callable[[Json], Hashable] | None = None
    """Answers with equal keys are votes for the same thing. Without it, their conclusions are compared."""
    min_successes: int = 1
    """A member that fails leaves the debate, and with fewer than this left the run aborts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key is not None and not callable(self.key):
            raise self._error(f"key must be a function of an answer, and is {self.key!r}.")
        self._count("rounds")
        self._keep(ties=one_of("Debate: ties", self.ties, list(_TIES), "ties"))
        self._count("min_successes", least=1)

    def decide(self, view: View) -> Moves:
        if not view.steps:
            return [self._ask(view, name, _OPENING, reason="Each member answers alone.") for name in view.workers]
        if (last := view.steps[-1]).member == SELF:
            return Finish(last.id, "The leader settled the tie.") if last.ok else Abort(last.error or "", "error")
        latest = list({step.member: step for step in view.steps}.values())
        if abort := too_few(latest, self.min_successes):
            return abort
        votes = [step for step in latest if step.ok]
        camps: dict[Hashable, list[Step]] = {}
        for step in votes:
            camps.setdefault((self.key or _conclusion)(step.output), []).append(step)
        if len(camps) == 1:
            return Finish(votes[0].id, f"{len(votes)} of {len(latest)} members answered, and they agree.")
        if view.round > self.rounds:
            return self._tally(list(camps.values()), len(votes))
        sees, reason = [step.id for step in votes], "The members disagree."
        return [
            self._ask(view, step.member or "", _REBUTTAL, sees=sees, new_round=True, reason=reason) for step in votes
        ]

    def _tally(self, camps: Sequence[Sequence[Step]], voters: int) -> Moves:
        most = max(map(len, camps))
        leading = [camp[0] for camp in camps if len(camp) == most]
        if len(leading) == 1:
            return Finish(leading[0].id, f"The answer of {leading[0].member} has {most} of {voters} votes.")
        tie = f"The answers of {', '.join(step.member or '' for step in leading)} are tied at {most} of {voters} votes."
        if self.ties == "leader":
            return [Ask(SELF, f"{tie} Decide between them, and answer the user.", reason=tie)]
        return Abort(tie) if self.ties == "abort" else Finish(leading[0].id, f"{tie} The earliest member's wins.")

    def check(self, roster: Roster) -> Sequence[Route]:
        self._check_team(roster, needs_leader=self.ties == "leader")
        if len(roster.workers) < (needed := max(2, self.min_successes)):
            raise ConfigurationError(f"This debate needs {needed} members, and has {len(roster.workers)}.")
        if not self.rounds and self._has_context():
            self._warn("context has no effect with rounds=0, since members answer only once, and alone.")
        again = Route("the answers differ", f"all again, in a new round, at most {self.rounds} times")
        return (
            Route("at the start", f"in parallel, and alone: {', '.join(roster.workers)}"),
            Route("the answers agree", "finish"),
            *([again] if self.rounds else []),
            Route("they still differ", "finish with the answer that most gave"),
            Route("the vote is tied", _TIES[self.ties]),
            Route("a member fails", f"it leaves the debate; abort if fewer than {self.min_successes} are left"),
        )


def _conclusion(output: Json) -> str:
    """What follows the last "Answer:", or else the whole answer, whatever its letter case, spacing and full stop."""
    if not isinstance(output, str):
        return json.dumps(output, sort_keys=True)
    text = (_CONCLUSION.findall(output) or [output])[-1]
    return " ".join(text.casefold().split()).rstrip(".!。！*_\"'` ").lstrip("*_\"'` ")
