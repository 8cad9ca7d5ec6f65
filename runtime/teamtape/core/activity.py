"""A tape as things that took time: stretches of runs, model calls, tool calls and waits for a person.

Spans and the viewer's timeline are both drawn from these. Times are those of the commits, on the session actor's clock.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from teamtape.core import compaction
from teamtape.core.history import earlier_turns
from teamtape.core.ids import SEPARATOR, parent_id
from teamtape.core.prompts import kept_turns, request_for
from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import RunState
from teamtape.core.structured import OutputSchema
from teamtape.schema import events as ev
from teamtape.schema.chat import ModelRequest
from teamtape.schema.codec import Row, decode_specs
from teamtape.schema.events import Event
from teamtape.schema.history import EarlierTurn, History
from teamtape.schema.steps import Verdict

Kind = Literal["run", "model", "tool", "wait", "usage"]


@dataclass(slots=True, eq=False)
class Activity:
    kind: Kind
    run_id: str
    position: int
    index: int
    """Of its opening event, in the row at `position`."""
    opening: Event
    start: float
    end: float | None = None
    """None while it is under way."""
    closing: Event | None = None
    """With an `end` but no closing event, it was cut off, by a crash or by the end of its run."""
    discarded: ev.Discarded | None = None

    @property
    def id(self) -> str:
        return f"{self.run_id}:{self.position}:{self.index}"

    @property
    def step(self) -> int:
        return getattr(self.opening, "step", -1)

    @property
    def call(self) -> int:
        return getattr(self.opening, "call", -1)

    @property
    def replied(self) -> ev.Replied | None:
        return self.closing if isinstance(self.closing, ev.Replied) else None

    @property
    def made(self) -> bool:
        """False for a reply that was taken from another run, and for a tool that did not run."""
        return self.opening is not self.closing

    @property
    def cut_off(self) -> bool:
        return self.end is not None and self.closing is None

    @property
    def error(self) -> str | None:
        return self.discarded.reason if self.discarded else getattr(self.closing, "error", None)


def activities(top_id: str, rows: Sequence[Row]) -> list[Activity]:
    """All that a top run and its descendants did themselves, in the order begun."""
    reader = _Reader(top_id)
    for row in rows:
        for index, event in enumerate(row.events):
            reader.read(row, index, event)
    return reader.found


class _Reader:
    def __init__(self, top_id: str) -> None:
        self.top_id = top_id
        self.found: list[Activity] = []
        # What was cut off stays here, since its outcome may still come.
        self.unclosed: dict[tuple[object, ...], Activity] = {}
        self.replies: dict[tuple[str, int], Activity] = {}
        self.intents: Counter[tuple[str, int, int]] = Counter()

    def read(self, row: Row, index: int, event: Event) -> None:
        def begin(kind: Kind, *key: int) -> Activity:
            activity = Activity(kind, self.top_id + row.path, row.position, index, event, row.at)
            if (lost := self.unclosed.get((row.path, kind, *key))) and lost.end is None:
                lost.end = row.at
            self.unclosed[row.path, kind, *key] = activity
            self.found.append(activity)
            return activity

        def close(kind: Kind, *key: int) -> Activity | None:
            if activity := self.unclosed.pop((row.path, kind, *key), None):
                activity.end, activity.closing = row.at, event
            return activity

        match event:
            case ev.Started():
                begin("run")
            case ev.Resumed():
                self._cut_off(row)
                begin("run")
            case ev.Ended():
                close("run")
                self._cut_off(row, waits=event.status is ev.RunStatus.cancelled)
            case ev.Suspended():
                close("run")
            case ev.Granted() if not event.reused:
                begin("model", event.step)
            case ev.Replied() | ev.AttemptFailed():
                if isinstance(event, ev.Replied) and event.reused and event.request:
                    begin("model", event.step)
                if activity := close("model", event.step):
                    self.replies[row.path, event.step] = activity
            case ev.UsageReported():
                begin("usage")
                close("usage")
            case ev.Discarded() if activity := self.replies.get((row.path, event.step)):
                activity.discarded = event
            case ev.ToolStarted():
                self.intents[row.path, event.step, event.call] += 1
                begin("tool", event.step, event.call, self.intents[row.path, event.step, event.call])
            case ev.ToolEnded():
                if event.attempt == 0:
                    begin("tool", event.step, event.call, 0)
                close("tool", event.step, event.call, event.attempt)
            case ev.ToolHeld():
                begin("wait", event.step, event.call)
            case ev.Settled():
                close("wait", event.step, event.call)

    def _cut_off(self, row: Row, waits: bool = False) -> None:
        """Nothing goes on below a run that has ended or changed hands, except waiting for a person."""
        for (path, kind, *_), activity in self.unclosed.items():
            if activity.end is None and f"{path}~".startswith(f"{row.path}~") and (waits or kind != "wait"):
                activity.end = row.at


def turns_sent(call: Activity) -> int:
    """How many earlier turns the request held."""
    return _told(call).history_turns


def model_of(run: RunState, call: Activity) -> str:
    return _told(call).model or str((run.definition.model or {}).get("id", ""))


def _told(call: Activity) -> ev.Granted | ev.Replied:
    event = call.replied or call.opening
    assert isinstance(event, ev.Granted | ev.Replied)
    return event


def request_of(replay: ReplayedRuns, call: Activity, history: History | None = None) -> ModelRequest:
    """The request of a model call. The session's earlier turns are on other tapes, so they are passed in.

    The tape keeps only a request's digest, so it is built again from the fold.
    """
    # Folded up to the very event, since a reused reply shares its row with what followed it.
    run = replay.fold(call.run_id, call.position, call.index)
    assert run is not None
    step, asked = run.step(call.step), asked_by(replay, run)
    own = History(turns=tuple(EarlierTurn(key=(0, 0), messages=turn) for turn in run.prelude))
    earlier = earlier_turns(run, history or own)
    if step.covers:
        return compaction.request_for(run, step.covers, earlier)[0]
    kept = kept_turns(earlier, turns_sent(call))
    offers = decode_specs(asked.offers if asked else None)
    return request_for(run, step, kept, offers, _output_schema(run, step.plan, asked), _told(call).shortening)


def asked_by(replay: ReplayedRuns, run: RunState) -> ev.Plan | None:
    """The ask that started a member's run."""
    parent = parent_id(run.run_id)
    return replay.run(parent).steps[int(run.run_id.rpartition(SEPARATOR)[2])].plan if parent else None


def output_schema_of(replay: ReplayedRuns, run: RunState, call: Activity) -> OutputSchema | None:
    return None if call.step < 0 else _output_schema(run, run.steps[call.step].plan, asked_by(replay, run))


def _output_schema(run: RunState, own: ev.Plan, asked: ev.Plan | None) -> OutputSchema | None:
    if asked and asked.reviews is not None and not own.output_schema:
        return OutputSchema.of(Verdict)
    schema = own.output_schema or (asked and asked.output_schema) or run.definition.outline.output_schema
    return OutputSchema(schema) if schema else None
