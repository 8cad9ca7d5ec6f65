"""What the command advises works at a terminal."""

import re
import shlex
from pathlib import Path

import pytest

from support import QUESTION
from teamtape import Agent, ModelError, RunNotContinuableError
from teamtape.testing import ModelServer, ScriptedModel


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_an_error_from_an_actor_carries_its_advice_as_data(runtime):
    agent = Agent(model=ScriptedModel())
    with pytest.raises(RunNotContinuableError) as caught:
        agent.continue_run(agent.run("Hi"), continue_from=99)
    assert str(caught.value).startswith("continue_from=99 is out of range")
    assert caught.value.advice.at_terminal.startswith("--from 99 is out of range")


def test_the_users_own_words_are_not_reworded(teamtape, project):
    teamtape("run", QUESTION)
    assert "'fork=True'" in teamtape("rerun", "--member", "fork=True", code=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rerun", "--from", "99"], "--from 99 is out of range"),
        (["run", "Hi", "--limit", "max_cost=1"], "prices: {input"),
        (["regenerate", "Only the weather."], "Instructions go after -i."),
        (["eval", "questions.jsonl", "--input", "question"], "Choose among them with --input"),
        (["export", "-o", "-"], "not to stdout"),
        (["import", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_errors_name_flags(teamtape, project, words, message):
    edit("team.yaml", "    prices: {input: 1, output: 4}\n", "")
    teamtape("run", QUESTION)
    assert message in teamtape(*words, code=2).err


def test_an_evaluations_errors_name_flags(teamtape, project):
    def refusal(*words):
        return " ".join(teamtape(*words, code=2).err.split())

    Path("old.csv").write_bytes("input,target\nOù?,here\n".encode("cp1252"))
    Path("one.csv").write_text("input,target\nHow is Oslo?,snowy\n")
    assert "--encoding cp1252" in refusal("eval", "old.csv")
    assert "use --limit." in refusal("eval", "one.csv", "--budget", "max_rounds=2")
    teamtape("eval", "old.csv", "--encoding", "cp1252")
    teamtape("eval", "one.csv")
    assert "without --id," in refusal("compare")
    Path("steps.py").write_text("def echo(brief):\n    return brief.input\n")
    Path("bare.yaml").write_text("team: {protocol: sequential, members: steps:echo}")
    teamtape("eval", "bare.yaml", "one.csv", "--name", "bare")
    assert "Pass --model." in refusal("eval", "bare.yaml", "--regenerate", "bare", "--name", "again")
    edit("bare.yaml", "sequential", "broadcast, model: {type: scripted}")
    told = refusal("eval", "bare.yaml", "one.csv", "--name", "bare")
    assert "--reuse 'bare'" in told and "pass --accept-changes." in told


def test_the_graph_that_an_error_suggests_runs(teamtape):
    team = "team:\n  model: {type: scripted}\n  members: [{name: a}, {name: b}]\n  protocol: graph"
    Path("team.yaml").write_text(team)
    suggested = re.search(r"protocol: \{.*\}", teamtape("run", "Hi", code=2).err)[0]
    edit("team.yaml", "protocol: graph", suggested)
    teamtape("run", "Hi")


def test_the_next_command_goes_on_with_a_regenerations_model(teamtape, project):
    teamtape("run", QUESTION)
    with ModelServer([ModelError("No quota.", "fatal")] * 2) as server:
        edit("team.yaml", "http://127.0.0.1:8080/v1", server.url)
        following = teamtape("regenerate", "--model", "local", code=1).err.rpartition("Next: teamtape ")[2]
        server.script = ["Reworded."] * 2
        assert teamtape(*shlex.split(following)).out == "Reworded.\n"


def test_what_had_no_effect_is_said(teamtape, project):
    assert "stays at the team's 20" in teamtape("run", QUESTION, "--limit", "max_model_calls=30").err
    assert "nothing is done" in teamtape("resume").err
    told = teamtape("rerun", "-m", "weather-agent").err
    assert re.findall(r"reuses what (\S+) answered", told) == ["population-agent"]


def test_an_evaluation_says_how_to_reach_its_paused_runs(teamtape, project):
    edit("tools.py", "idempotent=True", "requires_confirmation=True")
    Path("one.jsonl").write_text('{"input": "How is Oslo?", "target": "snowy"}')
    told = teamtape("eval", "one.jsonl", code=1).err
    assert "teamtape runs --evals" in told and "teamtape approve RUN" in told
    teamtape("approve", teamtape("runs", "--evals", "--json").json[0]["run_id"])
    assert re.search(r"contains +1\.000\n", teamtape("eval", "one.jsonl").out)
