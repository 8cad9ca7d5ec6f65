"""The driver's side: it places a team on actors, sends orders and waits."""

import asyncio
import logging
import secrets
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from teamtape.engine.blueprint import Blueprint, Parcel
from teamtape.engine.dispatch import HERE, Dispatcher, Lethal, pick
from teamtape.engine.platform import Packed, Runtime, Settings, Wish
from teamtape.engine.post import OnNote, Post
from teamtape.models.base import Model
from teamtape.schema.base import digest
from teamtape.schema.codec import Bundle
from teamtape.schema.errors import ConfigurationError, OverloadedError, TeamtapeError
from teamtape.schema.location import Location
from teamtape.schema.mail import Cancel, Close, Done, Drive, KeeperRequest, Scope, Seat, Stop
from teamtape.schema.orders import Order

logger = logging.getLogger("teamtape")

_STOP_SECONDS = 4
_CLOSE_SECONDS = 12


@dataclass(eq=False, repr=False)
class Lineup:
    """A blueprint, where it wants to run, and the same for its members."""

    blueprint: Blueprint
    wish: Wish
    members: dict[str, "Lineup"] = field(default_factory=dict)
    seated: "weakref.WeakKeyDictionary[Client, dict[object, _Seated]]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Kept here and not in the client, since it holds the user's objects, which may hold their team."""


@dataclass(repr=False)
class _Seated:
    """A lineup as it was packed and placed."""

    seat: Seat = field(init=False)
    parcels: dict[str, str] = field(default_factory=dict)
    values: list[object] = field(default_factory=list)
    warned: bool = False

    def add(self, runtime: Runtime, value: object) -> str:
        packed = runtime.pack(value)
        self.values.append(value)
        self.parcels.setdefault(key := digest(packed), packed)
        return key

    def is_stale(self) -> bool:
        return any(isinstance(packed, Packed) and packed.is_stale() for packed in self.parcels.values())


@dataclass(kw_only=True, repr=False)
class Call:
    """An order, and all that travels with it but is never stored."""

    lineup: Lineup
    db: Location
    order: Order
    command: str = field(default_factory=lambda: secrets.token_hex(6))
    dependencies: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None
    only: frozenset[str] | None = None
    """The members that may be needed, if not all. No actor is started for the others."""
    stream: bool = False
    acknowledge: bool = False
    cancel_if_left: bool = True
    """Whether a caller who stops waiting cancels the run, or leaves it to be resumed."""
    on_note: OnNote = lambda note: None


class Client:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime, self.settings = runtime, settings
        self.post = Post(runtime)
        self._dispatcher = Dispatcher(runtime, self.post)
        self._places = asyncio.Semaphore(settings.max_in_flight)
        self._keeper_addresses: set[str] = set()
        self.calls = 0

    async def carry_out(self, call: Call) -> Bundle | None:
        """The run's tape once it has ended, or None if it was left to a living owner."""
        async with self._admitted():
            # Held here until the call ends, since an inline runtime packs by reference.
            dependencies, model = Parcel(dict(call.dependencies)), Parcel(call.model)
            keepers = await self._keepers(call.db)
            seated = await self._seat(call.lineup, call.only)
            order = call.order
            scope = Scope(
                keeper=pick(keepers, order.session_id),
                gate=keepers[0],
                db=call.db,
                session_id=order.session_id,
                dependencies=self.runtime.pack(dependencies) if call.dependencies else None,
                stream=call.stream,
            )
            drive = Drive(
                scope=scope,
                seat=seated.seat,
                model=self.runtime.pack(model) if call.model else None,
                command=call.command,
                order=order,
                acknowledge=call.acknowledge,
            )
            return (await self._send(call, drive, seated.parcels)).bundle

    async def _send(self, call: Call, drive: Drive, parcels: dict[str, str]) -> Done:
        order, address = drive.order, pick(drive.seat.hosts, drive.order.run_id)
        try:
            done: Done = await self._dispatcher.send(address, drive, parcels, call.on_note)
        except Lethal as lethal:
            done = await self.ask(
                Cancel(db=call.db, session_id=order.session_id, run_id=order.run_id, error=str(lethal))
            )
        except asyncio.CancelledError:
            stop = Stop(scope=drive.scope, command=drive.command, order=order, cancel=call.cancel_if_left)
            with suppress(TeamtapeError, TimeoutError):
                await asyncio.wait_for(self.post.request(address, stop), _STOP_SECONDS)
            raise
        return done

    async def ask(self, request: KeeperRequest) -> Any:
        return await self.post.request(pick(await self._keepers(request.db), request.session_id), request)

    async def _keepers(self, db: Location) -> tuple[str, ...]:
        keepers = await self.runtime.place(Wish("session", local=db.kind == "sqlite"))
        self._keeper_addresses.update(keepers)
        return keepers

    @asynccontextmanager
    async def _admitted(self) -> AsyncIterator[None]:
        if self.calls >= self.settings.max_in_flight + self.settings.max_queued:
            raise OverloadedError(
                f"{self.settings.max_in_flight:,} runs are in flight and {self.settings.max_queued:,} are waiting. "
                "Try again later, or raise max_in_flight or max_queued in connect()."
            )
        self.calls += 1
        try:
            async with self._places:
                yield
        finally:
            self.calls -= 1

    async def _seat(self, lineup: Lineup, only: frozenset[str] | None) -> _Seated:
        known = lineup.seated.setdefault(self, {})
        if (earlier := known.get(only)) and not earlier.is_stale():
            return earlier
        seated = _Seated()
        # An agent that runs alone and has no wishes of its own needs no actor of its own.
        wish = lineup.wish if lineup.wish.options else Wish("team")
        try:
            seated.seat = await self._place(lineup, await self.runtime.place(wish), seated, only)
        except ConfigurationError as error:
            if earlier is None:
                raise
            # Such as a toolkit that was called in the driver, and now holds a connection.
            if not earlier.warned:
                logger.warning("%s has changed, but runs as it was before. %s", lineup.blueprint.name, error)
            earlier.warned = True
            return earlier
        known[only] = seated
        return seated

    async def _place(
        self, lineup: Lineup, hosts: tuple[str, ...], seated: _Seated, only: frozenset[str] | None = None
    ) -> Seat:
        key = seated.add(self.runtime, lineup.blueprint)
        spare = lineup.blueprint.spare_models.items()
        models = {label: seated.add(self.runtime, Parcel(model)) for label, model in spare}
        options = seated.add(self.runtime, Parcel(lineup.wish)) if lineup.wish.options else None
        members = {}
        for name, member in lineup.members.items():
            if only is None or name in only:
                nested = member.wish.role == "team" and not member.wish.options
                members[name] = await self._place(
                    member, (HERE,) if nested else await self.runtime.place(member.wish), seated
                )
        return Seat(key=key, hosts=hosts, members=members, models=models, options=options)

    async def close(self) -> None:
        """The session actors go last, since the others have last words for the tape."""
        addresses = set(self.runtime.addresses())
        for group in (addresses - self._keeper_addresses, addresses & self._keeper_addresses):
            closing = [self.post.request(address, Close(), resend=False) for address in group]
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _CLOSE_SECONDS)
        self.post.close()
        await self.runtime.close()
