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
    status, asked = await service("POST", "/sessions/s1/messages", 1, text="Refund order 7")
    assert (status, asked["status"], asked["answer"]) == (200, "paused", None)
    assert [(await service("GET", "/inbox", token))[0] for token in (1, "nobody")] == [403, 401]
    _, [waiting] = await service("GET", "/inbox", "ops")
    assert (waiting["user"], waiting["call"], waiting["order"]) == ("customer-1", "refund", 7)

    ruling = {"requirement_id": waiting["requirement_id"], "approve": True}
    double_click = await asyncio.gather(*(service("POST", f"/inbox/{asked['run_id']}", "ops", **ruling) for _ in "12"))
    assert (200, {**asked, "status": "completed", "answer": "Order 7 is refunded: 25.00."}) in double_click
    _, again = await service("POST", f"/runs/{asked['run_id']}/regenerate", 1, text="Be warm.")
    assert again["answer"] == "Order 7 is refunded: 25.00. (Be warm.)"
    assert await service("GET", "/sessions/s1", 1) == (200, [{"question": "Refund order 7", **again}])

    for method, path in (
        ("GET", "/sessions/s1"),
        ("POST", "/sessions/s1/messages"),
        ("POST", f"/runs/{asked['run_id']}/regenerate"),
    ):
        assert (await service(method, path, 2, text="Let me in."))[0] == 404
    _, theft = await service("POST", "/sessions/s2/messages", 2, text="Refund order 7")
    _, [waiting] = await service("GET", "/inbox", "ops")
    _, refused = await service(
        "POST", f"/inbox/{theft['run_id']}", "ops", **ruling | {"requirement_id": waiting["requirement_id"]}
    )
    assert refused["answer"] == "You have no order 7."
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        assert shop.execute("SELECT order_id, cents FROM refunds").fetchall() == [(7, 2500)]
