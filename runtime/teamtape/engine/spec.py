"""A team, agent or function as its actor needs it. Members have specs of their own."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from teamtape.core.structured import OutputSchema
from teamtape.engine.platform import PlacementRequest, Platform
from teamtape.models.base import Model
from teamtape.protocols.interface import Roster
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import Window
from teamtape.schema.errors import ConfigurationError, PayloadMissing, TeamtapeError, check_count, check_type
from teamtape.schema.history import ContextLimit
from teamtape.schema.limits import Limits
from teamtape.schema.messages import Placement, Task
from teamtape.tools import Tool

Hook = Callable[..., Any]

_MOST_CACHED = 256
_MOST_CACHED_CHARS = 32_000_000


@dataclass(frozen=True)
class Compaction:
    """Summarise the older part of any request whose estimated size would exceed `max_tokens`."""

    max_tokens: int
    model: Model | None = None
    """The summariser. Without one, the model that the request is for."""
    instructions: str | None = None
    """The summariser's system prompt, in place of the usual one."""

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)
        check_type("model", self.model, Model, "a model, such as OpenAIChat(id=...)")
        check_type("instructions", self.instructions, str, "text")


@dataclass(kw_only=True, repr=False)
class Spec:
    name: str
    definition: str
    function: Callable[..., Any] | None = None
    protocol: Any = None
    roster: Roster = field(default_factory=lambda: Roster(members=()))
    model: Model | None = None
    spare_models: dict[str, Model] = field(default_factory=dict)
    """The models that the protocol may name in an ask, by label."""
    tools: dict[str, Tool] = field(default_factory=dict)
    names_by_id: dict[str, str] = field(default_factory=dict)
    input_schema: OutputSchema | None = None
    """Its own, or for a function, that of the nearest team above it that has one."""
    output_schema: OutputSchema | None = None
    """Both are built in the driver, the only place where the annotations of a script's own classes can be read."""
    pre_hooks: tuple[Hook, ...] = ()
    post_hooks: tuple[Hook, ...] = ()
    tool_hooks: tuple[Hook, ...] = ()
    dependencies: dict[str, Any] = field(default_factory=dict)
    session_state: dict[str, Json] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    window: Window | None = None
    compaction: Compaction | None = None
    members_model: Model | None = None
    """A member's, with which a team that has none compacts."""
    context_limits: dict[str, ContextLimit] = field(default_factory=dict)
    """Those that its runs in this actor have found."""
    instructions: tuple[Hook, ...] = ()
    """Functions whose text is added to the system prompt, once a run."""
    instructions_source: str = ""
    summary_instructions: str | None = None
    retry_unknown: bool = False
    secrets: tuple[str, ...] = ()

    def member_limits(self) -> dict[str, float | None]:
        """A member spends from its team, so only the limits that it spells out bind it further. Rounds are its own."""
        return self.limits.chosen() | ({"max_rounds": self.limits.max_rounds} if self.roster.members else {})


@dataclass(eq=False, repr=False)
class SpecTree:
    """A spec, where it wants to run, and the same for its members."""

    spec: Spec
    placement_request: PlacementRequest
    members: dict[str, "SpecTree"] = field(default_factory=dict)
    placed: "weakref.WeakKeyDictionary[Any, Any]" = field(default_factory=weakref.WeakKeyDictionary)
    """What each client made of it. That holds the user's objects, which may hold their team, so it must go with it."""

    def walk(self) -> Iterator["SpecTree"]:
        yield self
        for member in self.members.values():
            yield from member.walk()


@dataclass(repr=False)
class Payload:
    """A value that is packed for one call, such as its dependencies or its model."""

    value: Any


def model_label(model: Model) -> str:
    return f"{model.id}#{digest(model.describe(), model.endpoint)[:8]}"


def with_fallbacks(model: Model) -> list[Model]:
    return [model, *(each for fallback in model.fallbacks for each in with_fallbacks(fallback))]


class PayloadCache:
    """The payloads that an actor has been sent. A message carries a hash, and the payload only if that is unknown."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._packed: OrderedDict[str, str] = OrderedDict()
        self._opening: dict[str, asyncio.Future[Spec]] = {}
        # Inline, a spec is the driver's own, and must go when its team does.
        is_inline = getattr(platform, "shares_memory", False)
        self._opened: MutableMapping[str, Spec] = weakref.WeakValueDictionary() if is_inline else {}

    def payloads_for(self, task: Task) -> dict[str, str]:
        """Those of the task and its members, for the run to hold on to. Raises `PayloadMissing`."""
        self._packed.update(task.payloads)
        keys = task.placement.all_keys()
        if not keys <= self._packed.keys():
            raise PayloadMissing
        for key in keys:
            self._packed.move_to_end(key)
        payloads = {key: self._packed[key] for key in keys}
        while task.payloads and len(self._packed) > len(keys) and self._is_full():
            self._opened.pop(self._packed.popitem(last=False)[0], None)
        return payloads

    def _is_full(self) -> bool:
        return len(self._packed) > _MOST_CACHED or sum(map(len, self._packed.values())) > _MOST_CACHED_CHARS

    def discard(self, is_dead: Callable[[str], bool]) -> None:
        """Drop the payloads whose packed text passes this test."""
        for key in [key for key, packed in self._packed.items() if is_dead(packed)]:
            del self._packed[key]
            self._opened.pop(key, None)

    def ready(self, placement: Placement) -> Spec | None:
        return self._opened.get(placement.key)

    async def open(self, placement: Placement, payloads: Mapping[str, str]) -> Spec:
        if (opening := self._opening.get(key := placement.key)) is None:
            opening = self._opening[key] = asyncio.ensure_future(self._open(payloads[key]))
            opening.add_done_callback(lambda _: self._keep(key))
        return await asyncio.shield(opening)

    def _keep(self, key: str) -> None:
        opening = self._opening.pop(key)
        if not opening.cancelled() and not opening.exception() and key in self._packed:
            self._opened[key] = opening.result()

    async def _open(self, packed: str) -> Spec:
        spec: Spec = await self.unpack(packed)
        for model in with_fallbacks(spec.model) if spec.model else ():
            await self._platform.offload(model.warm_up)
        return spec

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
