"""The models of a file: declared under `models`, written in place, or imported."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from teamtape.models import AzureOpenAI, Model, OpenAIChat, OpenAIResponses
from teamtape.models.base import Listing, OnText
from teamtape.models.http_options import AzureOptions, OpenAIOptions, ProviderOptions
from teamtape.models.options import ModelOptions
from teamtape.models.providers import Claude, Gemini, ProviderModel
from teamtape.schema.base import Json
from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.schema.errors import ConfigurationError
from teamtape.team.config.imports import is_import_path
from teamtape.team.config.nodes import Node, same_name, secret_advice, suggestion
from teamtape.team.config.values import Reader, parameters
from teamtape.testing import ScriptedModel, call

_TYPES: dict[str, tuple[type[Model], type[ModelOptions]]] = {
    "openai_chat": (OpenAIChat, OpenAIOptions),
    "openai_responses": (OpenAIResponses, OpenAIOptions),
    "azure_openai": (AzureOpenAI, AzureOptions),
    "claude": (Claude, ProviderOptions),
    "gemini": (Gemini, ProviderOptions),
    "provider": (ProviderModel, ProviderOptions),
    "scripted": (ScriptedModel, ModelOptions),
}
_KEYS = ("api_key", "azure_ad_token")
_KEY_ADVICE = {name: secret_advice(f"{name}_env") for name in _KEYS}
_ADDRESSES = ("base_url", "azure_endpoint", "proxy")
_HEADERS = ("extra_headers", "default_headers")

Variables = dict[tuple[str, ...], Node]
"""For a keyword, or a keyword and a header, the node that names its variable."""


class Models:
    def __init__(self, declared: Node | None, reader: Reader) -> None:
        self._declared = declared.entries() if declared else {}
        self._reader = reader
        self._built: dict[str, Model | None] = {}

    def build_all(self) -> None:
        """So that a fault in a model that nobody uses yet is still found."""
        for name in self._declared:
            self.named(name)

    def named(self, text: str) -> Model:
        if (name := same_name(text, self._declared)) is None:
            advice = suggestion(text, self._declared) if self._declared else "Declare it with its type and id."
            raise ConfigurationError(f"There is no model {text[:80]!r} under 'models'. {advice}")
        if name not in self._built:
            self._built[name] = None
            self._built[name] = self.model(self._declared[name])
        if (model := self._built[name]) is None:
            raise ConfigurationError(f"The model {name!r} leads back to itself.")
        return model

    def model(self, node: Node) -> Model:
        with node.blamed():
            if isinstance(node.value, dict):
                return self._declaration(node)
            if same_name(node.word(), self._declared) or not is_import_path(node.word()):
                return self.named(node.word())
        if not isinstance(model := self._reader.imported(node), Model):
            raise node.error(f"{node.word()} is not a model, but a {type(model).__name__}.")
        return model

    def _declaration(self, node: Node) -> Model:
        kind, options = _TYPES[_type_of(node)]
        kinds = parameters(options)
        scripted = kind is ScriptedModel
        # An empty key is no secret, and is the way to send none.
        keyless = ["api_key"] if (key := node.get("api_key")) and key.value == "" else []
        if scripted:
            fields = node.fields(_keys_of(options, "script"))
        else:
            fields = node.fields(_keys_of(options, *keyless), _KEY_ADVICE)
        variables = _variables(fields)
        plain = {name: each for name, each in fields.items() if name in kinds and name not in ("fallbacks", *keyless)}
        keywords = self._reader.keywords(plain, kinds) | dict.fromkeys(keyless, "")
        if "fallbacks" in fields:
            keywords["fallbacks"] = [self.model(each) for each in fields["fallbacks"].items()]
        if "script" in fields:
            keywords["script"] = self._script(fields["script"])
        if not scripted and "id" not in keywords:
            raise node.error(f"{node.key} needs the key 'id': the server's name for the model.")
        if {"base_url", "azure_endpoint"} <= {*keywords, *(place[0] for place in variables)}:
            raise node.error(f"give {node.key} an azure_endpoint or a base_url, not both.")
        waiting = _WaitingForVariables(kind, keywords, variables)
        return waiting if waiting.missing() else waiting.filled_in()

    def _script(self, node: Node) -> Any:
        if isinstance(node.value, str) and is_import_path(node.word()):
            return self._reader.imported(node)
        return [_reply(each) for each in node.items()] or None


def _keys_of(options: type[ModelOptions], *more: str) -> list[str]:
    names = options.model_fields
    indirect = [f"{name}_env" for name in (*_KEYS, *_ADDRESSES, "extra_headers") if name in names]
    return ["type", *(name for name in names if name not in _KEYS), *indirect, *more]


def _type_of(node: Node) -> str:
    if given := node.get("type"):
        return given.choice(_TYPES)
    # Its misspelling, or a secret, is the better thing to report.
    node.fields(_keys_of(AzureOptions, "script"), _KEY_ADVICE)
    raise node.error(f"{node.key} needs the key 'type': one of {', '.join(_TYPES)}.")


def _reply(node: Node) -> Any:
    if isinstance(node.value, list):
        return [_reply(each) for each in node.value]
    if not node.get("call"):
        return node.plain() if isinstance(node.value, dict) else node.text()
    fields = node.fields(["call", "arguments"])
    arguments = fields["arguments"].entries() if "arguments" in fields else {}
    return call(fields["call"].word(), **{name: each.plain() for name, each in arguments.items()})


def _variables(fields: Mapping[str, Node]) -> Variables:
    variables: Variables = {}
    for name, node in fields.items():
        if name in _ADDRESSES:
            node.refuse_secret_url(f"{name}_env")
        elif name == "provider_options":
            node.refuse_secret_entries("api_key_env")
        elif name in _HEADERS:
            node.refuse_secret_entries("extra_headers_env")
        elif name == "extra_headers_env":
            variables |= {("extra_headers", header): each for header, each in node.entries().items()}
        elif name.endswith("_env"):
            if (keyword := name.removesuffix("_env")) in fields:
                raise node.error(f"give {keyword} or {name}, not both.")
            variables[keyword,] = node
    return variables


class _WaitingForVariables(Model):
    """A model whose key is not set. The team can be built and checked, and a run says what is missing.

    Leaving the key out instead would send OPENAI_API_KEY to a server that it was not meant for.
    """

    def __init__(self, kind: type[Model], keywords: dict[str, Any], variables: Variables) -> None:
        self._nodes = variables
        self._names = {place: node.variable_name() for place, node in variables.items()}
        self._adopt(kind(**keywords))

    def _adopt(self, keyless: Model) -> None:
        self._keyless = keyless
        vars(self).update({name: getattr(keyless, name) for name in ModelOptions.model_fields})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._keyless, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
            return
        setattr(keyless := copy.copy(self._keyless), name, value)
        self._adopt(keyless)
        self._names = {place: variable for place, variable in self._names.items() if place[0] != name}

    def missing(self) -> list[tuple[str, ...]]:
        return [place for place, name in self._names.items() if not os.environ.get(name, "").strip()]

    def filled_in(self) -> Model:
        for place in self.missing():
            problem = f"the model {self.id!r} needs the environment variable {self._names[place]}, which is not set."
            raise self._nodes[place].error(problem)
        model = copy.copy(self._keyless)
        # In order of name, since an api_key that is set after an azure_ad_token replaces it.
        for (keyword, *header), name in sorted(self._names.items()):
            value = os.environ[name].strip()
            setattr(model, keyword, {**(getattr(model, keyword) or {}), header[0]: value} if header else value)
        return model

    def resolved(self) -> Any:
        return self.filled_in().resolved()

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        return await self.filled_in().respond(request, on_text)

    @property
    def endpoint(self) -> str:
        return self._keyless.endpoint

    def describe(self) -> dict[str, Json]:
        return self._keyless.describe()

    def listing(self) -> Listing | None:
        return self._keyless.listing()
