"""What a receiver has not taken yet. A run never waits for its listener, so past a bound, text is lost, and says so."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from teamtape.schema.live import LiveEvent, TextDelta, TextDiscarded

T = TypeVar("T")

_JOINED_PAST = 1000
"""With this many items waiting, text is joined, since an event takes far more room than its token."""
_LOST = "The listener fell behind, and this text is incomplete. The run's output has all of it."


@dataclass(slots=True)
class _Text:
    first: TextDelta
    pieces: list[str]

    def joined(self) -> TextDelta:
        return self.first.model_copy(update={"content": "".join(self.pieces)}) if self.pieces[1:] else self.first


class Backlog(Generic[T]):
    """Stream events and other items in order, each with the number of the request that it belongs to."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars, self._chars = max_chars, 0
        self._items: list[tuple[int, T | LiveEvent | _Text]] = []
        self._texts: dict[tuple[int, str], _Text] = {}
        self._cut: set[tuple[int, str]] = set()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, number: int, item: T) -> None:
        self._items.append((number, item))

    def put_event(self, number: int, event: LiveEvent) -> None:
        run = (number, event.run_id)
        if not isinstance(event, TextDelta):
            self._texts.pop(run, None)
            self._cut.discard(run)
            self._items.append((number, event))
        elif run in self._cut:
            return  # The rest of a reply would read as the start of one.
        elif self._chars > self._max_chars:
            self.put_event(number, TextDiscarded(run_id=event.run_id, member=event.member, reason=_LOST))
            self._cut.add(run)
        else:
            self._chars += len(event.content)
            if len(self._items) > _JOINED_PAST and run in self._texts:
                self._texts[run].pieces.append(event.content)
            else:
                self._texts[run] = _Text(event, [event.content])
                self._items.append((number, self._texts[run]))

    def take(self) -> list[tuple[int, T | LiveEvent]]:
        items, self._items, self._texts, self._chars = self._items, [], {}, 0
        return [(number, item.joined() if isinstance(item, _Text) else item) for number, item in items]
