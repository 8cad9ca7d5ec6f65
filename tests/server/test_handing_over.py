"""A server that stops lets go of its runs between calls, and another adopts them."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from server.serving import Client, is_draining, running, text_of, users
from support import Dictation, wait_until
from teamtape import Agent, Resource, RunContext, RunStatus, Team, tool
from teamtape.server import create_app
from teamtape.testing import ScriptedModel, call
from teamtape.viewer import viewing
from test_tracing import named, traces  # noqa: F401
from viewer.conftest import Site

RUNS = "/teams/desk/runs"


def desk(db, ledger):
    """Two members are at work when the server stops: one in a tool that must not run twice, and one in a model call."""

    @contextlib.contextmanager
    def till():
        yield
        ledger.add("closed normally", "resources")

    @tool(permission="payments")
    def pay(run_context: RunContext):
        ledger.add("paid")
        ledger.wait_at("word1")
        return "Paid."

    def sign(run_context: RunContext):
        return f"Signed at {run_context.dependencies['till']} till."

    script = ScriptedModel([call("pay"), call("sign"), "Done."])
    payer = Agent(name="payer", model=script, tools=[pay, sign], dependencies={"book": Resource(till, scope="run")})
    inner = Team([payer], name="inner", protocol="sequential")
    writer = Agent(name="writer", model=Dictation(ledger, ["One ", "two."]))
    return Team([inner, writer], name="desk", protocol="broadcast", model=ScriptedModel(["All done."]), db=db)


@contextlib.contextmanager
def stoppable(team, **options):
    """A client, and a function that begins the end of the app's lifespan while its server still answers."""
    app = create_app([team], authenticate=users, **options)
    lifespan = app.router.lifespan_context(app)

    async def without_lifespan(scope, receive, send):
        if scope["type"] == "http":
            await app(scope, receive, send)

    with (
        ThreadPoolExecutor(1) as pool,
        asyncio.Runner() as runner,
        running(without_lifespan) as url,
        Client(url) as http,
    ):
        pool.submit(runner.run, lifespan.__aenter__()).result()

        def stop():
            stopping = pool.submit(runner.run, lifespan.__aexit__(None, None, None))
            wait_until(lambda: http.get("/healthz").status_code == 503)
            return stopping

        yield http, stop


def test_calls_in_flight_are_recorded_and_nothing_is_done_twice(runtime, serve, db, ledger):
    with stoppable(team := desk(db, ledger)) as (http, stop):
        events, heard = http.events(RUNS, input="Go.", run_id="r"), []
        while not text_of(heard, "writer"):
            heard.append(next(events))
        wait_until(ledger.entries)
        stopping = stop()
        assert http.refused(503, "POST", RUNS, input="More.")["code"] == "stopping"
        wait_until(lambda: is_draining(db, "r"))
        ledger.open("word1")
        heard += events
        stopping.result()
    left = db.get_run("r")
    assert (left.status, left.metrics.model_calls, left.metrics.tool_calls) == (RunStatus.running, 2, 1)
    assert (text_of(heard, "writer"), ledger.entries("resources")) == ("One two.", ["closed normally"])

    other = serve(team, dependencies=lambda run: {"till": f"{run.user_id}'s"})
    *heard, (_, _, run) = [*heard, *other.events(f"{RUNS}/r/events", heard[-1].id)]
    assert (run["content"], run["warnings"], run["metrics"]["model_calls"]) == ("All done.", [], 5)
    assert [data["result"] for name, _, data in heard if name == "tool_call_completed"] == [
        "Paid.",
        "Signed at ann's till.",
    ]
    assert [text_of(heard, name) for name in ("writer", "payer", "desk")] == ["One two.", "Done.", "All done."]
    assert (ledger.entries(), len(ledger.entries("calls"))) == (["paid"], 1)
    wait_until(lambda: 'teamtape_runs_adopted_total{team="desk"} 1.0' in other.get("/metrics").text)


