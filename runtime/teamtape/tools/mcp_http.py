"""What an HTTP response proves about an MCP call. The client reports most failures alike, whether or not a tool ran."""

import contextlib
import json
from typing import Any

import httpx2

# Each says that the request itself was turned away. Any other status may come from a gateway, after the tool ran.
_REFUSALS = {400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 422, 426, 428, 429, 431}


class Refused(httpx2.RequestError):
    """The server turned the request away before any tool ran."""


class Unanswered(httpx2.RequestError):
    """The response is no JSON-RPC answer to the request."""


def never_arrived(error: BaseException | None) -> bool:
    # A GET only resumes the answer to a call that did arrive.
    is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
    return isinstance(error, Refused) or (
        is_unsent and isinstance(error, httpx2.RequestError) and error.request.method == "POST"
    )


class ResponseCheck:
    """A response hook for one connection, which lets the client see only a real answer to a tool call."""

    def __init__(self) -> None:
        self.handshake_status: int | None = None
        self._redirects: set[tuple[httpx2.URL, str | None]] = set()

    async def __call__(self, response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        if status in (401, 403):
            raise Refused(f"HTTP {status}. Check the credentials in `headers`.")
        if status in (502, 503, 504):
            raise Unanswered(f"HTTP {status}.")
        sent = _message_in(await request.aread())
        redirect = (request.url, response.headers.get("location"))
        if sent.get("method") != "tools/call":
            self.handshake_status = status
            if response.has_redirect_location:
                self._redirects.add(redirect)
        # Following a redirect sends the call again, which is safe only where every request is redirected.
        elif status not in (307, 308) or redirect not in self._redirects:
            await _check_answer(response, sent["id"])


async def _check_answer(response: httpx2.Response, id: Any) -> None:
    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    has_result = response.is_success and status != 202
    if has_result and kind.startswith("text/event-stream"):
        return
    if status == 404 and "mcp-session-id" in response.request.headers:  # The session has expired.
        return
    answer = _message_in(await response.aread()) if kind.startswith("application/json") else {}
    is_error = answer.get("jsonrpc") == "2.0" and isinstance(answer.get("error"), dict)
    if status in _REFUSALS:
        if not is_error:
            raise Refused(f"HTTP {status}.")
    elif str(answer.get("id")) != str(id) or not ((has_result and "result" in answer) or is_error):
        raise Unanswered(f"HTTP {status}, with no JSON-RPC answer.")
    elif not has_result and status < 400:
        raise Unanswered(f"HTTP {status}.")


def _message_in(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(body), dict):
            return message
    return {}
