"""The routes of runs and sessions."""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Annotated, Any, cast
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Request, Response
from pydantic import BaseModel, BeforeValidator
from pydantic_core import to_json

from teamtape.core.replay import ReplayedRuns, requirements_of
from teamtape.core.report import checkpoints_of, output_of
from teamtape.models.base import Model
from teamtape.schema.base import MAX_ID_CHARS, Json
from teamtape.schema.errors import check_id, nearest
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import Checkpoint, Requirement, RunOutput, SessionInfo, SessionTurn, TeamRunOutput
from teamtape.server import bodies, sse
from teamtape.server.access import Caller, caller_of
from teamtape.server.errors import HttpError
from teamtape.server.lifecycle import Lifecycle
from teamtape.server.service import Served, Service
from teamtape.stores.db import location_of, transact
from teamtape.stores.reading import no_run, no_session
from teamtape.team import calls
from teamtape.team.commands import ContinueOptions, RunOptions, check_top_run, start_command
from teamtape_actors.client import Call

Id = Annotated[str, Path(max_length=MAX_ID_CHARS)]
InSession = Annotated[str | None, Query(description="A forked session that shows the run.")]
Status = Annotated[RunStatus | None, BeforeValidator(str.upper), Query(description="In either case.")]
Limit = Annotated[int, Query(ge=1, le=100)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]

_EVENTS: dict[str, Json] = {"content": {"text/event-stream": {}}}
_DELIVERIES: dict[int | str, dict[str, Json]] = {
    200: {"description": "The run, or with `stream` its events.", **_EVENTS},
    202: {"description": "With `background`, the run as it stands.", "model": TeamRunOutput},
}


class Cancelled(BaseModel):
    cancelled: bool


class SendReply(BaseModel):
    sent: bool


class Forked(BaseModel):
    session_id: str


def as_json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """FastAPI would validate an output again, which costs more than the rest of a request."""
    return Response(to_json(value, inf_nan_mode="null"), status, headers, "application/json")


async def own_run(team: Served, run_id: str, session_id: str | None, caller: Caller) -> ReplayedRuns:
    """Another user's run, or another team's, is not told from one that does not exist."""
    check_id(run_id=run_id, session_id=session_id)
    replay = await calls.read_run(team, run_id, session_id, caller.user_id)
    if replay.top.name != team.name:
        raise no_run(run_id, session_id)
    return replay


async def starting(team: Served, input: Any, caller: Caller, **keywords: Any) -> Call:
    keywords |= {"user_id": caller.user_id, "permissions": caller.permissions, "dependencies": caller.dependencies}
    options = cast(RunOptions, keywords)
    return await calls.starting(team, start_command(input, options), options)


async def continuing(team: Served, replay: ReplayedRuns, caller: Caller, lifecycle: Lifecycle, **keywords: Any) -> Call:
    turn = replay.top.started.turn
    if caller.user_id is None and turn and turn.user_id is not None:
        # Staff act on a user's run with that user's rights, and never lend it their own.
        keywords["dependencies"] = await lifecycle.dependencies_of(output_of(replay))
    else:
        keywords |= {"permissions": caller.permissions, "dependencies": caller.dependencies}
    keywords |= {"run_id": replay.top.run_id, "session_id": replay.snapshot.session_id, "user_id": caller.user_id}
    return await calls.continuing(team, None, cast(ContinueOptions, keywords))


def _settled(replay: ReplayedRuns, rulings: Sequence[bodies.Ruling], by: str | None) -> list[Requirement]:
    """One that is settled already is found too, so that a second click does no harm."""
    known, settled = requirements_of(replay), dict[str, Requirement]()
    for ruling in rulings:
        if ruling.id not in known or ruling.id in settled:
            problem = "is settled twice" if ruling.id in settled else f"is not one of run {replay.top.run_id}"
            raise ValueError(f"The requirement {ruling.id!r} {problem}.")
        run, call, hold = known[ruling.id]
        kind = call.held.kind if call.held and hold == call.holds else "confirmation"
        requirement = settled[ruling.id] = Requirement(
            id=ruling.id, kind=kind, member=run.name, tool_name=call.call.name, tool_args=call.shown[hold - 1]
        )
        if ruling.decision == "confirmed":
            requirement.confirm(by, ruling.note, tool_args=ruling.tool_args)
        elif ruling.decision == "rejected":
            requirement.reject(ruling.note, by)
        else:
            requirement.provide_result(ruling.result, by)
    return list(settled.values())


