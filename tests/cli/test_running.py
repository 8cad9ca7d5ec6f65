"""The commands that run a team."""

import io
import os
from pathlib import Path

import pytest

from support import QUESTION
from teamtape import ModelError
from teamtape.testing import ModelServer

WEATHER, POPULATION = "The weather in Paris is cloudy.", "The population of Paris is 2.1 million."
STEPS = """
from pathlib import Path

def read(brief):
    return Path("notes.txt").read_text()

def guard(run_input):
    Path("notes.txt").stat()
"""
SHOP = """
from pathlib import Path
from teamtape import Agent, tool
from teamtape.testing import ScriptedModel

print("Loading the shop.")

def done(what):
    print("Working.")
    with Path("effects").open("a") as file:
        file.write(what + "\\n")
    return what

@tool(requires_confirmation=True)
def refund(city: str) -> str:
    return done(f"refunded {city}")

@tool(requires_confirmation=True)
def notify(city: str) -> str:
    return done(f"notified {city}")

def clerk():
    return Agent(name="clerk", model=ScriptedModel(), tools=[refund, notify])
"""


@pytest.fixture
def shop(teamtape):
    Path("shop.py").write_text(SHOP)
    os.environ["TEAMTAPE_TEAM"] = "shop:clerk"
    return lambda: sorted(Path("effects").read_text().splitlines()) if Path("effects").exists() else []


def test_the_answer_is_alone_on_stdout(teamtape, project):
    ran = teamtape("run", QUESTION)
    assert ran.out == f"{WEATHER} {POPULATION}\n"
    assert "weather-agent calls get_weather(city='Paris')" in ran.err and "6 model calls" in ran.err
    assert teamtape("run", "team.yaml", QUESTION, "--quiet").err == ""


def test_regenerating_costs_one_call(teamtape, project):
    first = teamtape("run", QUESTION, "--json").json
    again = teamtape("regenerate", "-i", "Only mention the weather.", "--json").json
    assert (again["content"], again["regenerated_from"]) == (WEATHER, first["run_id"])
    assert (again["metrics"]["model_calls"], again["metrics"]["reused"]["model_calls"]) == (1, 5)
    teamtape("regenerate", "--keep")
    assert [run["status"] for run in teamtape("runs", "--json").json] == ["COMPLETED", "COMPLETED", "REGENERATED"]


def test_regenerating_with_a_model_whose_key_is_in_dotenv(teamtape, project):
    teamtape("run", QUESTION)
    with ModelServer(["Bonjour."], api_key="sk-from-dotenv") as server:
        file = Path("team.yaml")
        text = file.read_text().replace("http://127.0.0.1:8080/v1", server.url)
        file.write_text(text.replace('api_key: ""', "api_key_env: MY_KEY"))
        assert "MY_KEY, which is not set" in teamtape("regenerate", "--model", "local", code=2).err
        Path(".env").write_text("MY_KEY=sk-from-dotenv\r\n", encoding="utf-16")
        assert teamtape("regenerate", "--model", "local").out == "Bonjour.\n"


def test_a_failed_regeneration_goes_on_with_its_model(teamtape, project):
    teamtape("run", QUESTION)
    with ModelServer([ModelError("No quota.", "fatal")]) as server:
        file = Path("team.yaml")
        file.write_text(file.read_text().replace("http://127.0.0.1:8080/v1", server.url))
        teamtape("regenerate", "--model", "local", code=1)
        server.script = ["Bonjour."]
        assert "--model" in teamtape("resume", code=2).err
        assert teamtape("resume", "--model", "local").out == "Bonjour.\n"


def test_rerunning_pays_for_what_changes(teamtape, project):
    teamtape("run", QUESTION)
    reruns = [["-m", "weather-agent"], ["--correct", "weather-agent=Hail."], ["--from", "2"], []]
    runs = [teamtape("rerun", *words, "--json").json for words in reruns]
    assert [run["metrics"]["model_calls"] for run in runs] == [3, 1, 6, 6]
    assert runs[1]["content"] == f"Hail. {POPULATION}"


def test_a_stopped_run_goes_on_as_it_advises(teamtape, project):
    stopped = teamtape("run", QUESTION, "--limit", "max_model_calls=5", code=4)
    assert stopped.out == ""
    advice = stopped.err.rpartition("Next: teamtape ")[2].replace("=N", "=6").split()
    assert teamtape(*advice, "--json").json["metrics"]["model_calls"] == 6
    assert teamtape("resume", "--all", "--json").json == []


def test_a_failed_run_exits_with_1_and_can_be_resumed(teamtape):
    Path("steps.py").write_text(STEPS)
    Path("team.yaml").write_text("team: {protocol: sequential, members: [steps:read], pre_hooks: steps:guard}")
    failed = teamtape("run", "Go.", code=1)
    assert failed.out == "" and "notes.txt" in failed.err
    Path("notes.txt").write_text("Found.")
    assert teamtape("resume").out == "Found.\n"


def test_approving_and_rejecting_one_call_at_a_time(teamtape, shop):
    paused = teamtape("run", "An order from Rome", "--json", code=3)
    refund, _ = paused.json["requirements"]
    assert f"[{refund['id'][:8]}] clerk waits for approval of refund(city='Rome')" in paused.err
    assert shop() == []
    still = teamtape("approve", "--only", refund["id"][:8], "--by", "ana", "--json", code=3).json
    assert [each["tool_name"] for each in still["requirements"]] == ["notify"]
    assert "Not today" in teamtape("reject", "--note", "Not today").out
    assert shop() == ["refunded Rome"]
    assert "[confirmed by ana]" in teamtape("show").out
    assert teamtape("show", "--json").json["status"] == "COMPLETED"


