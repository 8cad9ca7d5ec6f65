"""All that differs between kinds of fork. No other module looks at a fork's `mode`.

A fork is one `Started` event that refers to another run, its base, at a position on the tape. It copies nothing:
folding the fork folds its base first, and `inherit` then takes what this kind of fork keeps.

| mode       | keeps                          | then                                     | steering goes to       |
|------------|--------------------------------|------------------------------------------|------------------------|
| regenerate | the steps before the answer    | only the summary runs                    | the summary            |
| branch     | the steps up to a checkpoint   | the protocol goes on                     | the transcript         |
| follow_up  | the conversation               | a new turn starts                        |                        |
| edit       | the turn's place and history   | the turn starts with another question    | the transcript         |
| rerun      | results, looked up by origin   | the protocol decides from the start      | the members named      |
| reuse      | replies, and trusted results   | the same, in a session of its own        |                        |
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from teamtape.core import checkpoint, transcript
from teamtape.core.ids import SEPARATOR
from teamtape.core.reuse import corrected
from teamtape.core.state import CallState, Lookup, Origin, RunState, StepState
from teamtape.core.structured import Mismatch
from teamtape.core.targets import Children, changes_at, is_member, same_turn, targets
from teamtape.schema.base import Json, as_text
from teamtape.schema.errors import Advice, RunNotContinuableError
from teamtape.schema.events import NO_CHANGE, Change, Cut, Discarded, Fork, Place, Plan, RunStatus, Sent, Started
from teamtape.schema.steps import SELF

if TYPE_CHECKING:  # Reading a tape needs no messages.
    from teamtape.schema.messages import Branch, Regenerate, Start, StepRequest


class Runs(Protocol):
    def find(self, run_id: str, position: int | None = None) -> RunState | None: ...

    def position(self, run_id: str) -> int: ...


# Making a fork.


def fork_for(
    command: "Regenerate | Branch", source: RunState, position: int, owner_lives: bool, windowed: bool, runs: Children
) -> Fork:
    """Raises if the source cannot be forked so. `windowed` says whether the team has a history window."""
    if owner_lives or (command.at == "regenerate" and source.status in (RunStatus.running, RunStatus.paused)):
        raise RunNotContinuableError(
            f"Run {source.run_id} is still {source.status.name}. Let it finish or cancel it, and then go back."
        )
    fork = _regeneration(source, position) if command.at == "regenerate" else _branch(command, source, position, runs)
    windowed &= fork.mode == "follow_up"
    return fork.model_copy(update={"steering": command.steering, "model": command.model, "windowed": windowed})


def messages_for(command: "Regenerate | Branch", fork: Fork, source: RunState) -> list[Sent]:
    """What the fork has yet to hear. One that goes back to before its source's unheard messages leaves them behind."""
    goes_back = fork.mode in ("edit", "follow_up") or fork.heard is not None
    messages = [] if goes_back else list(source.inbox.values())
    if text := getattr(command, "message", None):
        ended = source.ended if source.status is RunStatus.completed else None
        answer = as_text(ended.output) if ended and fork.message_index == len(transcript.messages(source)) else None
        messages.append(Sent(id=command.run_id, text=text, answer=answer))
    return messages


def _regeneration(source: RunState, position: int) -> Fork:
    index, cut = checkpoint.before_answer(source)
    fork, changes = only_summary(source, position, cut), dict[str, Any](message_index=index)
    if (earlier := source.fork) and is_regeneration(earlier) and source.base and source.taken == source.base.taken:
        # Regenerating a regeneration keeps nothing of it, so refer past it and let no chain build up.
        changes |= {"source": source.run_id, "base": earlier.base, "position": earlier.position, "cut": earlier.cut}
    return fork.model_copy(update=changes)


def only_summary(source: RunState, position: int, cut: Cut) -> Fork:
    return Fork(mode="regenerate", base=source.run_id, position=position, cut=cut)


def _branch(command: "Branch", source: RunState, position: int, runs: Children) -> Fork:
    base, completed = source.run_id, source.status is RunStatus.completed
    if command.at == "rerun":
        return _rerun(command, source, position, runs)
    if command.at == "edit":
        return Fork(mode="edit", base=base, position=position, message_index=len(transcript.preamble(source)) - 1)
    if command.at != "end":
        return _at_checkpoint(source, position, command.at)
    end = len(transcript.messages(source)) if completed else None
    if not command.follow_up:
        return Fork(mode="branch", base=base, position=position, cut=Cut(steps=len(source.steps)), message_index=end)
    if not completed:
        raise RunNotContinuableError(
            f"Run {source.run_id} is {source.status.name}, and a follow-up needs a completed run. "
            "Go on with it first, or steer a fork of it with",
            advice=Advice("fork=True and additional_instructions=.", "--fork and --instructions."),
        )
    return Fork(mode="follow_up", base=base, position=position, message_index=end)


