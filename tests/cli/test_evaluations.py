"""Listing, deleting and comparing evaluations, and gating a build on them."""

import json
import os
from pathlib import Path

import pytest

from evaluation.quiz import same, words
from teamtape import Agent, SqliteDb, evaluate
from teamtape.testing import ScriptedModel


@pytest.fixture
def store(teamtape, inline):
    """Stores an evaluation that is wrong about its first rows."""

    def make(name, wrong=0, rows=8, **options):
        def script(request):
            return "?" if int(word := request.messages[-1].content) < wrong else word

        agent = Agent(name="guesser", model=ScriptedModel(script), db=SqliteDb())
        evaluate(agent, words(*map(str, range(rows))), name=name, **{"scorers": [same]} | options)

    return make


def test_evaluations_are_listed_and_deleted(teamtape, store):
    assert "No evaluations" in teamtape("evals").err
    store("base", wrong=1, rows=2)
    store("odd\x1b[2J", rows=1)
    _, odd, base = (line.split() for line in teamtape("evals").out.splitlines())
    assert (odd[0], base[0], base[3:9]) == (r"odd\x1b[2J", "base", ["guesser", "2", "0", "0", "same", "0.500"])
    assert [(each["name"], each["complete"]) for each in teamtape("evals", "-n", "1", "--json").json] == [
        ("odd\x1b[2J", True)
    ]
    assert "Add --yes" in teamtape("delete-eval", "base", code=2).err
    assert "Did you mean 'base'" in teamtape("delete-eval", "bas", "--yes", code=2).err
    assert teamtape("delete-eval", "base", "--yes", "--json").json == {"name": "base", "deleted": True}
    assert len(teamtape("evals", "--json").json) == len(teamtape("runs", "--evals", "--json").json) == 1


def test_the_gate_fails_on_a_significant_drop_beyond_the_margin(teamtape, store):
    for name, wrong in {"base": 0, "near": 1, "bad": 6}.items():
        store(name, wrong)
    plain = teamtape("compare", "base", "bad", "--json").json
    assert list(plain) == ["first", "second", "differences", "spend", "notes"]
    assert "adjusted_p_value" not in plain["differences"]["same"]

    failed = teamtape("compare", "base", "bad", "--fail-if-worse", "--json", code=1)
    assert "Failed: bad scores 0.75 lower than base on same" in failed.err
    plain["differences"]["same"]["adjusted_p_value"] = 1 / 32
    assert failed.json == plain
    teamtape("compare", "base", "bad", "--fail-if-worse", "--margin", "0.74", code=1)
    assert "Passed" in teamtape("compare", "base", "bad", "--fail-if-worse", "--margin", "0.75").err
    assert "Warning" not in teamtape("compare", "bad", "base", "--fail-if-worse").err
    assert "may be chance" in teamtape("compare", "base", "near", "--fail-if-worse").err

    # Among two variants, the same drop is no longer significant.
    many = teamtape("compare", "base", "near", "bad", "--fail-if-worse", "--json")
    assert many.json["comparisons"]["bad"]["differences"]["same"]["adjusted_p_value"] == 2 / 32
    assert "Warning: bad scores 0.75 lower" in many.err
    assert teamtape("compare", "base", "near", "bad").out.startswith("evaluation  same")


def test_the_gate_does_not_pass_what_it_cannot_judge(teamtape, store):
    def fragile(run, target):
        return 1 / int(target)

    store("base")
    store("part", budget={"max_model_calls": 7}, concurrency=1)
    store("few", rows=5)
    store("bare", scorers=[])
    store("more", scorers=[same, fragile])
    for names, reason in {
        "base part": "part has yet to run 1 item",
        "part base": "part has yet to run 1 item",
        "base few": "base and few share 5 rows with the score same, and the gate needs 6",
        "base bare": "no row with the score same",
        "bare base": "bare has no scores",
        "more base": "more lacks the score fragile for 1 item",
    }.items():
        told = teamtape("compare", *names.split(), "--fail-if-worse", code=4).err
        assert reason in told and "Passed" not in told
    teamtape("compare", "more", "base", "--fail-if-worse", "--scorer", "same")
    teamtape("compare", "base", "more", "--fail-if-worse")

    for given, problem in {
        "base more --scorer sane": "Did you mean 'same'",
        "base more --margin 0.1": "--margin is for --fail-if-worse",
        "base more --fail-if-worse --margin nan": "0 or more",
        "base more more": "Give each once",
        "base base --fail-if-worse": "worse than itself",
        "--fail-if-worse": "needs the evaluations' names",
        "base": "takes two evaluations",
    }.items():
        assert problem in teamtape("compare", *given.split(), code=2).err


PARTS = """
from teamtape import Agent
from teamtape.testing import ScriptedModel

guest = Agent(name="guest", model=ScriptedModel(["Thanks, bye."]))

def insistent(row, messages):
    return "And Oslo?"

def broken(row):
    raise OSError("No shop today.")

class Shop:
    def __init__(self, row):
        self.city = row["input"]

    def outcome(self):
        return self.city
"""


@pytest.fixture
def run_eval(teamtape, project):
    Path("eval_parts.py").write_text(PARTS)
    Path("one.jsonl").write_text('{"input": "Tell me of Paris", "target": "cloudy"}\n')
    return lambda flags, code=0: teamtape("eval", "one.jsonl", "--json", "--name", *flags.split(), code=code)


@pytest.mark.slow
def test_eval_reuses_forces_and_trusts(run_eval):
    def spent(flags):
        metrics = run_eval(flags).json["metrics"]
        return metrics["model_calls"], metrics["tool_calls"]

    assert "without --offline" in run_eval("a --offline", code=4).err
    assert spent("a") == (6, 2)
    assert spent("b --reuse-all") == spent("c --reuse a --reuse b") == (0, 2)
    assert spent("d --reuse a --force weather-agent") == (2, 2)
    assert spent("e --reuse a --trust weather-agent --trust population-agent") == (0, 0)
    assert "not both" in run_eval("f --reuse a --reuse-all", code=2).err


def test_eval_offline_needs_no_key(run_eval, server):
    model = f"{{type: openai_chat, id: m, base_url: '{server.url}', api_key_env: EVAL_KEY}}"
    Path("team.yaml").write_text(f"team: {{name: desk, model: {model}, members: [{{name: writer}}]}}")
    os.environ["EVAL_KEY"] = "made-up"
    calls = run_eval("paid").json["metrics"]["model_calls"]
    del os.environ["EVAL_KEY"]
    assert run_eval("free --offline").json["metrics"]["reused"]["model_calls"] == calls == len(server.requests)


@pytest.mark.slow
def test_eval_takes_a_user_and_an_environment(teamtape, run_eval):
    run_eval("long --user eval_parts:insistent --max-turns 2 --environment eval_parts:Shop -o long.jsonl")
    item = json.loads(Path("long.jsonl").read_text())
    assert (len(item["earlier_run_ids"]), item["outcome"]) == (1, "Tell me of Paris")
    short = run_eval("short --user eval_parts:guest --stop-on bye").json
    assert (short["cut_off"], short["user_metrics"]["model_calls"]) == (0, 1)
    assert "whose --user failed go on" in run_eval("a --user eval_parts:broken", code=4).err
    assert "whose --environment failed go on" in run_eval("b --environment eval_parts:broken", code=4).err
    assert "Write module:name" in run_eval("c --user guest.yaml", code=2).err
    assert "Drop --max-turns" in teamtape("eval", "--regenerate", "long", "--max-turns", "1", code=2).err
