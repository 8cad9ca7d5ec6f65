"""schemathesis makes requests from the OpenAPI document, sound and unsound."""

import subprocess
import sys

import pytest

from server.serving import clerk
from teamtape import Agent
from teamtape.testing import ScriptedModel

# Mostly names that exist, or else nearly every request would stop at a 404.
SETTINGS = """
[dictionaries]
names = {values = ["clerk", "plain"]}
runs = {values = ["paused", "done"]}
sessions = {values = ["one", "two"]}

[parameters]
"path.name" = {dictionary = "names", probability = 0.95}
"path.run_id" = {dictionary = "runs", probability = 0.8}
"path.session_id" = {dictionary = "sessions", probability = 0.8}
"body.model" = {dictionary = "names", probability = 0.95}
"""
# Few random bodies are a sound way to go on, so this route gets a pass of its own, on a run that exists.
ONE_RUN = """
[parameters]
"path.name" = "plain"
"path.run_id" = "done"
"""


@pytest.mark.slow
def test_no_request_gets_a_5xx(inline, serve, db, ledger, tmp_path):
    pytest.importorskip("schemathesis")
    plain = Agent(name="plain", model=ScriptedModel(), db=db)
    http = serve(plain, clerk(db, ledger), regenerate_repeats=True)
    http.ok("POST", "/teams/clerk/runs", input="Pay 7.", run_id="paused", session_id="one")
    http.ok("POST", "/teams/plain/runs", input="Hi", run_id="done", session_id="two")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.url}/openapi.json", "--seed=1"]
    command += ["--header=Authorization: Bearer boss", "--phases=examples,fuzzing", "--max-examples=30"]
    command += ["--checks=not_a_server_error,content_type_conformance,response_schema_conformance"]
    # Deleting goes last, so that the other routes find their runs.
    for part, settings in (
        ("--include-path-regex=/continue$", ONE_RUN),
        ("--exclude-method=DELETE", SETTINGS),
        ("--include-method=DELETE", SETTINGS),
    ):
        (tmp_path / "schemathesis.toml").write_text(settings)
        done = subprocess.run([*command, part], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)
    counted = http.get("/metrics").text
    for route in ("/teams/{name}/runs", "/teams/{name}/runs/{run_id}/continue", "/v1/chat/completions"):
        assert f'method="POST",route="{route}",status="200"' in counted
    assert 'status="5' not in counted
