"""`teamtape serve` as a process: its key, its signals, and a browser that outlasts it."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from server.serving import Client, is_draining, text_of
from stores.postgres_server import free_port
from support import ROOT, start_script, wait_until
from teamtape import SqliteDb
from teamtape.cli.main import main
from viewer.conftest import browser  # noqa: F401

WORDS = ["One ", "two ", "three."]
APP = f"""
from support import Dictation, Ledger
from teamtape import Agent, Team

ledger = Ledger({{ledger!r}})
members = [Agent(name=name, model=Dictation(ledger, {WORDS})) for name in ("first", "second")]
team = Team(members, name="desk", protocol="sequential")
"""
RUNS = "/teams/desk/runs"


@pytest.fixture
def command(tmp_path, ledger):
    (tmp_path / "app.py").write_text(APP.format(ledger=str(ledger.folder)))
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:

        def start(*words, port=0, **environment):
            process = subprocess.Popen(
                [sys.executable, "-m", "teamtape.cli", "serve", "app:team", "--port", str(port), *words],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": path} | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            http = stack.enter_context(Client(process.stdout.readline().strip(), environment.get("TEAMTAPE_API_KEY")))
            http.ok("GET", "/healthz")
            return process, http

        yield start


@pytest.mark.parametrize(("key", "says"), [(None, "Set a key in TEAMTAPE_API_KEY"), (" ", "is set, and empty")])
def test_without_a_key_it_binds_only_to_loopback(monkeypatch, capsys, key, says):
    monkeypatch.setenv("TEAMTAPE_API_KEY", key) if key else monkeypatch.delenv("TEAMTAPE_API_KEY", raising=False)
    assert main(["serve", "--host", "0.0.0.0"]) == 2 and says in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--inline"], []], ids=["inline", "ray"])
def test_on_sigterm_it_hands_its_runs_to_the_server_that_is_already_up(command, ledger, words):
    old, http = command(*words, TEAMTAPE_API_KEY="key")
    new, other = command("--inline")
    assert (
        http.refused(401, "GET", RUNS, "other-key") and other.get(RUNS, headers={"Host": "a.test"}).status_code == 403
    )
    sockets = psutil.Process(new.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    events, heard = http.events(RUNS, input="Go.", run_id="r"), []
    while not text_of(heard):
        heard.append(next(events))
    children = psutil.Process(old.pid).children(recursive=True)
    old.send_signal(signal.SIGTERM)
    wait_until(lambda: is_draining(SqliteDb(ledger.folder.parent / "teamtape.db"), "r"))
    assert http.get("/healthz").status_code == 503
    ledger.open("word1")
    ledger.open("word2")
    heard += events
    _, err = old.communicate()
    assert old.returncode == 0 and "Traceback" not in err, err
    heard += other.events(f"{RUNS}/r/events", heard[-1].id)
    assert text_of(heard, "first") == text_of(heard, "second") == heard[-1].data["content"] == "".join(WORDS)
    assert ledger.entries("calls")[1:] == [new.pid]
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))


MOUNTED = """
import socket, fastapi, teamtape, uvicorn
from app import team
from teamtape.server import create_app

teamtape.connect(inline=True)
team.db = teamtape.SqliteDb("teamtape.db")
own, listening = fastapi.FastAPI(), socket.create_server(("127.0.0.1", 0))
own.mount("/ai", create_app([team]))
print(f"http://127.0.0.1:{listening.getsockname()[1]}/ai", flush=True)
uvicorn.Server(uvicorn.Config(own)).run([listening])
"""


@pytest.mark.slow
def test_an_app_that_is_mounted_without_its_lifespan_hands_over_too(command, tmp_path, ledger):
    old, db = start_script(tmp_path, MOUNTED), SqliteDb(tmp_path / "teamtape.db")
    try:
        with Client(old.stdout.readline().strip()) as http:
            events = http.events(RUNS, input="Go.", run_id="r")
            assert "text_delta" in (event.name for event in events)
            old.terminate()
            wait_until(lambda: is_draining(db, "r"))
            ledger.open("word1")
            ledger.open("word2")
            assert text_of(events, "first") == "two three."
        assert old.wait() == -signal.SIGTERM
    finally:
        old.kill()
        old.communicate()
    assert (db.get_run("r").status, db.get_run("r").metrics.model_calls) == ("RUNNING", 1)
    *_, (_, _, run) = command("--inline")[1].events(f"{RUNS}/r/events")
    assert (run["status"], len(ledger.entries("calls"))) == ("COMPLETED", 2)


LISTEN = """path => {
    window.text = "";
    window.source = new EventSource(path);
    const first = act => event => JSON.parse(event.data).member === "first" && act(JSON.parse(event.data));
    source.addEventListener("text_delta", first(data => text += data.content));
    source.addEventListener("text_discarded", first(() => text = "[withdrawn]"));
    source.addEventListener("run_output", event => window.answer = JSON.parse(event.data).content);
}"""


@pytest.mark.slow
def test_chromium_reads_the_docs_and_its_event_source_outlasts_a_restart(command, ledger, browser):  # noqa: F811
    old, http = command("--inline", "--drain-seconds", "0.1", port=(port := free_port()))
    page, asked, faults = browser.new_page(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: faults.append(message.text))
    page.goto(f"{http.url}/docs")
    page.get_by_text("/healthz").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    page.get_by_text('"ready"').wait_for()
    assert faults == [] == [url for url in asked if not url.startswith((http.url, "data:"))]

    def until(condition):
        wait_until(lambda: page.evaluate(f"() => {condition}"))

    http.ok("POST", RUNS, status=202, input="Go.", run_id="r", background=True)
    page.evaluate(LISTEN, f"{RUNS}/r/events")
    until("text === 'One '")
    ledger.open("word1")
    until("text === 'One two '")
    old.terminate()
    old.wait()
    ledger.open("word2")
    command("--inline", port=port)
    until("source.readyState === EventSource.CLOSED")
    assert page.evaluate("() => [text, answer]") == ["[withdrawn]One two three.", "One two three."]
