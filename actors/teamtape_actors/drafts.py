"""The text of one run's open model calls, its members' included, kept in case somebody watches from elsewhere."""

from dataclasses import dataclass, field

from teamtape.core.ids import split_id
from teamtape.schema.live import Piece, ReasoningDelta, RunEnded, TextDelta
from teamtape.schema.messages import Notification, Notify, Scope, Streamed


@dataclass(slots=True)
class _Text:
    taken: str = ""
    new: list[str] = field(default_factory=list)


class Drafts:
    def __init__(self, scope: Scope, run_id: str, notify: Notify) -> None:
        self.ids = scope.session_id, run_id
        self._scope, self._notify = scope, notify
        self._calls: dict[tuple[str, int], tuple[int, tuple[_Text, _Text]]] = {}
        """The position, the text and the reasoning of each step's latest call, by run and step."""
        self._number = 0

    def relay(self, notification: Notification) -> None:
        """All of the run's notifications pass through here. Its caller gets the stream only if it asked for it."""
        if isinstance(notification, Streamed):
            self._note(notification)
            if not self._scope.stream:
                return
        self._notify(notification)

    def _note(self, streamed: Streamed) -> None:
        event, (position, _, _, step, _) = streamed.event, streamed.place
        if isinstance(event, RunEnded):
            self._calls = {key: call for key, call in self._calls.items() if key[0] != event.run_id}
        if step is None:
            return
        if (call := self._calls.get((event.run_id, step))) is None or call[0] != position:
            call = self._calls[event.run_id, step] = position, (_Text(), _Text())
        if isinstance(event, TextDelta | ReasoningDelta):
            call[1][isinstance(event, ReasoningDelta)].new.append(event.content)
        else:  # It is withdrawn, which an empty piece at the start says.
            self._calls[event.run_id, step] = position, (_Text(new=[""]), _Text(new=[""]))

    def take(self) -> tuple[int, int, tuple[Piece, ...]] | None:
        """What is new since the last time, as `Publish` has it."""
        pieces = []
        for (run_id, step), (position, texts) in self._calls.items():
            for is_reasoning, text in enumerate(texts):
                if text.new:
                    new = "".join(text.new)
                    pieces.append(Piece(split_id(run_id)[1], step, position, bool(is_reasoning), len(text.taken), new))
                    text.taken, text.new = text.taken + new, []
        if not pieces:
            return None
        self._number += 1
        return self._scope.epoch, self._number, tuple(pieces)

    def start_over(self) -> None:
        """What was taken may not have been stored."""
        for _, texts in self._calls.values():
            for text in texts:
                text.taken, text.new = "", [text.taken, *text.new]
