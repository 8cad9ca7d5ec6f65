"""From launching Python to the first answer, beside a bare script that starts Ray and four actors."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

BARE = """
import ray
ray.init(address="local", include_dashboard=False, logging_level="ERROR")

@ray.remote(num_cpus=0)
class Actor:
    def ready(self):
        import openai

ray.get([actor.ready.remote() for actor in [Actor.remote() for _ in range(4)]])
print("done", flush=True)
"""
OURS = """
import sys, common
common.check(1, common.travel_team(sys.argv[1], "tape.db").run(common.question(1)).content)
print("done", flush=True)
"""
# Without this file in its home, a bare Ray asks the cloud metadata addresses where it is.
RAY_IS_LOCAL = ("ray_bootstrap_config.yaml", "provider: {type: local}")


def seconds_to_done(source, url, sources=()):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, RAY_IS_LOCAL[0]).write_text(RAY_IS_LOCAL[1])
        environment = os.environ | {
            "HOME": folder,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).resolve().parent), *sources]),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": "benchmark",
        }
        began = time.perf_counter()
        command = [sys.executable, "-c", source, url]
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
            if process.stdout.readline() != "done\n":
                sys.exit("The script failed.")
            return time.perf_counter() - began


def packages_of(checkout):
    return [str(checkout.resolve() / folder) for folder in ("runtime", "actors")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of teamtape, in place of the bare script")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    here = packages_of(Path(__file__).resolve().parents[1])
    theirs, ours = [], []
    with common.model_server() as url:
        for _ in range(options.rounds):
            other = (OURS, url, packages_of(options.against)) if options.against else (BARE, url)
            theirs.append(seconds_to_done(*other))
            ours.append(seconds_to_done(OURS, url, here))
    figures = f"{options.against or 'bare'} {common.spread(theirs, 2)}; teamtape {common.spread(ours, 2)}"
    print(f"seconds, median (range) of {options.rounds}: {figures}")
    common.judge("ratio", statistics.median(ours) / statistics.median(theirs), at_most=1.15 if options.against else 1.3)
