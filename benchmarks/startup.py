"""From launching Python to the first answer, beside a bare script that starts Ray and four actors."""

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


def seconds_to_done(source, url):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, RAY_IS_LOCAL[0]).write_text(RAY_IS_LOCAL[1])
        environment = os.environ | {
            "HOME": folder,
            "PYTHONPATH": str(Path(__file__).resolve().parent),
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


if __name__ == "__main__":
    with common.model_server() as url:
        bare, ours = zip(*((seconds_to_done(BARE, url), seconds_to_done(OURS, url)) for _ in range(5)), strict=True)
    print(f"seconds, median (range) of 5: bare {common.spread(bare, 2)}; teamtape {common.spread(ours, 2)}")
    common.judge("ratio", statistics.median(ours) / statistics.median(bare), at_most=1.3)
