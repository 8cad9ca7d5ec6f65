"""Reading a stream a few tokens at a time.

Waking for each token is most of what a stream costs, here and in each actor that its text passes. So the socket is left
alone for a moment after each read: at most a fifth of the time that the stream has lasted, and a tenth of a second.
Pauses end on a common beat, so that the text of all streams travels in one mail.
"""

import asyncio
import time
from collections.abc import AsyncIterator

import aiohttp
import httpx2

_BEATS = (0.1, 0.05, 0.025, 0.0125)
_PLENTY_BYTES = 8192


class Paced(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, response: aiohttp.ClientResponse) -> None:
        self._stream, self._response = stream, response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        loop, began = asyncio.get_running_loop(), None
        async for piece in self._stream:
            yield piece
            began = began or loop.time()
            beat = next((each for each in _BEATS if 5 * each <= loop.time() - began), None)
            # Once the reply is whole, its connection is no longer ours.
            transport = self._response.connection and self._response.connection.transport
            if transport and beat and len(piece) < _PLENTY_BYTES and transport.is_reading():
                transport.pause_reading()
                try:
                    await asyncio.sleep(beat - time.monotonic() % beat)
                finally:
                    transport.resume_reading()

    async def aclose(self) -> None:
        await self._stream.aclose()
