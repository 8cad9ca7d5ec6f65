"""What the engine needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from pydantic import ConfigDict, Field

from teamtape.schema.base import Json, Record, as_released
from teamtape.schema.chat import ModelReply, ModelRequest, Usage

OnText = Callable[[str], None]


class Listener:
    """The `on_text` that a run passes to a model. It also takes reasoning, for the adapters that stream that."""

    def __init__(self, on_text: OnText, on_reasoning: OnText) -> None:
        self._on_text, self.reasoning = on_text, on_reasoning

    def __call__(self, text: str) -> None:
        self._on_text(text)


class Listing(NamedTuple):
    model: str
    provider: str | None = None
    url: str | None = None

    @classmethod
    def of(cls, name: str) -> "Listing":
        """From "provider:model", or a model's id alone."""
        provider, colon, model = name.partition(":")
        return cls(model, provider) if colon else cls(name)


class Prices(Record):
    """What a million tokens cost, in the currency that `Limits.max_cost` uses."""

    model_config = ConfigDict(extra="forbid")

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)
    cached_input: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    cache_write: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For input that is written to the provider's cache. Like `cached_input`, it defaults to `input`."""

    def cost(self, usage: Usage) -> float:
        """The cost of this usage. Cache reads and writes cost the input price unless they have their own."""
        fresh_tokens = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        cached = usage.cached_tokens * (self.input if self.cached_input is None else self.cached_input)
        written = usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
        return (fresh_tokens * self.input + cached + written + usage.output_tokens * self.output) / 1e6

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "cache_write")


class Model(ABC):
    """The base class of model adapters.

    An adapter makes single attempts. The engine handles retries, fallbacks and budgets, so that it can count them.
    Models are pickled to reach the actors, so they must not hold a connection.
    """

    id: str
    prices: Prices | None = None
    retries: int = 3
    """Further attempts after a transient fault."""
    retry_delay: float = 0.5
    """Seconds before the first retry. It doubles with each, with jitter."""
    fallbacks: Sequence["Model"] = ()
    """Tried in order once this model has failed for good."""
    max_concurrency: int | None = None
    """The most requests that all actors together may have open at this model's endpoint."""
    max_output_tokens: int | None = None
    reads_pdf: bool = False
    """Whether `respond` takes a `File` among a message's parts. Text files reach every model as `Text`."""

    @abstractmethod
    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Make exactly one attempt, or raise `ModelError`. With `on_text`, pass it the text as it is written."""

    @property
    def endpoint(self) -> str:
        """Names the server, without secrets. Models with one endpoint share `max_concurrency`."""
        return self.id

    def describe(self) -> dict[str, Json]:
        """The settings that affect a reply, without secrets. They are stored, and decide whether it can be reused."""
        return {"type": type(self).__name__, "id": self.id}

    def routing(self) -> str:
        """Settings that may select the backend, such as a gateway's header. Not stored, but reuse needs a match."""
        return ""

    def listing(self) -> Listing | None:
        """This model's entry in the price table, used if it has no `prices`."""
        return None

    def resolved(self) -> Self:
        """This model with what it takes from the environment filled in, since actors do not see the driver's.

        Raises `ConfigurationError` if something is missing.
        """
        return self

    def secrets(self) -> tuple[str, ...]:
        """Strings that must never be stored or shown."""
        return ()

    def warm_up(self) -> None:  # noqa: B027
        """Do slow imports ahead of the first call. Runs in a thread."""

    @classmethod  # noqa: B027
    async def close_connections(cls) -> None:
        """Close whatever models of this class opened on the running event loop."""
