"""Group commit: all the requests that queue up during one transaction go into the next."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from teamtape.core.ids import split_id
from teamtape.schema import messages
from teamtape.schema.base import Record
from teamtape.schema.codec import Location
from teamtape.schema.errors import (
    OverloadedError,
    RunNotFoundError,
    SessionBusyError,
    SessionNotFoundError,
    StorageError,
)
from teamtape.schema.messages import R, SessionRequest
from teamtape.session.appends import owned_rows
from teamtape.session.grants import prefetch_replies
from teamtape.stores.connect import Connect, connect, with_retries
from teamtape.stores.sql import Connection, Unavailable
from teamtape.stores.sqlite_files import replaced_error
from teamtape.stores.tapes import Tapes
from teamtape.stores.texts import TextCache

M = TypeVar("M", bound=SessionRequest[Any])

_MAX_GROUP = 500
_IDLE_SECONDS = 30
# Only runs that are under way send these.
_FROM_RUNS = (
    messages.Append,
    messages.Claim,
    messages.ReadHistory,
    messages.ReadResult,
    messages.Renew,
    messages.Publish,
)


@dataclass(slots=True)
class _Queued:
    request: SessionRequest[Any]
    apply: Callable[[Tapes, Any, float], Awaitable[Record]]
    reply: "asyncio.Future[Any]"
    at: float


class GroupCommit:
    """It remembers nothing between transactions, so any number of session actors may share a database."""

    def __init__(
        self, location: Location, connector: Connect = connect, clock: Callable[[], float] = time.time
    ) -> None:
        self._location, self._connect, self._clock = location, connector, clock
        self._connection: Connection | None = None
        self._texts = TextCache()
        self._queue: list[_Queued] = []
        self._wake = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None
        self._committed_at = 0.0
        self._closing = False
        self._file_replaced = False
        self._active_runs: set[str] = set()

    @property
    def idle(self) -> bool:
        return self._worker is None or self._worker.done()

    async def commit(self, request: M, apply: Callable[[Tapes, M, float], Awaitable[R]]) -> R:
        """Call `apply` in the next transaction, and return once that is durable."""
        queued = _Queued(request, apply, asyncio.Future(), asyncio.get_running_loop().time())
        self._queue.append(queued)
        self._wake.set()
        if self.idle:
            self._worker = asyncio.create_task(self._work())
        reply: R = await queued.reply
        return reply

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
        """Wait for requests. Meanwhile a database's file is kept whole, and let go as soon as it is replaced."""
        loop, connection = asyncio.get_running_loop(), self._connection
        pause = connection.idle_check_seconds if connection else _IDLE_SECONDS
        for _ in range(round(_IDLE_SECONDS / pause)):
            if self._queue or self._closing or (connection and not connection.is_current()):
                return
            self._wake.clear()
            timer = loop.call_later(pause, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            if connection and not self._queue:
                self._active_runs.clear()
                await connection.empty_log()

    async def _serve(self, group: list[_Queued]) -> None:
        replies: list[Record | Exception]
        try:
            replies = await with_retries(
                self._location, lambda: self._transact(group), lambda: self._waiting_since(group[0])
            )
            self._committed_at = asyncio.get_running_loop().time()
        except Unavailable as error:
            self._queue[:0] = group
            self._fail_the_late(StorageError(error.problem, advice=error.advice))
            return
        except Exception as error:
            if len(group) > 1:
                for queued in group:  # One of them may be at fault, and must not take the others with it.
                    await self._serve([queued])
                return
            replies = [error]
        if self._connection and self._is_last(group, replies):
            await self._connection.empty_log()  # Whoever gets this reply may copy or move the file at once.
        for queued, reply in zip(group, replies, strict=True):
            if queued.reply.done():
                continue
            if isinstance(reply, Exception):
                queued.reply.set_exception(reply)
            else:
                queued.reply.set_result(reply)

    def _waiting_since(self, queued: _Queued) -> float:
        """A queue that moves is no fault of the database's."""
        return max(queued.at, self._committed_at)

    def _fail_the_late(self, error: StorageError) -> None:
        """Each request has its own `retry_seconds`, wherever it is in the queue."""
        began, waiting = asyncio.get_running_loop().time() - self._location.retry_seconds, []
        for queued in self._queue:
            if self._waiting_since(queued) > began + 1e-6:
                waiting.append(queued)
            elif not queued.reply.done():
                queued.reply.set_exception(error)
        self._queue = waiting

    def _is_last(self, group: list[_Queued], replies: list[Record | Exception]) -> bool:
        """Whether no more writes are expected soon. A wrong guess costs only time."""
        for queued, reply in zip(group, replies, strict=True):
            run_id = split_id(_run_id(queued.request) or "")[0]
            started = isinstance(reply, messages.Opened) and reply.epoch is not None
            if started or (isinstance(reply, messages.Appended) and not (reply.snapshot or reply.fenced)):
                self._active_runs.add(run_id)
            elif isinstance(queued.request, messages.Append | messages.Cancel):
                self._active_runs.discard(run_id)
        return not self._active_runs and not self._queue

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._file_replaced |= connection.is_replaced()
            await connection.close()

    async def _transact(self, group: list[_Queued]) -> list[Record | Exception]:
        requests = [queued.request for queued in group]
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
            await prefetch_replies(tapes, requests)
            replies = await self._apply_all(tapes, group, round(self._clock(), 4))
            await tapes.flush()
            await connection.commit()
        except Exception:
            await self._disconnect()
            raise
        return replies

    async def _apply_all(self, tapes: Tapes, group: list[_Queued], now: float) -> list[Record | Exception]:
        replies: list[Record | Exception] = []
        ended, positions = {}, {}
        for queued in group:
            request, writes = queued.request, tapes.writes
            try:
                reply = await queued.apply(tapes, request, now)
                if isinstance(reply, messages.Appended) and reply.finished:
                    ended[len(replies)] = await owned_rows(tapes, request, _run_id(request) or "")
                    positions[len(replies)] = reply.position
                replies.append(reply)
            except (OverloadedError, RunNotFoundError, SessionBusyError, SessionNotFoundError, ValueError) as refusal:
                if tapes.writes != writes:
                    raise
                replies.append(refusal)
        # The finished runs of a whole group are read back with one statement.
        for index, snapshot in zip(ended, await tapes.snapshots(list(ended.values())) if ended else (), strict=True):
            replies[index] = messages.Appended(finished=True, snapshot=snapshot, position=positions[index])
        return replies


def _run_id(request: SessionRequest[Any]) -> str | None:
    return request.command.run_id if isinstance(request, messages.Open) else getattr(request, "run_id", None)


def _locks(requests: list[SessionRequest[Any]]) -> set[str]:
    """What these requests read and then write. A database with one writer at a time ignores this."""
    names = {f"session {request.session_id}" for request in requests if request.session_id}
    for request in requests:
        if isinstance(request, messages.Open):
            names.add(f"run {request.command.run_id}")
        elif isinstance(request, messages.ForkSession):
            names.add(f"session {request.new_session_id}")
        elif isinstance(request, messages.AboutRuns):
            names.update(f"session {session_id}" for session_id, _ in request.runs)
        elif isinstance(request, messages.Append) and request.batch:
            names.add(f"batch {request.batch}")
            names.update(f"reply {key}" for key in request.wanted)
    return names
