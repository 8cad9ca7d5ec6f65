"""What the engine needs from the place where its actors live."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")
Role = Literal["session", "team", "member"]


class Unreachable(Exception):
    """The actor did not answer. It may be starting, or starting again."""


class Packed(str):
    """What `pack` returns where actors get copies, which can go out of date."""

    is_stale: Callable[[], bool]


class Platform(Protocol):
    def exchange(self, address: str, sender: str, token: str, number: int, batch: str) -> Awaitable[tuple[str, str]]:
        """Call `Mailroom.exchange` in the actor at this address. The result may raise `Unreachable`."""

    def pack(self, value: object) -> str:
        """Make the user's objects fit to be mailed. The caller keeps `value` alive while the text is in use."""

    def unpack(self, text: str) -> Any: ...

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something slow without holding up the event loop."""

    async def spawn(self) -> str:
        """Start one more host, for work that must not share its process."""

    async def spawn_like(self, address: str, options: str) -> str:
        """The same, for work whose host at `address` was started with these packed Ray options."""

    async def retire(self, address: str) -> None: ...


@dataclass(frozen=True)
class Wish:
    """What an actor is wanted for. Equal wishes get the same actors."""

    role: Role
    name: str = ""
    local: bool = False
    """It must be on the driver's machine."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """A member's own Ray options, and its `replicas`."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `connect`."""

    address: str | None = None
    inline: bool = False
    detached: bool = False
    namespace: str | None = None
    replicas: int | None = None
    wait_for_nodes: bool = False
    max_member_actors: int = 8
    max_in_flight: int = 10_000
    max_queued: int = 100_000


class Runtime(Platform, Protocol):
    """A platform as its driver sees it."""

    async def place(self, wish: Wish) -> tuple[str, ...]:
        """The addresses that serve the wish, started if need be. It does not wait until they are up."""

    def addresses(self) -> list[str]:
        """The actors that end with this runtime."""

    async def processes(self) -> dict[str, int]:
        """Each actor's process id, on its own machine."""

    def is_alive(self) -> bool:
        """False if the user has shut Ray down."""

    async def close(self) -> None: ...

    def shut_down(self) -> None:
        """The part of closing that blocks."""
