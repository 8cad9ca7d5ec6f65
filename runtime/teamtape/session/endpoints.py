"""A limit on the requests open at one model endpoint, which narrows when it says 429 and widens again."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import NoReturn

from teamtape.schema.messages import Accepted, Acquire, Notify

# One overload shows as a burst of refusals, which should narrow the window once.
_BURST_SECONDS = 0.5


@dataclass
class _Endpoint:
    limit: int
    window: float
    open: int = 0
    narrowed_at: float = float("-inf")
    waiting: "deque[asyncio.Future[None]]" = field(default_factory=deque)

    def admit(self) -> None:
        while self.waiting and self.open < int(self.window):
            if not (turn := self.waiting.popleft()).done():
                self.open += 1
                turn.set_result(None)


class Endpoints:
    def __init__(self) -> None:
        self._endpoints: dict[str, _Endpoint] = {}

    async def hold(self, request: Acquire, notify: Notify) -> NoReturn:
        endpoint = self._endpoints.setdefault(request.endpoint, _Endpoint(request.limit, request.limit))
        if endpoint.limit != request.limit:
            endpoint.window *= request.limit / endpoint.limit
            endpoint.limit, endpoint.window = request.limit, max(1, endpoint.window)
        turn: asyncio.Future[None] = asyncio.Future()
        endpoint.waiting.append(turn)
        endpoint.admit()
        try:
            await turn
            notify(Accepted())
            while True:
                await asyncio.Future()
        finally:
            if turn.done() and not turn.cancelled():
                endpoint.open -= 1
                endpoint.window = min(endpoint.limit, endpoint.window + 1 / endpoint.window)
                endpoint.admit()

    def narrow(self, name: str) -> None:
        now, endpoint = asyncio.get_running_loop().time(), self._endpoints.get(name)
        if endpoint is None:
            return
        if now - endpoint.narrowed_at > _BURST_SECONDS:
            endpoint.window, endpoint.narrowed_at = max(1, endpoint.window / 2), now
        # The refused request is about to give its place back, which must not count as a success.
        endpoint.window = max(1, endpoint.window - 1 / endpoint.window)
