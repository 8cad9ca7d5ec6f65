"""Every keyword of a model is an attribute too, and one that can have no effect gets a warning."""

import copy
import pickle

import pytest

from models.wire import QUESTION
from teamtape import Agent, AzureOpenAI, ConfigurationError, ModelError, OpenAIChat, OpenAIResponses, Prices, Team
from teamtape.models.http_options import AzureOptions
from teamtape.testing import ScriptedModel

NOWHERE = "http://127.0.0.1:1/v1"
VALUES = {
    "id": "strong",
    "prices": Prices(input=1, output=2),
    "retries": 7,
    "retry_delay": 2.0,
    "fallbacks": [ScriptedModel()],
    "max_concurrency": 3,
    "max_output_tokens": 11,
    "max_completion_tokens": 12,
    "max_tokens": 13,
    "base_url": "https://127.0.0.1:2/v1",
    "api_key": "sk-second",
    "proxy": "http://127.0.0.1:3",
    "ca_bundle": None,
    "timeout": 4.0,
    "extra_headers": {"X-One": "1"},
    "default_headers": {"X-Two": "2"},
    "extra_body": {"nested": {"list": [1]}},
    "temperature": 0.25,
    "top_p": 0.5,
    "seed": 6,
    "server": "ollama",
    "reasoning_effort": "low",
    "structured_output": "instruction",
    "azure_endpoint": "https://127.0.0.1:4",
    "azure_deployment": "prod",
    "azure_ad_token": "entra-token",
    "api_version": "2024-10-21",
    "organization": "org-one",
    "project": "proj-one",
    "azure_ad_token_provider": lambda: "entra-token",
    "client_factory": lambda: None,
}


@pytest.mark.parametrize("resolved", [False, True])
def test_setting_an_attribute_is_the_same_as_giving_the_keyword(resolved):
    for name in AzureOptions.model_fields:
        first = {"id": "m", "api_key": "sk-first", "base_url": NOWHERE}
        changed = AzureOpenAI(**first).resolved() if resolved else AzureOpenAI(**first)
        before = copy.copy(changed)
        setattr(changed, name, VALUES[name])
        given = AzureOpenAI(**first | {"base_url": None if name == "azure_endpoint" else NOWHERE, name: VALUES[name]})
        assert getattr(changed, name) == getattr(given, name) == VALUES[name]
        assert vars(changed.resolved()) == vars(given.resolved()), name
        assert getattr(before, name) == getattr(AzureOpenAI(**first), name)


