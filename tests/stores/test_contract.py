"""What every database does alike: running, going back, history, several writers, and rebuilding."""

import asyncio
import json

import pytest

from stores.stored import ask, contents, fill, shown, sql, team_on
from support import QUESTION, finish_script, said, start_script, travel_team, wait_until
from teamtape import Agent, Limits, RunStatus, StorageError, tool
from teamtape.testing import ScriptedModel


def test_a_run_and_its_regeneration_read_back(team, db):
    first = team.run(QUESTION, session_id="s", user_id="ann")
    again = team.continue_run(first, regenerate=True)
    assert (first.metrics.model_calls, again.metrics.model_calls) == (6, 1)
    assert [(run.name, run.status) for run in db.get_session("s").runs] == [
        ("travel-team", RunStatus.regenerated),
        ("weather-agent", RunStatus.completed),
        ("population-agent", RunStatus.completed),
        ("travel-team", RunStatus.completed),
    ]
    assert db.get_run(again.run_id) == again
    assert [run.run_id for run in db.get_runs(status="regenerated", user_id="ann")] == [first.run_id]
    assert [session.session_id for session in db.get_sessions(user_id="ann")] == ["s"]
    assert db.get_session("s", user_id="bob") is None


def test_an_unused_database_reads_as_empty(db):
    assert (db.get_session("s"), db.get_sessions(), db.get_runs(), db.get_turns("s")) == (None, [], [], [])
    assert db.delete_session("s") is False
    db.rebuild_indexes()


def test_forked_sessions_share_their_past_and_no_more(inline, db):
    agent = Agent(name="echo", model=ScriptedModel(said), db=db, add_history_to_context=True)
    first = agent.run("one", session_id="s")
    agent.run("two", session_id="s")
    fork = agent.fork_session("s", up_to_run_id=first.run_id)
    in_fork, in_source = agent.run("three", session_id=fork).content, agent.run("four", session_id="s").content
    assert [word in in_fork for word in ("one", "two")] == [True, False]
    assert [word in in_source for word in ("one", "two", "three")] == [True, True, False]
    assert [turn.input for turn in db.get_turns(fork)] == ["one", "three"]


def test_any_text_and_number_survives(inline, db):
    agent = Agent(name="echo", model=ScriptedModel(["ok"]), db=db)
    state = {"big": 2**70, "small": 1e-300, "text": "'; ? $1 {t} \\u0000 😀"}
    agent.run("a\0b\ud800" + "é" * 100_000, session_id="it's ? 会话", session_state=state)
    session = db.get_session("it's ? 会话")
    assert session.runs[0].input == "a\ufffdb\ufffd" + "é" * 100_000
    assert session.session_state == state


async def test_many_runs_at_once_in_one_session_each_get_a_turn(team, db):
    runs = await asyncio.gather(*(team.arun(f"Tell me of City{n}", session_id="s") for n in range(30)))
    assert sorted(run.turn for run in runs) == list(range(1, 31))
    assert {turn.current.run_id for turn in await db.aget_turns("s")} == {run.run_id for run in runs}


WRITER = """
    import asyncio, json, sys
    import teamtape
    from support import Ledger, travel_team
    from teamtape import PostgresDb, SqliteDb
    from teamtape.testing import ScriptedModel

    name, kind, target, table, folder = sys.argv[1:]
    teamtape.connect(inline=True)
    team = travel_team(ScriptedModel(), (SqliteDb if kind == "sqlite" else PostgresDb)(target, session_table=table))
    ledger = Ledger(folder)
    ledger.add(name, "ready")
    ledger.wait_at()

    async def main():
        shared = team.arun("Tell me of Paris", session_id="s", run_id="shared")
        await asyncio.gather(shared, *(team.arun(f"Tell me of {name}{n}", session_id="s") for n in range(10)))
        print(json.dumps((await team.acontinue_run(run_id="shared", session_id="s", regenerate=True)).run_id))

    asyncio.run(main())
"""


def test_two_processes_write_one_new_session(db, ledger, tmp_path):
    where = db._location
    arguments = (where.kind, where.target, where.table, ledger.folder)
    writers = [start_script(tmp_path, WRITER, name, *arguments, name=f"{name}.py") for name in ("Left", "Right")]
    wait_until(lambda: len(ledger.entries("ready")) == 2)
    ledger.open()
    regenerations = {json.loads(finish_script(writer)[0]) for writer in writers}
    turns = db.get_turns("s")
    assert [turn.number for turn in turns] == list(range(1, 22))
    assert all(turn.current.status is RunStatus.completed for turn in turns)
    [shared] = [turn for turn in turns if turn.alternatives]
    assert shared.current.run_id in regenerations
    assert [run.status for run in shared.alternatives] == [RunStatus.regenerated] * 2


def indexes(db):
    """All but `control`, which also says who last wrote."""
    runs = sql(db, "SELECT run_id, session, top, name, user_id, turn, slot, needs, status, epoch FROM {t}_runs")
    return contents(db, ("sessions", "turns", "texts")), sorted(runs)


def test_indexes_are_rebuilt_from_events_alone(team, db):
    fill(team)
    stopped = team.run(QUESTION, session_id="tight", limits=Limits(max_model_calls=2))
    before = indexes(db), [shown(db, name) for name in ("s", "fork", "tight")]
    for table in ("sessions", "runs", "turns", "leases"):
        sql(db, f"DELETE FROM {{t}}_{table}")
    sql(db, "UPDATE {t}_texts SET uses = 1")
    db.rebuild_indexes()
    assert (indexes(db), [shown(db, name) for name in ("s", "fork", "tight")]) == before
    assert team.continue_run(stopped).stop_reason == "max_model_calls"
    assert ask(team, "Rome").turn == 4


def test_rebuilding_leaves_a_run_under_way_with_its_owner(inline, db, ledger):
    @tool
    async def get_weather(city: str) -> str:
        ledger.add(city)
        await ledger.await_at()
        return "Rain."

    team = travel_team(ScriptedModel(), db, weather=get_weather)
    run = team.submit(QUESTION, session_id="s")
    wait_until(ledger.entries)
    db.rebuild_indexes()
    ledger.open()
    done = team.wait_run(run.run_id)
    assert (done.status, done.metrics.model_calls, ledger.entries()) == (RunStatus.completed, 6, ["Paris"])
    assert sql(db, "SELECT epoch FROM {t}_runs") == [(1,)]


def test_a_damaged_tape_is_not_rebuilt(inline, db):
    ask(team_on(db), "Paris")
    sql(db, "UPDATE {t}_events SET data = substr(data, 1, 20) WHERE position = 3")
    before = contents(db)
    with pytest.raises(StorageError, match="damaged at position 3"):
        db.rebuild_indexes()
    assert contents(db) == before
