import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest

from models.wire import Caller, RawServer
from teamtape.models import Model, OpenAIChat, OpenAIResponses, features, http_model
from teamtape.models.http_options import CA_VARIABLES

SERVE = Path(__file__).parents[2] / ".ci" / "local_model" / "serve"
NOT_INSTALLED = 5


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "local_model: needs the model that .ci/local_model/install sets up")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "AZURE_OPENAI_")) or name.lower().endswith("_proxy") or name in CA_VARIABLES:
            monkeypatch.delenv(name)
    # The system may give a test's server the port of an earlier one.
    http_model._urls_that_answered.clear()
    features._refused.clear()
    features._ignoring_schemas.clear()


@pytest.fixture(params=[OpenAIChat, OpenAIResponses], ids=["chat", "responses"])
def api(request: pytest.FixtureRequest) -> type[Model]:
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request: pytest.FixtureRequest) -> Caller:
    return Caller(streamed=request.param)


@pytest.fixture
async def raw() -> AsyncIterator[RawServer]:
    server = RawServer()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
def model(api, raw) -> Model:
    return api("m", base_url=raw.url)


@pytest.fixture(scope="session")
def local_model_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The base URL of llama.cpp, serving SmolLM2-360M-Instruct under any id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("w") as output:
        # Its threads spin while they wait for each other, so on a busy machine one is many times faster than two.
        server = subprocess.Popen([SERVE, "--port", str(port), "--threads", "1"], stdout=output, stderr=output)
    try:
        while not _is_healthy(port):
            if server.poll() == NOT_INSTALLED:
                pytest.skip("local model: not installed; run .ci/local_model/install")
            assert server.returncode is None, f"llama-server exited:\n{log.read_text()[-2000:]}"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def _is_healthy(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True
