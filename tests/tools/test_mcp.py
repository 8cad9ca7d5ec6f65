import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from ray import cloudpickle

from teamtape import Agent, Team
from teamtape.schema.errors import ConfigurationError
from teamtape.testing import ScriptedModel, call as scripted_call
from teamtape.tools import (
    ArgumentError,
    MCPToolError,
    MCPTools,
    OutcomeUnknown,
    ResourcePool,
    RunContext,
    as_tools,
    fingerprint,
)
from teamtape.tools.resources import RunResources

COMMAND = [sys.executable, str(Path(__file__).with_name("shop_server.py"))]
TOKEN = "open-sesame-42"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def over_stdio(**options):
    return MCPTools(COMMAND, env={"SHOP_TOKEN": TOKEN}, **options)


def tools_of(server):
    return {tool.name: tool for tool in as_tools([server])}


@contextlib.contextmanager
def serving(listener):
    """The socket listens already, so a client simply waits until the server has started."""
    with subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()]) as process:
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener) as address:
        yield address


@pytest.fixture
async def pool():
    resources = ResourcePool()
    yield resources
    await resources.close()


async def call(pool, tool, arguments=""):
    """What the engine does with a tool in an actor."""
    tool = cloudpickle.loads(cloudpickle.dumps(tool))
    return await tool.call(
        tool.check(arguments), RunContext(dependencies=await RunResources(pool).resolve(tool.resources))
    )


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_calls_share_one_server_and_errors_hide_the_token(transport, url, pool):
    tools = tools_of(over_stdio() if transport == "stdio" else MCPTools(url=url, headers=HEADERS))

    assert tools["add"].spec.description == "Add two numbers."
    pids = set(await asyncio.gather(*(call(pool, tools["server_pid"]) for _ in range(5))))
    assert len(pids) == 1
    assert await call(pool, tools["add"], '{"a": 2, "b": 3}') == "5"
    with pytest.raises(MCPToolError, match=r"the token \*\*\* has expired"):
        await call(pool, tools["fail"])

    await pool.close()
    assert psutil.pid_exists(int(pids.pop())) == (transport == "http")


async def test_a_process_that_dies_is_restarted_and_only_a_death_mid_call_is_unknown(pool):
    tools = tools_of(over_stdio())
    with pytest.raises(OutcomeUnknown, match="while crash was running"):
        await call(pool, tools["crash"])

    idle = int(await call(pool, tools["server_pid"]))
    [connection] = (await RunResources(pool).resolve(tools["add"].resources)).values()
    link = await connection._link()
    os.kill(idle, signal.SIGKILL)
    while link.is_alive():
        await asyncio.to_thread(psutil.pid_exists, idle)

    assert int(await call(pool, tools["server_pid"])) != idle


async def test_over_http_a_lost_call_is_unknown_and_one_that_never_arrived_is_not(pool):
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener) as address:
        port = listener.getsockname()[1]
        tools = tools_of(MCPTools(url=address, headers=HEADERS))
        with pytest.raises(OutcomeUnknown):
            await call(pool, tools["slow_behind_gateway"])
        with pytest.raises(OutcomeUnknown):
            await call(pool, tools["crash"])

    with pytest.raises(MCPToolError, match="ConnectError"):
        await call(pool, tools["add"], '{"a": 1}')
    assert tools_of(MCPTools(url=address, headers=HEADERS)).keys() == tools.keys(), "the list is remembered"

    with socket.create_server(("127.0.0.1", port)) as listener, serving(listener):
        assert await call(pool, tools["add"], '{"a": 1}') == "2"


async def test_a_tool_can_be_called_outside_a_run(url):
    assert await tools_of(MCPTools(url=url, headers=HEADERS))["add"](a=4) == "5"


