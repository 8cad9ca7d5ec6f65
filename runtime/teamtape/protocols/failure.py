"""What becomes of a member's failed step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from teamtape.protocols.interface import Abort, Ask, Roster, Route
from teamtape.protocols.settings import (
    OTHERS,
    Settings,
    by_member,
    check_members,
    flag,
    one_of,
    per_member,
    whole_number,
)
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import Step


@dataclass(frozen=True)
class Retry(Settings):
    """Ask a failed member again. It takes up where it failed, so the tools it has called are not called twice."""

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
        self._keep(
            times=whole_number("Retry", "times", self.times),
            with_error=flag("Retry: with_error", self.with_error),
            then=one_of("Retry: then", self.then, ("abort", "skip"), "then"),
        )
        if not self.times and (self.model is not None or self.with_error):
            self._warn(f"{'with_error' if self.model is None else 'model'} has no effect with times=0.")


OnFailure = str | Retry | Mapping[str, Any]


def checked_on_failure(value: object) -> OnFailure:
    return per_member("on_failure", value, Retry, _as_policy)


def _as_policy(value: object) -> str | Retry:
    if isinstance(value, Retry):
        return value
    if isinstance(value, Mapping):
        return Retry(**value)
    word = one_of("on_failure", value, ("abort", "skip", "retry"), "on_failure")
    return Retry() if word == "retry" else word


def _policy_of(on_failure: OnFailure, member: str | None) -> Retry:
    policies = by_member(on_failure)
    policy = policies.get(member or "", policies.get(OTHERS, "abort"))
    return policy if isinstance(policy, Retry) else Retry(times=0, then=policy)


def after_failure(on_failure: OnFailure, attempts: Sequence[Step], max_chars: int | None) -> Ask | Abort | None:
    """The move that follows these failed attempts at one ask, or None to skip the member."""
    first, last = attempts[0], attempts[-1]
    policy = _policy_of(on_failure, last.member)
    if len(attempts) > policy.times:
        tries = f" {len(attempts)} times" if policy.times else ""
        return Abort(f"{last.member} failed{tries}: {last.error}") if policy.then == "abort" else None
    error = f"Your last attempt failed: {last.error}" if policy.with_error else None
    return Ask(
        last.member or "",
        first.task,
        first.sees,
        feedback="\n\n".join(filter(None, [first.feedback, error])) or None,
        model=policy.model,
        reason=f"It failed. This is retry {len(attempts)} of {policy.times}.",
        max_chars=max_chars,
        resumes=last.id,
    )


def failure_routes(on_failure: OnFailure, roster: Roster) -> list[Route]:
    """Raises `ConfigurationError` if the setting names a stranger."""
    named = [name for name in by_member(on_failure) if name != OTHERS]
    check_members("on_failure", named, roster.members, "on_failure")
    routes = []
    for name in (*named, None):
        policy = _policy_of(on_failure, name)
        retries = f"up to {policy.times} more attempts, then " if policy.times else ""
        routes.append(Route(f"{name or ('another member' if named else 'a member')} fails", retries + policy.then))
    return routes


def unused_policies(on_failure: OnFailure, roster: Roster, asked: Sequence[str]) -> list[str]:
    """A sentence for each part of the setting that can have no effect. `asked` are those whom the protocol asks."""
    policies, reasons = by_member(on_failure), []
    for key, policy in policies.items():
        covered = [name for name in asked if name == key or (key == OTHERS and name not in policies)]
        if key != OTHERS and not covered:
            reasons.append(f"on_failure has no effect on {key}, since the engine asks that reviewer.")
        elif getattr(policy, "model", None) and {roster.kinds.get(name) for name in covered} == {"function"}:
            reasons.append(f"the model of Retry has no effect on {', '.join(covered)}: a function calls no model.")
    return reasons


def too_few(steps: Sequence[Step], min_successes: int) -> Abort | None:
    """`steps` holds the last step of each member."""
    if (answered := sum(step.ok for step in steps)) >= min_successes:
        return None
    failures = " ".join(f"{step.member} failed: {step.error}" for step in steps if not step.ok)
    return Abort(f"{answered} of {len(steps)} members answered, and min_successes is {min_successes}. {failures}")
