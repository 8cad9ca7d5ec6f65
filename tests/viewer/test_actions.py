"""Acting from the page: who may, what is offered, and that what it says beforehand is so."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from server.serving import Client, is_draining, running
from support import QUESTION, WEATHER, Dictation, run_script, travel_team, wait_until
from teamtape import Agent, Brief, ConfigurationError, RunStatus, SqliteDb, Team, evaluate, tool
from teamtape.cli.main import main
from teamtape.server import create_app
from teamtape.stores.db import find_abandoned
from teamtape.testing import ScriptedModel, call
from teamtape.viewer import Actions, viewing
from viewer.conftest import Site

expect = pytest.importorskip("playwright.sync_api").expect

RUNS = "teams/travel-team/runs"
LARGE = 2**53 + 1
MARKUP = "<img src=x onerror=console.log(1)>"


class Acting(Site):
    def post(self, path, body=None, method="POST", **changes):
        """As the page sends it. A header that is changed to None is left out."""
        headers = {"Origin": f"http://{self.address.netloc}", "Content-Type": "application/json"}
        headers |= {name.replace("_", "-"): value for name, value in changes.items()}
        connection = HTTPConnection(self.address.netloc)
        try:
            path = path if path.startswith("/") else self.address.path + path
            connection.request(method, path, json.dumps(body or {}), {k: v for k, v in headers.items() if v})
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers
        finally:
            connection.close()

    def offered(self, run, session=None):
        return self.read("run", id=run.run_id, session=session or run.session_id)["actions"]["offered"]

    def note(self, run):
        return self.read("run", id=run.run_id)["actions"]["note"]


@pytest.fixture
def acting(db):
    with ExitStack() as stack:
        yield lambda team, **options: Acting(stack.enter_context(viewing(db, actions=Actions(team, **options))))


@pytest.fixture
def visit(browser):
    """Opens a page that must make no fault, and ask nothing of anybody else."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))

    def visit(site, run=None):
        page.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
        page.goto(site.url + (f"#/run?id={run.run_id}" if run else ""))
        return page

    yield visit
    page.close()
    assert faults == []


def cashier(db, ledger, **options):
    @tool(permission="payments", **options or {"requires_confirmation": True})
    def pay(cents: int) -> str:
        ledger.add(cents)
        return f"Paid {cents}."

    def script(request):
        last = request.messages[-1]
        return f"Result: {last.content}" if last.role == "tool" else call("pay", cents=7)

    return Agent(name="cashier", model=ScriptedModel(script), tools=[pay], db=db)


# Who may act.


@pytest.mark.slow
def test_without_actions_the_command_imports_none_of_their_code(tmp_path):
    source = """
        import sys, teamtape, teamtape.cli.main, webbrowser
        def leave(url):
            raise KeyboardInterrupt
        webbrowser.open = leave
        assert teamtape.cli.main.main(["view", "--open"]) == 0
        assert not {"ray", "fastapi", "teamtape.team.calls", "teamtape.viewer.actions"} & set(sys.modules)
    """
    run_script(tmp_path, source)


def test_without_actions_nothing_is_offered_or_accepted(site, db):
    run, site = travel_team(ScriptedModel(), db).run(QUESTION), Acting(site.url)
    assert site.read("team") is None and "actions" not in site.read("run", id=run.run_id)
    assert site.post(RUNS, {"input": "Hi"})[0] == 405
    assert [site.request(path)[0] for path in (f"{RUNS}/{run.run_id}/events", "api/preview")] == [404, 404]


