"""Deleting an evaluation erases its runs, but for those that something else needs, which go when that does."""

import asyncio
import random

import pytest

from evaluation.quiz import TRAVEL, cities, team_of, words
from release import stored_digests as recorded
from stores.stored import TABLES, contents, holds, shown, sql
from stores.test_formats import restore
from support import await_until, travel_team
from teamtape import Agent, ConfigurationError, SessionBusyError, SqliteDb, aevaluate, evaluate, load_evaluation
from teamtape.evaluation import judge
from teamtape.testing import ScriptedModel

pytestmark = pytest.mark.usefixtures("inline")

ALL = (*TABLES, "batches", "replies", "evaluations", "eval_rows", "eval_items", "eval_scores", "eval_runs")
JUDGED_TALK = TRAVEL | {
    "user": Agent(name="guest", model=ScriptedModel(["And Oslo?"])),
    "max_turns": 2,
    "scorers": [judge(ScriptedModel(["Sensible.\nGRADE: PASS"]))],
}
on_both = pytest.mark.parametrize("db", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def db(request, tmp_path):
    on_postgres = getattr(request, "param", "") == "postgres"
    return request.getfixturevalue("postgres").db() if on_postgres else SqliteDb(tmp_path / "tape.db")


@pytest.fixture
def team(db):
    return travel_team(ScriptedModel(), db, add_history_to_context=True)


def left(db):
    return {table: rows for table, rows in contents(db, ALL).items() if rows}


def read(db, name):
    """All that a reader can learn of an evaluation."""
    evaluation = load_evaluation(name, db)
    return str(evaluation), [(item, evaluation.get_run(item)) for item in evaluation.items]


def test_evaluations_are_listed_newest_first_and_an_absent_one_makes_no_database(team, db):
    assert (db.get_evaluations(), db.delete_evaluation("a"), db.db_file.exists()) == ([], False, False)
    for name in "abc":
        evaluate(team, cities(1), name=name, **TRAVEL)
    assert [(each.name, each.total) for each in db.get_evaluations(limit=2, offset=1)] == [("b", 1), ("a", 1)]
    assert (db.delete_evaluation("b"), db.delete_evaluation("b")) == (True, False)
    assert [each.name for each in db.get_evaluations()] == ["c", "a"]
    with pytest.raises(ValueError, match="limit=-1"):
        db.get_evaluations(limit=-1)
    with pytest.raises(ConfigurationError, match="name must be a string"):
        db.delete_evaluation(None)


@on_both
def test_nothing_is_left_of_its_turns_users_and_judges(team, db):
    evaluate(team, cities(1), name="other", **TRAVEL)
    before, name = left(db), "long " * 50
    first, _ = evaluate(team, cities(2), name=name, **JUDGED_TALK).items
    assert first.earlier_run_ids and first.user_run_ids and first.judge_run_ids
    assert db.delete_evaluation(name)
    assert left(db) == before


@on_both
def test_a_cascade_from_an_items_session_takes_the_copies_that_its_judge_and_user_hold(team, db):
    [item] = evaluate(team, cities(1), name="base", **JUDGED_TALK).items
    db.delete_session(item.session_id, cascade=True)
    assert left(db).keys() == {"batches", "evaluations", "eval_rows", "eval_items", "eval_scores", "eval_runs"}
    [after] = load_evaluation("base", db).items
    assert (bool(item.explanations), after.explanations, after.scores) == (True, {}, {"judge": 1})


def test_erased_text_is_not_left_in_a_sqlite_file(team, db, tmp_path):
    evaluate(team, words("Tell me of Timbuktu"), name="a")
    assert any(b"Timbuktu" in file.read_bytes() for file in tmp_path.iterdir())
    db.delete_evaluation("a")
    assert not any(b"Timbuktu" in file.read_bytes() for file in tmp_path.iterdir())


@on_both
@pytest.mark.parametrize("order", ["base short trusting", pytest.param("short trusting base", marks=pytest.mark.slow)])
def test_other_evaluations_stay_whole_and_the_last_takes_what_was_spared(team, db, order):
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    base.regenerate(name="short", additional_instructions="Tersely.", ids=["Town0"])
    evaluate(team, cities(2), name="trusting", reuse=base, trust=["weather-agent"], **TRAVEL)
    others = {name: read(db, name) for name in order.split()}
    for name in order.split():
        db.delete_evaluation(name)
        del others[name]
        assert {name: read(db, name) for name in others} == others
        assert holds(db, "Tersely") == ("short" in others)
        indexes = contents(db, ["turns", "texts", "batches", "replies"])
        db.rebuild_indexes()
        assert {name: read(db, name) for name in others} == others
        assert contents(db, list(indexes)) == indexes
    assert left(db) == {}


@pytest.mark.slow
@pytest.mark.parametrize("remembers", [False, True])
def test_a_regeneration_leaves_its_sources_session_as_it_was(db, remembers):
    def remember(run_output, run_context):
        run_context.session_state["last"] = run_output.content

    team = travel_team(ScriptedModel(), db, post_hooks=[remember] if remembers else [])
    base = evaluate(team, cities(1), name="base", **TRAVEL)
    session_id, tables = base.items[0].session_id, ["events", "texts", "turns", "batches", "replies"]
    before = db.get_turns(session_id), db.get_session(session_id).session_state, contents(db, tables)
    first = base.regenerate(name="first", model=ScriptedModel(["Terse."]))
    first.regenerate(name="second", model=ScriptedModel(["Kind."]))
    second = read(db, "second")
    db.delete_evaluation("first")
    turns = contents(db, ["turns"])
    db.rebuild_indexes()
    assert (read(db, "second"), contents(db, ["turns"])) == (second, turns)
    assert len(db.get_turns(session_id)[0].alternatives) == 1
    db.delete_evaluation("second")
    assert (db.get_turns(session_id), db.get_session(session_id).session_state, contents(db, tables)) == before


@on_both
def test_the_name_and_its_budget_start_afresh_although_runs_were_spared(team, db):
    options = TRAVEL | {"name": "base", "budget": {"max_model_calls": 6}}
    evaluate(team, cities(1), **options).regenerate(name="short")
    short = read(db, "short")
    db.delete_evaluation("base")
    db.rebuild_indexes()
    again = evaluate(team, cities(1), **options)
    assert (again.complete, again.metrics.model_calls) == (True, 6)
    db.delete_evaluation("base")
    assert read(db, "short") == short
    assert db.get_runs(name="travel-team") and db.delete_evaluation("short")
    assert left(db) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["regeneration", "next turn", "forked session", "selection"])
