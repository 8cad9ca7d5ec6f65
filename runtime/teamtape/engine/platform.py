"""What the engine needs from the place where its actors live."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from teamtape.mail.sender import Transport
from teamtape.schema.messages import Role

T = TypeVar("T")


class Packed(str):
    """What `pack` returns where actors get copies, which can go out of date."""

    is_stale: Callable[[], bool]


class Platform(Transport, Protocol):
    def pack(self, value: object) -> str:
        """Make the user's objects fit to be mailed. The caller keeps `value` alive while the text is in use."""

    def unpack(self, text: str) -> Any: ...

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something slow without holding up the event loop."""

    async def spawn(self, role: Role, like: tuple[str, str] | None = None) -> str:
        """Start one more actor, for a task that must not share its process.

        `like` is the address and the packed `PlacementRequest` of an actor whose Ray options it is to have.
        """

    async def retire(self, address: str) -> None: ...


@dataclass(frozen=True)
class PlacementRequest:
    """What an actor is wanted for. Equal requests get the same actors."""

    role: Role
    name: str = ""
    local: bool = False
    """It must be on the driver's machine."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """A member's own Ray options, and its `replicas`."""
    uses_sdk: bool = False
    """Its model needs the openai SDK, which a new actor imports while it waits for its first task."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `connect`."""

    address: str | None = None
    inline: bool = False
    detached: bool = False
    namespace: str | None = None
    replicas: int | None = None
    wait_for_nodes: bool = False
    unix_socket: bool = True
    max_stall_seconds: float | None = 4
    max_member_actors: int = 8
    max_in_flight: int = 10_000
    max_queued: int = 100_000


class Runtime(Platform, Protocol):
    """A platform as its driver sees it."""

    generation: int
    """Rises when `place` would give other addresses than before."""

    async def place(self, placement_request: PlacementRequest) -> tuple[str, ...]:
        """The addresses that serve the request, started if need be. It does not wait until they are up."""

    def addresses(self) -> list[str]:
        """The actors that end with this runtime."""

    async def processes(self) -> dict[str, int]:
        """Each actor's process id, on its own machine."""

    def is_alive(self) -> bool:
        """False if the user has shut Ray down."""

    async def close(self) -> None: ...

    def shut_down(self) -> None:
        """The part of closing that blocks."""
