"""A member's step: asking it, and what its answer means for the step."""

from teamtape.core.history import conversation_of
from teamtape.core.prompts import brief_for
from teamtape.core.reuse import fork_of_member, sample_of
from teamtape.core.state import StepState, unfinished
from teamtape.core.targets import changes_at
from teamtape.engine.dispatch import HERE, CrashLoop
from teamtape.engine.run import PAUSED, SUSPENDED, Run
from teamtape.models.base import Model
from teamtape.protocols.router import Router
from teamtape.schema.errors import ClusterError, ConfigurationError
from teamtape.schema.events import Answered, Ended, RunStatus, Sent
from teamtape.schema.history import NO_HISTORY
from teamtape.schema.messages import AskMember, Placement, Scope, Supervise, Task
from teamtape.schema.steps import SELF, SUPERVISOR


async def member_step(run: Run, step: StepState) -> Ended | None:
    await run.journal.commit()
    try:
        ended = await _outcome(run, step)
    except (CrashLoop, ClusterError, ConfigurationError) as error:
        ended = unfinished("error", str(error))
    await run.skip_time(step, ended.reused_seconds)
    if ended.status is RunStatus.paused:
        return PAUSED
    if ended.status is RunStatus.running:
        return SUSPENDED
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


def joins_conversation(run: Run, step: StepState) -> bool:
    """A leader that has seen the conversation writes the task, and answers itself. Any other member needs to see it."""
    return step.is_member and (step.plan.decided_by != SELF or isinstance(run.spec.protocol, Router))


def planned_model(run: Run, step: StepState) -> Model | None:
    label = step.plan.model
    if label and label not in run.spec.spare_models:
        raise ConfigurationError(f"The protocol chose the model {label}, which the team no longer has.")
    return run.spec.spare_models[label] if label else None


def _scope_for(run: Run, step: StepState, placement: Placement) -> Scope:
    if not (scope := run.scope).sample:
        return scope
    own = {
        "sample": sample_of(run.state, step, scope.sample),
        "reuse": scope.reuse and scope.reuse.of_member(step.plan.member),
        "environment": scope.environment if HERE in placement.addresses else None,
    }
    return scope.model_copy(update=own)


async def _outcome(run: Run, step: StepState) -> Ended:
    plan, state = step.plan, run.state
    placement = run.placement.members[plan.member or ""]
    model = run.payloads[run.placement.models[plan.model or ""]] if planned_model(run, step) else None
    resumes = (*step.resumes, *(() if plan.resumes is None else [state.steps[plan.resumes].origin]))
    if (change := changes_at(state, step)[0]) and change.other_model:
        model = run.scope.step_model
    ask = (Supervise if plan.member == SUPERVISOR else AskMember)(
        run_id=step.origin.child,
        brief=brief_for(state, step, run.brief),
        reviewing=plan.reviews is not None,
        output_schema=plan.output_schema,
        enforce=plan.enforce,
        offers=plan.offers,
        attempt=step.reopened,
        resumes=tuple((origin.child, origin.position) for origin in resumes),
        amends=plan.amends or bool(step.resumes and state.fork and state.fork.amends),
        redoes=bool(state.fork and step.id in state.fork.redoes),
        fork=fork_of_member(state, step),
        conversation=conversation_of(state, run.history) if joins_conversation(run, step) else NO_HISTORY,
        messages=tuple(
            Sent(id=str(number), text=each.text, answer=each.answer)
            for number, each in enumerate(state.heard[: step.heard])
        ),
    )
    deaths = 0
    while True:
        task = Task(scope=_scope_for(run, step, placement), placement=placement, model=model, deaths=deaths)
        with run.watch.listening() as listener:
            outcome = await run.services.dispatcher.send(ask, task, run.payloads, listener)
        if outcome.ended:
            return outcome.ended
        # The member lost its right to go on. Unless this run has too, it was late mail that took it.
        await run.journal.commit(check=True)
        deaths += 1