def test_rules_apply_to_all_tools_or_by_name():
    rules = {"requires_confirmation": ["crash"], "idempotent": True, "permission": "shop", "timeout": {"add": 5}}
    tools = tools_of(over_stdio(include_tools=["add", "crash", "fail"], exclude_tools=["fail"], **rules))

    seen = {name: (t.requires_confirmation, t.idempotent, t.permission, t.timeout) for name, t in tools.items()}
    assert seen == {"add": (False, True, "shop", 5), "crash": (True, True, "shop", None)}
    assert list(tools_of(over_stdio(include_tools=["add"], tool_name_prefix="shop"))) == ["shop_add"]


@pytest.mark.parametrize("option", ["requires_confirmation", "include_tools", "exclude_tools"])
def test_a_misspelt_tool_name_is_refused(option):
    with pytest.raises(ConfigurationError, match=rf"{option} names 'crsh'.*It has: add"):
        tools_of(over_stdio(**{option: ["crsh"]}))


def test_arguments_are_checked_against_the_servers_schema():
    with pytest.raises(ArgumentError, match=r"c: no such parameter.*a: 'x' is not of type 'integer'"):
        tools_of(over_stdio())["add"].check('{"a": "x", "c": 1}')


def test_secrets_separate_connections_but_stay_out_of_reprs_and_fingerprints(url):
    servers = [MCPTools(url=f"{url}?key={key}", headers=HEADERS) for key in ("first-key", "second-key")]
    first, second = (tools_of(server)["add"] for server in servers)

    assert first.fingerprint() == second.fingerprint()
    assert first.resources.keys() != second.resources.keys()
    assert fingerprint(first, identity=True) != fingerprint(second, identity=True)
    shown = repr([servers, vars(servers[0]), first, vars(first)])
    assert TOKEN not in shown
    assert "first-key" not in shown


def test_a_wrong_token_is_named_but_not_shown(url):
    with pytest.raises(ConfigurationError, match="HTTP 401") as raised:
        tools_of(MCPTools(url=f"{url}?key=wrong-token", headers={"Authorization": "Bearer wrong-token"}))
    assert "wrong-token" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "no-such-mcp-program"}, "Cannot connect to the MCP server no-such-mcp-program"),
        ({"command": [sys.executable, "-c", "pass"]}, "it exited"),
        ({"command": [sys.executable, "-c", "import sys; sys.stdin.read()"], "connect_timeout": 0.2}, "no answer"),
        ({"command": "TOKEN=abc server"}, "Put variables in env="),
        ({"command": "server", "env": {"TOKEN": None}}, r"text for env\['TOKEN'\]"),
        ({"url": "localhost/mcp"}, "must start with http"),
        ({}, "either a command"),
    ],
)
def test_a_server_that_cannot_work_gets_one_short_message(options, message):
    with pytest.raises(ConfigurationError, match=message):
        tools_of(MCPTools(**options))


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "teamtape.tools.mcp_connection", raising=False)
    with pytest.raises(ConfigurationError, match=r"teamtape\[mcp\]"):
        tools_of(MCPTools("never-started"))


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_teams_gates_hold_for_a_servers_tools(runtime, db, url, transport):
    rules = {"requires_confirmation": ["add"], "permission": {"add": "sums"}}
    server = over_stdio(**rules) if transport == "stdio" else MCPTools(url=url, headers=HEADERS, **rules)
    clerk = Agent(name="clerk", model=ScriptedModel([scripted_call("add", a=2, b=3), "Done."]), tools=[server])
    team = Team([clerk], protocol="sequential", db=db)
    assert "permission 'sums'" in team.run("Add.").member_responses[0].tools[0].error
    paused = team.run("Add.", permissions={"sums"})
    paused.requirements[0].confirm()
    assert str(team.continue_run(paused).member_responses[0].tools[0].result) == "5"


def test_a_server_that_dies_during_a_call_pauses_the_run(runtime, db):
    paused = Agent(model=ScriptedModel([scripted_call("crash"), "Done."]), tools=[over_stdio()], db=db).run("Go.")
    assert [requirement.kind for requirement in paused.requirements] == ["unknown_outcome"]
