"""The examples that no other test runs."""

import asyncio
import contextlib
import socket
import sqlite3
import subprocess
import sys

import aiohttp
import pytest

from support import ROOT, await_until, run_example


def test_every_example_is_run_by_some_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    scripts = [*ROOT.glob("examples/*.py"), ROOT / "examples/cluster/batch.py"]
    assert [path.name for path in scripts if path.name not in tests] == []


def test_the_story_uses_the_model_that_the_environment_names(server, tmp_path):
    result = run_example("regenerate.py", folder=tmp_path, OPENAI_BASE_URL=server.url)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Using gpt-5.4 over the responses API" in result.stdout
    assert "model calls: 6" in result.stdout and "model calls: 1, reused: 5" in result.stdout
    assert [(body["model"], "input" in body) for body in server.bodies] == [("gpt-5.4", True)] * 7


def test_time_travel(tmp_path):
    lines = run_example("time_travel.py", folder=tmp_path).stdout.splitlines()
    assert [line.split()[-2:] for line in lines[-6:-2]] == [["6", "0"], ["3", "3"], ["1", "3"], ["1", "5"]]
    assert lines[-1] == "History now keeps: Paris is sunny. Paris has 2.1 million people."


def test_fork_session(tmp_path):
    routes = [
        line.partition(":")[2].strip() for line in run_example("fork_session.py", folder=tmp_path).stdout.splitlines()
    ]
    assert routes == ["Paris > Tokyo > Sydney", "Paris > Tokyo > Lagos", "Paris > Lima"]


@pytest.fixture
async def service(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def is_up():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    async def request(method, path, token, **body):
        headers = {"Authorization": f"Bearer token-{token}"}
        async with http.request(method, path, json=body or None, headers=headers) as response:
            return response.status, await response.json()

    command = [sys.executable, str(ROOT / "examples/support_service.py"), "--port", str(port), "--folder", "."]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            await await_until(is_up)
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
                yield request
        finally:
            process.terminate()


async def test_the_support_service(service, tmp_path):
    runs = "/teams/support/runs"

    async def approve(token):
        _, [waiting] = await service("GET", f"{runs}?status=PAUSED", "ops")
        rulings = [{"id": waiting["requirements"][0]["id"], "decision": "confirmed"}]
        clicks = (service("POST", f"{runs}/{waiting['run_id']}/continue", token, requirements=rulings) for _ in "12")
        return {(status, run.get("content")) for status, run in await asyncio.gather(*clicks)}

    status, asked = await service("POST", runs, 1, input="Refund order 7", session_id="s1")
    assert (status, asked["status"], asked["content"]) == (200, "PAUSED", None)
    assert [(need["tool_name"], need["tool_args"]) for need in asked["requirements"]] == [("refund", {"order": 7})]
    assert [await approve(token) for token in (1, "nobody")] == [{(403, None)}, {(401, None)}]
    assert await approve("ops") == {(200, "Order 7 is refunded: 25.00.")}
    _, again = await service("POST", f"{runs}/{asked['run_id']}/continue", 1, regenerate=True, input="Be warm.")
    assert again["content"] == "Order 7 is refunded: 25.00. (Be warm.)"
    _, [turn] = await service("GET", "/sessions/s1/turns", 1)
    assert (turn["input"], turn["current"]) == ("Refund order 7", again)

    for method, path, body in (
        ("GET", "/sessions/s1/turns", {}),
        ("POST", runs, {"input": "Let me in.", "session_id": "s1"}),
        ("POST", f"{runs}/{asked['run_id']}/continue", {"regenerate": True}),
    ):
        assert (await service(method, path, 2, **body))[0] == 404
    await service("POST", runs, 2, input="Refund order 7")
    assert await approve("ops") == {(200, "You have no order 7.")}
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        assert shop.execute("SELECT order_id, cents FROM refunds").fetchall() == [(7, 2500)]
