import asyncio
import csv
import json
import re
import sqlite3

import pytest
from pydantic import BaseModel

from evaluation.quiz import TRAVEL, cities, echo, same, team_of, words
from support import await_until, http_model, run_script
from teamtape import (
    Agent,
    ConfigurationError,
    Limits,
    RunStatus,
    StopRun,
    Team,
    aevaluate,
    compare,
    evaluate,
    load_evaluation,
    tool,
)
from teamtape.evaluation import exact_match, judge
from teamtape.stores.evaluations import list_evaluations, read_items
from teamtape.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("inline")


def test_every_item_is_an_ordinary_run(team, server, db):
    base = evaluate(team, cities(4), name="base", **TRAVEL)
    assert (base.total, base.failed, base.complete, len(server.requests)) == (4, 0, True, 24)
    assert (base.scores["contains"].mean, base.scores["contains"].stderr) == (0.75, 0.25)
    assert (base.metrics.model_calls, base.metrics.tool_calls, base.metrics.cost) == (24, 8, None)
    assert [(item.id, item.scores["contains"]) for item in base.items] == [(f"Town{n}", n > 0) for n in range(4)]
    assert [item.id for item in (base.items[-1], *base.items[2::-2])] == ["Town3", "Town2", "Town0"]
    assert "contains  0.750 ± 0.250" in str(base)

    run = base.get_run(base.items[1])
    assert (run.content, run.metadata["item"]) == (base.items[1].content, "Town1")
    assert team.continue_run(run, regenerate=True).metrics.model_calls == 1
    assert load_evaluation("base", db).rescore(TRAVEL["scorers"]).scores == base.scores


async def test_no_more_items_are_under_way_than_concurrency_allows(db):
    running, seen, go = set(), [], []

    async def worker(brief):
        running.add(brief.input)
        seen.append(len(running))
        await await_until(lambda: go)
        running.remove(brief.input)
        return brief.input

    task = asyncio.create_task(aevaluate(team_of(worker, db=db), words(*"abcdefghi"), name="e", concurrency=3))
    await await_until(lambda: len(running) == 3)
    go.append(True)
    assert ((await task).failed, len(seen), max(seen)) == (0, 9, 3)


def test_items_without_an_answer_count_as_wrong_and_are_reported_by_cause(db, caplog):
    @tool(requires_confirmation=True)
    def pay() -> str:
        return "paid"

    def script(request):
        question = request.messages[1].content
        if question == "crash":
            raise RuntimeError("no")
        return {"pause": call("pay"), "loop": call("unknown")}.get(question, question)

    def guard(run_input):
        if run_input.input_content == "stop":
            raise StopRun("Not that.")

    agent = Agent(model=ScriptedModel(script), tools=[pay], pre_hooks=[guard], db=db)
    rows = words("fine", "crash", "pause", "loop", "stop")
    result = evaluate(
        agent, rows, name="e", scorers={"always": lambda run, target: True}, limits={"max_model_calls": 2}
    )
    assert result.failures == {"error": 1, "paused": 1, "max_model_calls": 1, "aborted": 1}
    assert (result.total, result.failed, result.scores["always"].mean, result.complete) == (5, 4, 0.2, True)
    assert result.items[2].error == "pay waits for a person (confirmation)"
    assert "4 of 5 items have no answer" in caplog.text


def test_a_member_that_fails_is_named_although_the_leader_answers(db):
    def fussy(brief):
        assert brief.input == "good"
        return "fine"

    result = evaluate(Team([fussy], model=ScriptedModel(), db=db), words("good", "bad"), name="e")
    assert (result.failed, [item.failed_members for item in result.items]) == (0, [[], ["fussy"]])
    assert "fussy failed in 1 item that the team answered" in str(result)


