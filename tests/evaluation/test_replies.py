"""Invariant 14: only a model's reply to an identical request is taken from the tape."""

import asyncio
import itertools
import random
import zlib
from collections import Counter

import pytest

from evaluation.quiz import TRAVEL, cities, same, team_of, words
from support import (
    QUESTION,
    await_until,
    finish_script,
    http_model,
    said,
    start_script,
    travel_team,
    wait_until,
)
from teamtape import (
    Agent,
    Compaction,
    ConfigurationError,
    Message,
    ModelError,
    OpenAIChat,
    SqliteDb,
    Team,
    aevaluate,
    compare,
    evaluate,
    tool,
)
from teamtape.models import ModelReply
from teamtape.protocols import Ask, Finish
from teamtape.testing import ModelServer, ScriptedModel, call, replay


@pytest.fixture(params=["sqlite", "postgres"])
def any_db(request, db):
    return db if request.param == "sqlite" else request.getfixturevalue("postgres").db()


def counting(server):
    numbers = itertools.count()
    server.script = lambda request: f"Sample {next(numbers)}"


def digesting(request):
    """Any change in the request changes the reply."""
    mark = zlib.crc32(repr([said(request), [each.description for each in request.tools]]).encode())
    own = [each for each in request.tools if each.name != "delegate_task_to_member"]
    if request.tools and request.tool_choice != "none" and not any(each.role == "tool" for each in request.messages):
        names = request.tools[-1].parameters["properties"].get("member_id", {}).get("enum", ())
        return [call(each.name) for each in own] + [
            call(request.tools[-1].name, member_id=name, task="Look.") for name in names
        ]
    return f"Answer {mark % 1000}."


EDITS = {
    "instructions": ["Be brief.", "Be kind."],
    "file": ["old", "new"],
    "setting": [1, 9],
    "dependency": ["x", "y"],
    "permissions": [[], ["pay"]],
    "limits": [None, None, {"max_model_calls": 3}, {"max_tokens": 150}, {"max_tool_calls": 1}],
    "hook": ["", " Regards."],
    "suffix": ["!", "?"],
    "protocol": ["sequential", "coordinate", "broadcast"],
    "order": [False, True],
    "rows": ["ab", "ba", "abc", "aa"],
    "target": ["1", "2"],
    "state": [{}, {"tier": "gold"}],
    "temperature": [None, 0.5],
    "price": [1, 7],
}


def evaluated(setup, server, db, folder, **options):
    (folder / "facts").write_text(setup["file"])
    settings = {"top_k": setup["setting"]}

    def read(run_context) -> str:
        facts = (folder / "facts").read_text()
        return f"{facts} {settings['top_k']} {run_context.dependencies['key']} {run_context.session_state}"

    @tool(permission="pay")
    def pay(run_context) -> str:
        run_context.environment.append("paid")
        return "paid"

    def audit(run_context) -> str:
        return str(list(run_context.environment))

    def sign(run_output):
        run_output.content += setup["hook"]

    def finish(brief):
        return f"{brief.work}{setup['suffix']}"

    class Till(list):
        def outcome(self):
            return list(self)

    members = [
        Agent(name="reader", tools=[read], post_hooks=[sign]),
        Agent(name="payer", tools=[pay], instructions=setup["instructions"]),
    ]
    inner = Team(
        members[:: -1 if setup["order"] else 1],
        name="inner",
        protocol=setup["protocol"] if not setup["limits"] else "sequential",
    )
    model = http_model(server, temperature=setup["temperature"], prices={"input": setup["price"], "output": 1})
    team = team_of(
        inner,
        Agent(name="auditor", tools=[audit]),
        finish,
        db=db,
        model=model,
        dependencies={"key": setup["dependency"]},
    )
    rows = [{"input": text, "target": setup["target"], "state": setup["state"]} for text in setup["rows"]]
    options |= {"permissions": setup["permissions"], "limits": setup["limits"], "environment": lambda row: Till()}
    done = evaluate(
        team, rows, session_state="state", scorers={"has": lambda run, target: target in run.content}, **options
    )
    prices = [pytest.approx((item.metrics.cost or 0) + (item.metrics.reused.cost or 0)) for item in done.items]
    return (
        [(item.content, item.cause, item.scores, item.outcome) for item in done.items],
        prices,
        done.metrics.model_calls,
    )


