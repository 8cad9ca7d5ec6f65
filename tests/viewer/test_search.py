"""Filtering and searching runs, on both databases."""

import shutil
import time

import pytest

from release import stored_tapes
from stores.stored import sql
from teamtape import Agent, SqliteDb, evaluate
from teamtape.testing import ScriptedModel
from teamtape.viewer import viewing
from viewer.conftest import Site

FORMAT_1 = stored_tapes.TAPES / "format1"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def db(request, tmp_path):
    return SqliteDb(tmp_path / "tape.db") if request.param == "sqlite" else request.getfixturevalue("postgres").db()


def found(site, **filters):
    return [run["id"] for run in site.read("runs", **filters)["runs"]]


def test_by_words_in_any_case_with_and_without_the_index(site, db):
    def redact(run_input):
        run_input.input_content = run_input.input_content.replace("4111", "[card]")

    desk = Agent(name="desk", model=ScriptedModel(["Die Straße ist 100% frei."]), pre_hooks=[redact], db=db)
    desk.run("ÜBER 北京 with 4111", run_id="a", user_id="ann")
    middle = time.time()
    other = Agent(name="other", model=ScriptedModel([{"city": "Oslo"}]), db=db)
    other.run("über " + "long " * 100 + "tail", run_id="b", user_id="bob")
    evaluate(other, [{"input": "über"}], name="e")
    searches = {"über": "ba", "京 STRASSE": "a", "0%": "a", "1_0": "", "oslo tail": "b", "[card]": "a", "4111": ""}
    for change in (lambda: None, lambda: sql(db, "DELETE FROM {t}_words"), db.rebuild_indexes):
        change()
        assert {words: "".join(found(site, q=words)) for words in searches} == searches
    assert len(sql(db, "SELECT 1 FROM {t}_words")) == 2
    assert (found(site, q="über", user="ann"), found(site, team="other")) == (["a"], ["b"])
    assert (found(site, since=int(middle) + 600), found(site, before=int(middle) + 600)) == ([], ["b", "a"])
    assert site.request("api/runs?status=lost")[0] == 400


def test_matches_come_in_pages(site, db, monkeypatch):
    monkeypatch.setattr("teamtape.viewer.search._RUNS_A_PAGE", 2)
    agent = Agent(model=ScriptedModel(["Yes."]), db=db)
    for number in range(9):
        agent.run("odd" if number % 2 else "even", run_id=str(number), session_id="s")
    for change in (lambda: None, lambda: sql(db, "UPDATE {t}_words SET question = NULL")):
        change()
        assert [found(site, q="even", page=page) for page in (1, 2, 3)] == [["8", "6"], ["4", "2"], ["0"]]
        assert [site.read("runs", q="odd", page=page)["page"]["count"] for page in (1, 2)] == [2, 2]


def test_a_replaced_answer_is_found_by_its_status_and_again_once_it_is_kept(site, db):
    agent = Agent(model=ScriptedModel(["Cloudy."]), db=db)
    first = agent.run("Weather?", run_id="a")
    agent.continue_run(first, regenerate=True, new_run_id="b", model=ScriptedModel(["Hail."], id="other"))
    assert (found(site, q="weather"), found(site, q="cloudy", status="regenerated")) == (["b"], ["a"])
    assert sql(db, "SELECT answer FROM {t}_words") == [("hail.",)]
    agent.select_run("a")
    assert (found(site, q="cloudy"), found(site, q="hail")) == (["a"], [])


def test_a_deleted_sessions_words_go_even_if_a_fork_spares_its_runs(site, db):
    agent = Agent(model=ScriptedModel(), db=db)
    agent.run("Paris", session_id="s")
    agent.fork_session("s", new_session_id="fork")
    agent.run("Timbuktu", session_id="s")
    db.delete_session("s")
    for change in (lambda: None, db.rebuild_indexes):
        change()
        assert (sql(db, "SELECT * FROM {t}_words"), found(site, q="paris")) == ([], [])


def test_a_tape_of_format_1_is_searched_as_it_is(tmp_path):
    db = SqliteDb(shutil.copy(FORMAT_1 / "tape.db", tmp_path))
    with viewing(db) as url:
        site = Site(url)
        oldest = site.read("runs", status="completed")["runs"][-1]
        assert oldest["id"] in found(site, q=oldest["input"].upper()[:20])
        assert found(site, q="zanzibar") == []
        assert site.read("sessions")["sessions"] and site.read("inbox")["page"]["number"] == 1
    assert db.db_file.read_bytes() == (FORMAT_1 / "tape.db").read_bytes()
