"""Server-sent events, as curl, Chromium and a client that reconnects read them."""

import contextlib
import json
import shutil
import subprocess

import pytest

from server.serving import parse, text_of
from support import Dictation, wait_until
from teamtape import Agent, Team

WORDS = ["One ", "two\n\n", "data: 三\u2028", "four."]
RUNS = "/teams/desk/runs"


def desk(db, ledger):
    return Team([Agent(name="writer", model=Dictation(ledger, WORDS))], name="desk", protocol="sequential", db=db)


def test_a_client_that_drops_after_every_word_goes_on_at_another_server(runtime, serve, postgres, ledger):
    db, heard = postgres.db(), []
    servers = [serve(desk(db, ledger)), serve(desk(db, ledger))]
    for number in range(len(WORDS)):
        http, after = servers[number % 2], heard[-1].id if heard else None
        events = http.events(f"{RUNS}/r/events", after) if heard else http.events(RUNS, input="Go.", run_id="r")
        with contextlib.closing(events):
            ledger.open(f"word{number}")
            for event in events:
                heard.append(event)
                if event.name == "text_delta" and number < len(WORDS) - 1:
                    break
    assert [data["content"] for name, _, data in heard if name == "text_delta"] == WORDS
    assert [event.name for event in heard if event.name != "text_delta"] == [
        *("run_started", "routed", "run_started", "run_ended", "run_ended", "run_output")
    ]
    assert all(event.id == event.data["cursor"] and event.name == event.data["event"] for event in heard[:-1])
    assert (heard[-1].data["content"], len(ledger.entries("calls"))) == ("".join(WORDS), 1)
    assert list(http.events(f"{RUNS}/r/events?after={heard[-2].id}")) == heard[-1:]
    assert http.get(f"{RUNS}/r/events", headers={"Last-Event-ID": heard[-1].id}).status_code == 204
    assert "not the cursor" in http.refused(400, "GET", f"{RUNS}/r/events?after=x")["message"]


def test_an_idle_stream_is_kept_alive_and_ends_with_an_error_if_its_session_goes(inline, serve, db, ledger):
    http = serve(desk(db, ledger), keep_alive_seconds=0.02)
    streams = [http.events(RUNS, input="Go.", run_id="r", session_id="s"), http.events(f"{RUNS}/r/events")]
    for events in streams:
        assert ":" in (event.name for event in events)
    assert "teamtape_open_streams 2.0" in http.get("/metrics").text
    http.ok("DELETE", "/sessions/s", status=204)
    for number in range(len(WORDS)):
        ledger.open(f"word{number}")
    for *_, last in streams:
        assert (last.name, last.data["error"]["code"]) == ("error", "run_not_found")
    wait_until(lambda: "teamtape_open_streams 0.0" in http.get("/metrics").text)


def test_curl(inline, serve, db, ledger):
    if shutil.which("curl") is None:
        pytest.skip("curl is not installed")
    url, heard = serve(desk(db, ledger)).url, []
    body = json.dumps({"input": "Go.", "stream": True})
    command = ["curl", "-sN", "--noproxy", "*", "-H", "Authorization: Bearer ann", "--json", body, url + RUNS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as curl:
        for event in parse(line.rstrip("\n") for line in curl.stdout):
            heard.append(event)
            ledger.open(f"word{sum(each.name == 'text_delta' for each in heard)}")
    assert (curl.returncode, text_of(heard), heard[-1].data["content"]) == (0, "".join(WORDS), "".join(WORDS))