def test_a_call_that_outlasts_the_drain_is_withdrawn_and_made_again(inline, serve, db, ledger):
    team = Agent(name="desk", model=Dictation(ledger, ["One ", "two."]), db=db)
    with stoppable(team, drain_seconds=0.2) as (http, stop), ThreadPoolExecutor() as pool:
        events = http.events(RUNS, input="Go.", run_id="r")
        heard = [next(events), next(events)]
        waiting = pool.submit(http.refused, 503, "POST", RUNS, input="Go.", run_id="r")
        wait_until(lambda: "teamtape_runs_in_flight 2.0" in http.get("/metrics").text)
        stop().result()
        heard += events
        assert (waiting.result()["code"], waiting.result()["run_id"]) == ("handed_over", "r")
    ledger.open("word1")
    heard += serve(team).events(f"{RUNS}/r/events", heard[-1].id)
    assert [event.name for event in heard[:4]] == ["run_started", "text_delta", "text_discarded", "run_started"]
    assert (text_of(heard), len(ledger.entries("calls"))) == ("One two.", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_cannot_resume_gets_its_answer_from_the_server_that_adopts_the_run(
    inline, serve, db, ledger, stream
):
    serve(team := desk(db, ledger), dependencies=lambda run: {"till": "another"})
    ask = {"model": "desk", "messages": [{"role": "user", "content": "Go."}], "stream": stream}
    with stoppable(team) as (http, stop), ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.post, "/v1/chat/completions", json=ask)
        wait_until(ledger.entries)
        stopping = stop()
        wait_until(lambda: is_draining(db, db.get_runs()[0].run_id))
        ledger.open("word1")
        assert '"content":"All done."' in waiting.result().text
        stopping.result()
    assert "another till" in str(db.get_runs()[0]) and ledger.entries() == ["paid"]


def test_a_queue_and_a_message_are_handed_over_in_order(inline, serve, db, ledger):
    async def script(request):
        if request.messages[-1].content == "One.":
            await ledger.await_at()
            return call("look")
        return " ".join(each.content for each in request.messages if each.role == "user")

    look, names = tool(lambda: "here", name="look"), ["One.", "Two.", "Three."]
    team = Agent(name="desk", model=ScriptedModel(script), tools=[look], add_history_to_context=True, db=db)
    with stoppable(team, drain_seconds=600) as (http, stop):
        for name in names:
            http.ok("POST", RUNS, status=202, input=name, run_id=name, session_id="s", background=True)
        stopping = stop()
        wait_until(lambda: all(is_draining(db, name) for name in names))
        assert http.ok("POST", f"{RUNS}/One./messages", text="More.") == {"sent": True}
        ledger.open()
        stopping.result()
    assert [run.status for run in db.get_runs()] == [RunStatus.running] * 3
    serve(team)
    assert team.wait_run("Three.").content == "One. More. Two. Three."


def test_each_server_traces_its_own_part_and_the_viewer_shows_both(inline, serve, db, ledger, traces, caplog):  # noqa: F811
    with stoppable(team := desk(db, ledger)) as (http, stop):
        http.ok("POST", RUNS, status=202, input="Go.", run_id="r", background=True)
        wait_until(lambda: ledger.entries() and ledger.entries("calls"))
        stopping = stop()
        wait_until(lambda: is_draining(db, "r"))
        ledger.open("word1")
        stopping.result()
    before = traces.take()
    other = serve(team, dependencies=lambda run: {"till": "another"})
    wait_until(lambda: 'status="COMPLETED",team="desk"} 1.0' in other.get("/metrics").text)
    after = traces.take()
    assert [len(named(spans, "chat")) for spans in (before, after)] == [2, 3] and "observer" not in caplog.text
    assert all(span.status.is_ok for span in before + after)
    with viewing(db) as url:
        assert len(Site(url).steps(db.get_run("r"), "model")) == 5


def test_a_run_that_this_release_cannot_go_on_with_is_left_for_another(inline, serve, db, ledger, caplog):
    with stoppable(team := desk(db, ledger)) as (http, stop):
        http.ok("POST", RUNS, status=202, input="Go.", run_id="r", background=True)
        wait_until(ledger.entries)
        stopping = stop()
        wait_until(lambda: is_draining(db, "r"))
        ledger.open("word1")
        stopping.result()
    serve(Team([Agent(name="other")], name="desk", protocol="broadcast", model=ScriptedModel(), db=db))
    wait_until(lambda: "Run r cannot be adopted" in caplog.text)
    serve(team, dependencies=lambda run: {"till": "another"})
    assert team.wait_run("r").content == "All done."
