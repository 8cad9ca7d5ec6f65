"""What the viewer says a model was sent is what a server received."""

import json

from pydantic import BaseModel

from support import QUESTION, http_model, speaker, travel_team
from teamtape import Agent, Compaction, Hierarchical, Image, ModelError, Team, evaluate, load_evaluation
from teamtape.testing import ScriptedModel, call


def received(request):
    messages = [
        (
            message.role,
            message.content or None,
            [part.url for part in message.parts if isinstance(part, Image)],
            [(call.id, call.name, call.arguments) for call in message.tool_calls],
            message.tool_call_id,
        )
        for message in request.messages
    ]
    tools = [(tool.name, tool.description, sorted(tool.parameters["properties"])) for tool in request.tools]
    return messages, tools, request.tool_choice, sorted((request.output_schema or {}).get("properties", {}))


def displayed(step):
    request = step["request"]
    messages = [
        (each["role"], each["text"], each["images"], [tuple(call.values()) for call in each["calls"]], each["answers"])
        for each in request["messages"]
    ]
    tools = [(tool["name"], tool["description"], properties(tool["parameters"])) for tool in request["tools"]]
    return messages, tools, request["tool_choice"], properties(request["output_schema"])


def properties(schema):
    # A strict API is sent a stricter form of each schema, with the same properties.
    return sorted(json.loads(schema)["properties"]) if schema else []


def assert_shown_as_received(site, server, runs):
    paid = [step for run in runs for step in site.steps(run, "model") if not step["reused"]]
    assert sorted(map(displayed, paid), key=repr) == sorted(map(received, server.requests), key=repr)
    assert all(step["verified"] for step in paid if step["reply"])
    return paid


def test_with_history_and_every_way_of_going_back(site, server, db):
    team = travel_team(http_model(server), db, add_history_to_context=True, num_history_runs=2)
    team.members[0].add_history_to_context = True
    runs = [team.run(f"What about {city}?", session_id="s") for city in ("Paris", "Lyon", "北京", "Nice")]
    runs += [
        team.continue_run(runs[1], regenerate=True, additional_instructions="Shorter."),
        team.continue_run(runs[2], rerun="weather-agent"),
        team.continue_run(runs[2], outputs={"population-agent": "Many."}),
        team.continue_run(runs[3], continue_from="last_user", additional_instructions="In French."),
        team.continue_run(runs[3], input="And tomorrow?"),
        team.run("And Rome?", session_id=team.fork_session("s")),
    ]
    paid = assert_shown_as_received(site, server, runs)
    assert {step["history_turns"] for step in paid} == {0, 1, 2, 3}


def test_a_reused_call_shows_what_its_source_sent(site, server, db):
    team = travel_team(http_model(server), db, add_history_to_context=True)
    team.run("What about Lyon?", session_id="s")
    first = team.run(QUESTION, session_id="s")
    again = team.continue_run(first, regenerate=True)
    reused = [step for step in site.steps(again, "model") if step["reused"]]
    assert list(map(displayed, reused)) == list(map(displayed, site.steps(first, "model")[:5]))
    assert {step["source"] for step in reused} == {first.run_id}


def test_replies_that_an_evaluation_reused(site, db):
    options = {"input": "q", "scorers": {"any": lambda run, target: True}}
    base = evaluate(travel_team(ScriptedModel(), db), [{"q": QUESTION}], name="base", **options)
    changed = travel_team(ScriptedModel(), db)
    changed.members[0].instructions = "Be brief."
    evaluate(changed, [{"q": QUESTION}], name="other", reuse=base, **options)
    steps = site.steps(load_evaluation("other", db).items[0], "model")
    assert [step["member"] for step in steps if not step["reused"]] == ["weather-agent"] * 2
    assert [step["verified"] for step in steps] == [True] * 6


def test_with_a_supervisor_a_reviewer_and_a_schema(site, server, db):
    class Draft(BaseModel):
        title: str

    script = {
        "supervisor": [{"action": "delegate", "assignee": "writer", "task": "Write."}, {"action": "finish"}],
        "writer": ["Not JSON.", {"title": "Paris"}],
        "reviewer": [{"approved": True, "feedback": ""}],
    }
    server.script = lambda request: script[speaker(request)].pop(0)
    members = [Agent(name="writer", output_schema=Draft), Agent(name="reviewer")]
    model = http_model(server, structured_output="native")
    team = Team(members=members, reviewer="reviewer", protocol=Hierarchical(), model=model, db=db)
    run = team.run("Write.", images=[Image(url="data:image/png;base64,AAAA")]).raise_for_status()
    paid = assert_shown_as_received(site, server, [run])
    assert [(step["member"], step["outcome"]) for step in paid if step["error"]] == [("writer", "failed")]


def test_failed_attempts_and_dropped_history(site, server, db):
    agent = Agent(model=http_model(server), db=db, add_history_to_context=True)
    runs = [agent.run(f"Question {number}", session_id="s") for number in range(3)]
    server.script = lambda request: ModelError("Too long.", "context") if len(request.messages) > 4 else "Short."
    runs.append(agent.run("One more", session_id="s"))
    paid = assert_shown_as_received(site, server, runs)
    attempts = [(step["history_turns"], step["outcome"]) for step in paid[3:]]
    assert attempts == [(3, "failed"), (1, "done")]
    assert paid[-1]["dropped_turns"] == 2


def test_summaries_cuts_and_messages_in_a_team_without_a_leader(site, server, db):
    def fetch():
        return "x" * 9000

    async def script(request):
        if request.messages[-1].content.startswith("Turn 2"):
            await team.asend("r2", "And this.")
        return call("fetch") if request.messages[-1].content.startswith("Turn 4") else "Word. " * 80

    server.script = script
    members = [Agent(name="reader", tools=[fetch], add_history_to_context=True), Agent(name="writer")]
    options = {"add_history_to_context": True, "compaction": Compaction(1000), "db": db}
    team = Team(members, protocol="sequential", model=http_model(server), **options)
    runs = [team.run(f"Turn {number}", session_id="s", run_id=f"r{number}") for number in range(8)]
    runs.append(team.continue_run(runs[6], edit=[{"role": "user", "content": text} for text in ("One", "Two")]))
    paid = assert_shown_as_received(site, server, runs)
    assert any(step["cut_chars"] for step in paid) and any(run.steps[0].kind == "compact" for run in runs)
