"""The data that crosses a boundary: chat messages, events on the tape, mail between actors, and outputs."""
