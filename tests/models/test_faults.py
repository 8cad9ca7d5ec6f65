"""Each failure is one attempt, and a `ModelError` that says what to do."""

import asyncio
import pickle
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web

from models import wire
from models.wire import Caller, either, fixed


def error(message, **fields):
    return {"error": {"message": message, **fields}}


FAILURES = {
    "rate limit": (429, error("Slow down", code="rate_limit_exceeded"), "rate_limit", "Slow down"),
    "quota": (429, error("Exceeded", code="insufficient_quota"), "fatal", "Add credit"),
    "balance": (402, error("Pay"), "fatal", "Add credit"),
    "key": (401, error("No"), "fatal", "OPENAI_API_KEY"),
    "key at Gemini": (400, [error("API key not valid.", code=400)], "fatal", "OPENAI_API_KEY"),
    "access": (403, error("No"), "fatal", "may use this model"),
    "model": (404, error("Unknown", code="model_not_found"), "fatal", "model's id"),
    "model at Ollama": (404, {"error": "model 'm' not found"}, "fatal", "model's id"),
    "path": (404, "404 page not found", "fatal", "base_url"),
    "context": (400, error("Long", code="context_length_exceeded"), "context", "Shorten"),
    "context at llama.cpp": (400, error("Long", type="exceed_context_size_error"), "context", "Shorten"),
    "context at vLLM": (400, {"object": "error", "message": "The maximum context length is 9"}, "context", "is 9"),
    "bad request": (400, error("Bad image"), "invalid", "Bad image"),
    "crash": (500, "", "transient", "HTTP 500"),
    "gateway": (502, "<html><style>p {}</style><h1>Bad Gateway</h1></html>", "transient", '"Bad Gateway"'),
    "long-winded": (503, "word " * 100_000, "transient", "word word"),
    "200 with an error": (200, error("Upstream died"), "transient", "Upstream died"),
    "200 with a status": (200, error("Busy", code=429), "rate_limit", "Busy"),
    "200 with a page": (200, "<!doctype html><title>Sign in</title>", "fatal", "Sign in"),
    "200 with other JSON": (200, {"hello": "world"}, "fatal", "hello"),
    "200 cut off": (200, '{"choices": [{"mess', "transient", "before its reply was whole"),
}


@pytest.mark.parametrize("case", FAILURES)
async def test_a_failure_is_classified_and_explained(raw, model, ask, case):
    status, body, fault, words = FAILURES[case]
    raw.handler = fixed(body, status)
    raised = pickle.loads(pickle.dumps(await ask.error(model)))
    assert (raised.fault, len(raw.requests)) == (fault, 1)
    assert words in str(raised)
    assert len(str(raised)) < 500


async def test_a_server_that_gives_up_midway_is_transient(raw, model, ask):
    failed = wire.response(status="failed", error={"code": "server_error", "message": "Oh"})
    raw.handler = either(wire.completion("insufficient_system_resource", content="Half"), failed)
    assert (await ask.error(model)).fault == "transient"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after": "7"}, 7),
        ({"retry_after": "7", "retry_after_ms": "250"}, 0.25),
        ({"retry_after": "Mon, 01 Jan 2001 00:00:00 GMT"}, 0),
        ({"retry_after": "soon"}, None),
        ({"retry_after": "nan"}, None),
        ({}, None),
    ],
)
async def test_retry_after_is_read(raw, model, ask, headers, seconds):
    raw.handler = fixed(error("Wait"), 429, **headers)
    assert (await ask.error(model)).retry_after == seconds


async def test_retry_after_may_be_a_date(raw, model, ask):
    raw.handler = fixed("", 503, retry_after=format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True))
    assert (await ask.error(model)).retry_after == pytest.approx(86_400, rel=0.1)


async def test_a_redirect_is_named_and_not_followed(raw, model, ask):
    raw.handler = fixed("", 307, location=f"{raw.url}/elsewhere")
    raised = await ask.error(model)
    assert (raised.fault, "/elsewhere" in str(raised), len(raw.requests)) == ("fatal", True, 1)


async def test_a_dead_address_is_fatal_unless_it_has_answered_before(raw, api, model, ask):
    await ask(model)
    await raw.stop()
    await api.close_connections()
    assert (await ask.error(model)).fault == "transient"
    wrong = await ask.error(api("m", base_url=f"{raw.url}/typo"))
    assert wrong.fault == "fatal"
    assert "connection refused). Check base_url" in str(wrong)


async def test_a_silent_server_times_out(raw, api, ask):
    raw.handler = lambda request: asyncio.Event().wait()
    raised = await ask.error(api("m", base_url=raw.url, timeout=0.02))
    assert (raised.fault, "timeout" in str(raised)) == ("transient", True)


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("login", ["", "alice:hunter2%2Fpw@"])
async def test_secrets_stay_out_even_when_echoed(raw, api, status, login):
    async def echo(request):
        seen = [request.headers["authorization"], request.headers["x-token"].split()[1], request.query_string]
        return web.Response(text=" ".join(seen), status=status)

    raw.handler = echo
    url = raw.url.replace("//", f"//{login}") + "?sig=query-secret"
    model = api("m", base_url=url, api_key="sk-key-secret", extra_headers={"X-Token": "Token header-secret"}).resolved()
    raised = await Caller(streamed=False).error(model)
    shown = f"{traceback.format_exception(raised)} {raised.__context__!r} {model!r} {model.describe()} {vars(model)}"
    assert str(raised).count("***") == 3
    assert not any(secret in shown for secret in ("-secret", "hunter2", "YWxpY2U6"))


async def test_no_half_of_a_secret_survives_the_cut(raw, api, ask):
    raw.handler = fixed("x" * 290 + "sk-0123456789abcdef", 500)
    assert "sk-0" not in str(await ask.error(api("m", base_url=raw.url, api_key="sk-0123456789abcdef")))
