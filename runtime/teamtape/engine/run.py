"""A run while it is being driven, and what its actor lends it."""

import asyncio
import functools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from teamtape.core.state import CallState, RunState, StepState, is_orderly, unfinished
from teamtape.core.structured import OutputSchema
from teamtape.engine.dispatch import Dispatcher
from teamtape.engine.environments import Environments
from teamtape.engine.journal import Denied, Journal
from teamtape.engine.platform import Platform
from teamtape.engine.spec import PayloadCache, Spec
from teamtape.engine.stopwatch import Stopwatch
from teamtape.mail.sender import Sender
from teamtape.models.base import Listing, Model
from teamtape.models.prices import listed_cost
from teamtape.schema.base import Json
from teamtape.schema.chat import ToolSpec
from teamtape.schema.errors import ForgottenDependency, StopRun, TeamtapeError, logger
from teamtape.schema.events import Ended, RunStatus, UsageReported
from teamtape.schema.history import History, no_history
from teamtape.schema.limits import DRAINING
from teamtape.schema.live import EventPlace, ReasoningDelta, TextDelta, TextDiscarded
from teamtape.schema.masking import secrets_among, split_masked
from teamtape.schema.messages import Notify, Placement, Scope, Streamed
from teamtape.schema.steps import Brief
from teamtape.tools import Resource, ResourcePool, RunContext, Tool
from teamtape.tools.context import Dependencies, TrackedState
from teamtape.tools.references import dependencies_named
from teamtape.tools.resources import RunResources

T = TypeVar("T")

PAUSED = Ended(status=RunStatus.paused, stop_reason=None)
SUSPENDED = Ended(status=RunStatus.running, stop_reason=None, holder="")
"""The run halts to be handed over. It has not ended, so this is never stored."""


