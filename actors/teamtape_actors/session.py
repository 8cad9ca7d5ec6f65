"""The session actor owns the tape: it alone writes runs, computes checkpoints, forks, and grants budgets.

It takes `StartRun`, `ResumeRun` and `ForkRun` from team actors; `Append`, `Claim`, `Renew`, `Publish` and the reads
from whoever drives a run; `Send`, `Cancel`, `Select`, `ForkSession`, `Watch` and `Drain` from drivers; and `Acquire`
and `RateLimited` about model endpoints. It never calls a model or the user's code. A reply is sent once its transaction
is durable.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from teamtape.schema import messages as m
from teamtape.schema.codec import Location
from teamtape.session import appends, opening, sessions
from teamtape.session.endpoints import Endpoints
from teamtape.session.group_commit import GroupCommit
from teamtape_actors.actor import Actor


class SessionActor(Actor):
    def __init__(
        self,
        process: Callable[[Any], Any] = lambda actor: None,
        open_tape: Callable[[Location], GroupCommit] = GroupCommit,
    ) -> None:
        super().__init__(process)
        self._open_tape = open_tape
        self._tapes: dict[Location, GroupCommit] = {}
        self._endpoints = Endpoints()

    # Quoted, since Ray pickles annotations, and pydantic's generic classes would go by value.
    def _tape(self, message: "m.SessionRequest[Any]") -> GroupCommit:
        if message.db not in self._tapes:
            self._tapes = {location: tape for location, tape in self._tapes.items() if not tape.idle}
            self._tapes[message.db] = self._open_tape(message.db)
        return self._tapes[message.db]

    @m.StartRun.handler
    async def start_run(self, message: m.StartRun, notify: m.Notify) -> m.Opened:
        return await self._tape(message).commit(message, opening.start_run)

    @m.ResumeRun.handler
    async def resume_run(self, message: m.ResumeRun, notify: m.Notify) -> m.Opened:
        return await self._tape(message).commit(message, opening.resume_run)

    @m.ForkRun.handler
    async def fork_run(self, message: m.ForkRun, notify: m.Notify) -> m.Opened:
        """Find the checkpoint in the source's tape, and write one event that refers to it. Nothing is copied."""
        return await self._tape(message).commit(message, opening.fork_run)

    @m.Append.handler
    async def append(self, message: m.Append, notify: m.Notify) -> m.Appended:
        return await self._tape(message).commit(message, appends.append)

    @m.Claim.handler
    async def claim(self, message: m.Claim, notify: m.Notify) -> m.Opened:
        return await self._tape(message).commit(message, appends.claim)

    @m.ReadRun.handler
    async def read_run(self, message: m.ReadRun, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.read_run)

    @m.ReadHistory.handler
    async def read_history(self, message: m.ReadHistory, notify: m.Notify) -> m.HistoryRead:
        return await self._tape(message).commit(message, sessions.read_history)

    @m.ReadResult.handler
    async def read_result(self, message: m.ReadResult, notify: m.Notify) -> m.ResultRead:
        return await self._tape(message).commit(message, sessions.read_result)

    @m.Send.handler
    async def send(self, message: m.Send, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.send)

    @m.Renew.handler
    async def renew(self, message: m.Renew, notify: m.Notify) -> m.Renewed:
        return await self._tape(message).commit(message, sessions.renew)

    @m.Cancel.handler
    async def cancel(self, message: m.Cancel, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.cancel)

    @m.Select.handler
    async def select(self, message: m.Select, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.select)

    @m.ForkSession.handler
    async def fork_session(self, message: m.ForkSession, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.fork_session)

    @m.Watch.handler
    async def watch(self, message: m.Watch, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.watch)

    @m.Publish.handler
    async def publish(self, message: m.Publish, notify: m.Notify) -> m.Done:
        return await self._tape(message).commit(message, sessions.publish)

    @m.Drain.handler
    async def drain(self, message: m.Drain, notify: m.Notify) -> m.Drained:
        return await self._tape(message).commit(message, sessions.drain)

    @m.Acquire.handler
    async def acquire(self, message: m.Acquire, notify: m.Notify) -> m.Done:
        return await self._endpoints.hold(message, notify)

    @m.RateLimited.handler
    async def rate_limited(self, message: m.RateLimited, notify: m.Notify) -> m.Done:
        self._endpoints.narrow(message.endpoint)
        return m.Done()

    @m.Close.handler
    async def close(self, message: m.Close, notify: m.Notify) -> m.Done:
        await asyncio.gather(*(tape.close() for tape in self._tapes.values()))
        return m.Done()
