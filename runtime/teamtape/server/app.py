"""Putting the routes together."""

import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from teamtape.models.base import Model
from teamtape.schema.errors import ConfigurationError, bad_value, check_count, check_type, logger
from teamtape.server.access import DOCS, DOCS_FILES, Authenticate, Caller, Guard, on_loopback
from teamtape.server.chat import chat_routes
from teamtape.server.errors import ErrorReply, HttpError, as_http_error
from teamtape.server.lifecycle import DependenciesOf, Lifecycle
from teamtape.server.runs import run_routes, session_routes
from teamtape.server.service import Served, Service
from teamtape.team.options import own_db
from teamtape.team.runnable import Runnable


def create_app(
    teams: Served | Sequence[Served],
    *,
    authenticate: Authenticate | None = None,
    dependencies: DependenciesOf | None = None,
    drain_seconds: float = 15,
    keep_alive_seconds: float = 15,
    max_body_bytes: int = 32_000_000,
    regenerate_repeats: bool = False,
    models: Mapping[str, Model] | None = None,
    adopt: bool = True,
) -> FastAPI:
    """An ASGI app that serves teams and agents by their names.

    - `authenticate(request)` gives a `Caller`, or None to refuse. Without it, only loopback is answered.
    - `dependencies(run)` gives those of a run whose caller is not there, as when it is adopted from another server.
    - `drain_seconds` is how long calls in flight may take to finish once the server is told to stop.
    - `keep_alive_seconds` is the longest that a stream stays silent.
    - With `regenerate_repeats`, the same chat completion from the same user regenerates the first one's answer.
    - `models` are those that a request to continue a run may choose, by `model_name`.
    - With `adopt=False`, a run whose owner has gone is left alone until a request continues it.
    """
    for name, function in (("authenticate", authenticate), ("dependencies", dependencies)):
        if function is not None and not callable(function):
            raise ConfigurationError(f"{name} must be a function, and is a {type(function).__name__}.", option=name)
    for name, seconds in (("drain_seconds", drain_seconds), ("keep_alive_seconds", keep_alive_seconds)):
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise bad_value(name, seconds, "a number of seconds above 0")
    check_type("models", models, Mapping, "a dict of names and models")
    for name, model in (models or {}).items():
        if not (isinstance(name, str) and isinstance(model, Model)):
            raise bad_value("models", {name: type(model).__name__}, "a dict of names and models")
    service = Service(_by_name(teams), drain_seconds, keep_alive_seconds)
    lifecycle = Lifecycle(service, dependencies, adopt)
    app = FastAPIOffline(
        title="teamtape",
        version=version("teamtape"),
        docs_url=DOCS,
        redoc_url=None,
        static_url=DOCS_FILES,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lifecycle.lifespan,
        responses={status: {"model": ErrorReply, "description": "An error."} for status in (422, "default")},
        generate_unique_id_function=_operation_id,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _refuse),
    )
    app.add_middleware(
        Guard,
        authenticate=authenticate or on_loopback(Caller()),
        max_body_bytes=check_count("max_body_bytes", max_body_bytes),
        metrics=service.metrics,
        on_request=lifecycle.start,
    )
    app.include_router(run_routes(service, lifecycle, dict(models or {})))
    app.include_router(chat_routes(service, lifecycle, regenerate_repeats))
    app.include_router(session_routes(service), prefix="/teams/{name}", dependencies=[Depends(_team_name)])
    app.include_router(session_routes(service))

    @app.get("/healthz", tags=["server"], openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        """Whether to send this server work. It needs no authentication."""
        if service.is_draining:
            raise HttpError(503, "stopping", "This server is stopping.")
        if not lifecycle.can_read:
            raise HttpError(503, "storage_unavailable", "The database cannot be used just now.")
        return {"status": "ready"}

    @app.get("/metrics", tags=["server"], response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    _offer_bearer(app)
    return app


def _by_name(teams: Served | Sequence[Served]) -> dict[str, Served]:
    found: dict[str, Served] = {}
    for team in teams if isinstance(teams, list | tuple) else [teams]:
        if not isinstance(team, Runnable):
            raise ConfigurationError(f"create_app takes a list of teams and agents, not a {type(team).__name__}.")
        if team.name in found:
            raise ConfigurationError(f"Two teams are named {team.name!r}. Requests find a team by its name.")
        if "/" in team.name or not team.name.strip("."):
            raise ConfigurationError(f"The name {team.name!r} cannot be a part of a path. Rename the team.")
        if own_db(team) is None:
            logger.warning("%s has no db, so its runs and sessions end with this server.", team.name)
        if team.session_id is not None or team.user_id is not None:
            logger.warning("The session_id and user_id of %s have no effect over HTTP.", team.name)
        found[team.name] = team
    if not found:
        raise ConfigurationError("create_app needs at least one team or agent.")
    return found


async def _team_name(name: Annotated[str, Path()]) -> None:
    """Declares the parameter, for the OpenAPI document."""


def _operation_id(route: Any) -> str:
    return f"{route.name}_of_team" if route.path.startswith("/teams/{name}/sessions") else str(route.name)


async def _refuse(request: Request, error: Exception) -> Response:
    return as_http_error(error).response()


def _offer_bearer(app: FastAPI) -> None:
    """Gives the OpenAPI page a field for a key. Only `authenticate` checks it."""
    plain = app.openapi

    def with_scheme() -> dict[str, Any]:
        document = plain()
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}, {}]
        return document

    app.openapi = with_scheme  # type: ignore[method-assign]
