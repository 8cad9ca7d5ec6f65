"""The teams behind the committed tapes. Running this file writes a tape of the present format, if there is none.

Until a format is released, a new kind of event joins it: delete its folder, and in tests/, run
`python -m release.stored_tapes`.
"""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import teamtape
from server.serving import Client, is_draining, running
from teamtape import Agent, Compaction, Limits, ModelError, RunContext, Sequential, SqliteDb, Team, evaluate, tool
from teamtape.schema.events import FORMAT_VERSION
from teamtape.server import create_app
from teamtape.testing import ScriptedModel, call

TAPES = Path(__file__).with_name("tapes")
QUESTION = "What's the weather and population of Paris?"
FORMAT_1_SESSIONS = ("travel", "forked", "refunds", "desk")
SESSIONS = (*FORMAT_1_SESSIONS, "chat", "office")
"""Format 1 has the first four."""
ROWS = [{"question": f"How is {city}?", "answer": city} for city in ("Paris", "Tokyo")]


def get_weather(city: str, run_context: RunContext) -> str:
    run_context.session_state["city"] = city
    return f"{city} is cloudy. 多云。"


def get_population(city: str) -> str:
    return f"{city} has 2.1 million people."


@tool(requires_confirmation=True)
def refund(order: int) -> str:
    return f"Refunded {order}."


def sign(run_output):
    run_output.content += " Regards."


def names_the_city(run, target):
    return target in run.content


def travel_team(db):
    members = [Agent(name="weather", tools=[get_weather]), Agent(name="population", tools=[get_population])]
    return Team(members, name="travel", model=ScriptedModel(), add_history_to_context=True, db=db)


def clerk(db):
    model = ScriptedModel([[call("refund", order=1), call("refund", order=2)], "Done."])
    return Agent(name="clerk", model=model, tools=[refund], post_hooks=[sign], db=db)


def desk(db):
    def reviewer(brief):
        return brief.round > 1

    model = ScriptedModel([ModelError("down", "invalid")], fallbacks=[ScriptedModel(["Draft."], id="spare")])
    members = [Agent(name="writer", model=model), reviewer]
    return Team(members, name="desk", reviewer="reviewer", protocol=Sequential(rework_to="writer"), db=db)


def reader(db):
    def scan(run_context: RunContext):
        run_context.report_usage(input_tokens=9, output_tokens=3, cached_tokens=4, reasoning_tokens=2, cost=0.5)
        return teamtape.File(content="Page two.", name="b.txt")

    return Agent(name="reader", model=ScriptedModel([call("scan"), "<think>Short.</think>Read."]), tools=[scan], db=db)


def chat(db):
    """It fills its context, and is sent a message while it answers a queued question."""
    sent = []

    async def script(request):
        if request.messages[-1].content == "Queued." and not sent:
            sent.append(await agent.asend("queued", "And this."))
        while request.messages[-1].content == "First." and await db.aget_run("queued") is None:
            await asyncio.sleep(0.01)
        return "Word. " * 100

    agent = Agent(name="chat", model=ScriptedModel(script), instructions=lambda: "Be kind.", db=db)
    agent.add_history_to_context, agent.compaction = True, Compaction(150, ScriptedModel(["A summary."]))
    agent.submit("First.", session_id="chat")
    agent.continue_run(agent.run("Queued.", session_id="chat", run_id="queued", if_busy="queue"), edit="Edited.")


def gone_back(db):
    """A member goes on with a message and redoes that, a leader is steered, and a queued question is interrupted."""

    async def script(request):
        if (said := request.messages[-1].content) == "Book.":
            await team.asend("booked", "By the window.")
        await asyncio.sleep(100 * (said == "Wait."))
        return "Done."

    def trim(run_input):
        run_input.input_content = run_input.input_content.strip()

    members = [Agent(name="booker", model=ScriptedModel(script))]
    team = Team(members, name="office", protocol="handoff", pre_hooks=[trim], add_history_to_context=True, db=db)
    team.continue_run(team.run("Book.", session_id="office", run_id="booked"), continue_from="last_user")
    for question, if_busy in ("Wait.", "queue"), (" Queued. ", "queue"), ("Now.", "interrupt"):
        last = team.submit(question, session_id="office", if_busy=if_busy)
    team.wait_run(last.run_id)
    travel = travel_team(db)
    travel.continue_run(travel.run(QUESTION, session_id="office"), rerun=0, additional_instructions="Be formal.")


def handed_over(db):
    """A server stops while its model writes, and the run is recovered."""
    app = create_app([agent := Agent(name="served", tools=[get_population], db=db)])

    async def script(request):
        while request.messages[-1].role == "user" and not is_draining(db, "served"):
            await asyncio.sleep(0.01)
        return await ScriptedModel().respond(request)

    agent.model = ScriptedModel(script)
    with running(app) as url, Client(url) as http:
        ids = {"run_id": "served", "session_id": "desk"}
        http.ok("POST", "/teams/served/runs", status=202, input=QUESTION, background=True, **ids)
    agent.recover()


def record(db):
    team = travel_team(db)
    first = team.run(QUESTION, session_id="travel", user_id="u1", run_id="first")
    team.continue_run(first, regenerate=True, input="Shorter.", new_run_id="regenerated")
    team.continue_run(first, rerun="weather", new_run_id="rerun")
    team.continue_run(first, regenerate=True, model=ScriptedModel([""]), new_run_id="failed")
    team.select_run("regenerated")
    team.fork_session("travel", new_session_id="forked")
    team.run("How is Tokyo?", session_id="travel", run_id="stopped", limits=Limits(max_model_calls=3))
    paused = clerk(db).run("Refund.", session_id="refunds", run_id="paused")
    paused.requirements[0].confirm(by="ops")
    clerk(db).continue_run(paused)
    settled = clerk(db).run("Refund again.", session_id="refunds")
    clerk(db).continue_run(settled, requirements=[each.reject(note="No.") for each in settled.requirements])
    desk(db).run("Write.", session_id="desk")
    reader(db).run("Read.", session_id="desk", files=[teamtape.File(content=b"%PDF-1.4", name="a.pdf")])
    chat(db)
    gone_back(db)
    handed_over(db)
    team.run(QUESTION, session_id="deleted")
    team.fork_session("deleted", new_session_id="survivor")
    db.delete_session("deleted")
    evaluate(team, ROWS, name="base", input="question", target="answer", scorers=[names_the_city])


if __name__ == "__main__":
    folder = TAPES / f"format{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    teamtape.connect(inline=True)
    record(db := SqliteDb(folder / "tape.db"))
    db.export_session("forked", folder / "export.jsonl")
    (folder / "sessions.jsonl").write_text("".join(db.get_session(name).model_dump_json() + "\n" for name in SESSIONS))
    teamtape.disconnect()
    with contextlib.closing(sqlite3.connect(db.db_file)) as connection:
        connection.execute("VACUUM")