def _at_checkpoint(source: RunState, position: int, at: int | str) -> Fork:
    index, cut = checkpoint.at_index(source, at)
    return Fork(
        mode="branch",
        base=source.run_id,
        position=position,
        cut=cut,
        message_index=index,
        heard=checkpoint.heard_before(source, index) if source.heard or source.inbox else None,
        redoes=checkpoint.steps_across(source, index),
    )


def _rerun(command: "Branch", source: RunState, position: int, runs: Children) -> Fork:
    """A direct member's name goes on meaning that member, in steps that are new too. All else becomes changes."""
    changes: dict[tuple[int, ...], Change] = {}
    for name in (*command.rerun, *command.outputs):
        found = targets(runs, source, name)
        if is_correction := name in command.outputs:
            _, run, step = (found := found[-1:])[0]
            try:
                corrected(run, step.plan, command.outputs[name])
            except Mismatch as mismatch:
                problem = f"does not have the form asked of it: {mismatch}."
                raise ValueError(f"The correction of {_shown(name)} {problem}") from None
        for steps, _, _ in found:
            kind: Any = "correct" if is_correction else "rerun"
            change = Change(steps=steps, kind=kind, output=command.outputs.get(name), name=name)
            for other in changes.values():
                outer, inner = sorted((change, other), key=lambda each: len(each.steps))
                overlaps = inner.steps[: len(outer.steps)] == outer.steps
                if overlaps and (outer.kind == "correct" or (inner.kind == "correct" and inner.steps == outer.steps)):
                    raise ValueError(f"{_shown(other.name)} and {_shown(name)} name the same step. Keep one of them.")
            changes[steps] = change
    return Fork(
        mode="rerun",
        base=source.run_id,
        position=position,
        rerun=tuple(name for name in command.rerun if is_member(source, name)),
        outputs={name: output for name, output in command.outputs.items() if is_member(source, name)},
        changes=tuple(
            change.model_copy(update={"name": _shown(change.name)})
            for change in changes.values()
            if not is_member(source, change.name)
        ),
    )


def _shown(name: str) -> str:
    numbers = [part.removeprefix(SEPARATOR) for part in name.split("/")]
    return f"step {'/'.join(numbers)}" if all(map(str.isdecimal, numbers)) else name


def drawing_on(command: "Start", base: str, position: int) -> Fork:
    """For a run in a session of its own."""
    return Fork(
        mode="rerun" if command.keeps_results else "reuse",
        base=base,
        position=position,
        rerun=command.reuse.force if command.reuse else (),
        trust=command.trust,
        changes=(command.probe,) if command.probe else (),
        keeps_failures=command.keeps_failures,
    )


def member_fork(started: Started, ask: "StepRequest", runs: Runs) -> tuple[Started, RunState | None]:
    """A member's run takes up the unfinished run that it resumes, or else draws on the one that it is told to."""
    begun = next((place for place in ask.resumes if runs.find(*place)), None)
    if begun is None or (base := runs.find(*begun)) is None:
        base = runs.find(ask.fork.base, ask.fork.position) if ask.fork else None
        return started.model_copy(update={"fork": ask.fork}) if base else started, base
    position = begun[1] or runs.position(base.run_id)
    # Whatever is new in the brief, such as the error of the attempt before, follows the work that is kept.
    brief, asked = ask.brief, str(base.started.input)
    news = "\n\n".join(text for text in (brief.feedback, brief.instructions) if text and text not in asked)
    if ask.redoes and base.heard and base.status is RunStatus.completed:
        fork = _at_checkpoint(base, position, "last_user").model_copy(update={"steering": news or None})
        return started.model_copy(update={"fork": fork, "input": base.started.input}), base
    last = base.steps[-1] if base.steps else None
    half_done = last and not last.is_member and not (last.result and last.result.error is None)
    cut = Cut(steps=len(base.steps), exchanges=len(last.exchanges) if last and half_done else None)
    fork = Fork(
        mode="branch",
        base=base.run_id,
        position=position,
        cut=cut,
        steering=news or None,
        amends=ask.amends and base.status is RunStatus.completed,
    )
    return started.model_copy(update={"fork": fork, "input": base.started.input}), base


def request_of(command: "Regenerate | Branch") -> dict[str, Json]:
    """What makes two calls the same. Its digest is stored, so these keys never change."""
    fields = {"source", "at", "steering", "follow_up", "model", "rerun", "outputs", "replace"}
    regeneration: dict[str, Json] = {"at": "regenerate", "follow_up": None, "rerun": [], "outputs": {}}
    # Format 1 took the user's words at a checkpoint as steering, and a call that it stored is still the same call.
    words = {"steering": message} if (message := getattr(command, "message", None)) else {}
    return regeneration | command.model_dump(mode="json", include=fields) | words


