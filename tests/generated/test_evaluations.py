"""A generated program's first question as an evaluation's row: run fresh, reused, offline and replayed."""

import logging
from dataclasses import replace

import pytest

from generated import behaviour, program as p
from generated.building import build, dependency, read_log
from generated.generating import generate
from generated.model import expected
from teamtape import aevaluate
from teamtape.testing import areplay


@pytest.mark.parametrize(
    ("runtime", "seeds"),
    [
        ("inline", range(4)),
        pytest.param("inline", range(4, 60), marks=pytest.mark.slow),
        pytest.param("ray", range(60, 72), marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
    indirect=["runtime"],
)
async def test_invariant_14_a_reused_item_does_all_that_a_fresh_one_does_but_call_models(
    runtime, seeds, db, tmp_path, caplog
):
    caplog.set_level(logging.ERROR, "teamtape")
    for seed in seeds:
        first = (program := generate(seed)).actions[0]
        ask = p.Ask(session=first.session, run=first.run, state=first.state, permitted=first.permitted)
        program, log = replace(program, attaches=None, actions=(ask,)), tmp_path / f"{seed}.jsonl"
        [wanted], given = expected(program), {"tenant": dependency(program, f"#tenant.{ask.session}")}
        rows = [{"input": f"#{ask.run}" + behaviour.FILLER * program.compacts, "state": ask.state}]
        options = {
            "session_state": "state",
            "dependencies": lambda row, given=given: given,
            "permissions": [behaviour.PERMISSION] * ask.permitted,
        }
        seen = []
        for name, more in {
            "fresh": {},
            "offline": {"offline": True, "reuse": f"{seed}-fresh"},
            "environment": {"reuse": f"{seed}-offline", "environment": dict},
        }.items():
            log.write_text("")
            done = await aevaluate(build(program, db, str(log)), rows, name=f"{seed}-{name}", **options, **more)
            run, entries = await db.aget_run(done.items[0].run_id), sorted(read_log(log))
            tools = [tuple(entry[1:]) for entry in entries if entry[0] == "tool"]
            assert (run.status.value, tools) == (wanted.status, wanted.tools_run), (
                f"Seed {seed}, {name}: {done.items[0].error}"
            )
            assert name != "offline" or not run.metrics.model_calls, f"Seed {seed}"
            answered = run.metrics.input_tokens if name == "fresh" else run.metrics.reused.input_tokens
            seen.append((run.content, run.session_state, answered))
        assert seen == seen[:1] * 3, f"Seed {seed}"
        log.write_text("")
        fresh = await db.aget_run((await db.aget_runs(limit=3))[-1].run_id)
        replayed = await areplay(build(program, db, str(log)), fresh, dependencies=given)
        assert replayed.session_state == fresh.session_state, f"Seed {seed}"