def test_a_scorers_exception_is_reported_apart_and_tried_again(db, ledger):
    def picky(run, target, row):
        if row["Input"] == "b" and not ledger.is_open():
            raise KeyError("b")
        ledger.add(target)
        return 0.5

    result = evaluate(team_of(echo, db=db), words("a", "b"), name="e", scorers=[picky, same])
    assert (result.failed, result.scores["picky"].mean, result.scores["picky"].errors) == (0, 0.5, 1)
    assert (result.items[1].scores, result.items[1].scorer_errors) == ({"same": 1}, {"picky": "KeyError: 'b'"})
    assert "the scorer picky failed on 1 item" in str(result)
    ledger.open()
    assert evaluate(team_of(echo, db=db), words("a", "b"), name="e", scorers=[picky]).scores["picky"].errors == 0
    assert sorted(ledger.entries()) == ["a", "a", "b"]


def test_scoring_again_makes_no_team_call(team, server, db):
    evaluate(team, cities(4), name="base", **TRAVEL)

    async def asked_both(run, target):
        return len(run.member_responses) == 2

    strict = judge(ScriptedModel(["GRADE: FAIL"]))
    load_evaluation("base", db).rescore([asked_both, strict])
    means = {name: score.mean for name, score in load_evaluation("base", db).scores.items()}
    assert means == {"contains": 0.75, "asked_both": 1, "judge": 0}
    mended = evaluate(team, cities(4), name="base", **TRAVEL | {"scorers": {"contains": exact_match()}})
    assert (mended.scores["contains"].mean, len(server.requests)) == (0, 24)


def test_scorers_get_structured_answers_as_instances(db):
    class Sum(BaseModel):
        total: int

    agent = Agent(model=ScriptedModel([{"total": 4}]), output_schema=Sum, db=db)
    right = {"right": lambda run, target: run.content.total == target}
    result = evaluate(agent, [{"input": "2+2", "target": 4}], name="e", scorers=right)
    assert (result.scores["right"].mean, result.items[0].content) == (1, {"total": 4})
    assert load_evaluation("e", db, team=agent).rescore(right).scores["right"].mean == 1


def test_state_and_dependencies_come_from_the_row_and_dependencies_are_not_stored(db, tmp_path):
    def lookup(run_context) -> str:
        return f"{run_context.session_state['user']}:{len(run_context.dependencies['key'])}"

    path = tmp_path / "rows.csv"
    path.write_text('Input;State;Keys\nhello;"{""user"": ""ann""}";"{""key"": ""hunter2hunter2""}"\n')
    agent = Agent(model=ScriptedModel(), tools=[lookup], db=db)
    result = evaluate(agent, path, name="e", session_state="state", dependencies="keys")
    assert result.items[0].content == "ann:14"
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("tape.db*"))


def test_rows_may_come_from_an_iterator_that_is_tied_to_the_callers_thread(db):
    cursor = sqlite3.connect(":memory:").execute("SELECT 'a' UNION ALL SELECT 'a' UNION ALL SELECT 'b'")
    result = evaluate(team_of(echo, db=db), ({"input": text} for (text,) in cursor), name="e")
    first, twin, other = (item.id for item in result.items)
    assert (twin, result.failed) == (f"{first}-2", 0)
    assert other != first


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([*words("a"), {"input": " "}], {}, "Row 2: the input is empty"),
        (words("a", "b", "a"), {"id": "input"}, "Row 3: the id 'a' is used twice. See Row 1"),
        (words("a"), {"input": "question"}, "there is no column 'question'"),
        (words("a"), {"target": lambda row: 1 / 0}, "Row 1: the function for target raised ZeroDivisionError"),
        (words("a"), {"session_state": "input"}, "session_state must be a dict"),
        (words("a"), {"concurency": 2}, "Did you mean 'concurrency'"),
        (words("a"), {"repeats": 0}, "repeats=0"),
        (words("a"), {"scorers": [same, same]}, "Two scorers are called 'same'"),
        (words("a"), {"scorers": [exact_match]}, "with the parentheses"),
        (words("a"), {"budget": {"max_cost": 1}}, "needs prices"),
        (words("a"), {"budget": Limits(timeout_seconds=5)}, "use limits="),
        (words("a"), {"force": "weather-agent"}, "there is no reuse="),
        (words("a"), {"force": "wether-agent", "reuse": "base"}, "Did you mean 'weather-agent'"),
    ],
)
def test_a_wrong_argument_or_row_raises_before_anything_is_stored(team, db, rows, options, message):
    with pytest.raises(ConfigurationError, match=message):
        evaluate(team, rows, name="e", **options)
    assert not db.db_file.exists()


