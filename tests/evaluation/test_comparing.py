import runpy
import sys

import pytest

from evaluation.quiz import TRAVEL, cities, echo, same, team_of, words
from support import ROOT, SHARED, http_model, travel_team
from teamtape import ConfigurationError, SqliteDb, compare, evaluate
from teamtape.evaluation import evaluate_protocols, number
from teamtape.evaluation.datasets import read_rows

pytestmark = pytest.mark.usefixtures("inline")

GSM8K = SHARED / "data" / "gsm8k" / "model_solutions.jsonl"


@pytest.mark.skipif(not GSM8K.is_file(), reason="shared data: GSM8K is not in ../shared/data/gsm8k")
@pytest.mark.slow
def test_members_that_replay_gsm8k_reproduce_its_recorded_figures(db):
    published = {
        "6b_finetuning": (106, 0.01830),
        "6b_verification": (200, 0.02193),
        "175b_finetuning": (174, 0.02132),
        "175b_verification": (278, 0.02224),
    }
    found = {}
    for model, (right, stderr) in published.items():
        solutions = {row["question"]: row[model]["solution"] for row in read_rows(GSM8K)}

        async def replay(brief, solutions=solutions):
            return solutions[brief.input]

        options = {"input": "question", "target": "ground_truth", "scorers": [number(after="A:")]}
        result = found[model] = evaluate(team_of(replay, db=db), GSM8K, name=model, concurrency=200, **options)
        score = result.scores["number"]
        assert (result.total, result.failed, score.errors) == (500, 0, 0)
        assert (score.mean, round(score.stderr, 5)) == (right / 500, stderr)
        assert [item.scores["number"] for item in result.items] == [i.row[model]["is_correct"] for i in result.items]
    assert sum(1 for _ in read_rows(GSM8K.with_name("test.jsonl"), columns=["question", "answer"])) == 1319
    change = compare(found["175b_finetuning"], found["6b_verification"])["number"]
    assert (change.wins, change.losses, change.difference) == (78, 52, 0.052)
    assert (round(change.stderr, 5), round(change.p_value, 5), change.method) == (0.02271, 0.02794, "exact McNemar")


def test_items_are_paired_by_id_and_repeats_add_no_certainty(db, tmp_path):
    def vowels_only(brief):
        return brief.input if brief.input in "aeiou" else "?"

    first = evaluate(team_of(vowels_only, db=db), words(*"abcde"), name="first", scorers=[same])
    elsewhere = SqliteDb(tmp_path / "other.db")
    second = evaluate(team_of(echo, db=elsewhere), words(*"zedcba"), name="second", scorers=[same], repeats=5)
    comparison = compare(first, second)
    change = comparison["same"]
    assert (change.difference, change.wins, change.losses, change.items, change.unpaired) == (0.6, 3, 0, 5, 1)
    assert (change.stderr, change.p_value) == (pytest.approx(first.scores["same"].stderr), 0.25)
    assert "same: The data cannot tell second from first" in str(comparison)


def test_what_weakens_a_comparison_is_said(team):
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    options = TRAVEL | {"scorers": {"contains": same, "extra": same}, "target": "city"}
    notes = "\n".join(compare(base, evaluate(team, cities(2), name="b", budget={"max_tokens": 1}, **options)).notes)
    for note in ("b is incomplete", "contains is not the same code", "extra on both sides", "targets for 2 rows"):
        assert note in notes
    with pytest.raises(ConfigurationError, match="no item in common"):
        compare(base, evaluate(team, cities(1), name="c", **TRAVEL | {"id": None}))


def test_one_call_tabulates_protocols_quality_against_cost(server, db):
    team = travel_team(http_model(server, prices={"input": 1, "output": 2}), db)
    by_protocol = evaluate_protocols(team, iter(cities(8)), name="p", protocols=["coordinate", "sequential"], **TRAVEL)
    assert [(each.name, each.metrics.model_calls) for each in by_protocol.values()] == [
        ("p/coordinate", 48),
        ("p/sequential", 32),
    ]
    spend = by_protocol.comparisons["sequential"].spend
    assert (spend["model_calls"].first, spend["model_calls"].second) == (6, 4)
    assert spend["cost"].first == pytest.approx(by_protocol["coordinate"].metrics.cost / 8)
    header, coordinate, sequential, *_ = (line.split() for line in str(by_protocol).splitlines())
    assert header == ["protocol", "contains", "failed", "model", "calls", "tokens", "cost", "seconds"]
    assert (coordinate[:2], sequential[:2]) == (["coordinate", "0.750"], ["sequential", "0.000"])
    assert "Scores are lower for sequential than for coordinate" in str(by_protocol)
    assert team.protocol.name == "coordinate"


def test_items_that_never_ran_do_not_make_a_protocol_look_cheap(team):
    options = {"protocols": ["sequential"], "budget": {"max_model_calls": 8}, "concurrency": 1, **TRAVEL}
    table = evaluate_protocols(team, cities(20), name="p", **options)
    assert (table["sequential"].failures, table["sequential"].metrics.model_calls) == (
        {"unfinished": 17, "budget": 1},
        8,
    )
    assert str(table).splitlines()[1].split()[5] == "2.67"  # 8 calls over the 3 items that began


def test_a_protocol_that_cannot_work_is_refused_before_any_is_paid_for(team, server):
    with pytest.raises(ConfigurationError, match="Did you mean 'sequential'"):
        evaluate_protocols(team, cities(1), name="p", protocols=["coordinate", "sequental"], **TRAVEL)
    assert server.requests == []


def test_the_example_finds_that_the_supervisor_helps_and_costs_more(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["evaluate.py", "--db", str(tmp_path / "example.db")])
    runpy.run_path(str(ROOT / "examples" / "evaluate.py"), run_name="__main__")
    _, sequential, hierarchical, *_ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (sequential[1], sequential[5], hierarchical[1], hierarchical[5]) == ("0.667", "2", "1.000", "6.33")
