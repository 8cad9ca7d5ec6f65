"""The web server: on loopback, behind a token, and with no way to write."""

import hashlib
import secrets
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import PurePath

from aiohttp import web
from pydantic_core import to_json

from teamtape.blocking import wait
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError, TeamtapeError, bad_value
from teamtape.stores.db import Db, transact
from teamtape.stores.tapes import Tapes
from teamtape.viewer import evaluations, runs, sessions, timeline
from teamtape.viewer.query import Query

_TAPE_VIEWS: dict[str, Callable[[Tapes, Query], Awaitable[Json]]] = {
    "sessions": sessions.sessions_view,
    "session": sessions.session_view,
    "find": sessions.find_view,
    "run": runs.run_view,
    "activity": timeline.activity_view,
    "diff": runs.diff_view,
}
_EVALUATION_VIEWS: dict[str, Callable[[Db, Query], Awaitable[Json]]] = {
    "evaluations": evaluations.evaluations_view,
    "evaluation": evaluations.evaluation_view,
    "comparison": evaluations.comparison_view,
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


def serve(db: Db, port: int = 0, open_browser: bool = False) -> None:
    """Print the page's URL, and serve it until Ctrl-C. With port 0, a free one is taken."""
    with suppress(KeyboardInterrupt), viewing(db, port) as url:
        print(url, flush=True)
        if open_browser:
            webbrowser.open(url)
        threading.Event().wait()


@contextmanager
def viewing(db: Db, port: int = 0) -> Iterator[str]:
    """Serve the page in the background while the block runs. Gives its URL, which holds the token."""
    if not isinstance(db, Db):
        raise ConfigurationError(f"The viewer needs a SqliteDb or a PostgresDb, not a {type(db).__name__}.")
    if not isinstance(port, int) or not 0 <= port < 2**16:
        raise bad_value("port", port, "a number from 0 to 65535")
    db.get_sessions(limit=1)  # A file that is no tape is better reported now than on the page.
    site = _Site(db)
    runner = wait(site.listen(port))
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/{site.token}/"
    finally:
        wait(runner.cleanup())


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class _Site:
    def __init__(self, db: Db) -> None:
        # In the path and not in a cookie, which the browser would send to every other port of this host too.
        self.token = secrets.token_hex(16)
        self._db = db
        folder = resources.files("teamtape.viewer") / "static"
        self._files = {file.name: file for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}

    async def listen(self, port: int) -> web.AppRunner:
        app = web.Application()
        app.on_response_prepare.append(_add_headers)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            await runner.cleanup()
            raise ConfigurationError(f"Cannot listen on port {port} ({error.strerror}). Choose another.") from None
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        token, slash, path = request.match_info["path"].partition("/")
        # Any port will do, so that the page can be reached through an SSH tunnel.
        if request.headers.get("Host", "").partition(":")[0].lower() not in _LOOPBACK_NAMES:
            return web.Response(status=403, text="This page answers only to 127.0.0.1 and localhost.")
        if not secrets.compare_digest(token.encode(errors="replace"), self.token.encode()):
            return web.Response(status=403, text="Open the whole URL that the viewer printed. Each start has its own.")
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="The viewer only reads.", headers={"Allow": "GET, HEAD"})
        if not slash:
            return web.Response(status=308, headers={"Location": f"/{self.token}/"})
        if path.startswith("api/"):
            return await self._view(path.removeprefix("api/"), request)
        if file := self._files.get(path or "index.html"):
            kind = _TYPES[PurePath(file.name).suffix]
            return web.Response(body=file.read_bytes(), content_type=kind, charset="utf-8")
        return web.Response(status=404, text="There is no such file.")

    async def _view(self, name: str, request: web.Request) -> web.Response:
        try:
            view = await self._read(name, Query(request.query))
        except TeamtapeError as error:
            return web.Response(status=404 if isinstance(error, LookupError) else 503, text=str(error))
        body = to_json(view, inf_nan_mode="null")
        tag = f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'
        if request.headers.get("If-None-Match") == tag:
            return web.Response(status=304, headers={"ETag": tag})
        return web.Response(body=body, content_type="application/json", headers={"ETag": tag})

    async def _read(self, name: str, query: Query) -> Json:
        if name in _EVALUATION_VIEWS:
            return await _EVALUATION_VIEWS[name](self._db, query)
        if name not in _TAPE_VIEWS:
            raise web.HTTPNotFound(text="There is no such page.")
        if (view := await transact(self._db, lambda tapes: _TAPE_VIEWS[name](tapes, query), None)) is None:
            raise web.HTTPNotFound(text="Nothing is on this tape yet. Runs appear here as soon as they start.")
        return view
