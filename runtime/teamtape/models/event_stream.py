"""Server-sent events, from bytes that arrive in pieces of any size."""


class EventStream:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._line) + len(self._data)

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that this piece completes."""
        *line_ends, rest = piece.split(b"\n")
        events = []
        for line_end in line_ends:
            line = (self._line + line_end).rstrip(b"\r")
            self._line.clear()
            # llama.cpp has reported faults in a field of its own.
            if line.startswith(b"error:"):
                self._data += b'{"error":' + line[6:] + b"}"
            elif line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line:
                if data := self._data.strip():
                    events.append(bytes(data))
                self._data.clear()
        self._line += rest
        return events

    def finish(self) -> list[bytes]:
        """The last event, where the server left out the blank line after it."""
        return self.feed(b"\n\n")
