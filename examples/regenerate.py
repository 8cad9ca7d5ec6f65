"""A travel team answers once, and then rewords its answer without asking its members again.

With OPENAI_API_KEY or OPENAI_BASE_URL set, a real model plays the team: gpt-5.4 over the Responses API, unless
--model or --api say otherwise. With neither, a scripted model does.
"""

import argparse
import asyncio
import os
import sys
import uuid

from teamtape import Agent, Model, OpenAIChat, OpenAIResponses, SqliteDb, Team, TeamtapeError, tool
from teamtape.testing import ScriptedModel, call

QUESTION = "What's the weather and population of Paris?"
STEERING = "This time, only mention weather. Skip population."
WEATHER = {"paris": "cloudy and 12°C", "tokyo": "sunny and 19°C", "lagos": "humid and 31°C"}
POPULATION = {"paris": "2.1 million", "tokyo": "14 million", "lagos": "16 million"}


@tool(idempotent=True)
def get_weather(city: str) -> str:
    """The current weather in a city."""
    found = WEATHER.get(city.strip().lower())
    return f"{city} is {found}." if found else f"No weather is known for {city}."


@tool(idempotent=True)
def get_population(city: str) -> str:
    """The population of a city."""
    found = POPULATION.get(city.strip().lower())
    return f"{city} has {found} people." if found else f"No population is known for {city}."


def script(request):
    """Plays leader and members: use the tools, and then report what they said."""
    results = [message.content for message in request.messages if message.role == "tool"]
    if results:
        return results[0] if request.messages[-1].content == STEERING else " ".join(results)
    if request.tools[0].name != "delegate_task_to_member":
        return call(request.tools[0].name, city="Paris")
    return [
        call("delegate_task_to_member", member_id="weather-agent", task="Get the weather in Paris."),
        call("delegate_task_to_member", member_id="population-agent", task="Get the population of Paris."),
    ]


def choose_model(options: argparse.Namespace) -> Model:
    if os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"):
        print(f"Using {options.model} over the {options.api} API.\n")
        return (OpenAIChat if options.api == "chat" else OpenAIResponses)(id=options.model)
    print("Neither OPENAI_API_KEY nor OPENAI_BASE_URL is set, so a scripted model plays the team.\n")
    return ScriptedModel(script)


async def main(options: argparse.Namespace) -> None:
    team = Team(
        name="travel-team",
        model=choose_model(options),
        members=[
            Agent(name="weather-agent", role="Answers weather questions.", tools=[get_weather]),
            Agent(name="population-agent", role="Answers population questions.", tools=[get_population]),
        ],
        instructions="Delegate to the members, and sum up their answers in one sentence.",
        db=SqliteDb(session_table="team_demo", db_file=options.db),
    )
    session_id = f"demo-{uuid.uuid4().hex[:8]}"

    print(f"1. Run: {QUESTION}")
    first = (await team.arun(QUESTION, session_id=session_id)).raise_for_status()
    print(f"   {first.content}\n   model calls: {first.metrics.model_calls}\n")

    print(f"2. Regenerate: {STEERING}")
    again = (await team.acontinue_run(first, regenerate=True, additional_instructions=STEERING)).raise_for_status()
    print(f"   {again.content}")
    print(f"   model calls: {again.metrics.model_calls}, reused: {again.metrics.reused.model_calls}\n")

    print(f"3. The session, read back from {options.db}")
    for run in team.db.get_session(session_id).runs:
        indent = "     " if run.parent_run_id else "   "
        lineage = f"  from {run.regenerated_from[:8]}" if run.regenerated_from else f"  {run.run_id[:8]}"
        print(f"{indent + run.name:<24}{run.status.name:<12}{'' if run.parent_run_id else lineage}".rstrip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt-5.4")
    parser.add_argument("--api", choices=["responses", "chat"], default="responses")
    parser.add_argument("--db", default="tmp/travel.db")
    try:
        asyncio.run(main(parser.parse_args()))
    except TeamtapeError as error:
        sys.exit(str(error))