@pytest.mark.parametrize(
    ("runtime", "seed", "steps"),
    [
        ("inline", 0, 6),
        pytest.param("inline", 1, 60, marks=pytest.mark.slow),
        pytest.param("ray", 2, 25, marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
    indirect=["runtime"],
)
def test_invariant_14_after_random_edits_reuse_equals_a_fresh_evaluation(runtime, seed, steps, server, db, tmp_path):
    dice, setup, saved = random.Random(seed), {name: values[0] for name, values in EDITS.items()}, 0
    server.script, fresh_db = digesting, SqliteDb(tmp_path / "fresh.db")
    for step in range(steps):
        reuse = dice.choice([True, f"e{step - 1}", [f"e{each}" for each in range(step)]]) if step else None
        *reused, paid = evaluated(setup, server, db, tmp_path, name=f"e{step}", reuse=reuse)
        *fresh, whole = evaluated(setup, server, fresh_db, tmp_path, name=f"e{step}")
        assert reused == fresh, setup
        saved += whole - paid
        setup |= {name: dice.choice(EDITS[name]) for name in dice.sample(sorted(EDITS), 2)}
    assert saved > 3 * steps


def test_true_looks_in_every_evaluation_of_the_same_endpoint_and_a_new_target_pays_nothing(inline, server, any_db):
    counting(server)
    agent = Agent(model=http_model(server), db=any_db)
    first, second = (evaluate(agent, words(text), name=text) for text in "ab")
    both = evaluate(
        agent, [{"input": text, "target": "Sample 1"} for text in "ba"], name="both", reuse=True, scorers=[same]
    )
    assert ([item.scores["same"] for item in both.items], len(server.requests)) == ([1, 0], 2)
    assert "from the whole database" in str(both)
    any_db.rebuild_indexes()
    assert evaluate(agent, words("a", "b"), name="listed", reuse=[first, second]).metrics.model_calls == 0
    assert evaluate(agent, words("a", "b"), name="one", reuse=[first]).metrics.model_calls == 1
    with ModelServer() as elsewhere:
        moved = Agent(model=http_model(elsewhere), db=any_db)
        assert evaluate(moved, words("a"), name="moved", reuse=True).metrics.model_calls == 1
        assert evaluate(moved, words("a"), name="named", reuse=first).items[0].content == "Sample 0"


def test_identical_requests_within_an_evaluation_stay_separate_samples(inline, server, db):
    class Thrice:
        def decide(self, view):
            return Finish(view.steps[-1]) if view.steps else [Ask("a")] * 3

    counting(server)
    thrice = Team([Agent(name="a")], protocol=Thrice(), model=http_model(server), db=db)

    def samples(name, **options):
        done = evaluate(thrice, words("q", "q"), name=name, repeats=2, **options)
        return [member.content for item in done.items for member in done.get_run(item).member_responses]

    first = samples("first", reuse=True)
    assert (len(set(first)), samples("second", reuse=True), len(server.requests)) == (12, first, 12)


def test_a_reply_that_failed_the_item_is_reused_so_that_failures_get_no_second_try(inline, server, db):
    server.script = [ModelReply(message=Message.of("assistant", "The ans"), finish="length")]
    agent = Agent(model=http_model(server), db=db)
    evaluate(agent, words("a"), name="base")
    server.script = None
    assert (evaluate(agent, words("a"), name="again", reuse="base").failures, len(server.requests)) == ({"error": 1}, 1)
    assert evaluate(agent, words("a"), name="again", reuse="base", retry_failed=True).failed == 0


def test_trust_skips_a_member_whole_at_any_depth_and_the_rest_run_again(runtime, server, db, ledger):
    def get_weather(city: str) -> str:
        ledger.add("weather")
        return "cloudy"

    def get_population(city: str) -> str:
        ledger.add("population")
        return "many"

    outer = Team(
        [travel_team(None, weather=get_weather, population=get_population)],
        name="outer",
        model=http_model(server),
        db=db,
    )
    evaluate(outer, cities(1), name="base", **TRAVEL)
    for name, reuse in (("named", "base"), ("anywhere", True)):
        done = evaluate(outer, cities(1), name=name, reuse=reuse, trust=["weather-agent"], **TRAVEL)
        assert (done.metrics.model_calls, done.items[0].reused_members) == (0, ["travel-team"])
    assert Counter(ledger.entries()) == {"weather": 1, "population": 3}
    assert evaluate(outer, cities(1), name="after", reuse="named", **TRAVEL).metrics.model_calls == 0


def test_reused_replies_cost_the_budget_nothing(team, server):
    evaluate(team, cities(3), name="base", **TRAVEL)
    done = evaluate(team, cities(3), name="free", reuse=True, budget={"max_model_calls": 0}, **TRAVEL)
    assert (done.complete, done.failed, len(server.requests)) == (True, 0, 18)


async def test_two_evaluations_at_once_pay_for_one_request_once(runtime, server, any_db, ledger):
    numbers = itertools.count()

    async def held(request):
        await ledger.await_at()
        return ModelError("Busy.", "transient") if (number := next(numbers)) == 0 else f"Sample {number}"

    server.script = held
    agent = Agent(model=http_model(server), db=any_db)
    both = asyncio.gather(*(aevaluate(agent, words(*"abc"), name=name, reuse=True) for name in ("x", "y")))
    await await_until(lambda: len(server.requests) == 3 and len(any_db.get_runs()) == 6)
    ledger.open()
    x, y = await both
    assert ([item.content for item in x.items], len(server.requests)) == ([item.content for item in y.items], 4)


@pytest.mark.slow
def test_an_evaluation_waits_for_another_process_and_takes_over_when_that_dies(inline, server, db, ledger, tmp_path):
    async def first_is_held(request):
        if len(server.requests) == 1:
            await ledger.await_at()
        return "Done."

    server.script = first_is_held
    source = f"""
        from teamtape import Agent, OpenAIChat, SqliteDb, connect, evaluate
        connect(inline=True)
        agent = Agent(model=OpenAIChat("m", base_url={server.url!r}), db=SqliteDb({str(db.db_file)!r}))
        print(evaluate(agent, [{{"input": "a"}}], name=__import__("sys").argv[1], reuse=True).metrics.model_calls)
    """
    killed = start_script(tmp_path, source, "killed")
    wait_until(lambda: server.requests)
    waiting = start_script(tmp_path, source, "waiting")
    wait_until(lambda: len(db.get_runs()) == 2)
    assert len(server.requests) == 1
    killed.kill()
    killed.communicate()
    assert finish_script(waiting)[0] == "1\n"
    ledger.open()


def test_offline_makes_no_call_needs_no_key_and_says_where_a_request_differs(runtime, server, db):
    team = travel_team(http_model(server), db)
    base = evaluate(team, cities(2), name="base", **TRAVEL)
    keyless = travel_team(OpenAIChat("m"), db)
    assert evaluate(keyless, cities(2), name="keyless", reuse=base, offline=True, **TRAVEL).scores == base.scores
    team.members[0].instructions = "Be brief."
    changed = evaluate(team, cities(3), name="changed", offline=True, **TRAVEL)
    assert (changed.failures, len(server.requests)) == ({"offline": 3}, 12)
    assert (changed.complete, len(compare(base, changed))) == (False, 0)
    assert "Call 1 of weather-agent differs" in changed.items[0].error
    assert "+system: Be brief." in changed.items[0].error
    assert "has run this row" in changed.items[2].error
    assert evaluate(team, cities(3), name="changed", **TRAVEL).failed == 0


def test_offline_finds_a_fallbacks_reply_and_a_summary(inline, server, db):
    server.script = [ModelError("Gone.", "invalid")]
    model = http_model(server, fallbacks=[ScriptedModel(["Fine."], id="spare")])
    agent = Agent(model=model, compaction=Compaction(200), db=db)
    said = [{"role": role, "content": "word " * 60} for role in ("user", "assistant") * 4]
    rows = [{"input": [*said, {"role": "user", "content": "Well?"}]}]
    evaluate(agent, rows, name="base")
    before, again = len(server.requests), evaluate(agent, rows, name="again", offline=True)
    assert (again.items[0].content, again.metrics.reused.model_calls > 1, len(server.requests)) == (
        "Fine.",
        True,
        before,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trust": ["weather-agent"]}, "there is no reuse="),
        ({"reuse": True, "trust": ["travel-team"]}, "trust names members"),
        ({"reuse": True, "trust": "weather-agent", "force": "weather-agent"}, "in both"),
        ({"offline": True, "force": "weather-agent"}, "offline=True forbids"),
        ({"reuse": [1]}, "a list of those"),
    ],
)
def test_options_that_contradict_each_other_are_refused(team, options, message):
    with pytest.raises(ConfigurationError, match=message):
        evaluate(team, words("a"), name="e", **options)


def test_replay_runs_todays_tools_on_the_recorded_replies(runtime, server, db, tmp_path):
    team = travel_team(http_model(server), db, add_history_to_context=True)
    first = team.run(QUESTION, session_id="s")
    second = team.run("And of Lima?", session_id="s")
    db.export_session("s", export := tmp_path / "s.jsonl")
    keyless = travel_team(OpenAIChat("m"), db, add_history_to_context=True)
    assert [replay(keyless, each).content for each in (first, second, export)] == [first.content, *[second.content] * 2]

    def get_weather(city: str) -> str:
        """Current weather in a city."""
        return f"{city} is sunny."

    changed = travel_team(OpenAIChat("m"), weather=get_weather, add_history_to_context=True)
    with pytest.raises(
        AssertionError, match=r"(?s)Call 2 of weather-agent.*-tool: Paris is cloudy.\n\+tool: Paris is sunny"
    ):
        replay(changed, export)
    assert (len(db.get_runs()), len(server.requests)) == (2, 12)


def test_replay_decides_as_people_did_and_notices_calls_that_are_left_out(inline, db, ledger):
    @tool(requires_confirmation=True)
    def refund(cents: int) -> str:
        ledger.add(cents)
        return f"Refunded {cents}."

    clerk, checker = Agent(name="clerk", tools=[refund]), Agent(name="checker")
    team = team_of(clerk, checker, db=db, model=ScriptedModel())
    paused = team.run("Refund 900.")
    paused.requirements[0].confirm(tool_args={"cents": 500})
    run = team.continue_run(paused)
    assert (replay(team, run).content, ledger.entries()) == (run.content, [500, 500])
    with pytest.raises(AssertionError, match="checker made 0 of its 1 recorded model calls"):
        replay(team_of(clerk, db=db, model=ScriptedModel()), run)
    with pytest.raises(ValueError, match="goes back into"):
        replay(team, team.continue_run(run, regenerate=True))


def test_another_endpoint_or_route_is_never_taken_for_this_one(inline, server, db):
    def answer(name, at, headers=None, **options):
        team = team_of(Agent(name="a"), db=db, model=http_model(at, extra_headers=headers))
        return evaluate(team, words("q"), name=name, **options).items[0].content

    server.script = ["A"]
    with ModelServer(["B"]) as other:
        assert [answer("on a", server), answer("trusting", other, reuse=True, trust="a")] == ["A", "B"]
        assert [answer("named", other, reuse="on a"), answer("any", other, reuse=True)] == ["A", "B"]
    server.script = ["Routed"]
    assert answer("new key", server, {"X-Api-Key": "k-8f3a9c1d7b2e"}, reuse=True) == "A"
    assert answer("routed", server, {"X-Model": "big"}, reuse=True) == "Routed"


def test_a_reused_reply_counts_the_time_that_it_took_and_parallel_ones_count_once(runtime, server, db):
    async def slowly(request):
        await asyncio.sleep(0.1)
        return "Done."

    def evaluated(protocol, name, **options):
        team = Team([Agent(name=name) for name in "abc"], protocol=protocol, model=http_model(server), db=db)
        return evaluate(team, words("q"), name=name, **options)

    server.script = slowly
    for protocol, longest in (("sequential", 3), ("broadcast", 2)):
        evaluated(protocol, protocol)
        again = evaluated(protocol, f"{protocol} again", reuse=protocol)
        members = [member.metrics.reused.duration for member in again.get_run(again.items[0]).member_responses]
        assert again.metrics.reused.duration >= 0.1 * longest
        assert (again.metrics.reused.duration == pytest.approx(sum(members))) == (protocol == "sequential")
    assert evaluated("sequential", "tight", reuse="sequential", limits={"timeout_seconds": 0.29}).failures == {
        "timeout": 1
    }
