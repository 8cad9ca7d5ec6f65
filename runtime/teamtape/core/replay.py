"""The runs of a snapshot, folded on demand, and the way from a run to its members' runs."""

from collections.abc import Iterator

from teamtape.core.fold import apply, begin
from teamtape.core.ids import split_id
from teamtape.core.state import CallState, Origin, RunState, StepState
from teamtape.schema import events as ev
from teamtape.schema.codec import Row, Snapshot, decode_rows
from teamtape.schema.errors import StorageError


class ReplayedRuns:
    def __init__(self, snapshot: Snapshot, until: int | None = None) -> None:
        """With `until`, the last tape is read only up to that position."""
        self.snapshot = snapshot
        self.rows: dict[str, list[Row]] = {tape.run_id: decode_rows(tape) for tape in snapshot.tapes}
        if until is not None:
            last = snapshot.tapes[-1].run_id
            self.rows[last] = [row for row in self.rows[last] if row.position <= until]
        self._folded: dict[tuple[str, int], RunState | None] = {}
        # Oldest first, so that a long chain of forks needs no deep recursion.
        for run_id in self.rows:
            started = self.rows[run_id][0].events[0]
            if isinstance(started, ev.Started) and started.fork:
                self.find(started.fork.base, started.fork.position)

    @property
    def top(self) -> RunState:
        """The run that the snapshot was read for."""
        return self.run(self.snapshot.tapes[-1].run_id)

    def position(self, run_id: str) -> int:
        """The end of the tape that holds this run."""
        return self.rows[split_id(run_id)[0]][-1].position

    def run(self, run_id: str, position: int | None = None) -> RunState:
        if found := self.find(run_id, position):
            return found
        raise StorageError(f"Run {run_id} is missing from the tape, though another run refers to it.")

    def child(self, origin: Origin) -> RunState | None:
        return self.find(origin.child, origin.position)

    def find(self, run_id: str, position: int | None = None) -> RunState | None:
        if (top := split_id(run_id)[0]) not in self.rows:
            return None
        end = self.position(top)
        key = (run_id, end if position is None else min(position, end))
        if key not in self._folded:
            self._folded[key] = self.fold(*key)
        return self._folded[key]

    def begin(self, run_id: str, started: ev.Started, at: float) -> RunState:
        if (fork := started.fork) is None:
            return begin(run_id, started, at, None)
        # A snapshot goes back through one windowed follow-up, so that a long chain costs no more than a short one.
        return begin(run_id, started, at, (self.find if fork.windowed else self.run)(fork.base, fork.position))

    def fold(self, run_id: str, position: int, events: int | None = None) -> RunState | None:
        """The run up to a position, and of the row there, only so many `events`."""
        run, (top, path) = None, split_id(run_id)
        for row in self.rows[top]:
            if row.position > position:
                break
            if row.path == path:
                for event in row.events[:events] if row.position == position else row.events:
                    if isinstance(event, ev.Started):
                        run = self.begin(run_id, event, row.at)
                    elif run:
                        apply(run, event, row.at)
            if run and row.path.startswith(path) and not isinstance(row.events[0], ev.Settled | ev.ToolEnded | ev.Sent):
                run.last_active = row.at
        return run


def children(replay: ReplayedRuns, run: RunState) -> Iterator[tuple[StepState, RunState]]:
    """Each member's run, wherever it was paid for."""
    for step in run.steps:
        places = (step.origin, *step.resumes) if step.is_member else ()
        if child := next(filter(None, map(replay.child, places)), None):
            yield step, child


def family(replay: ReplayedRuns, run: RunState) -> Iterator[RunState]:
    """The run and its descendants."""
    yield run
    for _, child in children(replay, run):
        yield from family(replay, child)


def requirements_of(replay: ReplayedRuns) -> dict[str, tuple[RunState, CallState, int]]:
    """Every requirement that the run has had, settled or not, by id: its call, and which hold of that call it is."""
    return {
        call.requirement_id(hold): (run, call, hold)
        for run in family(replay, replay.top)
        for step in run.steps
        for call in step.calls
        for hold in range(1, call.holds + 1)
    }


def held_calls(replay: ReplayedRuns, run: RunState) -> Iterator[tuple[RunState, CallState]]:
    """The calls that wait for a person."""
    for step in run.outstanding():
        yield from ((run, call) for call in step.calls if call.held)
        if step.is_member and (child := replay.child(step.origin)):
            yield from held_calls(replay, child)
