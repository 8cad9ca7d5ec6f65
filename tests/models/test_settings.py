"""Keywords, the environment, and Azure's addresses."""

import pickle
import subprocess
import sys

import pytest
from pydantic import SecretStr

from models.wire import QUESTION
from teamtape.models import AzureOpenAI, OpenAIChat, OpenAIResponses, Prices
from teamtape.models.http_options import proxy_variable
from teamtape.schema.errors import ConfigurationError
from teamtape.testing import ScriptedModel


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": 3}, "temperature: input should be less than or equal to 2"),
        ({"timeout": float("nan")}, "timeout"),
        ({"retries": True}, "retries"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"max_tokens": 1, "max_output_tokens": 2}, "only one of"),
        ({"prices": {"input": 1}}, "prices.output"),
        ({"fallbacks": ["gpt"]}, "fallbacks.0"),
        ({"reasoning_effort": "hgh"}, "'high'"),
        ({"base_url": "user:s3cret@localhost:8080"}, "http://"),
        ({"proxy": "socks5://user:s3cret@localhost"}, "proxy"),
        ({"api_key": "s3cret\nmore"}, "line break"),
        ({"extra_headers": {"X": "s3cret\r\nY: z"}}, "one line"),
        ({"extra_body": {"stream": True}}, "sets 'stream' itself"),
        ({"extra_body": {"x": {1}}}, "plain JSON"),
    ],
)
def test_a_bad_keyword_is_named(api, options, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        api("m", **options)
    assert "s3cret" not in f"{caught.value} {caught.value.__context__}"


def test_responses_has_no_seed():
    with pytest.raises(ConfigurationError, match="use OpenAIChat"):
        OpenAIResponses("m", seed=1)


def test_the_engines_settings_are_attributes(api):
    model = api("m", prices={"input": 1, "output": 2}, retries=0, max_completion_tokens=5, api_key=SecretStr("sk-abc"))
    assert (model.prices, model.retries, model.max_output_tokens) == (Prices(input=1, output=2), 0, 5)
    assert model.secrets() == ("sk-abc",)


def test_a_description_holds_only_what_shapes_a_reply(api):
    plain = api("m", temperature=0).describe()
    assert plain == {"type": api.__name__, "id": "m", "temperature": 0}
    assert api("m", temperature=0, base_url="http://127.0.0.1/v1", retries=9, timeout=1).describe() == plain
    one, other = (api("m", extra_body={"token": value}).describe() for value in ("s3cret", "other"))
    assert one != other
    assert "s3cret" not in str(one)


def test_openai_needs_a_key(api):
    with pytest.raises(ConfigurationError, match="Set OPENAI_API_KEY"):
        api("m").resolved()


@pytest.mark.parametrize("first", [ScriptedModel, lambda **options: OpenAIChat("first", **options)])
async def test_the_drivers_environment_travels_with_the_model(raw, api, monkeypatch, first):
    original = first(fallbacks=[api("m")])
    monkeypatch.setenv("OPENAI_BASE_URL", raw.url + "/")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-drivers")
    mailed = pickle.dumps(original.resolved())
    monkeypatch.setenv("OPENAI_API_KEY", "sk-actors")
    model = pickle.loads(mailed).resolved()
    await model.fallbacks[0].respond(QUESTION)
    assert raw.requests[0].headers["authorization"] == "Bearer sk-drivers"
    assert (model.secrets(), original.secrets(), model.fallbacks[0].endpoint) == (("sk-drivers",), (), raw.url)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost")
    with pytest.raises(ConfigurationError, match="OPENAI_BASE_URL"):
        OpenAIChat("m").resolved()


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://model.test/v1", "HTTPS_PROXY"),
        ("http://model.test/v1", None),
        ("https://localhost/v1", None),
        ("https://a.inside.test/v1", None),
        ("https://notinside.test/v1", "HTTPS_PROXY"),
        ("https://model.test:8443/v1", None),
    ],
)
def test_which_addresses_use_the_environments_proxy(monkeypatch, url, variable):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", ".inside.test, model.test:8443")
    assert proxy_variable(url) == variable


@pytest.mark.parametrize(
    ("suffix", "version", "path"),
    [
        ("/", "2024-10-21", "/openai/deployments/prod/chat/completions?api-version=2024-10-21"),
        ("", None, "/openai/v1/chat/completions"),
        ("/openai/v1/", "2024-10-21", "/openai/v1/chat/completions"),
        (
            "/openai/deployments/x/chat/completions?api-version=1",
            None,
            "/openai/deployments/x/chat/completions?api-version=1",
        ),
    ],
)
async def test_azure_addresses(raw, ask, suffix, version, path):
    endpoint = raw.url.removesuffix("/v1") + suffix
    await ask(AzureOpenAI("m", azure_endpoint=endpoint, azure_deployment="prod", api_version=version, api_key="key"))
    request = raw.requests[0]
    assert (request.path_qs, request.headers["api-key"], raw.bodies[0]["model"]) == (path, "key", "prod")
    assert "authorization" not in request.headers


async def test_azure_reads_its_own_variables(raw, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-azure")
    with pytest.raises(ConfigurationError, match="AZURE_OPENAI_ENDPOINT"):
        AzureOpenAI("m").resolved()
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", raw.url)
    with pytest.raises(ConfigurationError, match="AZURE_OPENAI_API_KEY"):
        AzureOpenAI("m").resolved()
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "entra-token")
    await AzureOpenAI("m").respond(QUESTION)
    assert raw.requests[0].headers["authorization"] == "Bearer entra-token"
    assert AzureOpenAI("m").resolved().secrets() == ("entra-token",)


def test_slow_imports_wait_for_warm_up():
    program = """
import sys, teamtape.models, teamtape.testing
model = teamtape.models.OpenAIChat("m", api_key="k").resolved()
assert not {"aiohttp", "openai"} & sys.modules.keys()
model.warm_up()
assert "aiohttp" in sys.modules
assert "openai" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
