"""What the page is given to show."""

import asyncio

import pytest
from scipy import stats

from support import QUESTION, start_script, travel_team, wait_until
from teamtape import Agent, Limits, SqliteDb, evaluate
from teamtape.testing import ScriptedModel

ROWS = [{"id": number, "q": str(number)} for number in range(60)]
LONG_PARAGRAPH = "".join(f"It sold {number} units. " for number in range(600))


def echo(db, **options):
    return Agent(model=ScriptedModel(), db=db, **options)


def scored(db, name, rows, score):
    scorers = {"score": lambda run, target: score(target)}
    return evaluate(echo(db), rows, name=name, id="id", input="q", target="id", scorers=scorers)


class TestOnBothDatabases:
    @pytest.fixture(params=["sqlite", "postgres"])
    def db(self, request, tmp_path):
        return SqliteDb(tmp_path / "tape.db") if request.param == "sqlite" else request.getfixturevalue("postgres").db()

    def test_sessions_runs_and_forks(self, site, db):
        team = travel_team(ScriptedModel(), db, add_history_to_context=True)
        team.run("北京" * 200, session_id="会话")
        first = team.run(QUESTION, session_id="会话", run_id="run_1")
        again = team.continue_run(first, regenerate=True, new_run_id="runs2")
        team.fork_session("会话", new_session_id="copy")
        sessions = site.read("sessions")["sessions"]
        assert [(each["id"], each["forked_from"], each["latest"]["input"]) for each in sessions] == [
            ("copy", "会话", QUESTION),
            ("会话", None, QUESTION),
        ]
        for session in ("会话", "copy"):
            runs = site.read("session", id=session)["listed"][0]["runs"]
            assert [(run["id"], run["status"], run["kept"]) for run in runs] == [
                ("run_1", "regenerated", False),
                ("runs2", "completed", True),
            ]
        assert [step["verified"] for step in site.steps(again, "model")] == [True] * 6
        assert [side["id"] for side in site.read("diff", id="runs2")["sides"]] == ["run_1", "runs2"]
        assert [run["id"] for run in site.read("find", q="run_")["runs"]] == ["run_1"]
        assert site.read("find", q="会")["sessions"] == ["会话"]

    def test_evaluations(self, site, db):
        scored(db, "even", ROWS[:4], lambda number: number % 2 == 0)
        scored(db, "low", ROWS[:4], lambda number: number < 2)
        assert site.read("evaluations")["names"] == ["low", "even"]
        assert [item["id"] for item in site.read("evaluation", name="even", which="wrong")["items"]] == ["1", "3"]
        rows = site.read("comparison", first="even", second="low")["rows"]
        assert [(row["id"], row["scores"]) for row in rows] == [("2", [1, 0]), ("1", [0, 1])]
        assert site.read("run", **rows[0]["answers"][1][0]["run"])["evaluation"] == "low"
        assert site.read("sessions")["sessions"] == []


async def test_turns_sessions_and_forks_come_in_pages(site, db):
    agent = echo(db)
    runs = await asyncio.gather(*(agent.arun("Hi", session_id="long") for _ in range(45)))
    forks = [await agent.acontinue_run(runs[0], regenerate=True) for _ in range(13)]
    await asyncio.gather(*(agent.arun("Hi") for _ in range(41)))

    pages = [site.read("session", id="long", page=page)["listed"] for page in (1, 2, 3, 4)]
    assert [len(page) for page in pages] == [20, 20, 5, 0]
    assert [turn["number"] for page in pages for turn in page] == list(range(45, 0, -1))
    assert [len(site.read("sessions", page=page)["sessions"]) for page in (1, 2)] == [40, 2]
    pages = [site.read("session", id="long", turn=runs[0].turn, page=page)["listed"][0]["runs"] for page in (2, 1)]
    assert [len(page) for page in pages] == [2, 12]
    assert [run["id"] for page in pages for run in page] == [run.run_id for run in (runs[0], *forks)]


