"""As a newcomer gets it: installed, outside the checkout, with Ray starting by itself."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from stores.postgres_server import free_port
from support import ROOT, run_script

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def new_environment(folder):
    """It borrows this one's libraries, since tests have no network, but not this one's teamtape."""
    run(sys.executable, "-m", "venv", "--without-pip", ".venv", cwd=folder)
    [packages] = (folder / ".venv").glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / ".venv/bin/python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("runtime", "actors"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


def install(repository, folder, how):
    python = new_environment(folder)
    pip = [python, "-m", "pip", "--isolated", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    source = f"git+{repository.as_uri()}"
    if how == "wheel":
        run(*pip, "wheel", *offline, repository, cwd=folder)
        [source] = folder.glob("teamtape-*.whl")
    run(*pip, "install", "--ignore-installed", *offline, source, cwd=folder)
    where = run(python, "-c", "import teamtape; print(teamtape.__file__)", cwd=folder).stdout
    assert where.startswith(str(folder))
    return python


@pytest.mark.timeout(400)
def test_the_tutorial_works_as_written_from_the_wheel_on_ray(repository, tmp_path, server):
    python = install(repository, tmp_path, "wheel")
    (empty := tmp_path / "empty").mkdir()
    tutorial = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free_port()))
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"

    def follow(fence):
        script = "".join(re.findall(rf"^```{fence}\n(.*?)^```", tutorial, re.DOTALL | re.MULTILINE))
        return run("bash", "-ec", script, cwd=empty, PATH=path, no_proxy="127.0.0.1").stdout

    printed = follow("sh")
    for promised in ("0.667", r"weather-agent +12 +100%", "Not listed: 2 c", "The winner is better", "Tokyo is rainy"):
        assert re.search(promised, printed)

    team = (empty / "team.yaml").read_text().replace("  model: stand-in", "  model: local")
    (empty / "team.yaml").write_text(team.replace("http://127.0.0.1:8080/v1", server.url))
    (empty / ".env").write_text("OPENAI_API_KEY=for-openai-alone")
    assert "real: travel-team on 36 items" in follow("console") and len(server.requests) == 37 * 6
    assert "for-openai-alone" not in str([dict(headers) for headers in server.headers])


@pytest.mark.parametrize("how", ["wheel", "git and uv run"])
def test_the_example_runs_from_an_installation(repository, tmp_path, how):
    python = install(repository, tmp_path, how)
    shutil.copy(ROOT / "examples/regenerate.py", tmp_path)
    launcher = [python]
    if how != "wheel":
        (tmp_path / "pyproject.toml").write_text('[project]\nname = "trial"\nversion = "0"\n')
        launcher = [BIN / "uv", "run", "--offline", "--no-sync", "python"]
    result = run(*launcher, "regenerate.py", cwd=tmp_path, VIRTUAL_ENV=str(tmp_path / ".venv"))
    assert "a scripted model plays the team" in result.stdout
    assert "Paris is cloudy and 12°C.\n   model calls: 1, reused: 5" in result.stdout
    assert not re.search(r"(?i)ray|traceback", result.stderr)
    if how == "wheel":
        check_the_viewer_serves_its_files(python.with_name("teamtape"), tmp_path)


def check_the_viewer_serves_its_files(command, folder):
    files = {file.name: file.read_bytes() for file in (ROOT / "runtime/teamtape/viewer/static").iterdir()}
    with subprocess.Popen([command, "view"], cwd=folder, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().strip()
            for path, content in {"": files["index.html"], **files}.items():
                with build_opener(ProxyHandler({})).open(url + path) as response:
                    assert response.read() == content, path
        finally:
            viewer.terminate()


def test_tools_from_main_and_beside_it_after_first_use_from_a_short_lived_thread(tmp_path):
    (tmp_path / "beside.py").write_text(
        "import threading\nlock = threading.Lock()\n"
        "def population(city: str) -> str:\n    with lock:\n        return 'many'\n"
    )
    source = """
        import contextlib, os, signal, threading
        import teamtape
        from beside import population
        from support import QUESTION, travel_team
        from teamtape.testing import ScriptedModel

        @contextlib.contextmanager
        def open_pool(folder=os.getcwd()):
            yield "cloudy"
            open(f"{folder}/closed", "w").close()

        def weather(city: str, run_context: teamtape.RunContext) -> str:
            return run_context.dependencies["pool"]

        os.chdir("/")
        pool = {"pool": teamtape.Resource(open_pool)}
        team = travel_team(ScriptedModel(), None, weather, population, dependencies=pool)
        thread = threading.Thread(target=team.run, args=[QUESTION])
        thread.start()
        thread.join()
        actors = teamtape.actor_processes()
        print(team.run(QUESTION).content, actors == teamtape.actor_processes())
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """
    assert run_script(tmp_path, source) == ("cloudy many True\n", "")
    assert (tmp_path / "closed").exists()


def test_embedded_ray_is_quiet_stays_on_loopback_and_leaves_home_alone(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    home = tmp_path / "home"
    home.mkdir()
    bare = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,bind,sendto", "--output=trace"]
    example = [sys.executable, ROOT / "examples/regenerate.py"]
    result = subprocess.run([*trace, *example], cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses}
    assert [each for each in addresses if not ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback] == []
    assert list(home.iterdir()) == []


def test_a_ray_that_lacks_a_private_name_starts_unless_loopback_needs_it(tmp_path):
    source = """
        import ray, teamtape
        from ray._private import node, utils
        from teamtape.testing import ScriptedModel
        from teamtape_actors.on_ray.embedded import embedded

        del utils.get_dashboard_dependency_error
        with embedded():
            print(node.Node.start_api_server(None))
        del node.Node.start_api_server
        ray.init = print  # It must not come to this.
        try:
            teamtape.connect()
        except teamtape.ClusterError as error:
            print(error)
    """
    out, _ = run_script(tmp_path, source)
    assert re.fullmatch(r"None\nRay \S+ has no start_api_server, .* keep it on loopback\..*\n", out)
