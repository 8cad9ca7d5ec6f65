"""Replies that a well-behaved server never gives, from one that is written by hand."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from teamtape import Agent, Image, MCPTools
from teamtape.schema.errors import ConfigurationError
from teamtape.testing import ScriptedModel, call
from teamtape.tools import as_tools
from teamtape.tools.mcp_server import MCPServer

JSON, EVENTS, HTML = "application/json", "text/event-stream", "text/html"
ERROR = '{"jsonrpc": "2.0", "id": ID, "error": {"code": -32000, "message": "No funds.", "data": {"short": 5}}}'


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def reply(self, status, kind=JSON, body=""):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", len(body))
        self.send_header("location", self.path.removesuffix("/moved"))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith(("/sse", "/moved")):
            return self.reply(405 if self.path.endswith("/sse") else 307)
        about = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "bank", "version": "1"}}
        if message["method"] == "tools/call":
            self.server.calls.append((message["params"]["name"], message["params"]["arguments"]))
            status, kind, body = self.server.answer
        elif message["method"] in ("initialize", "tools/list"):
            status, kind, body = answer(about if message["method"] == "initialize" else {"tools": self.server.tools})
        else:
            status, kind, body = (200, JSON, ERROR.replace("32000", "32601")) if "id" in message else (202, JSON, "")
        return self.reply(status, kind, body.replace("ID", json.dumps(message.get("id"))))


def answer(result):
    return 200, JSON, f'{{"jsonrpc": "2.0", "id": ID, "result": {json.dumps(result)}}}'


def texts(*items):
    return [{"type": "text", "text": text} for text in items]


@pytest.fixture
def bank():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.answer = [], answer({"content": texts("Paid.")})
        server.tools = [{"name": "pay", "inputSchema": {"type": "object"}}]
        # Tools are listed once for an address, and a port may be used again.
        server.url = f"http://127.0.0.1:{server.server_port}/{uuid.uuid4().hex}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def pay(url):
    return Agent(model=ScriptedModel([call("pay"), "Done."]), tools=[MCPTools(url=url)]).run("Pay.")


@pytest.mark.parametrize(
    "reply",
    [
        (524, HTML, "<html>"),
        (500, JSON, ERROR.replace("ID", "null")),
        (408, HTML, ""),
        (200, HTML, "<html>"),
        (200, JSON, ""),
        (200, JSON, '{"jsonrpc": "2.0", "id": 999, "result": {"content": []}}'),
        (200, JSON, '{"id": ID, "result": {"content": []}}'),
        answer({"content": 5}),
        (202, JSON, ""),
        (303, HTML, ""),
        (307, HTML, ""),
        (200, EVENTS, ": working\n\n"),
        (200, EVENTS, "data: {broken\n\n"),
    ],
)
def test_a_call_without_a_json_rpc_answer_has_an_unknown_outcome(inline, bank, reply):
    bank.answer = reply
    assert [requirement.kind for requirement in pay(bank.url).requirements] == ["unknown_outcome"]
    assert len(bank.calls) == 1


def test_a_server_that_is_gone_when_its_stream_is_resumed_may_have_run_the_call(inline, bank, monkeypatch):
    def stop_listening_and_reply(handler, status, kind=JSON, body=""):
        if kind == EVENTS:
            bank.shutdown()
            bank.socket.close()
        reply(handler, status, kind, body)

    reply, bank.answer = Handler.reply, (200, EVENTS, "id: 1\nretry: 1\ndata:\n\n")
    monkeypatch.setattr(Handler, "reply", stop_listening_and_reply)
    assert [requirement.kind for requirement in pay(bank.url).requirements] == ["unknown_outcome"]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ((429, HTML, "<html>"), "HTTP 429"),
        ((500, JSON, ERROR), 'No funds. {"short": 5}'),
        ((200, EVENTS, f"data: {ERROR}\n\n"), "No funds."),
        (answer({"content": texts("No."), "structuredContent": {"short": 5}, "isError": True}), 'No.\n{"short": 5}'),
    ],
)
def test_a_refusal_or_the_servers_own_error_goes_to_the_model(inline, bank, reply, error):
    bank.answer = reply
    assert error in pay(bank.url).tools[0].error


def test_an_address_that_always_redirects_is_followed(inline, bank):
    assert pay(f"{bank.url}/moved").tools[0].result == "Paid."


def test_a_large_result_arrives_in_an_event_stream(inline, bank):
    bank.answer = (200, EVENTS, f"data: {answer({'content': texts('x' * 1_100_000)})[2]}\n\n")
    assert len(pay(bank.url).tools[0].result) == 1_100_000


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        (texts("1 found."), {"ids": ["A17"]}, '1 found.\n{"ids": ["A17"]}'),
        (texts('{"b":2,\n"a":1}'), {"a": 1, "b": 2}, '{"b":2,\n"a":1}'),
        (texts("a", "2"), {"result": ["a", 2]}, "a\n2"),
        ([], {"a": 1}, {"a": 1}),
        (
            [*texts("A chart."), {"type": "image", "mimeType": "image/png", "data": "AAAA"}],
            None,
            ["A chart.", Image(url="data:image/png;base64,AAAA")],
        ),
        ([{"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/csv", "blob": "YSxi"}}], None, "a,b"),
    ],
)
async def test_invariant_11_all_of_a_result_is_passed_on_once(bank, content, structured, expected):
    bank.answer = answer({"content": content, "structuredContent": structured})
    assert await as_tools([MCPTools(url=bank.url)])[0]() == expected


def test_invariant_11_every_listed_tool_can_be_called(inline, bank):
    schemas = {
        "a.b": {},
        "a/b": {"properties": {}},
        "a_b": {"properties": {"other": {}}, "required": ["self"]},
        "x" * 70: {"$ref": "#/$defs/it", "$defs": {"it": {"properties": {"self": {"type": "integer"}}}}},
        "x" * 71: {"properties": {"self": {"$ref": "#/nowhere"}}},
    }
    bank.tools = [{"name": name, "inputSchema": {"type": "object", **schema}} for name, schema in schemas.items()]
    tools = as_tools([MCPTools(url=bank.url)])
    calls = [call(each.name).model_copy(update={"arguments": '{"self": 1}'}) for each in tools]

    Agent(model=ScriptedModel([calls, "Done."]), tools=tools).run("Go.")

    assert dict(bank.calls) == {name: {"self": 1} for name in schemas}
    assert tools[2].name == "a_b"


def test_a_server_with_the_older_transport_is_named_as_one(bank):
    with pytest.raises(ConfigurationError, match=r"HTTP 405.*HTTP\+SSE"):
        as_tools([MCPTools(url=f"{bank.url}/sse")])


def test_masking_takes_credentials_and_leaves_ordinary_words():
    words = [
        "@modelcontextprotocol/server-filesystem",
        "--readonly",
        "/srv/x7f3k9q2/reports",
        "server.py",
        "python3.11",
    ]
    command = ["npx", *words, "--password", "swordfish", "--header", "Authorization: Bearer opensesame", "ghp_a1B2c3D4"]
    env = {
        "AUTH_MODE": "production",
        "REGION": "eu-west-1",
        "DB": "postgres://reader:hunter%402@db/orders",
        "KEY_2": "letmein",
    }
    headers = {"Accept-Language": "english", "X-Api-Key": "trustno", "Cookie": "session=biscuit; theme=dark"}
    local = MCPServer.over_stdio(command, env, None, 1)
    remote = MCPServer.over_http("http://127.0.0.1/search/Zk3v9Qw7Lp/mcp?format=markdown&token=melody", headers, 1)
    ordinary = " ".join([*words, "production eu-west-1 reader orders english /search markdown Bearer melodyne"])

    assert remote.redact(local.redact(ordinary)) == ordinary
    assert local.redact("swordfish opensesame ghp_a1B2c3D4 hunter@2 letmein").split() == ["***"] * 5
    assert remote.redact("trustno biscuit Zk3v9Qw7Lp melody").split() == ["***"] * 4
