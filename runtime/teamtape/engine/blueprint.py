"""A team, agent or function as its host needs it. Members have blueprints of their own."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from teamtape.engine.platform import Platform
from teamtape.models.base import Model
from teamtape.protocols.interface import Roster
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Window
from teamtape.schema.errors import ConfigurationError, TeamtapeError
from teamtape.schema.limits import Limits
from teamtape.schema.mail import Seat, Work
from teamtape.tools import Tool

Hook = Callable[..., Any]

_SHELVED = 256


@dataclass(kw_only=True, repr=False)
class Blueprint:
    name: str
    definition: str
    function: Callable[..., Any] | None = None
    protocol: Any = None
    roster: Roster = field(default_factory=lambda: Roster(members=()))
    model: Model | None = None
    spare_models: dict[str, Model] = field(default_factory=dict)
    """The models that the protocol may name in an ask, by label."""
    tools: dict[str, Tool] = field(default_factory=dict)
    output_schema: type[BaseModel] | None = None
    pre_hooks: tuple[Hook, ...] = ()
    post_hooks: tuple[Hook, ...] = ()
    tool_hooks: tuple[Hook, ...] = ()
    dependencies: dict[str, Any] = field(default_factory=dict)
    session_state: dict[str, Json] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    window: Window | None = None
    summary_instructions: str | None = None
    retry_unknown: bool = False
    secrets: tuple[str, ...] = ()


@dataclass(repr=False)
class Parcel:
    """A value that is packed for one call, such as its dependencies or its model."""

    value: Any


def model_label(model: Model) -> str:
    return f"{model.id}#{digest(model.describe(), model.endpoint)[:8]}"


def with_fallbacks(model: Model) -> list[Model]:
    return [model, *(each for fallback in model.fallbacks for each in with_fallbacks(fallback))]


class Shelf:
    """The parcels that a host has been sent. A sender offers a key, and the parcel only if that is unknown."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._packed: OrderedDict[str, str] = OrderedDict()
        self._opening: dict[str, asyncio.Future[Blueprint]] = {}
        # Inline, a blueprint is the driver's own, and must go when its team does.
        is_inline = getattr(platform, "shares_memory", False)
        self._opened: MutableMapping[str, Blueprint] = weakref.WeakValueDictionary() if is_inline else {}

    def parcels_for(self, work: Work) -> dict[str, str] | None:
        """Those of the seat and all below it, for the run to hold on to, or None if one is missing."""
        self._packed.update(work.parcels)
        keys = work.seat.all_keys()
        if not keys <= self._packed.keys():
            return None
        for key in keys:
            self._packed.move_to_end(key)
        parcels = {key: self._packed[key] for key in keys}
        while len(self._packed) > max(_SHELVED, len(keys)):
            self._opened.pop(self._packed.popitem(last=False)[0], None)
        return parcels

    def discard(self, is_dead: Callable[[str], bool]) -> None:
        """Drop the parcels whose packed text passes this test."""
        for key in [key for key, packed in self._packed.items() if is_dead(packed)]:
            del self._packed[key]
            self._opened.pop(key, None)

    def ready(self, seat: Seat) -> Blueprint | None:
        return self._opened.get(seat.key)

    async def open(self, seat: Seat, parcels: Mapping[str, str]) -> Blueprint:
        if (opening := self._opening.get(key := seat.key)) is None:
            opening = self._opening[key] = asyncio.ensure_future(self._open(parcels[key]))
            opening.add_done_callback(lambda _: self._shelve(key))
        return await asyncio.shield(opening)

    def _shelve(self, key: str) -> None:
        opening = self._opening.pop(key)
        if not opening.cancelled() and not opening.exception() and key in self._packed:
            self._opened[key] = opening.result()

    async def _open(self, packed: str) -> Blueprint:
        blueprint: Blueprint = await self.unpack(packed)
        for model in with_fallbacks(blueprint.model) if blueprint.model else ():
            await self._platform.offload(model.warm_up)
        return blueprint

    async def unpack(self, packed: str) -> Any:
        try:
            return await self._platform.offload(self._platform.unpack, packed)  # It may import the user's modules.
        except TeamtapeError:
            raise
        except Exception as error:
            raise ConfigurationError(
                f"The team's code cannot be loaded in its actor ({type(error).__name__}: {error}). "
                "Everything that its tools import must be installed on every node."
            ) from None
