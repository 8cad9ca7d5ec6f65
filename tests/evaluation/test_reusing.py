"""Paying only for what changed: `regenerate` and `reuse=`."""

import itertools
from collections import Counter

import pytest

from evaluation.quiz import TRAVEL, cities, echo, same, team_of, words
from support import http_model, speaker, travel_team
from teamtape import Agent, ConfigurationError, RunStatus, SqliteDb, Team, compare, evaluate, load_evaluation, tool
from teamtape.testing import ScriptedModel


def callers_since(server, count):
    return Counter(map(speaker, server.requests[count:]))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_thousand_items_cost_six_thousand_calls_and_then_only_what_changed(on_ray, server, db):
    team, options = travel_team(http_model(server), db), TRAVEL | {"concurrency": 200}
    base = evaluate(team, cities(1000), name="base", **options)
    assert (len(server.requests), base.failed, base.scores["contains"].mean) == (6000, 0, 0.75)

    sunny = base.regenerate(name="sunny", additional_instructions="Say that it is sunny.", concurrency=200)
    assert callers_since(server, 6000) == {"travel-team": 1000}
    assert (sunny.scores["contains"].mean, sunny.metrics.reused.model_calls) == (1, 5000)

    team.members[0].instructions = "Be brief."
    brief = evaluate(team, cities(1000), name="brief", reuse=base, **options)
    # The weather is the same, so the summary's request is too.
    assert callers_since(server, 7000) == {"weather-agent": 2000}
    assert (brief.scores, brief.metrics.reused.model_calls, server.rejected) == (base.scores, 4000, [])


def test_regenerating_leaves_the_source_as_it_was(team, server, db):
    base = evaluate(team, cities(4), name="base", **TRAVEL)
    before = list(base.items)
    options = {"name": "sunny", "additional_instructions": "Say sunny.", "model": http_model(server, id="other")}
    assert base.regenerate(ids=["Town0"], **options).total == 1
    sunny = base.regenerate(**options)
    assert [body["model"] for body in server.bodies[24:]] == ["other"] * 4
    assert (sunny.scores["contains"].mean, sunny.metrics.tool_calls) == (1, 0)
    assert list(load_evaluation("base", db).items) == before
    assert [(run.status, run.content) for run in map(base.get_run, before)] == [
        (RunStatus.completed, item.content) for item in before
    ]
    again = sunny.regenerate(name="again")
    assert (len(server.requests), again.scores) == (32, base.scores)


