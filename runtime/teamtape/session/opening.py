"""Starting, forking and going on with top runs, and deciding who owns each."""

import json
import random
import time

from teamtape.core import forks
from teamtape.core.changes import obstacles
from teamtape.core.conversation import opening_of
from teamtape.core.fold import begin
from teamtape.core.replay import ReplayedRuns, family, requirements_of
from teamtape.core.state import RunState, unfinished
from teamtape.schema import events as ev
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import content_of
from teamtape.schema.codec import json_text
from teamtape.schema.errors import Advice, RunNotContinuableError, SessionBusyError
from teamtape.schema.events import RunStatus, read_definition
from teamtape.schema.limits import Caps, extended, tightened
from teamtape.schema.messages import Branch, ForkRun, Open, Opened, Regenerate, Resume, ResumeRun, Start, StartRun
from teamtape.session import busy
from teamtape.session.appends import session_deleted
from teamtape.stores import reading
from teamtape.stores.history import history
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes

_last_key = 0


def new_session_key() -> int:
    """Unique without asking the database, and rising, so that new rows land together in every index."""
    global _last_key
    _last_key = max(_last_key + 1, time.time_ns() // 1000 << 11 | random.SystemRandom().getrandbits(11))
    return _last_key


async def start_run(tapes: Tapes, request: StartRun, now: float) -> Opened:
    opening = _Opening(tapes, request, now)
    return await opening.repeated() or await opening.start(request.command)


async def fork_run(tapes: Tapes, request: ForkRun, now: float) -> Opened:
    opening = _Opening(tapes, request, now)
    return await opening.repeated() or await opening.fork(request.command)


async def resume_run(tapes: Tapes, request: ResumeRun, now: float) -> Opened:
    return await _Opening(tapes, request, now).resume(request.command)


class _Opening:
    """Every check comes before the first write, so a refused command stores nothing."""

    def __init__(self, tapes: Tapes, request: Open, now: float) -> None:
        self.tapes, self.request, self.command, self.now = tapes, request, request.command, now
        self.definition = read_definition(request.definition)

    async def repeated(self) -> Opened | None:
        """A run id is an idempotency key: the same call joins the first."""
        command, row = self.command, await self.tapes.run(self.command.run_id)
        if self.request.joined and not (row and await self.tapes.session(command.session_id)):
            raise session_deleted(command.session_id, command.run_id)
        if row is None:
            return None
        session = await self.tapes.session(command.session_id, command.user_id)
        if session and session.key == row.session:
            replay = ReplayedRuns(await self.tapes.snapshot(session, row))
            turn = replay.top.started.turn
            if turn and turn.request == self._digest():
                return await self._attach(session, row, replay, restart=False)
        raise ValueError(f"The run id {row.run_id!r} was already used for another request. Use a new one.")

    def _digest(self) -> str:
        command, name = self.command, self.definition.outline.name
        if isinstance(command, Regenerate | Branch):
            return digest(name, forks.request_of(command))
        assert isinstance(command, Start)
        asked = name, command.input, [*map(content_of, command.images + command.files)], command.protocol
        return digest(*asked, command.environment) if command.environment else digest(*asked)

    def _terms(self, limits: Caps, before: ev.Terms | None = None) -> ev.Terms:
        """A command can only narrow the permissions that the run had `before`."""
        wanted, dependencies = self.command.permissions, set(self.command.dependencies)
        if before is not None:
            wanted = tuple(name for name in before.permissions if wanted is None or name in wanted)
            dependencies.update(before.dependencies)
        return ev.Terms(
            limits=tightened(limits, self.command.limits),
            permissions=wanted or (),
            batch_limits=self.command.batch_limits,
            command=self.request.command.call_id,
            attempt=self.request.deaths,
            dependencies=tuple(sorted(dependencies)),
        )

    async def start(self, command: Start) -> Opened:
        tapes, fork = self.tapes, None
        session = await tapes.session(command.session_id)
        if session and command.user_id not in (None, session.user_id):
            raise reading.no_session(command.session_id)
        if command.base and (base := await tapes.run(command.base)):
            fork = forks.drawing_on(command, command.base, await tapes.end_of(base))
        opening = opening_of(command.input)
        queued = await self._make_way(session, command)
        if session is None:
            opened = ev.SessionOpened(session_id=command.session_id, user_id=command.user_id)
            session = tapes.open_session(new_session_key(), opened, self.now)
        previous = await self._previous(session, session.turns + 1)
        turn = ev.Turn(
            run_id=command.run_id,
            number=session.turns + 1,
            history=(session.turns + 1, session.position),
            previous=previous,
            user_id=session.user_id,
            metadata=command.metadata,
            given=tuple(command.state),
            request=self._digest(),
            protocol=command.protocol,
            batch=command.batch,
            queued=queued,
            sample=command.sample,
            has_environment=command.environment is not None,
        )
        started = ev.Started(
            definition=self.request.definition,
            input=opening["input"],
            messages=opening["messages"],
            images=opening["images"] + command.images,
            files=opening["files"] + command.files,
            state=self._state(session, command.state),
            terms=self._terms(self.request.limits),
            turn=turn,
            fork=fork,
        )
        return await self._begin(session, started)

    async def _make_way(self, session: SessionRow | None, command: Start) -> bool:
        """Returns whether the run must queue."""
        if session is None or command.if_busy == "parallel":
            return False
        running = await busy.running_in(self.tapes, session)
        for row in running:
            if command.if_busy == "interrupt":
                await busy.interrupt(self.tapes, session, row, command.run_id, self.now)
            elif command.if_busy == "reject" and await self._live_lease(row) is not None:
                raise SessionBusyError(f"Run {row.run_id} is under way in session {command.session_id!r}.")
        return command.if_busy == "queue" and bool(running)

    async def _previous(self, session: SessionRow, number: int) -> str | None:
        """The member who answered the turn before. By then, history shows the turns that have no answer too."""
        if number > 1 and self.definition.outline.remembers:
            await busy.keep_unanswered(self.tapes, session, number, self.now)
        before = await self.tapes.turns(session, number, limit=1)
        return before[0].member if before else None

    def _state(self, session: SessionRow, given: dict[str, Json]) -> str:
        return json_text(self.request.defaults | session.current_state() | given)

    async def fork(self, command: Regenerate | Branch) -> Opened:
        session, row, replay = await self._find(command.source)
        source = replay.top
        if isinstance(command, Branch):
            self._check_environment(source)
        under_way = source.status in reading.UNDER_WAY
        owner_lives = under_way and await self._live_lease(row) is not None
        fork = forks.fork_for(
            command, source, replay.position(source.run_id), owner_lives, bool(self.definition.window), replay
        )
        started = self._forked(session, source, fork, command, await self._slot(session, row, source, command))
        base = replay.run(fork.base, fork.position)
        if forks.needs_same_team(fork):
            self._check_definition(replay, begin(command.run_id, started, self.now, base), source)
        calls = (call for run in family(replay, source) for step in run.outstanding() for call in step.calls)
        waiting = under_way or any(call.holds and not call.ended for call in calls)
        if waiting and row.session == session.key and source.status not in (RunStatus.completed, RunStatus.cancelled):
            # Or else source and fork could both be approved, and both act.
            ended = unfinished("cancelled", f"Forked as {command.run_id}.")
            await busy.end_run(self.tapes, session, row, [ended], self.now)
        return await self._begin(session, started, *forks.messages_for(command, fork, source))

    async def _slot(self, session: SessionRow, row: RunRow, source: RunState, command: Regenerate | Branch) -> int:
        if not command.replace:
            return session.position + 1
        answers = await self.tapes.answers(session, row.turn)
        # The source's own place may be gone, if another answer was selected as the only one.
        is_gone = answers and row.slot not in answers and source.status is RunStatus.completed
        return min(answers) if is_gone else row.slot

    def _forked(
        self, session: SessionRow, source: RunState, fork: ev.Fork, command: Regenerate | Branch, slot: int
    ) -> ev.Started:
        assert source.started.turn is not None
        turn: dict[str, object] = {"run_id": command.run_id, "request": self._digest(), "batch": command.batch}
        if not source.started.turn.queued:  # Otherwise the fork queues too, and then takes the session as it is.
            turn["given"] = ()
        changes: dict[str, object] = {"definition": self.request.definition, "fork": fork}
        window = read_definition(source.started.definition).window
        if window and not (self.definition.window or forks.is_follow_up(fork)):
            # Turning history off is for later turns. Another attempt at this one sees what it saw.
            kept = self.definition.model_copy(update={"window": window})
            changes["definition"] = kept.model_dump_json(exclude_defaults=True)
        changes["terms"] = self._terms(self.request.limits, source.terms)
        opening = opening_of(command.follow_up[0]) if isinstance(command, Branch) and command.follow_up else {}
        if forks.is_follow_up(fork):
            turn |= {"number": session.turns + 1, "slot": 0, "previous": source.ended and source.ended.by}
            changes |= opening | {"state": json_text(source.session_state())}
        else:
            turn["slot"] = slot
            # An edit changes the words, and keeps whatever else it does not give anew.
            changes |= {name: value for name, value in opening.items() if name == "input" or value}
        return source.started.model_copy(update=changes | {"turn": source.started.turn.model_copy(update=turn)})

    async def _begin(self, session: SessionRow, started: ev.Started, *messages: ev.Sent) -> Opened:
        row = await self.tapes.append(session, None, "", [started, *messages], self.now)
        assert row is not None
        self._own(row)
        return await self._hand_over(session, row, started)

    async def resume(self, command: Resume) -> Opened:
        session, row, replay = await self._find(command.run_id)
        run = replay.top
        first_time = not self.request.joined and row.command != self.request.command.call_id
        if first_time and not command.join and run.status is RunStatus.cancelled:
            raise RunNotContinuableError(
                f"Run {run.run_id} was cancelled ({run.ended and run.ended.error}) To go on from what it finished,",
                advice=Advice("pass fork=True.", "pass --fork."),
            )
        if row.session != session.key:
            if run.status is RunStatus.completed:
                return Opened(snapshot=replay.snapshot)
            problem = f"Run {run.run_id} belongs to the session that {command.session_id!r} was forked from."
            raise RunNotContinuableError(problem, advice=Advice("Pass fork=True.", "Pass --fork."))
        if run.status is not RunStatus.completed and not command.join:
            self._check_environment(run)
        if first_time and command.resolutions:
            if run.status is not RunStatus.completed:
                self._check_definition(replay, run, run)
            replay = await self._settle(session, row, replay, command)
        # Someone who settled a requirement while the run was in other hands still wants it acted on.
        restart = (first_time and not command.join) or (bool(command.resolutions) and run.status is RunStatus.paused)
        return await self._attach(session, row, replay, restart and row.command != self.request.command.call_id)

    async def _settle(self, session: SessionRow, row: RunRow, replay: ReplayedRuns, command: Resume) -> ReplayedRuns:
        known, settled = requirements_of(replay), []
        for name, resolution in command.resolutions.items():
            if name not in known:
                raise ValueError(f"Run {row.run_id} has no requirement {name!r}.")
            run, call, hold = known[name]
            if hold == call.holds and call.held:
                settled.append((run.path, ev.Settled(step=call.step, call=call.number, resolution=resolution)))
            elif (first := call.resolution) and hold == call.resolved_hold and _decided(first) != _decided(resolution):
                by = f" by {first.by}" if first.by else ""
                how = " with other arguments" if first.decision == resolution.decision == "confirmed" else ""
                raise RunNotContinuableError(f"The call to {call.call.name} was already {first.decision}{by}{how}.")
        for path, event in settled:
            await self.tapes.append(session, row, path, [event], self.now)
        return ReplayedRuns(await self.tapes.snapshot(session, row)) if settled else replay

    async def _attach(self, session: SessionRow, row: RunRow, replay: ReplayedRuns, restart: bool) -> Opened:
        run, request = replay.top, self.request
        if run.status is RunStatus.running:
            record, mine = row.writer_record(""), row.command == request.command.call_id
            if mine and record.writer == request.writer and row.owner == request.owner:
                return await self._hand_over(session, row, run.started)
            # A command comes again with more deaths only when its sender saw the owner die.
            orphaned = mine and request.deaths > run.terms.attempt
            if not orphaned and (lease := await self._live_lease(row)) is not None:
                return Opened(lease=lease)
        elif not restart or run.status in (RunStatus.completed, RunStatus.cancelled):
            return Opened(snapshot=replay.snapshot)
        self._check_definition(replay, run, run)
        self._check_model(run)
        raised = self.command.extend_limits if isinstance(self.command, Resume) else {}
        terms = self._terms(extended(run.terms.limits, raised), run.terms)
        await self.tapes.append(session, row, "", [ev.Resumed(definition=request.definition, terms=terms)], self.now)
        self._own(row)
        return await self._hand_over(session, row, run.started)

    def _own(self, row: RunRow) -> None:
        row.owner = self.request.owner
        row.writer_record("").take(self.request.writer, (row.epoch, 0))
        self.tapes.renew(self.request.owner, self.now)

    async def _hand_over(self, session: SessionRow, row: RunRow, started: ev.Started) -> Opened:
        turn = started.turn
        assert turn is not None
        if turn.queued and row.draining:
            await self.tapes.append(session, row, "", [ev.Suspended()], self.now)
            return Opened(snapshot=await self.tapes.snapshot(session, row))
        if turn.queued:
            ahead = await busy.running_in(self.tapes, session, before=row)
            stuck = not [other for other in ahead if await self._live_lease(other) is not None]
            if ahead and not (stuck and self.request.overtake):
                return Opened(epoch=row.epoch, behind=ahead[-1].run_id, stuck=stuck)
            turn = await self._admit(session, row, started, turn)
        snapshot = self.tapes.unflushed_snapshot(session, row) or await self.tapes.snapshot(session, row)
        replay = ReplayedRuns(snapshot) if turn.follows_up else None
        window = self.definition.window or read_definition(started.definition).window
        earlier = await history(self.tapes, session, turn, window, replay)
        return Opened(snapshot=snapshot, epoch=row.epoch, history=earlier, session_key=session.key)

    async def _admit(self, session: SessionRow, row: RunRow, started: ev.Started, turn: ev.Turn) -> ev.Turn:
        given = {name: value for name, value in json.loads(started.state).items() if name in turn.given}
        previous = await self._previous(session, turn.number)
        seen = (turn.number, session.position)
        admitted = ev.Admitted(history=seen, previous=previous, state=self._state(session, given), given=turn.given)
        await self.tapes.append(session, row, "", [admitted], self.now)
        return turn.model_copy(update={"history": seen})

    async def _live_lease(self, row: RunRow) -> float | None:
        return await busy.live_lease(self.tapes, row, self.now)

    async def _find(self, run_id: str) -> reading.Found:
        found = await reading.run_or_raise(self.tapes, run_id, self.command.session_id, self.command.user_id)
        if (maker := found.replay.top.name) != (name := self.definition.outline.name):
            raise RunNotContinuableError(f"Run {run_id} was made by {maker!r}, and this is {name!r}.")
        return found

    def _check_definition(self, replay: ReplayedRuns, run: RunState, recorded: RunState) -> None:
        if found := list(obstacles(replay, run, recorded.definition.outline, self.definition.outline)):
            raise RunNotContinuableError(
                f"Run {recorded.run_id} cannot go on, because {'; '.join(found)}. Restore that, or start a new run."
            )

    def _check_environment(self, run: RunState) -> None:
        if run.started.turn and run.started.turn.has_environment and self.command.environment is None:
            raise RunNotContinuableError(
                f"Run {run.run_id} worked in an environment, which was closed when its item ended. "
                "Only its answer can be regenerated."
            )

    def _check_model(self, run: RunState) -> None:
        wanted = run.fork.model if run.fork else None
        own = (self.definition.model or {}).get("id")
        if wanted and wanted != own and not self.command.model:
            problem = f"Run {run.run_id} was forked with the model {wanted!r}. Give it again:"
            command = "teamtape resume --model NAME, by its name in the team's file."
            raise RunNotContinuableError(problem, advice=Advice("continue_run(run_id=..., model=...).", command))


def _decided(resolution: ev.Resolution) -> object:
    return resolution.decision, resolution.result, resolution.tool_args
