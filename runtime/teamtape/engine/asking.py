"""Asking a member, and what its answer means for the step."""

import itertools

from teamtape.core.briefing import brief_for
from teamtape.core.reuse import counterpart
from teamtape.core.state import StepState, unfinished
from teamtape.engine.dispatch import Lethal, pick
from teamtape.engine.run import PAUSED, Run
from teamtape.models.base import Model
from teamtape.schema.errors import ClusterError, ConfigurationError
from teamtape.schema.events import Answered, Ended, RunStatus
from teamtape.schema.mail import Assign, Outcome


async def ask_member(run: Run, step: StepState) -> Ended | None:
    await run.journal.commit()
    try:
        ended = await _outcome(run, step)
    except (Lethal, ClusterError, ConfigurationError) as error:
        ended = unfinished("error", str(error))
    if ended.status is RunStatus.paused:
        return PAUSED
    if is_held_up(ended, f"{run.state.path}~{step.id}", in_batch=run.scope.batch is not None):
        return unfinished(ended.stop_reason or "error", ended.error or "", ended.holder, ended.fatal)
    if ended.status is RunStatus.completed:
        run.journal.record(Answered(step=step.id, output=ended.output, moves=ended.moves, state=ended.state))
    else:
        run.journal.record(Answered(step=step.id, error=ended.error or str(ended.stop_reason)))
    return None


def is_held_up(ended: Ended, path: str, in_batch: bool) -> bool:
    """Whether the run stopped through no fault of its own, so that its step stays open to go on with later.

    In a batch that includes a spent quota or a bad key, which must stop the batch and not be scored as failures.
    """
    return ended.status is RunStatus.paused or ended.holder not in (None, path) or (ended.fatal and in_batch)


def planned_model(run: Run, step: StepState) -> Model | None:
    label = step.plan.model
    if label and label not in run.blueprint.spare_models:
        raise ConfigurationError(f"The protocol chose the model {label}, which the team no longer has.")
    return run.blueprint.spare_models[label] if label else None


async def _outcome(run: Run, step: StepState) -> Ended:
    plan, state = step.plan, run.state
    seat = run.seat.members[plan.member or ""]
    model = run.parcels[run.seat.models[plan.model or ""]] if planned_model(run, step) else None
    resumes = (*step.resumes, *(() if plan.resumes is None else [state.steps[plan.resumes].origin]))
    reuse = counterpart(state, step)
    assign = Assign(
        scope=run.scope,
        seat=seat,
        model=model,
        run_id=step.origin.child,
        brief=brief_for(state, step, run.brief),
        reviewing=plan.reviews is not None,
        output_schema=plan.output_schema,
        enforce=plan.enforce,
        offers=plan.offers,
        attempt=step.reopened,
        resumes=tuple((origin.child, origin.position) for origin in resumes),
        reuse=(reuse.child, reuse.position) if reuse else None,
        force=state.fork.rerun if reuse and state.fork else (),
    )
    for tries in itertools.count(1):
        with run.watch.listening() as on_note:
            address = pick(seat.hosts, assign.run_id)
            outcome: Outcome = await run.services.dispatcher.send(address, assign, run.parcels, on_note)
        if outcome.ended:
            break
        # The member lost its right to go on. Unless this run has too, it was late mail that took it.
        await run.journal.commit(check=True)
        assign = assign.model_copy(update={"deaths": tries})
    assert outcome.ended is not None
    return outcome.ended
