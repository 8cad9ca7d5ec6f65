"""Deletion hides a session at once, and erases whatever nothing else refers to."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from stores.stored import ask, contents, fill, holds, is_empty, shown, team_on
from support import QUESTION, await_until, travel_team, wait_until
from teamtape import Agent, RunNotFoundError, RunStatus, SqliteDb, Team, evaluate, tool
from teamtape.testing import ScriptedModel, call


def test_a_deleted_session_leaves_nothing_and_its_id_is_free(team, db):
    ask(team, "Oslo", session_id="other")
    before = contents(db)
    run = ask(team, "Paris", user_id="ann")
    team.continue_run(run, regenerate=True)
    assert db.delete_session("s", user_id="bob") is False
    assert db.delete_session("s", user_id="ann") is True
    assert contents(db) == before
    assert db.delete_session("s") is False
    assert ask(team, "Rome", user_id="bob", run_id=run.run_id).turn == 1


def test_a_forked_session_keeps_what_it_shows_and_no_more(team, db):
    fill(team)
    before = shown(db, "fork")
    assert holds(db, "Lagos") and holds(db, "Secretive")
    db.delete_session("s")
    assert shown(db, "fork") == before
    assert not holds(db, "Lagos") and not holds(db, "Secretive")
    assert [session.session_id for session in db.get_sessions()] == ["fork"]
    assert {run.session_id for run in db.get_runs()} == {"fork"}
    inherited = db.get_session("fork").runs[0]
    assert db.get_run(inherited.run_id) is None
    assert team.continue_run(inherited, regenerate=True).metrics.model_calls == 1


def test_a_deleted_session_stays_deleted_when_indexes_are_rebuilt(team, db):
    fill(team)
    db.delete_session("s")
    ask(team, "Rome")
    before = shown(db, "s"), shown(db, "fork"), contents(db, ["texts", "turns"])
    db.rebuild_indexes()
    assert (shown(db, "s"), shown(db, "fork"), contents(db, ["texts", "turns"])) == before
    assert len(db.get_sessions()) == 2


@pytest.mark.parametrize("order", list(itertools.permutations(["s", "fork", "twig"]))[::2], ids="-".join)
def test_the_last_deletion_erases_what_the_others_spared(team, db, order):
    fill(team)
    team.fork_session("fork", new_session_id="twig")
    ask(team, "Rome", session_id="twig")
    left = {name: shown(db, name) for name in order}
    for name in order:
        db.delete_session(name)
        del left[name]
        assert {name: shown(db, name) for name in left} == left
    assert is_empty(db)


def test_cascade_takes_the_forked_sessions_too(team, db):
    ask(team, "Oslo", session_id="other")
    before = contents(db)
    fill(team)
    team.fork_session("fork", new_session_id="twig")
    db.delete_session("fork")
    db.delete_session("s", cascade=True)
    assert contents(db) == before


def test_cascade_reaches_what_an_earlier_deletion_spared(team, db):
    fill(team)
    db.delete_session("s")
    assert db.delete_session("s", cascade=True, user_id="bob") is False
    assert db.delete_session("s", cascade=True, user_id="ann") is True
    assert is_empty(db)


def test_an_evaluations_runs_go_only_by_cascade_and_take_their_reusers_along(team, db, tmp_path):
    rows = [{"question": "Tell me of Paris"}]
    base = evaluate(team, rows, name="base", input="question")
    [item] = base.items
    db.delete_session(item.session_id)
    assert db.get_session(item.session_id) is None
    other = evaluate(team, rows, name="other", input="question", reuse=base)
    assert other.metrics.model_calls < base.metrics.model_calls

    [reuser] = other.items
    db.export_session(reuser.session_id, tmp_path / "reuser.jsonl")
    moved = SqliteDb(tmp_path / "moved.db")
    assert shown(moved, moved.import_session(tmp_path / "reuser.jsonl")) == shown(db, reuser.session_id)

    batches = contents(db, ["batches"])
    db.rebuild_indexes()
    assert contents(db, ["batches"]) == batches
    db.delete_session(item.session_id, cascade=True)
    assert is_empty(db)


def test_a_run_that_was_paused_at_the_fork_is_erased(inline, db):
    @tool(requires_confirmation=True)
    def get_weather(city: str) -> str:
        return "Rain."

    ask(team_on(db), "Paris")
    team = travel_team(ScriptedModel(), db, weather=get_weather)
    assert team.run("Tell me of Lagos", session_id="s").status is RunStatus.paused
    before = shown(db, team.fork_session("s", new_session_id="fork"))
    db.delete_session("s")
    assert shown(db, "fork") == before
    assert not holds(db, "Lagos")


async def test_a_run_under_way_ends_and_stores_nothing_more(inline, db, ledger):
    async def get_weather(city: str) -> str:
        ledger.add(city)
        await ledger.await_at()
        return "Rain."

    team = travel_team(ScriptedModel(), db, weather=get_weather)
    running = asyncio.ensure_future(team.arun(QUESTION, session_id="s"))
    await await_until(ledger.entries)
    assert await db.adelete_session("s")
    ledger.open()
    with pytest.raises(RunNotFoundError, match="was deleted"):
        await running
    assert await asyncio.to_thread(is_empty, db)


def test_erased_text_is_not_left_in_a_sqlite_file(inline, tmp_path):
    db = SqliteDb(tmp_path / "tape.db")
    ask(team_on(db), "Timbuktu")
    assert any(b"Timbuktu" in file.read_bytes() for file in tmp_path.iterdir())
    db.delete_session("s")
    assert not any(b"Timbuktu" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("in_team", [False, True])
def test_a_call_in_flight_does_not_write_to_a_new_run_that_has_the_deleted_ones_ids(runtime, db, ledger, in_team):
    def pay(who: str):
        ledger.add(who)
        ledger.wait_at(who)
        return f"Receipt of {who}."

    def script(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("pay", who=last.content)

    talker = Agent(model=ScriptedModel(script), tools=[pay], db=db)
    talker = Team([talker], protocol="sequential", db=db) if in_team else talker
    with ThreadPoolExecutor() as pool:
        first = pool.submit(talker.run, "ann", run_id="r", session_id="s", user_id="ann")
        wait_until(ledger.entries)
        db.delete_session("s")
        second = pool.submit(talker.run, "bob", run_id="r", session_id="s", user_id="bob")
        try:
            wait_until(lambda: len(ledger.entries()) == 2, 20)
            ledger.open("ann")
            with pytest.raises(RunNotFoundError):
                first.result()
        finally:
            ledger.open("ann")
            ledger.open("bob")
        assert second.result().content == "Receipt of bob."
    assert "ann" not in db.get_session("s").model_dump_json()
