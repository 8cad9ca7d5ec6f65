"""A long chat within a small context, and messages sent into runs at random moments."""

import argparse
import asyncio
import random
import re
import tempfile
from collections import Counter

import common

import teamtape
from teamtape import Agent, Compaction, ModelError, OpenAIChat, SqliteDb, Team
from teamtape.testing import ModelServer, call

CONTEXT_TOKENS = 8000
FILLER = " and so on" * 40
FACT = "My booking is B-5520."


def text_of(request):
    return "\n".join(message.content or "" for message in request.messages)


def chatting(request):
    if len(text := text_of(request)) // 4 > CONTEXT_TOKENS:
        return ModelError("The request is longer than the context.", "context")
    if text.startswith("Summarise"):
        return f"They talked. {FACT * (FACT in text)}{FILLER}"
    return f"I see{FILLER}"


def actors_cpu():
    """The model server runs in the driver."""
    parts = common.cpu_by_part()
    return parts.total() - parts["driver"]


def chat(server, db, turns, how):
    server.script, model = chatting, OpenAIChat("m", base_url=server.url)
    options = {"add_history_to_context": True, "compaction": Compaction(6000), "db": db}
    members = [Agent(name="front", model=model), Agent(name="billing", model=model)]
    talker = Team(members, protocol="handoff", **options) if how == "handoff" else Agent(model=model, **options)
    run, cpu, refused = talker.run(FACT), [], 0
    calls = run.metrics.model_calls
    for turn in range(1, turns):
        if turn % (turns // 10) == 0:
            cpu.append(actors_cpu())
        refused += sum(len(text_of(request)) // 4 > CONTEXT_TOKENS for request in server.requests)
        server.requests.clear()
        text = f"Turn {turn}{FILLER}"
        run = (
            talker.continue_run(run, input=text) if how == "follow-ups" else talker.run(text, session_id=run.session_id)
        )
        calls += run.raise_for_status().metrics.model_calls
    first, last = cpu[1] - cpu[0], actors_cpu() - cpu[-1]
    print(f"{how}: {turns} turns; the actors' CPU a turn is {10_000 * first / turns:.0f} ms in the second tenth")
    common.judge("  refused requests", refused, at_most=0)
    common.judge("  calls a turn", calls / turns, at_most=1.2)
    common.judge("  CPU, last tenth to second", last / first, at_most=1.25)
    common.judge("  the first turn's fact is in the last request", FACT in text_of(server.requests[-1]), at_least=1)


async def answering(request):
    """Whoever answers names every message that it was shown."""
    await asyncio.sleep(0.02)
    has_results = any(message.role == "tool" for message in request.messages)
    if request.tools and not has_results and not text_of(request).startswith("You are b"):
        return call(request.tools[0].name, member_id="b", task="Go on.")
    said = "\n".join(message.content for message in request.messages if message.role == "user")
    return " ".join(["Saw", *(f"seen-{number}" for number in re.findall(r"note-(\d+)", said))])


async def sends(server, db, count):
    server.script, chance, outcomes = answering, random.Random(0), Counter()
    model = OpenAIChat("m", base_url=server.url)
    teams = [
        Team([Agent(name="a"), Agent(name="b")], protocol=name, model=model, db=db)
        for name in ("coordinate", "sequential", "route", "broadcast", "handoff")
    ]

    async def one(team, numbers):
        async def send(number):
            await asyncio.sleep(chance.random() * 2 * usual[team])
            return await team.asend(run.run_id, f"note-{number}", session_id=run.session_id)

        run = await team.asubmit("Go.")
        accepted = await asyncio.gather(*map(send, numbers))
        seen = (await team.await_run(run.run_id)).raise_for_status().content.split()
        for number, is_accepted in zip(numbers, accepted, strict=True):
            outcomes[is_accepted, seen.count(f"seen-{number}")] += 1

    usual = {team: min([(await team.arun("Go.")).metrics.duration for _ in range(2)]) for team in teams}
    for first in range(0, count, 20):
        await asyncio.gather(*(one(team, range(first + 4 * n, first + 4 * n + 4)) for n, team in enumerate(teams)))
    print(f"{count} messages: {outcomes[True, 1]} were seen once, and {outcomes[False, 0]} were refused")
    common.judge("  any other outcome", count - outcomes[True, 1] - outcomes[False, 0], at_most=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["turns", "follow-ups", "handoff", "sends"])
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    with ModelServer() as server, tempfile.TemporaryDirectory() as folder:
        db = SqliteDb(f"{folder}/tape.db")
        for part in options.parts:
            asyncio.run(sends(server, db, options.count)) if part == "sends" else chat(server, db, options.count, part)
        teamtape.disconnect()
