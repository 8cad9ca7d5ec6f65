"""What HTTP adds to the travel run's CPU, and what 2,000 open streams cost one server.

The load comes from another process, whose CPU is not counted. Every answer is checked.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import common
import psutil

RUNS, IN_FLIGHT, WARM_UP = 400, 200, 100
STREAMS, IDLE_SECONDS = 2000, 20
PATH = "/teams/travel-team/runs"


async def in_parallel(ask, count):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            common.check(number, await ask(common.question(number)))

    await asyncio.gather(*(worker() for _ in range(min(count, IN_FLIGHT))))


def session(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


def last_output(stream):
    return json.loads(stream.rpartition("event: run_output\n")[2].partition("data: ")[2])


async def load(url, stream, count):
    async def ask(question):
        async with http.post(PATH, json={"input": question, "stream": stream}) as response:
            return (last_output(await response.text()) if stream else await response.json())["content"]

    async with session(url) as http:
        await in_parallel(ask, count)


async def hold(url, count):
    """Half of the streams start their run, and half follow one that was started in the background."""

    async def one(number):
        body = {"input": common.question(number), "run_id": f"held{number}"}
        if number % 2:
            (await http.post(PATH, json=body | {"background": True})).release()
        opening = (
            http.get(f"{PATH}/held{number}/events") if number % 2 else http.post(PATH, json=body | {"stream": True})
        )
        async with opening as response:
            common.check(number, last_output(await response.text())["content"])

    async with session(url) as http:
        await asyncio.gather(*map(one, range(count)))


@contextlib.contextmanager
def serving(team):
    from teamtape.server import create_app
    from teamtape.server.hosting import listen, uvicorn_server

    listening, server = listen("127.0.0.1", 0), uvicorn_server(create_app([team]))
    (thread := threading.Thread(target=server.run, args=([listening],))).start()
    try:
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def cpu():
    """Without the processes that make the load, which have ended and so are counted as this one's children."""
    return common.cpu_by_part().total() - sum(psutil.Process().cpu_times()[2:4])


def compare(team, url, rounds):
    async def ask(question):
        return (await team.arun(question)).content

    async def listen(question):
        return [event async for event in team.arun(question, stream=True)][-1].content

    def work(way, stream, count):
        if way == "Python":
            asyncio.run(in_parallel(listen if stream else ask, count))
        else:
            subprocess.run([sys.executable, __file__, "--load", url, str(count), *["--stream"] * stream], check=True)

    for stream in (False, True):
        spent = {"Python": [], "HTTP": []}
        for way in spent:
            work(way, stream, WARM_UP)
        for _ in range(rounds):
            for way, found in spent.items():
                before = cpu()
                work(way, stream, RUNS)
                found.append(1000 * (cpu() - before) / RUNS)
        name = "streamed" if stream else "whole"
        print(f"{name}: CPU ms a run;", "; ".join(f"{way} {common.spread(found)}" for way, found in spent.items()))
        ratio = statistics.median(http / python for python, http in zip(*spent.values(), strict=True))
        common.judge(f"{name}: CPU over HTTP, to that in Python", ratio, at_most=1.25)


def waiting_team(folder):
    """Each run waits in a function member until the gate is there."""
    from teamtape import SqliteDb, Team

    async def answer(brief):
        while not Path(folder, "gate").exists():
            await asyncio.sleep(2)
        city = brief.input.split()[-1].rstrip("?")
        return " ".join(tool(city) for tool in common.TOOLS.values())

    return Team([answer], name="travel-team", protocol="sequential", db=SqliteDb(f"{folder}/held.db"))


def many_streams(url, folder):
    def open_streams():
        with urlopen(f"{url}/metrics") as page:
            return next(float(line.split()[1]) for line in page if line.startswith(b"teamtape_open_streams"))

    open_streams()  # It answers once the server is up.
    memory = psutil.Process().memory_info().rss
    with subprocess.Popen([sys.executable, __file__, "--hold", url, str(STREAMS)]) as clients:
        while open_streams() < STREAMS and clients.poll() is None:
            time.sleep(1)
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        share, held = (time.process_time() - began) / IDLE_SECONDS, open_streams()
        each = (psutil.Process().memory_info().rss - memory) / STREAMS
        Path(folder, "gate").touch()
    print(f"{held:.0f} streams in one process: {100 * share:.1f}% of a core while idle, {each / 1000:.0f} KB each")
    common.judge(
        "streams that were held, and then got their answer", 0 if clients.returncode else held, at_least=STREAMS
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["cpu", "streams"])
    for own in ("--load", "--hold"):
        parser.add_argument(own, nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--stream", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    common.allow_many_files()
    if options.load:
        asyncio.run(load(options.load[0], options.stream, int(options.load[1])))
    elif options.hold:
        asyncio.run(hold(options.hold[0], int(options.hold[1])))
    else:
        with common.model_server() as model_url, tempfile.TemporaryDirectory() as folder:
            if options.only != "streams":
                with serving(team := common.travel_team(model_url, f"{folder}/tape.db")) as url:
                    compare(team, url, options.rounds)
            if options.only != "cpu":
                with serving(waiting_team(folder)) as url:
                    many_streams(url, folder)
