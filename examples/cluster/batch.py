"""A batch of runs. The same script works on embedded Ray, against RAY_ADDRESS, and as a Ray job.

python batch.py
RAY_ADDRESS=head:6379 python batch.py
ray job submit --address http://head:8265 --working-dir . -- python batch.py

With DATABASE_URL set it uses PostgreSQL, and with OPENAI_API_KEY or OPENAI_BASE_URL a real model.
"""

import argparse
import asyncio
import itertools
import os
import uuid

from cities import CITIES, get_population, get_weather

import teamtape
from teamtape import Agent, OpenAIResponses, PostgresDb, RunStatus, SqliteDb, Team
from teamtape.testing import ScriptedModel


def build_team(db_file: str) -> Team:
    has_model = os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL")
    if not has_model:
        print("Neither OPENAI_API_KEY nor OPENAI_BASE_URL is set, so a scripted model answers.")
    url = os.environ.get("DATABASE_URL")
    return Team(
        name="travel-team",
        model=OpenAIResponses(id=os.environ.get("OPENAI_MODEL", "gpt-5.4")) if has_model else ScriptedModel(),
        members=[
            Agent(name="weather-agent", role="Answers weather questions.", tools=[get_weather]),
            Agent(name="population-agent", role="Answers population questions.", tools=[get_population]),
        ],
        db=PostgresDb(url) if url else SqliteDb(db_file),
    )


async def main() -> int:
    parser = argparse.ArgumentParser(description="Ask the travel team many questions at once.")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--db", default="tmp/batch.db", help="the SQLite file, if DATABASE_URL is not set")
    parser.add_argument("--name", default=uuid.uuid4().hex[:8], help="give the same name to finish an earlier batch")
    arguments = parser.parse_args()
    team = build_team(arguments.db)

    async def ask(number: int, city: str) -> teamtape.TeamRunOutput:
        # A run id is an idempotency key, so a second launch pays only for what the first left undone.
        run_id = f"{arguments.name}-{number}"
        return await team.arun(f"What's the weather and population of {city}?", session_id=run_id, run_id=run_id)

    runs = await asyncio.gather(*map(ask, range(arguments.runs), itertools.cycle(CITIES)))
    for run in runs[: len(CITIES)]:
        print(run.content or run.error)
    completed = sum(run.status is RunStatus.completed for run in runs)
    print(f"{completed} of {len(runs)} runs completed, on {len(teamtape.actor_processes())} actors.")
    return 0 if completed == len(runs) else 1


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
