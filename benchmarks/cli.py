"""How long the commands that only read take, from starting the process to its exit.

python benchmarks/cli.py [--runs 2000] [--repeats 15]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

import teamtape

COMMANDS = ("--help", "sessions", "runs", "show", "show --json", "diff", "export --force", "compare", "check")
LIBRARIES = "import asyncio, sqlite3, rich.console, typer, yaml; from pydantic import BaseModel, Field"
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


def timed(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="how many runs the tape holds")
    parser.add_argument("--repeats", type=int, default=15)
    given, home = parser.parse_args(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        fill(given.runs)
        print(f"{given.runs:,} runs; medians of {given.repeats}; load average {os.getloadavg()[0]:.1f}")
        cases = {"libraries alone": ["-c", LIBRARIES]} | {c: ["-m", "teamtape.cli", *c.split()] for c in COMMANDS}
        # The commands take turns, so that drift in the machine cancels out.
        rounds = [{name: timed(arguments) for name, arguments in cases.items()} for _ in range(given.repeats)]
        for name in cases:
            ratio = statistics.median(each[name] / each["libraries alone"] for each in rounds)
            print(f"{name:16} {common.spread([each[name] for each in rounds], 2)} s, {ratio:.1f} times the libraries")
        os.chdir(home)


if __name__ == "__main__":
    main()
