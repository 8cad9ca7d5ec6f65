"""Each route does what its Python call does."""

import base64

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from server.serving import clerk, text_of, users
from support import POPULATION, QUESTION, WEATHER, Dictation, http_model, said, travel_team
from teamtape import Agent, ConfigurationError, SqliteDb
from teamtape.server import create_app
from teamtape.testing import ScriptedModel

RUNS = "/teams/travel-team/runs"
ANSWER = f"{WEATHER} {POPULATION}"


def test_running_going_back_and_sessions(runtime, serve, db):
    http = serve(travel_team(ScriptedModel(), db))
    run = http.ok("POST", RUNS, input=QUESTION, session_id="s", run_id="r 1?多", metadata={"from": "web"})
    here = f"{RUNS}/r%201%3F多"
    assert (run["content"], run["user_id"], run["metadata"]) == (ANSWER, "ann", {"from": "web"})
    assert run == http.ok("GET", here) == db.get_run(run["run_id"]).model_dump(mode="json")
    assert http.ok("POST", RUNS, input=QUESTION, session_id="s", run_id=run["run_id"]) == run
    assert http.ok("GET", f"{here}~1") == run["member_responses"][0]
    assert http.ok("GET", f"{here}/checkpoints")[0]["message_index"] >= 0

    again = http.ok("POST", f"{here}/continue", regenerate=True, additional_instructions="Shorter.")
    assert (again["metrics"]["model_calls"], again["content"]) == (1, f"{ANSWER} [steered: Shorter.]")
    *events, (_, _, rerun) = http.events(f"{here}/continue", rerun="weather-agent")
    assert text_of(events, "weather-agent") == WEATHER and not text_of(events, "population-agent")
    assert [each["run_id"] for each in http.ok("GET", f"{RUNS}?limit=2&offset=1")] == [again["run_id"], run["run_id"]]
    for status in ("COMPLETED", "completed"):
        assert [each["run_id"] for each in http.ok("GET", f"{RUNS}?status={status}")] == [rerun["run_id"]]

    assert http.ok("POST", f"{here}/select")["status"] == "COMPLETED"
    forked = http.ok("POST", "/sessions/s/fork", status=201)["session_id"]
    for prefix in ("", "/teams/travel-team"):
        assert [each["session_id"] for each in http.ok("GET", f"{prefix}/sessions")] == [forked, "s"]
        assert [turn["current"]["content"] for turn in http.ok("GET", f"{prefix}/sessions/{forked}/turns")] == [ANSWER]
    assert http.ok("GET", "/sessions/s/turns?offset=5") == []
    http.ok("DELETE", "/sessions/s", status=204)
    assert http.refused(404, "GET", here)["code"] == "run_not_found"
    assert http.ok("GET", f"{here}?session_id={forked}")["content"] == ANSWER


def test_a_background_run_is_answered_at_once_and_can_be_cancelled(inline, serve, db, ledger):
    http = serve(Agent(name="a", model=Dictation(ledger, ["One ", "two."]), db=db))
    response = http.post("/teams/a/runs", json={"input": "Go.", "background": True})
    here = response.headers["Location"]
    assert (response.status_code, response.json()["status"], http.ok("GET", here)["status"]) == (202, *["RUNNING"] * 2)
    assert [http.ok("POST", f"{here}/cancel")["cancelled"] for _ in "12"] == [True, False]
    assert http.refused(409, "POST", f"{here}/continue")["code"] == "run_not_continuable"


def test_a_second_question_queues_by_default_and_a_message_reaches_the_run(inline, serve, db, ledger):
    async def script(request):
        await ledger.await_at()
        return said(request).partition("\n")[2]

    http = serve(Agent(name="a", model=ScriptedModel(script), add_history_to_context=True, db=db))
    for name in ("one", "two"):
        http.ok(
            "POST", "/teams/a/runs", status=202, input=f"Question {name}.", session_id="s", run_id=name, background=True
        )
    busy = http.refused(409, "POST", "/teams/a/runs", input="Three.", session_id="s", if_busy="reject")
    assert busy["code"] == "session_busy"
    assert http.ok("POST", "/teams/a/runs/one/messages", text="And a word more.") == {"sent": True}
    ledger.open()
    *_, (_, _, second) = http.events("/teams/a/runs/two/events")
    assert all(words in second["content"] for words in ("Question one.", "And a word more.", "Question two."))
    assert http.ok("POST", "/teams/a/runs/one/messages", text="Too late.") == {"sent": False}
    edited = http.ok("POST", "/teams/a/runs/two/continue", edit="Another question.")
    assert "Another question." in edited["content"] and "Question two." not in edited["content"]
    before = http.ok("POST", "/sessions/s/fork", status=201, before_run_id="two")["session_id"]
    assert [turn["input"] for turn in http.ok("GET", f"/sessions/{before}/turns")] == ["Question one."]


