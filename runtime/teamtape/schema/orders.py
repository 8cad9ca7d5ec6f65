"""What a caller can ask of a session."""

from typing import Annotated, Literal

from pydantic import Field

from teamtape.schema.base import Json, Record
from teamtape.schema.chat import Image
from teamtape.schema.events import Resolution
from teamtape.schema.limits import Caps


class BaseOrder(Record):
    run_id: str
    session_id: str
    user_id: str | None = None
    limits: dict[str, float | None] = Field(default_factory=dict)
    """These only tighten."""
    permissions: tuple[str, ...] | None = None
    dependencies: tuple[str, ...] = ()
    """The names of those that the call gives."""
    batch: str | None = None
    batch_limits: Caps = Field(default_factory=dict)


class Start(BaseOrder):
    order: Literal["start"]
    input: Json
    images: tuple[Image, ...] = ()
    state: dict[str, Json] = Field(default_factory=dict)
    metadata: dict[str, Json] = Field(default_factory=dict)
    protocol: str | None = None
    reuse: str | None = None
    """A run whose results this one may take, wherever definition and content are the same."""
    force: tuple[str, ...] = ()
    """Members that run again all the same."""


class GoOn(BaseOrder):
    order: Literal["go_on"]
    resolutions: dict[str, Resolution] = Field(default_factory=dict)
    extend_limits: dict[str, float | None] = Field(default_factory=dict)
    model: str | None = None
    join: bool = False
    """Wait for the run, and take it over if its owner is gone, but do not restart one that has ended."""
    unless_alive: bool = False
    """Leave the run alone once its owner is seen to renew its lease."""


class Branch(BaseOrder):
    """Fork `source` into `run_id`."""

    order: Literal["branch"]
    source: str
    at: Literal["regenerate", "rerun", "last_user", "end"] | int
    steering: str | None = None
    follow_up: tuple[Json] | None = None
    model: str | None = None
    rerun: tuple[str, ...] = ()
    outputs: dict[str, Json] = Field(default_factory=dict)
    replace: bool = True


Order = Annotated[Start | GoOn | Branch, Field(discriminator="order")]
