"""An outside optimiser gets the tape's saving."""

import re
import runpy

import pytest

from support import ROOT, run_example
from teamtape import OpenAIChat
from teamtape.testing import ModelServer


@pytest.mark.slow
def test_gepa_improves_a_members_instructions_for_fewer_calls(inline, capsys, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "tune_prompts.py"))
    with ModelServer(example["task_model"]) as server:
        example["main"](OpenAIChat("m", base_url=server.url))
    best, scores, calls = capsys.readouterr().out.splitlines()
    assert all(rule in best for rule in example["RULES"].values())
    assert "0.25 before, 1.00 after" in scores
    paid, from_scratch = map(int, re.findall(r"\d+", calls))
    assert paid == len(server.requests) < from_scratch * 2 / 3
    asked = [str(body["messages"]) for body in server.bodies]
    assert sum("You are reader" in each for each in set(asked)) == sum("You are reader" in each for each in asked) == 16

    alone = run_example("tune_prompts.py", folder=tmp_path)
    assert (alone.returncode, alone.stderr, alone.stdout.splitlines()) == (0, "", [best, scores, calls])
