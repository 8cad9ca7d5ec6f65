"""Credentials are masked, and nothing else is."""

import pytest

from models.wire import Caller, fixed
from teamtape import Agent, OpenAIChat
from teamtape.testing import call

RANDOM = "9fQ2xLm7Tz04bKc8Wv1R"
UUID = "3f2b8c1e-7a4d-4e9b-b6f0-5c2d1a8e9f70"


def secrets(**options):
    return set(OpenAIChat("m", **{"base_url": "http://127.0.0.1:1/v1", **options}).secrets())


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("Authorization", "Bearer open-sesame", "open-sesame"),
        ("Helicone-Auth", "Bearer open-sesame", "open-sesame"),
        ("X-Gateway", "Bearer open-sesame", "open-sesame"),
        ("x-portkey-api-key", "open-sesame", "open-sesame"),
        ("Ocp-Apim-Subscription-Key", "open-sesame", "open-sesame"),
        ("CF-Access-Client-Secret", "open-sesame", "open-sesame"),
        ("X-AccessToken", "open-sesame", "open-sesame"),
        ("X-Hub-Signature-256", "open-sesame", "open-sesame"),
        ("Cookie", "theme=solarized-dark; sessionid=open-sesame", "open-sesame"),
        ("X-Gateway", RANDOM, RANDOM),
        ("X-Gateway", UUID, UUID),
    ],
)
def test_a_header_is_a_credential_by_its_name_or_its_form(name, value, secret):
    assert secrets(extra_headers={name: value}) == secrets(default_headers={name: value}) == {secret}


def test_ordinary_headers_and_parameters_are_not():
    headers = {
        "HTTP-Referer": "https://books.example/shop",
        "X-Title": "Token Economics Weekly",
        "User-Agent": "BookShopAssistant/2.14 (Linux x86_64)",
        "anthropic-beta": "prompt-caching-2024-07-31",
        "Idempotency-Key": UUID,
        "X-Request-Id": UUID,
        "OpenAI-Organization": f"org-{RANDOM}",
        "X-Tenant": "northwind-traders",
        "X-Team": "CustomerSupportEurope2024",
        "X-Author": "documentation-team",
        "x-portkey-provider": "azure-openai",
        "X-Auth-Type": "service-account",
        "Authorization": "Bearer not-needed",
    }
    url = "http://127.0.0.1:1/v1?api-version=2024-10-21&department=customer-support"
    assert secrets(extra_headers=headers, base_url=url) == set()


def test_a_url_gives_its_password_and_signature_but_not_its_user():
    found = secrets(base_url="http://administrator:open-sesame@127.0.0.1:1/v1?sig=a-b-c-d&apiKey=e-f-g-h")
    assert found == {"open-sesame", "YWRtaW5pc3RyYXRvcjpvcGVuLXNlc2FtZQ==", "a-b-c-d", "e-f-g-h"}


@pytest.mark.parametrize(
    "key", ["EMPTY", "ollama", "authentication", "Secretariat", "lm-studio", "sk-no-key-required", "<YOUR_API_KEY>"]
)
def test_a_placeholder_or_a_word_is_no_secret(key):
    assert secrets(api_key=key) == set()


@pytest.mark.parametrize("key", [RANDOM, "sk-1234", "mysecretkey", "qwhzkvbnxmtrplsdgfjc", "local-key-8841"])
def test_any_other_key_is(key):
    assert secrets(api_key=key) == {key}


async def test_a_servers_error_keeps_its_ordinary_words(raw, api):
    raw.handler = fixed("northwind-traders sent 12345 tokens with the key 1234", 400)
    model = api("m", base_url=raw.url, api_key="1234", extra_headers={"X-Tenant": "northwind-traders"})
    assert "northwind-traders sent 12345 tokens with the key ***" in str(await Caller(streamed=False).error(model))


def test_invariant_11_only_credentials_are_masked_in_an_answer(runtime, server):
    def shout(text: str) -> str:
        return text.upper()

    words = "northwind-traders says sk-no-key-required"
    server.script = [call("shout", text=words), f"{words}, not {RANDOM}"]
    headers = {"X-Tenant": "northwind-traders", "X-Api-Key": RANDOM}
    model = OpenAIChat("m", base_url=server.url, api_key="sk-no-key-required", extra_headers=headers)
    assert Agent(model=model, tools=[shout]).run("Go.").content == f"{words}, not [secret]"
    assert server.requests[-1].messages[-1].content == words.upper()