def test_items_and_disagreements_come_in_pages(site, db):
    scored(db, "none", ROWS, lambda number: False)
    scored(db, "all", ROWS, lambda number: True)
    pages = [site.read("evaluation", name="none", which="wrong", page=page) for page in (1, 2)]
    assert [(len(page["items"]), page["page"]["count"]) for page in pages] == [(50, 2), (10, 2)]
    pages = [site.read("comparison", first="none", second="all", page=page)["rows"] for page in (1, 2)]
    assert [row["id"] for page in pages for row in page] == [row["q"] for row in ROWS]


@pytest.mark.parametrize(("right", "rows"), [(3, 8), (8, 8)])
def test_the_interval_of_right_or_wrong_is_wilsons(site, db, right, rows):
    scored(db, "e", ROWS[:rows], lambda number: number < right)
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert site.read("evaluation", name="e")["scores"][0]["interval"] == pytest.approx(list(expected))


def test_the_interval_of_other_scores_is_students(site, db):
    score = scored(db, "e", ROWS[:5], lambda number: number / 10).scores["score"]
    low, high = stats.t.interval(0.95, 4, score.mean, score.stderr)
    assert site.read("evaluation", name="e")["scores"][0]["interval"] == pytest.approx([low, high])


def test_evaluations_with_no_item_in_common_say_so(site, db):
    scored(db, "first", ROWS[:2], lambda number: False)
    scored(db, "second", ROWS[2:4], lambda number: True)
    view = site.read("comparison", first="first", second="second")
    assert "no item in common" in view["notes"][0]
    assert view["rows"] == view["differences"] == []


def test_budgets_count_what_the_engine_counted(site, db):
    team = travel_team(ScriptedModel(), db, limits=Limits(max_model_calls=5))
    team.members[0].limits = Limits(max_tool_calls=3)
    run = team.run(QUESTION)
    own, member = site.read("run", id=run.run_id)["budgets"]
    used = {each["name"]: (each["used"], each["limit"]) for each in own["limits"]}
    assert (used["max_model_calls"], used["max_tool_calls"], used["max_steps"]) == ((5, 5), (2, 200), (2, 100))
    assert used["max_tokens"] == (run.metrics.total_tokens, None)
    assert member == {"member": "weather-agent", "limits": [{"name": "max_tool_calls", "limit": 3, "used": 1}]}


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        ("It is cloudy in Paris today.", "It is warm and dry in Paris today.", [["cloudy", "warm and dry"]]),
        ("北京今天多云，气温14.5度。", "北京今天晴，气温14.8度。", [["多云", "晴"], ["14.5", "14.8"]]),
        ("a b c\n" * 400 + "one two\n", "a b c\n" * 400 + "one three\n", [["two", "three"]]),
        (LONG_PARAGRAPH, LONG_PARAGRAPH.replace(" 7 ", " 8 ").replace(" 590 ", " 9 "), [["7", "8"], ["590", "9"]]),
    ],
    ids=["words", "Chinese", "long", "one long paragraph"],
)
def test_the_difference_between_two_answers(site, db, before, after, changes):
    agent = Agent(model=ScriptedModel([before]), db=db)
    fork = agent.continue_run(agent.run("Weather?"), regenerate=True, model=ScriptedModel([after], id="other"))
    pieces = site.read("diff", id=fork.run_id)["answer"]
    assert ["".join(side) for side in zip(*pieces, strict=True)] == [before, after]
    assert [piece for piece in pieces if piece[0] != piece[1]] == changes


def test_a_run_whose_process_died_is_interrupted_and_its_lost_call_cut_off(site, db, tmp_path, monkeypatch):
    source = """
        import os, sys, teamtape
        from teamtape.testing import ScriptedModel
        teamtape.connect(inline=True)
        model = ScriptedModel(lambda request: os._exit(0))
        teamtape.Agent(model=model, db=teamtape.SqliteDb(sys.argv[1])).run("Hi", run_id="r")
    """
    assert start_script(tmp_path, source, db.db_file).communicate() == ("", "")
    for module in ("viewer.sessions", "session.busy"):
        monkeypatch.setattr(f"teamtape.{module}.LEASE_SECONDS", 0.1)
    wait_until(lambda: site.read("run", id="r")["status"] == "interrupted")
    assert [step["outcome"] for step in site.steps(db.get_run("r"), "model")] == ["cut off"]
    run = echo(db).continue_run(run_id="r")
    assert [step["outcome"] for step in site.steps(run, "model")] == ["cut off", "done"]
