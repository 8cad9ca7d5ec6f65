"""Memory, connections and waits stay bounded under load."""

import asyncio
import contextlib
import functools
import os
import sqlite3
import tempfile

import psutil
import pytest

import teamtape
from support import await_until, run_script, wait_until
from teamtape import (
    Agent,
    ConfigurationError,
    Limits,
    Resource,
    RunContext,
    RunStatus,
    SqliteDb,
    StopRun,
    StorageError,
    Team,
    TeamtapeError,
    tool,
)
from teamtape.mail import sender
from teamtape.stores import sqlite
from teamtape.testing import ScriptedModel, call


def echoing(function, **options):
    model = ScriptedModel(
        lambda request: request.messages[-1].content if request.messages[-1].role == "tool" else call(function.__name__)
    )
    return Agent(model=model, tools=[function], **options)


async def test_large_values_are_not_in_the_mail_and_runs_share_one_copy(on_ray, monkeypatch):
    table, blob, sizes = {number: str(number) for number in range(100_000)}, os.urandom(3_000_000), []

    def look(run_context: RunContext) -> list:
        given = run_context.dependencies["blob"]
        return [len(table), given[:4].hex(), id(given)]

    send = sender._Link.send
    monkeypatch.setattr(
        sender._Link,
        "send",
        lambda link, number, request: sizes.append(len(request.envelope)) or send(link, number, request),
    )
    team = Team([echoing(look, name="reader")], protocol="sequential")
    runs = await asyncio.gather(*(team.arun("x", dependencies={"blob": blob}) for _ in range(3)))
    [answer] = {run.content for run in runs}
    assert answer.startswith(f'[100000, "{blob[:4].hex()}"') and max(sizes) < 100_000

    psutil.Process((await asyncio.to_thread(teamtape.actor_processes))["session-0"]).kill()
    other = os.urandom(200_000)
    assert other[:4].hex() in (await team.arun("x", dependencies={"blob": other})).content


@contextlib.contextmanager
def connection(ledger, name):
    ledger.add(f"open {name}")
    yield name
    ledger.add(f"close {name}")


def use(run_context: RunContext) -> str:
    return run_context.dependencies["db"]


@pytest.mark.slow
def test_a_resource_is_closed_once_nobody_holds_it(runtime, ledger):
    agent, kept = echoing(use), Resource(functools.partial(connection, ledger, "kept"))
    assert agent.run("x", dependencies={"db": kept}).content == "kept"
    agent.run("x", dependencies={"db": Resource(functools.partial(connection, ledger, "once"))})
    wait_until(lambda: "close once" in ledger.entries())
    agent.run("x", dependencies={"db": kept})
    assert ledger.entries() == ["open kept", "open once", "close once"]
    del kept
    wait_until(lambda: "close kept" in ledger.entries())


def test_a_resource_of_one_run_is_closed_before_that_returns(runtime, ledger):
    agent = echoing(use, dependencies={"db": Resource(functools.partial(connection, ledger, "a"), scope="run")})
    for runs in (1, 2):
        assert (agent.run("x").content, ledger.entries()) == ("a", ["open a", "close a"] * runs)
    with pytest.raises(ConfigurationError, match="scope"):
        Resource(connection, scope="turn")


def test_it_stays_open_for_a_tool_that_outlasts_its_timeout(runtime, ledger):
    @tool(timeout=0.01)
    def slow(run_context: RunContext) -> str:
        ledger.wait_at()
        ledger.add("used")

    agent = Agent(model=ScriptedModel([call("slow")]), tools=[slow])
    assert agent.run(
        "x", dependencies={"db": Resource(functools.partial(connection, ledger, "a"), scope="run")}
    ).is_paused
    ledger.open()
    wait_until(lambda: ledger.entries() == ["open a", "used", "close a"])


def transaction(ledger, commits=True):
    try:
        yield "saved"
    except TeamtapeError:
        ledger.add("rollback")
        raise
    if not commits:
        raise sqlite3.IntegrityError("password=secret")
    ledger.add("commit")


