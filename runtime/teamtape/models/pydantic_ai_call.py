"""One request through Pydantic AI's direct API. Only a process that needs the library imports this."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import aiohttp
import httpx2
from pydantic_ai import direct, exceptions
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from teamtape.models import sdk
from teamtape.models.base import OnText
from teamtape.models.faults import Complaint
from teamtape.models.http_model import Attempt, without_none
from teamtape.models.http_options import ProviderOptions, Route
from teamtape.models.pydantic_ai_messages import LibraryReader, has_plain_calls, library_messages, oldest_signature
from teamtape.models.replies import CutShort, Unreadable
from teamtape.models.schemas import native_format, sendable_tool
from teamtape.models.servers import Feature
from teamtape.schema.base import Json, as_text, digest
from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.schema.errors import ConfigurationError, ModelError

_MAX_MODELS = 64
_PROFILE = {
    # The library would take a stream that just stops for a whole reply.
    "openai_chat_streaming_requires_finish_reason": True,
    # And it would cut think tags out of any place in an answer. The engine knows where they count.
    "thinking_tags": ("<earlier_model_reasoning>", "</earlier_model_reasoning>"),
}


@contextmanager
def _setting_up(provider: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(f"The provider {provider!r} is not installed. {error}") from None
    except (ValueError, exceptions.UserError) as error:
        raise ConfigurationError(f"The provider {provider!r} cannot be used. {error}") from None


def key_variables(provider: str) -> tuple[str, ...]:
    with _setting_up(provider):
        return infer_provider_class(provider).credential_env_vars


def _new_provider(
    name: str, key: str | None, options: ProviderOptions, http: httpx2.AsyncClient | None
) -> Provider[Any]:
    kind: Any = infer_provider_class(name)
    keywords = without_none({"api_key": key, "base_url": options.base_url}) | (options.provider_options or {})
    takes = inspect.signature(kind).parameters
    if unknown := sorted(keywords.keys() - takes.keys()):
        raise ValueError(f"It has no {unknown[0]}. It takes {', '.join(takes)}.")
    if http and "http_client" in takes:
        with suppress(TypeError):  # Some SDKs take only a client of the older httpx, and then make their own.
            return cast(Provider[Any], kind(**keywords, http_client=http))
    return cast(Provider[Any], kind(**keywords))


def address_of(provider: str, options: ProviderOptions) -> tuple[str, bool]:
    """The address that it takes from this process's environment, and whether it can be told one."""
    with _setting_up(provider):
        made = _new_provider(provider, "unused" if callable(options.api_key) else options.api_key, options, None)
        return str(made.base_url), "base_url" in inspect.signature(type(made)).parameters


def warm_up(provider: str, model: str) -> None:
    # The library imports a provider's SDK and its model class only as it makes the model, which takes seconds.
    with suppress(Exception):
        infer_model(f"{provider}:{model}", lambda name: _new_provider(name, "unused", ProviderOptions(id=model), None))


async def library_model(provider: str, model: str, key: str | None, options: ProviderOptions, route: Route) -> Model:
    """Made once for each event loop, on the connections that all models there share."""
    client = cast(sdk.SharedClient, await sdk.client_for(route))
    identity = digest(provider, model, key, options.base_url, options.provider_options)
    if identity not in client.library_models:
        if len(client.library_models) >= _MAX_MODELS:
            del client.library_models[next(iter(client.library_models))]
        with _setting_up(provider):
            made = infer_model(f"{provider}:{model}", lambda name: _new_provider(name, key, options, client.http))
        vars(made)["profile"] = {**made.profile, **_PROFILE}
        client.library_models[identity] = made
    return cast(Model, client.library_models[identity])


