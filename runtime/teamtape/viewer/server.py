"""The web server: on loopback, behind a token, and with no way to write unless it is given actions."""

import hashlib
import secrets
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from http import HTTPMethod
from importlib import resources
from pathlib import PurePath
from typing import TYPE_CHECKING

from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError, TeamtapeError
from teamtape.server.hosting import host_name, in_background, listen
from teamtape.stores.db import Db, transact
from teamtape.stores.tapes import Tapes
from teamtape.viewer import comparison, evaluations, reports, runs, search, sessions, timeline
from teamtape.viewer.query import Query

if TYPE_CHECKING:  # Reading a tape needs neither FastAPI nor the team's machinery.
    from teamtape.viewer.actions import Actions, Mounted

_TAPE_VIEWS: dict[str, Callable[[Tapes, Query], Awaitable[Json]]] = {
    "sessions": sessions.sessions_view,
    "session": sessions.session_view,
    "find": sessions.find_view,
    "runs": search.runs_view,
    "inbox": search.inbox_view,
    "run": runs.run_view,
    "activity": timeline.activity_view,
    "diff": runs.diff_view,
}
_EVALUATION_VIEWS: dict[str, Callable[[Db, Query], Awaitable[Json]]] = {
    "evaluations": evaluations.evaluations_view,
    "evaluation": evaluations.evaluation_view,
    "item": evaluations.item_view,
    "comparison": comparison.comparison_view,
    "blame": reports.blame_view,
    "optimize": reports.search_view,
}
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types make the browser itself refuse to parse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(db: Db, port: int = 0, open_browser: bool = False, *, actions: "Actions | None" = None) -> None:
    """Print the page's URL, and serve it until Ctrl-C. With port 0, a free one is taken."""
    with suppress(KeyboardInterrupt), viewing(db, port, actions=actions) as url:
        print(url, flush=True)
        if open_browser:
            webbrowser.open(url)
        threading.Event().wait()


@contextmanager
def viewing(db: Db, port: int = 0, *, actions: "Actions | None" = None) -> Iterator[str]:
    """Serve the page in the background while the block runs. Gives its URL, which holds the token."""
    if not isinstance(db, Db):
        raise ConfigurationError(f"The viewer needs a SqliteDb or a PostgresDb, not a {type(db).__name__}.")
    db.get_sessions(limit=1)  # A file that is no tape is better reported now than on the page.
    mounted = None
    if actions is not None:
        from teamtape.viewer.actions import Mounted

        mounted = Mounted(actions, db)
    site = _Site(db, mounted)
    listening = listen("127.0.0.1", port)
    with listening, mounted.running() if mounted else nullcontext(), in_background(site.app(), listening.dup()):
        yield f"http://127.0.0.1:{listening.getsockname()[1]}/{site.token}/"


class _Site:
    def __init__(self, db: Db, mounted: "Mounted | None") -> None:
        # In the path and not in a cookie, which the browser would send to every other port of this host too.
        self.token = secrets.token_hex(16)
        self._db, self._mounted = db, mounted
        self._views = _TAPE_VIEWS | (mounted.views() if mounted else {})
        folder = resources.files("teamtape.viewer") / "static"
        self._files = {file.name: file for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}

    def app(self) -> Starlette:
        # FastAPI's base alone. FastAPI would put the path, and so the token, into a span.
        return Starlette(routes=[Route("/{path:path}", self._handle, methods=list(HTTPMethod))])

    async def _handle(self, request: Request) -> Response:
        try:
            response = await self._answer(request)
        except HTTPException as refusal:
            response = PlainTextResponse(refusal.detail, refusal.status_code, refusal.headers)
        except TeamtapeError as error:
            response = PlainTextResponse(str(error), 404 if isinstance(error, LookupError) else 503)
        response.headers.update(_HEADERS)
        return response

    async def _answer(self, request: Request) -> Response:
        token, slash, path = request.path_params["path"].partition("/")
        # Any port will do, so that the page can be reached through an SSH tunnel.
        if host_name(request.headers.get("Host", "")) not in _LOOPBACK_NAMES:
            raise HTTPException(403, "This page answers only to 127.0.0.1 and localhost.")
        if not secrets.compare_digest(token.encode(errors="replace"), self.token.encode()):
            raise HTTPException(403, "Open the whole URL that the viewer printed. Each start has its own.")
        if self._mounted and path.startswith("teams/"):
            return self._mounted.answer(request, path)
        if request.method not in ("GET", "HEAD"):
            raise HTTPException(405, "The viewer only reads.", {"Allow": "GET, HEAD"})
        if not slash:
            return Response(status_code=308, headers={"Location": f"/{self.token}/"})
        if path.startswith("api/"):
            return await self._view(path.removeprefix("api/"), request)
        if file := self._files.get(path or "index.html"):
            return Response(file.read_bytes(), media_type=f"{_TYPES[PurePath(file.name).suffix]}; charset=utf-8")
        raise HTTPException(404, "There is no such file.")

    async def _view(self, name: str, request: Request) -> Response:
        body = to_json(await self._read(name, Query(request.query_params)), inf_nan_mode="null")
        tag = f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'
        if request.headers.get("If-None-Match") == tag:
            return Response(status_code=304, headers={"ETag": tag})
        return Response(body, media_type="application/json", headers={"ETag": tag})

    async def _read(self, name: str, query: Query) -> Json:
        if name in _EVALUATION_VIEWS:
            return await _EVALUATION_VIEWS[name](self._db, query)
        if name == "team":
            return self._mounted and self._mounted.offers.of_team()
        if name not in self._views:
            raise HTTPException(404, "There is no such page.")
        if (view := await transact(self._db, lambda tapes: self._views[name](tapes, query), None)) is None:
            raise HTTPException(404, "Nothing is on this tape yet. Runs appear here as soon as they start.")
        return view