def test_regenerating_refuses_what_it_cannot_do(team, db):
    base = evaluate(team, cities(1), name="base", **TRAVEL)
    base.regenerate(name="terse", additional_instructions="Be terse.")
    loaded = load_evaluation("base", db)
    for source, options, message in [
        (base, {"name": "terse"}, "additional_instructions was 'Be terse.' and is now None"),
        (base, {"name": "base"}, "is taken by an evaluation made by evaluate"),
        (base, {"name": "new", "ids": ["Rome"]}, "has no item with the id 'Rome'"),
        (loaded, {"name": "new"}, "Pass team="),
        (loaded, {"name": "new", "team": team}, "Pass scorers= again: contains"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            source.regenerate(**options)
    assert loaded.regenerate(name="new", team=team, scorers=TRAVEL["scorers"]).failed == 0


def test_a_regeneration_keeps_its_sources_failures_and_has_a_budget_of_its_own(team, server, db):
    options = {"concurrency": 1, **TRAVEL}
    base = evaluate(team, cities(4), name="base", budget={"max_model_calls": 19}, **options)
    redone = base.regenerate(name="redone", concurrency=1, budget={"max_model_calls": 3})
    assert (redone.total, redone.failures) == (4, {"no_source": 1})
    evaluate(team, cities(4), name="base", **options)
    other = {"name": "other", "model": http_model(server, id="other")}
    assert base.regenerate(budget={"max_model_calls": 1}, **other).failures == {"budget": 1, "unfinished": 2}
    assert (base.regenerate(**other).failed, base.regenerate(name="redone").failed, len(server.requests)) == (0, 0, 32)


def test_a_deleted_run_fails_only_its_own_item(team, db):
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    db.delete_session(base.items[0].session_id)
    assert base.get_run(base.items[0]).content == base.items[0].content
    db.delete_session(base.items[0].session_id, cascade=True)
    assert [item.content is None for item in load_evaluation("base", db).items] == [True, False]
    assert base.regenerate(name="redone").failures == {"error": 1}
    assert base.rescore([same]).items[0].scorer_errors == {"same": "Its run has been deleted."}
    assert evaluate(team, cities(2), name="other", reuse=base, **TRAVEL).metrics.model_calls == 6


def test_a_changed_tool_redoes_only_the_calls_that_see_its_result(team, server, db):
    @tool(idempotent=True)
    def get_weather(city: str) -> str:
        """Current weather in a city."""
        return f"{city} is sunny."

    base = evaluate(team, cities(4), name="base", **TRAVEL)
    changed = travel_team(team.model, db, weather=get_weather)
    other = evaluate(changed, cities(5), name="other", reuse="base", **TRAVEL)
    assert callers_since(server, 24) == {"weather-agent": 4 + 2, "travel-team": 4 + 2, "population-agent": 2}
    assert (other.scores["contains"].mean, other.metrics.reused.model_calls) == (0.4, 16)
    assert "reused    16 model calls" in str(other)
    assert "population-agent in 4 items" in str(other)
    assert compare(base, other).spend["model_calls"].difference == 0

    third = evaluate(changed, cities(5), name="third", reuse=other, **TRAVEL)
    assert (len(server.requests), third.scores, third.metrics.reused.model_calls) == (38, other.scores, 30)
    assert third.regenerate(name="fourth").metrics.model_calls == 5


def test_reusing_a_regeneration_does_not_take_its_steered_answer(team, server):
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    sunny = base.regenerate(name="sunny", additional_instructions="Say sunny.")
    plain = evaluate(team, cities(2), name="plain", reuse=sunny, **TRAVEL)
    assert (plain.scores, set(callers_since(server, 14))) == (base.scores, set())
    team.summary_instructions = "Say sunny."
    assert evaluate(team, cities(2), name="shipped", reuse=base, **TRAVEL).scores == sunny.scores


def test_a_forced_member_runs_again_however_deep_it_is(team, server, db):
    outer = Team([team], name="outer", model=team.model, db=db)
    base = evaluate(outer, cities(2), name="base", **TRAVEL)
    before = len(server.requests)
    assert evaluate(outer, cities(2), name="same", reuse=base, **TRAVEL).metrics.model_calls == 0
    forced = evaluate(outer, cities(2), name="forced", reuse=base, force=["weather-agent"], **TRAVEL)
    assert (callers_since(server, before), forced.metrics.tool_calls) == ({"weather-agent": 4}, 4)


def test_changing_a_functions_code_counts_as_a_change(inline, db):
    def finisher(brief):
        return brief.outputs["echo"]

    base = evaluate(team_of(echo, finisher, db=db), words("a"), name="base")

    def finisher(brief):
        return brief.outputs["echo"].upper()

    other = evaluate(team_of(echo, finisher, db=db), words("a"), name="other", reuse=base, trust=["echo", "finisher"])
    assert (other.items[0].content, other.items[0].reused_members) == ("A", ["echo"])


def test_repeats_stay_independent_samples(inline, server, db):
    numbers = itertools.count()
    server.script = lambda request: f"Sample {next(numbers)}"
    agent = Agent(model=http_model(server), db=db)
    base = evaluate(agent, words("a", "a"), name="base", repeats=2)
    more = evaluate(agent, words("a", "a"), name="more", repeats=3, reuse=base)
    assert [item.content for item in more.items if item.repeat < 3] == [item.content for item in base.items]
    assert len({item.content for item in more.items}) == len(server.requests) == 6


def test_a_members_failure_is_not_reused(inline, db, ledger):
    def flaky(brief):
        assert ledger.is_open()
        return "ok"

    base = evaluate(team_of(echo, flaky, db=db), words("ok"), name="base")
    ledger.open()
    other = evaluate(team_of(echo, flaky, db=db), words("ok"), name="other", reuse=base, trust=["echo", "flaky"])
    assert (base.failed, other.failed, other.items[0].reused_members) == (1, 0, ["echo"])


def test_reuse_needs_an_evaluation_in_the_same_database(inline, db, tmp_path):
    agent = Agent(model=ScriptedModel(), db=db)
    base = evaluate(agent, words("a"), name="base")
    with pytest.raises(ConfigurationError, match="in another database"):
        evaluate(agent, words("a"), name="other", reuse=base, db=SqliteDb(tmp_path / "other.db"))
    with pytest.raises(LookupError, match="no evaluation 'bass'"):
        evaluate(agent, words("a"), name="other", reuse="bass")


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_regeneration_of_the_same_request_and_its_source_each_give_their_own_replies(runtime, server, db, rebuilt):
    numbers = itertools.count()
    server.script = lambda request: str(next(numbers))
    agent, rows = Agent(name="dice", model=http_model(server), db=db), [{"input": "Roll."}]
    evaluate(agent, rows, name="base").regenerate(name="again")
    if rebuilt:
        db.rebuild_indexes()
    reused = [evaluate(agent, rows, name=f"from {name}", reuse=name) for name in ("base", "again")]
    assert ([each.items[0].content for each in reused], len(server.requests)) == (["0", "1"], 2)