def _model(models: Mapping[str, Model], name: str) -> Model:
    if name not in models:
        advice = nearest(name, models) if models else "It offers none."
        raise HttpError(422, "invalid_request", f"This server has no model {name!r}. {advice}")
    return models[name]


def run_routes(service: Service, lifecycle: Lifecycle, models: Mapping[str, Model]) -> APIRouter:
    router = APIRouter(prefix="/teams/{name}/runs", tags=["runs"])

    async def deliver(
        request: Request, team: Served, preparing: Coroutine[Any, Any, Call], how: bodies.Delivery
    ) -> Response:
        if not (how.stream or how.background):
            return as_json(await service.run(team, preparing))
        started = await service.start(team, preparing, listen=how.stream, stream=True)
        path = f"{request.scope.get('root_path', '')}/teams/{team.name}/runs/{started.run_id}"
        if how.stream:
            return sse.event_stream(service, sse.run_events(started.batches()), {"Location": quote(path)})
        replay = await calls.read_run(team, started.run_id, started.call.command.session_id, None)
        return as_json(output_of(replay), 202, {"Location": quote(path)})

    @router.post("", response_model=TeamRunOutput, responses=_DELIVERIES)
    async def run(request: Request, name: str, body: bodies.RunBody) -> Response:
        """Answer a question. The run goes on if the client leaves."""
        team, keywords = service.team(name), body.keywords("input", "stream", "background")
        keywords["if_busy"] = body.if_busy
        keywords |= {"images": list(map(bodies.image_of, body.images)), "files": [each.file() for each in body.files]}
        preparing = starting(team, bodies.input_of(body.input), caller_of(request), **keywords)
        return await deliver(request, team, preparing, body)

    @router.post("/{run_id}/continue", response_model=TeamRunOutput, responses=_DELIVERIES)
    async def continue_run(request: Request, name: str, run_id: Id, body: bodies.ContinueBody) -> Response:
        """Go on with a run, settle its requirements, or fork it: regenerate, rerun or edit."""
        team, caller = service.team(name), caller_of(request)
        check_top_run(run_id)
        replay = await own_run(team, run_id, body.session_id, caller)
        if (body.requirements or body.outputs) and not caller.may_approve:
            raise HttpError(403, "forbidden", "Settling a requirement or correcting an output needs may_approve.")
        keywords = body.keywords("stream", "background", "model_name")
        if body.model_name is not None:
            keywords["model"] = _model(models, body.model_name)
        keywords["requirements"] = _settled(replay, body.requirements, caller.name or caller.user_id)
        keywords |= {each: bodies.input_of(keywords[each]) for each in ("input", "edit") if each in keywords}
        return await deliver(request, team, continuing(team, replay, caller, lifecycle, **keywords), body)

    @router.get("", response_model=list[TeamRunOutput])
    async def list_runs(
        request: Request, name: str, status: Status = None, limit: Limit = 20, offset: Offset = 0
    ) -> Response:
        """The caller's runs of this team, newest first."""
        db, user_id = service.team(name).db, caller_of(request).user_id
        return as_json(await db.aget_runs(status=status, user_id=user_id, name=name, limit=limit, offset=offset))

    @router.get("/{run_id}", response_model=TeamRunOutput)
    async def get_run(request: Request, name: str, run_id: Id, session_id: InSession = None) -> Response:
        """A run as it stands, or one of its members' runs."""
        team = service.team(name)
        replay = await own_run(team, run_id, session_id, caller_of(request))
        output = output_of(replay, replay.run(run_id))
        return as_json(output if output.parent_run_id else calls.typed(team, output))

    @router.get(
        "/{run_id}/events",
        response_class=Response,
        responses={200: _EVENTS, 204: {"description": "The client has had `run_output`, and there is no more."}},
    )
    async def get_events(
        request: Request,
        name: str,
        run_id: Id,
        session_id: InSession = None,
        after: Annotated[str | None, Query(description="Counts if there is no Last-Event-ID.")] = None,
        last_event_id: Annotated[str | None, Header()] = None,
    ) -> Response:
        """The run's events, from its start or after an event's id, and last `run_output`."""
        team, caller, given = service.team(name), caller_of(request), last_event_id or after or ""
        await own_run(team, run_id, session_id, caller)
        cursor = given.removesuffix(sse.ENDED)
        batches = calls.watch(team, run_id, session_id, caller.user_id, cursor)
        first = await anext(batches)
        if given != cursor and first and isinstance(first[0], RunOutput):
            await batches.aclose()
            return Response(status_code=204)
        return sse.event_stream(service, sse.run_events(batches, cursor, first))

    @router.get("/{run_id}/checkpoints", response_model=list[Checkpoint])
    async def get_checkpoints(request: Request, name: str, run_id: Id, session_id: InSession = None) -> Response:
        """Where the run can be forked."""
        check_top_run(run_id)
        return as_json(checkpoints_of(await own_run(service.team(name), run_id, session_id, caller_of(request))))

    async def found(request: Request, name: str, run_id: str, session_id: str | None) -> tuple[Served, dict[str, Any]]:
        team, caller = service.team(name), caller_of(request)
        replay = await own_run(team, run_id, session_id, caller)
        return team, {"session_id": replay.snapshot.session_id, "user_id": caller.user_id}

    @router.post("/{run_id}/cancel")
    async def cancel_run(request: Request, name: str, run_id: Id) -> Cancelled:
        """False if the run had already ended."""
        team, whose = await found(request, name, run_id, None)
        return Cancelled(cancelled=await team.acancel_run(run_id, **whose))

    @router.post("/{run_id}/select", response_model=TeamRunOutput)
    async def select_run(request: Request, name: str, run_id: Id, session_id: InSession = None) -> Response:
        """Make this the one answer to its turn that history keeps."""
        team, whose = await found(request, name, run_id, session_id)
        return as_json(await team.aselect_run(run_id, **whose))

    @router.post("/{run_id}/messages")
    async def send(request: Request, name: str, run_id: Id, body: bodies.MessageBody) -> SendReply:
        """Add a user's message to a run that is under way or paused. False if it has ended."""
        team, whose = await found(request, name, run_id, None)
        return SendReply(sent=await team.asend(run_id, body.text, **whose))

    return router