def test_progress_shows_the_rate_the_spend_and_the_time_left(server, db, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    agent = Agent(model=http_model(server, prices={"input": 1000, "output": 1000}), db=db)
    seen = []
    result = evaluate(
        agent, words(*"abc"), name="e", progress=lambda now: seen.append((now.done, now.spent.cost, now.seconds_left))
    )
    assert [(done, left > 0) for done, _, left in seen] == [(1, True), (2, True), (3, False)]
    assert seen[-1][1] == pytest.approx(result.metrics.cost)
    assert capsys.readouterr().err == ""
    evaluate(agent, words(*"abcd"), name="e", progress=True)
    assert re.search(r"4/4, [\d.]+/s, 0:00 left, 4 model calls, \d+ tokens, cost", capsys.readouterr().err)


def test_exports_hold_every_item_and_keep_text_as_text(db, tmp_path):
    def fussy(brief):
        if brief.input == "bad":
            raise ValueError("no")
        return brief.input

    result = evaluate(team_of(fussy, db=db), words("=1+1", "bad"), name="e", scorers=[same])
    assert result.export(tmp_path / "e.jsonl") == result.export(tmp_path / "e.CSV") == 2
    lines = [json.loads(line) for line in (tmp_path / "e.jsonl").read_text().splitlines()]
    assert [(each["content"], each["scores"], each["cause"] is None) for each in lines] == [
        ("=1+1", {"same": 1}, True),
        (None, {"same": 0}, False),
    ]
    with (tmp_path / "e.CSV").open(encoding="utf-8-sig") as file:
        assert [(row["input"], row["score:same"]) for row in csv.DictReader(file)] == [("'=1+1", "1.0"), ("bad", "0.0")]
    with pytest.raises(ConfigurationError, match=r"must end in \.jsonl or \.csv"):
        result.export(tmp_path / "e.xlsx")


def test_reading_loads_neither_the_engine_nor_ray(team, db, tmp_path):
    evaluate(team, cities(2), name="base", **TRAVEL)
    source = """
        import sys
        from teamtape import SqliteDb, compare, load_evaluation
        base = load_evaluation("base", SqliteDb("tape.db"))
        print(len(list(base.items)), compare(base, base)["contains"].difference)
        print([name for name in ("ray", "aiohttp", "teamtape.engine") if name in sys.modules])
    """
    assert run_script(tmp_path, source)[0] == "2 0.0\n[]\n"
    with pytest.raises(LookupError, match="Did you mean 'base'"):
        load_evaluation("bass", db)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_both_databases_store_list_and_page_evaluations(request, team, kind):
    db = team.db = team.db if kind == "sqlite" else request.getfixturevalue("postgres").db()
    assert await list_evaluations(db) == []
    await team.arun("Hello")
    assert await list_evaluations(db) == []

    await aevaluate(team, cities(4), name="base", **TRAVEL)
    base = await aevaluate(team, cities(5), name="base", repeats=2, **TRAVEL)
    sunny = await base.aregenerate(name="sunny", additional_instructions="Say sunny.")
    assert [(each.name, each.total, each.scores["contains"].mean) for each in await list_evaluations(db)] == [
        ("sunny", 10, 1),
        ("base", 10, 0.6),
    ]
    wrong = await read_items(db, base.info.key, which="wrong", offset=1, limit=2)
    assert [(item.id, item.repeat, item.status) for item in wrong] == [
        ("Town0", 2, RunStatus.completed),
        ("Town4", 1, RunStatus.completed),
    ]
    assert compare(base, sunny)["contains"].wins == 2
    assert (await base.arescore([same])).scores["same"].mean == 0


def test_rows_that_differ_only_in_their_dependencies_get_a_warning(inline, caplog):
    rows = [{"input": "Sum it up.", "given": {"document": name}} for name in "ab"]
    evaluate(Agent(model=ScriptedModel()), rows, name="by order", dependencies="given")
    assert "Row 2 differs from an earlier row at most in its dependencies" in caplog.text
