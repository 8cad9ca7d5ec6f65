"""Permissions, confirmations, tools that the caller executes, and outcomes that are not known."""

import asyncio

import pytest

from support import POPULATION, QUESTION, await_until, said, travel_team, wait_until
from teamtape import (
    Agent,
    Limits,
    ModelError,
    OutcomeUnknown,
    Retry,
    RunContext,
    RunNotContinuableError,
    RunStatus,
    Sequential,
    Team,
    tool,
)
from teamtape.testing import ScriptedModel, call


def refund_tool(ledger, **rules):
    def refund(order: int, run_context: RunContext) -> str:
        ledger.add([order, run_context.idempotency_key])
        return f"Refunded {order}."

    return tool(refund, **rules)


def clerk(refund, orders=(7,), **options):
    def script(request):
        results = [message.content for message in request.messages if message.role == "tool"]
        return " ".join(results) if results else [call("refund", order=order) for order in orders]

    return Agent(name="clerk", model=ScriptedModel(script), tools=[refund], **options)


def nested_desk(db, member, **options):
    inner = Team(name="billing", members=[member], protocol=Sequential())
    return Team(name="desk", members=[inner, Agent(name="greeter")], model=ScriptedModel(), db=db, **options)


def orders_paid(ledger):
    return [order for order, _ in ledger.entries()]


def test_a_nested_tool_pauses_the_top_run_while_siblings_finish(runtime, db, ledger):
    team = nested_desk(db, clerk(refund_tool(ledger, requires_confirmation=True)))
    paused = team.run("Refund order 7.")
    [requirement] = paused.requirements
    assert (paused.status, paused.stop_reason, paused.content) == (RunStatus.paused, None, None)
    assert (requirement.kind, requirement.member, requirement.tool_name) == ("confirmation", "clerk", "refund")
    assert [member.status for member in paused.member_responses] == [RunStatus.paused, RunStatus.completed]
    assert db.get_runs(status=RunStatus.paused) == [paused]
    assert team.continue_run(paused).requirements == [requirement] and ledger.entries() == []

    requirement.tool_args["order"] = 8
    requirement.confirm(by="ops")
    done = team.continue_run(run_id=paused.run_id, requirements=[requirement])
    assert "Refunded 8." in done.content and ledger.entries() == [[8, requirement.idempotency_key]]
    assert (done.metrics.model_calls, done.requirements) == (5, [])
    [execution] = done.member_responses[0].member_responses[0].tools
    assert (execution.resolution.decision, execution.resolution.by) == ("confirmed", "ops")
    assert execution.resolved_at >= paused.created_at


def test_requirements_are_settled_differently_and_at_different_times(runtime, db, ledger):
    agent = clerk(refund_tool(ledger, requires_confirmation=True), orders=(1, 2, 3), db=db)
    paused = agent.run("Refund.")
    one, two, three = paused.requirements
    two.confirm()
    assert agent.continue_run(paused).requirements == [one, three] and orders_paid(ledger) == [2]
    one.reject(note="Too old.", by="ops")
    three.provide_result("Paid by hand.")
    done = agent.continue_run(paused)
    assert done.content == "Error: a person rejected this call. Their note: Too old. Refunded 2. Paid by hand."
    assert orders_paid(ledger) == [2]

    assert agent.continue_run(paused) == done
    one.confirm(by="someone else")
    with pytest.raises(RunNotContinuableError, match="already rejected by ops"):
        agent.continue_run(paused)
    with pytest.raises(ValueError, match="has no requirement"):
        agent.continue_run(agent.run("Another."), requirements=[two])


