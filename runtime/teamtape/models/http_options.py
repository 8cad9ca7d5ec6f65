"""The keywords of models that are reached over HTTP."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from teamtape.models.options import Count, ModelOptions
from teamtape.schema.base import Json

_ADAPTERS_FIELDS = {"input", "messages", "model", "stream", "tools"}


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


class AzureOptions(HttpOptions):
    azure_endpoint: Url | None = Field(default=None, repr=False)
    azure_deployment: str | None = None
    azure_ad_token: Key | None = Field(default=None, repr=False)
    api_version: str | None = None
