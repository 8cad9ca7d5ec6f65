"""One request through the openai SDK. Importing that is slow, so only a process that calls models imports this."""

import asyncio
import codecs
import errno
import functools
import json
import logging
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from contextvars import ContextVar
from http.cookiejar import DefaultCookiePolicy
from pathlib import Path
from typing import cast

import aiohttp
import httpx2

from teamtape import descriptors
from teamtape.lazy import lazy_sdk_types
from teamtape.models.credentials import without_secrets
from teamtape.models.faults import Complaint, quoted
from teamtape.models.http_options import Route, trust
from teamtape.models.pacing import Paced
from teamtape.models.replies import SHAPE_ERRORS, CutShort, ReplyReader, TooLarge, Unreadable
from teamtape.schema.base import MAX_REPLY_CHARS, Json, as_text, json_bytes, json_or, read_json
from teamtape.schema.chat import ModelReply
from teamtape.schema.errors import ConfigurationError, ModelError, ModelFault
from teamtape.tools import fingerprint

with lazy_sdk_types():
    import openai

if not hasattr(openai, "AsyncOpenAI"):
    raise ConfigurationError(f"{openai.__file__} hides the openai package, which models need. Rename it.")

BREAKDOWNS = (
    *(openai.APIConnectionError, httpx2.RequestError, httpx2.InvalidURL, aiohttp.ClientError),
    *(TimeoutError, CutShort, TooLarge, Unreadable),
)
# JSON spends six bytes on an escaped character.
_MAX_BODY_BYTES = 7 * MAX_REPLY_CHARS
_MAX_ERROR_BYTES = 100_000
_CONNECT_SECONDS = 30
_LINGER_SECONDS = 0.05
_MAX_CLIENTS = 64

_Clients = dict[object, tuple[openai.AsyncOpenAI, object]]
"""With each goes its factory, so that no other object gets the id that is its key."""
_clients: dict[asyncio.AbstractEventLoop, tuple[_Clients, AsyncGenerator[None, None]]] = {}
_received: ContextVar[aiohttp.ClientResponse] = ContextVar("received")
_sending: ContextVar[Route | None] = ContextVar("sending", default=None)


async def exchange(
    client: openai.AsyncOpenAI, route: Route, body: dict[str, Json], reader: ReplyReader, sent: list[httpx2.Request]
) -> ModelReply:
    """Adds the request to `sent` if the server answers, since it may echo the credentials."""
    try:
        response = await _post(client, route, body)
    except openai.APIStatusError as error:
        # The SDK's copy of the request lacks the credentials. The error that it was handling has the original.
        sent.append(getattr(error.__context__, "request", error.request))
        raise Complaint.from_response(error.status_code, error.response.headers, as_text(error.body or "")) from None
    sent.append(response.request)
    # Leaving this block early, as on cancellation, closes the connection and so stops the server's work.
    async with aclosing(response), aclosing(response.aiter_bytes()) as pieces:
        if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            await _read_stream(pieces, response.request, reader)
        elif len(data := await _read_up_to(_MAX_BODY_BYTES, pieces)) > _MAX_BODY_BYTES:
            raise TooLarge
        elif (
            data.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"data:", b"event:"))
        ):  # a stream under another content type
            await _read_stream(aiter(httpx2.ByteStream(data)), response.request, reader)
        else:
            _parse(data.decode(errors="replace"), reader.read_whole)
            reader.flush_text()
    try:
        return reader.reply()
    except SHAPE_ERRORS as error:
        raise Unreadable(f"a field of the wrong type ({type(error).__name__})") from None


async def _post(client: openai.AsyncOpenAI, route: Route, body: dict[str, Json]) -> httpx2.Response:
    """`post` with a raw response is the SDK's cheapest call, and leaves odd replies for our readers to repair."""
    headers: dict[str, str | openai.Omit] = dict(route.headers)
    if route.client_factory:
        payload: dict[str, Json] = {"body": body}  # An Azure client looks in it for the deployment.
    else:
        payload = {"content": json_bytes(body)}
        headers = {"authorization": openai.omit} | {key: text for key, text in route.headers.items() if text.isascii()}
    options: openai.RequestOptions = {"max_retries": 0, "follow_redirects": False, "headers": headers}
    token = _sending.set(route)
    try:
        reply = await client.post(route.url, cast_to=httpx2.Response, options=options, stream=True, **payload)
        return cast(httpx2.Response, reply)
    finally:
        _sending.reset(token)


def _hide_query(record: logging.LogRecord) -> bool:
    """The SDK's HTTP library logs each URL, and a query string may hold a key."""
    if _sending.get() and isinstance(record.args, tuple):
        record.args = tuple(without_secrets(str(arg)) if isinstance(arg, httpx2.URL) else arg for arg in record.args)
    return True


