"""From events to state. Live runs and stored ones go through the same `apply`."""

from teamtape.core import forks
from teamtape.core.state import CallState, Exchange, Origin, RunState, StepState, UserMessage, is_orderly
from teamtape.core.transcript import ENGINE
from teamtape.schema import events as ev
from teamtape.schema.events import Event, Started, read_definition
from teamtape.schema.steps import SELF


def begin(run_id: str, started: Started, at: float, base: RunState | None) -> RunState:
    run = RunState(
        run_id=run_id,
        started=started,
        created_at=at,
        definition=read_definition(started.definition),
        terms=started.terms,
        input=started.input,
        given=started.messages,
        base=base,
        active_since=at,
        last_active=at,
    )
    if started.fork and base:
        forks.inherit(run, started.fork, base)
    return run


def apply(run: RunState, event: Event, at: float) -> None:
    if isinstance(event, ev.ToolEnded | ev.Checked | ev.Heard | ev.Ended | ev.Suspended | ev.Selected):
        run.warnings += event.warnings
    match event:
        case ev.Decided():
            group = len(run.steps)
            for number, plan in enumerate(event.plans, group):
                run.steps.append(StepState(number, group, plan, Origin(run.run_id, number), heard=len(run.heard)))
        case ev.Granted() if not event.reused:
            run.step(event.step).attempts += 1
        case ev.Replied():
            _reply(run, run.step(event.step), event)
        case ev.AttemptFailed() if event.gave_up:
            run.failures += (event,)
        case ev.UsageReported():
            (run.steps[event.by[0]].calls[event.by[1]] if event.by else run).reported += (event,)
        case ev.Discarded():
            run.steps[event.step].exchanges[-1].discarded = event
            run.steps[event.step].discards += 1
        case ev.ToolStarted() | ev.ToolEnded() | ev.ToolHeld() | ev.Settled():
            _apply_to_call(call := run.steps[event.step].calls[event.call], event, at)
            if isinstance(event, ev.ToolEnded) and event.attempt and not run.ended:
                run.tools_since_pause |= {call.call.name}
        case ev.Answered():
            run.step(event.step).settle(event)
            if event.corrected:
                run.steps[event.step].heard = len(run.heard)
        case ev.Reused():
            assert run.looks_up is not None
            fork, base, _ = run.looks_up
            step, source = run.steps[event.step], base.steps[event.source]
            step.origin, step.exchanges = source.origin.pinned(fork), source.exchanges
            step.reused_from, step.heard = event.source, source.heard
            step.settle(source.result)
        case ev.Finishing():
            run.finishing = event
        case ev.Checked():
            _check(run, event)
        case ev.Ended():
            run.elapsed = run.duration if event.duration is None else event.duration
            run.ended, run.reused_seconds = event, run.reused_seconds + event.reused_seconds
            run.stops.append((len(run.steps), event))
            if is_orderly(event):
                run.tools_since_pause = frozenset()
        case ev.Suspended():
            run.tools_since_pause = frozenset()
        case ev.Resumed():
            _resume(run, event, at)
        case ev.Sent() if event.id not in run.taken:
            run.inbox[event.id] = event
        case ev.Heard():
            _hear(run, event)
        case ev.Reopened():
            forks.reopen_answer(run, event.step)
        case ev.Instructed():
            run.instructed = event
        case ev.Compacting():
            number = -1 - len(run.compactions)
            plan = ev.Plan(member=SELF, round=run.round, decided_by=ENGINE, reason="The conversation is too long.")
            run.compactions.append(StepState(number, len(run.steps), plan, Origin(run.run_id, number), covers=event))
        case ev.Admitted():
            _admit(run, event, at)


def _hear(run: RunState, event: ev.Heard) -> None:
    run.inbox.pop(event.id, None)
    run.taken |= {event.id}
    if event.text is None:
        return
    steps = run.outstanding() if event.step is None else [run.steps[event.step]]
    speaker = next((step for step in steps if not step.is_member), None)
    place = (speaker.id, len(speaker.exchanges)) if speaker else (len(run.steps), 0)
    run.heard.append(UserMessage(event.text, place, event.answer))
    for step in steps:
        if step.is_member:
            step.heard = len(run.heard)
    run.checks.pop("post", None)  # They passed an answer that is now written again.


def _admit(run: RunState, event: ev.Admitted, at: float) -> None:
    assert run.started.turn is not None
    turn = run.started.turn.model_copy(update={"history": event.history, "previous": event.previous, "queued": False})
    run.started = run.started.model_copy(update={"turn": turn, "state": event.state})
    run.elapsed, run.active_since, run.last_active = 0, at, at


def _reply(run: RunState, step: StepState, replied: ev.Replied) -> None:
    calls = [
        CallState(call, number, run.run_id, step.id)
        for number, call in enumerate(replied.message.tool_calls, len(step.calls))
    ]
    step.exchanges.append(Exchange(replied, run.run_id, step.attempts, calls))
    step.attempts, step.heard = 0, len(run.heard)


def _apply_to_call(call: CallState, event: ev.ToolStarted | ev.ToolEnded | ev.ToolHeld | ev.Settled, at: float) -> None:
    match event:
        case ev.ToolStarted():
            call.attempts += 1
            call.open, call.held, call.resolved_kind, call.ended = True, None, None, None
        case ev.ToolEnded() if event.attempt == 0 or (event.attempt == call.attempts and not call.ended):
            # A late outcome stays on the tape, but never overrules what the run's writer went on with.
            call.ended, call.open, call.held = event, False, None
        case ev.ToolHeld() if not call.ended:
            call.held, call.resolved_kind, call.confirmed = event, None, None
            call.shown += (event.arguments,)
        case ev.Settled() if call.held:
            call.resolution, call.resolved_at, call.resolved_kind = event.resolution, at, call.held.kind
            if event.resolution.decision == "confirmed":
                call.confirmed = call.held.arguments
                if event.resolution.tool_args is not None:
                    call.confirmed = call.edited = event.resolution.tool_args
            call.held, call.resolved_hold = None, call.holds


def _check(run: RunState, event: ev.Checked) -> None:
    run.checks[event.stage] = event
    if event.stage == "pre" and event.replacement:
        run.input, steering = event.replacement[0]
        run.steering = steering
    if event.messages is not None:
        run.given = event.messages


def _resume(run: RunState, event: ev.Resumed, at: float) -> None:
    if run.ended and run.ended.stop_reason in ("error", "aborted") and run.steps:
        forks.reopen_failures(run)
    run.elapsed, run.active_since, run.last_active = run.duration, at, at
    run.ended, run.terms, run.definition = None, event.terms, read_definition(event.definition)
