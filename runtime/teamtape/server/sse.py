"""Server-sent events."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from starlette.responses import StreamingResponse

from teamtape.schema.outputs import RunOutput
from teamtape.server.errors import HandedOver, as_http_error
from teamtape.server.service import Batch, Service

ENDED = "!"
"""It follows the cursor in the id of `run_output`. A browser reconnects even then, and must be told to stop."""
_RECONNECT = b"retry: 1000\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())
"""JSON may hold these as they are, but clients such as httpx end a line at them."""


def event_stream(
    service: Service,
    chunks: AsyncGenerator[bytes, None],
    headers: Mapping[str, str] | None = None,
    resumes: bool = True,
) -> StreamingResponse:
    """A stream that `resumes` is cut off when the server stops. Any other must end by itself."""
    # nginx would otherwise hold events back.
    headers = {"X-Accel-Buffering": "no", **(headers or {})}
    return StreamingResponse(_kept_alive(service, chunks, resumes), media_type="text/event-stream", headers=headers)


async def _kept_alive(service: Service, chunks: AsyncGenerator[bytes, None], resumes: bool) -> AsyncIterator[bytes]:
    """The chunks, with a comment whenever there has been none for a while."""
    with service.metrics.streams.track_inprogress(), service.closing() as closed:
        coming = asyncio.ensure_future(anext(chunks, None))
        try:
            while True:
                awaited: list[asyncio.Future[Any]] = [coming, closed] if resumes else [coming]
                await asyncio.wait(awaited, timeout=service.keep_alive_seconds, return_when="FIRST_COMPLETED")
                if coming.done():
                    if (chunk := coming.result()) is None:
                        return
                    coming = asyncio.ensure_future(anext(chunks, None))
                    yield chunk if chunk.isascii() else _LINE_ENDS.sub(_escaped, chunk)
                elif resumes and closed.done():
                    return
                else:
                    yield _KEEP_ALIVE
        finally:
            coming.cancel()


def _escaped(found: re.Match[bytes]) -> bytes:
    return b"\\u%04x" % ord(found[0].decode())


async def run_events(
    batches: AsyncIterator[Batch], cursor: str = "", first: Batch | None = None
) -> AsyncGenerator[bytes, None]:
    """A stream that ends without `run_output` or `error` is to be resumed."""

    def encoded(batch: Batch) -> bytes:
        nonlocal cursor
        lines = []
        for item in batch:
            if isinstance(item, RunOutput):
                name, id = "run_output", cursor + ENDED
            else:
                name, id = item.event, (cursor := item.cursor or cursor)
            lines.append(f"event: {name}\nid: {id}\ndata: {item.model_dump_json()}\n\n")
        return "".join(lines).encode()

    yield _RECONNECT + encoded(first or [])
    try:
        async for batch in batches:
            yield encoded(batch)
    except HandedOver:
        return
    except Exception as error:
        yield f"event: error\ndata: {as_http_error(error).json()}\n\n".encode()
