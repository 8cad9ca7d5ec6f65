"""A cursor gives the rest of a stream, with no gap and no repeat, wherever its event came from."""

import asyncio
import contextlib
import os
import signal
import sqlite3
from collections import defaultdict

import asyncpg
import pytest

from stores.postgres_server import postgres  # noqa: F401
from support import QUESTION, Dictation, await_until, heard_text, travel_team
from teamtape import (
    Agent,
    Compaction,
    Limits,
    ModelError,
    PostgresDb,
    RunOutput,
    RunStatus,
    Sequential,
    Team,
    actor_processes,
    connect,
    tool,
)
from teamtape.events import ReasoningDelta, RunEnded, RunStarted, TextDelta, TextDiscarded
from teamtape.testing import ScriptedModel, call

WORDS = ["One ", "two ", "three ", "four."]


def story(events):
    """Each run's events without their cursors. Text is joined, and what is withdrawn is forgotten."""
    told = defaultdict(list)
    for event in (each for each in events if not isinstance(each, RunOutput)):
        own = told[event.run_id]
        while isinstance(event, TextDiscarded) and own and isinstance(own[-1], tuple):
            own.pop()
        if isinstance(event, TextDelta | ReasoningDelta):
            before = own.pop()[1] if own and isinstance(own[-1], tuple) and own[-1][0] == event.event else ""
            own.append((event.event, before + event.content))
        elif not isinstance(event, TextDiscarded):
            own.append(event.model_dump(exclude={"cursor"}))
    return told


def nested(db):
    def writer(brief):
        yield from ("A ", "generator's ", "text.")

    def reviewer(brief):
        return brief.round > 1

    inner = travel_team(ScriptedModel())
    outer = Team([inner, writer, Agent(name="c", model=ScriptedModel())], name="all", protocol="broadcast")
    members, protocol = [outer, reviewer], Sequential(rework_to="all")
    model = ScriptedModel(["<think>Let me see.</think>Summed up in 多种 words."])
    return Team(members, protocol=protocol, reviewer="reviewer", summary_instructions="Sum up.", model=model, db=db)


def stumbling(db):
    spare = ScriptedModel([["Looking. ", call("look")], "So.</think>\nIt is here.", "Found it."], id="spare")
    model = ScriptedModel([ModelError("down", "invalid")], fallbacks=[spare])
    return Agent(model=model, tools=[tool(lambda: "here", name="look")], db=db)


def chatting(db):
    """Its member compacts, and is sent a message while it writes its answer."""

    async def script(request):
        if any(message.content == "And this." for message in request.messages):
            return "With the message."
        if request.messages[-1].role == "user":
            return call("read")
        await Team([member], db=db).asend("r", "And this.")
        return "Without it."

    compaction = Compaction(300, ScriptedModel(["A summary."]))
    read = tool(lambda: "word " * 400, name="read")
    member = Agent(name="member", model=ScriptedModel(script), tools=[read], compaction=compaction)
    return Team([member], protocol="sequential", db=db)


