"""Starting, forking and going on with top runs, and deciding who owns each."""

import random
import time

from teamtape.core.changes import obstacles
from teamtape.core.checkpoint import fork_for
from teamtape.core.fold import begin
from teamtape.core.library import Library
from teamtape.core.state import RunState, unfinished
from teamtape.core.tree import family, requirements_of
from teamtape.engine.keeper.appends import session_deleted
from teamtape.schema import events as ev
from teamtape.schema.base import digest
from teamtape.schema.codec import json_text
from teamtape.schema.errors import RunNotContinuableError
from teamtape.schema.events import RunStatus, read_definition
from teamtape.schema.limits import Caps, extended, tightened
from teamtape.schema.mail import Open, Opened
from teamtape.schema.orders import Branch, GoOn, Start
from teamtape.stores import lookup
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes

LEASE_SECONDS = 10

_last_key = 0


def new_session_key() -> int:
    """Unique without asking the database, and rising, so that new rows land together in every index."""
    global _last_key
    _last_key = max(_last_key + 1, time.time_ns() // 1000 << 11 | random.SystemRandom().getrandbits(11))
    return _last_key


class Opening:
    """One `Open`. Every check comes before the first write, so a refused order stores nothing."""

    def __init__(self, tapes: Tapes, request: Open, now: float) -> None:
        self.tapes, self.request, self.now = tapes, request, now
        self.order = request.order

    async def answer(self) -> Opened:
        order = self.order
        if isinstance(order, GoOn):
            return await self._go_on(order)
        existing = await self.tapes.run(order.run_id)
        if self.request.joined and not (existing and await self.tapes.session(order.session_id)):
            raise session_deleted(order.session_id, order.run_id)
        if existing:
            return await self._repeat(existing)
        return await (self._start(order) if isinstance(order, Start) else self._branch(order))

    def _digest(self) -> str:
        order = self.order
        name = read_definition(self.request.definition).outline.name
        if isinstance(order, Start):
            return digest(name, order.input, [image.url for image in order.images], order.protocol)
        return digest(
            name,
            order.model_dump(
                mode="json", include={"source", "at", "steering", "follow_up", "model", "rerun", "outputs", "replace"}
            ),
        )

    def _terms(self, limits: Caps, before: ev.Terms | None = None) -> ev.Terms:
        """An order can only narrow the permissions that the run had `before`."""
        wanted, dependencies = self.order.permissions, set(self.order.dependencies)
        if before is not None:
            wanted = tuple(name for name in before.permissions if wanted is None or name in wanted)
            dependencies.update(before.dependencies)
        return ev.Terms(
            limits=tightened(limits, self.order.limits),
            permissions=wanted or (),
            batch_limits=self.order.batch_limits,
            command=self.request.command,
            attempt=self.request.deaths,
            dependencies=tuple(sorted(dependencies)),
        )

    async def _start(self, order: Start) -> Opened:
        tapes, fork = self.tapes, None
        session = await tapes.session(order.session_id)
        if session and order.user_id not in (None, session.user_id):
            raise lookup.no_session(order.session_id)
        if order.reuse and (reused := await tapes.run(order.reuse)):
            fork = ev.Fork(mode="reuse", base=order.reuse, position=await tapes.end_of(reused), rerun=order.force)
        if session is None:
            opened = ev.SessionOpened(session_id=order.session_id, user_id=order.user_id)
            session = tapes.open_session(new_session_key(), opened, self.now)
        before = await tapes.turns(session, session.turns + 1, limit=1)
        turn = ev.Turn(
            run_id=order.run_id,
            number=session.turns + 1,
            history=(session.turns + 1, session.position),
            previous=before[0].member if before else None,
            user_id=session.user_id,
            metadata=order.metadata,
            given=tuple(order.state),
            request=self._digest(),
            protocol=order.protocol,
            batch=order.batch,
        )
        started = ev.Started(
            definition=self.request.definition,
            input=order.input,
            images=order.images,
            state=json_text(self.request.defaults | session.current_state() | order.state),
            terms=self._terms(self.request.limits),
            turn=turn,
            fork=fork,
        )
        return await self._begin(session, started)

    async def _branch(self, order: Branch) -> Opened:
        session, row, library = await lookup.run_or_raise(self.tapes, order.source, order.session_id, order.user_id)
        source = library.top
        self._check_name(source)
        under_way = source.status in lookup.UNDER_WAY
        if under_way and (order.at == "regenerate" or await self._live_lease(row) is not None):
            raise RunNotContinuableError(
                f"Run {source.run_id} is still {source.status.name}. Let it finish or cancel it, and then go back."
            )
        fork = fork_for(library, source, order)
        started = self._forked(session, source, fork, order, await self._slot(session, row, source, order))
        base = library.run(fork.base, fork.position)
        if fork.mode in ("branch", "rerun"):
            self._check_definition(library, begin(order.run_id, started, self.now, base), source)
        calls = (call for run in family(library, source) for step in run.outstanding() for call in step.calls)
        waiting = source.status is not RunStatus.completed and (
            under_way or any(c.holds and not c.ended for c in calls)
        )
        if waiting and row.session == session.key and source.status is not RunStatus.cancelled:
            # Or else source and fork could both be approved, and both act.
            await end_run(self.tapes, session, row, unfinished("cancelled", f"Forked as {order.run_id}."), self.now)
        return await self._begin(session, started)

    async def _slot(self, session: SessionRow, row: RunRow, source: RunState, order: Branch) -> int:
        if not order.replace:
            return session.position + 1
        answers = await self.tapes.answers(session, row.turn)
        # The source's own place may be gone, if another answer was selected as the only one.
        return (
            min(answers) if answers and row.slot not in answers and source.status is RunStatus.completed else row.slot
        )

    def _forked(self, session: SessionRow, source: RunState, fork: ev.Fork, order: Branch, slot: int) -> ev.Started:
        assert source.started.turn is not None
        turn: dict[str, object] = {"run_id": order.run_id, "request": self._digest(), "batch": order.batch, "given": ()}
        changes = {"definition": self.request.definition, "fork": fork}
        changes["terms"] = self._terms(self.request.limits, source.terms)
        if order.follow_up:
            turn |= {"number": session.turns + 1, "slot": 0, "previous": source.ended and source.ended.by}
            changes |= {"input": order.follow_up[0], "images": (), "state": json_text(source.session_state())}
        else:
            turn["slot"] = slot
        return source.started.model_copy(update=changes | {"turn": source.started.turn.model_copy(update=turn)})

    async def _begin(self, session: SessionRow, started: ev.Started) -> Opened:
        row = await self.tapes.append(session, None, "", [started], self.now)
        assert row is not None
        self._own(row)
        return await self._hand_over(session, row, started)

    async def _repeat(self, row: RunRow) -> Opened:
        """A run id is an idempotency key: the same call joins the first."""
        session = await self.tapes.session(self.order.session_id, self.order.user_id)
        if session and session.key == row.session:
            library = Library(await self.tapes.bundle(session, row))
            turn = library.top.started.turn
            if turn and turn.request == self._digest():
                return await self._attach(session, row, library, restart=False)
        raise ValueError(f"The run id {row.run_id!r} was already used for another request. Use a new one.")

    async def _go_on(self, order: GoOn) -> Opened:
        session, row, library = await lookup.run_or_raise(self.tapes, order.run_id, order.session_id, order.user_id)
        run = library.top
        self._check_name(run)
        first_time = not self.request.joined and row.command != self.request.command
        if first_time and not order.join and run.status is RunStatus.cancelled:
            raise RunNotContinuableError(
                f"Run {run.run_id} was cancelled ({run.ended and run.ended.error}) "
                "To go on from what it finished, pass fork=True."
            )
        if row.session != session.key:
            if run.status is RunStatus.completed:
                return Opened(bundle=library.bundle)
            raise RunNotContinuableError(
                f"Run {run.run_id} belongs to the session that {order.session_id!r} was forked from. Pass fork=True."
            )
        if first_time and order.resolutions:
            if run.status is not RunStatus.completed:
                self._check_definition(library, run, run)
            library = await self._settle(session, row, library, order)
        # Someone who settled a requirement while the run was in other hands still wants it acted on.
        restart = (first_time and not order.join) or (bool(order.resolutions) and run.status is RunStatus.paused)
        return await self._attach(session, row, library, restart and row.command != self.request.command)

    async def _settle(self, session: SessionRow, row: RunRow, library: Library, order: GoOn) -> Library:
        known, settled = requirements_of(library), []
        for name, resolution in order.resolutions.items():
            if name not in known:
                raise ValueError(f"Run {row.run_id} has no requirement {name!r}.")
            run, call, hold = known[name]
            if hold == call.holds and call.held:
                settled.append((run.path, ev.Settled(step=call.step, call=call.number, resolution=resolution)))
            elif (
                hold == call.resolved_hold
                and (first := call.resolution)
                and first.model_dump(exclude={"by", "note"}) != resolution.model_dump(exclude={"by", "note"})
            ):
                by = f" by {first.by}" if first.by else ""
                how = " with other arguments" if first.decision == resolution.decision == "confirmed" else ""
                raise RunNotContinuableError(f"The call to {call.call.name} was already {first.decision}{by}{how}.")
        for path, event in settled:
            await self.tapes.append(session, row, path, [event], self.now)
        return Library(await self.tapes.bundle(session, row)) if settled else library

    async def _attach(self, session: SessionRow, row: RunRow, library: Library, restart: bool) -> Opened:
        run, request = library.top, self.request
        if run.status is RunStatus.running:
            book, mine = row.book(""), row.command == request.command
            if mine and book.writer == request.writer and row.owner == request.owner:
                return await self._hand_over(session, row, run.started)
            # A command comes again with more deaths only when its sender saw the owner die.
            orphaned = mine and request.deaths > run.terms.attempt
            if not orphaned and (lease := await self._live_lease(row)) is not None:
                return Opened(lease=lease)
        elif not restart or run.status in (RunStatus.completed, RunStatus.cancelled):
            return Opened(bundle=library.bundle)
        self._check_definition(library, run, run)
        self._check_model(run)
        raised = self.order.extend_limits if isinstance(self.order, GoOn) else {}
        terms = self._terms(extended(run.terms.limits, raised), run.terms)
        await self.tapes.append(session, row, "", [ev.Resumed(definition=request.definition, terms=terms)], self.now)
        self._own(row)
        return await self._hand_over(session, row, run.started)

    async def _live_lease(self, row: RunRow) -> float | None:
        renewed = await self.tapes.lease(row.owner) if row.owner and row.status == RunStatus.running else None
        return renewed if renewed is not None and self.now - renewed < LEASE_SECONDS else None

    def _own(self, row: RunRow) -> None:
        row.owner = self.request.owner
        row.book("").take(self.request.writer, (row.epoch, 0))
        self.tapes.renew(self.request.owner, self.now)

    async def _hand_over(self, session: SessionRow, row: RunRow, started: ev.Started) -> Opened:
        assert started.turn is not None
        window = self.request.window
        history = await lookup.history(self.tapes, session, started.turn.history, window) if window else ()
        bundle = self.tapes.unflushed_bundle(session, row) or await self.tapes.bundle(session, row)
        return Opened(bundle=bundle, epoch=row.epoch, history=history)

    def _check_name(self, run: RunState) -> None:
        if run.name != (name := read_definition(self.request.definition).outline.name):
            raise RunNotContinuableError(f"Run {run.run_id} was made by {run.name!r}, and this is {name!r}.")

    def _check_definition(self, library: Library, run: RunState, recorded: RunState) -> None:
        now = read_definition(self.request.definition)
        if found := list(obstacles(library, run, recorded.definition.outline, now.outline)):
            raise RunNotContinuableError(
                f"Run {recorded.run_id} cannot go on, because {'; '.join(found)}. Restore that, or start a new run."
            )

    def _check_model(self, run: RunState) -> None:
        wanted = run.fork.model if run.fork else None
        own = (read_definition(self.request.definition).model or {}).get("id")
        if wanted and wanted != own and not getattr(self.order, "model", None):
            raise RunNotContinuableError(
                f"Run {run.run_id} was forked with the model {wanted!r}. "
                "Give it again: continue_run(run_id=..., model=...)."
            )


async def end_run(tapes: Tapes, session: SessionRow, row: RunRow, ended: ev.Ended, now: float) -> None:
    """End a run over its owner's head."""
    await tapes.append(session, row, "", [ended], now)
    row.book("").writer = ""
