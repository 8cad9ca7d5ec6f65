"""What the openai SDK adds, and what it must not: accounts, refreshed keys, and clients of the user's."""

import asyncio
import functools
import logging
import subprocess
import sys
import threading
import traceback

import openai
import pytest
from aiohttp import web

from models import wire
from models.wire import QUESTION
from teamtape import Agent, AzureOpenAI, ConfigurationError, ModelError, OpenAIChat, Team
from teamtape.testing import ModelServer

NOWHERE = "http://127.0.0.1:1/v1"


def client_for(url, kind=openai.AsyncOpenAI, **keywords):
    return functools.partial(kind, base_url=url, api_key="sk-the-clients", **keywords)


async def test_an_actors_environment_adds_nothing(raw, api, monkeypatch):
    model = api("m", base_url=raw.url).resolved()
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "the-actors")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Other: the-actors\nAuthorization: the-actors")
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY"):
        monkeypatch.setenv(name, NOWHERE)
    await model.respond(QUESTION)
    headers = raw.requests[0].headers
    assert ("the-actors" in str(headers), "authorization" in headers) == (False, False)


def test_the_account_comes_from_keywords_or_the_drivers_environment(runtime, server, monkeypatch):
    agent = Agent(model=OpenAIChat("m", base_url=server.url, project="proj-given"))
    agent.run("Hi.")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-drivers")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-drivers")
    agent.run("Hi.")
    for kind, key in [(AzureOpenAI, "key"), (OpenAIChat, "sk-a-customers"), (OpenAIChat, "")]:
        Agent(model=kind("m", base_url=server.url, api_key=key)).run("Hi.")
    sent = [(headers.get("OpenAI-Organization"), headers.get("OpenAI-Project")) for headers in server.headers]
    assert sent == [(None, "proj-given"), ("org-drivers", "proj-given"), *[(None, None)] * 3]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("kind", "keyword", "header", "prefix"),
    [
        (OpenAIChat, "api_key", "authorization", "Bearer "),
        (AzureOpenAI, "api_key", "api-key", ""),
        (AzureOpenAI, "azure_ad_token_provider", "authorization", "Bearer "),
    ],
)
def test_each_attempt_gets_a_fresh_token_which_is_masked(runtime, server, kind, keyword, header, prefix, is_async):
    issued = []

    def provider():
        issued.append(f"fresh-token-{len(issued)}")
        return issued[-1]

    async def async_provider():
        return provider()

    def echo(request):
        raise ModelError(f"{server.headers[-1][header]} is stale", "transient")

    server.script = echo
    model = kind(
        "m", base_url=server.url, retries=1, retry_delay=0, **{keyword: async_provider if is_async else provider}
    )
    run = Agent(model=model).run("Hi.")
    assert [headers[header] for headers in server.headers] == [f"{prefix}fresh-token-{number}" for number in (0, 1)]
    assert "*** is stale" in run.error
    assert "fresh-token" not in run.model_dump_json()


@pytest.mark.parametrize(
    ("provider", "fault", "words"),
    [
        (lambda: 1 / 0, "transient", "ZeroDivisionError"),
        (lambda: None, "fatal", "expected a string"),
        (lambda: " ", "fatal", "empty"),
        (lambda: "s3cret\nmore", "fatal", "line break"),
    ],
)
async def test_a_provider_that_fails_is_named_and_nothing_is_sent(raw, ask, provider, fault, words):
    error = await ask.error(OpenAIChat("m", base_url=raw.url, api_key=provider))
    assert (error.fault, words in str(error), "s3cret" in str(error), raw.requests) == (fault, True, False, [])


async def test_a_provider_that_blocks_is_under_the_timeout(raw, ask):
    released = threading.Event()
    error = await ask.error(OpenAIChat("m", base_url=raw.url, api_key=released.wait, timeout=0.01))
    released.set()
    assert "timeout" in str(error)


def test_a_key_is_text_or_a_function():
    with pytest.raises(ConfigurationError, match="bad api_key: expected a string"):
        OpenAIChat("m", api_key=5)


