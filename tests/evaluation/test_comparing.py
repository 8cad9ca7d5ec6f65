import runpy
import sys

import pytest

from evaluation.quiz import TRAVEL, cities, echo, same, team_of, words
from support import ROOT, SHARED, http_model, travel_team
from teamtape import Agent, ConfigurationError, ModelError, SqliteDb, aevaluate, compare, compare_many, evaluate
from teamtape.evaluation import evaluate_protocols, number
from teamtape.evaluation.comparison import acompare, acompare_many
from teamtape.evaluation.datasets import read_rows
from teamtape.testing import ScriptedModel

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


def test_items_that_have_not_run_are_left_out_and_those_that_failed_count(db):
    def script(request):
        if (word := request.messages[-1].content) == "b":
            raise ModelError("Not that one.")
        return word

    options = {"dataset": words(*"abcdef"), "scorers": [same], "concurrency": 1}
    full = evaluate(team_of(echo, db=db), name="full", **options)
    agent = Agent(model=ScriptedModel(script), db=db)
    part = evaluate(agent, name="part", budget={"max_model_calls": 3}, **options)
    ran = 6 - part.info.unfinished
    change = compare(full, part)["same"]
    assert 2 < ran < 6
    assert (change.items, change.losses, change.unpaired) == (ran, 1, 6 - ran)

    none = evaluate(agent, name="none", budget={"max_model_calls": 0}, **options)
    assert (dict(compare(full, none)), compare(none, full).spend) == ({}, {})
    assert "nothing to compare yet" in str(compare(full, none))
    table = str(compare_many(full, [part, none]))
    part_row, none_row = (line.split() for line in table.splitlines()[2:4])
    assert (part_row[1], part_row[6]) == (f"{1 - 1 / ran:.3f}", "1")
    assert none_row == ["none", "-", "-", "-", "0", "-", "-", "-", "-"]
    assert "6 of 6 items did not run, which these scores and prices leave out" in table and "as wrong" not in table


def wrong_about(letters, db, name=None, **options):
    def guess(brief):
        return "?" if brief.input in letters else brief.input

    return evaluate(team_of(guess, db=db), words(*"abcdefgh"), name=name or letters, **{"scorers": [same]} | options)


def test_many_variants_are_corrected_together(db):
    base, six, eight, one = (wrong_about(letters, db) for letters in ("z", "abcdef", "abcdefgh", "a"))
    assert compare(base, six)["same"].significant
    found = compare_many(base, [six, eight, one])
    assert {name: (each["same"].p_value, each["same"].adjusted_p_value) for name, each in found.items()} == {
        "abcdef": (1 / 32, 2 / 32),
        "abcdefgh": (1 / 128, 3 / 128),
        "a": (1, 1),
    }
    assert [each["same"].significant for each in found.values()] == [False, True, False]
    assert "cannot tell abcdef from z" in str(found["abcdef"]) and "adjusted 0.062" in str(found["abcdef"])
    header, _, _, worst, *_ = (line.split() for line in str(found).splitlines())
    assert " ".join(header) == "evaluation same change adjusted p failed model calls tokens cost seconds"
    assert worst[:6] == ["abcdefgh", "0.000", "±", "0.000", "-1.000", "0.023*"]
    assert "\x1b" not in str(compare_many(base, {"\x1b[2J": six}))

    for others, problem in [
        ([], "others is empty"),
        (six, "others must be a list"),
        (["six"], "and not 'six'"),
        ([six, six], "Two of the evaluations are named 'abcdef'"),
        ({1: six}, "label in others must be a string"),
    ]:
        with pytest.raises(ConfigurationError, match=problem):
            compare_many(base, others)


def test_the_family_is_every_score_unless_some_are_chosen(db):
    def both(run, target):
        return {"right": run.content == target, "sure": run.content != "?"}

    base, six = (wrong_about(letters, db, scorers=[both]) for letters in ("z", "abcdef"))
    assert [each.adjusted_p_value for each in compare_many(base, {"v": six})["v"].values()] == [2 / 32, 2 / 32]
    chosen = compare_many(base, {"v": six}, scorers="right")["v"]
    assert {name: each.significant for name, each in chosen.items()} == {"right": True}
    with pytest.raises(ConfigurationError, match="Did you mean 'right'"):
        compare_many(base, [six], scorers=["rihgt"])


def test_protocols_are_corrected_in_the_same_way(db):
    team = travel_team(ScriptedModel(), db)
    protocols = {"led": "coordinate", "a": "sequential", "b": "sequential"}
    found = evaluate_protocols(team, cities(8), name="p", protocols=protocols, **TRAVEL)
    change = found.comparisons["a"]["contains"]
    assert (change.p_value, change.adjusted_p_value, change.significant) == (1 / 32, 2 / 32, False)
    assert "cannot tell a from led" in str(found) and "adjusted for 2 tests" in str(found)


async def test_comparisons_have_async_forms(db):
    first, second = [await aevaluate(team_of(echo, db=db), words("a"), name=name, scorers=[same]) for name in "ab"]
    assert (await acompare(first, second))["same"].items == 1
    assert (await acompare_many(first, [second]))["b"]["same"].items == 1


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
    assert str(table).splitlines()[1].split()[4:6] == ["0", "4"]  # No failures, and 8 calls for the 2 items that ran.
    assert "18 of 20 items did not run" in str(table)


def test_a_protocol_that_cannot_work_is_refused_before_any_is_paid_for(team, server):
    with pytest.raises(ConfigurationError, match="Did you mean 'sequential'"):
        evaluate_protocols(team, cities(1), name="p", protocols=["coordinate", "sequental"], **TRAVEL)
    assert server.requests == []


def test_the_example_finds_that_the_supervisor_helps_and_costs_more(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["evaluate.py", "--db", str(tmp_path / "example.db")])
    runpy.run_path(str(ROOT / "examples" / "evaluate.py"), run_name="__main__")
    _, sequential, hierarchical, *_ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (sequential[1], sequential[5], hierarchical[1], hierarchical[5]) == ("0.667", "2", "1.000", "6.33")
