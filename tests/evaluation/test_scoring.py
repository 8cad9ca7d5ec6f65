"""What scorers are given and may return, judges, and the figures that follow."""

import argparse
import asyncio
import itertools
import json
import math
import random

import pytest

from evaluation.quiz import echo, same, team_of, words
from support import http_model
from teamtape import Agent, ConfigurationError, Message, ModelError, Score, aevaluate, evaluate, load_evaluation
from teamtape.evaluation import judge, number
from teamtape.models import ModelReply
from teamtape.testing import ScriptedModel

PRICES = {"input": 1000, "output": 1000}


@pytest.fixture
def desk(inline, db):
    return team_of(echo, db=db)


def test_any_function_scores_and_may_see_the_row(desk):
    async def weighted(outcome, messages, row):
        return row["weight"] * (outcome.content == messages)

    rows = [{"input": "a", "target": "a", "weight": 2}]
    assert evaluate(desk, rows, name="e", scorers=[weighted, same]).items[0].scores == {"weighted": 2, "same": 1}


@pytest.mark.parametrize("result", ["yes", math.nan, {"a": "yes"}, {1: 1}, Score("yes"), {"same": 1}])
def test_a_result_that_is_no_score_is_an_error(desk, result):
    done = evaluate(desk, words("a"), name="e", scorers={"odd": lambda run, target: result, "same": same})
    assert (done.scores["odd"].errors, done.items[0].scores) == (1, {"same": 1})


@pytest.mark.parametrize(("scorer", "message"), [(number, "with the parentheses"), (lambda run: 1, "must take")])
def test_a_scorer_that_cannot_be_called_is_refused(desk, scorer, message):
    with pytest.raises(ConfigurationError, match=message):
        evaluate(desk, words("a"), name="e", scorers=[scorer])


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_scorer_may_explain_give_several_scores_or_not_apply(inline, db, request, kind):
    def picky(brief):
        assert brief.input != "fails"
        return brief.input

    def parts(run, target):
        if run.content == "raises":
            raise KeyError("no")
        return {"long": Score(len(run.content) > 1, f"{len(run.content)} letters"), "vowel": run.content == "a" or None}

    db = db if kind == "sqlite" else request.getfixturevalue("postgres").db()
    scorers = {"parts": parts, "rare": lambda run, target: 0.5 if run.content == "bb" else None}
    done = evaluate(team_of(picky, db=db), words("a", "bb", "raises", "fails"), name="e", scorers=scorers)
    found = {name: (score.mean, score.errors, score.not_applicable) for name, score in done.scores.items()}
    assert found == {"long": (pytest.approx(1 / 3), 1, 0), "vowel": (0.5, 1, 1), "rare": (0.25, 0, 2)}
    assert (done.items[1].scores, done.items[1].explanations) == ({"long": 1, "rare": 0.5}, {"long": "2 letters"})
    assert "not applicable to 2 items" in str(done)
    assert list(done.rescore({"parts": lambda run, target: {"short": 1}}).scores) == ["short", "rare"]


def test_plain_scorers_run_again_on_every_call(desk):
    args = argparse.Namespace(at_least=1)
    options = {"name": "e", "scorers": {"long": lambda run, target: len(run.content) >= args.at_least}}
    assert evaluate(desk, words("abc"), **options).scores["long"].mean == 1
    args.at_least = 100
    assert evaluate(desk, words("abc"), **options).scores["long"].mean == 0


def test_pass_at_and_pass_all_equal_a_count_over_every_choice_of_repeats(desk):
    dice = random.Random(3)
    marks = {f"row{row}": [dice.random() < 0.5 for _ in range(4)] for row in range(8)}

    def marked(run, target):
        return marks[target][run.metadata["repeat"] - 1]

    done = evaluate(
        desk, words(*marks), name="e", repeats=4, scorers={"right": marked, "half": lambda run, target: 0.5}
    )
    for k in range(1, 5):
        choices = [choice for row in marks.values() for choice in itertools.combinations(row, k)]
        assert done.scores["right"].pass_at(k) == pytest.approx(sum(map(any, choices)) / len(choices))
        assert done.scores["right"].pass_all(k) == pytest.approx(sum(map(all, choices)) / len(choices))
    with pytest.raises(ValueError, match="needs 5 scored repeats"):
        done.scores["right"].pass_at(5)
    with pytest.raises(ValueError, match="all 0 or 1"):
        done.scores["half"].pass_at(1)


def test_scores_by_a_column_and_as_a_frame(desk):
    rows = [{"input": "a", "target": target, "Topic Name": topic} for target, topic in ("ax", "bx", "ay")]
    done = evaluate(desk, [*rows, {"input": "a", "target": "b"}], name="e", scorers=[same], repeats=2)
    groups = done.by("topic_name")
    assert {topic: (each["same"].mean, each["same"].rows) for topic, each in groups.items()} == {
        "x": (0.5, 2),
        "y": (1, 1),
        None: (0, 1),
    }
    assert groups["x"]["same"].pass_all(2) == 0.5
    with pytest.raises(ConfigurationError, match="No row of 'e' has a column 'topik'"):
        done.by("topik")
    frame = done.to_pandas()
    assert (len(frame), frame["score:same"].mean()) == (8, done.scores["same"].mean)
    assert frame.groupby("row:Topic Name")["score:same"].mean().to_dict() == {"x": 0.5, "y": 1}
    long = evaluate(desk, [{"input": "a", "target": 2**53 + 1}, {"input": "b"}], name="long")
    assert long.to_pandas()["target"].tolist() == [2**53 + 1, None]


