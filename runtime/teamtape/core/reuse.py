"""Which recorded results a run may take instead of paying again."""

from collections.abc import Iterable

from teamtape.core.state import Exchange, Lookup, Origin, RunState, StepState
from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import ModelRequest, content_of
from teamtape.schema.events import NO_CHANGE, Answered, AttemptFailed, Delta, Fork, Plan, Replied, Reused
from teamtape.schema.steps import SELF, Verdict


def recorded_result(run: RunState, step: StepState) -> Reused | Answered | None:
    """A result of the fork's base that answers this ask, or a person's correction of it."""
    if (source := run.looks_up) is None or step.reopened or step.exchanges or step.resumes:
        return None
    (fork, base, by_content), member = source, step.plan.member
    if member in fork.rerun:
        return None
    if by_content and (member not in fork.trust or _holds_forced(run, fork, step)):
        return None
    if found := _match(run, source, step):
        # With another model, the leader's delegations are still kept; only its answer is that model's to write.
        result = base.steps[found.source].result
        return None if member == SELF and fork.model and not (result and result.moves) else found
    used = any(
        other.plan.member == member and other.result and other.result.corrected and other.reused_from is None
        for other in run.steps
    )
    if member in fork.outputs and not used:
        try:
            output = corrected(run, step.plan, fork.outputs[member])
            return Answered(step=step.id, output=output, state=_state_replaced(run, base, step), corrected=True)
        except Mismatch as mismatch:
            return Answered(step=step.id, error=f"Its correction does not fit: {mismatch}.", corrected=True)
    return None


def _state_replaced(run: RunState, base: RunState, step: StepState) -> Delta:
    """A correction replaces words. What the member did still happened, unless it is now asked something else."""
    old = [each for each in base.steps if each.plan.member == step.plan.member and each.result][-1:]
    is_same = old and _key(base, old[0], by_content=False) == _key(run, step, by_content=False)
    return old[0].result.state if is_same and old[0].result else NO_CHANGE


def corrected(run: RunState, plan: Plan, output: Json) -> Json:
    if plan.reviews is not None:
        return OutputSchema.of(Verdict).read(output)
    outline = run.definition.outline.members.get(plan.member or "")
    schema = plan.output_schema or (outline and outline.output_schema)
    return OutputSchema(schema, enforce=plan.enforce).read(output) if schema else output


def _holds_forced(run: RunState, fork: Fork, step: StepState) -> bool:
    waiting = [run.definition.outline.members[step.plan.member or ""]]
    while waiting:
        outline = waiting.pop()
        if outline.name in fork.rerun:
            return True
        waiting += outline.members.values()
    return False


def _match(run: RunState, source: Lookup, step: StepState) -> Reused | None:
    (fork, base, by_content), member = source, step.plan.member
    candidates = [old for old in base.steps if old.plan.member == member and old.result]
    # A member's last word is asked for again if it was a failure, or is being corrected.
    if candidates and (member in fork.outputs or _failed(candidates[-1])):
        candidates.pop()
    taken = {other.reused_from for other in run.steps}
    key = _key(run, step, by_content)
    for old in candidates:
        if old.id not in taken and not (by_content and _failed(old)) and _key(base, old, by_content) == key:
            return Reused(step=step.id, source=old.id)
    return None


def _failed(step: StepState) -> bool:
    return step.result is not None and step.result.error is not None


def _key(run: RunState, step: StepState, by_content: bool) -> str:
    plan = step.plan
    seen = run.steps[: step.group] if plan.member == SELF else [run.steps[number] for number in plan.sees]
    asked: tuple[Json, ...]
    asked = plan.task, plan.feedback, plan.output_schema, plan.model, plan.offers, plan.max_chars, plan.summary
    member = run.definition.outline.members.get(plan.member or "")
    if member and member.remembers:
        seen = [*seen, *(other for other in run.steps[: step.group] if other.plan.member == plan.member)]
    if not by_content:
        # A rerun has its source's input and starting state, whatever pre-hooks make of them this time.
        written = run.changes_by_steps(step.group)[0]
        return digest(asked, written.put, written.drop, [_identity(other) for other in seen])
    attached = [*map(content_of, run.started.images + run.started.files)]
    context = (attached, run.input, run.instructions, run.session_state(step.group))
    said = [message.model_dump(mode="json") for message in run.given]
    asked += (run.terms.permissions, said, [each.text for each in run.heard[: step.heard]])
    return digest(asked, context, plan.round, member and member.fingerprint, [_content(other) for other in seen])


