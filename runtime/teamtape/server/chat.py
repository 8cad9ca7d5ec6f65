"""Each team as a model of OpenAI's Chat Completions API."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Header, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from teamtape.core.narrator import is_of_summary
from teamtape.schema.base import Json, as_text, digest, json_bytes
from teamtape.schema.errors import logger
from teamtape.schema.events import ANSWERED, RunStatus
from teamtape.schema.live import TextDelta, TextDiscarded
from teamtape.schema.outputs import RunOutput
from teamtape.server import bodies, sse
from teamtape.server.access import Caller, caller_of
from teamtape.server.errors import HandedOver, HttpError, as_http_error
from teamtape.server.lifecycle import Lifecycle
from teamtape.server.runs import as_json, continuing, starting
from teamtape.server.service import Served, Service, Started
from teamtape.stores.db import replay_run
from teamtape.stores.reading import UNDER_WAY
from teamtape.team import calls
from teamtape_actors.client import Call

_MOST_WARNINGS = 50


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextFormat(BaseModel):
    type: Literal["text"]


class ChatBody(bodies.Body):
    """Settings such as `temperature` are accepted, since clients always send them. The team's own apply."""

    model_config = ConfigDict(extra="allow")
    model: str = Field(description="A team's name.")
    messages: list[bodies.ChatMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: bodies.Id | None = Field(default=None, description="A label, kept in the run's metadata. It grants nothing.")
    metadata: dict[str, str] | None = None
    n: Literal[1] | None = None
    tools: list[Json] | None = Field(default=None, max_length=0, description="A team calls its own tools.")
    functions: list[Json] | None = Field(default=None, max_length=0)
    response_format: TextFormat | None = Field(default=None, description="A team has its own `output_schema`.")


def chat_routes(service: Service, lifecycle: Lifecycle, regenerate_repeats: bool) -> APIRouter:
    router, since, warned = APIRouter(prefix="/v1", tags=["OpenAI"]), int(time.time()), set[str]()
    example = {"model": next(iter(service.teams)), "messages": [{"role": "user", "content": "Hello."}]}

    def described(name: str) -> dict[str, Json]:
        return {"id": name, "object": "model", "created": since, "owned_by": "teamtape"}

    @router.get("/models")
    async def list_models() -> dict[str, Json]:
        return {"object": "list", "data": list(map(described, service.teams))}

    @router.get("/models/{name}")
    async def get_model(name: str) -> dict[str, Json]:
        return described(service.team(name).name)

    @router.post("/chat/completions", responses={200: {"content": {"text/event-stream": {}}}})
    async def complete(
        request: Request,
        body: Annotated[ChatBody, Body(openapi_examples={"question": {"value": example}})],
        idempotency_key: Annotated[str | None, Header(description="Sent twice, the request runs once.")] = None,
    ) -> Response:
        """The team's answer to the last message. A run that pauses or fails is an error that names it."""
        team, caller = service.team(body.model), caller_of(request)
        for name in sorted((body.model_extra or {}).keys() - warned)[: _MOST_WARNINGS - len(warned)]:
            warned.add(name)
            logger.warning(
                "%.60r has no effect in a request to /v1/chat/completions. A team has its own settings.", name
            )
        preparing: Coroutine[Any, Any, Call]
        if idempotency_key:
            preparing = _starting(team, body, caller, digest(team.name, caller.user_id, body.user, idempotency_key))
        elif regenerate_repeats:
            preparing = _repeating(team, body, caller, lifecycle)
        else:
            preparing = _starting(team, body, caller, None)
        if not body.stream:
            run = await service.run(team, preparing)
            choice = {"index": 0, "message": {"role": "assistant", "content": _answer(run)}, "finish_reason": "stop"}
            return as_json(_head(run.run_id, team, "chat.completion") | {"choices": [choice], "usage": _usage(run)})
        started = await service.start(team, preparing, listen=True)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return sse.event_stream(service, _chunks(service, started, with_usage), resumes=False)

    return router


async def _starting(team: Served, body: ChatBody, caller: Caller, run_id: str | None) -> Call:
    metadata = (body.metadata or {}) | ({"user": body.user} if body.user else {})
    return await starting(team, [each.message() for each in body.messages], caller, run_id=run_id, metadata=metadata)


async def _repeating(team: Served, body: ChatBody, caller: Caller, lifecycle: Lifecycle) -> Call:
    """The run's id follows from who asks what, so that any server finds the first time that it was asked."""
    asked = digest(team.name, caller.user_id, body.user, [each.model_dump() for each in body.messages])
    for attempt in itertools.count():
        replay = await replay_run(team.db, run_id := digest(asked, attempt), None, None)
        if replay is None:
            return await _starting(team, body, caller, run_id)
        turn, status = replay.top.started.turn, replay.top.status
        if turn is None or turn.user_id != caller.user_id or replay.top.name != team.name:
            continue
        if status in UNDER_WAY:
            return await _starting(team, body, caller, run_id)
        if status is RunStatus.error or (status in ANSWERED and calls.spec_tree(team).spec.model):
            return await continuing(team, replay, caller, lifecycle, regenerate=status in ANSWERED)
    raise AssertionError


def _head(run_id: str, team: Served, kind: str) -> dict[str, Json]:
    return {"id": run_id, "object": kind, "created": int(time.time()), "model": team.name}


def _answer(run: RunOutput) -> str:
    if run.status in ANSWERED:
        return as_text(to_jsonable_python(run.content))
    if run.status is RunStatus.paused:
        tools = ", ".join(each.tool_name for each in run.requirements)
        raise HttpError(409, "run_paused", f"Run {run.run_id} is paused, and waits for a person: {tools}.", run.run_id)
    status = 502 if run.status is RunStatus.error else 409
    message = f"Run {run.run_id} has no answer; it is {run.status.name}: {run.error}"
    raise HttpError(status, f"run_{run.status.name}", message, run.run_id)


def _usage(run: RunOutput) -> dict[str, Json]:
    spent = run.metrics
    return {
        "prompt_tokens": spent.input_tokens,
        "completion_tokens": spent.output_tokens,
        "total_tokens": spent.total_tokens,
        "prompt_tokens_details": {"cached_tokens": spent.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": spent.reasoning_tokens},
    }


async def _chunks(service: Service, started: Started, with_usage: bool) -> AsyncGenerator[bytes, None]:
    head = _head(started.run_id, started.team, "chat.completion.chunk")

    def chunk(finish: str | None = None, **delta: str) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return b"data: %s\n\n" % json_bytes(head | {"choices": [choice]})

    sent, finishing = "", asyncio.ensure_future(service.output(started))
    try:
        yield chunk(role="assistant", content="")
        with suppress(HandedOver):
            async with aclosing(_certain_text(started)) as texts:
                async for text in texts:
                    if len(text) > len(sent) and text.startswith(sent):
                        yield chunk(content=text[len(sent) :])
                        sent = text
        answer = _answer(run := await finishing)
        if not answer.startswith(sent):
            message = f"The text that was sent is withdrawn. Run {run.run_id} has the answer."
            raise HttpError(502, "answer_changed", message, run.run_id)
    except Exception as error:
        yield f"data: {as_http_error(error).json()}\n\n".encode()
        return
    finally:
        finishing.cancel()
        finishing.add_done_callback(lambda done: done.cancelled() or done.exception())
    rest = chunk(content=answer[len(sent) :]) if answer != sent else b""
    usage = b"data: %s\n\n" % json_bytes(head | {"choices": [], "usage": _usage(run)}) if with_usage else b""
    yield rest + chunk("stop") + usage + b"data: [DONE]\n\n"


async def _certain_text(started: Started) -> AsyncGenerator[str, None]:
    """The answer so far, where nothing but a failure can keep it from being that. This API cannot take text back.

    So the team must have no gate, and its model must be writing a summary, or have no tool or member to turn to.
    """
    spec, text = started.call.tree.spec, ""
    is_gated = bool(spec.post_hooks or spec.roster.reviewer or spec.output_schema)
    is_alone = not (spec.tools or spec.roster.members or spec.summary_instructions)
    async with aclosing(started.batches()) as batches:
        async for batch in batches:
            for event in () if is_gated else (each for each in batch if each.run_id == started.run_id):
                if isinstance(event, TextDiscarded):
                    text = ""
                elif isinstance(event, TextDelta) and (is_alone or is_of_summary(event)):
                    text += event.content
            yield text
