"""The calls of teams and agents. Each blocking one is its async twin, waited for."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from teamtape.blocking import at_home, blocking, each, wait
from teamtape.core.checkpoint import checkpoints_of
from teamtape.core.library import Library
from teamtape.core.report import output_of
from teamtape.engine.client import Call
from teamtape.engine.post import OnNote
from teamtape.schema import mail
from teamtape.schema.live import LiveEvent
from teamtape.schema.names import check_id
from teamtape.schema.outputs import Checkpoint, RunOutput, Session
from teamtape.team import listening
from teamtape.team.calls import Caller, log_warnings
from teamtape.team.connection import ask_keeper
from teamtape.team.orders import ContinueOptions, RunOptions, check_top_run, start_order

Out = TypeVar("Out", bound=RunOutput)


class Runnable(Caller, Generic[Out]):
    def _later(self, prepare: Callable[[], Coroutine[Any, Any, Call]], stream: bool) -> Any:
        async def carry_out(on_note: OnNote | None = None) -> Any:
            return await self._carry_out(await prepare(), on_note)

        async def awaited() -> Any:
            return await at_home(carry_out())

        return listening.stream(carry_out) if stream else awaited()

    @overload
    def arun(
        self, input: Any, *, stream: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def arun(
        self, input: Any, *, stream: Literal[True], **options: Unpack[RunOptions]
    ) -> AsyncIterator[LiveEvent | Out]: ...
    def arun(self, input: Any, *, stream: bool = False, **options: Unpack[RunOptions]) -> Any:
        """Answer a question. Await it, or with `stream=True`, iterate over its events and last its output."""
        order = start_order(input, options)
        return self._later(lambda: self._starting(order, options), stream)

    @overload
    def run(self, input: Any, *, stream: Literal[False] = False, **options: Unpack[RunOptions]) -> Out: ...
    @overload
    def run(self, input: Any, *, stream: Literal[True], **options: Unpack[RunOptions]) -> Iterator[LiveEvent | Out]: ...
    def run(self, input: Any, *, stream: bool = False, **options: Unpack[RunOptions]) -> Any:
        """Answer a question. A run that fails or stops is returned, not raised. Ctrl-C cancels it."""
        return each(self.arun(input, stream=True, **options)) if stream else wait(self.arun(input, **options))

    @overload
    def acontinue_run(
        self,
        run_response: RunOutput | None = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ContinueOptions],
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def acontinue_run(
        self, run_response: RunOutput | None = None, *, stream: Literal[True], **options: Unpack[ContinueOptions]
    ) -> AsyncIterator[LiveEvent | Out]: ...
    def acontinue_run(
        self, run_response: RunOutput | None = None, *, stream: bool = False, **options: Unpack[ContinueOptions]
    ) -> Any:
        """Go on with a run, or fork it: `regenerate=True`, `rerun=`, `outputs=`, `continue_from=`, `input=`."""
        return self._later(lambda: self._continuing(run_response, options), stream)

    @overload
    def continue_run(
        self,
        run_response: RunOutput | None = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ContinueOptions],
    ) -> Out: ...
    @overload
    def continue_run(
        self, run_response: RunOutput | None = None, *, stream: Literal[True], **options: Unpack[ContinueOptions]
    ) -> Iterator[LiveEvent | Out]: ...
    def continue_run(
        self, run_response: RunOutput | None = None, *, stream: bool = False, **options: Unpack[ContinueOptions]
    ) -> Any:
        """Go on with a run, or fork it: `regenerate=True`, `rerun=`, `outputs=`, `continue_from=`, `input=`."""
        if stream:
            return each(self.acontinue_run(run_response, stream=True, **options))
        return wait(self.acontinue_run(run_response, **options))

    async def asubmit(self, input: Any, **options: Unpack[RunOptions]) -> Out:
        """Start a run, and return it as soon as it is on the tape. See `wait_run` and `watch`."""
        call = await self._starting(start_order(input, options), options)
        output: Out = await at_home(self._submit(call))
        return output

    async def awatch(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None
    ) -> AsyncIterator[LiveEvent | Out]:
        """Any run's events from its start, and last its output. It reads the tape, so text comes reply by reply."""
        check_top_run(run_id)
        async for item in listening.follow(lambda: self._library(run_id, session_id, user_id)):
            yield self._typed(output_of(item)) if isinstance(item, Library) else item

    def watch(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None
    ) -> Iterator[LiveEvent | Out]:
        """Any run's events from its start, and last its output. It reads the tape, so text comes reply by reply."""
        return each(self.awatch(run_id, session_id=session_id, user_id=user_id))

    async def await_run(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None, timeout: float | None = None
    ) -> Out:
        """Wait until a run has ended or paused, whoever started it. Giving up leaves the run alone."""
        check_top_run(run_id)
        async with asyncio.timeout(timeout):
            while (library := await self._library(run_id, session_id, user_id)).top.ended is None:
                await asyncio.sleep(listening.POLL_SECONDS)
        output: Out = self._typed(output_of(library))
        return output

    async def arecover(self, *, dependencies: Mapping[str, Any] | None = None) -> list[Out]:
        """Finish every interrupted run of this name. One whose owner is alive is left alone."""
        return await at_home(self._recover(dependencies))

    async def acancel_run(self, run_id: str, *, session_id: str | None = None, user_id: str | None = None) -> bool:
        """Cancel a running or paused run, from any process. False if it had already ended."""
        return (await self._ask_about(mail.Cancel, run_id, session_id, user_id)).changed

    async def aselect_run(self, run_id: str, *, session_id: str | None = None, user_id: str | None = None) -> Out:
        """Make this the one answer to its turn that history keeps."""
        done = await self._ask_about(mail.Select, run_id, session_id, user_id)
        assert done.bundle is not None
        output: Out = self._typed(output_of(Library(done.bundle)))
        output.warnings += done.warnings
        log_warnings(output, done.warnings)
        return output

    async def _ask_about(
        self, kind: type[mail.Cancel | mail.Select], run_id: str, session_id: str | None, user_id: str | None
    ) -> mail.Done:
        check_top_run(run_id)
        check_id(session_id=session_id, user_id=user_id)
        session_id = session_id or (await self._library(run_id, None, user_id)).bundle.session_id
        request = kind(db=self.db._location, session_id=session_id, run_id=run_id, user_id=user_id)
        done: mail.Done = await at_home(ask_keeper(request))
        return done

    async def afork_session(
        self,
        source_session_id: str,
        *,
        up_to_run_id: str | None = None,
        new_session_id: str | None = None,
        user_id: str | None = None,
    ) -> str:
        """A new session that begins with the finished runs of another. Nothing is copied. Returns its id."""
        check_id(source_session_id=source_session_id, new_session_id=new_session_id, user_id=user_id)
        if up_to_run_id is not None:
            check_top_run(up_to_run_id)
        request = mail.ForkSession(
            db=self.db._location,
            session_id=source_session_id,
            new_session_id=new_session_id or str(uuid.uuid4()),
            named=new_session_id is not None,
            up_to_run_id=up_to_run_id,
            user_id=user_id,
        )
        await at_home(ask_keeper(request))
        return request.new_session_id

    async def acheckpoints(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None
    ) -> list[Checkpoint]:
        """Where a run can be forked, and what a fork there would keep."""
        check_top_run(run_id)
        return checkpoints_of(await self._library(run_id, session_id, user_id))

    async def aget_run_output(
        self, run_id: str, session_id: str | None = None, *, user_id: str | None = None
    ) -> Out | None:
        """A run as it stands, or None."""
        output = await self.db.aget_run(run_id, session_id=session_id, user_id=user_id)
        return self._typed(output) if output and output.name == self.name else output  # type: ignore[return-value]

    async def aget_session(self, session_id: str, *, user_id: str | None = None) -> Session | None:
        """A whole session, or None."""
        session = await self.db.aget_session(session_id, user_id=user_id)
        for run in session.runs if session else ():
            if run.name == self.name and run.parent_run_id is None:
                self._typed(run)
        return session

    submit = blocking(asubmit)
    wait_run = blocking(await_run)
    recover = blocking(arecover)
    cancel_run = blocking(acancel_run)
    select_run = blocking(aselect_run)
    fork_session = blocking(afork_session)
    checkpoints = blocking(acheckpoints)
    get_run_output = blocking(aget_run_output)
    get_session = blocking(aget_session)