def test_approving_twice_does_not_reach_an_older_run(teamtape, shop):
    older = teamtape("run", "An order from Rome", "--json", code=3).json["run_id"]
    teamtape("run", "An order from Oslo", code=3)
    teamtape("approve")
    assert "runs --status paused" in teamtape("approve", code=2).err
    assert shop() == ["notified Oslo", "refunded Oslo"]
    assert [run["run_id"] for run in teamtape("runs", "--status", "PAUSED", "--json").json] == [older]


def test_approving_with_other_arguments(teamtape, shop):
    refund, _ = teamtape("run", "An order from Rome", "--json", code=3).json["requirements"]
    assert "several are waiting" in teamtape("approve", "--args", "{}", code=2).err
    assert "JSON object" in teamtape("approve", "--only", refund["id"], "--args", "Oslo", code=2).err
    teamtape("approve", "--only", refund["id"], "--args", '{"city": "Oslo"}', code=3)
    assert shop() == ["refunded Oslo"]


def test_giving_a_result_runs_no_tool(teamtape, shop):
    refund, _ = teamtape("run", "An order from Rome", "--json", code=3).json["requirements"]
    assert "several are waiting" in teamtape("approve", "--result", "By hand.", code=2).err
    teamtape("approve", "--only", refund["id"], "--result", "By hand.", code=3)
    assert teamtape("approve").out == "By hand. notified Rome\n"
    assert shop() == ["notified Rome"]


def test_a_cancelled_run_goes_on_only_as_a_fork(teamtape, shop):
    teamtape("run", "An order from Rome", code=3)
    assert [teamtape("cancel", "--json").json["cancelled"] for _ in range(2)] == [True, False]
    assert "--fork" in teamtape("resume", code=2).err
    teamtape("resume", "--fork", code=3)
    assert shop() == []


def piped(content, locale="utf-8"):
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO(content)), locale, "surrogateescape")


@pytest.mark.parametrize(
    ("saved", "locale"), [("utf-8-sig", "cp1252"), ("utf-16", "utf-8"), ("utf-8", "ascii"), ("cp1252", "cp1252")]
)
def test_a_question_is_read_from_stdin_as_any_editor_saves_it(teamtape, project, monkeypatch, saved, locale):
    monkeypatch.setattr("sys.stdin", piped("And in Zürich?\r\nBe brief.\r\n".encode(saved), locale))
    assert teamtape("run", "-", "--json").json["input"] == "And in Zürich?\nBe brief."


def test_a_session_is_joined_by_its_printed_id_and_not_by_any_prefix(teamtape, project, monkeypatch):
    session = teamtape("run", QUESTION, "--json").json["session_id"]
    monkeypatch.setattr("sys.stdin", piped(b"And in Oslo?\n"))
    second = teamtape("run", "-", "-s", session[:8], "--json").json
    assert (second["session_id"], second["turn"], second["input"]) == (session, 2, "And in Oslo?")
    assert [teamtape("run", QUESTION, "-s", id, "--json").json["turn"] for id in ("s10", "s1")] == [1, 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "There is no question"),
        (["run", "team.yaml"], "There is no question"),
        (["run", "What", "is", "this?"], "Put the question in quotes"),
        (["run", "Hi", "--team", "travel"], "names no team"),
        (["run", "Hi", "--team", "tools:CITIES"], "is a dict, not a Team"),
        (["run", "Hi", "--limit", "max_cals=1"], "Did you mean"),
        (["run", "Hi", "--limit", "5"], "takes NAME=VALUE"),
        (["run", "Hi", "--protocol", "debate"], "allowed_protocols"),
        (["regenerate"], "has no run of travel-team yet"),
        (["show", "abc"], "starts with 'abc'"),
        (["eval", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["eval", "questions.jsonl", "--scorer", "contain"], "Did you mean 'contains'"),
        (["eval", "questions.jsonl", "-i", "Be brief."], "are for --regenerate"),
        (["eval", "questions.jsonl", "-o", "questions.jsonl"], "does not exist yet"),
        (["compare"], "None is stored yet"),
        (["init"], "nothing was written"),
        (["rum"], "No such command"),
    ],
)
def test_mistakes_exit_with_2_and_store_nothing(teamtape, project, words, message):
    refused = teamtape(*words, code=2)
    assert message in refused.err and "Traceback" not in refused.err
    assert refused.out == "" and not Path("teamtape.db").exists()


def test_without_a_team_it_says_how_to_get_one(teamtape):
    assert "teamtape init" in teamtape("run", "Hi", code=2).err


def test_the_hint_for_an_external_tool_works_as_shown(teamtape):
    Path("outside.py").write_text(
        "from teamtape import Agent, tool\n"
        "from teamtape.testing import ScriptedModel\n"
        "@tool(external_execution=True)\n"
        "def weigh(parcel: str) -> str: ...\n"
        "team = Agent(model=ScriptedModel(), tools=[weigh])\n"
    )
    hint = teamtape("run", "A parcel", "--team", "outside:team", code=3).err.partition("Next: teamtape ")[2]
    assert teamtape(*hint.partition(" or ")[0].split()).out == "TEXT\n"
