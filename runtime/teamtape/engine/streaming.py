"""A run's text on its way to the listener."""

import asyncio

from teamtape.engine.run import Run
from teamtape.schema.live import TextDelta, TextDiscarded
from teamtape.schema.mail import Heard


class TextSender:
    """The tokens of one read from the socket travel as one note."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unsent: list[str] = []

    def send(self, text: str) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(text)

    def flush(self) -> None:
        if self._unsent:
            state, text = self._run.state, "".join(self._unsent)
            self._unsent.clear()
            self._run.note(Heard(event=TextDelta(run_id=state.run_id, member=state.name, content=text)))

    def withdraw(self, reason: str) -> None:
        self.flush()
        state = self._run.state
        self._run.note(Heard(event=TextDiscarded(run_id=state.run_id, member=state.name, reason=reason)))
