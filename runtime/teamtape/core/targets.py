"""Going back to one step: from what the user names in `rerun=` and `outputs=` to the `Change`s of a fork.

| kind    | the step                       | the steps after it                                           |
|---------|--------------------------------|--------------------------------------------------------------|
| rerun   | is done again                  | are done again if they depend on it                          |
| correct | takes the given output         | the same                                                     |
| keep    | keeps its result               | are all done again. It shows what luck alone would have done |

A fork decides from the start, so its steps may get other ids. A change applies to the same member's same turn.
"""

from collections.abc import Iterator
from typing import Protocol

from teamtape.core.ids import SEPARATOR
from teamtape.core.merge import combined
from teamtape.core.state import Origin, RunState, StepState
from teamtape.schema.errors import nearest
from teamtape.schema.events import NO_CHANGE, Change
from teamtape.schema.steps import SELF, SUPERVISOR

Target = tuple[tuple[int, ...], RunState, StepState]
"""The ids that lead to a step, the run that holds it, and the step."""


class Children(Protocol):
    def child(self, origin: Origin) -> RunState | None: ...


def step_name(step: int) -> str:
    """An id as text that no one takes for a member's name."""
    return f"{SEPARATOR}{step}"


def is_member(run: RunState, name: str) -> bool:
    return any(step.is_member and step.plan.member == name for step in run.steps)


def targets(runs: Children, run: RunState, name: str) -> list[Target]:
    """The steps that a member's name, a step's id, or a path of those such as "research/2" stands for, in order."""
    if found := list(_targets(runs, run, name, ())):
        return found
    if name.removeprefix(SEPARATOR).isdecimal():
        asks = ", ".join(str(step.id) for step in run.steps if step.plan.member) or "none"
        raise ValueError(f"Run {run.run_id} has no step {name.removeprefix(SEPARATOR)} to go back to. It has: {asks}.")
    known = {
        label: None
        for _, _, step, label in steps_below(runs, run, teams=True)
        if step.is_member and step.plan.member != SUPERVISOR
    }
    raise ValueError(f"Run {run.run_id} did not ask a member named {name!r}. {nearest(name, known)}")


def _targets(runs: Children, run: RunState, name: str, above: tuple[int, ...]) -> Iterator[Target]:
    if own := _named(run, name):
        yield from (((*above, step.id), run, step) for step in own)
        return
    # A name may hold a slash itself.
    for cut in (index for index, letter in enumerate(name) if letter == "/"):
        for step in _named(run, name[:cut]):
            if child := _team_of(runs, step):
                yield from _targets(runs, child, name[cut + 1 :], (*above, step.id))


def _named(run: RunState, name: str) -> list[StepState]:
    if is_member(run, name):
        return [step for step in run.steps if step.plan.member == name]
    return [step for step in run.steps if step.plan.member and name in (str(step.id), step_name(step.id))]


def _team_of(runs: Children, step: StepState) -> RunState | None:
    child = runs.child(step.origin) if step.is_member else None
    return child if child and child.definition.outline.members else None


def steps_below(
    runs: Children, run: RunState, teams: bool = False, above: tuple[int, ...] = (), path: str = ""
) -> Iterator[tuple[tuple[int, ...], RunState, StepState, str]]:
    """Every ask in order, with the path of whoever did it. A nested team's steps stand in its place."""
    for step in run.steps:
        if step.plan.member is None:
            continue
        label = (path or run.name) if step.plan.member == SELF else f"{path}/{step.plan.member}".removeprefix("/")
        child = _team_of(runs, step)
        if teams or child is None:
            yield (*above, step.id), run, step, label
        if child:
            yield from steps_below(runs, child, teams, (*above, step.id), label)


# While a fork runs.


def same_turn(run: RunState, step: StepState) -> StepState | None:
    """The step of the fork's base in which the same member had the same turn."""
    if (source := run.looks_up) is None:
        return None
    turn = sum(other.plan.member == step.plan.member for other in run.steps[: step.id])
    return next(iter([other for other in source.base.steps if other.plan.member == step.plan.member][turn:]), None)


def changes_at(run: RunState, step: StepState) -> tuple[Change | None, tuple[Change, ...]]:
    """The change to this very step, and those to steps inside it, as its own run will know them."""
    if run.looks_up is None or not run.looks_up.fork.changes or step.covers or (old := same_turn(run, step)) is None:
        return None, ()
    mine = [change for change in run.looks_up.fork.changes if change.steps[0] == old.id]
    inside = tuple(change.model_copy(update={"steps": change.steps[1:]}) for change in mine if change.steps[1:])
    return next((change for change in mine if not change.steps[1:]), None), inside


def is_redone(run: RunState, step: StepState) -> bool:
    """Whether a change has it done afresh, whatever is recorded."""
    if run.looks_up is None or not run.looks_up.fork.changes or step.covers:
        return False
    fork, base, _ = run.looks_up
    own = changes_at(run, step)[0]
    kept = (base.steps[change.steps[0]] for change in fork.changes if change.kind == "keep")
    return (own is not None and own.kind == "rerun") or any(step.group > each.group for each in kept)


def correction_warnings(runs: Children, run: RunState) -> Iterator[str]:
    """For a finished fork: each correction that it never came to, or that lost its changes to the state."""
    if (fork := run.fork) is None or not (fork.outputs or fork.changes):
        return
    below = steps_below(runs, run, teams=True)
    done = [(holder, step, name) for _, holder, step, name in below if step.result and step.result.corrected]
    for name in fork.outputs.keys() - {step.plan.member for holder, step, _ in done if holder is run}:
        yield f"The correction of {name} had no effect: the fork did not come to its last step."
    reached = {change.name for holder, step, _ in done if (change := changes_at(holder, step)[0])}
    for change in fork.changes:
        if change.kind == "correct" and change.name not in reached:
            yield f"The correction of {change.name} had no effect: the fork did not come to that step."
    for holder, step, name in done:
        old = same_turn(holder, step) if step.reused_from is None else None
        if old and combined(step.deltas()) == NO_CHANGE and (lost := combined(old.deltas())) != NO_CHANGE:
            keys = [*lost.put, *lost.drop]
            yield f"{name} is now asked something else, so its corrected step's changes to {keys} are not kept."
