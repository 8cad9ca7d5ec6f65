"""What the adapters for OpenAI's two APIs share: settings, secrets, and the single attempt."""

import asyncio
import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from teamtape.models.base import OnText
from teamtape.models.credentials import secrets_in, without_secrets
from teamtape.models.faults import Complaint, quoted
from teamtape.models.features import Features, native_format, with_instruction
from teamtape.models.http_options import CAPS, HttpOptions, Route, ca_variable, checked_key, proxy_variable
from teamtape.models.options import SettableModel
from teamtape.models.replies import ReplyReader, without_repeated_ids
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Message, ModelReply, ModelRequest
from teamtape.schema.errors import ConfigurationError, ModelError, ModelFault
from teamtape.schema.masking import redact
from teamtape.tools import call_user, fingerprint, name_of

OPENAI_URL = "https://api.openai.com/v1"

_urls_that_answered: set[str] = set()


class HttpModel(SettableModel):
    _options_type: ClassVar[type[HttpOptions]] = HttpOptions
    _key_variable: ClassVar[str] = "OPENAI_API_KEY"
    _path: ClassVar[str]
    _reader: ClassVar[type[ReplyReader]]
    _options: HttpOptions
    _proxy_is_from_environment = False

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        if sum(getattr(self._options, name) is not None for name in CAPS) > 1:
            raise ConfigurationError("Give only one of max_output_tokens, max_completion_tokens and max_tokens.")
        self._route: Route | None = None
        self._name_factory()

    def _name_factory(self) -> None:
        """Once, so that the driver and the actors agree on it."""
        if factory := self._options.client_factory:
            self._factory_name = f"{name_of(factory)}({fingerprint(factory)[:8]})"

    def _set_option(self, name: str, value: Any) -> None:
        super()._set_option(name, value)
        self._route = None
        self._name_factory()
        if self._proxy_is_from_environment and name in ("proxy", "base_url", "azure_endpoint"):
            # The environment chose it for the old address.
            self._proxy_is_from_environment = False
            if name != "proxy":
                self._options = self._options.model_copy(update={"proxy": None})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, endpoint={self.endpoint!r})"

    @property
    def endpoint(self) -> str:
        if self._options.client_factory:
            return f"{self._factory_name}#{self.id}"
        return without_secrets(self._options.base_url or OPENAI_URL)

    def describe(self) -> dict[str, Json]:
        options = self._options
        settings = options.model_dump(include={"temperature", "top_p", "seed", "reasoning_effort"}) | {
            "max_output_tokens": self.max_output_tokens,
            "structured_output": None if options.structured_output == "auto" else options.structured_output,
            # Some gateways take credentials in the body.
            "extra_body": digest(options.extra_body) if options.extra_body else None,
        }
        return super().describe() | without_none(settings)

    def secrets(self) -> tuple[str, ...]:
        options = self._options
        keys = (options.api_key, getattr(options, "azure_ad_token", None))
        found = secrets_in(keys, (options.base_url, options.proxy), options.headers)
        return tuple(sorted(found.union(*(fallback.secrets() for fallback in self.fallbacks))))

    def resolved(self) -> Self:
        if self._route is not None:
            return self
        model = copy.copy(self)
        model._route = model._find_route()
        vars(model)["fallbacks"] = tuple(fallback.resolved() for fallback in self.fallbacks)
        return model

    def _find_route(self) -> Route:
        if factory := self._options.client_factory:
            return Route(self.endpoint, self._path, self._options.headers, client_factory=factory)
        self._fill_in_server()
        base_url, proxy = self._options.base_url or OPENAI_URL, self._options.proxy
        self._fill_in(proxy=proxy_variable(base_url))
        if self._options.proxy != proxy:
            self._proxy_is_from_environment = True
        if base_url.startswith("https:"):
            self._fill_in(ca_bundle=ca_variable())
        options = self._options
        return Route.to(self._api_root(base_url), self._path, options.headers, options.proxy, options.ca_bundle)

    def warm_up(self) -> None:
        from teamtape.models import sdk

        sdk.warm_up(self._route)

    @classmethod
    async def close_connections(cls) -> None:
        from teamtape.models import sdk

        await sdk.close_clients()

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        from teamtape.models import sdk

        if (route := self._route) is None:
            return await self.resolved().respond(request, on_text)
        client = await sdk.client_for(route)
        shown_url = without_secrets(str(client.base_url)) + route.url if route.client_factory else route.shown_url
        who = f"Model {self.id!r} at {shown_url}"
        features, reader = Features(who), self._reader(request, self._owner, on_text)
        body = self._full_body(request, features, streamed=on_text is not None)
        sent: list[Any] = []

        def masked(text: str) -> str:
            # Only the request shows a provider's token, and what a client of the user's has added.
            found = [secrets_in((), [str(each.url)], each.headers) for each in sent]
            return redact(text, set(self.secrets()).union(*found))

        try:
            async with asyncio.timeout(self._options.timeout):
                reply = await sdk.exchange(client, await self._with_key(route, who), body, reader, sent)
        except Complaint as complaint:
            error = self._explain(complaint, who, features, masked)
        except sdk.BREAKDOWNS as breakdown:
            fault, cause = sdk.diagnose(breakdown, shown_url in _urls_that_answered, masked)
            error = ModelError(f"{who} {cause}", fault)
        else:
            _urls_that_answered.add(shown_url)
            features.learn_from_reply(reply)
            return reply
        # Raised out here, the error has no context, in which a traceback would show the request's secrets.
        raise error

    async def _with_key(self, route: Route, who: str) -> Route:
        header, key = self._options.credential
        if not key or header in route.headers or route.client_factory:
            return route
        if callable(key):
            key = await self._key_from(key, who)
        return replace(route, headers=route.headers | {header: f"Bearer {key}" if header == "authorization" else key})

    async def _key_from(self, provider: Callable[[], Any], who: str) -> str:
        fault: ModelFault = "transient"  # The service that issues tokens may be down for a moment.
        try:
            returned = await call_user(provider)
            fault = "fatal"
            if key := checked_key(returned):
                return key
            why = "it is empty"
        except ModelError:
            raise
        except Exception as error:
            why = quoted(redact(f"{type(error).__name__}: {error}", self.secrets()))
        raise ModelError(f"{who} got no usable key from its provider: {why}.", fault)

    @abstractmethod
    def _body(
        self, request: ModelRequest, messages: Sequence[Message], format: Json, features: Features, streamed: bool
    ) -> dict[str, Json]:
        """The fields in which the APIs differ. Those that are None are left out."""

    def _full_body(self, request: ModelRequest, features: Features, streamed: bool) -> dict[str, Json]:
        options, messages, format = self._options, without_repeated_ids(request.messages), None
        if (schema := request.output_schema) is not None:
            mode = options.structured_output
            if mode == "native" or (mode == "auto" and features.use("native output schemas", schema)):
                format = native_format(schema)
            if format is None or (mode == "auto" and features.ignores_schemas):
                messages = with_instruction(messages, schema)
        shared = {
            "model": self.id,
            "stream": streamed or None,
            "tool_choice": "none" if request.tools and request.tool_choice == "none" else None,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }
        body = shared | self._body(request, messages, format, features, streamed)
        for name, value in (options.extra_body or {}).items():
            ours = body.get(name)
            body[name] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        return without_none(body)

    def _explain(self, complaint: Complaint, who: str, features: Features, masked: Callable[[str], str]) -> ModelError:
        error = complaint.as_error(who, self._key_variable, masked)
        if error.fault != "context" and (feature := features.learn_from_complaint(complaint)):
            quote = quoted(masked(complaint.words))
            return ModelError(f"{who} refuses {feature}: {quote}. The next attempt goes without.", "transient", 0)
        return error

    @property
    def _owner(self) -> str:
        """Tags provider data, which only the same model behind the same API can use."""
        return f"{type(self).__name__}:{self.id}"

    def _fill_in(self, **variables: str | None) -> None:
        """Set each option that was not given from its environment variable."""
        for name, variable in variables.items():
            if variable and getattr(self._options, name) is None and (value := os.environ.get(variable, "").strip()):
                if name == "proxy" and "://" not in value:
                    value = f"http://{value}"
                owner = f"From {variable}, {type(self).__name__}"
                checked = self._options_type.parse(owner, {"id": self.id, name: value})
                self._options = self._options.model_copy(update={name: getattr(checked, name)})

    def _fill_in_server(self) -> None:
        # They belong with the environment's key, and not with another account's.
        if self._options.api_key is None and "authorization" not in self._options.headers:
            self._fill_in(organization="OPENAI_ORG_ID", project="OPENAI_PROJECT_ID")
        self._fill_in(base_url="OPENAI_BASE_URL", api_key=self._key_variable)
        if self.endpoint == OPENAI_URL and not (self._options.api_key or "authorization" in self._options.headers):
            raise ConfigurationError(
                f"Model {self.id!r} has no API key. Set OPENAI_API_KEY or pass api_key=, "
                "or pass base_url= for a server that needs none."
            )

    def _api_root(self, base_url: str) -> str:
        return base_url


def without_none(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}