async def test_a_resolved_model_sends_its_new_settings(raw, api, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    model = api("cheap", base_url="http://model.test/v1", api_key="sk-first", extra_headers={"X-One": "1"}).resolved()
    model.id, model.base_url, model.api_key, model.temperature = "strong", raw.url, "sk-second", 0.5
    model.extra_headers |= {"X-Two": "2"}
    await pickle.loads(pickle.dumps(model)).respond(QUESTION)
    headers, body = raw.requests[0].headers, raw.bodies[0]
    assert (body["model"], body["temperature"]) == ("strong", 0.5)
    assert (headers["authorization"], headers["x-one"], headers["x-two"]) == ("Bearer sk-second", "1", "2")
    assert model.secrets() == ("sk-second",)


async def test_the_names_for_the_cap_replace_each_other(raw):
    model = OpenAIChat("m", base_url=raw.url, max_completion_tokens=1)
    for name, value in [("max_tokens", 2), ("max_output_tokens", 3), ("max_output_tokens", None)]:
        setattr(model, name, value)
        await model.respond(QUESTION)
    sent = [{name: cap for name, cap in body.items() if name.startswith("max_")} for body in raw.bodies]
    assert sent == [{"max_tokens": 2}, {"max_tokens": 3}, {}]


def test_a_bad_value_is_refused_and_changes_nothing(api):
    model = api("m", temperature=1, extra_body={"a": {"b": 1}})
    before = dict(vars(model))
    loop = [ScriptedModel(fallbacks=[model])]
    for name, value in [("temperature", 3), ("id", ""), ("base_url", "here"), ("prices", {}), ("fallbacks", loop)]:
        with pytest.raises(ConfigurationError, match=name):
            setattr(model, name, value)
    with pytest.raises(TypeError, match="Assign a new dict"):
        model.extra_body["a"]["b"] = 2
    assert vars(model) == before
    with pytest.raises(ConfigurationError, match="A script is"):
        ScriptedModel().script = "Hello."


def test_an_attribute_without_effect_gets_a_warning(caplog):
    class Counting(OpenAIChat):
        def __init__(self):
            self.label = "mine"
            super().__init__("m")
            self.calls = 0

    counting = Counting()
    assert not caplog.messages
    counting.temprature = OpenAIChat("m").max_token = ScriptedModel().top_p = OpenAIResponses("m").seed = 1
    counting.timeout = "its own"
    assert counting.timeout == "its own"
    expected = ["mean 'temperature'", "mean 'max_tokens'", "no setting 'top_p'", "seed has no effect", "bad timeout"]
    assert all(words in message for words, message in zip(expected, caplog.messages, strict=True))


@pytest.mark.parametrize(
    ("kind", "idle", "others"),
    [
        (ScriptedModel, {"retry_delay": 2}, {"retries": 0}),
        (OpenAIChat, {"api_key": "sk-first"}, {"base_url": "http://me:pw@127.0.0.1:1"}),
        (OpenAIChat, {"api_key": "sk-first"}, {"extra_headers": {"Authorization": "Token other"}}),
        (OpenAIChat, {"ca_bundle": "ca.pem"}, {"base_url": NOWHERE}),
        (OpenAIChat, {"temperature": 1}, {"extra_body": {"temperature": 0}}),
        (AzureOpenAI, {"api_key": "sk-first"}, {"azure_ad_token": "entra-token"}),
        (OpenAIChat, {"api_key": lambda: "sk-first"}, {"base_url": "http://me:pw@127.0.0.1:1"}),
        (OpenAIChat, {"base_url": NOWHERE}, {"client_factory": lambda: None}),
        (AzureOpenAI, {"api_key": "sk-first"}, {"azure_ad_token_provider": lambda: "entra-token"}),
        (AzureOpenAI, {"azure_ad_token": "entra-token"}, {"azure_ad_token_provider": lambda: "entra-token"}),
        (AzureOpenAI, {"api_version": "1"}, {"azure_endpoint": "http://127.0.0.1:1/openai/v1"}),
        (AzureOpenAI, {"api_version": "1"}, {"azure_endpoint": "http://127.0.0.1:1?api-version=2"}),
        (AzureOpenAI, {"azure_deployment": "a"}, {"azure_endpoint": "http://127.0.0.1:1/openai/deployments/b"}),
    ],
)
def test_invariant_11_a_keyword_without_effect_gets_a_warning(caplog, kind, idle, others):
    kind(id="m", **idle), kind(id="m", **others)
    assert not caplog.messages
    kind(id="m", **idle, **others).id = "renamed"
    [message] = caplog.messages
    assert f"{next(iter(idle))} has no effect" in message


def test_a_files_model_can_be_given_what_its_variable_lacks(inline, server, tmp_path):
    (tmp_path / "team.yaml").write_text(
        f"team:\n  model: {{type: openai_chat, id: m, base_url: '{server.url}', api_key_env: NO_SUCH_KEY}}\n"
        "  protocol: sequential\n  members: [{name: writer}]\n"
    )
    team = Team.from_config(tmp_path / "team.yaml")
    team.model.api_key, team.model.temperature = "sk-given", 0.5
    team.run("Hi.")
    assert (team.model.temperature, server.bodies[0]["temperature"]) == (0.5, 0.5)
    assert "Bearer sk-given" in server.headers[0].values()


@pytest.mark.parametrize(("retry_delay", "seconds", "stop_reason"), [(0, 30, "error"), (50, 0.1, "timeout")])
def test_retry_delay_is_waited_for(inline, retry_delay, seconds, stop_reason):
    def fail(request):
        raise ModelError("Busy.", "transient")

    model = ScriptedModel(fail, retries=9, retry_delay=retry_delay)
    assert Agent(model=model, limits={"timeout_seconds": seconds}).run("Hi.").stop_reason == stop_reason
