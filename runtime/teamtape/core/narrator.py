"""One listener's events, each once and with its cursor, whether they come by mail, from the tape or from drafts."""

from collections.abc import Iterable, Iterator

from teamtape.core.cursor import START, Cursor, DeliveredCall, Mark
from teamtape.core.fold import apply
from teamtape.core.ids import SEPARATOR, path_and_ancestors, split_id
from teamtape.core.narrate import narrate
from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import RunState
from teamtape.schema import events as ev
from teamtape.schema.live import (
    EventPlace,
    LiveEvent,
    Piece,
    ReasoningDelta,
    Routed,
    RunEnded,
    RunStarted,
    TextDelta,
    TextDiscarded,
)

_LOST = "The model call was interrupted."
_CHANGED = "The reply no longer begins with this text."


class Narrator:
    def __init__(self, run_id: str, after: str | None = None) -> None:
        self._run_id, self._cursor = run_id, Cursor.read(run_id, after)
        self.position = 0
        """How far the tape has been read."""
        self._open: dict[tuple[str, int], tuple[EventPlace, str]] = {}
        """The model calls that were open there, by path and step, each with its member's name."""
        self._drafts: dict[tuple[str, int, int], list[str]] = {}
        """The text and the reasoning so far, by path, step and position."""

    # From the mail.

    def needs_tape(self, event: LiveEvent) -> bool:
        """Whether the event may follow a call that was cut off. Only the tape can tell."""
        if not isinstance(event, RunStarted | Routed | RunEnded):
            return False
        paths = self._cursor.below(path := split_id(event.run_id)[1])
        if isinstance(event, RunStarted) or (isinstance(event, RunEnded) and event.status != ev.RunStatus.completed):
            paths.append(path)
        return any(self._cursor.runs[each].calls for each in paths if each in self._cursor.runs)

    def hear(self, event: LiveEvent, place: EventPlace) -> LiveEvent | None:
        """None if the tape has told of it already."""
        if place.position <= self.position:
            still_open = place.step is not None and self._open.get((split_id(event.run_id)[1], place.step))
            if not still_open or still_open[0] != place:
                return None
        return self._told(event, place)

    def _told(self, event: LiveEvent, place: EventPlace) -> LiveEvent:
        path = split_id(event.run_id)[1]
        run = self._cursor.run(path)
        run.mark = max(run.mark, place[:3])
        if place.step is not None and isinstance(event, TextDelta | ReasoningDelta):
            position, summary, text, reasoning = self._heard_of(path, place)
            if isinstance(event, TextDelta):
                text = text.after(event.content)
            else:
                reasoning = reasoning.after(event.content)
            run.calls[place.step] = DeliveredCall(position, summary, text, reasoning)
        elif place.step is not None:
            run.calls.pop(place.step, None)
        elif isinstance(event, TextDiscarded | Routed | RunEnded):
            run.calls.clear()
            if not isinstance(event, TextDiscarded):
                self._cursor.forget_below(path, place.position)
        return event.model_copy(update={"cursor": self._cursor.written(path)})

    def _heard_of(self, path: str, place: EventPlace) -> DeliveredCall:
        run = self._cursor.runs.get(path)
        call = run.calls.get(place.step) if run and place.step is not None else None
        return call if call and call.position == place.position else DeliveredCall(place.position, place.summary)

    # From the tape.

    def catch_up(self, replay: ReplayedRuns) -> Iterator[LiveEvent]:
        """All that the tape holds and the listener has not heard."""
        marks = {path: run.mark for path, run in self._cursor.runs.items()}
        floors, states = self._floors(replay, marks), dict[str, RunState]()
        self._open = {}
        for row in replay.rows[self._run_id]:
            path, run_id = row.path, self._run_id + row.path
            is_past = any(row.position < floors.get(above, 0) for above in path_and_ancestors(path) if above != path)
            mark = (row.position + 1, 0, 0) if is_past else marks.get(path, START)
            for index, event in enumerate(row.events):
                if isinstance(event, ev.Started):
                    states[run_id] = replay.begin(run_id, event, row.at)
                apply(state := states[run_id], event, row.at)
                yield from self._of_calls(
                    state, event, EventPlace(row.position, index), (row.position, index, 0) > mark
                )
                if (row.position, index) >= mark[:2]:
                    for part, told in enumerate(narrate(state, event)):
                        if (row.position, index, part) > mark:
                            yield self._told(told, EventPlace(row.position, index, part))
            self.position = row.position

    def _floors(self, replay: ReplayedRuns, marks: dict[str, Mark]) -> dict[str, int]:
        """For each run, the position before which all below it has been heard."""
        return {
            row.path: row.position
            for row in replay.rows[self._run_id]
            for index, event in enumerate(row.events if row.path in marks else ())
            if isinstance(event, ev.Decided | ev.Resumed | ev.Ended) and (row.position, index, 0) <= marks[row.path]
        }

    def _of_calls(self, run: RunState, event: ev.Event, place: EventPlace, is_new: bool) -> Iterator[LiveEvent]:
        """Follow which calls are open. Give the rest of one that is answered, and withdraw one that is lost."""
        is_function = run.definition.outline.kind == "function"
        match event:
            case ev.Granted() if event.step >= 0 and not event.reused:  # A compaction's text is not streamed.
                summary = run.steps[event.step].plan.summary
                self._open[run.path, event.step] = place._replace(step=event.step, summary=summary), run.name
            case ev.Replied() | ev.AttemptFailed():
                call = self._open.pop((run.path, event.step), None)
                if call and is_new and isinstance(event, ev.Replied) and not event.reused:
                    yield from self._rest(run.path, *call, event.message.content or "", event.message.reasoning or "")
            case ev.Ended(status=ev.RunStatus.completed) if is_function:
                if (call := self._open.pop((run.path, 0), None)) and is_new and event.yielded:
                    yield from self._rest(run.path, *call, event.output, "")
            case ev.Resumed() | ev.Decided() | ev.Ended():
                # A member may outlive its team's actor, and still record its reply.
                below = () if isinstance(event, ev.Resumed) else run.path + SEPARATOR
                for path, step in [key for key in self._open if key[0] == run.path or key[0].startswith(below)]:
                    granted, member = self._open.pop((path, step))
                    heard = self._heard_of(path, granted)
                    if heard.text.chars or heard.reasoning.chars:
                        yield self._told(
                            TextDiscarded(run_id=self._run_id + path, member=member, reason=_LOST), granted
                        )
        if is_function and isinstance(event, ev.Started | ev.Resumed):
            self._open[run.path, 0] = place._replace(step=0), run.name

    def _rest(self, path: str, place: EventPlace, member: str, text: str, reasoning: str) -> Iterator[LiveEvent]:
        heard, run_id = self._heard_of(path, place), self._run_id + path
        if not (heard.text.begins(text) and heard.reasoning.begins(reasoning)):
            yield self._told(TextDiscarded(run_id=run_id, member=member, reason=_CHANGED), place)
            heard = self._heard_of(path, place)
        if rest := reasoning[heard.reasoning.chars :]:
            yield self._told(ReasoningDelta(run_id=run_id, member=member, content=rest), place)
        if rest := text[heard.text.chars :]:
            yield self._told(TextDelta(run_id=run_id, member=member, content=rest), place)

    # From drafts.

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            draft = self._drafts.setdefault((piece.path, piece.step, piece.position), ["", ""])
            if piece.offset <= len(draft[piece.reasoning]):
                draft[piece.reasoning] = draft[piece.reasoning][: piece.offset] + piece.content

    def drafted(self) -> Iterator[LiveEvent]:
        """What the drafts add to the calls that are open. A draft may be ahead of the tape, or behind the listener."""
        for (path, step, position), (text, reasoning) in list(self._drafts.items()):
            call = self._open.get((path, step))
            if call and call[0].position == position:
                heard = self._heard_of(path, call[0])
                if len(text) >= heard.text.chars and len(reasoning) >= heard.reasoning.chars:
                    yield from self._rest(path, *call, text, reasoning)
            elif position <= self.position:
                del self._drafts[path, step, position]


def is_of_summary(event: TextDelta) -> bool:
    """Whether a top run's text is that of its summary, which no tool call or member can follow."""
    calls = Cursor.read(event.run_id, event.cursor).run("").calls
    return bool(calls) and max(calls.values()).summary
