"""teamtape as a guest in the user's process: forks, signals, and the death of the Ray that it started."""

import os
import signal
import subprocess
import sys
import textwrap
import urllib.request
from contextlib import suppress

import pytest

from stores.postgres_server import free_port
from support import run_script, start_script, wait_until

pytestmark = pytest.mark.slow


def test_a_forked_child_is_told_the_fix_both_sides_exit_and_rays_death_is_survived(tmp_path):
    source = """
        import asyncio, multiprocessing, os, sys, psutil
        import teamtape
        from support import Ledger
        from teamtape.testing import ScriptedModel

        ledger = Ledger("ledger")

        async def script(request):
            if request.messages[-1].content == "wait":
                ledger.add("waiting")
                await ledger.await_at()
            return "Hi."

        agent = teamtape.Agent(model=ScriptedModel(script), db=teamtape.SqliteDb("tape.db"))
        agent.run("Warm up.")

        def child():
            try:
                agent.run("In the child.")
            except teamtape.ClusterError as error:
                print("spawn" in str(error), flush=True)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        if (pid := os.fork()) == 0:
            sys.exit(7)
        print(process.exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), agent.run("Again.").content)

        async def outlive(name):
            known, running = len(ledger.entries()), asyncio.create_task(agent.arun("wait"))
            while len(ledger.entries()) == known:
                await asyncio.sleep(0.01)
            living = [each for each in psutil.Process().children() if each.status() != "zombie"]
            next(each for each in living if each.name() == name).kill()
            [error] = await asyncio.gather(running, return_exceptions=True)
            print(type(error).__name__, name in str(error), (await agent.arun("Again.")).content)

        for name in ("gcs_server", "raylet"):
            asyncio.run(outlive(name))
    """
    out, _ = run_script(tmp_path, source)
    assert out.splitlines() == ["True", "0 7 Hi.", "ClusterError True Hi.", "ClusterError True Hi."]


def test_inline_a_forked_child_runs_inline_but_not_on_a_file_that_was_open(tmp_path):
    source = """
        import multiprocessing, sys, teamtape
        from teamtape.testing import ScriptedModel

        def ask(file):
            try:
                agent = teamtape.Agent(model=ScriptedModel(["Hi."]), db=teamtape.SqliteDb(file))
                print(agent.run("x").content, "ray" in sys.modules)
            except teamtape.StorageError as error:
                print("disconnect()" in str(error))
            sys.stdout.flush()

        def in_child(file):
            process = multiprocessing.get_context("fork").Process(target=ask, args=(file,))
            process.start()
            process.join()

        teamtape.connect(inline=True)
        ask("a.db")
        in_child("b.db")
        in_child("a.db")
        teamtape.disconnect()
        teamtape.connect(inline=True)
        in_child("a.db")
    """
    assert run_script(tmp_path, source)[0].splitlines() == ["Hi. False", "Hi. False", "True", "Hi. False"]


def test_under_gunicorn_with_a_long_tmpdir_sigterm_is_quiet_and_leaves_no_file(tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
        import os, ray, teamtape
        from teamtape.testing import ScriptedModel

        agent = teamtape.Agent(model=ScriptedModel(["Hi."]))

        def app(environ, start_response):
            content = agent.run("x").content
            start_response("200 OK", [])
            return [f"{content} {ray.get_runtime_context().get_temp_dir()} {agent.db.db_file}".encode()]
    """)
    )
    (temporary := tmp_path / ("long" * 20)).mkdir()
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "--preload",
        "--timeout=120",
        "--log-level=error",
        f"--bind=127.0.0.1:{(port := free_port())}",
        "app:app",
    ]
    environment = os.environ | {"TMPDIR": str(temporary), "HOME": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as server:

        def answer():
            with suppress(urllib.error.URLError):
                return (
                    urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    .open(f"http://127.0.0.1:{port}")
                    .read()
                    .decode()
                )

        try:
            content, *paths = wait_until(answer).split()
            assert content == "Hi." and all(map(os.path.exists, paths))
        finally:
            server.terminate()
        assert (server.communicate(timeout=60)[1], server.returncode) == ("", 0)
    wait_until(lambda: not any(map(os.path.exists, paths)))


def test_sigterm_in_a_plain_script_is_quiet_and_leaves_no_file(tmp_path):
    source = """
        import ray, signal, teamtape
        from teamtape.testing import ScriptedModel

        agent = teamtape.Agent(model=ScriptedModel(["Hi."]))
        agent.run("x")
        print(ray.get_runtime_context().get_temp_dir(), agent.db.db_file, flush=True)
        signal.pause()
    """
    with start_script(tmp_path, source) as script:
        paths = script.stdout.readline().split()
        assert len(paths) == 2 and all(map(os.path.exists, paths))
        script.terminate()
        assert (script.communicate(timeout=60)[1], script.returncode) == ("", -signal.SIGTERM)
    wait_until(lambda: not any(map(os.path.exists, paths)))
