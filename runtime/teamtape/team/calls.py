"""The machinery under a team's or agent's calls. All of it runs on the home loop."""

import asyncio
import logging
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from teamtape.core.edits import with_edits
from teamtape.core.library import Library
from teamtape.core.report import output_of
from teamtape.core.structured import Form
from teamtape.engine.client import Call, Lineup
from teamtape.engine.post import OnNote
from teamtape.models.base import Model
from teamtape.schema.errors import ConfigurationError, RunNotContinuableError
from teamtape.schema.events import RunStatus
from teamtape.schema.mail import Accepted, Note
from teamtape.schema.names import nearest
from teamtape.schema.orders import Branch, GoOn, Order, Start
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.stores import reading
from teamtape.stores.lookup import no_run
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.team import orders
from teamtape.team.approvals import with_checked_edits
from teamtape.team.connection import current_client
from teamtape.team.lineup import Lineups, check_prices
from teamtape.team.listening import detach
from teamtape.team.observers import notify
from teamtape.team.options import Configured
from teamtape.team.roster import Member, Organised, member_name
from teamtape.team.unused import unused_arguments, unused_inline, unused_options
from teamtape.terminal import safe

logger = logging.getLogger("teamtape")

_RECOVERED_AT_ONCE = 10_000
_reviewed: weakref.WeakSet[Lineup] = weakref.WeakSet()
_reviewed_inline: weakref.WeakSet[Lineup] = weakref.WeakSet()


