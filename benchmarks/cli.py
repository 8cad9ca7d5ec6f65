"""How long the commands that only read take, from starting the process to its exit.

python benchmarks/cli.py [--runs 2000] [--repeats 9]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import teamtape

COMMANDS = ("--help", "sessions", "runs", "show", "show --json", "diff", "export --force", "compare", "check")
QUESTION = "What is the weather and population of Paris?"


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "teamtape.cli", *words], check=True, capture_output=True)


def fill(runs: int) -> None:
    """The starter project, with two evaluations, a session for each run, and last a fork."""
    command("init")
    command("eval", "questions.jsonl", "--name", "base", "--inline")
    command("eval", "--regenerate", "base", "--name", "short", "-i", "Only mention the weather.", "--inline")
    teamtape.connect(inline=True)
    team = teamtape.Team.from_config("team.yaml")
    for _ in range(runs):
        last = team.run(QUESTION).raise_for_status()
    team.continue_run(last, regenerate=True, additional_instructions="Only mention the weather.")
    teamtape.disconnect()


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(words: list[str]) -> tuple[float, float]:
    began, cpu = time.perf_counter(), children_cpu()
    command(*words)
    return time.perf_counter() - began, children_cpu() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="how many runs the tape holds")
    parser.add_argument("--repeats", type=int, default=9)
    given, home = parser.parse_args(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        fill(given.runs)
        print(f"{given.runs:,} runs; medians of {given.repeats}; load average {os.getloadavg()[0]:.1f}")
        print(f"{'command':16} {'wall s':>7} {'CPU s':>7}")
        for line in COMMANDS:
            wall, cpu = zip(*(timed(line.split()) for _ in range(given.repeats)), strict=True)
            print(f"{line:16} {statistics.median(wall):7.2f} {statistics.median(cpu):7.2f}", flush=True)
        os.chdir(home)


if __name__ == "__main__":
    main()
