"""How good are `optimize` and `blame`, and what do they cost? Calls are counted by the server.

    python benchmarks/improve.py cascades FOLDER [--seeds 20]
    python benchmarks/improve.py pipeline [--seeds 5]
    python benchmarks/improve.py blame [--runs 200] [--noisy-records]

FOLDER holds gsm8k/model_solutions.jsonl and routellm/gsm8k_solutions.jsonl. It exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import math
import random
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import judge

import teamtape
from teamtape import Agent, Message, OpenAIChat, SqliteDb, Team, blame, evaluate, optimize
from teamtape.models import ModelReply, Usage
from teamtape.protocols import Ask, Finish
from teamtape.testing import ModelServer

PRICES = {
    "6b_finetuning": 0.1,
    "6b_verification": 0.2,
    "mixtral": 0.5,
    "175b_finetuning": 1,
    "175b_verification": 2,
    "gpt4": 10,
}
COST_WEIGHT = 0.02
SLIPS = (0.02, 0.07, 0.12)
"""How often each variant of a pipeline's stage spoils a row."""


def last_number(text):
    found = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(found[-1].replace(",", "")) if found else None


class Cascade:
    """Ask two members, and the third if their last numbers differ."""

    def decide(self, view):
        if not view.steps:
            return [Ask(name) for name in view.members[:2]]
        if len(view.steps) == 2 and len({last_number(step.output) for step in view.steps}) > 1:
            return [Ask(view.members[2])]
        return Finish(view.steps[-1])


def cascades(given, folder):
    files = [given.folder / "gsm8k" / "model_solutions.jsonl", given.folder / "routellm" / "gsm8k_solutions.jsonl"]
    first, second = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    recorded = {one["question"]: one | other for one, other in list(zip(first, second, strict=True))[:400]}
    rows = [{"input": question, "target": last_number(each["ground_truth"])} for question, each in recorded.items()]
    space = [
        {"models": [*pair, third]}
        for pair in itertools.combinations(PRICES, 2)
        for third in PRICES
        if third not in pair
    ]

    def is_right(run, target):
        return last_number(run.content) == target

    def in_full(models):
        """The objective and the calls of one cascade on every row, worked out without teamtape."""
        total = calls = 0
        for row in rows:
            said = [last_number(recorded[row["input"]][name]["solution"]) for name in models]
            asked = 2 if said[0] == said[1] else 3
            total += (said[asked - 1] == row["target"]) - COST_WEIGHT * sum(PRICES[name] for name in models[:asked])
            calls += asked
        return total / len(rows), calls

    async def replies(request):
        name = request.messages[0].content.split()[-1].removesuffix(".")
        text = recorded[request.messages[-1].content][name]["solution"]
        return ModelReply(message=Message.of("assistant", text), usage=Usage(input_tokens=1, output_tokens=1))

    grid = [in_full(each["models"]) for each in space]
    best, whole, gaps, spent = max(grid)[0], sum(calls for _, calls in grid), [], []
    with ModelServer(replies) as server:

        def build(models):
            members = [
                Agent(
                    name=name,
                    model=OpenAIChat(name, base_url=server.url, prices={"input": 0, "output": 1e6 * PRICES[name]}),
                )
                for name in models
            ]
            return Team(members, protocol=Cascade())

        for seed in range(given.seeds or 20):
            before, db = len(server.requests), SqliteDb(folder / f"{seed}.db")
            found = optimize(
                build,
                rows,
                name="s",
                db=db,
                scorer=is_right,
                space=space,
                cost_weight=COST_WEIGHT,
                seed=seed,
                concurrency=200,
            )
            gaps.append(best - in_full(found.best["models"])[0])
            spent.append(len(server.requests) - before)
            print(
                f"seed {seed}: {found.best['models']}, {gaps[-1]:.3f} below the best, {spent[-1]:,} calls", flush=True
            )
    print(f"calls: median {statistics.median(spent):,.0f}, most {max(spent):,}; the full grid takes {whole:,}")
    return [
        judge("share of seeds within 0.02", statistics.mean(gap <= 0.02 for gap in gaps), at_least=0.95),
        judge("most calls against the grid's", max(spent) / whole, 0.05),
        judge("most calls against each model once a row", max(spent) / (len(PRICES) * len(rows)), 1),
    ]


