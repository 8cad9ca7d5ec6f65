import argparse
import asyncio
import signal
import string
from collections import Counter
from contextlib import ExitStack

import pandas
import pytest

from evaluation.quiz import TRAVEL, cities, echo, same, team_of, words
from support import (
    finish_script,
    get_weather,
    http_model,
    run_script,
    said,
    speaker,
    start_script,
    travel_team,
    wait_until,
)
from teamtape import (
    Agent,
    ConfigurationError,
    Limits,
    ModelError,
    OutcomeUnknown,
    RunStatus,
    aevaluate,
    evaluate,
    load_evaluation,
    tool,
)
from teamtape.testing import ModelServer, ScriptedModel
from teamtape.testing.scripted_model import play

DRIVER = """
    import sys

    from evaluation.quiz import TRAVEL, cities
    from support import travel_team
    from teamtape import OpenAIChat, SqliteDb, connect, evaluate

    url, runtime, rows, concurrency = sys.argv[1:]
    connect(inline=runtime == "inline")
    team = travel_team(OpenAIChat("m", base_url=url), SqliteDb("tape.db"))
    evaluate(team, cities(int(rows)), name="base", concurrency=int(concurrency), **TRAVEL)
"""


def answering_only(count, answered):
    """A script that answers so many requests, and leaves the others in flight for good."""
    limit = len(answered) + count

    async def script(request):
        if len(answered) >= limit:
            await asyncio.Event().wait()
        answered.append(said(request))
        return await play(None, request)

    return script


def replies_on_tape(db):
    runs = [each for run in db.get_runs(limit=1000) for each in (run, *run.member_responses)]
    return sum(message.role == "assistant" for run in runs for message in run.messages)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_killed_three_times_it_repeats_only_the_calls_in_flight(on_ray, db, tmp_path):
    answered, in_flight = [], 0
    with ExitStack() as stack:
        # Each life has more room than the runs that wait for the last one's lease, and so need not wait itself.
        for runtime, concurrency in (("inline", 4), ("inline", 8), ("ray", 16)):
            server = stack.enter_context(ModelServer(answering_only(51, answered)))
            driver = start_script(tmp_path, DRIVER, server.url, runtime, 40, concurrency)
            stack.callback(driver.kill)
            wait_until(lambda server=server: len(server.requests) > 51 and replies_on_tape(db) == len(answered), 120)
            driver.kill()
            driver.wait()
            in_flight += len(server.requests) - 51
            assert not load_evaluation("base", db).complete
        server = stack.enter_context(ModelServer(answering_only(1000, answered)))
        base = evaluate(travel_team(http_model(server), db), cities(40), name="base", **TRAVEL)

    assert [item.scores["contains"] for item in base.items] == [number % 4 > 0 for number in range(40)]
    assert (len(answered), len(set(answered))) == (240, 240)
    assert base.metrics.model_calls >= 240 + in_flight > 240


def test_ctrl_c_interrupts_the_runs_and_does_not_cancel_them(team, server, db, tmp_path):
    answered = []
    server.script = answering_only(15, answered)
    driver = start_script(tmp_path, DRIVER, server.url, "inline", 6, 2)
    wait_until(lambda: len(server.requests) > 15 and replies_on_tape(db) == 15)
    driver.send_signal(signal.SIGINT)
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        finish_script(driver)
    assert {run.status for run in db.get_runs()} == {RunStatus.completed, RunStatus.running}

    server.script = answering_only(100, answered)
    base = evaluate(team, cities(6), name="base", **TRAVEL)
    assert (base.failed, len(answered), len(set(answered))) == (0, 36, 36)


def test_the_budget_holds_for_the_whole_batch_and_can_be_raised(team, server):
    for cap, total in ((20, 20), (20, 20), (33, 33)):
        base = evaluate(team, cities(10), name="base", concurrency=2, budget=Limits(max_model_calls=cap), **TRAVEL)
        assert len(server.requests) == base.metrics.model_calls == total
        assert (base.complete, base.total, set(base.failures)) == (False, 10, {"budget", "unfinished"})
        assert f"max_model_calls={cap}" in base.halted
        assert "base is incomplete" in str(base)
    base = evaluate(team, cities(10), name="base", **TRAVEL)
    assert (len(server.requests), base.failed, base.halted, base.scores["contains"].mean) == (60, 0, None, 0.7)


def test_a_spent_quota_halts_it_and_it_goes_on_in_the_middle_of_a_run(team, server):
    async def until_the_quota_is_spent(request):
        if "Town2" in said(request) and speaker(request) == "weather-agent" and request.messages[-1].role == "tool":
            raise ModelError("Your quota is spent.", "fatal")
        return await play(None, request)

    server.script = until_the_quota_is_spent
    base = evaluate(team, cities(5), name="base", concurrency=1, **TRAVEL)
    assert base.failures == {"fatal": 1, "unfinished": 2}
    assert "quota is spent" in base.halted
    server.script = None
    assert evaluate(team, cities(5), name="base", **TRAVEL).failed == 0
    repeated = [text for text, count in Counter(map(said, server.requests)).items() if count > 1]
    assert all("Town2" in text for text in repeated)
    assert sum("weather-agent." in text for text in repeated) == 1


