"""How soon a run ends once another process cancels it, and goes on once its actors or its whole driver are killed."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

import teamtape
from teamtape import RunContext, tool

ROUNDS = 5


@tool(idempotent=True)
async def get_weather(city: str, run_context: RunContext) -> str:
    """Current weather in a city. The first call of each run never returns."""
    if not (mark := run_context.dependencies["folder"] / run_context.session_id).exists():
        mark.touch()
        await asyncio.Future()
    return common.get_weather(city)


def team_in(url, folder):
    tools = {"weather-agent": get_weather, "population-agent": tool(common.get_population, idempotent=True)}
    return common.travel_team(url, folder / "tape.db", tools, dependencies={"folder": folder})


async def until_held(folder, name):
    while not (folder / name).exists():
        await asyncio.sleep(0.01)


async def held_run(team, folder, name):
    running = asyncio.create_task(team.arun(common.question(0), session_id=name, run_id=name))
    await until_held(folder, name)
    return running


def another_process(part, url, folder, name):
    return subprocess.Popen([sys.executable, __file__, part, url, folder, name], stdout=subprocess.PIPE, text=True)


async def cancelled(team, url, folder, name):
    running = await held_run(team, folder, name)
    with another_process("cancel", url, folder, name) as canceller:
        run, ended = await running, time.time()
        began = float(canceller.stdout.read())
    if run.stop_reason != "cancelled":
        sys.exit(f"The run ended with {run.stop_reason}.")
    return ended - began


async def actors_killed(team, url, folder, name):
    running = await held_run(team, folder, name)
    actors, began = await asyncio.to_thread(teamtape.actor_processes), time.time()
    for actor in ("team-0", "member-weather-agent-0"):
        os.kill(actors[actor], signal.SIGKILL)
    common.check(0, (await running).content)
    return time.time() - began


async def driver_killed(team, url, folder, name):
    with another_process("run", url, folder, name) as driver:
        await until_held(folder, name)
        began = time.time()
        driver.kill()
    [run] = await team.arecover()
    common.check(0, run.content)
    return time.time() - began


async def main(url, folder):
    team = team_in(url, folder)
    print(f"seconds until the run has ended, median (range) of {ROUNDS}")
    for case, target in ((cancelled, 1), (actors_killed, 15), (driver_killed, 15)):
        seconds = [await case(team, url, folder, f"{case.__name__}{number}") for number in range(ROUNDS)]
        print(f"{case.__name__}: {common.spread(seconds, 2)}")
        common.judge("  the slowest", max(seconds), at_most=target)


def play(part, url, folder, name):
    team = team_in(url, Path(folder))
    if part == "run":
        team.run(common.question(0), session_id=name)
    else:
        print(time.time())
        team.cancel_run(name)


if __name__ == "__main__":
    if sys.argv[1:]:
        play(*sys.argv[1:])
    else:
        with common.model_server() as url, tempfile.TemporaryDirectory() as folder:
            asyncio.run(main(url, Path(folder)))