logging.getLogger("httpx2").addFilter(_hide_query)


class SharedClient(openai.AsyncOpenAI):
    """Serves many models, so each request brings its own address and credentials."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        super().__init__(api_key="unused", base_url="http://127.0.0.1", http_client=http)
        self.http = http
        self.library_models: dict[str, object] = {}
        """Those of Pydantic AI that use these connections."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        # The SDK would add an organisation, a project and headers from the environment, which may be an actor's.
        return {"Content-Type": "application/json", "User-Agent": f"AsyncOpenAI/Python {openai.__version__}"}


def warm_up(route: Route | None) -> None:
    # Making a client imports the rest of the SDK. It opens nothing until it is used.
    SharedClient(openai.DefaultAioHttpClient(verify=False, trust_env=False))
    if route and route.uses_tls:
        _tls_context(route.authority)


async def close_clients() -> None:
    if entry := _clients.get(asyncio.get_running_loop()):
        await entry[1].aclose()


async def client_for(route: Route) -> openai.AsyncOpenAI:
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        _clients[loop] = {}, _lifetime(loop)
        await anext(_clients[loop][1])
    clients, factory = _clients[loop][0], route.client_factory
    is_known = (key := _key_of(route)) in clients
    client = clients.pop(key)[0] if is_known else factory() if factory else _new_client(route)
    if not isinstance(client, openai.AsyncOpenAI):
        raise ModelError(f"client_factory must return an openai.AsyncOpenAI, not a {type(client).__name__}.", "fatal")
    clients[key if is_known else _key_of(route)] = client, factory  # A factory may change what it refers to.
    if len(clients) > _MAX_CLIENTS:  # The oldest may have requests open, so it is left to the garbage collector.
        del clients[next((key for key, (_, made_by) in clients.items() if made_by), next(iter(clients)))]
    return client


def _key_of(route: Route) -> object:
    if (factory := route.client_factory) is None:
        return route.proxy, route.uses_tls, route.authority
    # A user's client keeps what its factory read, and the cookies of whoever these headers stand for.
    return id(factory), fingerprint(factory, identity=True), frozenset(route.headers.items())


