from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from teamtape.protocols.context import BuiltIn, author_of, by_member, feedback_in, rejection, standing
from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Refuse, Rejection, Roster, Route, View
from teamtape.schema.base import Json, as_text
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import SUPERVISOR, Decision

_ACTIONS = {
    "delegate": "give the assignee a task",
    "revise": "send the work back to the assignee, and say in the task what must change",
    "finish": "make the latest work the team's answer",
    "abort": "give up",
}


@dataclass(frozen=True)
class Hierarchical(BuiltIn):
    """A supervisor chooses each step. An invalid decision is refused, and the supervisor is told why."""

    name = "hierarchical"
    supervised = True

    supervisor: Any = None
    """An `Agent`, or a function that returns a `Decision`. Without one, the team's model supervises."""
    max_revisions: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("max_revisions")
        given = self.supervisor
        if isinstance(given, type) or not (given is None or callable(given) or hasattr(given, "instructions")):
            raise ConfigurationError(f"Hierarchical: supervisor must be an Agent or a function, and is {given!r}.")

    def decide(self, view: View) -> Moves:
        if not view.steps or view.steps[-1].member != SUPERVISOR:
            return [self._consult(view)]
        last = view.steps[-1]
        if last.error is not None:
            return Abort(f"The supervisor failed: {last.error}", "error")
        decision = _read(last.output)
        if isinstance(decision, Refuse):
            return [decision]
        if decision.action == "abort":
            return Abort(decision.reason or "The supervisor gave up.")
        if decision.action != "finish":
            return [self._assign(view, decision)]
        if objection := self._objection(view, "finish"):
            return [Refuse(objection)]
        assert view.work is not None
        return Finish(view.work.id, decision.reason)

    def _assign(self, view: View, decision: Decision) -> Ask | Refuse:
        member, review = decision.assignee, rejection(view)
        revising = decision.action == "revise"
        if revising and not member and view.work:
            member = view.work.member
        # Handing rejected work back is a revision by any name, or the limit would be easy to dodge.
        revising |= review is not None and review.round == view.round and member == author_of(view, review)
        if objection := self._objection(view, "revise" if revising else "delegate"):
            return Refuse(objection)
        allowed = view.workers if revising else _assignable(view)
        if member is None or member not in allowed:
            return Refuse(f"{_why_not(view, member, revising)} The assignee must be one of: {', '.join(allowed)}.")
        feedback = None if member == view.reviewer else feedback_in(review)
        if revising and feedback is None:
            feedback = decision.reason or decision.task or "The supervisor wants the work revised."
        return self._ask(
            view,
            member,
            decision.task or "",
            feedback=feedback,
            new_round=revising,
            reason=decision.reason,
            decided_by=SUPERVISOR,
        )

    def _objection(self, view: View, action: str) -> str | None:
        if action in ("revise", "finish") and view.work is None:
            return f"There is no work to {action} yet. Delegate first."
        if action == "revise" and view.round > self.max_revisions:
            return f"No revision is left: max_revisions is {self.max_revisions}."
        if action == "finish" and view.require_approval and not (view.verdict and view.verdict.approved):
            return f"Finishing needs the approval of {view.reviewer}. {_state_of_work(view)}"
        return None

    def _consult(self, view: View) -> Ask:
        legal = [action for action in _ACTIONS if self._objection(view, action) is None]
        refused = view.steps[-1].reason if view.steps and view.steps[-1].kind == "refuse" else None
        return Ask(
            SUPERVISOR,
            self._rules(view, legal),
            self._supervisor_sees(view),
            feedback=refused and f"Your last move was refused. {refused}",
            schema=_schema(legal, _assignable(view)),
            enforce=False,
            reason="Its last move was refused." if refused else "The supervisor decides each move.",
            max_chars=self._context_of(SUPERVISOR).max_chars,
        )

    def _supervisor_sees(self, view: View) -> Sequence[int]:
        chosen = by_member(self.context).get(SUPERVISOR)
        if chosen and chosen.sees not in (None, "everything"):
            return self._context_of(SUPERVISOR).steps(view)
        # A function pays nothing for a long history.
        if callable(self.supervisor) or self._context_of(SUPERVISOR).sees == "everything":
            return range(len(view.steps))
        return standing(view.steps, (*view.members, SUPERVISOR))

    def _rules(self, view: View, legal: Sequence[str]) -> str:
        roles = {name: view.roles.get(name, "") for name in view.members}
        if view.reviewer:
            roles[view.reviewer] = f"Approves or rejects the latest work. {roles[view.reviewer]}".strip()
        lines = [
            "You supervise a team, and do none of the work yourself. Its members are:",
            *(f"- {name}: {role}".removesuffix(": ") for name, role in roles.items()),
            _state_of_work(view),
            f"Finishing needs the approval of {view.reviewer}, and a later change voids it." * view.require_approval,
            f"Revisions left: {self.max_revisions - view.round + 1}.",
            "Reply with one move: a JSON object with action, reason, assignee and task. The actions open to you are:",
            *(f"- {action}: {_ACTIONS[action]}" for action in legal),
        ]
        return "\n".join(filter(None, lines))

    def check(self, roster: Roster) -> Sequence[Route]:
        if self.supervisor is None and not roster.has_model:
            raise ConfigurationError("The hierarchical protocol needs a supervisor. Pass supervisor= to it, or model=.")
        self._check_team(roster, asks_reviewer=True)
        approved = f", if {roster.reviewer} approved the latest work" if roster.require_approval else ""
        revisions = f"in a new round, at most {self.max_revisions} times"
        return (
            Route("at the start, and after a member answers or fails", "the supervisor"),
            *([Rejection(f"{roster.reviewer} rejects", "the supervisor")] if roster.reviewer else []),
            Route("the supervisor delegates", f"the one named, of: {', '.join(roster.members)}"),
            Route("the supervisor revises", f"the one named, {revisions}, of: {', '.join(roster.workers)}"),
            Route("the supervisor finishes", f"finish{approved}"),
            Route("the supervisor aborts or fails", "abort"),
            Route("a move is refused", "the supervisor, which is told why"),
        )


