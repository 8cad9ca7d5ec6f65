"""A member actor owns the runs of one agent or function: its model calls, its tools and its hooks.

It takes `AskMember` from a team actor, writes its run to the tape through the session actor, and replies with how the
run ended. It knows nothing of the protocol above it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from teamtape.core.fold import apply, begin
from teamtape.core.forks import member_fork
from teamtape.core.history import merged
from teamtape.core.prompts import prompt
from teamtape.core.replay import ReplayedRuns, family
from teamtape.core.structured import OutputSchema
from teamtape.engine.journal import Fenced, Superseded
from teamtape.engine.loop import drive
from teamtape.engine.member_step import is_held_up
from teamtape.engine.platform import Platform
from teamtape.engine.run import Run
from teamtape.engine.suspicion import check_suspicion
from teamtape.schema.codec import Location, decode_specs, json_text
from teamtape.schema.events import Ended, Resumed, RunStatus, Started, Terms
from teamtape.schema.history import NO_HISTORY
from teamtape.schema.messages import AskMember, Claim, Missed, Notify, Outcome, ReadHistory, StepRequest
from teamtape.schema.steps import Verdict
from teamtape_actors.worker import LoadedTask, Worker, this_task


class MemberActor(Worker):
    def __init__(self, process: Callable[[Any], Platform]) -> None:
        super().__init__(process)
        self._runs: dict[tuple[Location, int, str], asyncio.Task[Ended]] = {}

    @AskMember.handler
    async def ask_member(self, message: AskMember, notify: Notify) -> Outcome:
        return await self.do_step(message, notify)

    async def do_step(self, ask: StepRequest, notify: Notify) -> Outcome:
        loaded = await self.load(ask.task, notify)
        earlier = self._runs.get(key := (loaded.task.scope.db, loaded.task.scope.session_key, ask.run_id))
        running = self._runs[key] = asyncio.create_task(self._after(earlier, loaded, ask))
        try:
            return Outcome(ended=await running)
        except Fenced:
            return Outcome()
        except asyncio.CancelledError:
            if earlier:
                earlier.cancel()
            if this_task().cancelling():
                raise
            return Outcome()
        finally:
            if self._runs.get(key) is running:
                del self._runs[key]

    async def _after(self, earlier: "asyncio.Task[Ended] | None", loaded: LoadedTask, ask: StepRequest) -> Ended:
        if earlier:
            # It worked for an owner that is gone. Its call in flight is paid for, so let it record that.
            await asyncio.wait([earlier])
        elif not (ask.resumes or ask.fork or ask.attempt or loaded.task.deaths):
            # Nearly every member's run is new, so start it without asking. If not, its first append is refused.
            with suppress(Superseded):
                return await self._start(loaded, ask, self.new_writer(), None)
        return await self._take_up(loaded, ask)

    async def _take_up(self, loaded: LoadedTask, ask: StepRequest) -> Ended:
        scope, writer = loaded.task.scope, self.new_writer()
        claim = Claim(
            db=scope.db,
            session_id=scope.session_id,
            session_key=scope.session_key,
            run_id=ask.run_id,
            epoch=scope.epoch,
            writer=writer,
            deaths=loaded.task.deaths,
        )
        opened = await self.services.sender.request(scope.session_actor, claim, loaded.notify)
        if opened.snapshot is None:
            raise Fenced
        replay = ReplayedRuns(opened.snapshot)
        if (state := replay.find(ask.run_id)) is None:
            return await self._start(loaded, ask, writer, replay)
        if scope.stream:
            loaded.notify(Missed())  # Its last writer may have died with mail unsent.
        if ended := state.ended:
            completed = ended.status is RunStatus.completed
            reopened = len(ask.messages) > len(state.taken) if completed else ask.attempt > state.terms.attempt
            if not (reopened or is_held_up(ended, state.path, in_batch=scope.batch is not None)):
                return ended
        run = self.new_run(loaded, scope, state, writer)
        if loaded.task.deaths:
            check_suspicion(run, loaded.task, family(replay, state))
        run.journal.record(Resumed(definition=loaded.spec.definition, terms=_terms(loaded, ask)))
        return await _drive(run, ask)

    async def _start(self, loaded: LoadedTask, ask: StepRequest, writer: str, replay: ReplayedRuns | None) -> Ended:
        spec, brief = loaded.spec, ask.brief
        base = None
        started = Started(
            definition=spec.definition,
            input=brief.task or brief.input if spec.function is not None else prompt(brief, ask.reviewing),
            images=brief.images,
            files=brief.files,
            state=json_text(spec.session_state | brief.session_state),
            terms=_terms(loaded, ask),
            unsteered=prompt(brief.model_copy(update={"instructions": None}), ask.reviewing)
            if brief.instructions and spec.window
            else None,
            in_conversation=bool(ask.conversation.turns) and not spec.pre_hooks,
        )
        if replay and spec.function is None:
            started, base = member_fork(started, ask, replay)
        run = self.new_run(loaded, loaded.task.scope, begin(ask.run_id, started, time.time(), base), writer)
        run.journal.record(started)
        return await _drive(run, ask)


def _terms(loaded: LoadedTask, ask: StepRequest) -> Terms:
    caps = {name: cap for name, cap in loaded.spec.member_limits().items() if cap is not None}
    # A nested team reuses a member's work only under the same permissions.
    permissions = loaded.task.scope.permissions if loaded.spec.roster.members else ()
    return Terms(limits=caps, permissions=permissions, attempt=ask.attempt)


async def _drive(run: Run, ask: StepRequest) -> Ended:
    run.brief, run.offers = ask.brief, decode_specs(ask.offers)
    if ask.reviewing:
        run.output_schema = OutputSchema.of(Verdict)
    elif ask.output_schema:
        run.output_schema = OutputSchema(ask.output_schema, enforce=ask.enforce)
    run.history = ask.conversation
    if run.history.turns and run.spec.pre_hooks:
        run.history = NO_HISTORY
        run.warnings.append(
            f"{run.spec.name} is not shown the team's conversation, which has not passed its pre-hooks. "
            "Give those to the team, or give the member add_history_to_context=True for its own earlier runs."
        )
    if window := run.spec.window:
        own = await run.journal.ask(ReadHistory, name=run.spec.name, window=window)
        run.history = merged(run.history, own.history, run.spec.name, window)
    for message in ask.messages:
        apply(run.state, message, time.time())  # The top run's tape has them already.
    return await drive(run)
