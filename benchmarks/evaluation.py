"""Does an evaluation stay flat? Peak memory and time per item, for a small and a large data set.

    python benchmarks/evaluation.py [--small 5000] [--large 50000] [--concurrency 200]

Each size gets a driver, a Ray and a SQLite file of its own. The agent makes one call to an instant scripted model,
so the time is teamtape's. Memory is the sum over the driver and all its descendants, Ray's processes included.
It exits with 1 if a ratio is over its bound.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MAX_MEMORY_RATIO, MAX_TIME_RATIO = 1.5, 1.2
WARM_UP_ITEMS = 400
SAMPLE_SECONDS = 1


async def repeat_the_number(request):
    return request.messages[-1].content.split()[-1]


def drive(items: int, concurrency: int, folder: Path) -> None:
    """Runs in the child, and leaves the seconds that the evaluation took in a file."""
    from teamtape import Agent, SqliteDb, evaluate
    from teamtape.evaluation import exact_match
    from teamtape.testing import ScriptedModel

    def timed(name: str, count: int) -> float:
        path = folder / f"{name}.jsonl"
        with path.open("w") as file:
            for number in range(count):
                print(json.dumps({"input": f"Please repeat the number {number}", "target": number}), file=file)
        began = time.perf_counter()
        result = evaluate(agent, path, name=name, scorers=[exact_match()], concurrency=concurrency, progress=False)
        assert (result.total, result.metrics.model_calls, result.scores["exact_match"].mean) == (count, count, 1)
        return time.perf_counter() - began

    agent = Agent(model=ScriptedModel(repeat_the_number), db=SqliteDb(folder / "tape.db"))
    timed("warm-up", WARM_UP_ITEMS)  # Or else starting Ray would count against the small size, and flatter the ratio.
    (folder / "seconds").write_text(str(timed("measured", items)))


def memory_of(process: psutil.Process) -> int:
    """Where the system can tell, a shared page is divided among those who share it."""
    with suppress(psutil.Error):
        info = process.memory_full_info()
        return getattr(info, "pss", info.rss)
    return 0


def measure(items: int, concurrency: int) -> tuple[float, float]:
    """Peak megabytes, and milliseconds an item."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--drive", folder, "--small", str(items), "--concurrency", str(concurrency)]
        driver, peak, own_peak = psutil.Popen([sys.executable, __file__, *flags]), 0, 0
        while driver.poll() is None:
            with suppress(psutil.Error):
                own = memory_of(driver)
                peak = max(peak, own + sum(map(memory_of, driver.children(recursive=True))))
                own_peak = max(own_peak, own)
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                driver.wait(SAMPLE_SECONDS)
        if driver.returncode:
            sys.exit(f"The driver for {items:,} items failed.")
        each = 1000 * float(Path(folder, "seconds").read_text()) / items
        disk = sum(file.stat().st_size for file in Path(folder).glob("tape.db*")) / (items + WARM_UP_ITEMS)
    print(
        f"{items:>8,} items: {peak / 1e6:.0f} MB at the peak ({own_peak / 1e6:.0f} MB in the driver), "
        f"{each:.2f} ms and {disk / 1e3:.1f} kB of database an item",
        flush=True,
    )
    return peak / 1e6, each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", type=int, default=5_000)
    parser.add_argument("--large", type=int, default=50_000)
    parser.add_argument("--concurrency", type=int, default=200)
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.drive:
        return drive(given.small, given.concurrency, given.drive)
    small, large = (measure(items, given.concurrency) for items in (given.small, given.large))
    memory, each = large[0] / small[0], large[1] / small[1]
    print(f"memory: {memory:.2f} times (at most {MAX_MEMORY_RATIO})")
    print(f"time per item: {each:.2f} times (at most {MAX_TIME_RATIO})")
    sys.exit(memory > MAX_MEMORY_RATIO or each > MAX_TIME_RATIO)


if __name__ == "__main__":
    main()