def _read(output: Json) -> Decision | Refuse:
    if not isinstance(output, Mapping):
        return Refuse(f"A move is a JSON object with an action, and this is not: {as_text(output)[:200]}")
    given = {key: value for key, value in output.items() if value is not None}
    if isinstance(action := given.get("action"), str):
        given["action"] = action.strip().lower()
    try:
        return Decision.model_validate(given)
    except ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        return Refuse(f"The move is malformed. {faults}.")


def _assignable(view: View) -> tuple[str, ...]:
    """Each version of the work is judged once, so that asking until the reviewer gives in is no way to approval."""
    return view.members if view.work and view.verdict is None else view.workers


def _why_not(view: View, member: str | None, revising: bool) -> str:
    if not member:
        return "The move names no assignee."
    if member != view.reviewer:
        return f"There is no member {member[:200]!r}."
    return "The reviewer judges work, and does not revise it." if revising else _state_of_work(view)


def _state_of_work(view: View) -> str:
    if view.work is None:
        return "There is no work yet."
    judged = "unreviewed" if view.verdict is None else "approved" if view.verdict.approved else "rejected"
    return f"The latest work is by {view.work.member}" + (f", and is {judged}." if view.reviewer else ".")


def _schema(actions: Sequence[str], assignees: Sequence[str]) -> dict[str, Json]:
    # The reason comes first, so that a model thinks before it commits to a move.
    properties = {
        "reason": {"type": "string"},
        "action": {"type": "string", "enum": list(actions)},
        "assignee": {"anyOf": [{"type": "string", "enum": list(assignees)}, {"type": "null"}]},
        "task": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    return {
        "title": "Decision",
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