def test_only_the_viewers_own_page_may_act(inline, acting, db):
    site, ask = acting(travel_team(ScriptedModel(), db)), {"input": QUESTION}
    rebound = f"example.test:{site.address.port}"
    for status, headers in [
        (403, {"Origin": "http://example.test"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (403, {"Origin": None}),
        (403, {"Sec_Fetch_Site": "same-site"}),
        (403, {"Host": rebound, "Origin": f"http://{rebound}"}),
        (415, {"Content_Type": "text/plain"}),
        (415, {"Content_Type": "application/x-www-form-urlencoded"}),
        (415, {"Content_Type": None}),
    ]:
        assert site.post(RUNS, ask, **headers)[0] == status, headers
    assert [site.post(path, ask)[0] for path in (f"/{RUNS}", f"/{'0' * 32}/{RUNS}")] == [403, 403]
    assert "Access-Control-Allow-Origin" not in site.post(RUNS, method="OPTIONS", Origin="http://example.test")[2]
    assert db.get_runs() == []

    status, body, headers = site.post(RUNS, ask | {"session_id": "s"})
    assert status == 200 and "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    events = f"{RUNS}/{json.loads(body)['run_id']}/events"
    assert [site.request(events)[0], site.request(events, **{"Sec-Fetch-Site": "cross-site"})[0]] == [200, 403]
    # The service has more routes than the page needs.
    assert site.post("teams/travel-team/sessions/s", method="DELETE")[0] == 404
    assert site.post("v1/chat/completions")[0] == 405 and len(db.get_sessions()) == 1


def test_what_cannot_act_is_refused_at_the_start(inline, db, tmp_path, capsys):
    with pytest.raises(ConfigurationError, match="another db"):
        viewing(db, actions=Actions(travel_team(ScriptedModel(), SqliteDb(tmp_path / "other.db")))).__enter__()
    with pytest.raises(ConfigurationError, match=r"Actions\(team\)"):
        viewing(db, actions=True).__enter__()
    assert main(["view", "--permission", "payments"]) == 2 and "--allow-actions" in capsys.readouterr().err


def test_a_request_chooses_only_among_the_servers_models(inline, db):
    team = travel_team(ScriptedModel(), db)
    path = f"/{RUNS}/{team.run(QUESTION).run_id}/continue"
    with running(create_app(team, models={"big": ScriptedModel(["Big."])})) as url, Client(url) as http:
        assert http.ok("POST", path, regenerate=True, model_name="big")["content"] == "Big."
        assert "'big'" in http.refused(422, "POST", path, regenerate=True, model_name="bigg")["message"]
    with pytest.raises(ConfigurationError, match="names and models"):
        create_app(team, models={"big": "gpt"})


# What is offered.


def test_other_teams_and_evaluations_runs_offer_nothing(inline, acting, db):
    team = travel_team(ScriptedModel(), db)
    evaluate(team, [{"input": QUESTION, "target": "x"}], name="base")
    [scored], other, site = db.get_runs(), Agent(name="other", model=ScriptedModel(), db=db).run("Hi"), acting(team)
    assert site.offered(scored) == site.offered(other) == []
    assert "evaluation" in site.note(scored) and "run of other" in site.note(other)
    assert not site.read("asking", id=scored.session_id)["is_open"]
    for run, status in (scored, 409), (other, 404):
        for route, body in ("continue", {"regenerate": True}), ("select", {}), ("cancel", {}):
            assert site.post(f"{RUNS}/{run.run_id}/{route}", body)[0] == status
    assert len(db.get_runs()) == 2


def test_nothing_is_offered_that_is_bound_to_fail(inline, acting, db, ledger):
    agent = cashier(db, ledger)
    site, paused = acting(agent), agent.run("Pay.", permissions=["payments"])
    assert site.offered(paused) == ["edit", "settle", "cancel"]
    needy = agent.run("Pay.", permissions=["payments"], dependencies={"till": 1})
    assert site.offered(needy) == ["cancel"] and "till" in site.note(needy)
    agent.cancel_run(paused.run_id)
    assert not {"cancel", "resume", "keep"} & set(site.offered(paused))

    def shout(brief: Brief) -> str:
        return "Hey."

    then = Team([shout], name="plain", protocol="sequential", db=db)
    run = then.run("Hi")
    assert acting(then).offered(run) == ["edit", "steps"]
    site = acting(Team([shout], name="plain", model=ScriptedModel(), db=db))
    assert site.offered(run) == ["regenerate"] and "protocol" in site.note(run)


def test_permissions_are_for_new_questions_and_other_runs_keep_their_own(inline, acting, db, ledger):
    agent = cashier(db, ledger)
    plain, allowed = acting(agent), acting(agent, permissions=["payments"])
    for site, run_id in (plain, "refused"), (allowed, "paused"):
        site.post("teams/cashier/runs", {"input": "Pay.", "run_id": run_id})
    assert db.get_run("refused").requirements == []
    rulings = [{"id": db.get_run("paused").requirements[0].id, "decision": "confirmed"}]
    assert [plain.post("teams/cashier/runs/paused/continue", {"requirements": rulings})[0] for _ in "12"] == [200, 200]
    allowed.post("teams/cashier/runs/refused/continue", {"edit": "Pay now.", "new_run_id": "edited"})
    assert db.get_run("edited").requirements == [] and ledger.entries() == [7]


def test_a_forked_session_goes_back_inside_itself(inline, acting, db):
    team = travel_team(ScriptedModel(), db)
    site, run = acting(team), team.run(QUESTION, run_id="r")
    other = team.fork_session(run.session_id)
    assert site.offered(run, other) == ["regenerate", "edit", "steps"]
    site.post(f"{RUNS}/r/continue", {"regenerate": True, "session_id": other})
    assert "keep" in site.offered(run, other) and "keep" not in site.offered(run)
    db.delete_session(run.session_id)
    assert site.post(f"{RUNS}/r/continue?session_id={other}", {"regenerate": True, "session_id": other})[0] == 200
    status, body, _ = site.post(f"{RUNS}/missing/cancel")
    assert (status, json.loads(body)["error"]["code"]) == (404, "run_not_found")


def test_a_request_that_comes_twice_pays_once(inline, acting, db):
    site = acting(travel_team(ScriptedModel(), db))
    for path, body in [
        (RUNS, {"input": QUESTION, "run_id": "r", "session_id": "s"}),
        (f"{RUNS}/r/continue", {"regenerate": True, "new_run_id": "again"}),
    ]:
        with ThreadPoolExecutor() as pool:
            assert [reply[0] for reply in pool.map(site.post, [path] * 2, [body] * 2)] == [200, 200]
    assert [run.metrics.model_calls for run in db.get_runs()] == [1, 6]


def test_an_interrupted_run_is_left_alone_until_somebody_resumes_it(inline, acting, db, ledger):
    def hold(city: str) -> str:
        ledger.add(city)
        ledger.wait_at()
        return WEATHER

    team = travel_team(ScriptedModel(), db, weather=hold)
    with ThreadPoolExecutor() as pool, ExitStack() as first:
        site = Acting(first.enter_context(viewing(db, actions=Actions(team))))
        assert site.post(RUNS, {"input": QUESTION, "run_id": "r", "session_id": "s", "background": True})[0] == 202
        wait_until(ledger.entries)
        stopping = pool.submit(first.close)
        wait_until(lambda: is_draining(db, "r"))
        ledger.open()
        stopping.result()
    looks = []
    with pytest.MonkeyPatch.context() as patch:

        async def counted(*given):
            looks.append(found := await find_abandoned(*given))
            return found

        patch.setattr("teamtape.server.lifecycle.find_abandoned", counted)
        site = acting(team)
        wait_until(lambda: len(looks) > 1)
    assert looks[:2] == [[("s", "r")]] * 2 and "resume" in site.offered(db.get_run("r"))
    assert json.loads(site.post(f"{RUNS}/r/continue")[1])["content"].startswith(WEATHER)
    assert ledger.entries() == ["Paris"]


def test_a_fork_goes_on_with_the_model_that_it_was_made_with(inline, acting, db, ledger):
    agent = cashier(db, ledger)
    big = ScriptedModel(agent.model.script, id="big")
    fork = agent.continue_run(agent.run("Pay.", permissions=["payments"]), edit="Pay now.", model=big)
    without, site = acting(agent), acting(agent, models={"large": big})
    assert "settle" not in without.offered(fork) and "model" in without.note(fork)
    assert "settle" in site.offered(fork)
    assert site.read("preview", id=fork.run_id, action="settle")["model_name"] == "large"
    body = {"requirements": [{"id": fork.requirements[0].id, "decision": "confirmed"}], "model_name": "large"}
    assert site.post(f"teams/cashier/runs/{fork.run_id}/continue", body)[0] == 200 and ledger.entries() == [7]


def nested(db):
    def member(name):
        return Agent(name=name, model=ScriptedModel([f"{name} says so."]))

    research = Team([member("searcher"), member("reader")], name="research", protocol="sequential")
    return Team([member("planner"), research, member("writer")], name="desk", protocol="sequential", db=db)


def with_a_failure(db):
    def broken(brief: Brief) -> str:
        raise RuntimeError("No.")

    members = [Agent(name="a"), broken, Agent(name="b")]
    return Team(members, name="panel", model=ScriptedModel(), protocol="broadcast", db=db)


@pytest.mark.parametrize("build", [lambda db: travel_team(ScriptedModel(), db), nested, with_a_failure])
def test_what_it_says_it_will_reuse_is_what_is_reused(inline, acting, db, build):
    team = build(db)
    site, run = acting(team, models={"other": ScriptedModel()}), team.run(QUESTION)
    again = team.continue_run(run, regenerate=True, model=ScriptedModel())
    told = site.read("preview", id=run.run_id, action="regenerate")["reused"]
    assert told == again.metrics.reused.model_dump()

    def asks(run):
        above = []
        for step in site.read("run", id=run.run_id)["decisions"]:
            above[step["depth"] :] = [step["id"]]
            if step["kind"] == "ask":
                yield tuple(above), step

    for source in run, again:
        fixed = site.read("run", id=source.run_id)["actions"]["fixed_steps"]
        for path in [path for path, _ in asks(source) if path[0] not in fixed]:
            about = site.read("preview", id=source.run_id, action="rerun", step="/".join(map(str, path)))
            done = dict(asks(team.continue_run(source, rerun=about["name"])))
            certain = {tuple(each["path"]): each["fate"] for each in about["steps"] if each["fate"] != "depends"}
            assert certain[path] == "again"
            assert {path: "reused" if done[path]["reused"] else "again" for path in certain} == certain


# The page.


def act(page, opener, button, **fields):
    page.get_by_role("button", name=opener).first.click()
    dialog = page.get_by_role("dialog")
    for label, value in fields.items():
        field = dialog.get_by_label(label).first
        field.select_option(value) if label in ("Model", "History", "Session", "Read") else field.fill(value)
    told = dialog.locator(".forecast").inner_text()
    dialog.get_by_role("button", name=button, exact=True).dblclick()
    expect(dialog).to_have_count(0)
    return " ".join(told.split())


def shown_run(page, db, count):
    """The latest run, once the page shows it as completed."""
    run_id = wait_until(lambda: len(runs := db.get_runs()) >= count and runs[0].run_id)
    expect(page.get_by_role("group", name="Actions")).to_have_attribute("data-key", re.compile(f"{run_id}.*steps"))
    assert len(db.get_runs()) == count
    return db.get_run(run_id)


@pytest.mark.slow
def test_asking_and_going_back_in_the_page(inline, acting, visit, db):
    page = visit(acting(travel_team(ScriptedModel(), db), models={"big": ScriptedModel(["Big."], id="big")}))
    assert "Reuses Nothing" in act(page, "Ask", "Ask", Question=QUESTION)
    first = shown_run(page, db, 1)

    assert "Reuses 5 model calls and 2 tool calls" in act(page, "Regenerate", "Regenerate", Steering=f"jk/ {MARKUP}")
    run = shown_run(page, db, 2)
    assert run.content.endswith(f"[steered: jk/ {MARKUP}]") and run.metrics.model_calls == 1
    act(page, "Regenerate", "Regenerate", Model="big", History="both")
    run = shown_run(page, db, 3)
    assert run.content == "Big." and db.get_runs()[1].status is RunStatus.completed
    act(page, "Keep this answer", "Keep")
    assert db.get_runs()[1].status is RunStatus.regenerated

    told = act(page, "Rerun step 1, weather-agent", "Rerun")
    assert "Reuses travel-team (0), population-agent (2) Pays again for weather-agent (1)" in told
    run = shown_run(page, db, 4)
    assert run.metrics.model_calls == 3
    # The numbers are the ids that `rerun=`, `show` and `blame` use.
    expect(page.locator(".decisions .count")).to_have_text([str(step.id) for step in run.steps[:-1]] + [""])
    act(page, "Correct step 1, weather-agent", "Correct", Output="Sunny.")
    assert shown_run(page, db, 5).content.startswith("Sunny.")
    act(page, "Edit the question", "Ask again", Question="And in Rome?")
    assert "Rome is cloudy" in shown_run(page, db, 6).content

    act(page, re.compile("^Ask$"), "Ask", Question="And in Oslo?")
    run = shown_run(page, db, 7)
    assert (run.session_id, run.turn) == (first.session_id, 2)


@pytest.mark.slow
def test_a_step_of_a_nested_team_is_corrected_by_its_path(inline, acting, visit, db):
    team = nested(db)
    page = visit(acting(team), team.run(QUESTION))
    assert "Reuses planner (0), searcher (1/0)" in act(page, "Correct step 1/1, reader", "Correct", Output="Mine.")
    assert shown_run(page, db, 2).member_responses[1].content == "Mine."
    expect(page.locator(".title .facts")).to_contain_text("correction of step 1/1")


@pytest.mark.slow
def test_a_run_that_a_failure_stopped_says_that_more_will_run_and_can_be_resumed(inline, acting, visit, db, ledger):
    def flaky(brief: Brief) -> str:
        ledger.add("tried")
        return "Done." if len(ledger.entries()) > 1 else str(1 / 0)

    team = Team([flaky, Agent(name="last", model=ScriptedModel(["End."]))], protocol="sequential", db=db)
    site, stopped = acting(team), team.run("Go.")
    page = visit(site, stopped)
    assert "Then pays for" in act(page, "Correct step 0, flaky", "Correct", Output="Mine.")
    assert shown_run(page, db, 2).content == "End."
    assert "Then pays for" not in act(page, "Rerun step 1, last", "Rerun")
    act(visit(site, stopped), "Resume", "Resume")
    wait_until(lambda: db.get_run(stopped.run_id).content == "End.")


@pytest.mark.slow
def test_settling_calls_in_the_page(inline, acting, visit, db, ledger):
    agent = cashier(db, ledger)
    site, paused = acting(agent, by="ann"), agent.run("Pay.", permissions=["payments"])
    page = visit(site, paused)
    page.get_by_role("button", name="Approve or edit").click()
    for arguments, problem in ("{", "cannot be read as JSON"), ('{"cents": "many"}', "still waits"):
        page.get_by_label("Arguments").fill(arguments)
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(problem)
    page.keyboard.press("Escape")
    act(page, "Approve or edit", "Approve", Arguments=f'{{"cents": {LARGE}}}')
    assert shown_run(page, db, 1).tools[0].resolution.by == "ann" and ledger.entries() == [LARGE]

    visit(site, agent.run("Pay.", permissions=["payments"]))
    act(page, "Reject", "Reject", Why="Too much.")
    assert "Too much." in shown_run(page, db, 2).content and ledger.entries() == [LARGE]


@pytest.mark.slow
def test_settling_calls_in_the_inbox(inline, acting, visit, db, ledger):
    agent = cashier(db, ledger)
    first, second = (agent.run(question, permissions=["payments"]) for question in ("Pay Ann.", "Pay Bob."))
    page = visit(acting(agent))
    page.get_by_role("link", name="Inbox").click()
    waiting = page.get_by_role("article")
    expect(waiting).to_contain_text(["Pay Bob.", "Pay Ann."])
    act(page, "Approve or edit", "Approve", Arguments='{"cents": 7}')
    expect(waiting).to_contain_text(["Pay Ann."])
    wait_until(lambda: db.get_run(second.run_id).status is RunStatus.completed)
    assert ledger.entries() == [7] and db.get_run(first.run_id).is_paused
    expect(waiting).to_have_count(1)
    act(page, "Reject", "Reject")
    expect(page.get_by_text("Nothing waits for a person.")).to_be_visible()
    assert ledger.entries() == [7]


@pytest.mark.slow
def test_giving_an_external_tools_result(inline, acting, visit, db, ledger):
    agent = cashier(db, ledger, external_execution=True)
    page = visit(acting(agent), agent.run("Pay.", permissions=["payments"]))
    act(page, "Give its result", "Give the result", Result="007")
    assert shown_run(page, db, 1).content == "Result: 007" and ledger.entries() == []


@pytest.mark.slow
def test_an_answer_streams_until_it_is_cancelled(runtime, acting, visit, db, ledger):
    page = visit(acting(Agent(name="poet", model=Dictation(ledger, [MARKUP, " two", " three"]), db=db)))
    act(page, "Ask", "Ask", Question="Write.")
    written = page.get_by_role("log", name="Being written").locator(".text")
    expect(written).to_have_text(MARKUP)
    ledger.open("word1")
    expect(written).to_have_text(f"{MARKUP} two")
    act(page, "Cancel the run", "Cancel the run")
    expect(written).to_have_count(0)
    assert [run.status for run in db.get_runs()] == [RunStatus.cancelled] and len(ledger.entries("calls")) == 1
    ledger.open("word2")
    act(page, "Edit the question", "Ask again", Question="Write again.")
    assert shown_run(page, db, 2).content == f"{MARKUP} two three"


@pytest.mark.slow
def test_a_page_of_another_origin_cannot_act_even_with_the_token(inline, acting, browser, db):
    site = acting(travel_team(ScriptedModel(), db))
    html = f"""<iframe src="{site.url}"></iframe><form method="post" enctype="text/plain" action="{site.url}{RUNS}">
        <input name='{{"input": "Hi' value='"}}'><button>Send</button></form>"""

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    send = """([url, mode]) => fetch(url, {
        method: "POST", mode, headers: { "Content-Type": "application/json" }, body: '{"input": "Hi"}'
    }).then((response) => response.ok, () => false)"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other, browser.new_page() as page:
        Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other.server_port}/")
            assert page.frames[1].url != site.url
            assert not any(page.evaluate(send, [site.url + RUNS, mode]) for mode in ("cors", "no-cors"))
            page.get_by_role("button", name="Send").click()
            expect(page.locator("body")).to_contain_text("Only the viewer's own page")
        finally:
            other.shutdown()
    assert db.get_runs() == []


@pytest.mark.slow
def test_the_command_offers_the_files_models_and_ends_on_sigterm(tmp_path):
    (tmp_path / "desk.yaml").write_text(
        "models:\n  small: {type: scripted}\n  big: {type: scripted, id: big, script: [Big.]}\n"
        "team:\n  name: desk\n  model: small\n  members:\n    - name: clerk\n"
    )
    command = [sys.executable, "-m", "teamtape.cli", "view", "--team", "desk.yaml", "--allow-actions", "--inline"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            site = Acting(process.stdout.readline().strip())
            assert site.post("teams/desk/runs", {"input": "Hi", "run_id": "r"})[0] == 200
            assert site.read("preview", id="r", action="regenerate")["models"] == ["small", "big"]
            assert (
                '"content":"Big."'
                in site.post("teams/desk/runs/r/continue", {"regenerate": True, "model_name": "big"})[1]
            )
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