def test_a_failure_stands_unless_it_is_asked_to_be_retried(inline, server, db):
    agent = Agent(model=http_model(server, retries=0), db=db)
    server.script = [ModelError("Overloaded.", "transient")]
    assert evaluate(agent, words("a"), name="e").failures == {"error": 1}
    server.script = None
    assert (evaluate(agent, words("a"), name="e").failed, len(server.requests)) == (1, 1)
    assert (evaluate(agent, words("a"), name="e", retry_failed=True).failed, len(server.requests)) == (0, 2)


def test_retrying_a_failure_asks_only_the_member_that_failed(inline, db, ledger):
    def first(brief):
        ledger.add("first")
        return "a"

    def second(brief):
        assert ledger.is_open()
        return "b"

    assert evaluate(team_of(first, second, db=db), words("b"), name="e").failures == {"aborted": 1}
    ledger.open()
    assert evaluate(team_of(first, second, db=db), words("b"), name="e", retry_failed=True).items[0].content == "b"
    assert ledger.entries() == ["first"]


def test_a_paused_item_is_scored_once_a_person_has_let_it_finish(inline, db):
    agent = Agent(model=ScriptedModel(), tools=[tool(lambda: "paid", name="pay", requires_confirmation=True)], db=db)
    rows = [{"input": "Pay.", "target": "paid"}]
    first = evaluate(agent, rows, name="e", scorers=[same])
    run = first.get_run(first.items[0])
    run.requirements[0].confirm()
    agent.continue_run(run)
    assert (first.scores["same"].mean, evaluate(agent, rows, name="e", scorers=[same]).scores["same"].mean) == (0, 1)


def test_an_unknown_outcome_is_retried_only_on_request(inline, db, ledger):
    def fetch() -> str:
        ledger.add("fetched")
        if len(ledger.entries()) == 1:
            raise OutcomeUnknown("The line went dead.")
        return "ok"

    agent = Agent(model=ScriptedModel(), tools=[fetch], db=db)
    for _ in range(2):
        assert evaluate(agent, words("ok"), name="e").failures == {"paused": 1}
    assert (evaluate(agent, words("ok"), name="e", on_unknown_outcome="retry").failed, len(ledger.entries())) == (0, 2)


def test_new_rows_and_repeats_are_added_in_any_order(team, server):
    options = TRAVEL | {"id": None}
    evaluate(team, cities(2), name="base", **options)
    resaved = [{name.upper(): row[name] for name in reversed(row)} for row in reversed(cities(3))]
    assert (evaluate(team, resaved, name="base", **options).total, len(server.requests)) == (3, 18)
    assert (evaluate(team, cities(3), name="base", repeats=2, **options).total, len(server.requests)) == (6, 36)
    with pytest.raises(ConfigurationError, match="can be raised but not lowered"):
        evaluate(team, cities(3), name="base", **options)


async def test_two_callers_with_one_name_pay_once(team, server):
    both = await asyncio.gather(*(aevaluate(team, cities(5), name="base", **TRAVEL) for _ in range(2)))
    assert ([each.scores["contains"].mean for each in both], len(server.requests)) == ([0.6, 0.6], 30)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (cities(1), {}, "the row 'Town1', whose input was .* was edited or removed"),
        ([cities(1)[0] | {"sky": "wet"}, *cities(3)[1:]], {}, r"the row 'Town0' \(Row 1\) has another target"),
        ([row | {"note": 1} for row in cities(2)], {}, "has another value for 'note'"),
        (cities(2), {"input": lambda row: row["city"]}, "has another input"),
        (cities(2), {"limits": {"max_steps": 3}}, "limits was {} and is now {'max_steps': 3}"),
    ],
)
def test_a_changed_data_set_is_refused_with_what_changed(team, db, rows, options, message):
    evaluate(team, cities(2), name="base", **TRAVEL)
    with pytest.raises(ConfigurationError, match=message):
        evaluate(team, rows, name="base", **TRAVEL | options)
    assert load_evaluation("base", db).total == 2