def test_a_run_that_fails_rolls_its_resource_back_and_says_so_on_going_on(runtime, ledger):
    def refuse_once(run_output):
        if not ledger.entries():
            raise StopRun("No.")

    resource = Resource(functools.partial(transaction, ledger), scope="run")
    agent = echoing(use, dependencies={"db": resource}, post_hooks=[refuse_once])
    stopped = agent.run("x")
    assert (stopped.stop_reason, ledger.entries()) == ("aborted", ["rollback"])
    [warning] = agent.continue_run(stopped).warnings
    assert "'db' did not close normally" in warning and "what use had done" in warning
    assert (agent.run("x").warnings, ledger.entries()) == ([], ["rollback", "commit"])


@pytest.mark.parametrize("limit", ["max_model_calls", "max_tool_calls"])
def test_a_stop_at_a_budget_keeps_what_was_done_through_it(runtime, ledger, limit):
    worker = Agent(name="worker", model=ScriptedModel([call("use"), call("use"), "Done."]), tools=[use])
    resource = Resource(functools.partial(transaction, ledger), scope="run")
    team = Team([worker], protocol="sequential", dependencies={"db": resource}, limits=Limits(**{limit: 1}))
    stopped = team.run("x")
    assert (stopped.stop_reason, ledger.entries()) == (limit, ["commit"])
    run = team.continue_run(stopped, extend_limits=Limits(**{limit: 5}))
    assert (run.content, run.warnings, ledger.entries()) == ("Done.", [], ["commit", "commit"])


def test_waiting_for_a_dependency_keeps_what_was_done_through_it(runtime, ledger):
    @tool(requires_confirmation=True)
    def begin() -> str:
        return "Begun."

    def bill(run_context: RunContext) -> str:
        return run_context.dependencies["tenant"]

    agent = Agent(
        model=ScriptedModel([call("begin"), call("use"), call("bill"), "Done."]),
        tools=[begin, use, bill],
        dependencies={"db": Resource(functools.partial(transaction, ledger), scope="run")},
    )
    paused = agent.run("x", dependencies={"tenant": "a"})
    paused.requirements[0].confirm()
    waiting = agent.continue_run(paused)
    assert "'tenant'" in waiting.error and ledger.entries() == ["commit"]
    run = agent.continue_run(waiting, dependencies={"tenant": "a"})
    assert (run.content, run.warnings, ledger.entries()) == ("Done.", [], ["commit", "commit"])


def test_a_resource_that_fails_to_close_fails_its_run(runtime, ledger):
    resource = Resource(functools.partial(transaction, ledger, commits=False), scope="run")
    run = echoing(use, dependencies={"db": resource}).run("x")
    assert run.status is RunStatus.error and "'db' ended with IntegrityError" in run.error
    assert "secret" not in run.error


@pytest.mark.slow
def test_a_pause_closes_it_in_good_order_and_a_crash_is_told(on_ray, ledger):
    @tool(requires_confirmation=True, idempotent=True)
    def pay(crash: bool) -> str:
        ledger.add("pay", "calls")
        if crash and len(ledger.entries("calls")) == 2:
            os._exit(1)
        return "Paid."

    dependencies = {"db": Resource(functools.partial(transaction, ledger), scope="run")}
    gated = Agent(model=ScriptedModel([call("use"), call("pay", crash=False), "Done."]), tools=[use, pay])
    paused = gated.run("x", dependencies=dependencies)
    paused.requirements[0].confirm()
    assert (gated.continue_run(paused, dependencies=dependencies).warnings, ledger.entries()) == ([], ["commit"])

    model = ScriptedModel([call("use"), call("pay", crash=True), "Done."])
    crashing = Agent(model=model, tools=[use, tool(pay, requires_confirmation=False)], dependencies=dependencies)
    run = crashing.run("x")
    assert run.content == "Done." and "'db' did not close normally" in run.warnings[0]


