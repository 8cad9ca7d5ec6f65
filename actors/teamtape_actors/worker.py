"""What the team, member and supervisor actors share: loading a task, making a run of it, and closing."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from teamtape.core.state import RunState
from teamtape.engine.journal import Journal
from teamtape.engine.platform import Platform
from teamtape.engine.run import Run, Services
from teamtape.engine.spec import Spec, with_fallbacks
from teamtape.engine.stopwatch import Stopwatch
from teamtape.models.base import Model
from teamtape.schema.messages import Close, Done, Notify, Scope, Stalled, Task
from teamtape_actors.actor import Actor

_LAST_WRITES_SECONDS = 2
_SHORTEST_SECRET = 12
"""Shorter keys are placeholders for local servers, such as "none", and occur in ordinary text."""


@dataclass(repr=False)
class LoadedTask:
    """A task with the user's objects unpacked."""

    task: Task
    spec: Spec
    payloads: dict[str, str]
    model: Model | None
    notify: Notify
    step_model: Model | None


class Worker(Actor):
    outlives_senders = True

    def __init__(self, process: Callable[[Any], Platform]) -> None:
        super().__init__(process)
        self.services = Services(self.process)
        self.services.dispatcher.here = self.handle
        self.services.sender.load = self.mailbox.count_requests
        self._writers = itertools.count()
        self._closed = False

    async def load(self, task: Task | None, notify: Notify) -> LoadedTask:
        assert task is not None
        if self._closed:
            await asyncio.Future()  # Any reply would go on the tape as this member's failure.
        if task.scope.environment:
            await self.services.environments.get(task.scope.environment)
        cache = self.services.cache
        payloads = cache.payloads_for(task)
        if (spec := cache.ready(task.placement)) is None:
            notify(Stalled(waiting=True, loading=True))
            spec = await cache.open(task.placement, payloads)
            notify(Stalled(waiting=False))
        model = (await cache.unpack(task.model)).value if task.model else spec.model
        step_model = (await cache.unpack(task.scope.step_model)).value if task.scope.step_model else None
        return LoadedTask(task, spec, payloads, model, notify, step_model)

    def new_writer(self) -> str:
        return f"{self.services.sender.id}.{next(self._writers)}"

    def new_run(self, loaded: LoadedTask, scope: Scope, state: RunState, writer: str) -> Run:
        spec, services, notify = loaded.spec, self.services, loaded.notify
        secrets = list(spec.secrets)
        for other in (loaded.model, loaded.step_model):
            if other and other is not spec.model:
                secrets += [secret for model in with_fallbacks(other) for secret in model.secrets()]
        secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        watch = Stopwatch(state.duration, notify)
        return Run(
            services=services,
            spec=spec,
            placement=loaded.task.placement,
            payloads=loaded.payloads,
            scope=scope,
            journal=Journal(services.sender, scope, state, writer, secrets, watch, notify, services.keep_append),
            watch=watch,
            notify=notify,
            model=loaded.model,
            step_model=loaded.step_model,
            output_schema=spec.output_schema,
        )

    @Close.handler
    async def close(self, message: Close, notify: Notify) -> Done:
        """Runs stop first and stay interrupted. Going on, they would meet closed resources and record failures."""
        self._closed = True
        await self.mailbox.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITES_SECONDS):
                await self.finish_writing()
        await self.services.close()
        return Done()

    async def finish_writing(self) -> None:
        await self.services.appended()


def this_task() -> "asyncio.Task[Any]":
    task = asyncio.current_task()
    assert task is not None
    return task
