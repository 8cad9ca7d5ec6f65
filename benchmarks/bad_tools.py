"""5,000 runs, of which one in a hundred hangs, holds the GIL, leaks or kills its process. The others must not suffer.

Weather-agent's tool is a plain write, and population-agent's is idempotent. Each kind of fault strikes each in turn. If
a bystander's write was cut off, the script does what a person would: it looks at the effects, and says what happened.
"""

import argparse
import asyncio
import logging
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import common

from teamtape import RunContext, tool

IN_FLIGHT, SECONDS_PER_CALL, SECONDS_PER_TOOL, TIMEOUT_SECONDS = 100, 1.0, 0.05, 30
FAULTS = ("hangs", "holds the GIL", "leaks", "kills its process")
leaked = []


def fault_of(number):
    """The fault, and whether it is in the write."""
    return (FAULTS[number // 100 % 4], number // 400 % 2 == 0) if number % 100 == 50 else (None, False)


def work(city, is_write):
    time.sleep(SECONDS_PER_TOOL)
    fault, in_write = fault_of(int(city.removeprefix("City")))
    match fault if in_write == is_write else None:
        case "hangs":
            time.sleep(10**6)
        case "holds the GIL":
            re.search("(a+)+$", "a" * 60 + "!")
        case "leaks":
            leaked.append(os.urandom(20_000_000))
        case "kills its process":
            os._exit(1)


def get_weather(city: str, run_context: RunContext) -> str:
    """Current weather in a city."""
    with run_context.dependencies["effects"].open("a") as effects:
        effects.write(f"{city}\n")
    work(city, is_write=True)
    return common.get_weather(city)


@tool(idempotent=True)
def get_population(city: str) -> str:
    """Population of a city."""
    work(city, is_write=False)
    return common.get_population(city)


async def main(url, folder, runs):
    (effects := folder / "effects").touch()
    tools = {"weather-agent": get_weather, "population-agent": get_population}
    limits = {"timeout_seconds": TIMEOUT_SECONDS}
    team = common.travel_team(url, folder / "tape.db", tools, dependencies={"effects": effects}, limits=limits)
    numbers, counts, ends, waits, memory = iter(range(runs)), Counter(), Counter(), [], []

    async def see_through(number):
        began, run = time.perf_counter(), await team.arun(common.question(number))
        if fault := fault_of(number)[0]:
            ends[f"{fault}: {run.stop_reason or 'paused'}"] += 1
            return
        while run.is_paused:
            for need in run.requirements:
                happened = (city := need.tool_args["city"]) in effects.read_text().split()
                need.provide_result(common.get_weather(city)) if happened else need.confirm()
                counts["unknown outcomes"] += 1
            run = await team.acontinue_run(run)
        right = all(each(f"City{number}") in (run.content or "") for each in common.TOOLS.values())
        counts["completed" if right else f"NOT COMPLETED ({run.stop_reason})"] += 1
        counts["calls repeated"] += max(0, run.metrics.model_calls - 6)
        waits.append(time.perf_counter() - began)

    async def worker():
        for number in numbers:
            if number and number % (runs // 5) == 0:
                memory.append(round(await asyncio.to_thread(common.memory_mb)))
            await see_through(number)

    await team.arun(common.question(runs))
    began = time.perf_counter()
    await asyncio.gather(*(worker() for _ in range(IN_FLIGHT)))
    seconds = time.perf_counter() - began
    await asyncio.sleep(10)  # For the last restarts.
    doubled = sum(count > 1 for count in Counter(effects.read_text().split()).values())
    print(f"{seconds:.0f} s. Bystanders: {len(waits)}, {dict(counts)}; doubled effects: {doubled}")
    centiles = statistics.quantiles(waits, n=100)
    print(f"their seconds: median {centiles[49]:.1f}, 99th centile {centiles[98]:.1f}")
    print(f"the others: {dict(sorted(ends.items()))}\nMB at each fifth: {[*memory, round(common.memory_mb())]}")
    is_rare = common.judge("share of their calls repeated", counts["calls repeated"] / 6 / len(waits), at_most=0.1)
    return is_rare and counts["completed"] == len(waits) and not doubled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    logging.getLogger("teamtape").setLevel(logging.ERROR)
    with common.model_server(SECONDS_PER_CALL, spread=0.5) as url, tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(main(url, Path(folder), parser.parse_args().runs)) else 1)