def test_two_resources_of_one_run_are_two_though_their_factory_is_one(runtime):
    def folders(run_context: RunContext) -> int:
        return len(set(run_context.dependencies.values()))

    dependencies = {name: Resource(tempfile.TemporaryDirectory, scope="run") for name in "ab"}
    assert echoing(folders, dependencies=dependencies).run("x").content == "2"


async def test_all_who_wait_share_one_poll(inline, db, ledger, monkeypatch):
    async def slow(request):
        await ledger.await_at()
        return "Hi."

    agent = Agent(model=ScriptedModel(slow), db=db)
    runs = [await agent.asubmit("x") for _ in range(20)]
    statements, fetch = [], sqlite.SqliteConnection.fetch
    monkeypatch.setattr(
        sqlite.SqliteConnection,
        "fetch",
        lambda self, statement, *values: statements.append(statement) or fetch(self, statement, *values),
    )

    async def watched(run_id):
        return [event async for event in agent.awatch(run_id)][-1]

    def polls():
        return [at for at, statement in enumerate(statements) if "max(position)" in statement and "status" in statement]

    waiting = asyncio.gather(*(wait(run.run_id) for run in runs for wait in (agent.await_run, watched)))
    await await_until(lambda: len(polls()) > 8)
    assert polls()[-1] - polls()[-2] < 10  # Not one read for each of the 40.
    ledger.open()
    assert [run.content for run in await waiting] == ["Hi."] * 40


async def test_retry_seconds_is_each_callers_own_wherever_it_is_in_the_queue(inline, tmp_path, monkeypatch):
    agent = Agent(model=ScriptedModel(["Hi."]), db=SqliteDb(tmp_path / "tape.db", retry_seconds=1))
    await agent.arun("Warm up.")
    attempts, begin = [], sqlite._Deferring._begin
    monkeypatch.setattr(sqlite._Deferring, "_begin", lambda *arguments: attempts.append(1) or begin(*arguments))
    monkeypatch.setattr("teamtape.session.group_commit._MAX_GROUP", 2)
    with contextlib.closing(sqlite3.connect(tmp_path / "tape.db", isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        errors = await asyncio.gather(*(agent.arun("x") for _ in range(40)), return_exceptions=True)
    assert {type(error) for error in errors} == {StorageError} and len(attempts) < 10


def test_with_few_descriptors_calls_queue_and_running_out_is_named(server, tmp_path):
    source = """
        import asyncio, os, resource, sys, teamtape

        resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
        teamtape.connect(inline=True)
        model = teamtape.OpenAIChat("m", base_url=sys.argv[1], retries=0)
        agent = teamtape.Agent(model=model, db=teamtape.SqliteDb("a.db", retry_seconds=0))

        async def main():
            runs = await asyncio.gather(*(agent.arun("x") for _ in range(300)))
            print({run.content for run in await asyncio.gather(*(agent.await_run(run.run_id) for run in runs))})
            hoard = []
            try:
                while True:
                    hoard.append(os.open(os.devnull, os.O_RDONLY))
            except OSError:
                [error] = await asyncio.gather(agent.db.aget_runs(), return_exceptions=True)
            list(map(os.close, hoard))
            print("ulimit -n" in str(error))

        asyncio.run(main())
    """

    async def script(request):
        await await_until(lambda: server.peak_requests >= 100)
        return "Hi."

    server.script = script
    assert run_script(tmp_path, source, server.url)[0].splitlines() == ["{'Hi.'}", "True"]
    assert server.peak_requests == 100


def laughs():
    value = ["ha"]
    for _ in range(40):
        value = [value, value]
    return value


@pytest.mark.parametrize("make", [lambda: ["x" * 10**6] * 10**5, laughs])
def test_a_small_object_that_stands_for_terabytes_is_refused(inline, make):
    def result() -> list:
        return make()

    with pytest.raises(ValueError, match="4,000,000"):
        echoing(result).run("x", session_state={"a": make()})
    assert "4,000,000" in echoing(result).run("x").content
