import json
import random
import zlib
from collections import Counter

import pytest

from support import finish_script, http_model, said, speaker, start_script, wait_until
from teamtape import Agent, ConfigurationError, OpenAIChat, Team, evaluate, load_evaluation, optimize
from teamtape.evaluation.searching import halving
from teamtape.evaluation.statistics import paired_difference
from teamtape.testing import ModelServer, ScriptedModel

SKILL = {"poor": 0.1, "fair": 0.5, "good": 1.0}
ROWS = [{"input": f"Case {number} ."} for number in range(40)]
SPACE = {"reader": ["poor", "good"], "solver": ["poor", "fair", "good"]}


def by_skill(request):
    """Right by its instructions' skill, unless it is shown a wrong answer."""
    skill, case = request.messages[0].content.split()[-1], said(request).partition("Case ")[2].split()[0]
    knows = zlib.crc32(f"{speaker(request)} {case}".encode()) % 100 < 100 * SKILL[skill]
    return "right" if knows and "wrong" not in said(request) else "wrong"


def is_right(run, target):
    return run.content == "right"


def builder(url, db):
    def build(**skills):
        members = [
            Agent(
                name=name,
                instructions=skill,
                model=OpenAIChat("m", base_url=url, prices={"input": 0, "output": 1e6 * SKILL[skill]}),
            )
            for name, skill in skills.items()
        ]
        return Team(members, protocol="sequential", db=db)

    return build


@pytest.fixture
def build(server, db):
    server.script = by_skill
    return builder(server.url, db)


