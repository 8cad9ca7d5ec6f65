"""What a run that is taken up after its actor's death had to do with that death, by its tape."""

from collections.abc import Iterable

from teamtape.core.state import CallState, RunState
from teamtape.engine.run import Run
from teamtape.schema.errors import Suspect
from teamtape.schema.messages import Task


def check_suspicion(run: Run, task: Task, below: Iterable[RunState]) -> None:
    """Charge it for a stall that may be its own. Raises `Suspect` if it must not go on beside other runs."""
    run.hung_for = task.stalled if task.hung else 0
    # A nested team's own tools run in this actor too.
    nested = (
        call
        for each in below
        if each is not run.state and each.definition.outline.kind == "team"
        for call in _open_calls(each)
    )
    repeats = _would_repeat(run) or any(nested)
    if repeats or task.hung:
        run.watch.charge(task.stalled)
    timeout = run.state.terms.limits.get("timeout_seconds")
    if repeats and task.suspected and (timeout is None or run.watch.elapsed < timeout):
        raise Suspect("It was in the user's code when its actor died.")


def _would_repeat(run: Run) -> bool:
    """Whether going on would run again some of the user's code that had begun."""
    spec, state = run.spec, run.state
    if spec.function or (spec.pre_hooks and "pre" not in state.checks):
        return True
    if (spec.instructions and not state.instructed) or (spec.pre_hooks and state.inbox):
        return True
    if spec.post_hooks and state.answer_step is not None and not state.outstanding():
        return True
    return any(
        (tool := spec.tools.get(call.call.name))
        and (tool.idempotent or spec.retry_unknown or call.resolved_kind == "unknown_outcome")
        and not run.has_hung(tool)
        for call in _open_calls(state)
    )


def _open_calls(run: RunState) -> list[CallState]:
    return [call for step in run.outstanding() for call in step.calls if call.open and not call.held]
