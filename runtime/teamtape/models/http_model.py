"""What the adapters share: settings, secrets, and the single attempt."""

import asyncio
import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from teamtape.models.base import OnText
from teamtape.models.credentials import secrets_in
from teamtape.models.faults import Complaint, quoted
from teamtape.models.features import Features
from teamtape.models.http_options import CAPS, HttpOptions, KeyProvider, Route, ca_variable, checked_key, proxy_variable
from teamtape.models.options import SettableModel
from teamtape.models.prices import cost_of
from teamtape.models.schemas import with_instruction
from teamtape.models.servers import Feature
from teamtape.models.wrapping import Unwrapper
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Message, ModelReply, ModelRequest, Usage
from teamtape.schema.errors import ConfigurationError, ModelError, ModelFault
from teamtape.schema.files import File
from teamtape.schema.masking import SECRET_NAME, redact
from teamtape.tools import call_user

_urls_that_answered: set[str] = set()


@dataclass
class Attempt:
    route: Route
    who: str
    """The model and its server, as errors name them."""
    features: Features
    unwrapper: Unwrapper
    sent: list[Any] = field(default_factory=list)
    """The HTTP request, once the server has answered it."""
    key: str | None = None


class HttpModel(SettableModel):
    _options_type: ClassVar[type[HttpOptions]] = HttpOptions
    _key_variable: str
    _options: HttpOptions
    _proxy_is_from_environment = False

    def __init__(self, id: str, **options: Any) -> None:
        super().__init__(id, **options)
        if sum(getattr(self._options, name) is not None for name in CAPS) > 1:
            raise ConfigurationError("Give only one of max_output_tokens, max_completion_tokens and max_tokens.")
        self._route: Route | None = None

    def _set_option(self, name: str, value: Any) -> None:
        super()._set_option(name, value)
        self._route = None
        if self._proxy_is_from_environment and name in ("proxy", "base_url", "azure_endpoint"):
            # The environment chose it for the old address.
            self._proxy_is_from_environment = False
            if name != "proxy":
                self._options = self._options.model_copy(update={"proxy": None})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, endpoint={self.endpoint!r})"

    @property
    def reads_pdf(self) -> bool:  # type: ignore[override]
        """Whether PDFs can be sent to this model as files."""
        return Feature.pdf not in self._lacking()

    def describe(self) -> dict[str, Json]:
        options = self._options
        settings = options.model_dump(include={"temperature", "top_p", "seed", "reasoning_effort"}) | {
            "max_output_tokens": self.max_output_tokens,
            "structured_output": None if options.structured_output == "auto" else options.structured_output,
            # Some gateways take credentials in the body.
            "extra_body": digest(options.extra_body) if options.extra_body else None,
        }
        return super().describe() | without_none(settings)

    def routing(self) -> str:
        headers = self._options.headers.items()
        plain = {
            name: value
            for name, value in headers
            if not (SECRET_NAME.search(name) or secrets_in((), (), {name: value}))
        }
        return digest(plain) if plain else ""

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

    @abstractmethod
    def _find_route(self) -> Route:
        """Fill in from the environment what was not given."""

    @abstractmethod
    def _lacking(self) -> frozenset[Feature]:
        """What the server is known to lack."""

    @abstractmethod
    async def _exchange(self, attempt: Attempt, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        """One HTTP request. Raises a `Complaint`, or one of `sdk.BREAKDOWNS`."""

    def _route_to(self, base_url: str, path: str) -> Route:
        proxy = self._options.proxy
        self._fill_in(proxy=proxy_variable(base_url))
        if self._options.proxy != proxy:
            self._proxy_is_from_environment = True
        if base_url.startswith("https:"):
            self._fill_in(ca_bundle=ca_variable())
        options = self._options
        return Route.to(base_url, path, options.headers, options.proxy, options.ca_bundle)

    def warm_up(self) -> None:
        from teamtape.models import sdk

        sdk.warm_up(self._route)
        cost_of(self, Usage())

    @classmethod
    async def close_connections(cls) -> None:
        from teamtape.models import sdk

        await sdk.close_clients()

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        from teamtape.models import sdk

        if (route := self._route) is None:
            return await self.resolved().respond(request, on_text)
        shown_url = await self._shown_url(route)
        who = f"Model {self.id!r} at {shown_url}"
        attempt = Attempt(route, who, Features(who, self._lacking()), Unwrapper(on_text))
        if request.needs_schema and Feature.schema_with_tools in self._lacking():
            request = request.model_copy(update={"tool_choice": "none"})

        def masked(text: str) -> str:
            # Only the request shows a provider's token, and what a client of the user's has added.
            found = [secrets_in((), [str(each.url)], each.headers) for each in attempt.sent]
            return redact(text, secrets_in([attempt.key], (), {}).union(self.secrets(), *found))

        try:
            async with asyncio.timeout(self._options.timeout):
                reply = await self._exchange(attempt, request, attempt.unwrapper.listener)
        except Complaint as complaint:
            error = self._explain(complaint, attempt, request, masked)
        except sdk.BREAKDOWNS as breakdown:
            fault, cause = sdk.diagnose(breakdown, shown_url in _urls_that_answered, masked)
            error = ModelError(f"{who} {cause}", fault)
        else:
            _urls_that_answered.add(shown_url)
            attempt.features.learn_from_reply(reply)
            return attempt.unwrapper.unwrap(reply)
        # Raised out here, the error has no context, in which a traceback would show the request's secrets.
        raise error

    async def _shown_url(self, route: Route) -> str:
        return route.shown_url

    async def _key_from(self, provider: str | KeyProvider, who: str) -> str:
        if not callable(provider):
            return provider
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

    def _asking_for_schema(self, request: ModelRequest, attempt: Attempt) -> tuple[Sequence[Message], Json]:
        """The messages, with the schema if the model must be told it, and the schema for the server to enforce."""
        schema, mode, features = request.output_schema, self._options.structured_output, attempt.features
        if schema is None or mode == "native":
            return request.messages, schema and attempt.unwrapper.wrap(schema)
        may_call = bool(request.tools) and request.tool_choice != "none"
        is_native = (
            mode == "auto"
            and (not may_call or features.use(Feature.schema_with_tools))
            and features.use(Feature.native_schema, schema)
        )
        if is_native and not features.ignores_schemas:
            return request.messages, attempt.unwrapper.wrap(schema)
        return with_instruction(request.messages, schema), schema if is_native else None

    def _explain(
        self, complaint: Complaint, attempt: Attempt, request: ModelRequest, masked: Callable[[str], str]
    ) -> ModelError:
        texts = [message.content or "" for message in request.messages]
        texts += [call.arguments for message in request.messages for call in message.tool_calls]
        complaint.asked = "\n".join([*texts, *(tool.description for tool in request.tools)]).lower()
        error = complaint.as_error(attempt.who, self._key_variable, masked)
        if error.fault != "context" and (feature := attempt.features.learn_from_complaint(complaint)):
            quote = quoted(masked(complaint.words))
            message = f"{attempt.who} refuses {feature.label}: {quote}. The next attempt goes without."
            return ModelError(message, "transient", 0)
        if error.fault == "invalid" and any(isinstance(part, File) for each in request.messages for part in each.parts):
            return ModelError(f"{error} The request holds a PDF, which not every server reads.", error.fault)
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


def without_none(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}
