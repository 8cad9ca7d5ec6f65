import gc
import os

import pytest

import teamtape
from support import Ledger
from teamtape import SqliteDb
from teamtape.testing import ModelServer


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped for a missing program")
    parser.addoption("--excuse", action="append", default=["shared data:"], help="allow skips whose reason starts so")
    parser.addoption("--schedules", type=int, default=60, help="how many random schedules the simulation tries")
    parser.addoption("--programs", type=int, help="how many generated programs to run, in place of the quick sample")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first of them")


# `make test` runs two lanes of about equal length side by side. These are the first's.
FIRST_LANE = {
    "cluster",
    "config",
    "conversations",
    "evaluation",
    "models",
    "protocols",
    "release",
    "server",
    "stores",
    "viewer",
}

# To keep `make test` under ten minutes, it runs these folders' tests inline, and `make test-slow` runs them on Ray.
SLOW_ON_RAY = {"conversations", "evaluation", "improving"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ray takes seconds to start, so the tests that share it run together, and each lane starts it once."""
    items.sort(key=lambda item: item.get_closest_marker("ray") is not None)
    for item in items:
        if "_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.two_nodes)
        folder = item.nodeid.split("::")[0].split("/")[1]
        if folder in SLOW_ON_RAY and item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group("first" if folder in FIRST_LANE else "second"))


def pytest_collection_finish():
    """Or else the collector walks the modules and thousands of test items over and over."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if not reason.startswith(tuple(item.config.getoption("--excuse"))):
            report.outcome, report.longrepr = "failed", f"Skipped, which --no-skips forbids: {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """No test reaches a real provider or a running cluster, whatever the shell has set."""
    providers = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "GROQ_", "DEEPSEEK_")
    for name in [name for name in os.environ if name.startswith(providers) or name == "RAY_ADDRESS"]:
        del os.environ[name]
    yield
    teamtape.disconnect()


@pytest.fixture(params=["inline", pytest.param("ray", marks=pytest.mark.ray)])
def runtime(request):
    """Runs the test on both runtimes."""
    teamtape.connect(inline=request.param == "inline")
    return request.param


@pytest.fixture
def inline():
    teamtape.connect(inline=True)


@pytest.fixture(params=[pytest.param("ray", marks=pytest.mark.ray)])
def on_ray():
    teamtape.connect()


@pytest.fixture
def db(tmp_path):
    return SqliteDb(db_file=tmp_path / "tape.db")


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")