def test_forking_a_paused_run_withdraws_its_requirements(runtime, db, ledger):
    team = nested_desk(db, clerk(refund_tool(ledger, requires_confirmation=True)))
    paused = team.run("Refund order 7.")
    with pytest.raises(RunNotContinuableError, match="still paused"):
        team.continue_run(paused, regenerate=True)
    fork = team.continue_run(paused, fork=True)
    assert (fork.status, fork.metrics.model_calls) == (RunStatus.paused, 0)
    assert fork.requirements[0].idempotency_key != paused.requirements[0].idempotency_key
    assert team.get_run_output(paused.run_id).requirements == []
    paused.requirements[0].confirm()
    with pytest.raises(RunNotContinuableError, match=f"cancelled .Forked as {fork.run_id}"):
        team.continue_run(paused)
    fork.requirements[0].confirm()
    assert "Refunded 7." in team.continue_run(fork).content and orders_paid(ledger) == [7]


def test_invariant_8_a_fork_asks_again_and_shows_what_its_source_did(runtime, db, ledger):
    team = nested_desk(db, clerk(refund_tool(ledger, requires_confirmation=True)))
    paused = team.run("Refund order 7.")
    paused.requirements[0].confirm()
    regenerated = team.continue_run(team.continue_run(paused), regenerate=True)
    for way in ({"rerun": "billing"}, {"continue_from": "last_user"}):
        [requirement] = team.continue_run(regenerated, **way).requirements
        assert [(call.tool_args, call.result) for call in requirement.earlier] == [({"order": 7}, "Refunded 7.")]
    assert orders_paid(ledger) == [7]


def test_invariant_8_permissions_come_before_confirmation_and_only_narrow(runtime, db, ledger):
    team = nested_desk(db, clerk(refund_tool(ledger, requires_confirmation=True, permission="payments")))
    denied = team.run("Refund order 7.", permissions={"mail"})
    assert denied.status is RunStatus.completed and "does not have the permission 'payments'" in denied.content
    assert (
        "does not have the permission" in team.continue_run(denied, rerun="billing", permissions={"payments"}).content
    )

    for narrowed, paid in ((set(), []), (None, [7])):
        paused = team.run("Refund order 7.", permissions={"payments"})
        paused.requirements[0].confirm()
        team.continue_run(paused, permissions=narrowed).raise_for_status()
        assert orders_paid(ledger) == paid


def test_the_caller_executes_a_tool(runtime, db, ledger):
    agent = clerk(refund_tool(ledger, external_execution=True), db=db)
    paused = agent.run("Refund.")
    [requirement] = paused.requirements
    assert (requirement.kind, requirement.tool_args) == ("external_execution", {"order": 7})
    with pytest.raises(ValueError, match="provide_result"):
        requirement.confirm()
    requirement.provide_result({"receipt": 12}, by="ops")
    assert agent.continue_run(paused).content == '{"receipt": 12}' and ledger.entries() == []


def test_invariant_3_a_write_that_timed_out_is_not_run_again_while_it_runs(runtime, db, ledger):
    def refund(order: int) -> str:
        ledger.add([order, ""])
        ledger.wait_at()
        return "Refunded late."

    team = nested_desk(db, clerk(tool(refund, timeout=0.05)))
    paused = team.run("Refund order 7.")
    assert [(r.kind, r.reason) for r in paused.requirements] == [
        ("unknown_outcome", "It did not finish within 0.05 s.")
    ]
    paused.requirements[0].confirm()
    still = team.continue_run(paused)
    assert still.status is RunStatus.paused and orders_paid(ledger) == [7]

    ledger.open()
    wait_until(lambda: not team.get_run_output(paused.run_id).requirements)
    assert "Refunded late." in team.continue_run(run_id=paused.run_id).content and orders_paid(ledger) == [7]


@pytest.mark.parametrize(
    ("settle", "runs", "answer"),
    [
        (lambda requirement: requirement.confirm(), 2, "Refunded."),
        (lambda requirement: requirement.provide_result("It had worked."), 1, "It had worked."),
        (lambda requirement: requirement.reject(), 1, "An earlier attempt may have taken effect."),
    ],
)
@pytest.mark.parametrize("how", ["timeout", "raised"])
def test_a_person_settles_an_unknown_outcome(runtime, db, ledger, settle, runs, answer, how):
    async def refund(order: int, run_context: RunContext) -> str:
        ledger.add([order, run_context.idempotency_key])
        if len(ledger.entries()) > 1:
            return "Refunded."
        if how == "raised":
            raise OutcomeUnknown("The bank hung up.")
        return await asyncio.Future()

    agent = clerk(tool(refund, timeout=0.3), db=db)
    paused = agent.run("Refund.")
    settle(paused.requirements[0])
    assert answer in agent.continue_run(paused).content
    assert ledger.entries() == [[7, paused.requirements[0].idempotency_key]] * runs


