"""The calls of teams and agents. Each blocking one is its async twin, waited for."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, Unpack, cast, overload

from teamtape.blocking import at_home, blocking, each, wait
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import checkpoints_of, output_of
from teamtape.schema import messages
from teamtape.schema.errors import check_id, logger
from teamtape.schema.live import LiveEvent, Paused, ReasoningDelta, TextDelta, TextDiscarded
from teamtape.schema.outputs import Checkpoint, RunOutput, Session
from teamtape.stores.db import location_of
from teamtape.stores.waiting import until_changed
from teamtape.team import calls, listening
from teamtape.team.check import Report, review
from teamtape.team.commands import ContinueOptions, RunOptions, check_top_run, start_command, user_message
from teamtape.team.connection import ask_session_actor
from teamtape.team.options import Configured
from teamtape_actors.client import Call

if TYPE_CHECKING:
    from rich.console import Console

    from teamtape.team.printing import Progress

Out = TypeVar("Out", bound=RunOutput)


class Runnable(Configured, Generic[Out]):
    def _later(self, prepare: Callable[[], Coroutine[Any, Any, Call]], stream: bool, events: bool | None) -> Any:
        async def carry_out() -> Any:
            return await calls.carry_out(self, await prepare())

        async def awaited() -> Any:
            return await at_home(carry_out())

        if not stream:
            _warn_if_wanted(events)
            return awaited()
        items = listening.stream(self.db, prepare, partial(calls.carry_out, self))
        return _text_only(items) if (self.stream_events if events is None else events) is False else items

    def _start_command(self, input: Any, options: RunOptions) -> messages.Start:
        for name in ("session_id", "user_id"):
            if options.get(name) is None:
                options[name] = getattr(self, name)
        return start_command(input, options)

    def _session(self, name: str, given: str | None) -> str:
        if (session_id := self.session_id if given is None else given) is None:
            raise ValueError(f"Pass {name}, since {self.name} has no session_id of its own.")
        return session_id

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
        command = self._start_command(input, options)
        return self._later(lambda: calls.starting(self, command, options, input), stream, options.get("stream_events"))

    @overload
    def run(self, input: Any, *, stream: Literal[False] = False, **options: Unpack[RunOptions]) -> Out: ...
    @overload
    def run(self, input: Any, *, stream: Literal[True], **options: Unpack[RunOptions]) -> Iterator[LiveEvent | Out]: ...
    def run(self, input: Any, *, stream: bool = False, **options: Unpack[RunOptions]) -> Any:
        """Answer a question. A run that fails or stops is returned, not raised. Ctrl-C cancels it."""
        return each(self.arun(input, stream=True, **options)) if stream else wait(self.arun(input, **options))

    @overload
    def acontinue_run(
        self, run_response: RunOutput | None = ..., *, stream: Literal[False] = ..., **options: Unpack[ContinueOptions]
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def acontinue_run(
        self, run_response: RunOutput | None = None, *, stream: Literal[True], **options: Unpack[ContinueOptions]
    ) -> AsyncIterator[LiveEvent | Out]: ...
    def acontinue_run(
        self, run_response: RunOutput | None = None, *, stream: bool = False, **options: Unpack[ContinueOptions]
    ) -> Any:
        """Go on with a run, or fork it: `regenerate=`, `edit=`, `rerun=`, `outputs=`, `continue_from=`, `input=`."""
        return self._later(lambda: calls.continuing(self, run_response, options), stream, options.get("stream_events"))

    @overload
    def continue_run(
        self, run_response: RunOutput | None = ..., *, stream: Literal[False] = ..., **options: Unpack[ContinueOptions]
    ) -> Out: ...
    @overload
    def continue_run(
        self, run_response: RunOutput | None = None, *, stream: Literal[True], **options: Unpack[ContinueOptions]
    ) -> Iterator[LiveEvent | Out]: ...
    def continue_run(
        self, run_response: RunOutput | None = None, *, stream: bool = False, **options: Unpack[ContinueOptions]
    ) -> Any:
        """Go on with a run, or fork it: `regenerate=`, `edit=`, `rerun=`, `outputs=`, `continue_from=`, `input=`."""
        if stream:
            return each(self.acontinue_run(run_response, stream=True, **options))
        return wait(self.acontinue_run(run_response, **options))

    async def asubmit(self, input: Any, **options: Unpack[RunOptions]) -> Out:
        """Start a run, and return it as soon as it is on the tape. See `wait_run` and `watch`."""
        _warn_if_wanted(options.get("stream_events"))
        call = await calls.starting(self, self._start_command(input, options), options, input)
        output: Out = await at_home(calls.submit(self, call))
        return output

    async def awatch(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None, after: str | None = None
    ) -> AsyncIterator[LiveEvent | Out]:
        """Stream any run's events, from its start or `after` an event's `cursor`, and finally its output."""
        async with aclosing(calls.watch(self, run_id, session_id, user_id, after)) as batches:
            async for batch in batches:
                for item in batch:
                    yield item

    def watch(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None, after: str | None = None
    ) -> Iterator[LiveEvent | Out]:
        """Any run's events, from its start or `after` an event's `cursor`, and last its output."""
        return each(self.awatch(run_id, session_id=session_id, user_id=user_id, after=after))

    async def await_run(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None, timeout: float | None = None
    ) -> Out:
        """Wait until a run ends or pauses, whichever process started it. Giving up does not cancel the run."""
        check_top_run(run_id)
        async with asyncio.timeout(timeout):
            while (replay := await calls.read_run(self, run_id, session_id, user_id)).top.ended is None:
                await until_changed(self.db, run_id)
        output: Out = calls.typed(self, output_of(replay))
        return output

    async def arecover(self, *, dependencies: Mapping[str, Any] | None = None) -> list[Out]:
        """Finish this team's or agent's interrupted runs, except those that a live process is executing."""
        return await at_home(calls.recover(self, dependencies))

    async def acancel_run(self, run_id: str, *, session_id: str | None = None, user_id: str | None = None) -> bool:
        """Cancel a running or paused run, from any process. False if it had already ended."""
        return (await self._ask_about(messages.Cancel, run_id, session_id, user_id)).changed

    async def asend(self, run_id: str, text: str, *, session_id: str | None = None, user_id: str | None = None) -> bool:
        """Add the user's message to a run that is under way or paused, from any process. False if it has ended."""
        return (await self._ask_about(messages.Send, run_id, session_id, user_id, message=user_message(text))).changed

    async def aselect_run(self, run_id: str, *, session_id: str | None = None, user_id: str | None = None) -> Out:
        """Make this run the answer that history keeps for its turn."""
        done = await self._ask_about(messages.Select, run_id, session_id, user_id)
        assert done.snapshot is not None
        output: Out = calls.typed(self, output_of(ReplayedRuns(done.snapshot)))
        output.warnings += done.warnings
        calls.log_warnings(output, done.warnings)
        return output

    async def _ask_about(
        self,
        kind: type[messages.Cancel | messages.Select | messages.Send],
        run_id: str,
        session_id: str | None,
        user_id: str | None,
        **fields: Any,
    ) -> messages.Done:
        check_top_run(run_id)
        check_id(session_id=session_id, user_id=user_id)
        session_id = session_id or (await calls.read_run(self, run_id, None, user_id)).snapshot.session_id
        request = kind(db=location_of(self.db), session_id=session_id, run_id=run_id, user_id=user_id, **fields)
        return await at_home(ask_session_actor(request))

    async def afork_session(
        self,
        source_session_id: str | None = None,
        *,
        up_to_run_id: str | None = None,
        before_run_id: str | None = None,
        new_session_id: str | None = None,
        user_id: str | None = None,
    ) -> str:
        """A new session that begins with the finished runs of another. Nothing is copied. Returns its id."""
        source_session_id = self._session("source_session_id", source_session_id)
        check_id(source_session_id=source_session_id, new_session_id=new_session_id, user_id=user_id)
        if up_to_run_id is not None and before_run_id is not None:
            raise ValueError("Pass up_to_run_id or before_run_id, not both.")
        if (run_id := up_to_run_id if before_run_id is None else before_run_id) is not None:
            check_top_run(run_id)
        request = messages.ForkSession(
            db=location_of(self.db),
            session_id=source_session_id,
            new_session_id=new_session_id or str(uuid.uuid4()),
            named=new_session_id is not None,
            up_to_run_id=up_to_run_id,
            before_run_id=before_run_id,
            user_id=user_id,
        )
        await at_home(ask_session_actor(request))
        return request.new_session_id

    async def acheckpoints(
        self, run_id: str, *, session_id: str | None = None, user_id: str | None = None
    ) -> list[Checkpoint]:
        """Where a run can be forked, and what a fork there would keep."""
        check_top_run(run_id)
        return checkpoints_of(await calls.read_run(self, run_id, session_id, user_id))

    async def aget_run_output(
        self, run_id: str, session_id: str | None = None, *, user_id: str | None = None
    ) -> Out | None:
        """The run's current output, or None if it is not found."""
        output = await self.db.aget_run(run_id, session_id=session_id, user_id=user_id)
        return calls.typed(self, output) if output and output.name == self.name else output  # type: ignore[return-value]

    async def aget_session(self, session_id: str | None = None, *, user_id: str | None = None) -> Session | None:
        """The session with all its runs, or None if it is not found."""
        session = await self.db.aget_session(self._session("session_id", session_id), user_id=user_id)
        for run in session.runs if session else ():
            if run.name == self.name and run.parent_run_id is None:
                calls.typed(self, run)
        return session

    # The two differ in their loop alone. Printing stays on the caller's thread, so a slow terminal holds up no run.

    def print_response(
        self,
        input: Any,
        *,
        stream: bool = True,
        console: "Console | None" = None,
        markdown: bool | None = None,
        show_member_responses: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> Out:
        """Run, show each member's work as it happens, and print the answer. `stream=False` prints only the end."""
        options["stream_events"] = True
        with self._progress(console, stream, markdown, show_member_responses) as progress:
            for run in self.run(input, stream=True, **options):
                progress.hear(run)
        progress.end_with(output := cast(Out, run))
        return output

    async def aprint_response(
        self,
        input: Any,
        *,
        stream: bool = True,
        console: "Console | None" = None,
        markdown: bool | None = None,
        show_member_responses: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> Out:
        """Run, show each member's work as it happens, and print the answer. `stream=False` prints only the end."""
        options["stream_events"] = True
        with self._progress(console, stream, markdown, show_member_responses) as progress:
            async for run in self.arun(input, stream=True, **options):
                progress.hear(run)
        progress.end_with(output := cast(Out, run))
        return output

    def _progress(
        self, console: "Console | None", stream: bool, markdown: bool | None, members: bool | None
    ) -> "Progress":
        # Imported here, so that a program which prints nothing does not load Rich.
        from teamtape.team.printing import Progress

        markdown = self.markdown if markdown is None else markdown
        return Progress(console, not stream, markdown, self.show_members_responses if members is None else members)

    def check(self) -> Report:
        """Report the routes, limits, worst-case calls, storage and tool safeguards. Needs no API key and no Ray."""
        return review(self)

    submit = blocking(asubmit)
    wait_run = blocking(await_run)
    recover = blocking(arecover)
    cancel_run = blocking(acancel_run)
    send = blocking(asend)
    select_run = blocking(aselect_run)
    fork_session = blocking(afork_session)
    checkpoints = blocking(acheckpoints)
    get_run_output = blocking(aget_run_output)
    get_session = blocking(aget_session)


def _warn_if_wanted(stream_events: bool | None) -> None:
    if stream_events:
        logger.warning("stream_events has no effect without stream=True.")


async def _text_only(items: Any) -> AsyncIterator[LiveEvent | RunOutput]:
    async with aclosing(items):
        async for item in items:
            if isinstance(item, TextDelta | TextDiscarded | ReasoningDelta | Paused | RunOutput):
                yield item