async def _lifetime(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    """`asyncio.run` closes suspended generators before it closes the loop. It has no other hook for that."""
    try:
        yield
    finally:
        for client, _ in _clients.pop(loop)[0].values():
            await client.close()


def _new_client(route: Route) -> openai.AsyncOpenAI:
    tls = _tls_context(route.authority) if route.uses_tls else False  # Loading the authorities is slow.
    http = openai.DefaultAioHttpClient(
        verify=tls,
        trust_env=False,
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        event_hooks={"response": [_check_response]},
    )
    # The transport's own session would hand one user's cookies to the next, and no keyword of the SDK's reaches it.
    http._transport.client = aiohttp.ClientSession(  # type: ignore[attr-defined]
        # Requests wait for a connection, and leave descriptors for the database, the mail and the user's tools.
        connector=aiohttp.TCPConnector(limit=(descriptors.limit() or 0) * 2 // 3, ssl=tls or True),
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=route.proxy,
        middlewares=[_adapt],
    )
    http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
    return SharedClient(http)


@functools.lru_cache(maxsize=32)
def _tls_context(authority: str | Path | None) -> ssl.SSLContext:
    context = httpx2.create_ssl_context(trust_env=False)
    context.set_default_verify_paths()
    if authority:
        trust(context, authority)
    return context


async def _adapt(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    if route := _sending.get():  # The SDK refuses a header that is not ASCII.
        request.headers.update({name: value for name, value in route.headers.items() if not value.isascii()})
    response = await send(request)
    _received.set(response)
    response.reason = ""  # The SDK fails on one that is not UTF-8.
    # llama.cpp hangs up after a stream without saying so, and a prompt next request would be lost.
    hangs_up = response.headers.get("Server") == "llama.cpp" and response.content_type == "text/event-stream"
    if hangs_up and response.connection and response.connection.protocol is not None:
        response.connection.protocol.force_close()
    return response


class Refused(openai.APIStatusError):
    """Its body is the start of the server's, as text."""


async def _check_response(response: httpx2.Response) -> None:
    """The SDK would read an error to its end, however long, and a stream token by token."""
    try:
        response.raise_for_status()
    except httpx2.HTTPStatusError:
        async with aclosing(response.aiter_bytes()) as pieces:
            text = (await _read_up_to(_MAX_ERROR_BYTES, pieces)).decode(errors="replace")
        raise Refused("", response=response, body=text) from None
    if (received := _received.get()).content_type == "text/event-stream":
        response.stream = Paced(cast(httpx2.AsyncByteStream, response.stream), received)


async def _read_up_to(limit: int, pieces: AsyncIterator[bytes]) -> bytes:
    data = bytearray()
    while len(data) <= limit and (piece := await anext(pieces, None)):
        data += piece
    return bytes(data)


async def _read_stream(pieces: AsyncIterator[bytes], request: httpx2.Request, reader: ReplyReader) -> None:
    headers = {"content-type": "text/event-stream"}
    stream = httpx2.Response(200, headers=headers, content=_standard_events(pieces), request=request)
    events = aiter(httpx2.EventSource(stream, _MAX_BODY_BYTES))
    while not reader.ended and (event := await anext(events, None)):
        if (data := event.data.strip()) == "[DONE]":
            reader.ended = True
        elif event.event == "error":
            raise Complaint.from_body(json_or(data, data))
        elif data:
            _parse(data, reader.read_event)
            reader.flush_text()
    # The connection can be used again only once the body has ended, but a server may never end it.
    with suppress(*BREAKDOWNS):
        async with asyncio.timeout(_LINGER_SECONDS):
            async for _ in events:
                pass


async def _standard_events(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """llama.cpp has reported faults in a field of its own. Others begin with a mark, or omit the last blank line."""
    seen, decode = "\n", codecs.getincrementaldecoder("utf-8-sig")("replace").decode
    async for piece in pieces:
        text = seen + decode(piece)
        yield text.replace("\nerror:", "\nerror:\nevent: error\ndata:")[len(seen) :].encode()
        seen = text[-len("\nerror") :]
    yield b"\n\n"


def _parse(text: str, read: Callable[[Json], None]) -> None:
    try:
        read(read_json(text := text.removeprefix("\ufeff")))
    except SHAPE_ERRORS as error:
        if isinstance(error, json.JSONDecodeError) and text.lstrip()[:1] in ("", "{"):
            raise CutShort from None
        raise Unreadable(text) from None


def diagnose(error: BaseException, has_answered: bool, redact: Callable[[str], str]) -> tuple[ModelFault, str]:
    """`has_answered` tells a server that is restarting, and worth waiting for, from a wrong address."""
    wrong_place: ModelFault = "transient" if has_answered else "fatal"
    # The SDK's errors lump causes together, and call a dropped connection a timeout.
    if isinstance(error, openai.APIConnectionError):
        error = error.__cause__ or error
    if isinstance(error.__cause__, aiohttp.ClientError) and isinstance(error, httpx2.RequestError):
        error = error.__cause__
    match error:
        case TooLarge() | httpx2.SSEError():
            return "invalid", f"sent a reply past the limit of {MAX_REPLY_CHARS:,} characters. Set max_output_tokens."
        case Unreadable():
            quote = quoted(redact(error.args[0]))
            return wrong_place, f"sent something that is not a model's reply: {quote}. Check base_url."
        case aiohttp.ClientConnectorCertificateError():
            why = getattr(error.certificate_error, "verify_message", "")
            return "fatal", f"has an untrusted certificate ({why}). For a private authority, pass ca_bundle=."
        case aiohttp.ClientSSLError():
            return wrong_place, "failed the TLS handshake. Check whether base_url should begin with http://."
        case aiohttp.ClientHttpProxyError():
            fault: ModelFault = "transient" if error.status >= 500 else "fatal"
            return fault, f"is refused by the proxy (HTTP {error.status}). Check the proxy's address and login."
        case aiohttp.ClientConnectorError() if words := descriptors.exhausted(error.os_error):
            return "transient", f"cannot be reached: {words}."
        case aiohttp.ClientConnectorError():
            setting = "proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "base_url"
            fault = wrong_place if error.errno in (errno.ECONNREFUSED, socket.EAI_NONAME) else "transient"
            why = "connection refused" if error.errno == errno.ECONNREFUSED else error.strerror or "no connection"
            return fault, f"cannot be reached ({why}). Check {setting}, and that its server is running."
        case httpx2.ConnectError():  # from the SDK's other transport, in a client of the user's
            return wrong_place, f"cannot be reached ({redact(str(error))}). Check the client's address."
        case aiohttp.InvalidURL() | httpx2.InvalidURL():
            return "fatal", "is not a valid address. Check base_url and proxy."
        case TimeoutError() | httpx2.TimeoutException():
            return "transient", "did not answer in time. If the model is just slow, raise its timeout."
    return "transient", "dropped the connection before its reply was whole."
