"""From events to state. Live runs and stored ones go through the same `apply`."""

from dataclasses import replace

from teamtape.core import transcript
from teamtape.core.state import CallState, Exchange, Origin, RunState, StepState
from teamtape.schema import events as ev
from teamtape.schema.events import Event, Fork, Started, read_definition


def begin(run_id: str, started: Started, at: float, base: RunState | None) -> RunState:
    run = RunState(
        run_id=run_id,
        started=started,
        created_at=at,
        definition=read_definition(started.definition),
        terms=started.terms,
        input=started.input,
        base=base,
        active_since=at,
        last_active=at,
    )
    if started.fork and base:
        _inherit(run, started.fork, base)
    return run


def apply(run: RunState, event: Event, at: float) -> None:
    if isinstance(event, ev.ToolEnded | ev.Checked | ev.Ended | ev.Selected):
        run.warnings += event.warnings
    match event:
        case ev.Decided():
            batch = len(run.steps)
            for number, plan in enumerate(event.plans, batch):
                run.steps.append(StepState(number, batch, plan, Origin(run.run_id, number)))
        case ev.Granted():
            run.steps[event.step].attempts += 1
        case ev.Replied():
            _reply(run, run.steps[event.step], event)
        case ev.Discarded():
            run.steps[event.step].exchanges[-1].discarded = event
            run.steps[event.step].discards += 1
        case ev.ToolStarted() | ev.ToolEnded() | ev.ToolHeld() | ev.Settled():
            _apply_to_call(run.steps[event.step].calls[event.call], event, at)
        case ev.Answered():
            run.steps[event.step].settle(event)
        case ev.Reused():
            assert run.looks_up is not None
            fork, base = run.looks_up
            step, source = run.steps[event.step], base.steps[event.source]
            step.origin, step.exchanges = _pinned(source.origin, fork), source.exchanges
            step.reused_from = event.source
            step.settle(source.result)
        case ev.Finishing():
            run.finishing = event
        case ev.Checked():
            _check(run, event)
        case ev.Ended():
            run.elapsed = run.duration if event.duration is None else event.duration
            run.ended = event
            run.stops.append((len(run.steps), event))
        case ev.Resumed():
            _resume(run, event, at)


def _reply(run: RunState, step: StepState, replied: ev.Replied) -> None:
    calls = [
        CallState(call, number, run.run_id, step.id)
        for number, call in enumerate(replied.message.tool_calls, len(step.calls))
    ]
    step.exchanges.append(Exchange(replied, run.run_id, step.attempts, calls))
    step.attempts = 0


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


def _resume(run: RunState, event: ev.Resumed, at: float) -> None:
    if run.ended and run.ended.stop_reason in ("error", "aborted") and run.steps:
        _reopen_failures(run)
    run.elapsed, run.active_since, run.last_active = run.duration, at, at
    run.ended, run.terms, run.definition = None, event.terms, read_definition(event.definition)


def _reopen_failures(run: RunState) -> None:
    """Going on after a failure means trying the steps that failed last once more."""
    for step in run.steps[run.steps[-1].batch :]:
        # Once the protocol has finished, a member's failure is one that it chose to live with.
        settled = run.finishing is not None and step.plan.decided_by != transcript.ENGINE
        if step.result and step.result.error is not None and not settled:
            if step.origin.run_id != run.run_id:
                run.steps[step.id] = _taken_up(run, step, step.origin, len(step.exchanges))
            else:
                step.reopened, step.discards = step.reopened + 1, 0
                step.settle(None)


def _inherit(run: RunState, fork: Fork, base: RunState) -> None:
    run.steering = fork.steering
    if fork.mode == "follow_up":
        run.prelude = (*base.prelude, transcript.turn_messages(base))
    elif fork.mode != "reuse":
        run.prelude = base.prelude
    if fork.mode not in ("regenerate", "branch"):
        return
    cut = fork.cut
    only_summary = fork.mode == "regenerate" or any(step.plan.summary for step in base.steps[: cut.steps])
    for step in base.steps[: cut.steps]:
        origin = _pinned(step.origin, fork)
        kept = cut.exchanges if step.id == cut.steps - 1 else None
        if kept is None and not step.outstanding and (only_summary or not step.abandoned):
            run.steps.append(replace(step, origin=origin, _public=None))
        elif fork.mode == "regenerate":
            kept_step = StepState(step.id, step.batch, step.plan, origin, step.exchanges[:kept], abandoned=True)
            run.steps.append(kept_step)
        else:
            run.steps.append(_taken_up(run, step, origin, kept))
    if fork.mode == "branch" and cut == ev.Cut(steps=len(base.steps)) and base.ended and run.steps:
        run.finishing = base.finishing if fork.steering is None else None
        if base.ended.stop_reason in ("error", "aborted") and fork.message_index is None:
            _reopen_failures(run)
    run.inherited = next((step.id for step in run.steps if step.outstanding), len(run.steps))


def _taken_up(run: RunState, step: StepState, origin: Origin, exchanges: int | None) -> StepState:
    """An unfinished step as the fork's own. Its waiting calls get new keys, and need new confirmations."""
    own = StepState(step.id, step.batch, step.plan, Origin(run.run_id, step.id))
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


def _pinned(origin: Origin, fork: Fork) -> Origin:
    return origin if origin.position is not None else origin._replace(position=fork.position)