def _identity(step: StepState) -> Json:
    return step.plan.reason if step.plan.member is None else (step.origin.run_id, step.origin.step)


def _content(step: StepState) -> Json:
    result = step.result
    moves = [(move.name, move.arguments) for move in result.moves] if result else []
    return (step.plan.member, step.plan.task, step.plan.reason, result and (result.output, result.error), moves)


def counterpart(run: RunState, step: StepState) -> Origin | None:
    """Where the same member did the same turn in the run being reused. Its unchanged calls can still be taken."""
    if (source := _drawn_on(run, step.plan.member)) is None:
        return None
    turn = sum(other.plan.member == step.plan.member for other in run.steps[: step.id])
    old = [other.origin for other in source.base.steps if other.plan.member == step.plan.member][turn : turn + 1]
    return old[0].pinned(source.fork) if old else None


def _drawn_on(run: RunState, name: str | None) -> Lookup | None:
    """The run that this one reuses call by call, unless `name` must work again."""
    source = run.looks_up
    return source if source and source.by_content and source.fork is run.fork and name not in run.fork.rerun else None


def request_digest(model: dict[str, Json], request: ModelRequest) -> str:
    said = [
        (
            message.role,
            [*map(content_of, message.parts)],
            [(call.name, call.arguments) for call in message.tool_calls],
        )
        for message in request.messages
    ]
    tools = [(spec.name, spec.description, spec.parameters) for spec in request.tools]
    return digest(model, said, tools, request.tool_choice, request.output_schema)


def recorded_reply(run: RunState, step: StepState, request: str) -> Replied | None:
    """The reply of the fork's base to this very request. Each is taken once, so repeated requests stay separate."""
    if (source := _drawn_on(run, run.name)) is None:
        return None
    old = [
        exchange.replied
        for other in (*source.base.steps, *source.base.compactions)
        for exchange in other.exchanges
        if exchange.replied.request == request and _is_known_whole(exchange)
    ]
    taken = _times_answered(request, (*run.steps, *run.compactions))
    return old[taken] if taken < len(old) else None


def recorded_failure(run: RunState, request: str) -> AttemptFailed | None:
    failures = source.base.failures if (source := _drawn_on(run, run.name)) else ()
    return next((each for each in failures if each.gave_up and each.gave_up.request == request), None)


def _is_known_whole(exchange: Exchange) -> bool:
    """Format 1 did not record that a reply was cut off, only that it was discarded."""
    return exchange.discarded is None or bool(exchange.discarded.retort) or exchange.replied.finish != "stop"


def _times_answered(request: str, steps: Iterable[StepState]) -> int:
    return sum(exchange.replied.request == request for step in steps for exchange in step.exchanges)


def sample_of(run: RunState, step: StepState, sample: str) -> str:
    """The sample of a member's run. Two asks that may send the same request never have the same one.

    It does not depend on the step's number, so a member keeps its replies when the team around it changes.
    """
    plan, member = step.plan, run.definition.outline.members.get(step.plan.member or "")
    ask = (member and member.members and member.name, plan.task, plan.feedback, _earlier_alike(step, run.steps))
    return digest(sample, ask) if any(ask) else sample


def _earlier_alike(step: StepState, steps: list[StepState]) -> int:
    ask = step.plan.member, step.plan.task, step.plan.feedback
    return sum(
        other.id < step.id and (other.plan.member, other.plan.task, other.plan.feedback) == ask for other in steps
    )


def reply_key(run: RunState, step: StepState, sample: str, request: str) -> str:
    """What the index of replies knows a call by: its sample, its request, and how often that was asked before."""
    if step.covers:
        return digest(sample, run.name, request, _times_answered(request, run.compactions), 0)
    before = _times_answered(request, (*run.steps[: step.group], step))
    return digest(sample, run.name, request, before, _earlier_alike(step, run.steps[step.group :]))
