"""Deletion hides a session at once, and erases whatever nothing else refers to."""

import asyncio
import itertools

import pytest

from stores.stored import ask, contents, fill, holds, is_empty, shown, team_on
from support import QUESTION, await_until, travel_team
from teamtape import RunNotFoundError, RunStatus, SqliteDb, evaluate, tool
from teamtape.testing import ScriptedModel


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