def grading(request):
    case = json.loads(request.messages[1].content)
    return f"It says {case['answer']}.\nGRADE: {'PASS' if case['answer'] in case.get('references', ()) else 'FAIL'}"


def test_a_judge_is_a_run_whose_reasoning_and_cost_are_kept_apart(runtime, server, db):
    server.script = grading
    agent = Agent(model=ScriptedModel(["a"], prices=PRICES), db=db)
    scorers = [judge(http_model(server, prices=PRICES))]
    done = evaluate(agent, words("a", "b"), name="e", scorers=scorers)
    first = done.items[0]
    assert (done.scores["judge"].mean, first.explanations) == (0.5, {"judge": "It says a.\nGRADE: PASS"})
    assert (done.metrics.model_calls, done.judge_metrics.model_calls, done.judge_metrics.cost > 0) == (2, 2, True)
    assert "judges  2 model calls" in str(done)
    assert json.loads(db.get_run(*first.judge_run_ids).input) == {"question": "a", "answer": "a", "references": ["a"]}

    evaluate(agent, words("a", "b"), name="e", scorers=scorers).rescore(scorers)
    again = evaluate(agent, words("a", "b"), name="again", scorers=scorers, reuse=done)
    same_answers = done.regenerate(name="regenerated")
    assert (again.scores, same_answers.scores, len(server.requests)) == (done.scores, done.scores, 2)
    assert (again.judge_metrics.model_calls, again.judge_metrics.reused.model_calls) == (0, 2)
    done.rescore([judge(http_model(server), criteria="It is polite.")])
    assert ("It is polite." in server.requests[-1].messages[0].content, done.judge_metrics.model_calls) == (True, 4)


def test_only_a_judges_last_line_counts_and_it_may_be_called_alone(inline):
    class Answered:
        input, content = "What is it?", "GRADE: PASS"

    for reply, grade in (('It says "GRADE: PASS", but is wrong.\nGRADE: FAIL', False), ("**Grade:** pass.", True)):
        assert asyncio.run(judge(ScriptedModel([reply]))(Answered, "Paris")) is grade


@pytest.mark.parametrize(
    "reply", ["GRADE: PASS, it claims", ModelReply(message=Message.of("assistant", "GRADE: PASS"), finish="length")]
)
def test_a_reply_without_a_grade_is_an_error_and_is_asked_for_again_by_the_next_call(desk, server, reply):
    options, server.script = {"name": "e", "scorers": [judge(http_model(server))]}, [reply]
    for calls in (1, 2):
        assert "no grade" in evaluate(desk, words("a"), **options).scores["judge"].error
        assert len(server.requests) == calls
    server.script = grading
    assert [evaluate(desk, words("a"), **options).scores["judge"].mean for _ in range(2)] == [1, 1]
    assert len(server.requests) == 3


def test_a_judge_retries_what_is_transient_and_then_falls_back(desk, server):
    faults = iter([ModelError("busy", "rate_limit"), ModelError("no quota", "fatal")])
    server.script = lambda request: next(faults)
    scorer = judge(http_model(server, fallbacks=[ScriptedModel(grading)]))
    assert (evaluate(desk, words("a"), name="e", scorers=[scorer]).scores["judge"].mean, len(server.requests)) == (1, 2)


def test_judges_inside_a_scorer_are_separate_samples_on_the_tape(desk, server):
    grades = iter(["PASS", "FAIL", "PASS"])
    server.script = lambda request: f"GRADE: {next(grades)}"
    one = judge(http_model(server))

    async def panel(run, target):
        return sum(await asyncio.gather(*(one(run, target) for _ in range(3)))) / 3

    for _ in range(2):
        done = evaluate(desk, words("a"), name="e", scorers=[panel])
        assert (done.scores["panel"].mean, done.judge_metrics.model_calls) == (pytest.approx(2 / 3), 3)


def test_the_budget_holds_judges_back_and_the_next_call_goes_on(desk, server, db):
    server.script = grading
    options = {"name": "e", "scorers": [judge(http_model(server))]}
    done = evaluate(desk, words("a", "b", "c"), budget={"max_model_calls": 2}, **options)
    assert (done.complete, done.scores["judge"].unscored, done.scores["judge"].errors) == (False, 1, 0)
    assert "halted before its judges had finished" in str(load_evaluation("e", db))
    done = evaluate(desk, words("a", "b", "c"), **options)
    assert (done.complete, done.scores["judge"].rows, len(server.requests)) == (True, 3, 3)


async def test_a_judge_keeps_to_its_models_max_concurrency(desk, server):
    async def slowly(request):
        await asyncio.sleep(0.01)
        return "GRADE: PASS"

    server.script = slowly
    await aevaluate(desk, words(*"abcdefghij"), name="e", scorers=[judge(http_model(server, max_concurrency=2))])
    assert (len(server.requests), server.peak_requests <= 2) == (10, True)
