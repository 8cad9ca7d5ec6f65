"""`blame`, `optimize`, and going back to one step."""

import json
import shlex
from pathlib import Path

import pytest

from support import QUESTION

SLIP = {"input": "I have left Oslo. What is the weather in Lima?", "target": "foggy"}
PARTS = """
def right(run, target):
    return {"found": target in run.content, "brief": len(run.content) < 500}

def fix(step, row):
    return row["target"] if step.member == "weather-agent" else None

def shop(row):
    return {}
"""
NESTED = """
team:
  model: {type: scripted}
  protocol: sequential
  members:
    - {name: research, protocol: sequential, members: [{name: searcher}, {name: reader}]}
    - {name: writer}
    - {name: editor}
"""


@pytest.fixture
def command(teamtape, project):
    Path("one.jsonl").write_text(json.dumps(SLIP))
    Path("improving_parts.py").write_text(PARTS)
    return lambda line, code=0: teamtape(*shlex.split(line), code=code)


@pytest.mark.slow
def test_the_commands_that_init_prints_find_the_member_and_a_better_team(teamtape):
    lines = [shlex.split(line)[1:] for line in teamtape("init").err.splitlines() if line.startswith("  teamtape")]
    results = {words[0]: teamtape(*words, "--json") for words in lines}
    blamed, found = results["blame"].json, results["optimize"].json
    assert results["eval"].json["scores"]["contains"]["mean"] == pytest.approx(24 / 36)
    assert [item["member"] for item in blamed["items"]] == ["weather-agent"] * 12
    assert found["best"] == {"members.weather-agent.model": "careful", "members.population-agent.model": "stand-in"}
    assert found["confirmed"] and found["baseline"] == {}
    assert found["metrics"]["model_calls"] < found["grid"]["model_calls"] / 2
    assert "12/12" in results["blame"].err and "126/126" in results["optimize"].err
    assert "foggy" in teamtape("show", blamed["items"][8]["run_id"]).out
    teamtape("delete-eval", "trips-space", "--yes")
    teamtape("delete-eval", "trips-space", "--yes", code=2)


@pytest.mark.slow
def test_blame_takes_the_evaluations_protocol_and_goes_on_after_its_budget(command):
    assert "no evaluation yet" in command("blame", 2).err
    command("eval one.jsonl --protocol broadcast")
    assert not command("blame --model careful --budget max_model_calls=2 --json", 4).json["complete"]
    assert "weather-agent, at step 0" in command("blame one --model careful").out


@pytest.mark.slow
def test_blame_takes_the_users_code_again(command):
    own = "--scorer improving_parts:right"
    command(f"eval one.jsonl {own} --environment improving_parts:shop")
    assert "Pass --environment again" in command("blame", 2).err
    blame = "blame --environment improving_parts:shop"
    assert "--score: brief, found" in command(f"{blame} {own}", 2).err.replace("found, brief", "brief, found")
    assert "Name it with --scorer" in command(f"{blame} --score found", 2).err
    blame += f" {own} --score found"
    assert "add --model or --fix" in command(f"{blame} --samples 1").err
    assert command(f"{blame} --threshold 0 --json").json["items"] == []
    assert command(f"{blame} --fix improving_parts:fix --json").json["items"][0]["member"] == "weather-agent"
    for flags, problem in {
        "--fix improving_parts:fix --model careful": "not both",
        "--fix improving_parts:__name__": "--fix takes a function",
        "--model carful": "Did you mean 'careful'",
        "--threshold nan": "--threshold must be a number",
    }.items():
        assert problem in command(f"{blame} {flags}", 2).err
    Path("team.yaml").write_text(Path("team.yaml").read_text().replace("Answer from", "Reply from"))
    assert "pass --accept-changes" in command(blame, 2).err
    command(f"{blame} --accept-changes --samples 1")


@pytest.mark.slow
def test_blame_calls_a_tool_that_may_write_only_when_allowed(command):
    Path("tools.py").write_text(Path("tools.py").read_text().replace("idempotent=True", ""))
    command("eval one.jsonl")
    assert "add --allow-writes" in command("blame --model careful").err
    assert "weather-agent, at step 1" in command("blame --model careful --allow-writes").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("s.toml", 'members.weather-agent.model = ["careful"]'),
        ("s.toml", '[[candidates]]\n"members.weather-agent.model" = "careful"'),
        ("s.json", '[{"models.stand-in.script": "stand_in:careful_reply"}]'),
        ("s.yaml", "- {protocol.context: latest, protocol: broadcast, model: careful, limits.max_rounds: 2}"),
    ],
)
def test_each_form_of_a_space_overrides_the_file_and_resumes(command, file, text):
    Path(file).write_text(text)
    line = f"optimize team.yaml one.jsonl --space {file} --holdout 0 --json"
    assert not command(f"{line} --budget max_model_calls=1", 4).json["complete"]
    assert [(bool(each["settings"]), each["score"]) for each in command(line).json["trials"]] == [(True, 1), (False, 0)]


def test_a_faulty_space_is_refused_with_its_line(command):
    for text, problem in {
        "members.wether-agent.model: [careful]": "no member 'wether-agent'. Did you mean 'weather-agent'",
        "members.weather-agent.modle: [careful]": "Did you mean 'model'",
        "membres.weather-agent.model: [careful]": "Did you mean 'members'",
        "model: [carful]": "Did you mean 'careful'",
        "models.carful.id: [x]": "no model 'carful'",
        "model.temperature: [1]": "models.NAME.temperature",
        "limits.max_rounds: [many]": "a whole number",
        "reviewer: [nobody]": "nobody",
        "db: [other.db]": "share one db",
        "limits..x: [1]": "is not a path",
        "protocol: []": "one or more values",
        "- careful": "a candidate must be a mapping",
    }.items():
        Path("s.yaml").write_text(f"# A space.\n{text}")
        told = command("optimize one.jsonl --space s.yaml", 2).err
        assert told.startswith("Error: s.yaml, line 2: ") and problem in told, told
    Path("s.yaml").write_text("protocol: [coordinate]")
    assert "no candidate differs" in command("optimize one.jsonl --space s.yaml", 2).err
    for flags, problem in {
        "": "--holdout 0.25 leaves",
        "--holdout 1": "--holdout 1.0 must be",
        "--cost-weight -1": "--cost-weight -1.0 must be",
        "--input q": "Choose among them with --input",
    }.items():
        assert problem in command(f"optimize one.jsonl --space space.yaml {flags}", 2).err
    assert command("runs --evals --json").json == []


def test_rerun_takes_the_steps_that_show_prints(teamtape):
    Path("team.yaml").write_text(NESTED)
    teamtape("run", QUESTION, "--run-id", "first")
    shown = teamtape("show").out
    assert "reader  step 0/1" in shown and "editor  step 2" in shown

    def rerun(*flags):
        run = teamtape("rerun", "first", "--keep", "--json", *flags).json
        return run["metrics"]["model_calls"], run["content"]

    assert rerun("--member", "2")[0] == 1
    assert rerun("--correct", "2=Done.") == (0, "Done.")
    assert rerun("--member", "research/searcher")[0] == rerun("--member", "0/0")[0] > 0
    assert "It has: 0, 1, 2" in teamtape("rerun", "first", "--member", "7", code=2).err