def test_files_and_images_come_as_content(inline, serve, db, server):
    http, image = serve(Agent(name="a", model=http_model(server), db=db)), "data:image/png;base64,AAAA"
    file = {"name": "notes.txt", "data": base64.b64encode(b"The code is 7.").decode()}
    http.ok("POST", "/teams/a/runs", input="Read.", images=[image], files=[file])
    attached = {"filename": file["name"], "file_data": f"data:text/plain;base64,{file['data']}"}
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "file", "file": attached}]
    http.ok("POST", "/v1/chat/completions", model="a", messages=[{"role": "user", "content": parts}])
    assert [image in str(body) and "The code is 7." in str(body) for body in server.bodies] == [True, True]


def test_a_requirement_is_settled_once(inline, serve, db, ledger):
    http = serve(clerk(db, ledger))
    paused = http.ok("POST", "/teams/clerk/runs", input="Pay 700.", run_id="r")
    ruling = {"id": paused["requirements"][0]["id"], "decision": "confirmed", "tool_args": {"cents": 500}}

    def settle(status, **changes):
        return http.ok("POST", "/teams/clerk/runs/r/continue", "boss", status, requirements=[ruling | changes])

    assert "still waits" in settle(400, tool_args={"cents": "many"})["error"]["message"]
    assert "not one of run r" in settle(400, id="other")["error"]["message"]
    assert "no effect" in settle(422, decision="rejected")["error"]["message"]
    done = settle(200)
    assert settle(200) == done and done["tools"][0]["resolution"]["by"] == "ann"
    assert "already confirmed" in settle(409, decision="rejected", tool_args=None)["error"]["message"]
    assert done["content"].endswith("Paid 500 from Ann's till with ['payments'].") and ledger.entries() == [500]


def test_metrics_count_each_call_once(inline, serve, db, ledger):
    http = serve(clerk(db, ledger))
    paused = http.ok("POST", "/teams/clerk/runs", input="Pay 7.", run_id="r")
    rulings = [{"id": paused["requirements"][0]["id"], "decision": "confirmed"}]
    done = http.ok("POST", "/teams/clerk/runs/r/continue", "boss", requirements=rulings)
    http.ok("POST", "/teams/clerk/runs", input="Pay 7.", run_id="r")
    http.refused(404, "GET", "/teams/clerk/runs/a-users-text")
    page = http.get("/metrics").text
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    found = {(each.name.removeprefix("teamtape_"), *sorted(each.labels.values())): each.value for each in samples}
    assert found["model_calls_total", "clerk"] == done["metrics"]["model_calls"] == 2
    assert found["tokens_total", "clerk", "input"] == done["metrics"]["input_tokens"]
    assert found["runs_total", "PAUSED", "clerk"] == found["runs_total", "COMPLETED", "clerk"] == 1
    assert found["http_requests_total", "/teams/{name}/runs/{run_id}", "404", "GET"] == 1
    assert found["runs_in_flight",] == 0 and "a-users-text" not in page


def test_it_mounts_inside_another_app(inline, serve, db):
    ours, own = create_app([travel_team(ScriptedModel(), db)], authenticate=users), FastAPI()
    own.router.lifespan_context = ours.router.lifespan_context
    own.mount("/ai", ours)
    http = serve(app=own)
    here = http.post(f"/ai{RUNS}", json={"input": QUESTION, "background": True}).headers["Location"]
    assert text_of(http.events(f"{here}/events"), "travel-team") == ANSWER
    assert http.refused(401, "GET", here, "nobody") and http.ok("GET", "/ai/healthz", "nobody")
    assert "/ai/openapi.json" in http.get("/ai/docs").text


def test_teams_are_told_apart(inline, serve, db, tmp_path):
    dbs = {"a": db, "b": db, "c": SqliteDb(tmp_path / "other.db")}
    http = serve(*(Agent(name=name, model=ScriptedModel(), db=own) for name, own in dbs.items()))
    http.ok("POST", "/teams/a/runs", input="Hi", run_id="r")
    assert http.refused(404, "GET", "/teams/b/runs/r")["code"] == "run_not_found"
    assert http.refused(404, "GET", "/teams/d/runs/r")["code"] == "team_not_found"
    assert "/teams/NAME/sessions" in http.refused(400, "GET", "/sessions")["message"]
    assert [len(http.ok("GET", f"/teams/{name}/sessions")) for name in "ac"] == [1, 0]


@pytest.mark.parametrize(
    ("names", "options", "says"),
    [
        ([], {}, "at least one"),
        (["a", "a"], {}, "Two teams"),
        (["a/b"], {}, "part of a path"),
        (["a"], {"dependencies": {"till": 1}}, "must be a function"),
        (["a"], {"drain_seconds": 0}, "above 0"),
    ],
)
def test_what_cannot_be_served_is_refused(db, names, options, says):
    with pytest.raises(ConfigurationError, match=says):
        create_app([Agent(name=name, model=ScriptedModel(), db=db) for name in names], **options)
