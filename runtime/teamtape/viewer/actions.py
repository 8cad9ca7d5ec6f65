"""Acting from the page. The routes are those of `teamtape.server`; this decides which requests reach them."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from teamtape.blocking import wait
from teamtape.models.base import Model
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError, TeamtapeError
from teamtape.server.access import Caller
from teamtape.server.app import create_app
from teamtape.server.errors import HttpError, as_http_error
from teamtape.stores.db import Db, location_of, transact
from teamtape.stores.reading import no_run
from teamtape.stores.tapes import Tapes
from teamtape.team.runnable import Runnable
from teamtape.viewer.offers import Offers
from teamtape.viewer.query import Query
from teamtape.viewer.runs import run_view
from teamtape.viewer.search import inbox_view
from teamtape.viewer.sessions import find_run

# Only what the page uses. The service could also delete a session.
_ROUTES = {
    "POST": re.compile(r"teams/[^/]+/runs(?:/(?P<run>[^/]+)/(?:continue|cancel|select))?"),
    "GET": re.compile(r"teams/[^/]+/runs/(?P<run>[^/]+)/events"),
}
_DRAIN_SECONDS = 5


class Actions:
    """Lets the viewer run a team or an agent: pass it as `actions=` to `serve` or `viewing`.

    - `models` are those, by name, with which an answer may be regenerated.
    - `permissions` are those of the questions that are asked from the page. Any other run keeps its own.
    - `by` is recorded as having approved or rejected a call.
    """

    def __init__(
        self,
        team: Runnable[Any],
        *,
        models: Mapping[str, Model] | None = None,
        permissions: Collection[str] = (),
        by: str | None = None,
    ) -> None:
        self.team, self.models = team, models or {}
        self.caller = Caller(permissions=permissions, may_approve=True, name=by)


class Mounted:
    """The team's service, inside one viewer."""

    def __init__(self, actions: Actions, db: Db) -> None:
        if not isinstance(actions, Actions):
            raise ConfigurationError(f"actions must be Actions(team), and is a {type(actions).__name__}.")
        # Looking at a tape must not take up the runs that other processes left on it.
        self._app = create_app(
            [actions.team],
            authenticate=self._caller,
            models=actions.models,
            adopt=False,
            drain_seconds=_DRAIN_SECONDS,
        )
        if location_of(actions.team.db) != location_of(db):
            raise ConfigurationError(f"{actions.team.name} has another db, so the page would not show what it does.")
        self._db, self._asker = db, actions.caller
        self.offers = Offers(actions.team, actions.models)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the team's actors. At the end, runs under way stop as soon as their calls are recorded."""
        stack = AsyncExitStack()
        wait(stack.enter_async_context(self._app.router.lifespan_context(self._app)))
        try:
            yield
        finally:
            wait(stack.aclose())

    def views(self) -> dict[str, Callable[[Tapes, Query], Awaitable[Json]]]:
        offers = {"preview": self.offers.preview, "asking": self.offers.of_session}
        return {"run": self._run_view, "inbox": self._inbox_view, **offers}

    async def _run_view(self, tapes: Tapes, query: Query) -> Json:
        return await self._with_offers(tapes, await run_view(tapes, query))

    async def _inbox_view(self, tapes: Tapes, query: Query) -> Json:
        view = await inbox_view(tapes, query)
        return view | {"runs": [await self._with_offers(tapes, run) for run in view["runs"]]}

    async def _with_offers(self, tapes: Tapes, run: Json) -> Json:
        return run | {"actions": await self.offers.of_run(tapes, run["id"], run["session"], run["status"])}

    def answer(self, request: Request, path: str) -> Response:
        """For a request whose token and Host are already checked."""
        route = _ROUTES.get(request.method)
        if not (route and (match := route.fullmatch(path))):
            raise HTTPException(404, "There is no such action.")
        _refuse_other_sites(request)
        # Without the token, which FastAPI would put into a span.
        inner: dict[str, Any] = {"path": f"/{path}", "raw_path": None, "root_path": "", "path_params": {}}
        return _Forwarded(self._app, inner | {"teamtape.run": match["run"]})

    async def _caller(self, request: Request) -> Caller:
        if (run_id := request.scope["teamtape.run"]) is None:
            return self._asker
        # A forked session still shows the runs of one that was deleted.
        session_id = request.query_params.get("session_id")
        try:
            if (found := await transact(self._db, lambda tapes: find_run(tapes, run_id, session_id), None)) is None:
                raise no_run(run_id, session_id)
        except TeamtapeError as error:
            raise as_http_error(error) from None
        if found.row.batch:
            raise HttpError(409, "evaluation_run", f"Run {run_id} belongs to the evaluation {found.row.batch!r}.")
        # A caller with fewer would take permissions from the run, and so refuse the very call that it approves.
        return Caller(permissions=found.replay.top.terms.permissions, may_approve=True, name=self._asker.name)


def _refuse_other_sites(request: Request) -> None:
    """Even if one has learnt the token. A page can set none of these headers, and a form can send no JSON."""
    headers = request.headers
    own = [f"{scheme}://{headers['Host']}".lower() for scheme in ("http", "https")]
    # A browser names the origin of every POST, but not of a GET from the same origin.
    origin = headers.get("Origin", own[0] if request.method == "GET" else "")
    if origin.lower() not in own or headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(403, "Only the viewer's own page may act.")
    if request.method == "POST" and headers.get("Content-Type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "An action is sent as application/json.")


class _Forwarded(Response):
    """Another app's response, with this one's headers in place of those of the same name."""

    def __init__(self, app: ASGIApp, changes: Scope) -> None:
        self._app, self._changes, self.raw_headers = app, changes, []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Its Location lacks the token, and so leads nowhere.
                dropped = {b"location", *dict(self.raw_headers)}
                kept = [header for header in message["headers"] if header[0] not in dropped]
                message["headers"] = [*kept, *self.raw_headers]
            await send(message)

        outer = {name: value for name, value in scope.items() if name not in ("router", "route", "endpoint")}
        await self._app({**outer, **self._changes}, receive, sending)
