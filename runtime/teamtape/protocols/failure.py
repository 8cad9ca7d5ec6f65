"""What becomes of a member's failed step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from teamtape.protocols.context import OTHERS, BuiltIn, Settings, by_member, check_members, one_of, per_member
from teamtape.protocols.interface import Abort, Ask, Roster, Route
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import Step


@dataclass(frozen=True)
class Retry(Settings):
    """Retry a failed member. An agent resumes where it failed, and does not repeat its tool calls."""

    times: int = 1
    model: Any = None
    """The model for the retries, in place of the member's own."""
    with_error: bool = False
    """Whether the member is told the error, as feedback."""
    then: str = "abort"
    """What follows the last failure: `"abort"` or `"skip"`."""

    def __post_init__(self) -> None:
        if self.model is not None and (isinstance(self.model, type) or not hasattr(self.model, "respond")):
            raise ConfigurationError(f"Retry: model must be a model, such as OpenAIChat(...), and is {self.model!r}.")
        self._count("times")
        self._flag("with_error")
        self._keep(then=one_of("Retry: then", self.then, ("abort", "skip"), "then"))
        if not self.times and (self.model is not None or self.with_error):
            self._warn(f"{'with_error' if self.model is None else 'model'} has no effect with times=0.")


OnFailure = str | Retry | Mapping[str, Any]


def _as_policy(value: object) -> str | Retry:
    if isinstance(value, Retry | Mapping):
        return value if isinstance(value, Retry) else Retry(**value)
    word = one_of("on_failure", value, ("abort", "skip", "retry"), "on_failure")
    return Retry() if word == "retry" else word


class WithOnFailure(BuiltIn):
    """The base of the protocols that take `on_failure=`, for all members or as a dict by member."""

    on_failure: OnFailure

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(on_failure=per_member("on_failure", self.on_failure, Retry, _as_policy))

    def _policy_of(self, member: str | None) -> Retry:
        policies = by_member(self.on_failure)
        policy = policies.get(member or "", policies.get(OTHERS, "abort"))
        return policy if isinstance(policy, Retry) else Retry(times=0, then=policy)

    def _after_failure(self, attempts: Sequence[Step]) -> Ask | Abort | None:
        """The move that follows these failed attempts at one ask, or None to skip the member."""
        first, last = attempts[0], attempts[-1]
        policy = self._policy_of(member := last.member or "")
        if len(attempts) > policy.times:
            tries = f" {len(attempts)} times" if policy.times else ""
            return Abort(f"{member} failed{tries}: {last.error}") if policy.then == "abort" else None
        error = f"Your last attempt failed: {last.error}" if policy.with_error else None
        ask = Ask(member, first.task, first.sees, "\n\n".join(filter(None, [first.feedback, error])) or None)
        reason = f"It failed. This is retry {len(attempts)} of {policy.times}."
        cap = self._context_of(member).max_chars
        return replace(ask, model=policy.model, reason=reason, max_chars=cap, resumes=last.id)

    def _failure_routes(self, roster: Roster, asked: Collection[str]) -> Iterator[Route]:
        """Also checks the setting. `asked` are those whom the protocol asks."""
        policies = by_member(self.on_failure)
        named = [name for name in policies if name != OTHERS]
        check_members("on_failure", named, roster.members, "on_failure")
        for key, policy in policies.items():
            covered = [name for name in asked if name == key or (key == OTHERS and name not in policies)]
            if key != OTHERS and not covered:
                self._warn(f"on_failure has no effect on {key}, since the engine asks that reviewer.")
            elif getattr(policy, "model", None) and {roster.kinds.get(name) for name in covered} == {"function"}:
                self._warn(f"the model of Retry has no effect on {', '.join(covered)}: a function calls no model.")
        for name in (*named, None):
            policy = self._policy_of(name)
            retries = f"up to {policy.times} more attempts, then " if policy.times else ""
            yield Route(f"{name or ('another member' if named else 'a member')} fails", retries + policy.then)


def too_few(steps: Sequence[Step], min_successes: int) -> Abort | None:
    """`steps` holds the last step of each member."""
    if (answered := sum(step.ok for step in steps)) >= min_successes:
        return None
    failures = " ".join(f"{step.member} failed: {step.error}" for step in steps if not step.ok)
    return Abort(f"{answered} of {len(steps)} members answered, and min_successes is {min_successes}. {failures}")
