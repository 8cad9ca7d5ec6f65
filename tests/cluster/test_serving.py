"""Two Ray Serve replicas over PostgreSQL, under a rolling deploy and then a kill."""

import asyncio
import os
import signal
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest

from server.serving import parse
from stores.postgres_server import free_port
from support import await_until
from teamtape import PostgresDb

STREAMS = 200
DEPLOY = '''
import asyncio, os, secrets, sys

import ray
from ray import serve

import support
import teamtape
from teamtape import Agent, Message, Model, PostgresDb, RunContext, Team
from teamtape.models import ModelReply, Text, ToolCall
from teamtape.server import Caller, create_app

url, table, port, folder = sys.argv[1:]
ledger = support.Ledger(folder)
ray.cloudpickle.register_pickle_by_value(support)


class Writer(Model):
    """Writes for eight seconds and pays, over and over. After "last" it writes until "finish". No two replies agree."""

    id = "writer"

    async def respond(self, request, on_text=None):
        is_last, words = ledger.is_open("last"), []
        while len(words) < 2 or (is_last and not ledger.is_open("finish")):
            words.append(f"{'last' if is_last else 'word'}-{secrets.token_hex(2)} ")
            on_text(words[-1])
            await asyncio.sleep(4)
        number = len(request.messages)
        calls = () if is_last else (ToolCall(id=str(number), name="pay", arguments=f'{{"number": {number}}}'),)
        return ModelReply(message=Message(role="assistant", parts=(Text(text="".join(words)),), tool_calls=calls))


async def pay(number: int, run_context: RunContext):
    ledger.add(f"{run_context.run_id} {number} {run_context.dependencies['till']}")
    await asyncio.sleep(0.5)


def deploy(release):
    def till(run):
        ledger.add([release, os.getpid()], "adoptions")
        return {"till": run.user_id}

    def build():
        teamtape.connect(replicas=1)
        payer = Agent(name="payer", model=Writer(), tools=[pay])
        team = Team([payer], name="desk", protocol="sequential", db=PostgresDb(url, session_table=table))
        caller = Caller(user_id="ann", dependencies={"till": "ann"})
        return create_app([team], authenticate=lambda request: caller, dependencies=till, drain_seconds=30)

    options = {"max_ongoing_requests": 10_000, "graceful_shutdown_timeout_s": 40, "ray_actor_options": {"num_cpus": 0}}
    options["logging_config"] = {"log_level": "WARNING", "enable_access_log": False}
    serve.run(serve.deployment(serve.ingress(build)(), num_replicas=2, **options).bind())
    ledger.open(f"release{release}")


ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": int(port)})
try:
    deploy(1)
    support.wait_until(lambda: ledger.is_open("deploy"), 300)
    deploy(2)
    support.wait_until(lambda: ledger.is_open("end"), 900)
finally:
    serve.shutdown()
'''


class Page:
    """What a browser would show: the text of each model call. It reconnects as an EventSource does."""

    def __init__(self, run_id):
        self.run_id, self.texts, self.output, self.last_id = run_id, [""], None, None
        self.connections = self.discards = 0

    async def follow(self, http):
        while self.output is None:
            if self.last_id:
                request = http.get(f"/teams/desk/runs/{self.run_id}/events", headers={"Last-Event-ID": self.last_id})
            else:
                request = http.post("/teams/desk/runs", json={"input": "Go.", "run_id": self.run_id, "stream": True})
            with suppress(aiohttp.ClientError):
                async with request as response:
                    assert response.status == 200 or response.status >= 500, await response.text()
                    self.connections += response.status == 200
                    pending = b""
                    async for data in response.content.iter_any():
                        whole, end, pending = (pending + data).rpartition(b"\n\n")
                        self.hear(parse((whole + end).decode().splitlines()))
            await asyncio.sleep(0 if self.output else 1)

    def hear(self, events):
        for name, id, data in events:
            assert name != "error", data
            self.last_id = id or self.last_id
            if name == "text_delta":
                self.texts[-1] += data["content"]
            elif name == "text_discarded":
                self.texts[-1], self.discards = "", self.discards + 1
            elif name == "tool_call_completed":
                self.texts.append("")
            elif name == "run_output":
                self.output = data


@pytest.mark.timeout(900)
async def test_200_streams_survive_a_rolling_deploy_and_a_kill(cluster, postgres, ledger):
    pytest.importorskip("ray.serve")
    table, port = postgres.new_table(), free_port()
    script = cluster.project({"deploy.py": DEPLOY}) / "deploy.py"
    driver = cluster.start_driver(
        script, postgres.url, table, port, ledger.folder, PYTHONPATH=os.environ.get("PYTHONPATH", "")
    )
    output = asyncio.create_task(asyncio.to_thread(driver.communicate))
    pages, following = [Page(f"run{number}") for number in range(STREAMS)], asyncio.Future()

    async def until(condition):
        await await_until(lambda: condition() or output.done() or following.done(), 300)
        assert not output.done(), output.result()[1]
        if following.done():
            following.result()

    try:
        await until(lambda: ledger.is_open("release1"))
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as http:
            following = asyncio.gather(*(page.follow(http) for page in pages))
            await until(lambda: all(page.texts[0] for page in pages))
            ledger.open("deploy")
            await until(lambda: ledger.is_open("release2"))
            ledger.open("last")
            await until(lambda: all(page.texts[-1].startswith("last") for page in pages))
            assert all(page.connections > 1 for page in pages) and not any(page.discards for page in pages)

            [(busiest, _)] = Counter(pid for release, pid in ledger.entries("adoptions") if release == 2).most_common(1)
            os.kill(busiest, signal.SIGKILL)
            await until(lambda: any(page.discards for page in pages))
            ledger.open("finish")
            await until(following.done)
    finally:
        following.cancel()
        for gate in ("deploy", "last", "finish", "end"):
            ledger.open(gate)
        await output

    db, paid = PostgresDb(postgres.url, session_table=table), []
    for page in pages:
        run = await db.aget_run(page.run_id)
        [member] = run.member_responses
        assert page.texts == [message.content for message in member.messages if message.role == "assistant"]
        assert page.texts[-1] == page.output["content"] == run.content
        paid += [f"{member.run_id} {call.tool_args['number']} ann" for call in member.tools]
    assert sorted(ledger.entries()) == sorted(paid) and len(set(paid)) == len(paid) >= STREAMS
    print(f"{len(paid)} effects; {sum(page.discards for page in pages)} texts withdrawn after the kill")
