"""What a run and its forks store, whether they slow down as a session grows, and whether the actors' memory does."""

import argparse
import asyncio
import statistics
import tempfile
import time

import common
import psutil

import teamtape

SIZES = (10, 100, 1000, 10_000)
SAMPLES = 30


async def in_parallel(make, count, in_flight=200):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            await make(number)

    await asyncio.gather(*(worker() for _ in range(in_flight)))


async def mean_bytes(db_file, make, count):
    before = common.stored_bytes(db_file)
    await in_parallel(make, count)
    return (common.stored_bytes(db_file) - before) / count


async def storage(url, folder):
    team = common.travel_team(url, db_file := f"{folder}/storage.db")
    runs = [await team.arun(common.question(0))]

    async def run(number):
        runs.append(await team.arun(common.question(number)))

    def regenerate(number):
        steering = "This time, only mention weather. Skip population."
        return team.acontinue_run(runs[number], regenerate=True, additional_instructions=steering)

    common.judge("KB a run, over 1,000", await mean_bytes(db_file, run, 1000) / 1000, at_most=8)
    common.judge("KB a regeneration", await mean_bytes(db_file, regenerate, 1000) / 1000, at_most=2)


def operations(team, last):
    """A turn is taken in a fork of the session, which is made beforehand, so that the session keeps its length."""
    fork = team.fork_session("s")
    return {
        "turn": lambda: team.run(common.question(1), session_id=fork),
        "regenerate": lambda: team.continue_run(last, regenerate=True),
        "fork_session": lambda: team.fork_session("s"),
    }


def milliseconds(operation):
    began = time.perf_counter()
    operation()
    return 1000 * (time.perf_counter() - began)


def growth(url, folder, sizes):
    """Each length has a file of its own, and the lengths take turns, so that drift in the machine cancels out."""
    grown = {}
    for size in sizes:
        team = common.travel_team(url, db_file := f"{folder}/{size}.db", add_history_to_context=True)
        asyncio.run(
            in_parallel(lambda n, team=team: team.arun(common.question(n), session_id="s"), size - 1, size // 50 + 1)
        )
        grown[size] = team, team.run(common.question(size), session_id="s")
        per_turn = common.stored_bytes(db_file) / size
        per_fork = asyncio.run(mean_bytes(db_file, lambda _, team=team: team.afork_session("s"), 200))
        print(f"{size:>6} turns: {per_turn / 1000:.1f} KB a turn with history on; {per_fork:.0f} bytes a fork_session")

    warm = {(size, name): [] for size in sizes for name in ("turn", "regenerate", "fork_session")}
    for _ in range(SAMPLES):
        for size in sizes:
            for name, operation in operations(*grown[size]).items():
                warm[size, name].append(milliseconds(operation))
    report("ms, median", warm, sizes)

    ends = (sizes[0], sizes[-1])
    cold = {key: [] for key in warm if key[0] in ends}
    for size, name in list(cold) * 3:
        operation = operations(*grown[size])[name]
        teamtape.disconnect()
        # Starting Ray takes seconds and would hide all else, so the actors are started on another file first.
        common.travel_team(url, f"{folder}/other.db", add_history_to_context=True).run(common.question(0))
        cold[size, name].append(milliseconds(operation))
    report("ms as the first call after a restart, median of 3", cold, ends)


def report(what, samples, sizes):
    for name in dict.fromkeys(name for _, name in samples):
        medians = [statistics.median(samples[size, name]) for size in sizes]
        print(
            f"{name}, {what}:", ", ".join(f"{value:.1f} at {size}" for size, value in zip(sizes, medians, strict=True))
        )
        common.judge("  longest to shortest", medians[-1] / medians[0], at_most=1.5)


async def memory(url, folder, sessions):
    team, readings = common.travel_team(url, f"{folder}/memory.db"), []
    for _ in range(5):
        await in_parallel(lambda number: team.arun(common.question(number)), sessions // 5)
        pids = await asyncio.to_thread(teamtape.actor_processes)
        readings.append(sum(psutil.Process(pid).memory_full_info().uss for pid in pids.values()) / 1e6)
    print(f"actors' MB after each {sessions // 5} sessions:", ", ".join(f"{each:.0f}" for each in readings))
    common.judge("  last to first", readings[-1] / readings[0], at_most=1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["storage", "growth", "memory"])
    parser.add_argument("--longest", type=int, default=SIZES[-1])
    options = parser.parse_args()
    with common.model_server() as url, tempfile.TemporaryDirectory() as folder:
        if "storage" in options.parts:
            asyncio.run(storage(url, folder))
        if "memory" in options.parts:
            asyncio.run(memory(url, folder, options.longest))
        if "growth" in options.parts:
            growth(url, folder, [size for size in SIZES if size <= options.longest])
        teamtape.disconnect()
