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
from teamtape.stores.sqlite_files import replaced_error
from teamtape.stores.tapes import Tapes
from teamtape.stores.texts import TextCache

_MAX_GROUP = 500
_IDLE_SECONDS = 30
_FILE_CHECK_SECONDS = 0.05
# Only runs that are under way send these.
_FROM_RUNS = (mail.Append, mail.Claim, mail.Recall, mail.Renew)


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
        self._file_replaced = False
        self._active_runs: set[str] = set()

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
        try:
            while self._queue:
                while self._queue:
                    group, self._queue = self._queue[:_MAX_GROUP], self._queue[_MAX_GROUP:]
                    await self._serve(group)
                await self._rest()
                if not self._queue:
                    await self._disconnect()
        finally:
            await self._disconnect()

    async def _rest(self) -> None:
        """Wait for requests. Meanwhile a SQLite file is kept whole, and let go as soon as it is replaced."""
        loop, connection = asyncio.get_running_loop(), self._connection
        file = connection if isinstance(connection, SqliteConnection) else None
        for _ in range(round(_IDLE_SECONDS / _FILE_CHECK_SECONDS) if file else 1):
            if self._queue or self._closing or (file and not file.is_current()):
                return
            self._wake.clear()
            timer = loop.call_later(_FILE_CHECK_SECONDS if file else _IDLE_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            if file and not self._queue:
                self._active_runs.clear()
                await file.empty_log()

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
        if isinstance(self._connection, SqliteConnection) and self._is_last(group, replies):
            await self._connection.empty_log()  # Whoever gets this reply may copy or move the file at once.
        for queued, reply in zip(group, replies, strict=True):
            if queued.reply.done():
                continue
            if isinstance(reply, Exception):
                queued.reply.set_exception(reply)
            else:
                queued.reply.set_result(reply)

    def _is_last(self, group: list[_Queued], replies: list[Record | Exception]) -> bool:
        """Whether no more writes are expected soon. A wrong guess costs only time."""
        for queued, reply in zip(group, replies, strict=True):
            run_id = split_id(_run_id(queued.request) or "")[0]
            started = isinstance(reply, mail.Opened) and reply.epoch is not None
            if started or (isinstance(reply, mail.Appended) and not (reply.bundle or reply.fenced)):
                self._active_runs.add(run_id)
            elif isinstance(queued.request, mail.Append | mail.Cancel):
                self._active_runs.discard(run_id)
        return not self._active_runs and not self._queue

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if isinstance(connection, SqliteConnection) and connection.is_replaced():
            self._file_replaced = True
        if connection:
            await connection.close()

    async def _transact(self, requests: list[KeeperRequest]) -> list[Record | Exception]:
        if self._connection and not self._connection.is_current():
            await self._disconnect()
        if self._file_replaced:
            if any(isinstance(request, _FROM_RUNS) for request in requests):
                raise replaced_error(self._location.target)
            self._file_replaced = False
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
