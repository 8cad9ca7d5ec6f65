"""Noticing from outside that an actor has stopped answering, as when a tool holds the GIL or blocks the event loop.

Mail is a sign of life. Only a receiver that has sent none for a second is asked for its pulse.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

_TICK_SECONDS = 1.0


class Pulse(NamedTuple):
    blocked: float
    """For how long its event loop has been inside one task. One that is only overloaded goes from task to task."""
    senders: int
    """How many others it has work for."""


class Watchable(Protocol):
    max_stall_seconds: float | None

    async def pulse_of(self, address: str) -> Pulse:
        """Answered by a thread of the actor's, which needs only the GIL."""

    def is_up(self, address: str) -> bool:
        """False while it starts, which may take minutes."""

    def restart(self, address: str) -> None: ...


class Watchdog:
    def __init__(
        self, platform: Watchable, address: str, is_wanted: Callable[[], bool], on_silence: Callable[[], None]
    ) -> None:
        self._platform, self._address = platform, address
        self._is_wanted, self._on_silence = is_wanted, on_silence
        self._timer: asyncio.TimerHandle | None = None
        self._probe: asyncio.Future[Pulse] | None = None
        self._has_heard = False
        self.silent = 0.0
        """In ticks, so that a stall of our own is not taken for the receiver's."""
        self.senders = 0

    def start(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def heard(self) -> None:
        self._has_heard, self.silent = True, 0

    def restart(self) -> float:
        """Returns for how long it may have been silent."""
        silent = self.silent + _TICK_SECONDS
        self._platform.restart(self._address)
        self.senders = 0
        self.heard()
        return silent

    def _tick(self) -> None:
        self._timer = None
        if not self._is_wanted():
            self.heard()
            self._drop_probe()
            return
        self.start()
        if self._has_heard:
            self._has_heard = False
            self._drop_probe()
        elif self._probe is None or self._probe.done():
            if self._probe:
                failed = self._probe.cancelled() or self._probe.exception()
                self.silent, self.senders = (0, 0) if failed else self._probe.result()
            self._probe = asyncio.ensure_future(self._platform.pulse_of(self._address))
        elif self._platform.is_up(self._address):
            self.silent += _TICK_SECONDS
        if self.silent:
            self._on_silence()

    def _drop_probe(self) -> None:
        if (probe := self._probe) and not probe.cancel() and not probe.cancelled():
            probe.exception()
        self._probe = None
