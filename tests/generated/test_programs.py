import asyncio
import logging
import pprint
import re
import traceback
from collections import defaultdict

import pytest

from generated import program as p
from generated.features import quick_sample
from generated.generating import generate
from generated.model import expected
from generated.running import Runner

AT_ONCE = 16
MORE_INLINE = 45
"""Inline is cheaper, so all seeds below this join the quick sample there."""
FOUND_BY_THE_LONG_MODE = (64, 83, 141, 167, 169, 174, 177, 339, 352, 396, 402, 482)


@pytest.fixture
def seeds(request, runtime):
    first, count = request.config.getoption("--first-seed"), request.config.getoption("--programs")
    if count:
        return range(first, first + count)
    return sorted({*quick_sample(), *FOUND_BY_THE_LONG_MODE, *range(MORE_INLINE if runtime == "inline" else 0)})


@pytest.fixture
def logged(monkeypatch):
    """What is logged about each run. It is kept out of the test's report, since most of it is expected."""
    by_run = defaultdict(str)

    def keep(record):
        for run_id in re.findall(r"\d+-q\d+", record.getMessage()):
            by_run[run_id] += record.getMessage() + "\n"
        return record.levelno > logging.WARNING

    monkeypatch.setattr(logging.getLogger("teamtape"), "filters", [keep])
    return by_run.__getitem__


async def first_fault(program, runner):
    outcomes = runner.outcomes()
    for number, wanted in enumerate(expected(program)):
        try:
            got = await asyncio.wait_for(anext(outcomes), 120)
        except Exception:
            return f"Action {number} raised:\n{traceback.format_exc()}"
        if got != wanted:
            return f"Action {number}, {p.source(program.actions[number])}, differs in:\n{differences(wanted, got)}"
    return None


def differences(wanted, got):
    lines = []
    for name, right in vars(wanted).items():
        if (real := getattr(got, name)) != right:
            if name == "requests":
                right, real = [x for x in right if x not in real], [x for x in real if x not in right]
            lines += [f"{name}:", f"  model: {pprint.pformat(right, width=200, compact=True)}"]
            lines += [f"  real:  {pprint.pformat(real, width=200, compact=True)}"]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "runtime", ["inline", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])], indirect=True
)
async def test_invariant_12_generated_programs_agree_with_the_model_on_both_runtimes(
    runtime, seeds, db, tmp_path, logged
):
    waiting, faults = iter(seeds), {}

    async def work():
        for seed in waiting:
            program = generate(seed)
            if fault := await first_fault(program, Runner(program, db, tmp_path, logged)):
                faults[seed] = fault
                print(f"Seed {seed} differs.", flush=True)  # The long mode shows this at once.

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    if faults:
        smallest = sorted(faults, key=lambda seed: len(p.source(generate(seed))))[:3]
        reports = [
            f"Seed {seed}. {faults[seed]}\n\n{p.source(generate(seed))}\n\nTo repeat it:\n"
            f"pytest tests/generated -k 'agree and {runtime}' --first-seed {seed} --programs 1"
            for seed in smallest
        ]
        summary = f"{len(faults)} of {len(seeds)} programs differ from the model: {sorted(faults)[:100]}"
        pytest.fail("\n\n".join([summary, *reports]), pytrace=False)


async def test_a_members_runs_for_two_kept_answers_are_summarised_one_at_a_time(runtime, db, tmp_path, logged):
    replies = tuple(p.Reply((p.Call(p.Tool("echo"), amount),)) for amount in (1, 2))
    members = (p.Agent(name="a2", replies=replies, history=1), p.Function(name="f3"))
    actions = (
        p.Ask(session="s0", run="q0"),
        p.Rerun(session="s0", run="q1", source="q0", member="f3", keeps_source=True),
        p.Ask(session="s0", run="q2"),
    )
    top = p.Team(name="t1", protocol="broadcast", members=members, history=1)
    program = p.Program(seed=0, top=top, compacts=True, actions=actions)
    assert await first_fault(program, Runner(program, db, tmp_path, logged)) is None
