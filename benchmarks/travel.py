"""Six model calls and two tool calls a run, on teamtape and its peers, in alternating rounds.

Each round of each system has a fresh process, server and database. Start-up and warm-up are not counted.
Every answer is checked, and so is the number of calls that the server saw.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time

import common
from peers import SYSTEMS

# Runs in all, runs in flight, and seconds a call.
LOADS = {"instant": (400, 200, 0), "slow": (500, 500, 0.5), "single": (40, 1, 0), "crowd": (5000, 5000, 2)}
LOADS["long"] = (300, 100, 3)
LONG_TOKENS = 300
"""At 3 s a call, that is 100 a second. Each of the 100 in flight is a session of three turns."""
WARM_UP = 10


async def measure(ask, url, runs, in_flight, long=False):
    numbers, waits = iter(range(runs)), []

    async def one(number, session=None):
        began = time.perf_counter()
        common.check(number, await ask(common.question(number), session or f"session{number}"))
        return time.perf_counter() - began

    async def worker(own):
        for number in numbers:
            waits.append(await one(number, f"worker{own}" if long else None))

    await one(runs)
    await asyncio.gather(*(one(runs + 1 + number) for number in range(WARM_UP)))
    calls, cpu, memory, began = common.calls_answered(url), common.cpu_by_part(), 0, time.perf_counter()
    working = asyncio.gather(*(worker(own) for own in range(in_flight)))
    while not (await asyncio.wait([working], timeout=1 if in_flight > 1000 else None))[0]:
        memory = max(memory, await asyncio.to_thread(common.memory_mb))
    await working
    seconds, cpu = time.perf_counter() - began, common.cpu_by_part() - cpu
    if (answered := common.calls_answered(url) - calls) != 6 * runs:
        sys.exit(f"The server answered {answered} calls, and not {6 * runs}.")
    return {
        "runs/s": runs / seconds,
        "median ms": 1000 * statistics.median(waits),
        "MB": max(memory, common.memory_mb()),
        "CPU ms a run": 1000 * cpu.total() / runs,
        **{f"in {part}": 1000 * spent / runs for part, spent in sorted(cpu.items()) if len(cpu) > 1},
    }


def medians_of(rounds):
    return {name: statistics.median(each.get(name, 0) for each in rounds) for name in rounds[0]}


def summary_of(rounds):
    return "; ".join(f"{name} {common.spread([each.get(name, 0) for each in rounds])}" for name in rounds[0])


async def one_round(system, load, runs):
    count, in_flight, latency = LOADS[load]
    long = load == "long"
    with common.model_server(latency, LONG_TOKENS * long) as url, tempfile.TemporaryDirectory() as folder:
        async with SYSTEMS[system](url, f"{folder}/runs.db", long) as ask:
            print(json.dumps(await measure(ask, url, runs or count, in_flight, long)))


def compare(load, systems, rounds):
    results = {system: [] for system in systems}
    for _ in range(rounds):
        for system in systems:
            command = [sys.executable, __file__, "--only", system, "--loads", load]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results[system].append(json.loads(printed.splitlines()[-1]))
    print(f"\n{load}: {LOADS[load][1]} in flight, {LOADS[load][2]} s a call; median (range) of {rounds} rounds")
    for system, found in results.items():
        print(f"  {system:<14}", summary_of(found))
    medians = {system: medians_of(found) for system, found in results.items()}
    ours = medians.pop("teamtape")

    def ratio(name, best):
        return ours[name] / best(peer[name] for peer in medians.values())

    if load == "crowd":
        common.judge("peak GB", ours["MB"] / 1000, at_most=2)
    elif medians and load == "single":
        common.judge("median time, to the best peer's", ratio("median ms", min), at_most=2)
    elif medians and load == "long":
        common.judge("CPU a run, to the best peer's", ratio("CPU ms a run", min), at_most=0.33)
    elif medians:
        common.judge("runs/s, to the best peer's", ratio("runs/s", max), at_least=4)
        common.judge("CPU a run, to the best peer's", ratio("CPU ms a run", min), at_most=0.45)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--peers", nargs="*", choices=list(SYSTEMS)[1:], default=list(SYSTEMS)[1:])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=SYSTEMS, help="one round of one system, as JSON")
    parser.add_argument("--runs", type=int, help="with --only, in place of the load's own number")
    options = parser.parse_args()
    for load in options.loads:
        if options.only:
            asyncio.run(one_round(options.only, load, options.runs))
        else:
            compare(load, ["teamtape", *(options.peers if load != "crowd" else ())], options.rounds)
