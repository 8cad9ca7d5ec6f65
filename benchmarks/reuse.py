"""What does a fully reused item cost? CPU over all processes, against a fresh one, and as the database grows.

    python benchmarks/reuse.py [--items 500] [--earlier 100] [--rounds 5] [--scripted]

The travel team makes six calls an item to an instant server, whose own CPU is left out. With --scripted its model is
a ScriptedModel in the actors, which costs next to nothing. It exits with 1 if a ratio is over its bound.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

from common import cpu_by_part, judge, model_server, question, spread, travel_team

from teamtape import evaluate
from teamtape.testing import ScriptedModel

NOISE = 1.05
"""Two measurements of the same thing differ by up to this much."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=500)
    parser.add_argument("--earlier", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scripted", action="store_true")
    given = parser.parse_args()
    rows, names = [{"input": question(number)} for number in range(given.items)], itertools.count()

    def cpu_an_item(team, reuse):
        before = cpu_by_part().total()
        done = evaluate(team, rows, name=f"e{next(names)}", reuse=reuse, concurrency=200, progress=False)
        assert (done.failed, done.metrics.model_calls) == (0, 0 if reuse else 6 * given.items)
        return 1000 * (cpu_by_part().total() - before) / given.items

    with model_server() as url, tempfile.TemporaryDirectory() as folder:

        def team_after(evaluations):
            team = travel_team(url, Path(folder, f"{next(names)}.db"))
            team.model = ScriptedModel() if given.scripted else team.model
            for number in range(evaluations):
                cpu_an_item(team, reuse=number > 0)
            return team

        full, found = team_after(given.earlier), {"fresh": [], "after one": [], "after many": []}
        for _ in range(given.rounds):
            found["fresh"].append(cpu_an_item(team := team_after(0), reuse=False))
            found["after one"].append(cpu_an_item(team, reuse=True))
            found["after many"].append(cpu_an_item(full, reuse=True))
    for name, values in found.items():
        print(f"{name}: {spread(values, 2)} ms of CPU an item")
    fresh, one, many = map(statistics.median, found.values())
    met = [
        judge("reused against fresh", one / fresh, 1),
        judge(f"after {given.earlier} against after one", many / one, NOISE),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