def test_it_finds_the_best_pays_for_each_request_once_and_confirms_on_other_rows(runtime, build, server, db):
    seen = []
    found = optimize(
        build, ROWS, name="s", scorer=is_right, space=SPACE, progress=lambda now: seen.append((now.done, now.total))
    )
    assert (found.best, found.confirmed, found.confirmation["is_right"].items) == (
        {"reader": "good", "solver": "good"},
        True,
        10,
    )
    assert max(Counter(map(said, server.requests)).values()) == 1
    assert (found.metrics.model_calls, found.grid.model_calls) == (len(server.requests), 6 * 40 * 2)
    assert sorted(trial.rows for trial in found.trials) == [15] * 4 + [30] * 2
    chose, confirmed = (
        {item.id for item in load_evaluation(name, db).items}
        for name in (found.trials[0].name, f"{found.trials[0].name}/holdout")
    )
    assert (len(chose | confirmed), found.frontier[-1].settings, seen[-1]) == (40, found.best, (140, 140))
    assert "The winner is better than the baseline" in str(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["best"] == found.best

    calls, again = len(server.requests), optimize(build, ROWS[::-1], name="s", scorer=is_right, space=SPACE)
    assert (again.best, again.metrics.model_calls, len(server.requests), db.get_evaluations()) == (
        found.best,
        calls,
        calls,
        [],
    )
    assert (db.delete_evaluation("s"), db.get_runs()) == (True, [])


def test_cost_weight_prefers_a_cheap_team_and_the_report_says_when_nothing_is_better(inline, build):
    options = {"scorer": is_right, "space": {"solver": ["good", "fair", "poor"]}}
    cheap = optimize(build, ROWS[:20], name="cheap", cost_weight=5, **options)
    assert (cheap.best, cheap.gain.difference > 0, cheap.confirmation["is_right"].difference < 0) == (
        {"solver": "poor"},
        True,
        True,
    )
    assert "The baseline won" in str(optimize(build, ROWS[:20], name="plain", **options))
    few = optimize(build, ROWS[:12], name="few", baseline={"solver": "fair"}, **options)
    assert (few.confirmed, "not shown to be better" in few.verdict) == (False, True)


@pytest.mark.slow
def test_one_budget_holds_for_all_trials_and_the_search_goes_on_to_the_same_end(inline, build, server):
    options = {"scorer": is_right, "space": {"reader": ["poor", "good"], "solver": ["poor", "good"]}}
    for calls in (7, 100):
        part = optimize(build, ROWS, name="s", budget={"max_model_calls": calls}, **options)
        assert (part.complete, part.confirmation, len(server.requests)) == (False, None, calls)
    found = optimize(build, ROWS, name="s", **options)
    calls, whole = len(server.requests), optimize(build, ROWS, name="whole", **options)
    assert (found.best, found.gain, calls) == (whole.best, whole.gain, whole.metrics.model_calls)


@pytest.mark.slow
def test_it_resumes_after_a_kill(server, tmp_path, ledger):
    async def held(request):
        if len(server.requests) > 60:
            await ledger.await_at()
        return by_skill(request)

    server.script = held
    source = """
        import sys
        from improving.test_optimize import ROWS, SPACE, builder, is_right
        from teamtape import SqliteDb, optimize

        build = builder(sys.argv[1], SqliteDb("tape.db"))
        found = optimize(build, ROWS, name="s", scorer=is_right, space=SPACE, concurrency=6)
        print(found.best, found.confirmed)
    """
    driver = start_script(tmp_path, source, server.url)
    wait_until(lambda: len(server.requests) > 60)
    driver.kill()
    driver.communicate()
    ledger.open()
    assert finish_script(start_script(tmp_path, source, server.url))[0] == "{'reader': 'good', 'solver': 'good'} True\n"
    assert sum(count - 1 for count in Counter(map(said, server.requests)).values()) <= 6


def test_models_with_one_id_at_two_endpoints_share_nothing(inline, server, db):
    server.script = ["wrong"]
    with ModelServer(["right"]) as other:
        space = {"model": [http_model(server), http_model(other)]}
        found = optimize(
            lambda model: Agent(model=model, db=db), ROWS[:4], name="s", scorer=is_right, space=space, holdout=0
        )
    assert ([trial.score for trial in found.trials], "No held-out row has a score" in found.verdict) == ([1, 0], True)


def test_with_equal_candidates_a_win_is_claimed_in_at_most_one_search_of_twenty():
    dice, wins, rows = random.Random(0), 0, [str(number) for number in range(120)]
    for _ in range(400):
        marks = {number: {id: halving.Mark(dice.random() < 0.6, 0) for id in rows} for number in range(8)}
        order = list(marks)
        for count, kept in halving.rounds(8, 80):
            order[:kept] = halving.ranked({number: marks[number] for number in order[:kept]}, rows[:count], 0)
        gain = paired_difference(*([(id, marks[number][id].score) for id in rows[80:]] for number in (0, order[0])))
        wins += gain.significant and gain.difference > 0
    assert 0 < wins <= 20


@pytest.mark.parametrize("order", [1, -1])
def test_answers_that_the_scorer_fails_on_are_no_way_to_win(inline, db, order):
    scripts = {"solid": lambda request: "0" if "7" in said(request) else "1", "junk": ["no idea"]}
    scripts["flaky"] = lambda request: "1" if "Case 1 " in said(request) else "no idea"
    found = optimize(
        lambda kind: Agent(model=ScriptedModel(scripts[kind]), db=db),
        ROWS[:12],
        name="s",
        scorer=lambda run, target: int(run.content) == 1,
        space={"kind": [*scripts][::order]},
        baseline={"kind": "junk"},
    )
    assert (found.best, found.to_dict()["confirmation"]) == ({"kind": "solid"}, {})


def test_copies_of_one_question_and_a_few_rows_confirm_nothing(inline, build):
    options = {"scorer": is_right, "space": {"solver": ["poor", "good"]}, "holdout": 0.5, "cost_weight": 0.001}
    found = optimize(build, ROWS[:4] * 8, name="copies", **options)
    assert (found.best, found.gain.items, found.confirmed) == ({"solver": "good"}, 2, False)


SETTINGS = {"top_k": 0}


def sharing_a_global(top_k):
    SETTINGS["top_k"] = top_k
    return Agent(model=ScriptedModel(), instructions=lambda: str(SETTINGS["top_k"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"solver": "good"}}, "a list of one or more values"),
        ({"space": {name: range(10) for name in "abcd"}}, "10,000 candidates"),
        ({"scorer": None}, "Say what to maximise"),
        ({"holdout": 0.01}, "0 to confirm on"),
        ({"name": "taken"}, "taken by an evaluation"),
        ({"build": lambda solver: Agent(model=ScriptedModel()), "cost_weight": 1}, "cost_weight needs prices"),
        ({"build": sharing_a_global, "space": {"top_k": [1, 2]}}, "each needs its own objects"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_spent(inline, build, server, db, options, message):
    evaluate(Agent(model=ScriptedModel(), db=db), ROWS[:1], name="taken")
    given = {"build": build, "dataset": ROWS, "name": "s", "scorer": is_right, "space": {"solver": ["good"]}}
    with pytest.raises(ConfigurationError, match=message):
        optimize(**given | options)
    assert server.requests == []


def test_equal_candidates_tie_whichever_of_them_paid_for_the_calls_that_they_share():
    marks = {0: {"row": halving.Mark(1, 0.1 + 0.2 + 0.3)}, 1: {"row": halving.Mark(1, 0.1 + (0.2 + 0.3))}}
    assert (halving.ranked(marks, ["row"], 0), halving.frontier(marks)) == ([0, 1], [0, 1])