@pytest.mark.parametrize(
    ("make", "is_inline"),
    [
        *((make, True) for make in (nested, stumbling, chatting)),
        pytest.param(nested, False, marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
)
async def test_every_cursor_gives_the_rest(db, make, is_inline):
    connect(inline=is_inline)
    team = make(db)
    *mailed, run = [event async for event in team.arun(QUESTION, stream=True, run_id="r")]
    *taped, _ = [event async for event in team.awatch(run.run_id)]
    assert run.status is RunStatus.completed and story(mailed) == story(taped) and "A summary" not in str(taped)
    for heard in (mailed, taped):
        for count, event in list(enumerate(heard, 1))[:: 1 + len(heard) // 60]:
            rest = [each async for each in team.awatch(run.run_id, after=event.cursor)]
            assert story([*heard[:count], *rest]) == story(heard), event
        assert [each async for each in team.awatch(run.run_id, after=heard[-1].cursor)] == [run]


def test_a_cursor_stays_short_in_a_long_run(inline, db):
    members = [Agent(name=f"a{number}", model=ScriptedModel(["Done."])) for number in range(30)]
    *events, _ = Team(members, protocol="sequential", db=db).run("Go.", stream=True)
    assert max(len(event.cursor) for event in events) < 70


def test_a_cursor_of_another_run_is_refused(inline, db):
    agent = Agent(model=ScriptedModel(), db=db)
    first, *_ = agent.run("Hi", run_id="a", stream=True)
    agent.run("Hi", run_id="b")
    for after in (first.cursor, "nonsense", f"{first.cursor}_1"):
        with pytest.raises(ValueError, match="not the cursor of an event of run b"):
            list(agent.watch("b", after=after))


def test_a_continued_runs_cursors_leave_out_what_came_before(inline, db):
    clerk = Agent(name="clerk", tools=[tool(lambda: "ok", name="pay", requires_confirmation=True)])
    team = Team([clerk], model=ScriptedModel(), db=db)
    *before, paused = team.run("Pay.", stream=True)
    paused.requirements[0].confirm()
    *after, done = team.continue_run(paused, stream=True)
    assert story(team.watch(done.run_id, after=before[-1].cursor)) == story(after)
    assert story([after[0], *team.watch(done.run_id, after=after[0].cursor)]) == story(after)


async def hear(events, ledger, heard, upto=None):
    """Let each word be written only once the one before it was heard."""
    async for event in events:
        heard.append(event)
        if isinstance(event, TextDelta):
            if (count := len(heard_text(heard).split())) == upto:
                return
            ledger.open(f"word{count}")


def stored_drafts(db):
    with contextlib.closing(sqlite3.connect(db.db_file)) as connection:
        return [connection.execute(f"SELECT count(*) FROM teamtape_{t}").fetchone()[0] for t in ("watches", "drafts")]


@pytest.mark.parametrize("way", ["watch", "rejoin"])
async def test_a_members_open_call_is_heard_word_by_word_from_elsewhere(runtime, db, ledger, way):
    team, heard = Team([Agent(name="writer", model=Dictation(ledger, WORDS))], protocol="sequential", db=db), []
    async with contextlib.aclosing(team.arun("Go.", stream=True, run_id="r")) as events:
        await hear(events, ledger, heard, upto=2)
    assert stored_drafts(db) == [0, 0]
    ledger.open("word2")
    if way == "watch":
        await hear(team.awatch("r", after=heard[-1].cursor), ledger, heard)
    else:
        await hear(team.arun("Go.", stream=True, run_id="r"), ledger, heard := [])
    assert heard_text(heard) == heard[-1].content == "".join(WORDS)
    assert [event.content for event in heard if isinstance(event, TextDelta)][-1] == WORDS[-1]
    assert len([event for event in heard if isinstance(event, RunStarted | RunEnded | TextDiscarded)]) == 4
    assert (stored_drafts(db), len(ledger.entries("calls"))) == ([0, 0], 1)


async def test_a_watcher_turns_streaming_on_for_a_run_that_had_none(inline, postgres, ledger):  # noqa: F811
    async def first(brief):
        await await_until(lambda: ledger.is_open())

    async def open_once_marked():
        connection = await asyncpg.connect(postgres.url)
        while not await connection.fetch(f"SELECT 1 FROM {table}_watches"):
            await asyncio.sleep(0.01)
        await connection.close()
        ledger.open()

    db, heard = PostgresDb(postgres.url, session_table=(table := postgres.new_table())), []
    team = Team([first, Agent(name="writer", model=Dictation(ledger, WORDS))], protocol="sequential", db=db)
    await team.asubmit("Go.", run_id="r")
    await asyncio.gather(hear(team.awatch("r"), ledger, heard), open_once_marked())
    assert [event.content for event in heard if isinstance(event, TextDelta)] == WORDS


@pytest.mark.slow
async def test_text_that_was_lost_with_the_team_actor_is_withdrawn_for_all_who_heard_it(on_ray, db, ledger):
    agent, mailed, watched = Agent(model=Dictation(ledger, WORDS), db=db), [], []
    own = agent.arun("Go.", stream=True, run_id="r")
    await hear(own, ledger, mailed, upto=2)
    await hear(other := agent.awatch("r"), ledger, watched, upto=2)
    before = list(mailed)
    os.kill(ledger.entries("calls")[0], signal.SIGKILL)
    await await_until(lambda: len(ledger.entries("calls")) == 2)
    await asyncio.gather(hear(own, ledger, mailed), hear(other, ledger, watched))
    late = [*before, *[event async for event in agent.awatch("r", after=before[-1].cursor)]]
    for heard in (mailed, watched, late):
        assert heard_text(heard) == "".join(WORDS) and sum(isinstance(each, TextDiscarded) for each in heard) == 1
    assert story(mailed) == story(watched) == story(late)


@pytest.mark.slow
def test_a_members_reply_that_outlives_the_team_actor_is_heard_to_its_end(on_ray, db, ledger):
    team, heard = Team([Agent(name="writer", model=Dictation(ledger, WORDS))], protocol="sequential", db=db), []
    for event in team.run("Go.", stream=True):
        heard.append(event)
        if isinstance(event, TextDelta) and heard_text(heard) == WORDS[0]:
            os.kill(actor_processes()["team-0"], signal.SIGKILL)
        elif isinstance(event, RunStarted) and heard_text(heard):
            for number in range(len(WORDS)):
                ledger.open(f"word{number}")
    assert (heard_text(heard), len(ledger.entries("calls"))) == ("".join(WORDS), 1)
    assert not any(isinstance(event, TextDiscarded) for event in heard)


@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_text_of_a_call_that_is_cut_off_is_withdrawn(inline, db, ledger, end):
    writer = Agent(name="writer", model=Dictation(ledger, WORDS))
    limits = Limits(timeout_seconds=0.3 if end == "timeout" else 60)
    team, heard = Team([writer], protocol="sequential", limits=limits, db=db), []
    for event in team.run("Go.", stream=True, run_id="r"):
        heard.append(event)
        if isinstance(event, TextDelta) and end == "cancel":
            team.cancel_run("r")
    assert [type(event) for event in heard[-4:-1]] == [TextDelta, TextDiscarded, RunEnded]
    assert story([*heard[:-3], *team.watch("r", after=heard[-4].cursor)]) == story(heard)
