"""Walking from a run to its members' runs."""

from collections.abc import Iterator

from teamtape.core.library import Library
from teamtape.core.state import CallState, RunState, StepState


def children(library: Library, run: RunState) -> Iterator[tuple[StepState, RunState]]:
    """Each member's run, wherever it was paid for."""
    for step in run.steps:
        places = (step.origin, *step.resumes) if step.is_member else ()
        if child := next(filter(None, map(library.child, places)), None):
            yield step, child


def family(library: Library, run: RunState) -> Iterator[RunState]:
    """The run and its descendants."""
    yield run
    for _, child in children(library, run):
        yield from family(library, child)


def requirements_of(library: Library) -> dict[str, tuple[RunState, CallState, int]]:
    """Every requirement that the run has had, settled or not, by id: its call, and which hold of that call it is."""
    return {
        call.requirement_id(hold): (run, call, hold)
        for run in family(library, library.top)
        for step in run.steps
        for call in step.calls
        for hold in range(1, call.holds + 1)
    }


def held_calls(library: Library, run: RunState) -> Iterator[tuple[RunState, CallState]]:
    """The calls that wait for a person."""
    for step in run.outstanding():
        yield from ((run, call) for call in step.calls if call.held)
        if step.is_member and (child := library.child(step.origin)):
            yield from held_calls(library, child)
