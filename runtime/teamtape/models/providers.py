"""Claude, Gemini and the other providers of Pydantic AI, each through its own API."""

import importlib.util
from typing import Any, ClassVar

from teamtape.models.base import Listing, OnText
from teamtape.models.credentials import without_secrets
from teamtape.models.http_model import Attempt, HttpModel
from teamtape.models.http_options import ProviderOptions, Route
from teamtape.models.schemas import native_format
from teamtape.models.servers import SERVERS, Feature, lacking
from teamtape.models.transcripts import for_server
from teamtape.models.wrapping import wrapped
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.masking import secrets_among


class ProviderModel(HttpModel):
    """A model of any provider that Pydantic AI has, named as there: `ProviderModel("groq:llama-3.3-70b-versatile")`.

    It needs teamtape[providers], and the provider's own extra of pydantic-ai-slim. The keywords are in docs/models.md.
    """

    _options_type = ProviderOptions
    _options: ProviderOptions
    _key_variable = "the provider's key variable"

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        if not all(self._names):
            raise ConfigurationError(f"A ProviderModel's id is provider:model, such as 'groq:{id}'.", option="id")
        self._warn_of_ignored(*options)

    def _set_option(self, name: str, value: Any) -> None:
        super()._set_option(name, value)
        self._warn_of_ignored(name)

    def _warn_of_ignored(self, *names: str) -> None:
        reasons = {name: why for name, why in self._ignored().items() if getattr(self._options, name) is not None}
        self._warn([f"{name} has no effect, since {reasons[name]}." for name in names if name in reasons])

    def _ignored(self) -> dict[str, str]:
        """The keywords that the library would leave out, and why."""
        if self._names[0] == "google":
            return {"extra_body": "Google's SDK is not given it. Use model_settings"}
        if self._names[0] != "anthropic":
            return {}
        older = 'extra_headers={"anthropic-version": "2023-06-01"}'
        sampling = () if "anthropic-version" in self._options.headers else ("temperature", "top_p")
        return {"seed": "Anthropic has none"} | dict.fromkeys(sampling, f"Anthropic takes it only with {older}")

    @property
    def _names(self) -> tuple[str, str]:
        """The provider's and the model's."""
        provider, _, model = self.id.partition(":")
        return provider, model

    @property
    def endpoint(self) -> str:
        return without_secrets(self._options.base_url) if self._options.base_url else self._names[0]

    def describe(self) -> dict[str, Json]:
        settings = self._options.model_settings
        return super().describe() | ({"model_settings": digest(settings)} if settings else {})

    def listing(self) -> Listing:
        return Listing(self._names[1], self._names[0])

    def secrets(self) -> tuple[str, ...]:
        return tuple(sorted({*super().secrets(), *secrets_among(self._options.provider_options or {})}))

    def _lacking(self) -> frozenset[Feature]:
        provider, model = self._names
        return lacking(provider if provider in SERVERS else None, self.endpoint, model)

    def _find_route(self) -> Route:
        if importlib.util.find_spec("pydantic_ai") is None:
            raise ConfigurationError(f"{type(self).__name__} needs an extra: pip install 'teamtape[providers]'.")
        return self._route_to(self._fill_in_server(), "")

    def _fill_in_server(self) -> str:
        """Returns its address."""
        from teamtape.models import pydantic_ai_call

        provider = self._names[0]
        for variable in pydantic_ai_call.key_variables(provider):
            self._key_variable = variable
            self._fill_in(api_key=variable)
            if self._options.api_key:
                break
        url, takes_url = pydantic_ai_call.address_of(provider, self._options)
        if takes_url and not self._options.base_url:
            self._options = self._options.model_copy(update={"base_url": url})
        return url

    def warm_up(self) -> None:
        from teamtape.models import pydantic_ai_call

        super().warm_up()
        pydantic_ai_call.warm_up(*self._names)

    async def _exchange(self, attempt: Attempt, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        from teamtape.models import pydantic_ai_call

        key = self._options.api_key and await self._key_from(self._options.api_key, attempt.who)
        attempt.key = key
        model = await pydantic_ai_call.library_model(*self._names, key, self._options, attempt.route)
        # A server that enforces a schema closes each object, which would leave a dict of the user's empty.
        schema = request.output_schema and wrapped(request.output_schema)
        if schema and not (model.profile.get("supports_json_schema_output") and native_format(schema)["strict"]):
            attempt.features.lack(Feature.native_schema)
        messages, schema = self._asking_for_schema(request, attempt)
        request = request.model_copy(
            update={"messages": for_server(messages, attempt.features), "output_schema": schema}
        )
        return await pydantic_ai_call.exchange(model, request, self._options, attempt, self._owner, on_text)


class _KnownProvider(ProviderModel):
    """Its variables and address are known here, so that a driver need not import the library."""

    _provider: ClassVar[str]
    _url: ClassVar[str]
    _url_variable: ClassVar[str]
    _other_key_variable: ClassVar[str | None] = None

    @property
    def _names(self) -> tuple[str, str]:
        return self._provider, self.id

    @property
    def endpoint(self) -> str:
        return without_secrets(self._options.base_url or self._url)

    def _fill_in_server(self) -> str:
        self._fill_in(base_url=self._url_variable, api_key=self._key_variable)
        self._fill_in(api_key=self._other_key_variable)
        if self.endpoint == self._url and not self._options.api_key:
            raise ConfigurationError(f"Model {self.id!r} has no API key. Set {self._key_variable}, or pass api_key=.")
        # Left empty, either would be taken from the environment of an actor.
        url = self._options.base_url or self._url
        self._options = self._options.model_copy(update={"base_url": url, "api_key": self._options.api_key or "none"})
        return url


class Claude(_KnownProvider):
    """A model behind Anthropic's Messages API, with prompt caching on. It needs teamtape[providers]."""

    _provider, _url = "anthropic", "https://api.anthropic.com"
    _key_variable, _url_variable = "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"


class Gemini(_KnownProvider):
    """A model behind Google's Gemini API. It needs teamtape[providers]."""

    _provider, _url = "google", "https://generativelanguage.googleapis.com"
    _key_variable, _other_key_variable, _url_variable = "GOOGLE_API_KEY", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"
