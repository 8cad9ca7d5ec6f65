"""A run while it is being driven, and what its host lends it."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from teamtape.core.state import RunState, unfinished
from teamtape.core.structured import Form
from teamtape.engine.blueprint import Blueprint, Shelf
from teamtape.engine.dispatch import Dispatcher
from teamtape.engine.draft import Draft
from teamtape.engine.journal import Denied, Journal
from teamtape.engine.platform import Platform
from teamtape.engine.post import OnNote, Post
from teamtape.engine.stopwatch import Stopwatch
from teamtape.models.base import Model
from teamtape.schema.base import Json
from teamtape.schema.chat import History, ToolSpec
from teamtape.schema.errors import StopRun
from teamtape.schema.events import Ended, RunStatus
from teamtape.schema.mail import Scope, Seat
from teamtape.schema.masking import secrets_among
from teamtape.schema.steps import Brief
from teamtape.tools import Resource, ResourcePool, RunContext
from teamtape.tools.context import Dependencies
from teamtape.tools.errors import ForgottenDependency
from teamtape.tools.references import dependencies_named

T = TypeVar("T")

PAUSED = Ended(status=RunStatus.paused, stop_reason=None)


class Services:
    """What all the runs of one host share."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.post = Post(platform)
        self.dispatcher = Dispatcher(platform, self.post)
        self.shelf = Shelf(platform)
        self.resources = ResourcePool()
        self.model_classes: set[type[Model]] = set()
        self.executions: OrderedDict[str, asyncio.Task[Any]] = OrderedDict()
        """Tool calls that their run stopped waiting for, by idempotency key."""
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
        await self.resources.close()
        for kind in self.model_classes:
            await kind.close_connections()
        self.post.close()


@dataclass(kw_only=True, repr=False)
class Run:
    services: Services
    blueprint: Blueprint
    seat: Seat
    parcels: dict[str, str]
    scope: Scope
    journal: Journal
    watch: Stopwatch
    note: OnNote
    model: Model | None
    form: Form | None
    history: History = ()
    brief: Brief | None = None
    """What a member's run was told."""
    offers: tuple[ToolSpec, ...] = ()
    dropped_turns: int = 0
    warnings: list[str] = field(default_factory=list)
    """They are stored with the run's end."""
    _dependencies: dict[str, Any] | None = field(default=None, init=False)

    @property
    def state(self) -> RunState:
        return self.journal.state

    async def context(self, key: str, state: dict[str, Json], extra: dict[str, Resource] | None = None) -> RunContext:
        if self._dependencies is None:
            packed = self.scope.dependencies
            given = (await self.services.shelf.unpack(packed)).value if packed else {}
            self._dependencies = self.blueprint.dependencies | given
            self.journal.dependency_secrets = list(secrets_among(self._dependencies))
            self.warnings += [
                f"The dependency {name!r} was not given again, so {self.blueprint.name} used its own of that name."
                for name in self.scope.forgotten
                if name in self._dependencies
            ]
        resolved = await self.services.resources.resolve(self._dependencies | (extra or {}))
        return RunContext(
            run_id=self.state.run_id,
            session_id=self.scope.session_id,
            user_id=self.scope.user_id,
            idempotency_key=key,
            session_state=state,
            dependencies=Dependencies(resolved, self.scope.forgotten) if self.scope.forgotten else resolved,
            metadata=self.scope.metadata,
            permissions=frozenset(self.scope.permissions),
        )

    def draft(self, state: dict[str, Json]) -> Draft:
        return Draft(self.journal.unmasked(state) if state else state)

    def check_dependencies(self, code: object) -> None:
        """Before the code starts, since once it has, it may not be safe to run again."""
        forgotten = set(self.scope.forgotten).difference(self.blueprint.dependencies)
        if forgotten and (needed := forgotten & dependencies_named(code)):
            raise ForgottenDependency(min(needed))

    async def together(self, jobs: Sequence[Coroutine[Any, Any, Ended | None]]) -> Ended | None:
        """Do the jobs at once. One that halts the run lets the others finish, so nothing paid for is lost."""
        if len(jobs) == 1:
            return await halting(jobs[0])
        left = len(jobs)

        async def one(job: Awaitable[Ended | None]) -> Ended | None:
            nonlocal left
            try:
                return await halting(job)
            finally:
                if left := left - 1:
                    self.watch.add_work(-1)
                    self.journal.push()  # The last one's result goes out with whatever comes next.

        self.watch.add_work(len(jobs) - 1)
        tasks = [asyncio.create_task(one(job)) for job in jobs]
        try:
            halts = await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for job in jobs:
                job.close()
            raise
        return gravest(halts)


async def halting(job: Awaitable[Ended | None]) -> Ended | None:
    try:
        return await job
    except Denied as denied:
        return unfinished(denied.denial.reason, denied.denial.message, denied.denial.holder)
    except ForgottenDependency as forgotten:
        # Only the top run's caller can mend this, so a member is held up, and has not failed.
        return unfinished("error", str(forgotten), holder="")
    except StopRun as stop:
        return unfinished("aborted", str(stop) or f"Stopped by {type(stop).__name__}.")


def gravest(halts: Sequence[Ended | None]) -> Ended | None:
    found = [halt for halt in halts if halt]
    return next((halt for halt in found if halt.status is not RunStatus.paused), found[0] if found else None)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:4000] if str(error) else type(error).__name__
