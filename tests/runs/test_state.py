"""The session's state follows what happened, and no write is lost without a warning."""

import datetime
import threading
from decimal import Decimal

import pytest

from support import wait_until
from teamtape import Agent, RunContext, Team, tool
from teamtape.protocols import Ask, Finish
from teamtape.testing import ScriptedModel, call


@tool(requires_confirmation=True)
def withdraw(amount: int, run_context: RunContext) -> int:
    run_context.session_state["balance"] -= amount
    return run_context.session_state["balance"]


fee = tool(withdraw, name="fee", requires_confirmation=False)


def add(item: str, run_context: RunContext) -> str:
    run_context.session_state.setdefault("items", []).append(item)
    return "Added."


class AllAtOnce:
    def decide(self, view):
        return Finish(view.steps[-1]) if view.steps else [Ask(name) for name in view.members]


def writer(name, code):
    def member(brief):
        exec(code, {"state": brief.session_state})
        return name

    member.__name__ = name
    return member


def in_parallel(start, *codes):
    members = [writer(name, code) for name, code in zip("abc", codes, strict=False)]
    return Team(members, protocol=AllAtOnce()).run("Go.", session_state=start)


def confirmed(agent, run):
    while run.is_paused:
        run.requirements[-1].confirm()
        run = agent.continue_run(run)
    return run


def test_invariant_11_calls_change_the_state_in_the_order_in_which_they_ran(runtime):
    calls = [call("withdraw", amount=50), call("fee", amount=1), call("withdraw", amount=10)]
    agent = Agent(model=ScriptedModel([calls, "Done."]), tools=[withdraw, fee], session_state={"balance": 100})
    done = confirmed(agent, agent.run("Pay."))
    assert [each.result for each in done.tools] == [39, 99, 89]
    again = agent.continue_run(done, regenerate=True)
    assert done.session_state == again.session_state == {"balance": 39}
    assert agent.get_session(done.session_id).session_state == {"balance": 39}


def test_a_hook_that_can_touch_the_state_puts_calls_in_order(runtime):
    def price(item: str) -> int:
        return 3

    def count(function_call, arguments, **others):
        others["run_context"].session_state["calls"] += 1
        return function_call(**arguments)

    model = ScriptedModel([[call("price", item=item) for item in "abc"], "Done."])
    run = Agent(model=model, tools=[price], tool_hooks=[count]).run("Go.", session_state={"calls": 0})
    assert (run.session_state, run.warnings) == ({"calls": 3}, [])


def test_a_hook_that_cannot_leaves_calls_parallel(inline):
    both = threading.Barrier(2, timeout=20)

    def meet() -> str:
        both.wait()
        return "Met."

    def audit(function_call, run_context):
        return f"{run_context.user_id}: {function_call()}"

    agent = Agent(model=ScriptedModel([[call("meet")] * 2, "Done."]), tools=[meet], tool_hooks=[audit])
    assert [each.result for each in agent.run("Go.", user_id="u").tools] == ["u: Met."] * 2


def test_a_call_waits_for_an_earlier_one_that_may_still_be_running(inline, ledger):
    @tool(timeout=0.05)
    def slow(run_context: RunContext) -> str:
        ledger.wait_at()
        return add("slow", run_context)

    agent = Agent(model=ScriptedModel([[call("slow"), call("add", item="quick")], "Done."]), tools=[slow, add])
    paused = agent.run("Go.")
    ledger.open()
    wait_until(lambda: not agent.get_run_output(paused.run_id).requirements)
    assert agent.continue_run(paused).session_state == {"items": ["slow", "quick"]}


@pytest.mark.parametrize(
    ("start", "codes", "end"),
    [
        ({"k": [0]}, [f"state['k'].append({n})" for n in (1, 1, 2)], {"k": [0, 1, 1, 2]}),
        ({}, [f"state.setdefault('k', []).append({n})" for n in (1, 2)], {"k": [1, 2]}),
        ({"k": {"x": 0}}, ["state['k']['y'] = 1", "state['k']['z'] = 2"], {"k": {"x": 0, "y": 1, "z": 2}}),
        ({"k": {"l": []}}, [f"state['k']['l'].append({n})" for n in (1, 2)], {"k": {"l": [1, 2]}}),
        ({"k": False}, ["state['k'] = True"] * 2, {"k": True}),
        ({"k": 1}, ["del state['k']"] * 2, {}),
    ],
)
def test_invariant_11_parallel_additions_are_merged(runtime, start, codes, end):
    run = in_parallel(start, *codes)
    assert (run.session_state, run.warnings) == (end, [])