def sunny(city: str) -> str:
    """Current weather in a city."""
    return f"{city} is sunny."


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda team: setattr(team.members[0], "instructions", "Be brief."), "weather-agent differs in its system"),
        (
            lambda team: setattr(team.members[0], "tools", [tool(name=get_weather.name, idempotent=True)(sunny)]),
            "changed: travel-team > weather-agent differs in its tool get_weather\\.",
        ),
        (lambda team: setattr(team.members[1], "model", ScriptedModel()), "population-agent differs in its model"),
        (lambda team: team.members.pop(), "travel-team > population-agent is gone"),
        (lambda team: setattr(team, "protocol", "sequential"), "travel-team differs in its system prompt, protocol"),
    ],
)
def test_a_changed_team_is_refused_with_what_changed(team, change, message):
    evaluate(team, cities(1), name="base", **TRAVEL)
    change(team)
    with pytest.raises(ConfigurationError, match=message):
        evaluate(team, cities(2), name="base", **TRAVEL)
    assert evaluate(team, cities(2), name="base", accept_changes=True, **TRAVEL).total == 2


def test_what_the_code_writes_to_is_no_change_but_what_it_reads_is(inline, db):
    table, log, count = {"a": "A"}, [], 0

    class Memo:
        def __init__(self):
            self.seen = {}

        def note(self, key):
            self.seen[key] = len(log)

    memo = Memo()

    def worker(brief):
        nonlocal count
        count += 1
        log.append(brief.input)
        memo.note(brief.input)
        return table.get(brief.input, "?")

    evaluate(team_of(worker, echo, db=db), words("a"), name="e")
    evaluate(team_of(worker, echo, db=db), words("a", "b"), name="e")
    assert (count, log, memo.seen) == (2, ["a", "b"], {"a": 1, "b": 2})
    table["b"] = "B"
    with pytest.raises(ConfigurationError, match="desk > worker differs in its code"):
        evaluate(team_of(worker, echo, db=db), words("a", "b"), name="e")


def test_a_new_process_with_empty_caches_and_other_hash_seeds_goes_on(tmp_path):
    source = """
        import sys
        from teamtape import Agent, Hierarchical, SqliteDb, Team, connect, evaluate
        from teamtape.testing import ScriptedModel

        CACHE, STOP_WORDS, calls = {}, {"a", "an", "the"}, 0

        def look_up(word: str) -> str:
            global calls
            calls += 1
            CACHE[word] = word not in STOP_WORDS
            return word

        def supervise(request):
            if "There is no work yet" in request.messages[-1].content:
                return {"action": "delegate", "assignee": "clerk", "reason": "", "task": look_up("x")}
            return {"action": "finish", "reason": "", "assignee": None, "task": None}

        connect(inline=True)
        if "prefilled" in sys.argv:
            CACHE["one"] = False
        protocol = Hierarchical(supervisor=Agent(name="boss", model=ScriptedModel(supervise)))
        team = Team([Agent(name="clerk", tools=[look_up])], protocol=protocol, model=ScriptedModel())
        result = evaluate(team, [{"input": word} for word in sys.argv[1:]], name="e", db=SqliteDb("tape.db"))
        print(result.total, result.failed)
    """
    assert run_script(tmp_path, source, "one", PYTHONHASHSEED="1")[0] == "1 0\n"
    assert run_script(tmp_path, "\n" + source, "one", "two", PYTHONHASHSEED="2")[0] == "2 0\n"
    with pytest.raises(AssertionError, match="clerk differs in its tool look_up, or in a variable that this reads"):
        run_script(tmp_path, source, "one", "two", "prefilled")


@pytest.mark.parametrize(
    "make",
    [
        lambda value: argparse.Namespace(top_k=value),
        lambda value: string.Template(f"top {value}"),
        lambda value: pandas.DataFrame({"top_k": [value], "name": ["k"]}),
        lambda value: dict.fromkeys("ab" if value == 1 else "ba"),
        lambda value: Counter(seen=value),
    ],
)
def test_a_change_inside_any_object_that_a_tool_holds_is_asked_about(inline, db, make):
    def agent_with(value):
        held = make(value)

        def look() -> str:
            if isinstance(held, Counter):
                held.update(["calls"])
            return str(held)

        return Agent(model=ScriptedModel(), tools=[look], db=db)

    evaluate(agent_with(1), words("a"), name="e")
    assert evaluate(agent_with(1), words("a", "b"), name="e").total == 2
    with pytest.raises(ConfigurationError, match="differs in its tool look"):
        evaluate(agent_with(2), words("a", "b", "c"), name="e")


def test_a_changed_dependency_is_asked_about_and_a_new_key_is_not(inline, db):
    def agent_with(**dependencies):
        return Agent(model=ScriptedModel(), dependencies=dependencies, db=db)

    evaluate(agent_with(top_k=1, api_key="sk-1111111111"), words("a"), name="e")
    evaluate(agent_with(top_k=1, api_key="sk-2222222222"), words("a"), name="e")
    with pytest.raises(ConfigurationError, match="differs in its dependencies"):
        evaluate(agent_with(top_k=9, api_key="sk-2222222222"), words("a"), name="e")