async def exchange(
    model: Model, request: ModelRequest, options: ProviderOptions, attempt: Attempt, owner: str, on_text: OnText | None
) -> ModelReply:
    reader, features = LibraryReader(request, owner, on_text), attempt.features
    # A signature holds only for one account, and for some models only after the very same prompt.
    oldest = oldest_signature(request.messages, owner)
    sent_as = owner if not oldest or features.use(Feature.stored_reasoning, oldest) else ""
    settings = _settings(options, request, attempt.route) | ({"cache": True} if model.system == "anthropic" else {})
    settings |= options.model_settings or {}
    for name in options.model_settings or ():
        # The library drops a name that it does not know.
        if name not in ModelSettings.__annotations__ and not name.startswith((model.system.split("-")[0], "openai_")):
            raise ModelError(f"{attempt.who} has no setting {name!r}. Check model_settings.", "fatal")
    if has_plain_calls(request.messages, sent_as) and not features.use(Feature.thinking_after_plain_calls):
        settings = {name: value for name, value in settings.items() if name != "anthropic_thinking"} | {
            "thinking": False
        }
    arguments: dict[str, Any] = {"model_settings": cast(ModelSettings, settings), "instrument": False}
    arguments["model_request_parameters"] = _parameters(request)
    has_begun = False
    try:
        messages = library_messages(request.messages, sent_as)
        async with model:
            if on_text is None:
                reader.read_whole(await direct.model_request(model, messages, **arguments))
            else:
                async with direct.model_request_stream(model, messages, **arguments) as stream:
                    has_begun = True
                    async for event in stream:
                        reader.read_event(event)
                        reader.flush_text()
                    reader.read_whole(stream.get())
    except Exception as error:
        raise _translated(error, attempt, has_begun) from None
    return reader.reply()


def _settings(options: ProviderOptions, request: ModelRequest, route: Route) -> dict[str, Json]:
    effort = options.reasoning_effort
    return without_none(
        options.model_dump(include={"temperature", "top_p", "seed", "extra_body", "timeout"})
        | {
            "max_retries": 0,
            "max_tokens": options.read("max_output_tokens"),
            "thinking": False if effort == "none" else effort,
            "tool_choice": "none" if request.tools and request.tool_choice == "none" else None,
            "extra_headers": dict(route.headers) or None,
            # The library would put words of its own before the system prompt, and so change a cached prefix.
            "framing_announcement": "never",
        }
    )


def _parameters(request: ModelRequest) -> ModelRequestParameters:
    # A strict tool would have no optional parameters.
    tools = [
        ToolDefinition(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"], strict=False
        )
        for tool in map(sendable_tool, request.tools)
    ]
    if request.output_schema is None:
        return ModelRequestParameters(function_tools=tools)
    format = native_format(request.output_schema)
    output = OutputObjectDefinition(format["schema"], name=format["name"], strict=format["strict"] or None)
    return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)


def _translated(error: Exception, attempt: Attempt, has_begun: bool) -> BaseException:
    """The fault as our own requests would have raised it, so that one reading serves every provider."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    # Our client raises this at an error's status line. So no SDK sees the status, and none sends a second request.
    for each in reversed(chain):
        if isinstance(each, sdk.Refused):
            attempt.sent.append(each.response.request)
            return Complaint.from_response(each.status_code, each.response.headers, as_text(each.body))
    for kinds in (aiohttp.ClientError, sdk.BREAKDOWNS):  # The transport's own error says the most.
        for each in chain:
            if isinstance(each, kinds):
                return each
    match error:
        case exceptions.UserError():
            return ModelError(f"{attempt.who} cannot take this request: {error}", "invalid")
        case exceptions.ModelHTTPError(in_stream=False):
            return Complaint.from_response(error.status_code, httpx2.Headers(error.headers), as_text(error.body))
        case exceptions.ModelConnectionError() | exceptions.ModelInvalidResponseError() if has_begun:
            return CutShort()
        case exceptions.ModelConnectionError():
            return httpx2.ConnectError(str(error))
        case exceptions.ModelInvalidResponseError():
            return Unreadable(str(error))
        case exceptions.ModelAPIError():
            return Complaint.from_body(error.body or str(error))
        case exceptions.UnexpectedModelBehavior():
            return Complaint(200, error.message)
    return error