# What a fork is.


def is_regeneration(fork: Fork | None) -> bool:
    return fork is not None and fork.mode == "regenerate"


def is_follow_up(fork: Fork | None) -> bool:
    return fork is not None and fork.mode == "follow_up"


def follow_up_behind(run: RunState) -> Fork | None:
    """The follow-up with which this run's turn began, if it did."""
    first: RunState | None = run
    while first and first.fork and first.fork.mode not in ("follow_up", "reuse"):
        first = first.base
    return first.fork if first and is_follow_up(first.fork) else None


def asks_the_same(fork: Fork | None) -> bool:
    """Whether it is another attempt at its base's question."""
    return fork is not None and fork.mode in ("regenerate", "branch", "rerun")


def source_of(fork: Fork | None) -> str | None:
    """The run of the same conversation that the user went back to. Drawing on another session's is not that."""
    return fork.source or fork.base if fork and fork.mode != "reuse" else None


def needs_same_team(fork: Fork) -> bool:
    """Whether today's protocol and members go on from steps that were recorded under an earlier definition."""
    return fork.mode in ("branch", "rerun")


def steers_named_members(fork: Fork | None) -> bool:
    return fork is not None and fork.mode == "rerun"


def steering_for(run: RunState, step: StepState) -> str | None:
    """A rerun steers the members named. Other forks steer the leader, or where none relays it, every member."""
    if run.fork is None or run.regenerating:
        return None
    if steers_named_members(run.fork):
        return run.steering if _is_named(run, step, run.fork) else None
    if run.steering is None and (source := run.looks_up):
        return source.fork.steering if _is_named(run, step, source.fork) else None
    return run.steering if step.plan.decided_by != SELF else None


def _is_named(run: RunState, step: StepState, fork: Fork) -> bool:
    """In a nested team, `rerun` only says that nothing can be kept."""
    change = changes_at(run, step)[0]
    return (change is not None and change.kind == "rerun") or (step.plan.member in fork.rerun and not run.path)


def steered(run: RunState, plan: Plan, number: int) -> Plan:
    """A leader has no brief, so the steering for one of its steps goes into the plan, as feedback.

    A later rerun steers that step again, or it could keep neither the step nor any that followed from it.
    """
    if plan.member != SELF or run.looks_up is None or run.looks_up.by_content:
        return plan
    step = StepState(number, len(run.steps), plan, Origin(run.run_id, number))
    if _is_named(run, step, run.looks_up.fork):
        steering = steering_for(run, step) if steers_named_members(run.fork) else None
    else:
        steering = old.plan.steering if (old := same_turn(run, step)) else None
    if steering is None:
        return plan
    feedback = "\n\n".join(filter(None, [plan.feedback, steering]))
    return plan.model_copy(update={"feedback": feedback, "steering": steering})


# What a fork keeps.


def inherit(run: RunState, fork: Fork, base: RunState) -> None:
    run.steering = fork.steering
    if fork.mode == "follow_up":
        run.prelude = (*(() if fork.windowed else base.prelude), transcript.turn_messages(base))
    elif fork.mode != "reuse":
        run.prelude = base.prelude
        _keep_conversation(run, fork, base)
    if fork.amends and fork.steering is None and (checked := base.checks.get("pre")):
        # It is the same piece of work, so its pre-hooks do not run and write a second time.
        run.checks["pre"], run.input = checked.model_copy(update={"state": NO_CHANGE}), base.input
    if fork.mode == "edit":
        run.steers_transcript = True
    if fork.mode in ("rerun", "reuse"):
        run.looks_up = Lookup(fork, base, by_content=fork.mode == "reuse")
    elif fork.mode in ("regenerate", "branch"):
        _keep_steps(run, fork, base)


def _keep_conversation(run: RunState, fork: Fork, base: RunState) -> None:
    """The summaries of what it keeps, and the user's later messages. A rerun knows those from its start."""
    end: Place = transcript.place_of(fork.cut)
    for step in base.compactions:
        if step.covers and step.result and step.result.error is None and (step.covers.place or end) <= end:
            number, group = -1 - len(run.compactions), min(step.group, fork.cut.steps)
            run.compactions.append(replace(step, id=number, group=group, _public=None))
    if fork.mode != "edit":
        run.heard = [each._replace(place=min(each.place, end)) for each in base.heard[: fork.heard]]
        run.taken = base.taken


