"""What a fork will reuse, told before it is made. It follows the rules of `core.reuse`."""

from collections.abc import Iterator
from typing import Literal

from teamtape.core import checkpoint, forks
from teamtape.core.fold import begin
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import metrics_of
from teamtape.core.state import RunState, StepState
from teamtape.schema.base import Json
from teamtape.schema.outputs import Spend
from teamtape.schema.steps import SELF

Fate = Literal["reused", "corrected", "again", "depends"]
"""A step that `depends` is reused if the changed steps before it lead to the very same ask."""


def of_regeneration(replay: ReplayedRuns) -> Spend:
    source = replay.top
    fork = forks.only_summary(source, replay.position(source.run_id), checkpoint.before_answer(source)[1])
    return metrics_of(replay, begin("", source.started.model_copy(update={"fork": fork}), 0, source)).reused


def of_change(
    replay: ReplayedRuns, run: RunState, path: tuple[int, ...], fate: Fate, above: tuple[int, ...] = ()
) -> Iterator[Json]:
    """What becomes of each ask, if the one at `path` has this fate. A nested team that holds it gives its steps."""
    changed: dict[int, bool] = {}
    """The steps whose results will or may be new, and whether that is certain."""
    last = {step.plan.member: step for step in run.steps if step.result}
    for step in run.steps:
        member = step.plan.member
        if member is None or is_regenerated_answer(run, step):
            continue
        failed = step.result is None or (step.result.error is not None and last[member] is step)
        own: Fate = "reused"
        if step.id == path[0]:
            own = fate
        elif failed or any(changed.get(seen) for seen in _seen_by(run, step)):
            own = "again"
        elif any(number < step.group for number in changed):
            own = "depends"
        if step.id == path[0] and path[1:] and (child := replay.child(step.origin)):
            inside = of_change(replay, child, path[1:], fate, (*above, step.id))
            is_asked_the_same = not any(number < step.group for number in changed)
            for each in inside:
                yield each if is_asked_the_same or each["fate"] != "reused" else each | {"fate": "depends"}
        else:
            yield {"path": [*above, step.id], "member": run.name if member == SELF else member, "fate": own}
        if own != "reused":
            changed[step.id] = own != "depends"


def goes_further(replay: ReplayedRuns, path: tuple[int, ...]) -> bool:
    """Whether a protocol on this path had not finished, so that a fork will take steps that its source lacks."""
    runs = [replay.top]
    for number in path[:-1]:
        runs += filter(None, [replay.child(runs[-1].steps[number].origin)])
    return any(run.finishing is None for run in runs)


def is_regenerated_answer(run: RunState, step: StepState) -> bool:
    """A rerun decides again from the start, and no protocol comes to this step."""
    return run.regenerating and step.id >= next((each.id for each in run.steps if each.plan.summary), len(run.steps))


def _seen_by(run: RunState, step: StepState) -> list[int]:
    plan, earlier = step.plan, run.steps[: step.group]
    if plan.member == SELF:
        return [other.id for other in earlier]
    member = run.definition.outline.members.get(plan.member or "")
    remembered = [other.id for other in earlier if other.plan.member == plan.member]
    return [*plan.sees, *(remembered if member and member.remembers else ())]
