"""`user=` and `environment=`."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import types

import pytest

from evaluation.quiz import echo, same, team_of, words
from support import SHARED, finish_script, http_model, said, speaker, start_script, wait_until
from teamtape import (
    Agent,
    ConfigurationError,
    Hierarchical,
    RunNotContinuableError,
    Team,
    aevaluate,
    evaluate,
    load_evaluation,
    tool,
)
from teamtape.evaluation import judge
from teamtape.models import ToolCall
from teamtape.testing import ScriptedModel, call


def spoken(messages):
    return [(message.role, message.content) for message in messages if message.role != "system"]


def from_the_row(row, messages):
    return next(iter(row["later"][sum(message.role == "user" for message in messages) - 1 :]), None)


def counting_turns(request):
    return f"Answer {sum(message.role == 'user' for message in request.messages)}"


def test_a_function_plays_the_user_and_the_team_remembers_every_turn(runtime, db):
    agent, seen = Agent(model=ScriptedModel(counting_turns), db=db), []
    rows = [
        {"input": "0", "later": list("1234"), "target": "Answer 5"},
        {"input": "0", "later": ["Bye. END", "x"], "target": "Answer 1"},
    ]

    def whole(run, target, messages):
        seen.append(len(messages))
        return True

    options = {"name": "e", "user": from_the_row, "stop_on": "END", "scorers": [same, whole]}
    done = evaluate(agent, rows, **options)
    assert (done.scores["same"].mean, done.metrics.model_calls, agent.add_history_to_context) == (1, 6, False)
    assert spoken(done.get_messages(done.items[0]))[-3:] == [
        ("assistant", "Answer 4"),
        ("user", "4"),
        ("assistant", "Answer 5"),
    ]
    load_evaluation("e", db).rescore([whole])
    redone = done.regenerate(name="redone")
    assert (redone.metrics.model_calls, redone.metrics.reused.model_calls, sorted(seen)) == (2, 4, [2] * 3 + [10] * 3)
    short = evaluate(agent, rows, **options | {"name": "short", "max_turns": 2, "reuse": True})
    assert (short.items[0].content, short.metrics.model_calls) == ("Answer 2", 0)
    assert "max_turns ended 1 conversation" in str(short)


def test_an_agent_plays_the_user_on_the_tape_with_its_cost_apart(runtime, server, db):
    def plays(request):
        if speaker(request) == "judge":
            return "GRADE: PASS"
        turns = sum(message.role == "assistant" for message in request.messages)
        return (
            counting_turns(request)
            if speaker(request) == "clerk"
            else "Thanks. ###STOP###"
            if turns == 3
            else f"More {turns}"
        )

    server.script, model = plays, http_model(server)
    user = Agent(name="customer", model=model, instructions=lambda run_context: run_context.metadata["row"]["goal"])
    team, rows = (
        team_of(Agent(name="clerk"), db=db, model=model),
        [{"input": "Hello.", "goal": "Get a refund.", "target": "secret"}],
    )
    options = {"user": user, "scorers": [judge(model)]}
    done = evaluate(team, rows, name="e", **options)
    assert [each.model_calls for each in (done.metrics, done.user_metrics, done.judge_metrics)] == [3, 3, 1]
    last = [request for request in server.requests if speaker(request) == "customer"][-1]
    assert [text for _, text in spoken(last.messages)[1:]] == [
        "Hello.",
        "Answer 1",
        "More 1",
        "Answer 2",
        "More 2",
        "Answer 3",
    ]
    assert ("Get a refund." in said(last), "secret" in said(last), "More 1" in said(server.requests[-1])) == (
        True,
        False,
        True,
    )
    again = evaluate(team, rows, name="again", offline=True, **options)
    assert (again.scores, again.user_metrics.reused.model_calls, len(server.requests)) == (done.scores, 3, 7)

    for calls in range(1, 8):
        thrifty = evaluate(team, rows, name="thrifty", budget={"max_model_calls": calls}, **options)
        assert (len(server.requests) - 7, thrifty.complete) == (calls, calls == 7)
    assert thrifty.scores == done.scores
    evaluate(team, rows, name="rebuilt", budget={"max_model_calls": 4}, environment=dict, **options)
    spend = evaluate(team, rows, name="rebuilt", environment=dict, **options).user_metrics
    assert (spend.model_calls, spend.reused.model_calls) == (3, 0)


def test_a_conversation_goes_on_with_what_the_user_said_and_a_users_fault_is_not_the_teams(inline, db, ledger):
    numbers = itertools.count()

    def user(messages):
        assert len(messages) < 4 or ledger.is_open(), "The user is away."
        return f"Turn {next(numbers)}" if len(messages) < 6 else None

    agent = Agent(model=ScriptedModel(counting_turns), db=db)
    first = evaluate(agent, words("a"), name="e", user=user)
    assert (first.failures, first.complete, "The user is away." in first.items[0].error) == ({"user": 1}, False, True)
    ledger.open()
    done = evaluate(agent, words("a"), name="e", user=user)
    assert [text for role, text in spoken(done.get_messages(done.items[0])) if role == "user"] == [
        "a",
        "Turn 0",
        "Turn 1",
    ]
    with pytest.raises(ConfigurationError, match="the user differs in its code"):
        evaluate(agent, words("a"), name="e", user=lambda: None)


class Shop:
    def __init__(self, row, ledger):
        self.cart, self.ledger = [row["input"]], ledger

    def outcome(self):
        return self.cart

    def close(self):
        self.ledger.add(self.cart[0], "closed")


def add(run_context) -> str:
    run_context.environment.cart.append("added")
    return f"{len(run_context.environment.cart)} in the cart"


@pytest.mark.parametrize("form", ["object", "manager", "generator"])
def test_every_member_and_turn_of_an_item_shares_one_environment_which_is_closed(runtime, db, ledger, form):
    def generator(row):
        with contextlib.closing(Shop(row, ledger)) as shop:
            yield shop

    def counter(brief, run_context):
        run_context.environment.cart.append("counted")
        return "Counted."

    def boss(brief, run_context):
        run_context.environment.cart.append("decided")
        return {"action": "finish" if brief.steps else "delegate", "assignee": "a", "task": "Add.", "reason": "r"}

    make = {
        "object": lambda row: Shop(row, ledger),
        "manager": contextlib.contextmanager(generator),
        "generator": generator,
    }
    inner = Team([Agent(name="a", tools=[add])], name="inner", protocol=Hierarchical(supervisor=boss))
    team = team_of(inner, Agent(name="plain"), counter, db=db, model=ScriptedModel())
    rows = [{"input": text, "later": ["Again."]} for text in "xy"]
    scorers = {
        "all": lambda run, target, row, outcome: (
            outcome == [row["input"], *["decided", "added", "decided", "counted"] * 2]
        )
    }
    done = evaluate(team, rows, name="e", environment=make[form], user=from_the_row, repeats=2, scorers=scorers)
    assert (done.scores["all"].mean, sorted(ledger.entries("closed"))) == (1, list("xxyy")), done.items[0]
    assert done.rescore(scorers).scores == done.regenerate(name="redone").scores
    with pytest.raises(RunNotContinuableError, match="worked in an environment"):
        team.continue_run(done.get_run(done.items[0]), rerun="counter")


def test_an_item_that_a_budget_stopped_is_rebuilt_at_no_new_model_cost(inline, server, db, ledger):
    agent = Agent(model=http_model(server), tools=[add], db=db)
    options = {"name": "e", "environment": lambda row: Shop(row, ledger), "user": from_the_row}
    rows = [{"input": "x", "later": ["Again."]}]
    assert evaluate(agent, rows, budget={"max_model_calls": 3}, **options).failures == {"budget": 1}
    [item] = evaluate(agent, rows, **options).items
    assert (item.outcome, len(server.requests), ledger.entries("closed")) == (["x", "added", "added"], 4, ["x", "x"])
    assert (item.metrics.model_calls, item.metrics.reused.model_calls, item.metrics.tool_calls) == (4, 0, 2)


@pytest.mark.parametrize("stage", ["make", "outcome", "close"])
def test_an_environments_fault_is_not_the_teams_and_the_item_goes_on_later(inline, db, ledger, stage):
    class Fragile:
        def __init__(self, row):
            self.check("make")

        def check(self, now):
            assert now != stage or ledger.is_open(), "Broken."

        def outcome(self):
            return self.check("outcome")

        def close(self):
            self.check("close")

    agent = Agent(model=ScriptedModel(), db=db)
    first = evaluate(agent, words("a"), name="e", environment=Fragile)
    assert (first.failures, first.complete) == ({"environment": 1}, False)
    ledger.open()
    done = evaluate(agent, words("a"), name="e", environment=Fragile)
    assert (done.failed, done.metrics.model_calls) == (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_turns": 2}, "there is no user="),
        ({"user": "Hello."}, "an Agent, or a function"),
        ({"user": lambda history: None}, "not history"),
        ({"environment": {}}, "a function of the row"),
        ({"environment": dict}, "gpu has ray_options"),
    ],
)
def test_what_cannot_work_is_refused(inline, db, options, message):
    team = team_of(Agent(name="gpu", tools=[add], ray_options={"num_cpus": 1}), db=db, model=ScriptedModel())
    with pytest.raises(ConfigurationError, match=message):
        evaluate(team, words("a"), name="e", **options)


@pytest.mark.slow
def test_an_environment_that_a_crash_took_is_rebuilt_and_a_killer_fails_alone(on_ray, server, db, ledger):
    def add(run_context) -> str:
        cart = run_context.environment.cart
        cart.append("added")
        if len(cart) == 3 and (cart[0] == "killer" or (cart[0] == "once" and not ledger.is_open())):
            ledger.open(cart[0] if cart[0] == "killer" else "gate")
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{len(cart)} in the cart"

    agent = Agent(model=http_model(server), tools=[add], db=db)
    options = {"environment": lambda row: Shop(row, ledger), "user": from_the_row}
    [item] = evaluate(agent, [{"input": "once", "later": ["Again."]}], name="once", **options).items
    assert (item.outcome, item.metrics.model_calls, len(server.requests)) == (["once", "added", "added"], 4, 4)
    done = evaluate(agent, [{"input": text, "later": ["Again."]} for text in ("a", "killer", "b")], name="e", **options)
    assert [item.outcome for item in done.items] == [["a", "added", "added"], None, ["b", "added", "added"]]
    assert ("killed its process" in done.items[1].error, db.get_runs(status="running")) == (True, [])


@pytest.mark.slow
def test_a_killed_drivers_items_are_rebuilt(server, db, ledger, tmp_path):
    source = """
        import sys
        from evaluation.test_conversations import Shop, add, from_the_row
        from support import Ledger
        from teamtape import Agent, OpenAIChat, SqliteDb, connect, evaluate

        connect(inline=True)
        ledger = Ledger(sys.argv[2])

        def user(row, messages):
            ledger.add("asked")
            ledger.wait_at()
            return from_the_row(row, messages)

        agent = Agent(model=OpenAIChat("m", base_url=sys.argv[1]), tools=[add], db=SqliteDb("tape.db"))
        rows = [{"input": "x", "later": ["Again."]}]
        print(evaluate(agent, rows, name="e", user=user, environment=lambda row: Shop(row, ledger)).items[0].outcome)
    """
    driver = start_script(tmp_path, source, server.url, ledger.folder)
    wait_until(ledger.entries)
    driver.kill()
    driver.communicate()
    ledger.open()
    assert finish_script(start_script(tmp_path, source, server.url, ledger.folder))[0] == "['x', 'added', 'added']\n"
    assert len(server.requests) == 4


async def test_two_callers_with_one_name_take_turns(inline, server, db, ledger):
    agent, options = (
        Agent(model=http_model(server), tools=[add], db=db),
        {"name": "e", "environment": lambda row: Shop(row, ledger)},
    )
    both = await asyncio.gather(*(aevaluate(agent, words(*"abc"), **options) for _ in range(2)))
    assert ([each.failed for each in both], len(server.requests), len(ledger.entries("closed"))) == ([0, 0], 6, 3)


def test_what_an_environment_a_user_or_a_scorer_changes_is_its_own_copy(runtime, db):
    def user(row):
        row["cart"].append("user")

    def meddles(run, target, row):
        run.content = "changed"
        return row["cart"] == []

    agent = Agent(model=ScriptedModel([call("add"), "Done."]), tools=[add], db=db)
    rows, options = [{"input": "Go.", "target": "Done.", "cart": []}], {"user": user, "scorers": [meddles, same]}
    done = evaluate(agent, rows, name="e", environment=lambda row: types.SimpleNamespace(cart=row["cart"]), **options)
    assert done.items[0].scores == {"meddles": 1, "same": 1}


def as_recorded(message):
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls") or ()]
    return message["role"], message["content"] or "", calls


def as_sent(message):
    return message.role, message.content or "", [(each.name, each.arguments) for each in message.tool_calls]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_tau_benchs_conversations_replay_exactly_and_give_its_table(on_ray, server, db):
    if not (path := SHARED / "data" / "tau_bench" / "airline.jsonl").exists():
        pytest.skip("shared data: tau_bench is absent")
    trials = {(each["task"], each["trial"] + 1): each for each in map(json.loads, path.read_text().splitlines())}
    recorded = {f"{task}/{repeat}": [*map(as_recorded, each["messages"])] for (task, repeat), each in trials.items()}
    wrong = []

    def agents_model(request):
        whole, sent = recorded[request.messages[0].content.split()[-1]], [*map(as_sent, request.messages[1:])]
        if sent != whole[: len(sent)]:
            wrong.append(sent)
        if len(sent) == len(whole):  # The benchmark stopped at this message or result.
            return "Goodbye."
        _, text, calls = whole[len(sent)]
        return [*filter(None, [text]), *(ToolCall(id="", name=name, arguments=arguments) for name, arguments in calls)]

    class Recording:
        def __init__(self, row):
            self.results, self.reward = (
                [each["content"] for each in row["messages"] if each["role"] == "tool"],
                row["reward"],
            )

        def outcome(self):
            return {"reward": self.reward, "unused": len(self.results)}

    def next_result(run_context, **arguments):
        return run_context.environment.results.pop(0)

    def user(row, messages):
        return next((each["content"] for each in row["messages"][len(messages) :]), None)

    names = {name for messages in recorded.values() for _, _, calls in messages for name, _ in calls}
    agent = Agent(
        model=http_model(server),
        instructions=lambda run_context: f"Trial {run_context.metadata['item']}",
        tools=[tool(next_result, name=name, parameters={"type": "object"}) for name in sorted(names)],
        db=db,
    )
    rows = [
        each | {"id": f"{task}/{repeat}", "input": each["messages"][0]["content"]}
        for (task, repeat), each in trials.items()
    ]
    scorers = {
        "reward": lambda run, target, outcome: outcome["reward"],
        "used": lambda run, target, outcome: not outcome["unused"],
    }
    options, server.script = {"id": "id", "user": user, "environment": Recording, "scorers": scorers}, agents_model
    done = evaluate(agent, rows, name="tau", **options)
    assert (wrong, done.failed, done.scores["used"].mean, len(server.requests)) == ([], 0, 1, 2454 + 51 + 2)
    again = evaluate(agent, rows, name="offline", offline=True, **options)
    assert (again.scores, again.failed, len(server.requests)) == (done.scores, 0, 2507)

    # The four trials of a task open with different words, so they were four rows. Here they are one row's repeats.
    rewards = {item.id: item.scores["reward"] for item in done.items}
    tasks = words(*sorted({str(task) for task, _ in trials}))
    table = evaluate(
        team_of(echo, db=db),
        tasks,
        name="table",
        repeats=4,
        scorers={"reward": lambda run, target: rewards[f"{target}/{run.metadata['repeat']}"]},
    ).scores["reward"]
    assert [round(table.pass_all(k), 3) for k in range(1, 5)] == [0.420, 0.273, 0.220, 0.200]
    assert [round(table.pass_at(k), 3) for k in range(1, 5)] == [0.420, 0.567, 0.660, 0.720]
