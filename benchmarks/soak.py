"""1,000 runs while a random actor is killed every few seconds. None may be lost, and no effect doubled.

Weather-agent's tool is a plain write, so a kill can leave its outcome unknown. The script then does what a person
would: it looks at the effects, and says what happened.
"""

import asyncio
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import common

import teamtape
from teamtape import RunContext, tool

RUNS, IN_FLIGHT, SECONDS_PER_CALL, SECONDS_PER_KILL = 1000, 40, 0.1, 3


async def get_weather(city: str, run_context: RunContext) -> str:
    """Current weather in a city."""
    with run_context.dependencies["effects"].open("a") as effects:
        effects.write(f"{city}\n")
    await asyncio.sleep(0.02)
    return common.get_weather(city)


async def kill_now_and_then(kills, chance):
    while True:
        await asyncio.sleep(SECONDS_PER_KILL)
        with suppress(ProcessLookupError):
            name, pid = chance.choice(sorted((await asyncio.to_thread(teamtape.actor_processes)).items()))
            os.kill(pid, signal.SIGKILL)
            kills[name] += 1


async def main(url, folder):
    (effects := folder / "effects").touch()
    tools = {"weather-agent": get_weather, "population-agent": tool(common.get_population, idempotent=True)}
    team = common.travel_team(url, folder / "tape.db", tools, dependencies={"effects": effects})
    numbers, kills, settled = iter(range(1, RUNS)), Counter(), Counter()

    async def see_through(number):
        run = await team.arun(common.question(number))
        while run.is_paused:
            for need in run.requirements:
                happened = (city := need.tool_args["city"]) in effects.read_text().split()
                need.provide_result(common.get_weather(city)) if happened else need.confirm()
                settled["had happened" if happened else "had not"] += 1
            run = await team.acontinue_run(run)
        common.check(number, run.raise_for_status().content)

    async def worker():
        for number in numbers:
            await see_through(number)

    await see_through(0)
    killer = asyncio.create_task(kill_now_and_then(kills, random.Random(1)))
    await asyncio.gather(*(worker() for _ in range(IN_FLIGHT)))
    if killer.done():
        killer.result()
    killer.cancel()
    written, stored = Counter(effects.read_text().split()), await team.db.aget_runs(status="completed", limit=2 * RUNS)
    doubled = sum(count > 1 for count in written.values())
    print(f"kills: {dict(kills)}\nunknown outcomes: {dict(settled)}")
    print(f"completed: {len(stored)} of {RUNS}; effects: {len(written)}; doubled: {doubled}")
    print(f"model calls made again: {common.calls_answered(url) - 6 * RUNS}")
    return len(stored) == len(written) == RUNS and not doubled and kills


if __name__ == "__main__":
    with common.model_server(SECONDS_PER_CALL) as url, tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(main(url, Path(folder))) else 1)
