"""The keywords of models that are reached over HTTP."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from teamtape.models.credentials import basic_login, is_secret
from teamtape.models.options import Count, ModelOptions
from teamtape.schema.base import Json

_ADAPTERS_FIELDS = {"input", "messages", "model", "stream", "tools"}
CAPS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
"""Names for the cap on one reply."""


def _url(value: str) -> str:
    try:
        parts = urlsplit(value := value.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return value
    except ValueError:
        pass
    raise ValueError("expected an http:// or https:// URL, such as http://localhost:8080/v1")


def _key(value: str) -> str:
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
    try:
        return dict(json.loads(json.dumps(fields, allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("its values must be plain JSON") from None


def _revealed(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr) else value


Url = Annotated[str, AfterValidator(_url)]
Key = Annotated[str, BeforeValidator(_revealed), AfterValidator(_key)]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]


class HttpOptions(ModelOptions):
    base_url: Url | None = Field(default=None, repr=False)
    api_key: Key | None = Field(default=None, repr=False)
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
        if self.api_key and is_secret(self.api_key) and (rival := self._sent_instead_of_key()):
            reasons.append(f"api_key has no effect, since {rival} is sent in its place.")
        if self.ca_bundle and url.startswith("http:") and not (self.proxy or "").startswith("https:"):
            reasons.append("ca_bundle has no effect on an http:// address.")
        for name in ("temperature", "top_p", "seed", "reasoning_effort", *CAPS):
            if (value := getattr(self, name)) is not None and (self.extra_body or {}).get(name, value) != value:
                reasons.append(f"{name} has no effect, since extra_body sets it too.")
        return reasons

    def _sent_instead_of_key(self) -> str | None:
        if basic_login(self.base_url or ""):
            return "the login in base_url"
        return "the Authorization header" if "authorization" in self.headers else None


class AzureOptions(HttpOptions):
    azure_endpoint: Url | None = Field(default=None, repr=False)
    azure_deployment: str | None = None
    azure_ad_token: Key | None = Field(default=None, repr=False)
    api_version: str | None = None

    def _updates(self, name: str, value: Any) -> dict[str, Any]:
        if name in ("base_url", "azure_endpoint"):
            if value is None and name == "azure_endpoint" and self.azure_endpoint is None:
                return {}
            return {"azure_endpoint": None, "base_url": value, name: value}
        if name == "api_key" and value:
            return {"azure_ad_token": None, name: value}
        return super()._updates(name, value)

    def without_effect(self) -> list[str]:
        reasons, url = super().without_effect(), urlsplit(self.azure_endpoint or self.base_url or "")
        if self.api_version and "/openai/v1" in url.path:
            reasons.append("api_version has no effect, since the address leads to the v1 API.")
        elif self.api_version and parse_qs(url.query).get("api-version", [self.api_version]) != [self.api_version]:
            reasons.append("api_version has no effect, since the address names another.")
        deployment = re.search("/openai/deployments/([^/]+)", url.path)
        if deployment and self.azure_deployment not in (None, unquote(deployment[1])):
            reasons.append("azure_deployment has no effect, since the address names another.")
        return reasons

    def _sent_instead_of_key(self) -> str | None:
        if self.azure_ad_token:
            return "azure_ad_token"
        return "the api-key header" if "api-key" in self.headers else None
