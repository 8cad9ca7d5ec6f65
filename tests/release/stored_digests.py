"""The teams behind the committed digests and half-done evaluations. The release of format 1 wrote both, by `record`.

Fingerprints cover these functions' code, so it must stay as it is.
"""

import contextlib
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel

import teamtape
from teamtape import (
    Agent,
    Hierarchical,
    OpenAIChat,
    Retry,
    RunContext,
    Sequential,
    SqliteDb,
    Team,
    Verdict,
    evaluate,
    tool,
)
from teamtape.evaluation import contains, exact_match, judge, number, regex
from teamtape.protocols import END, Ask, Context, Debate, Edge, Finish, Graph, Move
from teamtape.testing import ModelServer, ScriptedModel, call

FOLDER = Path(__file__).with_name("tapes") / "format1"
ROWS = [{"input": f"How is {city}?", "target": city} for city in ("Paris", "Tokyo", "Lima")]


class Report(BaseModel):
    text: str


@tool(idempotent=True, timeout=30)
def get_weather(city: str, run_context: RunContext, days: int = 1) -> str:
    """The weather in a city.

    Args:
        city: Its name.
    """
    run_context.session_state["city"] = city
    return f"{city} is cloudy."


def get_population(city: str) -> str:
    """The population of a city.

    Returns:
        A sentence.
    """
    return f"{city} is large."


def reviewer(brief):
    return Verdict(approved=brief.round > 1, feedback="Again.")


def passer(brief):
    return Move(name=brief.offers[0], arguments={"member_id": "weather"}) if brief.offers else "Passed."


def stamp(run_output, run_context: RunContext):
    run_context.session_state["kind"] = teamtape.RunStatus.completed.value


def script(request):
    return "Cloudy in Paris." if request.messages[-1].role == "tool" else call("get_weather", city="Paris")


class Both:
    def decide(self, view):
        return Finish(view.steps[-1]) if view.steps else [Ask(name) for name in view.members]


PROTOCOLS = {
    "coordinate": lambda: "coordinate",
    "sequential": lambda: Sequential(rework_to="weather", on_failure=Retry(2), context=Context("latest")),
    "hierarchical": lambda: Hierarchical(supervisor=Agent(name="boss", model=ScriptedModel([{"action": "abort"}]))),
    "route": lambda: "route",
    "broadcast": lambda: "broadcast",
    "tasks": lambda: "tasks",
    "handoff": lambda: "handoff",
    "graph": lambda: Graph([Edge("weather", "inner"), Edge("inner", END)], start="weather"),
    "debate": lambda: Debate(rounds=1),
    "custom": Both,
}


def team_of(name, db):
    weather = Agent(name="weather", role="Forecasts.", tools=[get_weather], model=ScriptedModel(script))
    inner = Team([passer], name="inner", protocol="sequential", output_schema=Report)
    reviewed = {"reviewer": "reviewer"} if name in ("coordinate", "sequential") else {}
    members = [weather, inner, *([reviewer] if reviewed else [])]
    options = {"instructions": ["Be brief."], "post_hooks": [stamp], "limits": {"max_model_calls": 20}}
    return Team(members, name=name, protocol=PROTOCOLS[name](), model=ScriptedModel(), db=db, **options, **reviewed)


def census(db):
    return Agent(name="census", model=ScriptedModel(), tools=[get_population], db=db)


def half_done(team, **options):
    return evaluate(team, ROWS, name=team.name, scorers=[contains()], concurrency=1, **options)


def digests(folder):
    """Every digest on a tape that has each kind of run, of fork and of scorer."""
    db = SqliteDb(folder / "digests.db")
    for name in PROTOCOLS:
        team = team_of(name, db)
        team.run("How is Paris?", run_id=name, images=["https://example.com/a.png"])
        evaluate(team, ROWS[:1], name=name)
    team = team_of("broadcast", db)
    forks = [
        {"regenerate": True, "additional_instructions": "Shorter."},
        {"rerun": "weather"},
        {"outputs": {"weather": "Sunny."}, "replace_original": False},
        {"continue_from": "last_user", "model": ScriptedModel(id="other")},
        {"continue_from": 2},
        {"input": "And Lima?"},
    ]
    for count, fork in enumerate(forks):
        team.continue_run(run_id="broadcast", new_run_id=f"fork{count}", **fork)
    scorers = [contains(), exact_match(), number(), regex("Paris"), judge(ScriptedModel(["GRADE: PASS"]))]
    evaluate(team, ROWS[:1], name="scorers", scorers=scorers)
    with ModelServer() as server:
        model = OpenAIChat("m", base_url=server.url, temperature=0.5, max_tokens=50, extra_body={"top_k": 3})
        evaluate(Agent(name="http", model=model, db=db), ROWS[:1], name="http")
        Agent(name="http", model=model, db=db).run("Hello.", run_id="http")
    teamtape.disconnect()
    found = {}
    with contextlib.closing(sqlite3.connect(db.db_file)) as connection:
        for name, setup, scorers in connection.execute("SELECT name, setup, scorers FROM teamtape_evaluations"):
            found[f"evaluation {name}"] = [json.loads(setup)["parts"], json.loads(scorers)]
    for run_id in [*PROTOCOLS, "http"]:
        db.export_session(db.get_run(run_id).session_id, export := folder / f"{run_id}.jsonl")
        events = [event for line in export.read_text().splitlines() for event in json.loads(line).get("events", ())]
        started = [event for event in events if event["t"] == "started"]
        found[run_id] = {
            "fingerprints": sorted({json.loads(event["definition"])["outline"]["fingerprint"] for event in started}),
            "calls": [event["turn"]["request"] for event in started if "turn" in event],
            "requests": sorted(event["request"] for event in events if event["t"] == "replied"),
            "keys": [
                each.idempotency_key
                for run in getattr(db.get_run(run_id), "member_responses", ())
                for each in run.tools
            ],
        }
    return found


def record():
    assert not (FOLDER / "digests.json").exists() and sys.version_info[:2] == (3, 11)
    teamtape.connect(inline=True)
    with tempfile.TemporaryDirectory() as scratch:
        (FOLDER / "digests.json").write_text(json.dumps(digests(Path(scratch)), indent=1) + "\n")
    teamtape.connect(inline=True)
    stored = SqliteDb(FOLDER / "evaluations.db")
    half_done(team_of("sequential", stored), budget={"max_model_calls": 8})
    half_done(census(stored), budget={"max_model_calls": 3})
    teamtape.disconnect()
    with contextlib.closing(sqlite3.connect(stored.db_file)) as connection:
        connection.execute("VACUUM")
