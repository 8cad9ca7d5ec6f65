"""A run's text on its way to the listener."""

import asyncio

from teamtape.engine.run import Run
from teamtape.schema.live import TextDelta, TextDiscarded
from teamtape.schema.mail import Heard
from teamtape.schema.masking import split_masked


class TextSender:
    """The tokens of one read from the socket travel as one note."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unsent: list[str] = []
        self._held = ""

    def send(self, text: str) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush, False)
        self._unsent.append(text)

    def flush(self, ended: bool = True) -> None:
        text, self._held = split_masked(self._held + "".join(self._unsent), self._run.journal.secrets)
        self._unsent.clear()
        if ended:
            text, self._held = text + self._held, ""
        if text:
            state = self._run.state
            self._run.note(Heard(event=TextDelta(run_id=state.run_id, member=state.name, content=text)))

    def withdraw(self, reason: str) -> None:
        self.flush()
        state = self._run.state
        self._run.note(Heard(event=TextDiscarded(run_id=state.run_id, member=state.name, reason=reason)))
