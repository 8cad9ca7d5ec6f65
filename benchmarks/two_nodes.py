"""What the travel run costs on two Ray nodes with PostgreSQL, all on this machine: the figures to size a cluster by.

The nodes and the server are those of the tests, so this needs the `dev` extra and PostgreSQL's programs.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import common
from travel import measure, medians_of, summary_of

import teamtape

sys.path.append(str(Path(__file__).parents[1] / "tests"))

# Runs in all, runs in flight, and seconds a call.
LOADS = {"instant": (1000, 200, 0), "crowd": (10_000, 10_000, 2)}


async def one_round(db, runs, in_flight, latency):
    with common.model_server(latency) as url:
        team = common.travel_team(url, db, limits={"timeout_seconds": 3600})

        async def ask(question, session_id):
            return (await team.arun(question, session_id=session_id)).raise_for_status().content

        return await measure(ask, url, runs, in_flight)


def embedded_round(environment):
    script, runs = Path(__file__).with_name("travel.py"), LOADS["instant"][0]
    command = [sys.executable, script, "--only", "teamtape", "--loads", "instant", "--runs", str(runs)]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def main():
    from cluster.ray_cluster import HEAD, RayCluster
    from stores.postgres_server import PostgresServer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    common.allow_many_files()
    environment = dict(os.environ)
    with ExitStack() as stack:
        postgres, cluster = stack.enter_context(PostgresServer(fsync="on")), RayCluster()
        stack.callback(cluster.stop)
        # Ray's own patience with a busy node, in place of the tests' short one.
        cluster.environment = {name: value for name, value in cluster.environment.items() if "health" not in name}
        cluster.start()
        os.environ.update(cluster.environment)
        teamtape.connect(f"{HEAD}:{cluster.port}")
        stack.callback(teamtape.disconnect)
        for load in options.loads:
            rounds, embedded = [], []
            for _ in range(options.rounds):
                rounds.append(asyncio.run(one_round(postgres.db(), *LOADS[load])))
                embedded += [embedded_round(environment)] if load == "instant" else []
            print(f"{load}: {LOADS[load][1]} in flight, {LOADS[load][2]} s a call; median (range) of {len(rounds)}")
            print(" ", summary_of(rounds), flush=True)
            if embedded:
                print("  embedded:", summary_of(embedded))
                ratio = medians_of(rounds)["CPU ms a run"] / medians_of(embedded)["CPU ms a run"]
                common.judge("CPU a run, to embedded Ray's", ratio, at_most=1.6)


if __name__ == "__main__":
    main()