def session_routes(service: Service) -> APIRouter:
    """A session belongs to a database, and may hold the runs of several teams."""
    router = APIRouter(prefix="/sessions", tags=["sessions"])

    def team_of(request: Request) -> Served:
        if name := request.path_params.get("name"):
            return service.team(name)
        if len({location_of(team.db) for team in service.teams.values()}) > 1:
            raise ValueError("The teams here have different databases, so name one: /teams/NAME/sessions.")
        return next(iter(service.teams.values()))

    @router.get("", response_model=list[SessionInfo])
    async def list_sessions(request: Request, limit: Limit = 20, offset: Offset = 0) -> Response:
        """The caller's sessions, newest first."""
        db, user_id = team_of(request).db, caller_of(request).user_id
        return as_json(await db.aget_sessions(user_id=user_id, limit=limit, offset=offset))

    @router.get("/{session_id}/turns", response_model=list[SessionTurn])
    async def get_turns(
        request: Request, session_id: Id, limit: Limit = 20, offset: Annotated[int, Query(gt=-(2**31), lt=2**31)] = 0
    ) -> Response:
        """The conversation in order. A negative `offset` counts from the end."""
        db, user_id = team_of(request).db, caller_of(request).user_id
        turns = await db.aget_turns(session_id, user_id=user_id, limit=limit, offset=offset)
        if not turns and await transact(db, lambda tapes: tapes.session(session_id, user_id), None) is None:
            raise no_session(session_id)
        return as_json(turns)

    @router.post("/{session_id}/fork", status_code=201)
    async def fork_session(request: Request, session_id: Id, body: bodies.ForkBody | None = None) -> Forked:
        """A new session that begins with this one's finished runs."""
        keywords = (body.keywords() if body else {}) | {"user_id": caller_of(request).user_id}
        return Forked(session_id=await team_of(request).afork_session(session_id, **keywords))

    @router.delete("/{session_id}", status_code=204)
    async def delete_session(request: Request, session_id: Id) -> None:
        """End its runs, and erase all that no forked session or evaluation refers to."""
        if not await team_of(request).db.adelete_session(session_id, user_id=caller_of(request).user_id):
            raise no_session(session_id)

    return router
