"""A tool's rules hold however it is reached, and a confirmation covers what the person saw or wrote."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import said
from teamtape import (
    Agent,
    ConfigurationError,
    OutcomeUnknown,
    Requirement,
    RunContext,
    RunNotContinuableError,
    RunStatus,
    Team,
    evaluate,
    tool,
)
from teamtape.evaluation import contains
from teamtape.testing import ScriptedModel, call


def payer(ledger, **rules):
    def pay(cents: int, currency: str = "EUR") -> str:
        """Pay an amount."""
        ledger.add([cents, currency])
        return f"Paid {cents}."

    return tool(pay, **rules)


def agent_with(*tools, name="pay", **options):
    return Agent(name="clerk", model=ScriptedModel([call(name, cents=500), "Done."]), tools=tools, **options)


def logged(function):
    @functools.wraps(function)
    def inner(*args, **kwargs):
        return function(*args, **kwargs)

    return inner


def on_a_thread(function):
    @functools.wraps(function)
    def inner(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args, **kwargs).result()

    return inner


WRAPPERS = {
    "partial": lambda gated: functools.partial(gated, currency="EUR"),
    "decorator": logged,
    "both": lambda gated: logged(functools.partial(logged(gated), currency="EUR")),
    "thread": on_a_thread,
    "tool": lambda gated: tool(logged(gated), timeout=30),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_invariant_8_wrapping_keeps_a_tools_rules(runtime, ledger, wrap):
    wrapped = wrap(payer(ledger, requires_confirmation=True, permission="payments"))
    agent = agent_with(tool(wrapped, name="pay"))
    assert "permission 'payments'" in agent.run("Pay.").tools[0].error
    paused = agent.run("Pay.", permissions={"payments"})
    assert (paused.status, ledger.entries()) == (RunStatus.paused, [])
    paused.requirements[0].confirm()
    assert (agent.continue_run(paused).tools[0].result, ledger.entries()) == ("Paid 500.", [[500, "EUR"]])


def test_a_wrapper_keeps_the_name_and_description_and_can_lift_a_rule(inline, ledger):
    gated = payer(ledger, name="settle", description="Settle a bill.", external_execution=True)
    [kept] = Agent(tools=[functools.partial(gated, currency="USD")]).tools
    assert (kept.name, kept.description, kept.external_execution) == ("settle", "Settle a bill.", True)
    lifted = tool(logged(gated), external_execution=False)
    assert agent_with(lifted, name="settle").run("Pay.").tools[0].result == "Paid 500."


def test_an_objects_marked_methods_are_tools_with_their_rules(runtime, ledger):
    class Bank:
        @logged
        @tool(requires_confirmation=True)
        def pay(self, cents: int) -> str:
            ledger.add(cents)
            return "Paid."

        @tool
        def balance(self) -> int:
            return 1

        def unmarked(self):
            raise AssertionError

    agent = agent_with(Bank())
    assert [each.name for each in agent.tools] == ["pay", "balance"]
    paused = agent.run("Pay.")
    assert (paused.is_paused, ledger.entries()) == (True, [])
    paused.requirements[0].confirm()
    assert (agent.continue_run(paused).content, ledger.entries()) == ("Done.", [500])
    with pytest.raises(ConfigurationError, match="methods marked @tool, but this is a Ledger"):
        Agent(tools=[ledger])


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"requires_confirmation": True}, "requires a person's confirmation"),
        ({"external_execution": True}, "for the caller to execute"),
        ({"permission": "payments"}, "does not have the permission 'payments'"),
    ],
)
def test_invariant_8_a_direct_call_inside_a_run_is_refused(runtime, ledger, rule, reason):
    gated = payer(ledger, **rule)

    def from_body(cents: int) -> str:
        return gated(cents)

    def from_thread(cents: int) -> str:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gated, cents).result()

    def member(brief):
        return gated(1)

    def hook(run_input):
        gated(1)

    for outer in (from_body, from_thread):
        assert reason in agent_with(outer, name=outer.__name__).run("Pay.").tools[0].error
    assert reason in Team([member], protocol="sequential").run("Pay.").error
    assert reason in agent_with(pre_hooks=[hook]).run("Pay.").error
    assert ledger.entries() == []
    with ThreadPoolExecutor(1) as pool:
        assert gated(1) == pool.submit(gated, 1).result() == "Paid 1."


def test_a_direct_call_passes_on_the_runs_permission_and_on_confirmed_values_only(runtime, ledger):
    gated = payer(ledger, requires_confirmation=True, permission="payments")

    @tool(requires_confirmation=True)
    def pay(cents: int) -> str:
        gated(cents)
        return gated(cents * 10)

    agent = agent_with(pay)
    paused = agent.run("Pay.", permissions={"payments"})
    paused.requirements[0].confirm()
    assert "requires a person's confirmation" in agent.continue_run(paused).tools[0].error
    assert ledger.entries() == [[500, "EUR"]]


def test_a_json_schema_stands_in_for_the_signature_under_a_partial_too(runtime):
    properties = {"cents": {"type": "integer", "maximum": 100}, "account": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["cents", "account"]}

    @tool(parameters=schema)
    def pay(**arguments):
        return arguments

    model = ScriptedModel([call("pay", cents=500), call("pay", cents=5), "Done."])
    refused, paid = Agent(model=model, tools=[functools.partial(pay, account="eu")]).run("Pay.").tools
    assert "greater than the maximum" in refused.error and paid.result == {"account": "eu", "cents": 5}


def by_keyword(requirement):
    return requirement.confirm(tool_args={"cents": "50"})


def before_confirming(requirement):
    requirement.tool_args["cents"] = 50
    return requirement.confirm()


def after_confirming(requirement):
    requirement.confirm().tool_args["cents"] = 50
    return requirement


def through_json(requirement):
    return Requirement.model_validate_json(by_keyword(requirement).model_dump_json())


@pytest.mark.parametrize("edit", [by_keyword, before_confirming, after_confirming, through_json])
def test_invariant_11_edited_arguments_run_and_the_model_is_told(runtime, db, ledger, edit):
    clerk = agent_with(payer(ledger, requires_confirmation=True))
    team = Team([Team([clerk], name="inner", protocol="sequential")], protocol="sequential", db=db)
    paused = team.run("Pay.")
    edited = edit(db.get_run(paused.run_id).requirements[0])
    done = team.continue_run(run_id=paused.run_id, requirements=[edited])
    member = done.member_responses[0].member_responses[0]
    assert (ledger.entries(), member.tools[0].tool_args) == ([[50, "EUR"]], {"cents": 50})
    asked, told = member.messages[2:4]
    assert asked.tool_calls[0].arguments == '{"cents":500}'
    assert told.content == 'A person changed the arguments of this call to {"cents": 50}.\nPaid 50.'

    assert team.continue_run(run_id=paused.run_id, requirements=[edited]) == done
    with pytest.raises(RunNotContinuableError, match="already confirmed with other arguments"):
        team.continue_run(run_id=paused.run_id, requirements=[paused.requirements[0].confirm()])


@pytest.mark.parametrize("arguments", [{"cents": "lots"}, {}, {"cents": 5, "to": "me"}])
def test_an_invalid_edit_is_refused_and_the_call_still_waits(inline, ledger, arguments):
    agent = agent_with(payer(ledger, requires_confirmation=True))
    paused = agent.run("Pay.")
    paused.requirements[0].confirm(tool_args=arguments)
    with pytest.raises(ValueError, match="edited call to pay is refused"):
        agent.continue_run(paused)
    paused.requirements[0].confirm(tool_args={"cents": 5})
    assert (agent.continue_run(paused).content, ledger.entries()) == ("Done.", [[5, "EUR"]])


def test_an_edit_outlasts_an_unknown_outcome_and_a_fork(inline, ledger):
    @tool(requires_confirmation=True)
    def pay(cents: int) -> str:
        ledger.add(cents)
        if len(ledger.entries()) == 1:
            raise OutcomeUnknown("The line dropped.")
        return "Paid."

    agent = agent_with(pay)
    run = agent.run("Pay.")
    run.requirements[0].confirm(tool_args={"cents": 50})
    run = agent.continue_run(run)
    with pytest.raises(ValueError, match="may have taken effect"):
        agent.continue_run(run, requirements=[run.requirements[0].model_copy().confirm(tool_args={"cents": 7})])
    run = agent.continue_run(run_id=run.run_id, fork=True)
    assert (run.requirements[0].kind, run.requirements[0].tool_args) == ("unknown_outcome", {"cents": 50})
    run.requirements[0].confirm()
    assert (agent.continue_run(run).content, ledger.entries()) == ("Done.", [50, 50])


@pytest.mark.parametrize("nested", [False, True])
def test_invariant_11_a_forgotten_dependency_holds_the_run_up(runtime, ledger, nested):
    @tool(requires_confirmation=True)
    def pay(cents: int, run_context: RunContext) -> str:
        ledger.add("began")
        return f"Paid from {run_context.dependencies.get('account')}."

    top = Team([agent_with(pay)], model=ScriptedModel()) if nested else agent_with(pay)
    paused = top.run("Pay.", dependencies={"account": "main", "unused": 1})
    paused.requirements[0].confirm()
    held = top.continue_run(paused)
    assert (held.status, ledger.entries()) == (RunStatus.error, [])
    assert "dependency 'account', which was not given again" in held.error
    done = top.continue_run(held, dependencies={"account": "main"})
    clerk = done.member_responses[0] if nested else done
    assert (done.status, clerk.tools[0].result, ledger.entries()) == (RunStatus.completed, "Paid from main.", ["began"])


def test_a_tool_that_misses_a_dependency_part_of_the_way_is_not_repeated_unasked(inline, ledger):
    def pay(cents: int, run_context: RunContext) -> str:
        ledger.add("began")
        return run_context.dependencies[run_context.metadata["source"]]

    agent = agent_with(pay)
    first = agent.run("Pay.", dependencies={"account": "main"}, metadata={"source": "account"})
    [requirement] = agent.continue_run(first, continue_from="last_user").requirements
    assert requirement.kind == "unknown_outcome" and "'account', which was not given again" in requirement.reason


def test_falling_back_on_the_agents_own_dependency_is_warned_of(inline):
    @tool(requires_confirmation=True)
    def pay(cents: int, run_context: RunContext) -> str:
        return run_context.dependencies["account"]

    script = ScriptedModel(
        lambda request: said(request) if request.messages[-1].role == "tool" else call("pay", cents=1)
    )
    agent = Agent(model=script, tools=[pay], dependencies={"account": "house"})
    paused = agent.run("Pay.", dependencies={"account": "tenant"})
    paused.requirements[0].confirm()
    assert agent.continue_run(paused).warnings == [
        "The dependency 'account' was not given again, so agent used its own of that name."
    ]


def test_a_confirmation_covers_one_call_that_passes_on_what_was_shown(runtime, ledger):
    pay = payer(ledger, requires_confirmation=True)

    @tool(requires_confirmation=True)
    def pay_all() -> None:
        ledger.add("all")

    def pay_everything(cents: int) -> None:
        pay_all()

    def pay_twice(cents: int) -> list:
        return [pay(cents), pay(cents)]

    for body in (pay_everything, pay_twice):
        agent = agent_with(tool(body, name="pay", requires_confirmation=True))
        paused = agent.run("Pay.")
        paused.requirements[0].confirm()
        assert "requires a person's confirmation" in agent.continue_run(paused).tools[0].error
    assert ledger.entries() == [[500, "EUR"]]


def test_a_task_that_outlives_its_tool_does_not_lend_its_permission(runtime, ledger):
    pay, shared = payer(ledger, permission="admin"), {}

    async def serve(queue):
        while True:
            cents, reply = await queue.get()
            try:
                reply.set_result(pay(cents))
            except Exception as error:
                reply.set_exception(error)

    async def enqueue(cents: int) -> str:
        if not shared:
            shared["queue"] = asyncio.Queue()
            shared["task"] = asyncio.create_task(serve(shared["queue"]))
        shared["queue"].put_nowait((cents, reply := asyncio.Future()))
        return await reply

    agent = agent_with(enqueue, name="enqueue")
    assert agent.run("Pay.", permissions=["admin"]).tools[0].result == "Paid 500."
    assert "does not have the permission" in agent.run("Pay.").tools[0].error


@pytest.mark.parametrize(
    "look", [lambda given: {**given}, lambda given: dict(given.items()), lambda given: "dry_" + "run".lower() in given]
)
def test_going_through_the_dependencies_stops_at_a_forgotten_one(runtime, ledger, look):
    @tool(requires_confirmation=True, idempotent=True)
    def pay(cents: int, run_context: RunContext) -> None:
        ledger.add(bool(look(run_context.dependencies)))

    agent = agent_with(pay)
    paused = agent.run("Pay.", dependencies={"dry_run": True})
    paused.requirements[0].confirm()
    stopped = agent.continue_run(paused)
    assert (stopped.status, ledger.entries()) == (RunStatus.error, []) and "dry_run" in stopped.error
    assert agent.continue_run(stopped, dependencies={"dry_run": True}).content == "Done."
    assert ledger.entries() == [True]


@pytest.mark.parametrize("nested", [False, True])
def test_reuse_takes_no_work_that_was_done_under_other_permissions(runtime, ledger, db, nested):
    member = Agent(name="clerk", tools=[payer(ledger, permission="admin")])
    team = Team([Team([member], name="inner") if nested else member], model=ScriptedModel(), db=db)
    options = {"dataset": [{"input": "Pay.", "target": "Paid"}], "scorers": [contains()]}
    assert evaluate(team, name="with", permissions=["admin"], **options).scores["contains"].mean == 1
    assert evaluate(team, name="without", reuse="with", **options).scores["contains"].mean == 0
    assert evaluate(team, name="again", reuse="without", permissions=["admin"], **options).scores["contains"].mean == 1
