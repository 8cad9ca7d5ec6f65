"""Group commit: all the requests that queue up during one transaction go into the next."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from teamtape.core.ids import split_id
from teamtape.engine.keeper import appends, sessions
from teamtape.engine.keeper.opening import Opening
from teamtape.schema import mail
from teamtape.schema.base import Record
from teamtape.schema.errors import RunNotFoundError, SessionNotFoundError, StorageError
from teamtape.schema.location import Location
from teamtape.schema.mail import KeeperRequest
from teamtape.stores.connect import Connect, connect, patiently
from teamtape.stores.sql import Connection, Unavailable
from teamtape.stores.sqlite import SqliteConnection
from teamtape.stores.tapes import Tapes
from teamtape.stores.texts import TextCache

_MAX_GROUP = 500
_IDLE_SECONDS = 30


@dataclass(slots=True)
class _Queued:
    request: KeeperRequest
    reply: "asyncio.Future[Record]"


async def _connect(location: Location, write: bool) -> Connection | None:
    connection = await connect(location, write)
    if isinstance(connection, SqliteConnection):
        await connection.go_direct()
    return connection


class Keeper:
    """It remembers nothing between transactions, so any number of keepers may share a database."""

    def __init__(
        self, location: Location, connector: Connect = _connect, clock: Callable[[], float] = time.time
    ) -> None:
        self._location, self._connect, self._clock = location, connector, clock
        self._connection: Connection | None = None
        self._texts = TextCache()
        self._queue: list[_Queued] = []
        self._wake = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None
        self._closing = False

    @property
    def idle(self) -> bool:
        return self._worker is None or self._worker.done()

    async def handle(self, request: KeeperRequest) -> Record:
        """Returns once the request's effect is durable."""
        queued = _Queued(request, asyncio.Future())
        self._queue.append(queued)
        self._wake.set()
        if self.idle:
            self._worker = asyncio.create_task(self._work())
        return await queued.reply

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._worker:
            await self._worker
        self._closing = False

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._queue:
                while self._queue:
                    group, self._queue = self._queue[:_MAX_GROUP], self._queue[_MAX_GROUP:]
                    await self._serve(group)
                self._wake.clear()
                if not self._closing:
                    timer = loop.call_later(_IDLE_SECONDS, self._wake.set)
                    await self._wake.wait()
                    timer.cancel()
                if not self._queue:
                    await self._disconnect()
        finally:
            await self._disconnect()

    async def _serve(self, group: list[_Queued]) -> None:
        replies: list[Record | Exception]
        try:
            replies = await patiently(self._location, lambda: self._transact([each.request for each in group]))
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Unavailable):
                for queued in group:  # One of them may be at fault, and must not take the others with it.
                    await self._serve([queued])
                return
            replies = [StorageError(str(error)) if isinstance(error, Unavailable) else error] * len(group)
        for queued, reply in zip(group, replies, strict=True):
            if queued.reply.done():
                continue
            if isinstance(reply, Exception):
                queued.reply.set_exception(reply)
            else:
                queued.reply.set_result(reply)

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def _transact(self, requests: list[KeeperRequest]) -> list[Record | Exception]:
        if self._connection and not self._connection.is_current():
            await self._disconnect()
        connection = self._connection = self._connection or await self._connect(self._location, True)
        assert connection is not None
        session_ids = {request.session_id for request in requests if request.session_id}
        run_ids = {split_id(run_id)[0] for request in requests if (run_id := _run_id(request))}
        try:
            await connection.begin(write=True, locks=_locks(requests))
            tapes = Tapes(connection, self._texts)
            await tapes.prefetch(session_ids, run_ids)
            replies = await self._apply_all(tapes, requests, round(self._clock(), 4))
            await tapes.flush()
            await connection.commit()
        except Exception:
            await self._disconnect()
            raise
        return replies

    async def _apply_all(self, tapes: Tapes, requests: list[KeeperRequest], now: float) -> list[Record | Exception]:
        replies: list[Record | Exception] = []
        ended = {}
        for request in requests:
            writes = tapes.writes
            try:
                if isinstance(request, mail.Append):
                    reply, has_ended = await appends.append(tapes, request, now)
                    if has_ended:
                        ended[len(replies)] = await appends.owned_rows(tapes, request.session_id, request.run_id)
                    replies.append(reply)
                else:
                    replies.append(await _apply(tapes, request, now))
            except (RunNotFoundError, SessionNotFoundError, ValueError) as refusal:
                if tapes.writes != writes:
                    raise
                replies.append(refusal)
        # The finished runs of a whole group are read back with one statement.
        for index, bundle in zip(ended, await tapes.bundles(list(ended.values())) if ended else (), strict=True):
            replies[index] = mail.Appended(bundle=bundle)
        return replies


async def _apply(tapes: Tapes, request: KeeperRequest, now: float) -> Record:
    match request:
        case mail.Open():
            return await Opening(tapes, request, now).answer()
        case mail.Claim():
            return await appends.claim(tapes, request)
        case mail.Renew():
            return await sessions.renew(tapes, request, now)
        case mail.Read():
            return await sessions.read(tapes, request)
        case mail.Recall():
            return await sessions.recall(tapes, request)
        case mail.Cancel():
            return await sessions.cancel(tapes, request, now)
        case mail.Select():
            return await sessions.select(tapes, request, now)
        case mail.ForkSession():
            return await sessions.fork_session(tapes, request, now)
    raise TypeError(f"The session actor does not take {type(request).__name__}.")


def _run_id(request: KeeperRequest) -> str | None:
    return request.order.run_id if isinstance(request, mail.Open) else getattr(request, "run_id", None)


def _locks(requests: list[KeeperRequest]) -> set[str]:
    """What these requests read and then write. A database with one writer at a time ignores this."""
    names = {f"session {request.session_id}" for request in requests if request.session_id}
    for request in requests:
        if isinstance(request, mail.Open):
            names.add(f"run {request.order.run_id}")
        elif isinstance(request, mail.ForkSession):
            names.add(f"session {request.new_session_id}")
        elif isinstance(request, mail.Append) and request.batch:
            names.add(f"batch {request.batch}")
    return names