@pytest.mark.parametrize(
    ("start", "codes", "end"),
    [
        (0, ["state['k'] += 1"] * 2, 1),
        ("x", ["state['k'] += 'y'"] * 2, "xy"),
        ([1], ["state['k'].pop()", "state['k'].append(2)"], [1, 2]),
        ([1, 2], ["state['k'].pop()"] * 2, [1]),
        ({}, ["state['k']['tea'] = 1"] * 2, {"tea": 1}),
        ([], ["state['k'].append(1)", "del state['k']"], None),
    ],
)
def test_invariant_11_any_other_clash_is_recorded_and_logged(runtime, caplog, start, codes, end):
    run = in_parallel({"k": start}, *codes)
    [warning] = run.warnings
    assert run.session_state.get("k") == end
    assert warning.startswith("a (step 0) and b (step 1) changed session_state['k'] in parallel.")
    assert warning in caplog.text


def test_a_members_own_default_is_not_added_twice(runtime):
    def clerk(name):
        model = ScriptedModel([call("add", item=name), "Added."])
        return Agent(name=name, model=model, tools=[add], session_state={"items": ["bag"]})

    members = [Team([clerk("a")], name="inner", protocol="sequential"), clerk("b")]
    assert Team(members, protocol=AllAtOnce()).run("Go.").session_state == {"items": ["bag", "a", "b"]}


def test_the_dropped_changes_of_a_failed_member_are_named(inline):
    model = ScriptedModel([call("add", item="tea"), ""])
    members = [Agent(name="clerk", model=model, tools=[add]), writer("b", "")]
    run = Team(members, protocol=AllAtOnce()).run("Go.")
    assert (run.session_state, run.warnings) == (
        {},
        ["clerk failed, so its changes to session_state are not kept: ['items']."],
    )


def test_invariant_11_turns_that_overlap_are_merged_or_warned_of(runtime, db):
    def script(request):
        if request.messages[-1].role != "user":
            return "Done."
        name = request.messages[-1].content
        return [call("add", item=name), call(name, amount=50 if name == "withdraw" else 1)]

    agent = Agent(model=ScriptedModel(script), tools=[add, withdraw, fee], session_state={"balance": 100}, db=db)
    paused = agent.run("withdraw", session_id="s")
    later = agent.run("fee", session_id="s")
    done = confirmed(agent, paused)
    state = {"balance": 99, "items": ["fee", "withdraw"]}
    assert db.get_session("s").session_state == state
    assert (later.warnings, len(done.warnings)) == ([], 1) and "session_state['balance']" in done.warnings[0]
    assert db.get_run(done.run_id).warnings == done.warnings

    assert agent.continue_run(later, regenerate=True).warnings == agent.select_run(later.run_id).warnings == []
    db.rebuild_indexes()
    assert db.get_session("s").session_state == state


def test_invariant_11_a_value_that_json_changes_is_named_by_its_path(runtime, caplog):
    def note(run_context: RunContext) -> str:
        run_context.session_state["order"] = {"lines": [{"price": Decimal("1.50")}], 7: "tea"}
        return "Noted."

    agent = Agent(model=ScriptedModel([call("note"), "Done."]), tools=[note], session_state={"pair": (1, 2)})
    run = agent.run("Go.", session_state={"day": datetime.date(2030, 1, 2)})
    assert run.session_state == {
        "pair": [1, 2],
        "day": "2030-01-02",
        "order": {"lines": [{"price": "1.50"}], "7": "tea"},
    }
    assert run.warnings == [
        "note: session_state['order']['lines'][0]['price'] is a Decimal, and is stored and read back as text.",
        "note: The key of session_state['order'][7] is stored and read back as the text '7'.",
    ]
    assert "session_state['pair'] is a tuple" in caplog.text and "session_state['day'] is a date" in caplog.text


def test_keys_that_collide_fail_the_call(inline):
    def count(run_context: RunContext) -> str:
        run_context.session_state["cart"][7] = 1
        return "Counted."

    agent = Agent(model=ScriptedModel([call("count"), "Done."]), tools=[count])
    run = agent.run("Go.", session_state={"cart": {"7": 5}})
    assert "both become '7'" in run.tools[0].error and run.session_state == {"cart": {"7": 5}}
    with pytest.raises(ValueError, match="both become '7'"):
        agent.run("Go.", session_state={"cart": {"7": 5, 7: 1}})


def test_a_new_dict_in_the_states_place_counts_in_hooks_and_members(runtime):
    def hook(run_context):
        run_context.session_state = {**run_context.session_state, "hook": 1}

    def member(brief, run_context):
        run_context.session_state = {**brief.session_state, "member": 2}

    run = Team([member], protocol="sequential", pre_hooks=[hook]).run("Go.")
    assert run.session_state == {"hook": 1, "member": 2}
