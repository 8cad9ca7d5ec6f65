"""How much of a run a listener has heard, as a short string that means the same in every process.

Members write side by side, so mail may bring their events in another order than the tape's. A cursor therefore has a
mark for each run: the last of its events that was heard. To keep that short, a run's decision, resumption or end stands
for all that the runs below it wrote before. For each model call that may be open, it has the length and the checksum of
the text and the reasoning that were heard. The checksum shows whether the reply still begins with those.
"""

import re
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from teamtape.core.ids import SEPARATOR

Mark = tuple[int, int, int]
"""A row's position, an event's index in that row, and which of the stream events that it gives rise to."""
START: Mark = (0, 0, 0)

_NUMBER, _CHECKSUM = r"\d{1,18}", r"[0-9a-f]{1,8}"
_CALL = rf"-{_NUMBER}s?\.{_NUMBER}(?:\.{_NUMBER}\.{_CHECKSUM}){{2}}"
_ENTRY = re.compile(rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})((?:{SEPARATOR}{_NUMBER})*)((?:{_CALL})*)", re.ASCII)


class Delivered(NamedTuple):
    chars: int = 0
    checksum: int = 0

    def after(self, text: str) -> "Delivered":
        return Delivered(self.chars + len(text), zlib.crc32(text.encode(errors="replace"), self.checksum))

    def begins(self, text: str) -> bool:
        return self == NOTHING.after(text[: self.chars])


NOTHING = Delivered()


class DeliveredCall(NamedTuple):
    position: int
    """Of the row that granted it."""
    summary: bool
    text: Delivered = NOTHING
    reasoning: Delivered = NOTHING


@dataclass(slots=True)
class DeliveredRun:
    mark: Mark = START
    calls: dict[int, DeliveredCall] = field(default_factory=dict)
    """By step."""


class Cursor:
    def __init__(self, run_id: str) -> None:
        self._tag = f"{zlib.crc32(run_id.encode()) & 0xFFFF:04x}"
        self.runs: dict[str, DeliveredRun] = {}
        """By path."""
        self._entries: dict[str, str] = {}

    @classmethod
    def read(cls, run_id: str, text: str | None) -> Self:
        cursor = cls(run_id)
        tag, *entries = text.split("_") if text else [cursor._tag]
        found = [match for entry in entries if (match := _ENTRY.fullmatch(entry))]
        if tag != cursor._tag or len(found) < len(entries):
            raise ValueError(f"{str(text)[:80]!r} is not the cursor of an event of run {run_id}.")
        for match in found:
            run = cursor.runs[match[4]] = DeliveredRun((int(match[1]), int(match[2]), int(match[3])))
            for step, position, *sizes in (call.split(".") for call in match[5].split("-")[1:]):
                heard = [Delivered(int(chars), int(checksum, 16)) for chars, checksum in (sizes[:2], sizes[2:])]
                run.calls[int(step.rstrip("s"))] = DeliveredCall(int(position), step.endswith("s"), *heard)
            cursor.written(match[4])
        return cursor

    def run(self, path: str) -> DeliveredRun:
        if path not in self.runs:
            self.runs[path] = DeliveredRun()
        return self.runs[path]

    def below(self, path: str) -> list[str]:
        return [other for other in self.runs if other.startswith(path + SEPARATOR)]

    def forget_below(self, path: str, position: int) -> None:
        for other in self.below(path):
            if self.runs[other].mark[0] < position:
                del self.runs[other]
                self._entries.pop(other, None)

    def written(self, changed: str) -> str:
        """The string, after the run at this path has changed."""
        run = self.runs[changed]
        entry = "{}.{}.{}{}".format(*run.mark, changed)
        for step, (position, summary, text, reasoning) in run.calls.items():
            entry += "-{}{}.{}.{}.{:x}.{}.{:x}".format(step, "s" * summary, position, *text, *reasoning)
        self._entries[changed] = entry
        return "_".join([self._tag, *self._entries.values()])
