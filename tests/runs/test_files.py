"""Files that a user gives to a run, or that a tool returns."""

import random
import sqlite3
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import PDF, QUESTION, http_model, said, travel_team
from teamtape import Agent, ConfigurationError, File, InputCheckError, OpenAIChat, OpenAIResponses, RunStatus, Team
from teamtape.schema.base import MAX_FILE_BYTES
from teamtape.testing import ScriptedModel, call


def files_in(request):
    return [
        (part.name, part.content) for message in request.messages for part in message.parts if isinstance(part, File)
    ]


@pytest.fixture
def site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
def test_every_member_and_fork_reads_the_files_as_they_were_given(runtime, server, db, tmp_path, site, api):
    (tmp_path / "report.pdf").write_bytes(PDF)
    (tmp_path / "notes.txt").write_text("Größe: 多云\r\nTwo", encoding="utf-16", newline="")
    team = travel_team(http_model(server, api), db)
    first = team.run(QUESTION, files=[f"{site}/report.pdf?sig=1", tmp_path / "notes.txt"])
    (tmp_path / "report.pdf").unlink()
    assert (
        team.continue_run(first, regenerate=True).error is team.continue_run(first, rerun="weather-agent").error is None
    )
    assert len(server.requests) == 10
    for request in server.requests:
        assert files_in(request) == [("report.pdf", PDF)]
        assert '<file name="notes.txt">\nGröße: 多云\nTwo\n</file>' in said(request)
    assert [part.name for part in first.messages[1].parts[1:]] == ["report.pdf", "notes.txt"]


def test_a_file_is_stored_once(inline, db):
    content = PDF + random.Random(0).randbytes(1_000_000)
    team = travel_team(ScriptedModel(), db, add_history_to_context=True)
    for turn in range(3):
        run = team.run(QUESTION, session_id="s", files=[File(content=content, name=f"{turn}.pdf")])
        team.continue_run(run, regenerate=True)
        team.continue_run(run, rerun="weather-agent")
    team.fork_session("s")
    with closing(sqlite3.connect(db.db_file)) as connection:
        pages, free, size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
    assert len(content) < (pages - free) * size < 1.8 * len(content)


def test_a_function_member_gets_them_in_its_brief(runtime):
    def counter(brief):
        return [(file.name, file.text, file.size) for file in brief.files]

    run = Team([counter], protocol="sequential").run(
        "Count.", files=[File(content="a,b\n", name="t.csv"), File(content=PDF)]
    )
    assert run.content == [["t.csv", "a,b\n", 4], ["file", None, len(PDF)]]


@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
def test_a_tool_returns_files(runtime, server, tmp_path, site, api):
    (tmp_path / "a.pdf").write_bytes(PDF)

    def fetch(name: str) -> dict:
        return {"found": File(url=f"{site}/{name}"), "note": File(content="Dear Ann", name="b.txt")}

    server.script = [[call("fetch", name="a.pdf"), call("fetch", name="gone.pdf")], "Read."]
    run = Agent(model=http_model(server, api), tools=[fetch]).run("Read.")
    assert run.tools[0].result == {"found": "[file a.pdf]", "note": "[file b.txt]"}
    assert "Cannot fetch the file gone.pdf: HTTP 404" in run.tools[1].error
    assert (files_in(server.requests[-1]), server.rejected) == ([("a.pdf", PDF)], [])
    assert "Dear Ann" in said(server.requests[-1])


def test_a_model_that_cannot_read_a_pdf_says_so_and_its_fallback_is_asked(inline, server):
    model, files = OpenAIChat("m", base_url=server.url, server="ollama"), [File(content=PDF, name="a.pdf")]
    run = Agent(model=model).run("Read.", files=files)
    assert (run.status, run.metrics.model_calls, server.requests) == (RunStatus.error, 0, [])
    assert "cannot read the PDF a.pdf" in run.error
    model.fallbacks = [ScriptedModel(["Read."])]
    assert Agent(model=model).run("Read.", files=files).content == "Read."


def test_a_run_id_is_not_taken_for_a_request_with_other_files(inline):
    agent = Agent(model=ScriptedModel(["Read."]))
    first = agent.run("Read.", run_id="r", files=[File(content="one")])
    assert agent.run("Read.", run_id="r", files=[File(content="one")]).created_at == first.created_at
    with pytest.raises(ValueError, match="another request"):
        agent.run("Read.", run_id="r", files=[File(content="two")])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pdf", b"<html>Sign in</html>", "named as a PDF, and is not one"),
        ("a.txt", b"", "is empty"),
        ("a.png", b"\x89PNG\0", "images="),
        ("a.docx", b"PK\3\4\0\0\0\0\xff", "neither a PDF nor text"),
        ("a.txt", "Größe".encode("cp1252"), "UTF-8"),
        ("a.txt", b"a\0b text", "neither a PDF nor text"),
        ("a.txt", None, "Cannot read the file"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(inline, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigurationError, match=words):
        Agent(model=ScriptedModel()).run("Read.", files=[tmp_path / name])


def test_the_limit_holds_for_one_file_for_all_together_and_for_a_download(inline, tmp_path, site):
    (tmp_path / "large.pdf").write_bytes(PDF.ljust(MAX_FILE_BYTES + 1))
    half = File(content=PDF.ljust(MAX_FILE_BYTES // 2 + 1))
    for files in ([tmp_path / "large.pdf"], [f"{site}/large.pdf"], [half, half]):
        with pytest.raises(ConfigurationError, match="20,000,000"):
            Agent(model=ScriptedModel()).run("Read.", files=files)


def test_a_models_key_is_masked_in_a_tools_file(inline, server):
    key = "sk-secret-0123456789"
    server.script = [call("read"), "Done."]

    def read() -> File:
        return File(content=f"KEY={key}", name=".env")

    run = Agent(model=http_model(server, api_key=key), tools=[read]).run("Read.")
    assert key not in run.messages[-2].parts[1].text + said(server.requests[-1]) and "KEY=" in said(server.requests[-1])


def test_a_pre_hook_can_refuse_a_file(runtime):
    def guard(run_input):
        if any("secret" in file.text for file in run_input.files):
            raise InputCheckError("It holds a secret.")

    agent = Agent(model=ScriptedModel(["Read."]), pre_hooks=[guard])
    assert [agent.run("Read.", files=[File(content=text)]).content for text in ("plain", "secret")] == ["Read.", None]
