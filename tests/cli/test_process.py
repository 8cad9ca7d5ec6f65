"""What only a process of its own can show."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import QUESTION, run_script, wait_until

WAITER = """
import pathlib, threading
def wait(brief):
    if not pathlib.Path("started").exists():
        pathlib.Path("started").touch()
        threading.Event().wait()
    return "Done."
"""


@contextmanager
def started(*words, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "teamtape.cli", *words]
    with subprocess.Popen(command, env=os.environ | environment, stdout=stdout, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def in_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    shown = b""
    with started(*words, stdout=theirs, TERM="xterm", **environment), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        with suppress(OSError):  # How Linux says that the other end is closed.
            while piece := screen.read(4096):
                shown += piece
    return shown.decode()


@pytest.fixture
def waiting(teamtape):
    Path("waiter.py").write_text(WAITER)
    Path("team.yaml").write_text("team: {protocol: sequential, members: [waiter:wait]}")
    with started("run", "Wait.") as process:
        wait_until(Path("started").exists)
        yield process


def test_ctrl_c_cancels_the_run(teamtape, waiting):
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait() == 130 and b"Traceback" not in waiting.stderr.read()
    assert teamtape("show", "--json").json["status"] == "CANCELLED"


def test_cancel_reaches_a_run_in_another_process(teamtape, waiting):
    teamtape("cancel")
    assert waiting.wait() == 5


def test_reading_loads_no_engine_no_ray_and_no_user_code(teamtape, project, tmp_path):
    teamtape("run", QUESTION)
    teamtape("regenerate")
    source = """
        import sys
        from teamtape.cli.main import main
        assert not any(main([command]) for command in ("sessions", "runs", "show", "diff", "export"))
        assert not {"ray", "aiohttp", "teamtape.engine", "tools", "stand_in"} & set(sys.modules)
        assert main(["check"]) == 0 and "ray" not in sys.modules
    """
    run_script(tmp_path, source)


def test_no_color(teamtape, project):
    teamtape("run", QUESTION)
    green = re.compile(r"\x1b\[32mcompleted")
    assert green.search(in_a_terminal("show"))
    plain = in_a_terminal("show", NO_COLOR="1")
    assert "completed" in plain and not green.search(plain)


def test_an_ascii_locale(teamtape, project):
    teamtape("run", "How is Zürich?")
    with started("show", "--json", PYTHONIOENCODING="ascii") as process:
        assert json.loads(process.stdout.read())["input"] == "How is Zürich?"
    with started("show", PYTHONIOENCODING="ascii") as process:
        assert rb"How is Z\xfcrich?" in process.stdout.read() and process.wait() == 0


def test_view_serves_until_ctrl_c(teamtape, project):
    with started("view") as process:
        url = process.stdout.readline().decode().strip()
        assert url.startswith("http://127.0.0.1:")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            assert b"<html" in page.read()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


@pytest.mark.ray
def test_on_ray_a_tools_printing_stays_out_of_the_result(teamtape, project):
    tools = Path("tools.py")
    tools.write_text(
        tools.read_text().replace("    if city.lower()", "    print('Looking.', flush=True)\n    if city.lower()")
    )
    with started("run", QUESTION, "--json", TEAMTAPE_INLINE="0") as process:
        out, err = process.communicate()
    assert process.returncode == 0 and b"\x1b" not in err, err
    assert json.loads(out)["content"] == "The weather in Paris is cloudy. The population of Paris is 2.1 million."


@pytest.mark.parametrize("words", [("run", QUESTION), ("eval", "questions.jsonl")])
def test_a_closed_pipe_spoils_no_run(teamtape, project, words):
    tools = Path("tools.py")
    tools.write_text(tools.read_text().replace("    if city.lower()", "    print('Looking.')\n    if city.lower()"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "teamtape.cli", *words], stdout=pipe, stderr=pipe, timeout=60)
    assert done.returncode == 0
    assert teamtape("runs", "--evals", "--json").json[0]["content"].startswith("The weather in ")