def test_a_users_own_work_stays_whole_until_it_is_deleted(team, db, kind):
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    short = base.regenerate(name="short", additional_instructions="Tersely.")
    session_id, run_id = short.items[0].session_id, short.items[0].run_id
    if kind == "regeneration":
        team.continue_run(run_id=run_id, rerun="weather-agent")
    elif kind == "next turn":
        team.run("And Oslo?", session_id=session_id)
    elif kind == "forked session":
        session_id = team.fork_session(session_id)
    else:
        team.select_run(run_id)
    before = shown(db, session_id)
    db.delete_evaluation("short")
    assert shown(db, session_id) == before
    db.delete_evaluation("base")
    if kind != "selection":
        db.rebuild_indexes()
        assert shown(db, session_id) == before
        assert not holds(db, "Town1")
        assert team.continue_run(db.get_turns(session_id)[-1].current, regenerate=True).content
        db.delete_session(session_id)
    assert left(db) == {}


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("seed", range(5))
def test_in_any_order_each_deletion_leaves_the_rest_whole(team, db, seed):
    chance = random.Random(seed)
    options = chance.choice([TRAVEL, TRAVEL | {"user": lambda: "And Oslo?", "max_turns": 2}])
    made, sessions = [evaluate(team, cities(2), name="0", **options)], set()
    for name in map(str, range(1, 8)):
        source = chance.choice(made)
        item = chance.choice(list(source.items))
        match chance.choice(["regenerate", "regenerate", "trust", "fork", "turn", "rerun"]):
            case "regenerate":
                made.append(source.regenerate(name=name))
            case "trust":
                made.append(evaluate(team, cities(2), name=name, reuse=source, trust=["weather-agent"], **options))
            case "fork":
                sessions.add(team.fork_session(item.session_id))
            case "turn":
                sessions.add(team.run("And Rome?", session_id=item.session_id).session_id)
            case "rerun":
                sessions.add(team.continue_run(run_id=item.run_id, regenerate=True, replace_original=False).session_id)

    def view(name):
        if name not in sessions:
            return read(db, name)
        runs = db.get_session(name).runs
        return runs if not name.startswith("eval-") else [run for run in runs if not run.run_id.startswith("eval-")]

    names = [*(each.name for each in made), *sorted(sessions)]
    chance.shuffle(names)
    while names:
        doomed = names.pop()
        # A run names its session until that is deleted, so an evaluation's runs may then read differently.
        rest = [name for name in names if not (doomed in sessions and name not in sessions)]
        before = [view(name) for name in rest]
        assert db.delete_session(doomed) if doomed in sessions else db.delete_evaluation(doomed)
        if chance.random() < 0.5:
            db.rebuild_indexes()
        assert [view(name) for name in rest] == before
        assert all(run for name in names if name not in sessions for _, run in read(db, name)[1])
    assert left(db) == {}


def test_runs_whose_sessions_were_deleted_go_too(team, db):
    db.delete_session(evaluate(team, cities(1), name="base", **TRAVEL).items[0].session_id)
    db.delete_evaluation("base")
    assert left(db) == {}


async def test_it_is_refused_while_a_run_is_under_way_and_not_once_that_is_interrupted(db, ledger):
    async def slow(brief):
        ledger.add(brief.input)
        await ledger.await_at()

    running = asyncio.ensure_future(aevaluate(team_of(slow, db=db), words("a"), name="busy"))
    try:
        await await_until(ledger.entries)
        with pytest.raises(SessionBusyError, match="'busy' has runs under way"):
            await db.adelete_evaluation("busy")
        assert [each.total for each in await db.aget_evaluations()] == [1]
        running.cancel()
        await await_until(lambda: not sql(db, "SELECT 1 FROM {t}_runs WHERE owner IS NOT NULL"))
        assert await db.adelete_evaluation("busy")
    finally:
        ledger.open()
        await asyncio.wait([running])
    assert left(db) == {}


@on_both
def test_evaluations_of_format_1_are_listed_and_deleted_and_their_reusers_stay_whole(db):
    [other] = {each.name for each in restore(db, "evaluations").get_evaluations()} - {"sequential"}
    assert db.delete_evaluation(other)
    again = evaluate(recorded.team_of("sequential", db), recorded.ROWS, name="again", reuse="sequential")
    assert again.metrics.reused.model_calls == 8
    before = read(db, "again")
    assert db.delete_evaluation("sequential")
    db.rebuild_indexes()
    assert (read(db, "again"), sql(db, "SELECT name FROM {t}_batches")) == (before, [("again",)])
    assert db.delete_evaluation("again")
    assert left(db) == {}