def pipeline(given, folder):
    rows, stages = [{"input": f"Case {number} ."} for number in range(400)], [f"stage{number}" for number in range(4)]

    async def replies(request):
        """Each answer names the variants behind it, so only candidates with the same start share a request."""
        stage, variant = re.findall(r"stage\d|variant\d", request.messages[0].content)
        text = request.messages[-1].content
        slips = (
            random.Random(f"{stage} {variant} {text.partition('Case ')[2].split()[0]}").random()
            < SLIPS[int(variant[-1])]
        )
        return f"{variant} {'0' if slips or text.endswith('0') else '1'}"

    def is_whole(run, target):
        return run.content.endswith("1")

    def chance(variants):
        return math.prod(1 - SLIPS[variant] for variant in variants)

    shares = []
    with ModelServer(replies) as server:

        def build(**variants):
            members = [Agent(name=stage, instructions=f"variant{variant}") for stage, variant in variants.items()]
            return Team(members, protocol="sequential", model=OpenAIChat("m", base_url=server.url))

        for seed in range(given.seeds or 5):
            before, db = len(server.requests), SqliteDb(folder / f"{seed}.db")
            space = dict.fromkeys(stages, (2, 1, 0))
            found = optimize(
                build,
                rows,
                name="s",
                db=db,
                scorer=is_whole,
                space=space,
                seed=seed,
                concurrency=200,
            )
            shares.append((len(server.requests) - before) / ((3 + 9 + 27 + 81) * len(rows)))
            print(
                f"seed {seed}: variants {[*found.best.values()]}, {len(server.requests) - before:,} calls", flush=True
            )
    return [judge("most calls against the grid's with perfect caching", max(shares), 0.33)]


def blaming(given, folder):
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from improving import planted

    single, several, calls, from_scratch = Counter(), Counter(), 0, 0
    for kind, steps in planted.STEPS.items():
        script = planted.Script()
        with ModelServer(script) as server:
            script.noise = 0.1 if given.noisy_records else 0
            team = planted.team_of(kind, OpenAIChat("m", base_url=server.url), SqliteDb(folder / f"{kind}.db"))
            rows = planted.rows_of(kind, given.runs // len(planted.STEPS))
            done = evaluate(team, rows, name=kind, id="id", scorers=[planted.is_good])
            script.planting, script.noise, before = False, 0.1, len(server.requests)
            report = blame(done)
            calls += len(server.requests) - before
        from_scratch += report.metrics.model_calls + report.metrics.reused.model_calls
        for item in report.items:
            row = rows[int(item.id)]
            erred = [step for who, turn, step in steps if (item.id, who.split("/")[-1], turn) in script.recorded_errors]
            (single if len(erred) == 1 else several).update(
                runs=1,
                planted_member=item.member == row["member"],
                planted_step=item.step == row["step"],
                other_faulty_step=item.step != row["step"] and item.step in erred,
                sound_step=item.member is not None and item.step not in erred,
                nobody=item.member is None,
            )
    print(f"one fault in the record: {dict(single)}\nseveral: {dict(several)}")
    both = single + several
    wrong = both["runs"]
    print(f"{calls:,} calls, or {calls / wrong:.0f} an item; the same probes from scratch take {from_scratch:,}")
    return [
        judge("the planted member", both["planted_member"] / wrong, at_least=0.9),
        judge("the planted step", both["planted_step"] / wrong, at_least=0.8),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cascades", "pipeline", "blame"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--noisy-records", action="store_true", help="other members err in the recorded runs too")
    parser.add_argument("--inline", action="store_true")
    given = parser.parse_args()
    if given.what == "cascades" and given.folder is None:
        parser.error("cascades needs the folder of recorded answers")
    teamtape.connect(inline=given.inline)
    with tempfile.TemporaryDirectory() as folder:
        met = {"cascades": cascades, "pipeline": pipeline, "blame": blaming}[given.what](given, Path(folder))
        teamtape.disconnect()
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
