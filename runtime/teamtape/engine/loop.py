"""The one loop that drives every run: fold, decide, append, act."""

import asyncio
from contextlib import suppress

from teamtape.core.advance import Rules, advance
from teamtape.core.budget import needs_grant
from teamtape.core.forks import steered
from teamtape.core.merge import same
from teamtape.core.reuse import late_correction, recorded_result
from teamtape.core.state import StepState, unfinished
from teamtape.engine.compaction import compact_for_members
from teamtape.engine.functions import call_function
from teamtape.engine.hooks import check_input, check_output, hear, instruct
from teamtape.engine.journal import Fenced, Unheard
from teamtape.engine.member_step import member_step
from teamtape.engine.model_step import model_step
from teamtape.engine.run import Run, describe, halting
from teamtape.engine.spec import model_label
from teamtape.engine.stopwatch import OutOfTime
from teamtape.models.base import Model
from teamtape.schema.errors import TeamtapeError, logger
from teamtape.schema.events import Decided, Delta, Ended, RunStatus, Suspended
from teamtape.schema.steps import Brief
from teamtape.tools.gates import Caller, inside_run


async def drive(run: Run) -> Ended:
    """Take the run from wherever its tape stands to an end, or to where it is handed over, and commit that."""
    while (ended := await _to_an_end(run)).status is not RunStatus.running:
        if await run.journal.finish(ended):
            assert run.state.ended is not None
            return run.state.ended
        # The user sent a message at the last moment. The run's resources were closed in good order.
        run.state.tools_since_pause = frozenset()
    run.journal.record(Suspended(warnings=ended.warnings))
    await run.journal.commit()
    return ended


async def _to_an_end(run: Run) -> Ended:
    seconds = run.state.terms.limits.get("timeout_seconds")
    spec = run.spec
    code = (spec.function, spec.pre_hooks, spec.post_hooks, spec.tool_hooks, spec.instructions)
    ended: Ended | None = None
    try:
        with inside_run(Caller(code, frozenset(run.scope.permissions))):
            async with run.watch.limit(seconds, run.state.path):
                ended = await halting(_work(run))
    except OutOfTime:
        ended = unfinished("timeout", f"Stopped at timeout_seconds={seconds:g}.", holder=run.state.path)
        if run.spec.post_hooks and run.state.answer_step is not None:
            ended = ended.model_copy(update={"withheld": True})
    except (Fenced, TeamtapeError, asyncio.CancelledError):
        run.journal.push()  # What was paid for is kept, even by a writer that must stop.
        raise
    except Exception as error:
        # Left running, the run would meet the same error at every recovery.
        logger.exception("Unexpected error in run %s", run.state.run_id)
        ended = unfinished("error", f"Internal error: {describe(error)}")
    finally:
        unclosed = await run.release_resources(ended)
    assert ended is not None
    if unclosed and ended.status is RunStatus.completed:
        ended = unfinished("error", unclosed)
    elif unclosed:
        run.warnings.append(unclosed)
    closing: dict[str, object] = {"duration": round(run.watch.elapsed, 4), "warnings": tuple(run.warnings)}
    closing["reused_seconds"] = round(run.watch.skipped, 4)
    if ended.status is RunStatus.completed and run.spec.function is None:
        closing["state"] = _changes(run)
    return ended.model_copy(update=closing)


def _changes(run: Run) -> Delta:
    """A member's team does not know the member's own defaults, and needs them to tell what was added."""
    changes, defaults = run.state.changes(), run.spec.session_state
    if not (run.state.path and changes.put.keys() & defaults.keys()):
        return changes
    start = run.state.starting_state()
    own = {key: value for key, value in defaults.items() if key in changes.put and same(value, start.get(key))}
    return changes.model_copy(update={"defaults": changes.defaults | own})


async def _work(run: Run) -> Ended:
    if run.spec.function:
        return await hear(run) or await call_function(run)
    if run.state.tools_since_pause:
        await run.warn_of_lost_resources()
    if refused := await check_input(run) or await instruct(run):
        return refused
    state, journal, rules = run.state, run.journal, _rules(run)
    if run.brief and (checked := state.checks.get("pre")) and checked.replacement:
        # The hooks saw the whole brief as one text, so what they made of it is all that members may see.
        run.brief = Brief(input=state.input, images=run.brief.images, files=run.brief.files)
    while True:
        if state.inbox and (halt := await hear(run)):
            return halt
        with suppress(Unheard):
            if steps := state.outstanding():
                if run.spec.compaction:
                    await compact_for_members(run, steps)
                if halt := await run.together([_perform(run, step) for step in steps]):
                    return halt
                continue
            move = advance(state, rules, run.brief.input if run.brief else state.input)
            if isinstance(move, Ended):
                return await check_output(run, move)
            if state.looks_up and isinstance(move, Decided):
                plans = (steered(state, plan, number) for number, plan in enumerate(move.plans, len(state.steps)))
                move = Decided(plans=tuple(plans))
            if needs_grant(move):
                await journal.request(move)
            else:
                journal.record(move)


async def _perform(run: Run, step: StepState) -> Ended | None:
    """Settle the step, or leave it outstanding and say why the run must halt."""
    halt = None
    if not (events := recorded_result(run.state, step)):
        halt = await (member_step(run, step) if step.is_member else model_step(run, step))
        events = late_correction(run.state, step)
    for event in events:
        run.journal.record(event)
    return halt


def _rules(run: Run) -> Rules:
    spec = run.spec

    def name_model(model: Model) -> str:
        if (label := model_label(model)) not in spec.spare_models:
            spec.spare_models[label] = model.resolved()
        return label

    return Rules(
        decide=spec.protocol.decide,
        roster=spec.roster,
        supervised=getattr(spec.protocol, "supervised", False),
        output_schema=run.output_schema,
        summary_instructions=spec.summary_instructions,
        outer_offers=frozenset(spec.name for spec in run.offers),
        name_model=name_model,
    )
