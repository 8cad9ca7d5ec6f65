"""From launching a script to its first answer and exit, beside the same on agno, or on another checkout."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

AGNO = """
import asyncio, sys, common, peers

async def main():
    async with peers.agno(sys.argv[1], "runs.db") as ask:
        common.check(1, await ask(common.question(1), "s"))

asyncio.run(main())
"""
OURS = """
import sys, common
common.check(1, common.travel_team(sys.argv[1], "tape.db").run(common.question(1)).content)
"""


def seconds_to_exit(source, url, sources=()):
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(Path(__file__).resolve().parent), *sources])
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", source, url], cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True
        )
        return time.perf_counter() - began


def packages_of(checkout):
    return [str(checkout.resolve() / folder) for folder in ("runtime", "actors")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of teamtape, in place of agno")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    here = packages_of(Path(__file__).resolve().parents[1])
    theirs, ours = [], []
    with common.model_server() as url:
        for _ in range(options.rounds):
            other = (OURS, url, packages_of(options.against)) if options.against else (AGNO, url)
            theirs.append(seconds_to_exit(*other))
            ours.append(seconds_to_exit(OURS, url, here))
    figures = f"{options.against or 'agno'} {common.spread(theirs, 2)}; teamtape {common.spread(ours, 2)}"
    print(f"seconds, median (range) of {options.rounds}: {figures}")
    common.judge("ratio", statistics.median(ours) / statistics.median(theirs), at_most=1.15 if options.against else 2)