def _keep_steps(run: RunState, fork: Fork, base: RunState) -> None:
    cut = fork.cut
    run.regenerating = fork.mode == "regenerate" or any(step.plan.summary for step in base.steps[: cut.steps])
    run.steers_transcript = not run.regenerating
    if fork.mode == "branch" and fork.message_index is None:
        run.looks_up = base.looks_up  # A fork of an unfinished rerun carries it on.
    for step in map(_without_changes, base.steps) if fork.amends else base.steps[: cut.steps]:
        origin = step.origin.pinned(fork)
        kept = cut.exchanges if step.id == cut.steps - 1 else None
        if step.id in fork.redoes:
            run.steps.append(_taken_up(run, step, origin, None))
        elif kept is None and not step.outstanding and (run.regenerating or not step.abandoned):
            run.steps.append(replace(step, origin=origin, _public=None))
        elif fork.mode == "regenerate":
            kept_step = StepState(step.id, step.group, step.plan, origin, step.exchanges[:kept], abandoned=True)
            run.steps.append(kept_step)
        else:
            run.steps.append(_taken_up(run, step, origin, kept))
        run.steps[-1].heard = min(step.heard, len(run.heard))
    if fork.mode == "branch" and cut == Cut(steps=len(base.steps)) and base.ended and run.steps:
        decides_again = any(not base.steps[number].plan.amends for number in fork.redoes)
        run.finishing = base.finishing if fork.steering is None and not decides_again else None
        if base.ended.stop_reason in ("error", "aborted") and fork.message_index is None:
            reopen_failures(run)
    run.inherited = next((step.id for step in run.steps if step.outstanding), len(run.steps))


def _without_changes(step: StepState) -> StepState:
    def plain(call: CallState) -> CallState:
        return replace(call, ended=call.ended and call.ended.model_copy(update={"state": NO_CHANGE}))

    exchanges = [replace(exchange, calls=[*map(plain, exchange.calls)]) for exchange in step.exchanges]
    return replace(
        step, exchanges=exchanges, result=step.result and step.result.model_copy(update={"state": NO_CHANGE})
    )


def reopen_failures(run: RunState) -> None:
    """Going on after a failure means trying the steps that failed last once more."""
    for step in run.steps[run.steps[-1].group :]:
        # Once the protocol has finished, a member's failure is one that it chose to live with.
        settled = run.finishing is not None and step.plan.decided_by != transcript.ENGINE and not step.plan.amends
        if step.result and step.result.error is not None and not settled:
            if step.origin.run_id != run.run_id:
                run.steps[step.id] = _taken_up(run, step, step.origin, len(step.exchanges))
            else:
                step.reopened, step.discards = step.reopened + 1, 0
                step.settle(None)


def reopen_answer(run: RunState, number: int) -> None:
    """The step goes on with the messages that it had not seen, and the protocol then decides again.

    So do those that were asked beside it, since the protocol chose among their answers.
    """
    for step in run.steps[run.steps[number].group :]:
        if step.result and step.result.error is None and step.heard < len(run.heard):
            _reopen(run, step)


def _reopen(run: RunState, step: StepState) -> None:
    number, seen = step.id, step.heard
    if step.origin.run_id != run.run_id:
        step = run.steps[number] = _taken_up(run, step, step.origin, None)
        run.inherited = min(run.inherited, number)
    else:
        step.reopened, step.discards = step.reopened + 1, 0
        step.settle(None)
    if step.is_member:
        step.heard = len(run.heard)  # A model step counts them when it replies.
    else:
        if step.exchanges and not step.exchanges[-1].calls:
            step.exchanges[-1].discarded = Discarded(step=number, reason=transcript.NEW_MESSAGE)
        run.heard[seen:] = [each._replace(place=(number, len(step.exchanges))) for each in run.heard[seen:]]
    if not (step.plan.summary or step.plan.amends):
        run.finishing = None


def _taken_up(run: RunState, step: StepState, origin: Origin, exchanges: int | None) -> StepState:
    """An unfinished step as the fork's own. Its waiting calls get new keys, and need new confirmations."""
    own = StepState(step.id, step.group, step.plan, Origin(run.run_id, step.id), heard=step.heard)
    if step.is_member:
        own.resumes = (origin, *step.resumes)
    for exchange in step.exchanges[:exchanges]:
        calls = [call if call.ended else _own_call(run, call) for call in exchange.calls]
        own.exchanges.append(replace(exchange, calls=calls))
    return own


def _own_call(run: RunState, call: CallState) -> CallState:
    own = CallState(call.call, call.number, run.run_id, call.step)
    if call.open:
        own.open, own.inherited_key, own.edited = True, call.idempotency_key, call.edited
    return own
