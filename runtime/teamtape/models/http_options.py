"""The keywords of models that are reached over HTTP, and the route to the server that they describe."""

import functools
import json
import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from teamtape.models.credentials import basic_login, is_secret, without_secrets
from teamtape.models.options import Count, ModelOptions
from teamtape.models.servers import SERVERS
from teamtape.schema.base import Json
from teamtape.schema.errors import ConfigurationError

_ADAPTERS_FIELDS = {"input", "messages", "model", "stream", "tools"}
CAPS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
"""Names for the cap on one reply."""
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# A private authority travels with the model, since other nodes lack the file. A whole system's bundle is
# too large for the mail, and goes by its path.
_MAX_MAILED_CA_BYTES = 32_000
_SERVER_KEYWORDS = (
    *("base_url", "api_key", "organization", "project", "proxy", "ca_bundle"),
    *("azure_endpoint", "azure_ad_token", "azure_ad_token_provider", "api_version"),
)


def _url(value: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(value := value.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return value
    raise ValueError("expected an http:// or https:// URL, such as http://localhost:8080/v1")


def _server(name: str) -> str:
    if name.lower() not in SERVERS:
        raise ValueError(f"expected one of {', '.join(SERVERS)}")
    return name.lower()


def checked_key(value: object) -> str:
    value = value.get_secret_value() if isinstance(value, SecretStr) else value
    if not isinstance(value := value.decode("latin-1") if isinstance(value, bytes) else value, str):
        raise ValueError(f"expected a string, not {type(value).__name__}")
    # A key read from a file tends to end in a newline.
    if not re.fullmatch(r"[ -~]*", value := value.strip()):
        raise ValueError("it holds a line break or a character outside ASCII; copy it again")
    return value


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not value.isprintable():
            raise ValueError("a header's name must be one word, and its value one line")
    return headers


def _body(fields: dict[str, Json]) -> dict[str, Json]:
    if taken := sorted(fields.keys() & _ADAPTERS_FIELDS):
        raise ValueError(f"teamtape sets {taken[0]!r} itself")
    return _plain_json(fields)


def _plain_json(fields: dict[str, Json]) -> dict[str, Json]:
    try:
        return dict(json.loads(json.dumps(fields, allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("its values must be plain JSON") from None


Url = Annotated[str, AfterValidator(_url)]
Key = Annotated[str, BeforeValidator(checked_key)]
KeyProvider = Callable[[], Any]
"""Returns a key or a token, and may be async."""
KeyOrProvider = Annotated[str | KeyProvider, BeforeValidator(lambda key: key if callable(key) else checked_key(key))]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]


class HttpOptions(ModelOptions):
    base_url: Url | None = Field(default=None, repr=False)
    api_key: KeyOrProvider | None = Field(default=None, repr=False)
    proxy: Url | None = Field(default=None, repr=False)
    ca_bundle: Path | None = None
    timeout: float = Field(default=600, gt=0, strict=True)
    extra_headers: Headers | None = Field(default=None, repr=False)
    default_headers: Headers | None = Field(default=None, repr=False)
    extra_body: Annotated[dict[str, Json], AfterValidator(_body)] | None = Field(default=None, repr=False)

    temperature: float | None = Field(default=None, ge=0, le=2, strict=True)
    top_p: float | None = Field(default=None, ge=0, le=1, strict=True)
    seed: int | None = Field(default=None, strict=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    structured_output: Literal["auto", "native", "instruction"] = "auto"
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None

    @property
    def headers(self) -> dict[str, str]:
        given = (self.default_headers or {}) | (self.extra_headers or {})
        return {name.lower(): value for name, value in given.items()}

    def read(self, name: str) -> Any:
        if name == "max_output_tokens":
            return self.max_output_tokens or self.max_completion_tokens or self.max_tokens
        return super().read(name)

    def _updates(self, name: str, value: Any) -> dict[str, Any]:
        if name == "max_output_tokens" and self.max_tokens:
            name = "max_tokens"  # The server may know no other name.
        replaced = CAPS if name in CAPS and (value or name == "max_output_tokens") else ()
        return {**dict.fromkeys(replaced), name: value}

    def without_effect(self) -> list[str]:
        reasons, url = super().without_effect(), self.base_url or ""
        if self.ca_bundle and url.startswith("http:") and not (self.proxy or "").startswith("https:"):
            reasons.append("ca_bundle has no effect on an http:// address.")
        for name in ("temperature", "top_p", "seed", "reasoning_effort", *CAPS):
            if (value := getattr(self, name)) is not None and (self.extra_body or {}).get(name, value) != value:
                reasons.append(f"{name} has no effect, since extra_body sets it too.")
        return reasons


class OpenAIOptions(HttpOptions):
    organization: Key | None = None
    project: Key | None = None
    client_factory: Callable[[], Any] | None = Field(default=None, repr=False)
    server: Annotated[str, AfterValidator(_server)] | None = None

    @property
    def headers(self) -> dict[str, str]:
        account = {"openai-organization": self.organization, "openai-project": self.project}
        return {name: value for name, value in account.items() if value and not self.client_factory} | super().headers

    @property
    def credential(self) -> tuple[str, str | KeyProvider | None]:
        """The header that carries the key, and the key."""
        return "authorization", self.api_key

    def without_effect(self) -> list[str]:
        reasons = super().without_effect()
        for name in _SERVER_KEYWORDS if self.client_factory else ():
            if getattr(self, name, None):
                reasons.append(f"{name} has no effect, since the client from client_factory has its own settings.")
        if (callable(self.api_key) or is_secret(self.api_key or "")) and (rival := self._sent_instead_of_key()):
            reasons.append(f"api_key has no effect, since {rival} is sent in its place.")
        return reasons

    def _sent_instead_of_key(self) -> str | None:
        if basic_login(self.base_url or ""):
            return "the login in base_url"
        return "the Authorization header" if "authorization" in self.headers else None


class AzureOptions(OpenAIOptions):
    azure_endpoint: Url | None = Field(default=None, repr=False)
    azure_deployment: str | None = None
    azure_ad_token: Key | None = Field(default=None, repr=False)
    azure_ad_token_provider: KeyProvider | None = Field(default=None, repr=False)
    api_version: str | None = None

    @property
    def credential(self) -> tuple[str, str | KeyProvider | None]:
        token = self.azure_ad_token_provider or self.azure_ad_token
        return ("authorization", token) if token else ("api-key", self.api_key)

    def _updates(self, name: str, value: Any) -> dict[str, Any]:
        if name in ("base_url", "azure_endpoint"):
            if value is None and name == "azure_endpoint" and self.azure_endpoint is None:
                return {}
            return {"azure_endpoint": None, "base_url": value, name: value}
        if name in ("api_key", "azure_ad_token") and value:
            return {"azure_ad_token": None, "azure_ad_token_provider": None, name: value}
        return super()._updates(name, value)

    def without_effect(self) -> list[str]:
        reasons, url = super().without_effect(), urlsplit(self.azure_endpoint or self.base_url or "")
        if self.azure_ad_token and self.azure_ad_token_provider:
            reasons.append("azure_ad_token has no effect, since azure_ad_token_provider is called in its place.")
        if self.api_version and "/openai/v1" in url.path:
            reasons.append("api_version has no effect, since the address leads to the v1 API.")
        elif self.api_version and parse_qs(url.query).get("api-version", [self.api_version]) != [self.api_version]:
            reasons.append("api_version has no effect, since the address names another.")
        deployment = re.search("/openai/deployments/([^/]+)", url.path)
        if deployment and self.azure_deployment not in (None, unquote(deployment[1])):
            reasons.append("azure_deployment has no effect, since the address names another.")
        return reasons

    def _sent_instead_of_key(self) -> str | None:
        if self.azure_ad_token or self.azure_ad_token_provider:
            return "azure_ad_token_provider's token" if self.azure_ad_token_provider else "azure_ad_token"
        return "the api-key header" if "api-key" in self.headers else None


_OUR_SETTINGS = {"max_retries", "tool_choice", "timeout", "extra_headers", "extra_body", "max_tokens"}


def _settings(settings: dict[str, Json]) -> dict[str, Json]:
    if taken := sorted(settings.keys() & _OUR_SETTINGS):
        raise ValueError(f"teamtape sets {taken[0]!r} itself")
    return _plain_json(settings)


def _plain_url(url: str) -> str:
    if (parts := urlsplit(url)).query or "@" in parts.netloc:
        raise ValueError("the providers' SDKs take no query string or login there. Use extra_headers")
    return url


class ProviderOptions(HttpOptions):
    base_url: Annotated[Url, AfterValidator(_plain_url)] | None = Field(default=None, repr=False)
    model_settings: Annotated[dict[str, Json], AfterValidator(_settings)] | None = Field(default=None, repr=False)
    provider_options: Annotated[dict[str, Json], AfterValidator(_plain_json)] | None = Field(default=None, repr=False)


@dataclass(frozen=True)
class Route:
    """How a server is reached. It is worked out in the driver, whose environment the actors do not see."""

    shown_url: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    proxy: str | None = field(default=None, repr=False)
    authority: str | Path | None = field(default=None, repr=False)
    """Certificates to trust besides the usual ones: their PEM text, or their file."""
    client_factory: Callable[[], Any] | None = None
    """Its client knows the server, and `url` is then only the path."""

    @property
    def uses_tls(self) -> bool:
        return any(url.lower().startswith("https:") for url in (self.url, self.proxy or ""))

    @classmethod
    def to(cls, base_url: str, path: str, headers: dict[str, str], proxy: str | None, ca: Path | None) -> "Route":
        parts = urlsplit(base_url)
        if login := basic_login(base_url):
            headers = headers | {"authorization": f"Basic {login}"}
        host, full_path = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix(path) + path
        url = parts._replace(netloc=host, path=full_path, fragment="").geturl()
        return cls(without_secrets(url), url, headers, proxy, _authority(ca) if ca else None)


def trust(context: ssl.SSLContext, authority: str | Path) -> None:
    if isinstance(authority, Path):
        context.load_verify_locations(authority)
    else:
        context.load_verify_locations(cadata=authority)


@functools.lru_cache(maxsize=32)
def _check_authority(authority: str | Path) -> None:
    trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), authority)


def _authority(path: Path) -> str | Path:
    try:
        path = path.expanduser().absolute()
        small = path.stat().st_size <= _MAX_MAILED_CA_BYTES
        authority = path.read_text("ascii", "ignore") if small else path
        _check_authority(authority)
    except (OSError, ValueError) as error:
        why = "it holds no PEM certificate" if isinstance(error, ValueError | ssl.SSLError) else error.strerror
        raise ConfigurationError(f"Cannot use {path} as the ca_bundle: {why}.") from None
    return authority


def _first_set(*names: str) -> str | None:
    """The name of the first of these variables that has a value."""
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def ca_variable() -> str | None:
    return _first_set(*CA_VARIABLES)


def proxy_variable(url: str) -> str | None:
    """The variable that names the proxy for this URL, if there is one."""
    parts = urlsplit(url)
    name = _first_set(f"{parts.scheme}_proxy", f"{parts.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    host = parts.hostname or ""
    # A proxy would take a loopback address to mean itself.
    if name is None or host in ("localhost", "::1") or host.startswith("127."):
        return None
    listed = os.environ.get(_first_set("no_proxy", "NO_PROXY") or "", "").lower().replace(",", " ").split()
    exempt = [entry.removeprefix("*.").lstrip(".") for entry in listed]
    forms = (f".{host}", f".{host}:{parts.port}")
    if "*" in exempt or any(form.endswith(f".{entry}") for entry in exempt for form in forms):
        return None
    return name