def test_an_idempotent_tool_that_times_out_is_an_error_for_the_model(runtime, db):
    async def refund(order: int) -> str:
        await asyncio.Future()

    for agent in (
        clerk(tool(refund, timeout=0.01, idempotent=True), db=db),
        clerk(tool(refund, timeout=0.01), on_unknown_outcome="retry", db=db),
    ):
        assert agent.run("Refund.").content == "Error: the tool did not finish within 0.01 s."


def test_retrying_a_member_does_not_repeat_its_write(runtime, db, ledger):
    def script(request):
        if request.messages[-1].role == "user" and "Refunded" not in said(request):
            return call("refund", order=7)
        return "Done." if "overloaded" in said(request) else ModelError("overloaded", "invalid")

    member = Agent(name="clerk", model=ScriptedModel(script), tools=[refund_tool(ledger)])
    team = Team(members=[member], protocol=Sequential(on_failure=Retry(times=1, with_error=True)), db=db)
    run = team.run("Refund.")
    assert (run.content, orders_paid(ledger), run.metrics.model_calls) == ("Done.", [7], 3)
    assert run.metrics.reused.model_calls == 0


async def test_time_spent_paused_does_not_count(runtime, db, ledger):
    agent = clerk(refund_tool(ledger, requires_confirmation=True), limits=Limits(timeout_seconds=1), db=db)
    paused = await agent.arun("Refund.")
    loop = asyncio.get_running_loop()
    overdue = loop.time() + 1.1
    await await_until(lambda: loop.time() > overdue)
    paused.requirements[0].confirm()
    assert (await agent.acontinue_run(paused)).content == "Refunded 7."


async def test_settling_while_a_sibling_still_works(runtime, db, ledger):
    async def population(city: str) -> str:
        await ledger.await_at()
        return POPULATION

    @tool(requires_confirmation=True)
    def weather(city: str) -> str:
        ledger.add([city, ""])
        return "Cloudy."

    team = travel_team(ScriptedModel(), db, weather, population)
    running = await team.asubmit(QUESTION)
    [requirement] = await await_until(lambda: team.get_run_output(running.run_id).requirements)
    going_on = asyncio.create_task(team.acontinue_run(running, requirements=[requirement.confirm()]))
    await await_until(lambda: not team.get_run_output(running.run_id).requirements)
    ledger.open()
    assert (await going_on).content == f"Cloudy. {POPULATION}" and len(ledger.entries()) == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda team: team.members[0].members[0].tools.clear(), "clerk no longer has the tool refund"),
        (lambda team: team.members.pop(0), "desk no longer has the member billing"),
        (lambda team: setattr(team, "protocol", Sequential()), "protocol of desk was coordinate and is now sequential"),
        (lambda team: setattr(team, "name", "other"), "was made by 'desk', and this is 'other'"),
    ],
)
def test_a_changed_team_is_told_what_changed(inline, db, ledger, change, complaint):
    def build():
        return nested_desk(db, clerk(refund_tool(ledger, requires_confirmation=True)))

    paused, changed = build().run("Refund order 7."), build()
    paused.requirements[0].confirm()
    change(changed)
    with pytest.raises(RunNotContinuableError, match=complaint):
        changed.continue_run(paused)
    assert db.get_run(paused.run_id).requirements[0].resolution is None
    harmless = build()
    harmless.instructions = "Be kind."
    assert "Refunded 7." in harmless.continue_run(paused).content