class Services:
    """What all the runs of one actor share."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.sender = Sender(platform)
        self.dispatcher = Dispatcher(platform, self.sender)
        self.cache = PayloadCache(platform)
        self.resources = ResourcePool(in_driver=getattr(platform, "shares_memory", False))
        self.environments = Environments()
        self.model_classes: set[type[Model]] = set()
        self.executions: OrderedDict[str, asyncio.Task[Any]] = OrderedDict()
        """Tool calls that their run stopped waiting for, by session and idempotency key."""
        self.open_writes = 0
        """Tool calls under way that a restart would leave with an unknown outcome."""
        self._background: set[asyncio.Task[Any]] = set()
        self._appends: set[asyncio.Task[Any]] = set()

    def keep(self, task: "asyncio.Task[T]") -> "asyncio.Task[T]":
        """Hold on to a task that nobody awaits."""
        self._background.add(task)
        task.add_done_callback(self._drop)
        return task

    def keep_append(self, task: "asyncio.Task[None]") -> None:
        self._appends.add(self.keep(task))

    async def appended(self) -> None:
        if self._appends:
            await asyncio.wait(self._appends)

    def _drop(self, task: "asyncio.Task[Any]") -> None:
        self._background.discard(task)
        self._appends.discard(task)
        if not task.cancelled():
            task.exception()

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await self.environments.close_all()
        await self.resources.close()
        for kind in self.model_classes:
            await kind.close_connections()
        self.sender.close()


@dataclass(kw_only=True, repr=False)
class Run:
    services: Services
    spec: Spec
    placement: Placement
    payloads: dict[str, str]
    scope: Scope
    journal: Journal
    watch: Stopwatch
    notify: Notify
    model: Model | None
    output_schema: OutputSchema | None
    step_model: Model | None = None
    """For a step that a fork reruns with another model."""
    history: History = field(default_factory=no_history)
    brief: Brief | None = None
    """What a member's run was told."""
    offers: tuple[ToolSpec, ...] = ()
    new_dependencies: bool = False
    """Whether the call that it serves gave any."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Parallel steps hear the user's messages, and compact, one at a time."""
    hung_for: float = 0
    """For how long it alone had kept its actor from answering, if that was then restarted."""
    warnings: list[str] = field(default_factory=list)
    """They are stored with the run's end."""
    left: list["asyncio.Task[Any]"] = field(default_factory=list)
    """Tool calls that it stopped waiting for."""
    _resources: RunResources | None = field(default=None, init=False)
    _skipped: dict[int, defaultdict[int, float]] = field(default_factory=dict, init=False)
    _dependencies: dict[str, Any] | None = field(default=None, init=False)

    @property
    def state(self) -> RunState:
        return self.journal.state

    async def context(
        self, key: str, state: dict[str, Json], extra: dict[str, Resource] | None = None, call: CallState | None = None
    ) -> RunContext:
        dependencies = await self._load_dependencies()
        self._resources = self._resources or RunResources(self.services.resources)
        resolved = await self._resources.resolve(dependencies | (extra or {}))
        context = RunContext(
            run_id=self.state.run_id,
            session_id=self.scope.session_id,
            user_id=self.scope.user_id,
            idempotency_key=key,
            session_state=state,
            dependencies=Dependencies(resolved, self.scope.forgotten) if self.scope.forgotten else resolved,
            metadata=self.scope.metadata,
            permissions=frozenset(self.scope.permissions),
            environment=await self.services.environments.get(self.scope.environment)
            if self.scope.environment
            else None,
        )
        context.on_usage = _UsageRecorder(self, (call.step, call.number) if call else None)
        return context

    async def _load_dependencies(self) -> dict[str, Any]:
        if self._dependencies is None:
            packed = self.scope.dependencies
            given = (await self.services.cache.unpack(packed)).value if packed else {}
            self._dependencies = self.spec.dependencies | given
            self.journal.dependency_secrets = list(secrets_among(self._dependencies))
            self.warnings += [
                f"The dependency {name!r} was not given again, so {self.spec.name} used its own of that name."
                for name in self.scope.forgotten
                if name in self._dependencies
            ]
        return self._dependencies

    async def warn_of_lost_resources(self) -> None:
        """The tape keeps a tool's result, though a crash or a rollback has taken what it did through the resource."""
        tools = self.spec.tools
        used = sorted(name for name in self.state.tools_since_pause if name in tools and tools[name].takes_context)
        if used:
            self.warnings += [
                f"The resource {name!r} did not close normally before {self.spec.name} went on, so what "
                f"{', '.join(used)} had done through it may be lost."
                for name, value in (await self._load_dependencies()).items()
                if isinstance(value, Resource) and value.scope == "run"
            ]

    async def release_resources(self, ended: Ended | None) -> str | None:
        """Says if one failed to close. A tool call that is still going on keeps them until it ends."""
        if (resources := self._resources) is None:
            return None
        self._resources = None  # A message may yet make the run go on.
        going = [call for call in self.left if not call.done()]
        error = None
        if ended is None or not is_orderly(ended):
            error = TeamtapeError(f"The run did not complete. {ended.error if ended else 'It was interrupted.'}")

        async def close() -> str | None:
            if going:
                with suppress(asyncio.CancelledError):  # Its actor is closing.
                    await asyncio.wait(going)
            return await resources.close(error)

        closing = self.services.keep(asyncio.create_task(close()))
        return None if going else await asyncio.shield(closing)

    async def skip_time(self, step: StepState, seconds: float) -> None:
        """Count the time that a reused reply once took, so that the timeout ends the run where it would a fresh one."""
        if seconds:
            group = self._skipped.setdefault(step.id if step.covers else step.group, defaultdict(float))
            before = max(group.values(), default=0)
            group[step.id] += seconds
            await self.watch.skip(max(group.values()) - before)  # Parallel steps take as long as the longest.

    def has_hung(self, tool: Tool) -> bool:
        """Whether a call of this tool that is still open from before had passed its timeout."""
        return tool.timeout is not None and self.hung_for >= tool.timeout

    def tracked_state(self, state: dict[str, Json]) -> TrackedState:
        return TrackedState(self.journal.unmasked(state) if state else state)

    def check_dependencies(self, code: object) -> None:
        """Before the code starts, since once it has, it may not be safe to run again."""
        forgotten = set(self.scope.forgotten).difference(self.spec.dependencies)
        if forgotten and (needed := forgotten & dependencies_named(code)):
            raise ForgottenDependency(min(needed))

    async def together(self, parts: Sequence[Coroutine[Any, Any, Ended | None]]) -> Ended | None:
        """Do the parts at once. One that halts the run lets the others finish, so nothing paid for is lost."""
        if len(parts) == 1:
            return await halting(parts[0])
        left = len(parts)

        async def one(part: Awaitable[Ended | None]) -> Ended | None:
            nonlocal left
            try:
                return await halting(part)
            finally:
                if left := left - 1:
                    self.watch.add_work(-1)
                    self.journal.push()  # The last one's result goes out with whatever comes next.

        self.watch.add_work(len(parts) - 1)
        tasks = [asyncio.create_task(one(part)) for part in parts]
        try:
            halts = await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for part in parts:
                part.close()
            raise
        return gravest(halts)


