"""Each flag that no other test gives changes the outcome."""

import json
import os
import socket
import urllib.request
import webbrowser
from pathlib import Path

import pytest

from support import QUESTION
from teamtape import SqliteDb, Team, evaluate
from teamtape.evaluation import contains
from teamtape.viewer import serve

DESK = """
from pathlib import Path
from teamtape import Agent, ModelError, tool
from teamtape.testing import ScriptedModel

@tool(permission="vault")
def unlock() -> str:
    return "It is open."

@tool(requires_confirmation=True)
def refund() -> str:
    return "Refunded."

@tool(requires_confirmation=True)
def notify() -> str:
    return "Notified."

def describe(request):
    if Path("outage").exists():
        raise ModelError("Out of order.")
    return str(request.messages[-1].parts)

keeper = Agent(name="keeper", model=ScriptedModel(), tools=[unlock])
clerk = Agent(name="clerk", model=ScriptedModel(), tools=[refund, notify])
mirror = Agent(name="mirror", model=ScriptedModel(describe))
terse = ScriptedModel(["Terse."])
"""


@pytest.fixture
def desk(project):
    Path("flags_desk.py").write_text(DESK)
    Path("two.jsonl").write_text(
        "".join(f'{{"key": "{key}", "input": "Paris?", "target": "cloudy"}}\n' for key in "ab")
    )


def items(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_run_takes_a_user_an_image_and_a_permission(teamtape, desk):
    keeper, picture = ("--team", "flags_desk:keeper"), "http://127.0.0.1:1/picture.png"
    assert "It is open." not in teamtape("run", "Go", *keeper).out
    assert "It is open." in teamtape("run", "Go", *keeper, "--permission", "vault", "--user", "ana").out
    assert picture in teamtape("run", "flags_desk:mirror", "Look", "--image", picture).out
    assert [run["name"] for run in teamtape("runs", "--user", "ana", "--json").json] == ["keeper"]
    for listing in ("runs", "sessions"):
        assert [len(teamtape(listing, *most, "--json").json) for most in ([], ["-n", "2"])] == [3, 2]


def test_forks_take_instructions_limits_and_keep(teamtape, project):
    first = teamtape("run", QUESTION, "--session", "s", "--json").json["run_id"]
    assert "million" not in teamtape("rerun", first, "--from", "5", "-i", "Only the weather.", "--keep").out
    assert teamtape("show", first, "--json").json["status"] == "COMPLETED"
    teamtape("regenerate", first, "--limit", "max_model_calls=0", code=4)
    teamtape("rerun", first, "--limit", "max_model_calls=1", code=4)
    teamtape("resume", code=4)
    teamtape("resume", "--extend", "max_model_calls=20")
    assert teamtape("show", first, "--json").json["status"] == "REGENERATED"


def test_who_decides_and_why_is_recorded(teamtape, desk):
    os.environ["TEAMTAPE_TEAM"] = "flags_desk:clerk"
    refund, notify = teamtape("run", "Go", "--json", code=3).json["requirements"]
    still = teamtape("reject", "--only", refund["id"], "--by", "night-shift", "--json", code=3).json
    assert [each["id"] for each in still["requirements"]] == [notify["id"]]
    teamtape("approve", "--note", "Checked twice.")
    teamtape("export", "-o", "session.jsonl")
    assert all(text in Path("session.jsonl").read_text() for text in ("night-shift", "Checked twice."))


def test_eval_takes_ids_repeats_a_protocol_and_a_model(teamtape, desk):
    teamtape("eval", "two.jsonl", "--id", "key", "--repeats", "2", "--protocol", "sequential", "-o", "first.jsonl")
    found = [(item["id"], item["repeat"], item["metrics"]["model_calls"]) for item in items("first.jsonl")]
    assert found == [("a", 1, 4), ("a", 2, 4), ("b", 1, 4), ("b", 2, 4)]
    teamtape("eval", "--regenerate", "two", "--name", "again", "--model", "flags_desk:terse", "-o", "again.jsonl")
    assert {item["content"] for item in items("again.jsonl")} == {"Terse."}


def test_eval_takes_limits_concurrency_permissions_and_an_encoding(teamtape, desk):
    assert teamtape("eval", "two.jsonl", "--limit", "max_model_calls=1", "--json", code=1).json["failed"] == 2
    # Side by side, two items would share this budget and neither would finish.
    thrifty = ("--name", "thrifty", "--budget", "max_model_calls=7", "--concurrency", "1", "--json")
    assert teamtape("eval", "two.jsonl", *thrifty, code=4).json["failed"] == 1
    Path("old.csv").write_bytes("input,target\nOù?,open\n".encode("cp1252"))
    teamtape("eval", "flags_desk:keeper", "old.csv", "--encoding", "cp1252", "--permission", "vault", "-o", "old.jsonl")
    assert [(item["input"], item["content"]) for item in items("old.jsonl")] == [("Où?", "It is open.")]


def test_eval_retries_and_accepts_changes_only_when_told(teamtape, desk):
    Path("outage").touch()
    teamtape("eval", "flags_desk:mirror", "two.jsonl", code=1)
    Path("outage").unlink()
    teamtape("eval", "flags_desk:mirror", "two.jsonl", code=1)
    teamtape("eval", "flags_desk:mirror", "two.jsonl", "--retry-failed")
    teamtape("eval", "two.jsonl", "--name", "travel")
    Path("team.yaml").write_text(Path("team.yaml").read_text().replace("Answer from", "Reply from"))
    teamtape("eval", "two.jsonl", "--name", "travel", code=2)
    teamtape("eval", "two.jsonl", "--name", "travel", "--accept-changes")


def test_regenerating_says_when_it_cannot_score_as_its_source_did(teamtape, desk, inline):
    evaluate(Team.from_config("team.yaml"), "two.jsonl", name="strict", scorers=contains(ignore_case=False))
    teamtape("eval", "two.jsonl")
    assert "other settings for contains" in teamtape("eval", "--regenerate", "strict", "--name", "a").err
    assert "other settings" not in teamtape("eval", "--regenerate", "two", "--name", "b").err


@pytest.mark.parametrize("by_command", [True, False])
def test_the_viewer_opens_a_browser_at_its_port(teamtape, monkeypatch, by_command):
    def browse(url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            visits.append((url.split("/")[2], page.status))
        raise KeyboardInterrupt

    visits = []
    monkeypatch.setattr(webbrowser, "open", browse)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    teamtape("view", "--port", str(port), "--open") if by_command else serve(SqliteDb(), port, open_browser=True)
    assert visits == [(f"127.0.0.1:{port}", 200)]


def test_invariant_11_the_librarys_warnings_are_shown(teamtape, project):
    assert teamtape("run", QUESTION, "--table", "other", "--quiet").err == ""
    settings = Path("team.yaml").read_text().replace("db: teamtape.db", "db: own.db")
    Path("team.yaml").write_text(settings.replace("coordinate", "{name: broadcast, context: latest}"))
    first, second = teamtape("run", QUESTION, "--table", "other", "--quiet").err.splitlines()
    assert "not the team's db" in first and "context has no effect" in second
