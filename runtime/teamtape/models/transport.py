"""One HTTP exchange with a model server, over connections that each event loop shares.

This is plain aiohttp, which costs a fraction of the openai SDK's CPU time a call (see docs/models.md).
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable

import aiohttp

from teamtape.models.event_stream import EventStream
from teamtape.models.faults import Complaint
from teamtape.models.replies import SHAPE_ERRORS, CutShort, ReplyReader, TooLarge, Unreadable
from teamtape.models.route import Route, tls_context
from teamtape.schema.base import Json, json_bytes, read_json
from teamtape.schema.chat import ModelReply
from teamtape.schema.sizes import MAX_REPLY_CHARS

# JSON spends six bytes on an escaped character.
_MAX_BODY_BYTES = 7 * MAX_REPLY_CHARS
_MAX_ERROR_BYTES = 100_000
_CONNECT_SECONDS = 30
_LINGER_SECONDS = 0.05

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


async def exchange(route: Route, body: dict[str, Json], reader: ReplyReader) -> ModelReply:
    session = await _session()
    # Leaving this block early, as on cancellation, closes the connection and so stops the server's work.
    async with session.post(
        route.url,
        data=aiohttp.BytesPayload(json_bytes(body), content_type="application/json"),
        headers=route.headers,
        proxy=route.proxy,
        ssl=tls_context(route.authority) if route.authority or route.url.startswith("https:") else True,
        allow_redirects=False,
    ) as response:
        if response.status >= 300:
            text = (await _read_up_to(_MAX_ERROR_BYTES, response)).decode(errors="replace")
            raise Complaint.from_response(response.status, response.headers, text)
        if response.content_type == "text/event-stream":
            await _read_stream(response, reader)
        else:
            await _read_whole(response, reader)
    try:
        return reader.reply()
    except SHAPE_ERRORS as error:
        raise Unreadable(f"a field of the wrong type ({type(error).__name__})") from None


async def close_pool() -> None:
    if pool := _pools.get(asyncio.get_running_loop()):
        await pool[1].aclose()


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # The session serves every key and user, so it must not remember any of them.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        _pools[loop] = session, _lifetime(loop, session)
        await anext(_pools[loop][1])
    return _pools[loop][0]


async def _lifetime(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> AsyncGenerator[None, None]:
    """`asyncio.run` closes suspended generators before it closes the loop. It has no other hook for that."""
    try:
        yield
    finally:
        del _pools[loop]
        await session.close()


async def _read_up_to(limit: int, response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    while len(data) <= limit and (piece := await response.content.readany()):
        data += piece
    return bytes(data)


async def _read_whole(response: aiohttp.ClientResponse, reader: ReplyReader) -> None:
    declared_too_large = (response.content_length or 0) > _MAX_BODY_BYTES
    if declared_too_large or len(data := await _read_up_to(_MAX_BODY_BYTES, response)) > _MAX_BODY_BYTES:
        raise TooLarge
    if data.lstrip().startswith((b"data:", b"event:")):  # a stream under another content type
        _read_events(EventStream().feed(data + b"\n\n"), reader)
    else:
        _parse(data, reader.read_whole)
        reader.flush_text()


async def _read_stream(response: aiohttp.ClientResponse, reader: ReplyReader) -> None:
    # llama.cpp hangs up after a stream without saying so, and a prompt next request would be lost.
    protocol = response.connection.protocol if response.connection else None
    if protocol is not None and response.headers.get("Server") == "llama.cpp":
        protocol.force_close()
    stream = EventStream()
    while not reader.ended:
        piece = await response.content.readany()
        _read_events(stream.feed(piece) if piece else stream.finish(), reader)
        if not piece:
            return
        if stream.held_bytes > _MAX_BODY_BYTES:
            raise TooLarge
    if not response.content.is_eof():
        # The connection can be used again only once the body has ended, but a server may never end it.
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await response.content.wait_eof()


def _read_events(events: list[bytes], reader: ReplyReader) -> None:
    for data in events:
        if reader.ended or data == b"[DONE]":
            reader.ended = True
            return
        _parse(data, reader.read_event)
        reader.flush_text()


def _parse(data: bytes, read: Callable[[Json], None]) -> None:
    text = data.decode(errors="replace").removeprefix("\ufeff")
    try:
        read(read_json(text))
    except SHAPE_ERRORS as error:
        if isinstance(error, json.JSONDecodeError) and text.lstrip()[:1] in ("", "{"):
            raise CutShort from None
        raise Unreadable(text) from None
