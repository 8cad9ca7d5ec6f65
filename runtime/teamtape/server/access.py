"""Who is calling. Every request passes through here before its body is read."""

import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from teamtape.schema.errors import ConfigurationError, check_id, check_type
from teamtape.server.errors import HttpError, as_http_error, internal
from teamtape.server.hosting import host_name, is_loopback
from teamtape.server.metrics import Metrics
from teamtape.tools import call_user

DOCS, DOCS_FILES = "/docs", "/docs-files"
_OPEN_PATHS = ("/healthz", "/openapi.json", DOCS)
_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
# Swagger UI starts from an inline script. The browser itself then refuses any request to another host.
_DOCS_POLICY = (b"content-security-policy", b"default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'")


@dataclass(frozen=True, kw_only=True)
class Caller:
    """What `authenticate` knows of a request's sender. None of it can come from the request's body."""

    user_id: str | None = None
    """Whose runs and sessions the caller reaches. With None, everybody's."""
    permissions: Collection[str] = ()
    dependencies: Mapping[str, Any] = field(default_factory=dict, repr=False)
    may_approve: bool = False
    """Whether the caller may settle requirements and correct members' outputs."""
    name: str | None = None
    """Who is recorded as having settled a requirement. By default the `user_id`."""

    def __post_init__(self) -> None:
        check_id(user_id=self.user_id, name=self.name)
        check_type("dependencies", self.dependencies, Mapping, "a dict")
        if isinstance(self.permissions, str) or not isinstance(self.permissions, Collection):
            raise ConfigurationError(f"permissions must be a set or a list of names, and is {self.permissions!r}.")
        if not isinstance(self.may_approve, bool):
            raise ConfigurationError(f"may_approve must be True or False, and is {self.may_approve!r}.")


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


def with_key(key: str, caller: Caller) -> Authenticate:
    async def authenticate(request: Request) -> Caller | None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        fits = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
        return caller if fits and scheme.lower() == "bearer" else None

    return authenticate


def on_loopback(caller: Caller) -> Authenticate:
    """For programs on this machine. A web page can reach loopback too, by its own name or from its own origin."""

    async def authenticate(request: Request) -> Caller:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not (is_loopback(host_name(host)) and (request.client is None or is_loopback(request.client.host))):
            raise HttpError(403, "forbidden", "Without authentication, this server answers only on loopback.")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise HttpError(403, "forbidden", "Without authentication, this server answers no other origin's pages.")
        return caller

    return authenticate


class Guard:
    """ASGI middleware: it authenticates, bounds the body, turns exceptions into JSON, and counts."""

    def __init__(
        self,
        app: ASGIApp,
        authenticate: Authenticate,
        max_body_bytes: int,
        metrics: Metrics,
        on_request: Callable[[], None],
    ) -> None:
        self._app, self._authenticate, self._max_body_bytes = app, authenticate, max_body_bytes
        self._metrics, self._on_request = metrics, on_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._on_request()
        path, began, answered = scope["path"].removeprefix(scope.get("root_path", "")), time.monotonic(), False

        async def sending(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                message["headers"] = [*message["headers"], *_HEADERS, *([_DOCS_POLICY] if path == DOCS else ())]
                self._metrics.answered(scope, message["status"], time.monotonic() - began)
            await send(message)

        try:
            if path not in _OPEN_PATHS and not path.startswith(f"{DOCS_FILES}/"):
                scope["teamtape.caller"] = await self._caller(Request(scope))
            await self._app(scope, self._bounded(scope, receive), sending)
        except Exception as error:
            if answered:
                raise
            await as_http_error(error).response()(scope, receive, sending)
        return None

    async def _caller(self, request: Request) -> Caller:
        try:
            caller = await call_user(self._authenticate, request)
            if not isinstance(caller, Caller | None):
                raise TypeError(f"authenticate must return a Caller or None, and returned a {type(caller).__name__}.")
        except (HttpError, HTTPException):
            raise
        except Exception as error:  # Whatever its kind, its text is not for a stranger.
            raise internal(error) from None
        if caller is None:
            message = "The request's credentials are missing or wrong."
            raise HttpError(401, "unauthorized", message, headers={"WWW-Authenticate": "Bearer"})
        return caller

    def _bounded(self, scope: Scope, receive: Receive) -> Receive:
        room, declared = self._max_body_bytes, Headers(scope=scope).get("content-length", "")

        def refusal() -> HttpError:
            return HttpError(413, "body_too_large", f"A request's body may have {self._max_body_bytes:,} bytes.")

        if declared.isascii() and declared.isdigit() and float(declared) > room:
            raise refusal()

        async def receiving() -> Message:
            nonlocal room
            message = await receive()
            if (room := room - len(message.get("body", b""))) < 0:
                raise refusal()
            return message

        return receiving


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["teamtape.caller"]
    return caller
