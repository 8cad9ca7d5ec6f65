"""Who may do what, and what a request cannot say."""

import json

import pytest
from fastapi import HTTPException

import teamtape
from server.serving import clerk
from support import Dictation
from teamtape import Agent, ConfigurationError, Limits, SqliteDb, Team
from teamtape.server import Caller
from teamtape.testing import ScriptedModel

RUNS = "/teams/clerk/runs"


def test_every_route_needs_a_caller_and_hides_other_users(inline, serve, db, ledger):
    http = serve(clerk(db, ledger))
    before = http.ok("POST", RUNS, input="Pay 7.", run_id="r", session_id="s")
    bodies = {"runs": {"input": "Hi", "session_id": "s"}, "messages": {"text": "Hi"}}
    paths, hidden = http.ok("GET", "/openapi.json", "nobody")["paths"], 0
    for template, method in [(path, method.upper()) for path in paths for method in paths[path] if path != "/healthz"]:
        path, body = template.format(name="clerk", run_id="r", session_id="s"), bodies.get(template.split("/")[-1], {})
        assert http.refused(401, method, path, "nobody", **body)["code"] == "unauthorized"
        if "_id}" in template or (method, path) == ("POST", RUNS):
            hidden += http.refused(404, method, path, "bob", **body)["code"] in ("run_not_found", "session_not_found")
    assert hidden == 14
    assert http.ok("GET", RUNS, "bob") == http.ok("GET", "/sessions", "bob") == []
    assert http.ok("GET", RUNS) == http.ok("GET", RUNS, "ops") == [before]


def test_a_request_cannot_name_what_is_the_servers_to_choose(inline, serve, db, ledger, server, tmp_path):
    (secret := tmp_path / "secret.png").write_text("A secret.")
    http = serve(clerk(db, ledger))
    http.ok("POST", RUNS, input="Pay 7.", run_id="r")
    named = {"user_id": "bob", "permissions": ["x"], "dependencies": {}, "extend_limits": {}, "base_url": server.url}
    chat = {"model": "clerk", "messages": [{"role": "user", "content": "Hi"}]}
    for path, body in ((RUNS, {"input": "Hi"}), (f"{RUNS}/r/continue", {}), ("/v1/chat/completions", chat)):
        for name, value in (named if body is chat else named | {"model": {"base_url": server.url}}).items():
            assert f"cannot give {name}" in http.refused(422, "POST", path, "boss", **body | {name: value})["message"]
    for place in (str(secret), server.url):
        parts = [{"type": "image_url", "image_url": {"url": place}}, {"type": "file", "file": {"file_data": place}}]
        for body in ({"images": [place]}, {"files": [place]}, {"files": [{"name": "a", "path": place}]}):
            http.refused(422, "POST", RUNS, input="Read.", **body)
        for message in [
            *({"role": "user", "content": [part]} for part in parts),
            *({"role": "user", "parts": [{key: place}]} for key in ("url", "path")),
        ]:
            http.refused(422, "POST", RUNS, input=[message])
            http.refused(422, "POST", RUNS, input=message)
            http.refused(422, "POST", f"{RUNS}/r/continue", edit=[message])
            http.refused(422, "POST", "/v1/chat/completions", model="clerk", messages=[message])
    assert len(db.get_runs()) == 1 and server.rejected == server.requests == []


def test_limits_only_tighten(inline, serve, db, ledger):
    http = serve(clerk(db, ledger, limits=Limits(max_model_calls=0)))
    assert http.ok("POST", RUNS, input="Pay 7.", limits={"max_model_calls": 9})["stop_reason"] == "max_model_calls"
    assert "Did you mean 'max_cost'" in http.refused(400, "POST", RUNS, input="Hi", limits={"max_cst": 1})["message"]


