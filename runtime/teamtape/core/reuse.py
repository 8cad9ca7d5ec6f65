"""Which recorded results a run may take instead of paying again."""

from collections.abc import Iterable, Sequence

from teamtape.core.merge import combined
from teamtape.core.state import Exchange, Lookup, RunState, StepState
from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.core.targets import changes_at, is_redone, same_turn
from teamtape.schema.base import Json, as_text, digest, json_or
from teamtape.schema.chat import Message, ModelRequest, ToolCall, Usage, content_of
from teamtape.schema.codec import decode_specs
from teamtape.schema.events import NO_CHANGE, Answered, AttemptFailed, Discarded, Event, Fork, Plan, Replied, Reused
from teamtape.schema.steps import SELF, Move, Verdict


def recorded_result(run: RunState, step: StepState) -> Sequence[Event]:
    """The events by which a result of the fork's base, or a person's correction of it, answers this ask."""
    if (source := run.looks_up) is None or step.reopened or step.exchanges or step.resumes:
        return ()
    (fork, base, by_content), member = source, step.plan.member
    change, inside = changes_at(run, step)
    if change and change.kind == "correct":
        return () if by_content else _correction(run, step, same_turn(run, step), change.output)
    if member in fork.rerun or inside or is_redone(run, step):
        return ()
    if by_content and (member not in fork.trust or _holds_forced(run, fork, step)):
        return ()
    if change and (old := same_turn(run, step)) and old.result:
        return [Reused(step=step.id, source=old.id)]
    if found := _match(run, source, step):
        # With another model, the leader's delegations are still kept; only its answer is that model's to write.
        result = base.steps[found.source].result
        return () if member == SELF and fork.model and not (result and result.moves) else [found]
    used = any(
        other.plan.member == member
        and other.result
        and other.result.corrected
        and other.reused_from is None
        and changes_at(run, other)[0] is None
        for other in run.steps
    )
    if member not in fork.outputs or used:
        return ()
    last = next((each for each in reversed(base.steps) if each.plan.member == member and each.result), None)
    return _correction(run, step, last, fork.outputs[member])


def late_correction(run: RunState, step: StepState) -> Sequence[Event]:
    """Where tools run again, a corrected step first does all that it did, and only then is its output replaced."""
    if step.result is None or not (run.looks_up and run.looks_up.by_content):
        return ()
    if (change := changes_at(run, step)[0]) is None or change.kind != "correct":
        return ()
    *replies, answered = _correction(run, step, None, change.output)
    last = step.exchanges[-1] if step.exchanges else None
    is_answer = last and not last.discarded and step.result.error is None
    discarded = [Discarded(step=step.id, reason="It was corrected.")] if is_answer else []
    return [*discarded, *replies, answered.model_copy(update={"state": step.result.state})]


def _correction(run: RunState, step: StepState, old: StepState | None, given: Json) -> list[Event]:
    """It replaces words. What the step did still happened, unless it is now asked something else."""
    try:
        output, moves = corrected(run, step.plan, given)
    except Mismatch as mismatch:
        return [Answered(step=step.id, error=f"Its correction does not fit: {mismatch}.", corrected=True)]
    state = combined(old.deltas()) if old and _is_asked_the_same(run, step, old) else NO_CHANGE
    moves = tuple(
        move.model_copy(update={"id": f"call_{digest(run.run_id, step.id, n)}"}) for n, move in enumerate(moves)
    )
    answered = Answered(step=step.id, output=output, moves=moves, state=state, corrected=True)
    if step.is_member:
        return [answered]
    # A leader is later shown its own words, so these become a reply. It has no request, and so is no call.
    calls = tuple(ToolCall(id=move.id, name=move.name, arguments=as_text(move.arguments)) for move in moves)
    message = Message(role="assistant", tool_calls=calls) if calls else Message.of("assistant", as_text(output))
    return [Replied(step=step.id, message=message, usage=Usage(), model="", request="", reused=True), answered]


def _is_asked_the_same(run: RunState, step: StepState, old: StepState) -> bool:
    assert run.looks_up is not None
    return _key(run.looks_up.base, old, by_content=False) == _key(run, step, by_content=False)


def corrected(run: RunState, plan: Plan, given: Json) -> tuple[Json, tuple[Move, ...]]:
    """A correction as an output, or where the step was offered moves, as those. Raises `Mismatch`."""
    offered, listed = {spec.name for spec in decode_specs(plan.offers)}, given if isinstance(given, list) else [given]
    if offered and listed and all(isinstance(each, dict) and {"name", "arguments"} <= each.keys() for each in listed):
        if others := [each["name"] for each in listed if each["name"] not in [*offered]]:
            raise Mismatch(f"it calls {others[0]}, and the step may call only {', '.join(sorted(offered))}")
        arguments = [
            json_or(each["arguments"]) if isinstance(each["arguments"], str) else each["arguments"] for each in listed
        ]
        if not all(isinstance(each, dict) for each in arguments):
            raise Mismatch("a call's arguments are not an object")
        return None, tuple(
            Move(name=each["name"], arguments=given) for each, given in zip(listed, arguments, strict=True)
        )
    if plan.reviews is not None:
        return OutputSchema.of(Verdict).read(given), ()
    outline = run.definition.outline if plan.member == SELF else run.definition.outline.members.get(plan.member or "")
    schema = plan.output_schema or (outline and outline.output_schema)
    return OutputSchema(schema, enforce=plan.enforce).read(given) if schema else given, ()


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
    if candidates and (member in fork.outputs or (_failed(candidates[-1]) and not fork.keeps_failures)):
        candidates.pop()
    taken = {*(other.reused_from for other in run.steps), *(change.steps[0] for change in fork.changes)}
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


def fork_of_member(run: RunState, step: StepState) -> Fork | None:
    """How a member's run draws on the same turn in the fork's base: for its replies, or for changes inside it."""
    if (source := run.looks_up) is None or is_redone(run, step) or (old := same_turn(run, step)) is None:
        return None
    fork, inside, origin = source.fork, changes_at(run, step)[1], old.origin.pinned(source.fork)
    own: dict[str, Json] = {"base": origin.child, "position": origin.position, "changes": inside, "source": None}
    if source.by_content:
        return fork.model_copy(update=own) if _drawn_on(run, step, step.plan.member) else None
    if not inside:
        return None
    # A team that is now asked something else can keep nothing.
    is_same = step.plan.member not in fork.rerun and _is_asked_the_same(run, step, old)
    everyone = () if is_same else (SELF, *run.definition.outline.members[step.plan.member or ""].members)
    return fork.model_copy(update=own | {"rerun": everyone, "outputs": {}, "model": None, "steering": run.steering})


def _drawn_on(run: RunState, step: StepState, name: str | None) -> Lookup | None:
    """The run that this one reuses call by call, unless `name` or the step must work again."""
    if (source := run.looks_up) is None or not source.by_content or source.fork is not run.fork:
        return None
    return None if name in source.fork.rerun or is_redone(run, step) else source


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
    if (source := _drawn_on(run, step, run.name)) is None:
        return None
    old = [
        exchange.replied
        for other in (*source.base.steps, *source.base.compactions)
        for exchange in other.exchanges
        if exchange.replied.request == request and _is_known_whole(exchange)
    ]
    taken = _times_answered(request, (*run.steps, *run.compactions))
    return old[taken] if taken < len(old) else None


def recorded_failure(run: RunState, step: StepState, request: str, offline: bool) -> AttemptFailed | None:
    source = _drawn_on(run, step, run.name)
    failures = source.base.failures if source and (offline or source.fork.keeps_failures) else ()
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
