"""The conversation before a run, as it is read for that run."""

from pydantic import Field

from teamtape.schema.base import Record
from teamtape.schema.chat import Message

TurnKey = tuple[int, int]
"""A turn's number, and an index within that turn. History is in this order."""


class EarlierTurn(Record):
    key: TurnKey
    messages: tuple[Message, ...]
    inner: tuple[int, ...] = ()
    """The messages that are neither the user's words nor the answer."""
    summary: bool = False
    """It stands for every turn up to its key."""
    cut_chars: int = 0
    by: str | None = None
    """The member who gave the answer."""
    unchecked: int = 0
    """So many of the user's messages, the last ones, never reached their run's pre-hooks."""


class ContextLimit(Record):
    """What a server showed of a model's context, in estimated tokens."""

    model: str
    fits: int
    refused: int
    found_at: float


class History(Record):
    turns: tuple[EarlierTurn, ...] = ()
    limits: dict[str, ContextLimit] = Field(default_factory=dict)


NO_HISTORY = History()


def no_history() -> History:
    return NO_HISTORY  # As a plain default, pydantic would deep-copy it for every message.


class Shortening(Record):
    """How a request was made to fit, besides leaving out its oldest turns."""

    max_chars: int | None = None
    """For each tool result, and each text of an earlier turn."""
    dialogue_only: bool = False
    """Earlier turns go without their tool calls."""
