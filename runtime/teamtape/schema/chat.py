"""What is said to a model, and what it says back, whoever serves it."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from teamtape.schema.base import Json, Record, as_released
from teamtape.schema.files import File

Role = Literal["system", "user", "assistant", "tool"]


class Text(Record):
    """A text part of a message."""

    text: str


class Image(Record):
    """A picture for a model to look at. `url` is an http(s) address or a `data:` URL."""

    url: str
    detail: Literal["auto", "low", "high"] = "auto"


Part = Annotated[Text | Image | File, Field(union_mode="left_to_right")]


def content_of(part: Part) -> Json:
    """What tells one part from another, for digests."""
    return part.text if isinstance(part, Text) else part.url if isinstance(part, Image) else (part.name, part.data)


class ToolCall(Record):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: str
    """The model's own text, which need not be valid JSON."""
    provider_data: dict[str, Json] | None = None


class Message(Record):
    """One immutable chat message. Its `parts` are text, images and files."""

    role: Role
    parts: tuple[Part, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    provider_data: dict[str, Json] | None = None
    """Whatever the server wants back with this turn, such as reasoning. Only its model's adapter reads it."""
    reasoning: str | None = None
    """What the model showed of its thinking, in a field or between think tags. It is no part of `content`."""

    if not TYPE_CHECKING:

        def __init__(self, /, content: str | None = None, **fields: Any) -> None:
            if content is not None:
                fields["parts"] = (Text(text=content), *fields.get("parts", ()))
            super().__init__(**fields)

        __init__.__pydantic_base_init__ = True  # So that reading a stored message does not come through here.

    @classmethod
    def of(cls, role: Role, text: str, tool_call_id: str | None = None) -> "Message":
        """Make a message that holds only text."""
        return cls(role=role, parts=(Text(text=text),), tool_call_id=tool_call_id)

    @property
    def content(self) -> str | None:
        """The text parts joined, or None if there are none."""
        texts = [part.text for part in self.parts if isinstance(part, Text)]
        return "".join(texts) if texts else None

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "reasoning")


class ToolSpec(Record):
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Json] = Field(default_factory=lambda: {"type": "object", "properties": {}})


class Usage(Record):
    """The tokens that one model call used."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """How many of the input tokens came from the provider's cache."""
    cache_write_tokens: int = 0
    """How many of the input tokens were written to that cache."""
    reasoning_tokens: int = 0
    """How many of the output tokens were thinking."""
    estimated: bool = False

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "cache_write_tokens", "reasoning_tokens")


class ModelRequest(Record):
    """What a model is sent: messages, tools and an optional output schema."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "none"] = "auto"
    output_schema: dict[str, Json] | None = None
    """The JSON Schema that a reply without tool calls should follow."""
    needs_schema: bool = False
    """The model is done with tools, and has missed the output schema. Enforcing that now matters more than they do."""


class ModelReply(Record):
    """What a model returns: a message, why it ended, and the tokens used."""

    message: Message
    finish: Literal["stop", "length", "content_filter", "refusal"] = "stop"
    """`stop` is a whole reply, with or without tool calls."""
    usage: Usage | None = None
    """None if the server reported none."""


History = tuple[tuple[Message, ...], ...]
"""A released name. Runs use `schema.history.History`."""


class Window(Record):
    """How much history a run is shown."""

    runs: int | None = None
    tokens: int | None = None
    summaries: bool = False
    """Whether a summary that an earlier run made stands in for the turns that it covers."""
