"""Errors as JSON, in the shape that OpenAI's clients read. None holds a traceback, a path or a password."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from teamtape.schema import errors
from teamtape.schema.base import Json, valid_text
from teamtape.schema.errors import logger
from teamtape.terminal import safe

_RETRY = {"Retry-After": "1"}
_MOST_PROBLEMS = 5
_MOST_CHARS = 4000
# The first that fits counts. Where there is a text, the error's own is for the log: it may name hosts and files.
_KINDS: tuple[tuple[type[Exception], int, str, str | None], ...] = (
    (errors.RunNotFoundError, 404, "run_not_found", None),
    (errors.SessionNotFoundError, 404, "session_not_found", None),
    (errors.RunNotContinuableError, 409, "run_not_continuable", None),
    (errors.SessionBusyError, 409, "session_busy", None),
    (errors.OverloadedError, 429, "overloaded", "Too much work is waiting. Nothing was stored. Try again later."),
    (errors.StorageError, 503, "storage_unavailable", "The database cannot be used just now. See the server's log."),
    (errors.ClusterError, 503, "cluster_unavailable", "The actors cannot be reached just now. See the server's log."),
    (errors.ConfigurationError, 400, "invalid_request", None),
)


class Problem(BaseModel):
    message: str
    type: str = Field(description="The same as `code`, for OpenAI's clients.")
    code: str = Field(description="A word for programs, such as `run_not_found`.")
    run_id: str | None = Field(default=None, description="The run that it is about, if one was stored.")


class ErrorReply(BaseModel):
    error: Problem


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, run_id: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.run_id = status, code, run_id
        self.headers = (_RETRY if status in (429, 503) else {}) | dict(headers or {})

    def json(self) -> str:
        message = valid_text(str(self))[:_MOST_CHARS]
        problem = Problem(message=message, type=self.code, code=self.code, run_id=self.run_id)
        return ErrorReply(error=problem).model_dump_json()

    def response(self) -> Response:
        # OpenAI's clients repeat a failed request by themselves, which would do the run's work a second time.
        headers = self.headers | ({"X-Should-Retry": "false"} if self.run_id else {})
        return Response(self.json(), self.status, headers, "application/json")


class HandedOver(HttpError):
    """The server is stopping, and the run goes on elsewhere."""

    def __init__(self, run_id: str) -> None:
        message = f"This server is stopping. Run {run_id} goes on at another, or after the restart. Ask for it there."
        super().__init__(503, "handed_over", message, run_id)


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, HttpError):  # FastAPI wraps whatever is raised while it reads a body.
            return error.__cause__
        code = next((each.name.lower() for each in HTTPStatus if each == error.status_code), "error")
        return HttpError(error.status_code, code, str(error.detail), headers=error.headers)
    if isinstance(error, RequestValidationError):
        problems = dict.fromkeys(map(_explained, error.errors()))
        return HttpError(422, "invalid_request", " ".join(list(problems)[:_MOST_PROBLEMS]))
    for kind, status, code, text in _KINDS:
        if isinstance(error, kind):
            if status == 503:
                logger.error("%s", safe(str(error)))
            return HttpError(status, code, text or str(error))
    if type(error) is ValueError:  # Its subclasses are other libraries', and no judgement of the request.
        return HttpError(400, "invalid_request", str(error))
    return internal(error)


def internal(error: Exception) -> HttpError:
    logger.error("A request failed.", exc_info=error)
    return HttpError(500, "internal_error", "The server failed. See its log.")


def _explained(problem: Json) -> str:
    """Without the input, which pydantic would quote whole."""
    if isinstance(problem.get("input"), bytes):
        return "The body must be JSON, sent with Content-Type: application/json."
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']}."
    place = ".".join(str(part) for part in problem["loc"][1:]) or "The body"
    return f"{place}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