class Caller(Configured):
    def __init__(self, default_name: str, **options: Any) -> None:
        super().__init__(default_name, **options)
        self._lineups = Lineups()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lineups": Lineups()}

    def _fingerprinted(self) -> dict[str, Any]:
        """The attributes that stored fingerprints cover, where a protocol or a tool holds an agent."""
        return {name: value for name, value in vars(self).items() if name != "_has_window"} | {"_lineups": {}}

    def _lineup(self, protocol: str | None = None, retry_unknown: bool = False) -> Lineup:
        lineup = self._lineups.current(self, protocol, self._allowed(protocol), retry_unknown)
        if lineup not in _reviewed:
            _reviewed.add(lineup)
            for warning in unused_options(self, lineup):
                logger.warning("%s", warning)
        return lineup

    def _allowed(self, protocol: str | None) -> Any:
        if protocol is None:
            return None
        allowed = self.allowed_protocols if isinstance(self, Organised) else {}
        for name, chosen in allowed.items():
            if isinstance(protocol, str) and name.lower() == protocol.lower():
                return chosen
        raise ValueError(
            f"protocol={protocol!r} is not in the allowed_protocols of {self.name}. {nearest(str(protocol), allowed)}"
        )

    def _call(self, order: Order, lineup: Lineup, dependencies: Any, model: Model | None = None) -> Call:
        if (
            order.limits.get("max_cost") is not None
            or "max_cost" in order.batch_limits
            or (model and self.limits.max_cost is not None)
        ):
            check_prices(lineup, model)
        if dependencies:
            order = order.model_copy(update={"dependencies": tuple(n for n in dependencies if isinstance(n, str))})
        call = Call(lineup=lineup, db=self.db._location, order=order, dependencies=dependencies or {})
        call.model = model.resolved() if model else None
        if isinstance(order, Branch) and order.at == "regenerate":
            if not (model or lineup.blueprint.model):
                raise ConfigurationError(f"{self.name} has no model to write the answer again. Pass model=.")
            roster = lineup.blueprint.roster
            call.only = frozenset([roster.reviewer] if roster.reviewer and roster.require_approval else [])
        return call

    async def _starting(self, order: Start, options: orders.RunOptions) -> Call:
        return self._call(order, self._lineup(order.protocol), options.get("dependencies"))

    async def _continuing(self, run: RunOutput | None, options: orders.ContinueOptions) -> Call:
        run_id, session_id = orders.source_of(run, options)
        order = orders.continue_order(run, run_id, session_id or "", options)
        protocol, resolutions = None, order.resolutions if isinstance(order, GoOn) else {}
        if session_id is None or resolutions or getattr(self, "allowed_protocols", None):
            library = await self._library(run_id, session_id, order.user_id)
            order = order.model_copy(update={"session_id": library.bundle.session_id})
            protocol = self._protocol_of(library)
            if resolutions:
                checked = with_checked_edits(resolutions, library, self._lineup(protocol))
                order = order.model_copy(update={"resolutions": checked})
        return self._call(order, self._lineup(protocol), options.get("dependencies"), options.get("model"))

    def _protocol_of(self, library: Library) -> str | None:
        name = library.top.started.turn.protocol if library.top.started.turn else None
        try:
            self._allowed(name)
        except ValueError:
            raise RunNotContinuableError(
                f"Run {library.top.run_id} used the protocol {name!r}, which is no longer in allowed_protocols."
            ) from None
        return name

    async def _library(self, run_id: str, session_id: str | None, user_id: str | None) -> Library:
        if library := await self.db._transact(
            lambda tapes: reading.read_library(tapes, run_id, session_id, user_id), None
        ):
            return library
        raise no_run(run_id, session_id)

    async def _carry_out(self, call: Call, on_note: OnNote | None = None, warn: bool = True) -> Any:
        """The run's output, or None if it was left to a living owner."""
        if on_note:
            call.stream, call.on_note = True, on_note
        client = await current_client()
        if client.settings.inline and call.lineup not in _reviewed_inline:
            _reviewed_inline.add(call.lineup)
            for warning in unused_inline(call.lineup):
                logger.warning("%s", warning)
        if (bundle := await client.carry_out(call)) is None:
            return None
        notify(library := Library(bundle), call.command)
        output = self._typed(output_of(library))
        log_warnings(output, output.warnings)
        if warn:
            limits, granted = call.lineup.blueprint.limits.caps(), library.top.terms.permissions
            log_warnings(output, unused_arguments(call.order, limits, output, granted))
            _warn_of_failures(output)
        return output

    async def _submit(self, call: Call) -> Any:
        accepted: asyncio.Future[None] = asyncio.Future()

        def on_note(note: Note) -> None:
            if isinstance(note, Accepted) and not accepted.done():
                accepted.set_result(None)

        call.acknowledge, call.on_note, call.cancel_if_left = True, on_note, False
        running = detach(self._carry_out(call))
        either: list[asyncio.Future[Any]] = [accepted, running]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            return running.result()
        return self._typed(output_of(await self._library(call.order.run_id, call.order.session_id, None)))

    async def _recover(self, dependencies: Any) -> list[Any]:
        found: list[tuple[SessionRow, RunRow]] = await self.db._transact(
            lambda tapes: reading.find_runs(tapes, RunStatus.running, None, self.name, 0, _RECOVERED_AT_ONCE), []
        )

        async def one(run_id: str, session_id: str) -> Any:
            order = GoOn(order="go_on", run_id=run_id, session_id=session_id, join=True, unless_alive=True)
            try:
                protocol = None
                if getattr(self, "allowed_protocols", None):
                    protocol = self._protocol_of(await self._library(run_id, session_id, None))
                call = self._call(order, self._lineup(protocol), dependencies)
                call.cancel_if_left = False
                return await self._carry_out(call)
            except RunNotContinuableError as error:
                return error

        # An evaluation's runs are left to it, since it has their dependencies and their budget.
        outcomes = await asyncio.gather(
            *(one(run.run_id, s.session_id or "") for s, run in reversed(found) if not run.batch)
        )
        if refusals := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            others = sum(isinstance(outcome, RunOutput) for outcome in outcomes)
            raise RunNotContinuableError(f"{refusals[0]} ({len(refusals)} cannot go on; {others} were recovered.)")
        return [outcome for outcome in outcomes if outcome]

    def _typed(self, output: RunOutput) -> Any:
        _instantiate(self, output)
        return output


def _instantiate(member: Member | None, output: RunOutput) -> None:
    """Structured answers become instances. One that no longer fits its schema stays plain JSON."""
    if isinstance(member, Configured) and member.output_schema and output.content is not None:
        with suppress(Exception):
            output.content = with_edits(Form.of(member.output_schema).instance(output.content), output._edits)
    if isinstance(member, Organised) and isinstance(output, TeamRunOutput):
        members = {member_name(each): each for each in member.members}
        for response in output.member_responses:
            _instantiate(members.get(response.name), response)


def log_warnings(output: RunOutput, warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("Run %s of %s: %s", output.run_id, output.name, safe(warning))


def _warn_of_failures(output: RunOutput) -> None:
    # Quoted, since the text may be a model's, and the log may be a terminal.
    if output.status in (RunStatus.error, RunStatus.stopped):
        logger.warning("Run %s of %s ended with %s: %r", output.run_id, output.name, output.stop_reason, output.error)
    elif isinstance(output, TeamRunOutput) and output.status is RunStatus.completed:
        for member in output.member_responses:
            if member.error is not None and member.parent_run_id == output.run_id:
                logger.warning("%s failed in run %s: %r", member.name, output.run_id, member.error)