def test_approving_and_correcting_need_may_approve_and_staff_lend_a_run_nothing(inline, serve, db, ledger):
    team = Team([clerk(None, ledger)], name="clerk-team", protocol="sequential", db=db)
    http, runs = serve(team, dependencies=lambda run: {"till": f"{run.user_id}'s own"}), "/teams/clerk-team/runs"
    assert "does not have the permission" in http.ok("POST", runs, "bob", input="Pay 9.")["content"]
    [need] = http.ok("POST", runs, input="Pay 7.", run_id="r")["requirements"]
    settle, correct = {"requirements": [{"id": need["id"], "decision": "confirmed"}]}, {"outputs": {"clerk": "Paid."}}
    for body in (settle, correct):
        assert "needs may_approve" in http.refused(403, "POST", f"{runs}/r/continue", **body)["message"]
    assert ledger.entries() == []
    done = http.ok("POST", f"{runs}/r/continue", "ops", **settle)
    assert done["content"] == "Paid 7 from ann's own till with ['payments']."
    assert done["member_responses"][0]["tools"][0]["resolution"]["by"] == "ops"
    assert http.ok("POST", f"{runs}/r/continue", "boss", **correct)["content"] == "Paid."


def test_without_authentication_only_this_machines_programs_are_answered(inline, serve, db, ledger):
    http = serve(clerk(db, ledger), authenticate=None)
    cases = [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ]
    assert [(headers, http.get(RUNS, headers=headers).status_code) for headers, _ in cases] == cases


def test_bodies_are_json_and_bounded(inline, serve, db, ledger):
    http = serve(clerk(db, ledger), max_body_bytes=100_000)
    large, kind = json.dumps({"input": "x" * 100_000}).encode(), "application/json"
    cases = [
        (large, kind, 413, "100,000 bytes"),
        (iter([large[:60_000], large[60_000:]]), kind, 413, "100,000 bytes"),
        (b'{"input": "Hi"}', "text/plain", 422, "Content-Type"),
        (b'{"input": ', kind, 422, "not valid JSON"),
        (b"[" * 50_000, kind, 400, "parsing the body"),
        (b'{"input": " "}', kind, 400, "input is empty"),
        (b'{"input": "Hi", "strem": true}', kind, 422, "strem"),
        (b'{"input": "Hi", "run_id": "a/b"}', kind, 422, "run_id"),
        (b'{"input": "Hi", "\\ud800": 1}', kind, 422, ""),
    ]
    for content, kind, status, says in cases:
        response = http.post(RUNS, content=content, headers={"Content-Type": kind})
        assert response.status_code == status and says in response.json()["error"]["message"], response.text
    assert db.get_runs() == []


def test_overload_is_a_429_that_stores_nothing(serve, db, ledger):
    teamtape.connect(inline=True, max_in_flight=1, max_queued=0)
    http = serve(Agent(name="clerk", model=Dictation(ledger, ["One ", "two."]), db=db))
    http.ok("POST", RUNS, status=202, input="Go.", background=True)
    for way in ({}, {"stream": True}, {"background": True}):
        response = http.post(RUNS, json={"input": "Go."} | way)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    ledger.open("word1")
    assert len(db.get_runs()) == 1


def test_a_failure_is_logged_and_not_shown(inline, serve, tmp_path, caplog):
    def authenticate(request):
        if (user := request.headers["Authorization"].split()[1]) == "teapot":
            raise HTTPException(418, "As the app says.")
        return {"ann": Caller(), "wrong": True}.get(user) or int("hunter2")

    (tmp_path / "hunter2.db").write_text("Not a database. " * 100)
    http = serve(
        Agent(name="clerk", model=ScriptedModel(), db=SqliteDb(tmp_path / "hunter2.db")), authenticate=authenticate
    )
    for user, status in (("ann", 503), ("wrong", 500), ("broken", 500), ("teapot", 418)):
        error = http.refused(status, "POST", RUNS, user, input="Hi")
        assert "hunter2" not in str(error) and "Traceback" not in str(error)
    assert all(words in caplog.text for words in ("hunter2.db", "returned a bool", "'hunter2'"))
    assert http.refused(503, "GET", "/healthz")["code"] == "storage_unavailable"
    assert http.refused(404, "GET", "/nothing")["code"] == "not_found"


@pytest.mark.parametrize("given", [{"user_id": ""}, {"user_id": 7}, {"permissions": "pay"}, {"may_approve": "no"}])
def test_a_caller_that_would_mean_something_else_is_refused(given):
    with pytest.raises(ConfigurationError, match=next(iter(given))):
        Caller(**given)
