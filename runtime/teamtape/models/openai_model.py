"""What the adapters for OpenAI's two APIs share: the route, the account, and the request's body."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from teamtape.models.base import Listing, OnText
from teamtape.models.credentials import without_secrets
from teamtape.models.features import Features
from teamtape.models.http_model import Attempt, HttpModel, without_none
from teamtape.models.http_options import OpenAIOptions, Route
from teamtape.models.replies import ReplyReader
from teamtape.models.schemas import native_format
from teamtape.models.servers import Feature, lacking
from teamtape.schema.base import Json
from teamtape.schema.chat import Message, ModelReply, ModelRequest
from teamtape.schema.errors import ConfigurationError
from teamtape.tools import fingerprint, name_of

OPENAI_URL = "https://api.openai.com/v1"


class OpenAIModel(HttpModel):
    _options_type: ClassVar[type[OpenAIOptions]] = OpenAIOptions
    _key_variable = "OPENAI_API_KEY"
    _path: ClassVar[str]
    _reader: ClassVar[type[ReplyReader]]
    _options: OpenAIOptions

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        self._name_factory()

    def _name_factory(self) -> None:
        """Once, so that the driver and the actors agree on it."""
        if factory := self._options.client_factory:
            self._factory_name = f"{name_of(factory)}({fingerprint(factory)[:8]})"

    def _set_option(self, name: str, value: Any) -> None:
        super()._set_option(name, value)
        self._name_factory()

    @property
    def endpoint(self) -> str:
        if self._options.client_factory:
            return f"{self._factory_name}#{self.id}"
        return without_secrets(self._options.base_url or OPENAI_URL)

    def describe(self) -> dict[str, Json]:
        return super().describe() | without_none({"server": self._options.server})

    def listing(self) -> Listing:
        return Listing(self.id, url=self.endpoint)

    def _lacking(self) -> frozenset[Feature]:
        return lacking(self._options.server, self.endpoint, self.id)

    def _find_route(self) -> Route:
        if factory := self._options.client_factory:
            return Route(self.endpoint, self._path, self._options.headers, client_factory=factory)
        self._fill_in_server()
        return self._route_to(self._api_root(self._options.base_url or OPENAI_URL), self._path)

    def _fill_in_server(self) -> None:
        options = self._options
        has_own_key = options.api_key is not None or "authorization" in options.headers
        # They belong with the environment's key or its server, and not with another account at another place.
        if not has_own_key or options.base_url in (None, os.environ.get("OPENAI_BASE_URL")):
            self._fill_in(organization="OPENAI_ORG_ID", project="OPENAI_PROJECT_ID")
        self._fill_in(base_url="OPENAI_BASE_URL", api_key=self._key_variable)
        if self.endpoint == OPENAI_URL and not (self._options.api_key or "authorization" in self._options.headers):
            raise ConfigurationError(
                f"Model {self.id!r} has no API key. Set OPENAI_API_KEY or pass api_key=, "
                "or pass base_url= for a server that needs none."
            )

    def _api_root(self, base_url: str) -> str:
        return base_url

    async def _shown_url(self, route: Route) -> str:
        from teamtape.models import sdk

        if route.client_factory:
            return without_secrets(str((await sdk.client_for(route)).base_url)) + route.url
        return route.shown_url

    async def _exchange(self, attempt: Attempt, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        from teamtape.models import sdk

        route, reader = attempt.route, self._reader(request, self._owner, on_text)
        client = await sdk.client_for(route)
        body = self._full_body(request, attempt, streamed=on_text is not None)
        header, key = self._options.credential
        if key and header not in route.headers and not route.client_factory:
            key = await self._key_from(key, attempt.who)
            route = replace(
                route, headers=route.headers | {header: f"Bearer {key}" if header == "authorization" else key}
            )
        return await sdk.exchange(client, route, body, reader, attempt.sent)

    @abstractmethod
    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        """The fields in which the APIs differ. Those that are None are left out."""

    def _full_body(self, request: ModelRequest, attempt: Attempt, streamed: bool) -> dict[str, Json]:
        options, features = self._options, attempt.features
        messages, schema = self._asking_for_schema(request, attempt)
        shared = {
            "model": self.id,
            "stream": streamed or None,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }
        body = shared | self._body(request, messages, schema and native_format(schema), features, streamed)
        for name, value in (options.extra_body or {}).items():
            ours = body.get(name)
            body[name] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return without_none(body)