def test_a_factory_is_called_once_where_the_model_runs(runtime, server):
    url, made = server.url, []

    def factory():
        made.append(None)
        return openai.AsyncOpenAI(base_url=url, api_key="sk-the-clients", default_headers={"X-Made": str(len(made))})

    model = OpenAIChat("m", client_factory=factory, extra_headers={"X-Ours": "yes"})
    agent = Agent(model=model)
    assert agent.run("Hi.").content == agent.run("Hi.").content == "Answer to: Hi."
    sent = [(headers["authorization"], headers["x-made"], headers["x-ours"]) for headers in server.headers]
    assert sent == [("Bearer sk-the-clients", "1", "yes")] * 2


def test_invariant_12_a_factory_is_called_again_once_what_it_reads_has_changed(runtime, server):
    settings = {"base_url": server.url}
    agent = Agent(model=OpenAIChat("m", client_factory=lambda: openai.AsyncOpenAI(**settings)))
    for key in ("sk-first", "sk-second", "sk-first"):
        settings["api_key"] = key
        agent.run("Hi.")
    assert [each["authorization"] for each in server.headers] == [
        "Bearer sk-first",
        "Bearer sk-second",
        "Bearer sk-first",
    ]


async def test_a_users_client_hands_no_cookie_to_another_user(raw):
    raw.handler = wire.fixed({"error": "No."}, 500, **{"Set-Cookie": "sid=firsts"})
    factory = client_for(raw.url)
    for user in ("first", "second", "first"):
        with pytest.raises(ModelError):
            await OpenAIChat("m", client_factory=factory, extra_headers={"X-User": user}).respond(QUESTION)
    assert [each.headers.get("Cookie") for each in raw.requests] == [None, None, "sid=firsts"]


async def test_servers_behind_factories_are_told_apart(raw, ask):
    here, again, there = (OpenAIChat("m", client_factory=client_for(url)) for url in (raw.url, raw.url, NOWHERE))
    assert here.endpoint == again.endpoint != there.endpoint
    await ask(here)
    error = await ask.error(there)
    assert (error.fault, NOWHERE in str(error)) == ("fatal", True)


