"""Chat Completions on Azure OpenAI, which has its own addresses and credentials."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from teamtape.models.base import Listing
from teamtape.models.credentials import without_secrets
from teamtape.models.features import Features
from teamtape.models.http_options import AzureOptions
from teamtape.models.openai_chat import OpenAIChat
from teamtape.models.servers import Feature, lacking
from teamtape.schema.base import Json
from teamtape.schema.chat import Message, ModelRequest
from teamtape.schema.errors import ConfigurationError


class AzureOpenAI(OpenAIChat):
    """A deployment on Azure OpenAI.

    Besides the keywords of `OpenAIChat`, it takes `azure_endpoint`, `azure_deployment` (by default the id),
    `azure_ad_token`, `azure_ad_token_provider` and `api_version`. Without an `api_version` it uses Azure's v1 API.
    """

    _options_type = AzureOptions
    _key_variable = "AZURE_OPENAI_API_KEY"
    _options: AzureOptions

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        if self._options.azure_endpoint and self._options.base_url:
            raise ConfigurationError("Give AzureOpenAI an azure_endpoint or a base_url, not both.")
        if endpoint := self._options.azure_endpoint:
            self._options = self._options.model_copy(update={"base_url": endpoint})

    @property
    def endpoint(self) -> str:
        if self._options.client_factory:
            return super().endpoint
        # Azure's rate limits are each deployment's own.
        return f"{without_secrets(self._options.base_url) if self._options.base_url else 'azure'}#{self._deployment}"

    def describe(self) -> dict[str, Json]:
        return super().describe() | ({} if self._deployment == self.id else {"deployment": self._deployment})

    def listing(self) -> Listing:
        return Listing(self.id, "azure")

    def _lacking(self) -> frozenset[Feature]:
        return lacking(self._options.server or "azure", "", self.id)

    @property
    def _deployment(self) -> str:
        return self._options.azure_deployment or self.id

    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        return super()._body(request, messages, format, features, streamed) | {"model": self._deployment}

    def _fill_in_server(self) -> None:
        self._fill_in(base_url="AZURE_OPENAI_ENDPOINT", api_version="OPENAI_API_VERSION")
        if not self._options.credential[1]:
            self._fill_in(api_key=self._key_variable, azure_ad_token="AZURE_OPENAI_AD_TOKEN")
        if self._options.base_url is None:
            raise ConfigurationError(
                f"Model {self.id!r} has no address. Set AZURE_OPENAI_ENDPOINT or pass azure_endpoint=."
            )
        if not self._options.credential[1] and not self._options.headers:
            raise ConfigurationError(
                f"Model {self.id!r} has no API key. Set AZURE_OPENAI_API_KEY, or pass api_key= or azure_ad_token=."
            )

    def _api_root(self, base_url: str) -> str:
        parts, version = urlsplit(base_url), self._options.api_version
        path, query = parts.path.rstrip("/"), parts.query
        # The portal also shows addresses that already lead to the v1 API, or to a deployment.
        if "/openai/" not in path:
            path = path.removesuffix("/openai")
            path += f"/openai/deployments/{quote(self._deployment, '')}" if version else "/openai/v1"
        if version and "/deployments/" in path and "api-version=" not in query:
            query = "&".join(filter(None, [query, urlencode({"api-version": version})]))
        return parts._replace(path=path, query=query).geturl()