class _UsageRecorder:
    """Called by the user's code, on any thread. Each report is sent at once, so that a crash does not hide it."""

    def __init__(self, run: Run, by: tuple[int, int] | None) -> None:
        self._run, self._by = run, by
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def __call__(self, report: UsageReported) -> None:
        cost = report.cost
        if cost is None and report.model:
            cost = listed_cost(Listing.of(report.model), report.usage, report.calls)
        report = report.model_copy(update={"cost": cost, "by": self._by})
        if threading.get_ident() == self._thread:
            self._record(report)
        else:
            self._loop.call_soon_threadsafe(self._record, report)

    def _record(self, report: UsageReported) -> None:
        if self._run.journal.ending and self._by:
            self._run.services.keep(asyncio.create_task(self._run.journal.record_late(report)))
        elif self._run.journal.ending:
            logger.warning("Run %s had ended when usage was reported, so that is not counted.", self._run.state.run_id)
        else:
            self._run.journal.record(report)
            self._run.journal.push()

    def __reduce__(self) -> tuple[Any, ...]:
        """A context may be copied, or sent to a Ray task. The copy has no run to report to."""
        return functools.partial, (_refuse_report,)


def _refuse_report(report: UsageReported) -> None:
    raise RuntimeError("This is a copy of the run_context. Call report_usage on the one that the run gave.")


async def halting(part: Awaitable[Ended | None]) -> Ended | None:
    try:
        return await part
    except Denied as denied:
        if denied.denial == DRAINING:
            return SUSPENDED
        return unfinished(denied.denial.reason, denied.denial.message, denied.denial.holder)
    except ForgottenDependency as forgotten:
        # Only the top run's caller can mend this, so a member is held up, and has not failed.
        return unfinished("error", str(forgotten), holder="")
    except StopRun as stop:
        return unfinished("aborted", str(stop) or f"Stopped by {type(stop).__name__}.")


def gravest(halts: Sequence[Ended | None]) -> Ended | None:
    mild = {RunStatus.running: 1, RunStatus.paused: 2}
    return min(filter(None, halts), key=lambda halt: mild.get(halt.status, 0), default=None)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:4000] if str(error) else type(error).__name__


class TextSender:
    """The tokens of one read from the socket travel as one notification."""

    def __init__(self, run: Run, place: EventPlace) -> None:
        self._run, self._place = run, place
        self._kind: type[TextDelta | ReasoningDelta] = TextDelta
        self._unsent: list[str] = []
        self._held = ""

    def send(self, text: str, kind: type[TextDelta | ReasoningDelta] = TextDelta) -> None:
        if kind is not self._kind:
            self.flush()
            self._kind = kind
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush, False)
        self._unsent.append(text)

    def flush(self, ended: bool = True) -> None:
        text, self._held = split_masked(self._held + "".join(self._unsent), self._run.journal.secrets)
        self._unsent.clear()
        if ended:
            text, self._held = text + self._held, ""
        if text:
            state = self._run.state
            event = self._kind(run_id=state.run_id, member=state.name, content=text)
            self._run.notify(Streamed(event=event, place=self._place))

    def withdraw(self, reason: str) -> None:
        self.flush()
        state = self._run.state
        event = TextDiscarded(run_id=state.run_id, member=state.name, reason=reason)
        self._run.notify(Streamed(event=event, place=self._place))