async def test_a_status_line_need_not_be_utf_8(ask):
    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 503 R\xe9essayez\r\nContent-Length: 2\r\n\r\nno")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as listening:
        error = await ask.error(OpenAIChat("m", base_url=f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"))
    assert (error.fault, "HTTP 503" in str(error)) == ("transient", True)


def test_a_file_that_hides_the_sdk_is_named(tmp_path):
    (tmp_path / "openai.py").touch()
    program = (
        f"from teamtape import *; connect(inline=True); Agent(model=OpenAIChat('m', base_url={NOWHERE!r})).run('Hi.')"
    )
    said = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "openai.py hides the openai package" in said


def test_a_judge_leaves_no_connection_open_at_exit(server):
    program = """
import sys
from teamtape import *
from teamtape.evaluation import judge
from teamtape.testing import ScriptedModel
connect(inline=True)
scorer = judge(OpenAIChat("m", base_url=sys.argv[1]))
print(evaluate(Agent(model=ScriptedModel()), [{"input": "a", "target": "b"}], name="e", scorers=scorer).scores["judge"])
"""
    server.script = ["GRADE: PASS"]
    done = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1.000\n", "")


async def test_a_users_client_makes_one_attempt_and_its_key_is_masked(raw, api, ask):
    model = api("m", client_factory=client_for(raw.url, max_retries=5))
    assert (await ask(model)).message.content == "ok"
    for status, fault in [(500, "transient"), (401, "fatal"), (307, "fatal"), (200, "transient")]:
        raw.handler = wire.fixed({"error": "sk-the-clients"}, status, location=f"{raw.url}/sk-the-clients")
        error = await ask.error(model)
        assert (error.fault, "***" in str(error)) == (fault, True)
        assert "sk-the-clients" not in "".join(traceback.format_exception_only(error))
    assert len(raw.requests) == 5


async def test_a_users_azure_client_finds_the_deployment(raw):
    factory = client_for(raw.url.replace("/v1", "/openai"), openai.AsyncAzureOpenAI, api_version="1")
    await AzureOpenAI("m", azure_deployment="prod", client_factory=factory).respond(QUESTION)
    assert raw.requests[0].path_qs == "/openai/deployments/prod/chat/completions?api-version=1"


@pytest.mark.parametrize(("kind", "words"), [(openai.AsyncOpenAI, "cannot be reached"), (openai.OpenAI, "AsyncOpenAI")])
async def test_a_client_that_cannot_work_is_fatal(raw, ask, kind, words):
    await raw.stop()
    error = await ask.error(OpenAIChat("m", client_factory=client_for(raw.url, kind)))
    assert (error.fault, words in str(error)) == ("fatal", True)


def test_a_file_names_the_account_a_provider_and_a_factory(inline, server, tmp_path):
    (tmp_path / "sdk_parts.py").write_text(
        "import openai\n"
        "def token(): return 'entra-token'\n"
        f"def client(): return openai.AsyncOpenAI(base_url={server.url!r}, api_key='sk-the-clients')\n"
    )
    (tmp_path / "team.yaml").write_text(f"""
models:
  a: {{type: openai_chat, id: m, base_url: '{server.url}', organization: org-one, project: proj-one}}
  b: {{type: azure_openai, id: m, base_url: '{server.url}', azure_ad_token_provider: 'sdk_parts:token'}}
  c: {{type: openai_responses, id: m, client_factory: 'sdk_parts:client'}}
team:
  protocol: sequential
  members: [{{name: a, model: a}}, {{name: b, model: b}}, {{name: c, model: c}}]
""")
    Team.from_config(tmp_path / "team.yaml").run("Hi.")
    first, second, third = server.headers
    assert (first["openai-organization"], first["openai-project"]) == ("org-one", "proj-one")
    assert (second["authorization"], third["authorization"]) == ("Bearer entra-token", "Bearer sk-the-clients")


async def test_a_header_need_not_be_ascii(raw):
    await OpenAIChat("m", base_url=raw.url, extra_headers={"X-Title": "Café 晴"}).respond(QUESTION)
    assert raw.requests[0].headers["x-title"] == "Café 晴"


async def test_a_query_string_is_sent_and_not_logged(raw, caplog):
    with caplog.at_level(logging.DEBUG):
        await OpenAIChat("m", base_url=f"{raw.url}?sig=query-secret", api_key="sk-key-secret").respond(QUESTION)
    assert (raw.requests[0].query_string, "-secret" in caplog.text) == ("sig=query-secret", False)


async def test_an_endless_error_is_cut_off(raw, model, ask):
    async def flood(request):
        response = web.StreamResponse(status=503)
        await response.prepare(request)
        while True:
            await response.write(b"word " * 10_000)

    raw.handler = flood
    assert "word word" in str(await ask.error(model))


async def test_an_address_that_cannot_be_sent_is_fatal(ask):
    error = await ask.error(OpenAIChat("m", base_url="http://127.0.0.1:1/\x00"))
    assert (error.fault, "not a valid address" in str(error)) == ("fatal", True)


def test_the_sdks_types_wait_until_a_user_wants_them():
    program = """
import sys, teamtape
teamtape.OpenAIChat("m", base_url=sys.argv[1]).warm_up()
assert "openai.types.responses.response" not in sys.modules
import openai
from openai.types.shared import *
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
chat = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi."}])
assert isinstance(chat, openai.types.chat.ChatCompletion) and Reasoning and not hasattr(openai.types, "missing")
assert client.responses.create(model="m", input="Hi.").output_text == chat.choices[0].message.content
"""
    with ModelServer() as server:
        subprocess.run([sys.executable, "-c", program, server.url], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_actors_that_call_models_import_the_sdk_and_before_they_are_asked(tmp_path):
    program = """
import pathlib, sys, time, psutil
from teamtape import Agent, OpenAIChat, SqliteDb, Team

def has_sdk(actor):
    [process] = [each for each in psutil.Process().children(True) if actor in "".join(each.cmdline()[:1])] or [None]
    return process and "aiohttp" in pathlib.Path(f"/proc/{process.pid}/maps").read_text()  # its transport

team = Team([Agent(name="idle")], model=OpenAIChat("m", base_url=sys.argv[1]), db=SqliteDb("tape.db"))
assert team.run("Hi.").content == "No need to ask."
while not has_sdk("MemberActor"):
    time.sleep(0.02)
assert (has_sdk("TeamActor"), has_sdk("SessionActor"), "openai" in sys.modules) == (True, False, False)
"""
    with ModelServer(["No need to ask."]) as server:
        subprocess.run([sys.executable, "-c", program, server.url], cwd=tmp_path, check=True, timeout=120)
